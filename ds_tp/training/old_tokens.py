"""Keeping a run on the tokens that it began with, when a later release reads its data in another way."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ds_tp.data import Dataset
from ds_tp.data.cache import FORMAT
from ds_tp.errors import UserError


def old_format(resumed: dict[str, Any]) -> int | None:
    """The cache format in which the run of this checkpoint read its data, if that is an earlier one."""
    cache_format = resumed.get("cache_format", 1)
    return cache_format if resumed.get("data_fingerprint") and cache_format < FORMAT else None


def open_as_trained(
    open_in: Callable[[int], Dataset], cache_format: int, fingerprint: str, notices: list[str]
) -> tuple[Dataset, int]:
    """The data set with this fingerprint, and its format. If `cache_format` does not give it either, today's."""
    today: Dataset | UserError
    try:
        today = open_in(FORMAT)
    except UserError as error:
        today = error
    if isinstance(today, UserError) or today.fingerprint != fingerprint:
        with suppress(UserError):
            if (old := open_in(cache_format)).fingerprint == fingerprint:
                now = (
                    f"is now refused ({today})" if isinstance(today, UserError) else "now gives other tokens or labels"
                )
                notices.append(
                    f"WARNING: this run began on data that an earlier ds_tp misread, and that {now}. It goes on with "
                    "the tokens that it began with. `ds-tp tokenize --show 3` shows them, and with train.resume=never "
                    "the corrected ones. To train on those, export the model and start a new run from it."
                )
                return old, cache_format
    if isinstance(today, UserError):
        raise today
    return today, FORMAT
