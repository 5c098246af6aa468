"""Merging a `deepspeed_config` file, the overlay, into a config's `deepspeed` block."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ds_tp.config.deepspeed.batch import BATCH_KEYS
from ds_tp.config.deepspeed.keys import UNSET, normalise_spellings, setting_of
from ds_tp.config.validation import ConfigErrors

OVERLAY = "deepspeed_config"
_DEPTH = 3  # of optimizer.params.lr
_RATE, _PEAK = ("optimizer", "params", "lr"), ("scheduler", "params", "warmup_max_lr")

_Path = tuple[str, ...]


def overlaid(block: Any, file: Any, mistakes_in: Callable[[Any], list[str]], errors: ConfigErrors) -> Any:
    """Merge `file` over `block`.

    The block supplies each value that the file leaves out or sets to "auto". Such a value is dropped, with a notice, if
    it conflicts with the file: that is, if it makes `mistakes_in` report a new mistake.
    """
    if not isinstance(file, Mapping):
        return file
    merged = normalise_spellings(file, errors)
    given = {setting_of(path) for path, value in leaves(merged) if value not in UNSET}
    if _RATE in given:  # the block's warmup_max_lr would override the file's lr
        given.add(_PEAK)
    inherited = {
        path: value
        for path, value in leaves(normalise_spellings(block, ConfigErrors()))
        if value not in UNSET and not any(setting_of(path)[:depth] in given for depth in range(1, _DEPTH + 1))
    }
    kept = (
        inherited if not mistakes_in(_with_values(merged, inherited)) else _compatible(merged, inherited, mistakes_in)
    )
    if kept:
        errors.notices.append(f"Not set by {OVERLAY}, so taken from the deepspeed section: {_listed(kept)}.")
    if dropped := {path: value for path, value in inherited.items() if path not in kept}:
        errors.notices.append(f"These settings conflict with {OVERLAY}, and are dropped: {_listed(dropped)}.")
    return _with_values(merged, kept)


def leaves(block: object, depth: int = _DEPTH) -> Iterator[tuple[_Path, Any]]:
    """Yield the path and the value of each setting, going at most `depth` levels down."""
    if isinstance(block, Mapping):
        for name, value in block.items():
            if isinstance(value, Mapping) and depth > 1:
                yield from (((name, *path), leaf) for path, leaf in leaves(value, depth - 1))
            else:
                yield (name,), value


def dotted(path: _Path) -> str:
    return ".".join(map(str, path))


def _compatible(
    file: Mapping[str, Any], inherited: dict[_Path, Any], mistakes_in: Callable[[Any], list[str]]
) -> dict[_Path, Any]:
    """Add the inherited values to the file one at a time, and return those that cause no new mistake.

    The global batch size is tried first, because dropping it would change the training result.
    """
    kept: dict[_Path, Any] = {}
    mistakes = set(mistakes_in(file))
    order = dict.fromkeys([*((key,) for key in BATCH_KEYS if (key,) in inherited), *inherited])
    for path in [*order, *order]:  # twice, since one may need another that follows it
        if (
            path not in kept
            and (left := set(mistakes_in(_with_values(file, kept | {path: inherited[path]})))) <= mistakes
        ):
            kept[path], mistakes = inherited[path], left
    return kept


def _with_values(block: Mapping[str, Any], values: Mapping[_Path, Any]) -> dict[str, Any]:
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
