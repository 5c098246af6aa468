import argparse
import re
import sys

import pytest

from ds_tp.cli import dashboard as command
from ds_tp.errors import UserError
from ds_tp.report.plots import dashboard
from tests.support.report_samples import PANELS, make_row


def run_command(*arguments: str) -> int:
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(arguments))


def test_every_plot_names_logged_keys_and_runs_group_by_mode():
    keys = [*make_row(1), "eval/loss", "mfu", "pipeline/bubble", "moe/aux_loss", "moe/max_load"]
    keys += ["save_seconds", "eval_seconds"]
    workspace = dashboard.build_workspace("team", "project", "view")
    plots = [plot for section in workspace.sections for plot in section.panels]
    for plot, panel in zip(plots, PANELS, strict=True):
        named = [key for key in keys if re.search(plot.metric_regex, key)] if plot.metric_regex else plot.y
        assert named
        assert sorted(named) == sorted(key for bar in panel.select(keys).values() for key in bar)
        assert (plot.plot_type == "stacked-area") == bool(panel.parts)

    (runset,) = workspace._to_model().spec.section.run_sets  # what saving would send
    assert [key.name.removesuffix(".value") for key in runset.grouping] == ["layout", "tp_mode", "cp_mode"]
    assert {key.section for key in runset.grouping} == {"config"}


def test_a_dry_run_lists_the_panels(capsys):
    assert run_command("--dry-run") == 0
    listing = capsys.readouterr().out
    assert all(text in listing for panel in PANELS for text in (panel.title, *(panel.parts or [panel.pattern])))


def test_saving_needs_a_login(monkeypatch):
    monkeypatch.setattr(dashboard, "logged_in", lambda: False)
    with pytest.raises(UserError, match="wandb login"):
        run_command()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb_workspaces", None)
    with pytest.raises(UserError, match=re.escape("pip install wandb-workspaces")):
        run_command("--dry-run")
