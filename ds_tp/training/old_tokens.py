"""Keeping a run on the tokens that it began with, when a later release reads its data in another way."""

from collections.abc import Callable
from contextlib import suppress

from ds_tp.config import Config
from ds_tp.data import Dataset
from ds_tp.data.cache import FORMAT
from ds_tp.errors import UserError
from ds_tp.training.folder import resumed_metadata


def format_1_fingerprint(config: Config) -> str | None:
    """The fingerprint of the data that the run's checkpoint was trained on, if it read that as cache format 1."""
    metadata = resumed_metadata(config)
    return metadata.get("data_fingerprint") if metadata.get("cache_format", 1) == 1 else None


def open_as_trained(open_in: Callable[[int], Dataset], fingerprint: str, notices: list[str]) -> tuple[Dataset, int]:
    """The data set that has this fingerprint, and its cache format. If neither format gives it, today's."""
    today: Dataset | UserError
    try:
        today = open_in(FORMAT)
    except UserError as error:
        today = error
    if isinstance(today, UserError) or today.fingerprint != fingerprint:
        with suppress(UserError):
            if (old := open_in(1)).fingerprint == fingerprint:
                now = (
                    f"is now refused ({today})" if isinstance(today, UserError) else "now gives other tokens or labels"
                )
                notices.append(
                    f"WARNING: this run began on data that an earlier ds_tp misread, and that {now}. It goes on with "
                    "the tokens that it began with. `ds-tp tokenize --show 3` shows them, and with train.resume=never "
                    "the corrected ones. To train on those, export the model and start a new run from it."
                )
                return old, 1
    if isinstance(today, UserError):
        raise today
    return today, FORMAT
