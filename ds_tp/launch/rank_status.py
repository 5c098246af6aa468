"""What a rank tells the process that watches it: one JSON object per line, on a file descriptor."""

import json
import os
from contextlib import suppress
from typing import Any, TypedDict, Unpack

DESCRIPTOR_VARIABLE = "DS_TP_NOTES_FD"
_descriptor: int | None = None


class RankStatus(TypedDict, total=False):
    failure: tuple[Any, ...]  # a `Failure`
    log: tuple[str, int]  # the rank's log, and its size when the rank opened it
    hub: tuple[str, int, str]  # where rank 0's monitor listens, and the job's token
    training: bool


def send_to(descriptor: int) -> None:
    global _descriptor
    _descriptor = descriptor


def is_watched() -> bool:
    return _descriptor is not None


def tell(**status: Unpack[RankStatus]) -> None:
    if _descriptor is not None:
        with suppress(OSError):  # a run does not depend on its watcher
            os.write(_descriptor, json.dumps(status).encode() + b"\n")


def parse(data: bytes) -> RankStatus:
    """Return the newest value of each field. An incomplete last line is ignored."""
    status: RankStatus = {}
    for line in data.split(b"\n")[:-1]:
        status.update(json.loads(line))
    return status
