"""Check a config's layout against one untouched process: the loss, the gradient norm and every gradient."""

import argparse

from ds_tp.cli import train
from ds_tp.cli.options import share_gpus_if_asked
from ds_tp.config.arguments import config_from_arguments
from ds_tp.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.add_argument("--steps", type=int, default=3, help="default: 3")
    parser.add_argument(
        "--tolerance", type=float, help="largest relative error; default: 1e-4, or 4 times the reference's own rounding"
    )
    parser.add_argument(
        "--max-parameters", type=float, default=5e8, metavar="N", help="shrink a larger model; default: 5e8"
    )


def run(args: argparse.Namespace) -> int:
    config = config_from_arguments(args.config, args).resolved()
    if args.steps < 1 or not (args.tolerance is None or args.tolerance > 0):
        raise UserError("--steps and --tolerance must be above 0.")
    share_gpus_if_asked(args)
    from ds_tp.hf.config import read_hf_config
    from ds_tp.launch.launcher import folder_for_logs, launch_with_config
    from ds_tp.models.measure import shape_of
    from ds_tp.models.weights import base_weights
    from ds_tp.probe.admission import admit
    from ds_tp.report.settings import layout
    from ds_tp.sharding.shape import check_fit
    from ds_tp.training.inputs import load_inputs
    from ds_tp.training.preflight import check_deepspeed_keys
    from ds_tp.verification.shrink import shrink

    check_deepspeed_keys(config)
    hf_config = read_hf_config(config.model)
    check_fit(shape_of(hf_config), config.parallelism)
    admit(hf_config, config.parallelism, config.zero_stage)
    config, notes = shrink(config, hf_config, args.max_parameters)
    base_weights(config.model, load_inputs(config).hf_config, config.train.seed)  # downloads while no rank waits
    modes = config.parallelism
    print(f"Verifying {layout(modes.model_dump())}, {modes.tp_mode}, {modes.cp_mode}, ZeRO stage {config.zero_stage}.")
    print(*notes, "Worst relative error against one process:", sep="\n", flush=True)
    with folder_for_logs() as folder:
        report = folder / "report.txt"
        arguments = [f"--steps={args.steps}", f"--report={report}"]
        arguments += [] if args.tolerance is None else [f"--tolerance={args.tolerance}"]
        try:
            launch_with_config("ds_tp.verification.rank", config, modes.world_size, arguments)
        finally:
            if report.exists():
                print(report.read_text(), flush=True)
    return 0
