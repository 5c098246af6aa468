"""The frame around a rank's work."""

import faulthandler
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from ds_tp.launch import rank_status
from ds_tp.launch.lifetime import signal_when_parent_dies
from ds_tp.launch.reporting import is_under_deepspeed_or_torchrun, own_failure, report, start_monitor


def run_rank(work: Callable[[], None]) -> None:
    """Run `work`, and end the process with one message if it fails."""
    faulthandler.enable(2)  # a crash in native code shows where Python was
    if descriptor := os.environ.pop(rank_status.DESCRIPTOR_VARIABLE, None):
        rank_status.send_to(int(descriptor))
    elif is_under_deepspeed_or_torchrun():
        signal_when_parent_dies(signal.SIGTERM)
    start_monitor()
    try:
        work()
    except Exception as error:
        _fail(error, aloud=not descriptor)
    except SystemExit as error:
        if error.code and _has_joined():
            _fail(error, aloud=not descriptor)
        raise
    if _has_joined():
        sys.modules["torch.distributed"].destroy_process_group()


def _has_joined() -> bool:
    return (dist := sys.modules.get("torch.distributed")) is not None and dist.is_initialized()


def _fail(error: BaseException, *, aloud: bool) -> NoReturn:
    failure = own_failure(error)
    with suppress(OSError):
        sys.stdout.flush()
    report(failure, aloud=aloud)
    os._exit(failure.status)  # a normal exit would wait for collectives that can never finish
