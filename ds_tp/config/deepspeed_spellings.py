"""DeepSpeed has two spellings for some keys. Checks and overlays see one."""

from collections.abc import Mapping
from typing import Any

from ds_tp.config.deepspeed_keys import ZERO_KEYS, is_off
from ds_tp.config.findings import ConfigErrors

_STAGE_3 = "stage3_"
_OLD_OFFLOADS = {"cpu_offload": "offload_optimizer", "cpu_offload_param": "offload_param"}


def respelt(settings: Any, findings: ConfigErrors) -> Any:
    """A copy, in which the keys that ds_tp reads have their usual names."""
    if not isinstance(settings, Mapping):
        return settings
    block = dict(settings)
    if "bfloat16" in block:
        _move(block, "bfloat16", "bf16", block["bfloat16"], "deepspeed", findings)
    if isinstance(block.get("zero_optimization"), Mapping):
        zero = block["zero_optimization"] = dict(block["zero_optimization"])
        for name, value in list(zero.items()):
            if name in _OLD_OFFLOADS and isinstance(value, bool):
                offload = {"device": "cpu" if value else "none"}
                _move(zero, name, _OLD_OFFLOADS[name], offload, "deepspeed.zero_optimization", findings)
            elif f"{_STAGE_3}{name}" in {*ZERO_KEYS, *zero}:
                _move(zero, name, f"{_STAGE_3}{name}", value, "deepspeed.zero_optimization", findings)
    return block


def setting_of(path: tuple[str, ...]) -> tuple[str, ...]:
    """The same for both names of a ZeRO-3 key, whose prefix is optional."""
    return tuple(str(name).removeprefix(_STAGE_3) for name in path)


def _move(block: dict[str, Any], old: str, new: str, value: object, prefix: str, findings: ConfigErrors) -> None:
    written = block.pop(old)
    is_switched_off = is_off(value) and (old == "bfloat16" or old in _OLD_OFFLOADS)
    if block.setdefault(new, value) != value and not is_switched_off:
        findings.refuse(f"{prefix}.{old}", written, f"{new} is the same setting; keep one of them")
