"""Tokenise and check a config's data ahead of training, and show what the model will see."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ds_tp.cli import train
from ds_tp.config import Config
from ds_tp.config.arguments import config_from_arguments
from ds_tp.errors import UserError

if TYPE_CHECKING:
    from ds_tp.data import Dataset
    from ds_tp.data.preview import Decode

_STYLES = {"document": "bold", "trained": "green", "labels": "yellow", "context": "dim", "padding": "dim"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.add_argument("--show", type=int, default=0, metavar="N", help="print the first N samples that the run reads")


def run(args: argparse.Namespace) -> int:
    if args.show < 0:
        raise UserError(f"--show is {args.show}, but must be a number of samples.")
    config = config_from_arguments(args.config, args)
    from ds_tp.data.preview import describe_shares
    from ds_tp.training.inputs import load_inputs, tokenizer_name

    inputs, seq_len = load_inputs(config), config.data.seq_len
    if args.show:
        _show(config, inputs.dataset, args.show, _decoder(tokenizer_name(config)))
    for notice in inputs.notices:
        print(notice)
    for path, dataset in ((config.data.name, inputs.dataset), (config.data.eval_path, inputs.held_out)):
        if dataset is not None:
            print(f"{path}: {dataset.tokens:,} tokens, {len(dataset):,} sample{'s' * (len(dataset) != 1)} of {seq_len}")
            print(f"  {describe_shares(dataset, seq_len)}")
    return 0


def _show(config: Config, dataset: "Dataset", count: int, decode: "Decode") -> None:
    from rich.console import Console

    from ds_tp.data.preview import sample_lines

    console = Console(highlight=False)
    order = dataset.order(0, min(count, len(dataset)), shuffle=config.data.shuffle, seed=config.train.seed)
    for index in order.tolist():
        console.out(f"Sample {index}", style="bold")
        for line in sample_lines(dataset, index, config.data.seq_len, decode):
            console.out(f"{line.kind:<8} | {line.text}", style=_STYLES[line.kind])
        console.out()


def _decoder(tokenizer_name: str | None) -> "Decode":
    """Return a function that turns tokens into text. Token data may have no tokenizer, and is then shown as numbers."""
    from ds_tp.data import BYTES, load_tokenizer

    def numbers(tokens: Sequence[int]) -> str:
        return " ".join(map(str, tokens))

    def as_bytes(tokens: Sequence[int]) -> str:
        return b"".join(bytes([t]) if t < 256 else b"<%d>" % t for t in tokens).decode(errors="replace")

    if tokenizer_name in (None, BYTES):
        return as_bytes if tokenizer_name else numbers
    try:
        tokenizer = load_tokenizer(str(tokenizer_name))
    except UserError:
        return numbers
    return lambda tokens: tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
