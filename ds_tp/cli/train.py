"""Check a config, then train on this node."""

import argparse

from ds_tp.cli.options import on_this_node, share_gpus_if_asked
from ds_tp.config import Config
from ds_tp.config.arguments import add_config_arguments, config_from_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="YAML or JSON")
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    config, ranks = on_this_node(config_from_arguments(args.config, args), args)
    share_gpus_if_asked(args)
    from ds_tp.launch.launcher import launch_with_config
    from ds_tp.training.preflight import preflight

    preflight(config)
    from_ranks = Config(**config.to_dict()).notices
    for notice in (notice for notice in config.notices if notice not in from_ranks):
        print(notice, flush=True)
    launch_with_config("ds_tp.train", config, ranks)
    return 0
