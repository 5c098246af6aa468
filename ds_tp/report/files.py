"""Writing and reading the files of a run folder: each step's metrics, the config, and a record of each start."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from ds_tp.errors import UserError
from ds_tp.outputs import replace_file, writing

METRICS_FILE = "metrics.jsonl"
CONFIG_FILE = "config.json"
STARTS_FILE = "starts.jsonl"
WANDB_DIR = "wandb"
# Holds these files in a transformers trainer's output folder, whose own config.json is the model's.
# That trainer uploads nothing whose name begins with an underscore.
MIXIN_DIR = "_ds_tp_metrics"

Row = Mapping[str, float]


def encode_row(row: Row) -> str:
    """Encode a row as one line of strict JSON, in which NaN and infinity become null."""
    return json.dumps({key: value if math.isfinite(value) else None for key, value in row.items()}) + "\n"


def decode_row(line: bytes) -> Row:
    row = from_json(line)  # several times as fast as the standard library on rows of floats
    if not isinstance(row, dict) or not isinstance(row.get("step"), int):
        raise ValueError("no step")
    return {key: math.nan if value is None else value for key, value in row.items()} if b"null" in line else row


def read_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of a metrics file. An incomplete last line, from a killed or running job, is skipped."""
    with path.open("rb") as file:
        for position, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):
                return
            try:
                yield decode_row(line)
            except ValueError:
                raise UserError(f"{path}, line {position}: not a step's metrics. Repair or delete the line.") from None


def read_config(run_dir: Path) -> dict[str, Any]:
    return json.loads((run_dir / CONFIG_FILE).read_text(encoding="utf-8"))


class MetricsWriter:
    """Appends to a metrics file, after dropping the rows from `first_step` on, which are about to be run again."""

    def __init__(self, path: Path, first_step: int) -> None:
        self._path = path
        rows = read_rows(path) if first_step > 1 and path.exists() else ()
        replace_file(path, (encode_row(row) for row in rows if row["step"] < first_step))

    def append(self, row: Row) -> None:
        # Closing is what makes a row visible to other hosts on NFS, and it costs microseconds.
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(encode_row(row))


class Facts(BaseModel):
    """Facts about a run that advice needs, and that are not in its config."""

    hosts: list[str] = []  # of each rank
    device: str = ""
    heads: int = 0
    layers: int = 0
    can_pipeline: bool = False
    reads_token_files: bool = False  # directly, and not through the token cache
    deals_samples: bool = False  # to dp ranks and micro-batches, by their cost
    is_mixin: bool = False  # a script's trainer ran it, so the config is only a description


class Start(BaseModel):
    """One start or resume of a run. Each may have a different layout; `config.json` has only the latest."""

    first_step: int
    config: dict[str, Any]
    facts: Facts | None = None  # None for a run of the first release, where it may cover several starts


def read_starts(run_dir: Path) -> list[Start]:
    path = run_dir / STARTS_FILE
    if not path.exists():
        return [Start(first_step=1, config=read_config(run_dir))] if (run_dir / CONFIG_FILE).exists() else []
    try:
        return [Start.model_validate_json(line) for line in path.read_bytes().splitlines()]
    except ValidationError:
        raise UserError(f"{path} is damaged. Delete it: only the layouts of earlier starts are lost.") from None


def record_start(run_dir: Path, first_step: int, config: Mapping[str, Any], facts: Facts) -> Start:
    """Record this start, and drop the starts whose steps are about to be run again."""
    earlier: Sequence[Start] = read_starts(run_dir) if first_step > 1 else ()
    start = Start(first_step=first_step, config=dict(config), facts=facts)
    kept = [*(each for each in earlier if each.first_step < first_step), start]
    replace_file(run_dir / STARTS_FILE, (f"{each.model_dump_json()}\n" for each in kept))
    replace_file(run_dir / CONFIG_FILE, [json.dumps(config, indent=2), "\n"])
    return start
