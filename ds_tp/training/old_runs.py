"""Keeping a run on the samples and the model config that it began with, though later releases read them otherwise."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ds_tp.checkpoint.provenance import stored_config
from ds_tp.config import Config, ModelConfig
from ds_tp.data import Dataset
from ds_tp.data.cache.entries import FORMAT
from ds_tp.errors import UserError
from ds_tp.hf.config import hf_config_from, read_hf_config
from ds_tp.hf.fields import HfConfig
from ds_tp.hf.overrides import ROPE
from ds_tp.training.resume import model_changes, sample_changes


def old_format(resumed: dict[str, Any], config: Config) -> int | None:
    """The cache format in which the run of this checkpoint read its data, if that is an earlier one.

    A new stage that cuts or orders its samples in another way has none to keep, and gets today's rules.
    """
    cache_format = resumed.get("cache_format", 1)
    if not resumed.get("data_fingerprint") or sample_changes(resumed["config"], config.to_dict()):
        return None
    return cache_format if cache_format < FORMAT else None


def open_as_trained(
    open_in: Callable[[int], Dataset], cache_format: int, fingerprint: str, notices: list[str]
) -> tuple[Dataset, int]:
    """The data set with this fingerprint, and its format. If `cache_format` does not give it either, today's."""
    today: Dataset | UserError
    try:
        today = open_in(FORMAT)
    except UserError as error:
        today = error
    if isinstance(today, UserError) or today.fingerprint != fingerprint or today.is_best_fit:
        with suppress(UserError):
            if (old := open_in(cache_format)).fingerprint == fingerprint:
                now = f"is now refused ({today})" if isinstance(today, UserError) else "now gives other samples"
                notices.append(
                    "WARNING: this run began on data that an earlier ds_tp misread, or packed or mixed in another "
                    f"way, and that {now}. It goes on with the samples that it began with. `ds-tp tokenize --show 3` "
                    "shows them, and with train.resume=never the corrected ones. To train on those, export the model "
                    "and start a new run from it."
                )
                return old, cache_format
    if isinstance(today, UserError):
        raise today
    return today, FORMAT


def open_as_evaluated(open_in: Callable[[int], Dataset], cache_format: int, notices: list[str]) -> tuple[Dataset, int]:
    """The held-out data of a run whose training data needs no earlier format, so that its losses stay comparable."""
    try:
        today = open_in(FORMAT)
    except UserError as error:
        notices.append(f"WARNING: this run evaluates on data that an earlier ds_tp misread: {error}")
        return open_in(cache_format), cache_format
    if today.is_best_fit:
        with suppress(UserError):
            if (old := open_in(cache_format)).fingerprint == today.fingerprint:
                notices.append("WARNING: this run goes on evaluating as it began, on chats cut at the samples' ends.")
                return old, cache_format
    return today, FORMAT


def config_as_trained(model: ModelConfig, resumed: dict[str, Any], notices: list[str]) -> HfConfig:
    """`resumed` is the checkpoint's metadata. If the overrides or the source have changed, the config is today's."""
    hf_config = read_hf_config(model)
    if not (model.overrides and "config" in resumed and _has_same_overrides(model, resumed)):
        return hf_config
    if resumed.get("source_config") not in (None, stored_config(model.name_or_path)):
        return hf_config
    if not (changes := _changes_since(resumed, hf_config)):
        return hf_config
    notices.append(
        f"WARNING: an earlier ds_tp read this run's model.overrides in another way: {'; '.join(changes)}. The run goes "
        "on with the config that it began with. To train with today's, start a new run in another train.output_dir."
    )
    return hf_config_from(resumed["model"])


def _has_same_overrides(model: ModelConfig, resumed: dict[str, Any]) -> bool:
    """The first release recorded a block of rotary settings with the defaults that transformers had filled in."""
    then, now = resumed["config"]["model"]["overrides"], model.overrides
    name = ROPE if ROPE in now else "rope_scaling"
    if then == now or "source_config" in resumed or not now.get(name) or then | {name: now[name]} != now:
        return then == now
    beside = {} if name == ROPE else {"rope_theta": resumed["model"][ROPE].get("rope_theta")}
    with suppress(UserError):
        return not _changes_since(resumed, hf_config_from(resumed["model"] | {ROPE: beside | now[name]}))
    return False


def _changes_since(resumed: dict[str, Any], hf_config: HfConfig) -> list[str]:
    return model_changes(resumed["model"], json.loads(json.dumps(hf_config.to_dict())))
