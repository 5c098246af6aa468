"""Laying a DeepSpeed file over a config's own `deepspeed` block."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ds_tp.config.deepspeed.batch import BATCH_KEYS
from ds_tp.config.deepspeed.keys import UNSET, respelt, setting_of
from ds_tp.config.validation import ConfigErrors

OVERLAY = "deepspeed_config"
_DEPTH = 3  # of optimizer.params.lr
_RATE, _PEAK = ("optimizer", "params", "lr"), ("scheduler", "params", "warmup_max_lr")

_Path = tuple[str, ...]


def overlaid(block: Any, file: Any, mistakes_in: Callable[[Any], list[str]], findings: ConfigErrors) -> Any:
    """The file's values, and the block's wherever the file has none or "auto", unless they would be a mistake there."""
    if not isinstance(file, Mapping):
        return file
    merged = respelt(file, findings)
    given = {setting_of(path) for path, value in leaves(merged) if value not in UNSET}
    if _RATE in given:  # the block's peak would replace it
        given.add(_PEAK)
    spare = {
        path: value
        for path, value in leaves(respelt(block, ConfigErrors()))
        if value not in UNSET and not any(setting_of(path)[:depth] in given for depth in range(1, _DEPTH + 1))
    }
    kept = spare if not mistakes_in(_with(merged, spare)) else _compatible(merged, spare, mistakes_in)
    if kept:
        findings.notices.append(f"{OVERLAY} leaves these to the config's own deepspeed block: {_listed(kept)}.")
    if dropped := {path: value for path, value in spare.items() if path not in kept}:
        findings.notices.append(f"These do not go with {OVERLAY}, and are dropped: {_listed(dropped)}.")
    return _with(merged, kept)


def leaves(block: object, depth: int = _DEPTH) -> Iterator[tuple[_Path, Any]]:
    """The path and the value of each setting."""
    if isinstance(block, Mapping):
        for name, value in block.items():
            if isinstance(value, Mapping) and depth > 1:
                yield from (((name, *path), leaf) for path, leaf in leaves(value, depth - 1))
            else:
                yield (name,), value


def dotted(path: _Path) -> str:
    return ".".join(map(str, path))


def _compatible(
    file: Mapping[str, Any], spare: dict[_Path, Any], mistakes_in: Callable[[Any], list[str]]
) -> dict[_Path, Any]:
    """Those that add no mistake, taken one by one. The global batch comes first, since it shapes the result."""
    kept: dict[_Path, Any] = {}
    mistakes = set(mistakes_in(file))
    order = dict.fromkeys([*((key,) for key in BATCH_KEYS if (key,) in spare), *spare])
    for path in [*order, *order]:  # twice, since one may need another that follows it
        if path not in kept and (left := set(mistakes_in(_with(file, kept | {path: spare[path]})))) <= mistakes:
            kept[path], mistakes = spare[path], left
    return kept


def _with(block: Mapping[str, Any], values: Mapping[_Path, Any]) -> dict[str, Any]:
    result = dict(block)
    for (*outer, name), value in values.items():
        inner = result
        for step in outer:
            inner[step] = dict(inner[step]) if isinstance(inner.get(step), Mapping) else {}
            inner = inner[step]
        for spelling in [other for other in inner if setting_of((other,)) == setting_of((name,))]:
            del inner[spelling]
        inner[name] = value
    return result


def _listed(values: Mapping[_Path, Any]) -> str:
    return ", ".join(f"{dotted(path)}: {value}" for path, value in values.items())
