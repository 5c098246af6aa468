"""Reads offline W&B runs back from their `.wandb` files, for which the client has no Python reader."""

import json
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

# The file is a LevelDB log: a header, then records cut into fragments that never cross a block.
BLOCK_BYTES = 32768
FILE_HEADER_BYTES = 7
FRAGMENT_HEADER = struct.Struct("<IHB")  # checksum, length, kind
WHOLE, LAST = 1, 4


def read_records(output_dir: str | Path) -> Iterator[Any]:
    """The records of every offline run under `output_dir`, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record  # slow, and ranks that import a test module do not need it

    for path in sorted(Path(output_dir).glob("wandb/offline-run-*/*.wandb")):
        data, position, pending = path.read_bytes(), FILE_HEADER_BYTES, b""
        while position + FRAGMENT_HEADER.size <= len(data):
            if (padding := -position % BLOCK_BYTES) in range(1, FRAGMENT_HEADER.size):
                position += padding
                continue
            _, length, kind = FRAGMENT_HEADER.unpack_from(data, position)
            position += FRAGMENT_HEADER.size + length
            pending += data[position - length : position]
            if kind in (WHOLE, LAST) and position <= len(data):
                yield Record.FromString(pending)
                pending = b""


def read_run(output_dir: str | Path) -> tuple[dict[str, Any], list[dict[str, Any]], list[Any]]:
    """The newest config, all history rows, and one run record (id, project, group, ...) for each file."""
    config, history, runs = {}, [], []
    for record in read_records(output_dir):
        if record.HasField("run"):
            runs.append(record.run)
            config = _to_dict(record.run.config.update)
        elif record.HasField("history"):
            history.append(_to_dict(record.history.item))
    return config, history, runs


def _to_dict(items: Iterable[Any]) -> dict[str, Any]:
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
