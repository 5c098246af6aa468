"""Data sets of the `datasets` library: their revision on the hub, and the rows that a split names."""

import importlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from ds_tp.data.cache.entries import Cache, reading
from ds_tp.data.sources.paths import HfSource, Source, stamp
from ds_tp.errors import UserError
from ds_tp.outputs import commit

Revisions = dict[str, str | None]
"""The commit at which each hub data set is read. None if the hub has never answered."""


def at_revision(source: HfSource, revisions: Revisions, cache: Cache) -> HfSource:
    """Pin a hub data set to its commit in `revisions`. If it has none yet, the newest commit is added there."""
    if Path(source.name).exists():
        return source
    if source.name not in revisions:
        revisions[source.name] = _newest_revision(source.name, cache)
    return replace(source, revision=revisions[source.name])


def _newest_revision(name: str, cache: Cache) -> str | None:
    """Ask the hub for the newest commit. If it cannot be reached, return the last one recorded in the cache."""
    from huggingface_hub import constants, dataset_info

    record = cache.entry("revision", name).with_suffix(".revision")
    last = record.read_text() if record.exists() else None
    newest = last
    with suppress(Exception):  # the hub's errors and its HTTP client's have no common base
        newest = dataset_info(name, expand=["sha"], timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
    if newest and newest != last:
        with cache.building(record) as draft:
            (draft / record.name).write_text(newest)
            commit(draft / record.name, record)
    return newest


def load_split(source: HfSource) -> Any:
    """Load the source's rows as a `datasets.Dataset`."""
    if not source.is_saved():
        return _load(source, source.split)
    splits = _splits(source)
    if source.split in splits:
        return splits[source.split]
    parts = [splits[name].select(rows) for name, rows in _parts(source, splits)]
    return import_extra("datasets", source).concatenate_datasets(parts)


def without_held_out(source: HfSource, held_out: HfSource, cache: Cache) -> tuple[HfSource | None, int]:
    """Remove the rows that are also in `held_out`. Return what is left, or None, and how many were removed."""
    if _identity(source) != _identity(held_out):
        return source, 0
    entry = cache.entry("held out", stamp(source), held_out.split)  # so that a warm open need not load the data set
    cache.build_once(entry, lambda draft: (draft / "split.json").write_text(json.dumps(_difference(source, held_out))))
    with reading(entry):
        split, shared = json.loads((entry / "split.json").read_text())
    if not shared:
        return source, 0
    return (replace(source, split=split) if split else None), shared


def _identity(source: HfSource) -> tuple[Path, str]:
    return Path(source.name).resolve(), source.config or "default"


def _difference(source: HfSource, held_out: HfSource) -> tuple[str, int]:
    """Return a split expression for the rows that are not held out, and the number of rows that are."""
    splits = _splits(source)
    parts = kept = _parts(source, splits)
    for held_name, held in _parts(held_out, splits):
        pieces = []
        for name, rows in kept:
            before, after = range(rows.start, min(rows.stop, held.start)), range(max(rows.start, held.stop), rows.stop)
            pieces += [(name, before), (name, after)] if splits[name] is splits[held_name] else [(name, rows)]
        kept = [(name, rows) for name, rows in pieces if rows]
    shared = sum(len(rows) for _, rows in parts) - sum(len(rows) for _, rows in kept)
    return "+".join(f"{name}[{rows.start}:{rows.stop}]" for name, rows in kept), shared


def _splits(source: HfSource) -> dict[str, Any]:
    """Load all the splits. A single saved Dataset is available as `train`, and as the split that it was saved from."""
    loaded = _load(source, None)
    return loaded if isinstance(loaded, dict) else {"train": loaded, str(loaded.split or "train"): loaded}


def _parts(source: HfSource, splits: dict[str, Any]) -> list[tuple[str, range]]:
    """Return the ranges of rows that a split such as `train[:80%]+test` names."""
    sizes = {name: len(table) for name, table in splits.items()}
    if source.split in sizes:
        return [(source.split, range(sizes[source.split]))]
    if source.split == "all" and not source.is_saved():
        return [(name, range(size)) for name, size in sizes.items()]
    try:
        parts = import_extra("datasets", source).ReadInstruction.from_spec(source.split).to_absolute(sizes)
    except ValueError as error:
        raise UserError(
            f"{source} has no split {source.split!r}. Put one of {', '.join(splits)} after the @, "
            "or a slice such as train[:80%]."
        ) from error
    return [(part.splitname, range(part.from_, max(part.from_, part.to))) for part in parts]


def _load(source: HfSource, split: str | None) -> Any:
    datasets = import_extra("datasets", source)
    try:
        if source.is_saved():
            return datasets.load_from_disk(source.name)
        return datasets.load_dataset(source.name, source.config, split=split, revision=source.revision)
    except Exception as error:  # `datasets` raises many kinds, with no common base.
        raise UserError(f"Cannot load {source}: {error}") from error


def import_extra(module: str, source: Source) -> ModuleType:
    """Import a library of the `datasets` extra, or tell the user how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"Reading {source} needs {module}. In a clone of ds_tp, run: pip install '.[datasets]'"
        ) from error
