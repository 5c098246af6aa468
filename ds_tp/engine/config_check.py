"""Checks the keys that ds_tp passes on against DeepSpeed's own classes. DeepSpeed would ignore a misspelt one."""

from collections.abc import Iterable, Mapping
from typing import Any

from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig, DeepSpeedZeroOffloadParamConfig
from pydantic import BaseModel, ValidationError

from ds_tp.config.deepspeed.keys import KEYS, OFFLOADS
from ds_tp.config.suggestions import advice
from ds_tp.config.validation import ConfigErrors, explain

CLASSES: dict[str, type[BaseModel]] = {
    "bf16": DeepSpeedBF16Config,
    "fp16": DeepSpeedFP16Config,
    "zero_optimization": DeepSpeedZeroConfig,
    "zero_optimization.offload_optimizer": DeepSpeedZeroOffloadOptimizerConfig,
    "zero_optimization.offload_param": DeepSpeedZeroOffloadParamConfig,
}
_ANY_BATCH = {"train_micro_batch_size_per_gpu": 1}  # ours are checked already, and DeepSpeed counts cp ranks in its own


class _Watched(dict[str, Any]):
    """A dict that records the keys that are looked up in it."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.asked: set[object] = set()

    def __contains__(self, key: object) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def keys(self) -> Any:
        return self  # for `key in block.keys()`


def check_with_deepspeed(settings: Mapping[str, Any]) -> None:
    """Refuse a normalised config that has a key which DeepSpeed does not read, or a value which it rejects."""
    findings = ConfigErrors()
    for key, kind in CLASSES.items():
        block = settings
        for name in key.split("."):
            block = block.get(name, {})
        _check_block(kind, {name: block[name] for name in block if name not in OFFLOADS}, f"deepspeed.{key}", findings)
    if passed_on := {key: value for key, value in settings.items() if key not in KEYS}:
        _check_passed_on(passed_on, findings)
    findings.raise_mistakes()


def names_in(kind: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in kind.model_fields.items()]


def top_level_names() -> list[str]:
    """DeepSpeed's top-level keys. No class lists them, so its parser is watched as it reads a config."""
    DeepSpeedConfig(watched := _Watched(_ANY_BATCH))
    return _names(watched.asked)


def _check_block(kind: type[BaseModel], block: Mapping[str, Any], prefix: str, findings: ConfigErrors) -> None:
    try:
        kind(**block)
    except ValidationError as error:
        for detail in error.errors():
            key = ".".join([prefix, *map(str, detail["loc"])])
            is_unknown = detail["type"] == "extra_forbidden"
            fix = f"unknown key; {advice(key, names_in(kind))}" if is_unknown else explain(detail)
            findings.refuse(key, detail["input"], fix)
    except AssertionError as error:  # an old key beside its successor
        findings.refuse(prefix, block, str(error))


def _check_passed_on(settings: Mapping[str, Any], findings: ConfigErrors) -> None:
    known = top_level_names()
    for name, value in settings.items():
        watched = _Watched(value) if isinstance(value, Mapping) else None
        try:
            DeepSpeedConfig(_ANY_BATCH | {name: value if watched is None else watched})
        except Exception as error:  # its parsers raise whatever a value runs into
            findings.refuse(f"deepspeed.{name}", value, f"DeepSpeed refuses it: {' '.join(str(error).split())}")
            continue
        if name not in known:
            findings.refuse(f"deepspeed.{name}", value, f"unknown key; {advice(f'deepspeed.{name}', known)}")
        elif watched and watched.asked:
            for inner in (inner for inner in watched if inner not in watched.asked):
                key = f"deepspeed.{name}.{inner}"
                findings.refuse(key, value[inner], f"unknown key; {advice(key, _names(watched.asked))}")


def _names(asked: Iterable[object]) -> list[str]:
    return sorted(map(str, asked))
