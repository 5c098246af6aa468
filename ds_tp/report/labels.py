"""Names for runs, made of what tells them apart."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ds_tp.report.run import Run, layout


def _settings(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        key = prefix + name
        if key in ("wandb", "train.output_dir"):
            continue
        if isinstance(value, Mapping):
            yield from _settings(value, f"{key}.")
        else:
            yield key, f"{'zero' if key == 'deepspeed.zero_optimization.stage' else name}={value}"


def label_runs(runs: Sequence[Run]) -> list[str]:
    """Each run's layout and modes where those differ, then as many other settings as make the labels distinct."""
    parallelisms = [run.config["parallelism"] for run in runs]
    if len(runs) == 1:
        return [f"{layout(parallelisms[0])}, {parallelisms[0]['tp_mode']}"]

    layouts = [layout(parallelism) for parallelism in parallelisms]
    modes = [[parallelism[key] for parallelism in parallelisms] for key in ("tp_mode", "cp_mode")]
    columns = [column for column in (layouts, *modes) if len(set(column)) > 1]

    settings = [dict(_settings(run.config)) for run in runs]
    keys = dict.fromkeys(key for own in settings for key in own)
    others = [[own.get(key, "") for own in settings] for key in keys]
    for column in (*others, [run.path.name for run in runs], [str(run.path) for run in runs]):
        if len(set(zip(*columns, column, strict=True))) > max(1, len(set(zip(*columns, strict=True)))):
            columns.append(column)
    return [", ".join(filter(None, parts)) for parts in zip(*columns or [layouts], strict=True)]
