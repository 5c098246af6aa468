"""Save a W&B workspace of loss, throughput and communication cost, grouped by mode."""

import argparse
import os


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--entity", default=os.environ.get("WANDB_ENTITY", ""), help="default: your account's own")
    parser.add_argument("--project", default="ds-tp", help="the runs' wandb.project (default: %(default)s)")
    parser.add_argument("--name", default="Communication cost", help="the view's name (default: %(default)s)")
    parser.add_argument("--dry-run", action="store_true", help="list the panels; needs no account or network")


def run(args: argparse.Namespace) -> int:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # read when wandb is imported
    from ds_tp.report.plots.dashboard import GROUP_BY, build_workspace, save_workspace

    workspace = build_workspace(args.entity, args.project, args.name)
    if not args.dry_run:
        print(f"Saved {save_workspace(workspace)}")
        return 0
    print(f"Would save '{args.name}' to project {args.project}, with runs grouped by {', '.join(GROUP_BY)}.")
    for section in workspace.sections:
        print(f"\n{section.name}")
        for panel in section.panels:
            print(f"  {panel.title:<42}{panel.metric_regex or ' '.join(panel.y)}")
    return 0
