"""Train a small built-in model on built-in text, offline, into runs/ here."""

import argparse
from pathlib import Path

from ds_tp.cli.options import on_this_node, share_gpus_if_asked
from ds_tp.config import Config
from ds_tp.config.arguments import add_config_arguments, overrides_from_arguments
from ds_tp.errors import UserError
from ds_tp.outputs import unused_path

_CONFIG = Path(__file__).with_name("demo.yaml")
_TEXT = Path("runs/demo.txt")

add_arguments = add_config_arguments


def run(args: argparse.Namespace) -> int:
    from ds_tp.data import demo_text
    from ds_tp.launch.launcher import launch_with_config

    places = [f"data.path={_TEXT}", f"train.output_dir={unused_path(Path('runs/demo'))}"]
    config, ranks = on_this_node(Config.from_file(_CONFIG, [*places, *overrides_from_arguments(args)]), args)
    share_gpus_if_asked(args)
    try:
        _TEXT.parent.mkdir(exist_ok=True)
        if not _TEXT.exists():
            _TEXT.write_text(demo_text(), encoding="utf-8")
    except OSError as error:
        raise UserError(f"The demo writes to runs/ in this folder, and cannot: {error}") from error
    print(f"Starting {ranks} ranks...", flush=True)
    launch_with_config("ds_tp.train", config, ranks)
    return 0
