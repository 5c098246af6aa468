"""Keeping a run on the model config that it began with, when a later release reads its overrides in another way."""

import json
from contextlib import suppress
from typing import Any

from ds_tp.checkpoint.provenance import stored_config
from ds_tp.config import ModelConfig
from ds_tp.errors import UserError
from ds_tp.hf.config import hf_config_from, read_hf_config
from ds_tp.hf.merging import ROPE
from ds_tp.hf.tested_types import HfConfig
from ds_tp.training.resume import model_changes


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
