"""One rank of a training run: `deepspeed --module ds_tp.train --config-file CONFIG` starts one per visible GPU."""

import argparse
import os

from ds_tp.config.arguments import add_config_arguments, config_from_arguments
from ds_tp.engine.devices import SHARE_GPUS_HELP, prefer_cpu_without_gpu, share_gpus
from ds_tp.environment import read_launch
from ds_tp.launch.rank import run_rank


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ds_tp.train", description=__doc__)
    parser.add_argument("--config-file", "--config_file", required=True, metavar="CONFIG", help="YAML or JSON")
    parser.add_argument("--local_rank", "--local-rank", type=int, help="set by the launcher")
    parser.add_argument("--no-save", action="store_true", help="write no checkpoint, for a trial")
    parser.add_argument("--share-gpus", action="store_true", help=SHARE_GPUS_HELP)
    add_config_arguments(parser)
    args = parser.parse_intermixed_args()
    if args.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    launch, config = read_launch(), config_from_arguments(args.config_file, args)
    if not (is_auto := config.parallelism.is_auto):
        config = config.resolved(launch.world_size if launch else 1)
    prefer_cpu_without_gpu()
    if args.share_gpus:
        share_gpus()
    from ds_tp.training.metrics.memory import is_out_of_memory
    from ds_tp.training.trainer import Trainer

    try:
        trainer = Trainer(config)
        config = trainer.config
        trainer.train(save=not args.no_save)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            from ds_tp.planner.out_of_memory import suggest_layout

            error.add_note(suggest_layout(config, names_all=is_auto))
        raise


if __name__ == "__main__":
    run_rank(main)
