"""Turning the model or run config that the user names into a config, and the choices that the user has pinned."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from ds_tp import hub
from ds_tp.config import Config, ModelConfig, ParallelismConfig
from ds_tp.config.deepspeed.batch import BATCH_KEYS
from ds_tp.config.deepspeed.keys import KEYS, ZERO_KEYS
from ds_tp.config.overrides import apply_changes, parse_overrides
from ds_tp.config.parallelism import is_auto
from ds_tp.config.reading import read_settings
from ds_tp.config.validation import AnyCase, ConfigErrors, validate_keys
from ds_tp.errors import UserError
from ds_tp.hf.config import computed_fields
from ds_tp.planner.job import CHOICES, Pins, global_batch

PLACEHOLDER_DATA = "corpus.jsonl"

_ANY_STAGE = {CHOICES["zero"]: 1}  # suits every other setting; it stands in until a layout is chosen
_DEVICE = CHOICES["optimizer_device"]
_PP_ENGINE = "parallelism.pp_engine"
_NAMES = {key: name for name, key in CHOICES.items()}
_NAMES |= {f"parallelism.{long}": short for long, short in ParallelismConfig.long_names.items()}
_RULES = {name: field.rebuild_annotation() for name, field in ParallelismConfig.model_fields.items()}
_RULES |= KEYS | ZERO_KEYS | {"device": Annotated[Literal["cpu", "none"], AnyCase]}


def split_pins(overrides: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split overrides into those that pin one of the planner's choices, by its name, and the others, by their key."""
    findings, others = ConfigErrors(), {}
    pins: dict[str, Any] = {}
    for key, value in parse_overrides(overrides, findings):
        if key in _NAMES:
            section, _, leaf = CHOICES[_NAMES[key]].rpartition(".")
            passed = validate_keys(_RULES, {leaf: value}, section, findings)
            pins |= {_NAMES[key]: passed[leaf]} if passed else {}
        if key not in _NAMES or key == _DEVICE:  # the config's own offload is a pin too, which this replaces
            others[key] = value
    findings.raise_mistakes()
    if is_auto(others.get("parallelism")):  # which is what is being done
        del others["parallelism"]
    return pins, others


def pins_in(config: Config) -> Pins:
    """The choices that a config makes for the planner. One that names a layout makes only that of the offload."""
    settings, zero = config.deepspeed, config.deepspeed["zero_optimization"]
    pins = {"optimizer_device": zero.get("offload_optimizer", {}).get("device")}
    if config.parallelism.is_auto:
        pins["zero"] = zero.get("stage", 3 if "offload_param" in zero else None)
        pins["micro"], pins["accumulation"] = map(settings.get, BATCH_KEYS[1:])
        pins["pp"] = 1 if zero.get("overlap_comm") else None  # the pipeline engine refuses it
    return {name: value for name, value in pins.items() if value is not None}


def without_layout(config: Config, changes: Mapping[str, Any] | None = None) -> Config:
    """The config with the planner's choices cleared, and then with the changes, which need not suit the old layout."""
    changes = changes or {}
    blank = {key: None for key in CHOICES.values() if key != _DEVICE} | _ANY_STAGE
    pipeline = _any_pipeline(changes.get(_PP_ENGINE, config.parallelism.pp_engine))
    return config.updated({**blank, "deepspeed.train_batch_size": global_batch(config), **pipeline, **changes})


class Request(NamedTuple):
    config: Config  # with no layout
    pins: Pins  # that the file makes
    ranks: int | None  # of the file's layout


def read_request(target: str, changes: Mapping[str, Any], default_dtype: str) -> Request:
    """Read a model or a run's config, and make the changes."""
    findings, path = ConfigErrors(), Path(target)
    stored = read_settings(path, findings) if path.is_file() or path.suffix in (".json", ".yaml", ".yml") else None
    findings.raise_mistakes()
    if stored is not None and "model_type" not in stored:
        given = Config.from_file(path)
        config = without_layout(given, changes)
        if given.parallelism.is_auto:
            return Request(config, pins_in(given), None)
        return Request(config, pins_in(config), given.parallelism.world_size)

    if not {"data.seq_len", "deepspeed.train_batch_size"} <= changes.keys():
        raise UserError("To plan for a model, give --seq-len and --batch-size.")
    settings = {
        "model": _model_section(target, stored),
        "data": {"path": PLACEHOLDER_DATA},
        "train": {"steps": 100},
        "deepspeed": {"bf16": {"enabled": default_dtype == "bf16"}},
    }
    settings = apply_changes(
        settings, {**changes, **_ANY_STAGE, **_any_pipeline(changes.get(_PP_ENGINE))}.items(), findings
    )
    findings.raise_mistakes()
    config = Config(**settings)
    if _lacks_weights(config.model) and not (config.model.has_lora or config.model.freeze or "model.init" in changes):
        config = config.updated({"model.init": "random"})
    return Request(config, pins_in(config), None)


def weights_notice(model: ModelConfig) -> str | None:
    """A warning for the user if the config would load no weights."""
    if model.init == "random":
        return "It trains from random weights. To fine-tune, set model.name_or_path and model.init=pretrained."
    if _lacks_weights(model):
        return f"{model.name_or_path} has no weights. Add them before you train, or set model.name_or_path."
    return None


def _lacks_weights(model: ModelConfig) -> bool:
    return (
        model.name_or_path is not None and (folder := Path(model.name_or_path)).is_dir() and not hub.has_weights(folder)
    )


def _any_pipeline(pp_engine: object) -> dict[str, int]:
    """A stand-in pp for DualPipeV, which the config refuses without a pipeline."""
    return {CHOICES["pp"]: 2} if str(pp_engine).lower() == "dualpipev" else {}


def _model_section(target: str, stored: dict[str, Any] | None) -> dict[str, Any]:
    path = Path(target)
    if stored is not None and path.name != "config.json":  # transformers would not find it, so the config holds it
        kept = {*computed_fields(stored), "rope_theta", "rope_scaling"}
        return {"overrides": {name: value for name, value in stored.items() if name in kept}}
    folder = path if stored is None else path.parent
    return {"name_or_path": str(folder) if folder.is_dir() else target}
