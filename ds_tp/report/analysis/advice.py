"""Finding why a run was slow, and the overrides that would make it faster on the same ranks and global batch."""

import math
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ds_tp.config import Config, ParallelismConfig
from ds_tp.config.overrides import format_override
from ds_tp.conventions import GRID_AXES, WORK_KINDS
from ds_tp.errors import UserError
from ds_tp.report import units
from ds_tp.report.analysis.tables import TIME_PARTS
from ds_tp.report.run import Run
from ds_tp.report.settings import settings_of
from ds_tp.sharding.shape import divisors

Cause = Literal["device", "stage", "heads", "documents", "experts"]

_LEAST_STRAGGLER_STEPS = 5
_LEAST_SPREAD = 1.2
_LEAST_SHARE_OF_STEPS = 0.8
_SAME_WEIGHTS = 1e-3  # of a rank's work: so that one more row of the vocabulary does not count
_MORE_WORK = {
    "stage": "a larger pipeline stage",
    "heads": "more attention heads",
    "documents": "longer documents",
    "experts": "busier experts",
}
Changes = dict[str, Any]
MICRO_BATCH, ACCUMULATION = "deepspeed.train_micro_batch_size_per_gpu", "deepspeed.gradient_accumulation_steps"
ZERO_STAGE = "deepspeed.zero_optimization.stage"
_TRAINER_ARGUMENTS = {MICRO_BATCH: "per_device_train_batch_size", ACCUMULATION: "gradient_accumulation_steps"}
_MOST_ADVICE = 3
_LEAST_TIMED_STEPS = 3  # for advice that rests on times
_RECENT_STEPS = 100  # a device that has recovered needs no advice
_LEAST_GAIN = 0.05  # of a step
# Every run has a little of these, so they count as a cause from this share of a step on.
_LEAST_DATA, _LEAST_PADDING, _LEAST_BUBBLE, _LEAST_TRANSFER, _LEAST_LATE = 0.1, 0.25, 0.15, 0.25, 0.15
_LEAST_ROLLOUTS = 0.5
_LOCAL_DISK = Path("/tmp")


class Straggler(NamedTuple):
    rank: int
    spread: float
    cause: Cause


def lasting_straggler(run: Run, recent: int) -> Straggler | None:
    """Return the rank that was clearly the slowest in nearly all of the `recent` steps, if there is one."""
    slowest, spread = (run.steady(f"rank/{name}")[-recent:] for name in ("slowest", "spread"))
    rank = int(np.bincount(slowest.astype(int)).argmax())
    is_late = (slowest == rank) & (spread >= _LEAST_SPREAD)
    if len(is_late) < _LEAST_STRAGGLER_STEPS or is_late.mean() < _LEAST_SHARE_OF_STEPS:
        return None
    extra = {kind: run.steady(f"rank/extra_work/{kind}")[-recent:][is_late].mean() for kind in WORK_KINDS}
    usual = float(np.median(spread[is_late]))
    # FLOPs predict time only roughly, so extra work counts as the cause if it explains half the delay.
    return Straggler(rank, usual, _cause_of_work(run, extra) if sum(extra.values()) >= (usual - 1) / 2 else "device")


def _cause_of_work(run: Run, extra: dict[str, float]) -> Cause:
    """Name the cause of the slowest rank's `extra` work, which is given by kind, relative to the median rank."""
    layout = run.config["parallelism"]
    if max(extra, key=extra.__getitem__) == "experts" and layout.get("ep", 1) > 1:
        return "experts"
    has_uneven_heads = run.facts.heads % layout["tp"]
    has_other_rows = run.facts.is_mixin and not has_uneven_heads  # there the ranks' tokens and targets differ in number
    if (extra["weights"] < _SAME_WEIGHTS or has_other_rows) and layout["dp"] * layout["cp"] > 1:
        return "documents"
    return "heads" if has_uneven_heads or layout["pp"] == 1 else "stage"


def describe_straggler(straggler: Straggler, run: Run) -> str:
    rank, layout, hosts = straggler.rank, run.config["parallelism"], run.facts.hosts
    sizes = {axis: layout[axis] for axis in GRID_AXES}
    places = dict(zip(sizes, np.unravel_index(rank, list(sizes.values()), order="F"), strict=True))
    sizes["ep"] = layout.get("ep", 1)
    places["ep"] = rank % sizes["ep"]
    where = ", ".join(f"{axis} rank {place}" for axis, place in places.items() if sizes[axis] > 1)
    why = "Its work does not explain that, so its device is slow or busy"
    return (
        f"Rank {rank}{f' on {hosts[rank]}' if hosts else ''} ({where}) computes {straggler.spread:.1f} times as long "
        f"as the median rank. {why if straggler.cause == 'device' else f'It has {_MORE_WORK[straggler.cause]}'}."
    )


def _move_ranks(config: Mapping[str, Any], factor: int, source: str, target: str) -> Changes:
    """Return the changes that divide the `source` axis by `factor`, and multiply the `target` axis by it."""
    old, engine = config["parallelism"], config["deepspeed"]
    new = old | {source: old[source] // factor, target: old[target] * factor}
    new["ep"] = math.gcd(old.get("ep", 1), new["tp"] * new["cp"] * new["dp"])
    if new["cp"] != old["cp"]:  # ring attention works for any number of heads
        new |= {"cp_mode": "ring", "ulysses_size": None}
    if new["pp"] != old["pp"] and old.get("pp_engine") == "dualpipev":
        new["pp_engine"] = "1f1b"
    changes = {f"parallelism.{name}": value for name, value in new.items()}
    if target == "pp" and engine["zero_optimization"]["stage"] > 1:
        changes[ZERO_STAGE] = 1
    if target == "pp" and engine["zero_optimization"].get("overlap_comm"):
        changes["deepspeed.zero_optimization.overlap_comm"] = False
    return changes | _batch_changes(
        config, 1 if target == "pp" else engine["train_micro_batch_size_per_gpu"], new["dp"]
    )


def _batch_changes(config: Mapping[str, Any], micro_batch: int, dp: int) -> Changes:
    """Return the batch keys that keep the global batch, with a micro-batch as near `micro_batch` as dp allows."""
    share = config["deepspeed"]["train_batch_size"] // dp
    micro_batch = math.gcd(micro_batch, share)
    return {MICRO_BATCH: micro_batch, ACCUMULATION: share // micro_batch}


def _as_overrides(run: Run, changes: Changes) -> list[str]:
    """Format the changes as command-line overrides. Return none if they would make the config invalid."""
    try:
        if run.facts.is_mixin:
            _check_layout(run.config, changes)
        else:
            Config(**run.config).updated(changes).resolved()
    except UserError:
        return []
    now, names = settings_of(run.config), _TRAINER_ARGUMENTS if run.facts.is_mixin else {}
    needed = {key for key, value in changes.items() if now.get(key) != value}
    if needed & {MICRO_BATCH, ACCUMULATION}:  # the user's file may state either
        needed |= {MICRO_BATCH, ACCUMULATION}
    return [shlex.quote(format_override(names.get(key, key), changes[key])) for key in changes if key in needed]


def _check_layout(config: Mapping[str, Any], changes: Changes) -> None:
    fields = {name: changes.get(f"parallelism.{name}", value) for name, value in config["parallelism"].items()}
    ParallelismConfig(**fields)
    if config["deepspeed"]["train_batch_size"] % fields["dp"]:
        raise UserError("dp does not divide the batch.")


class Advice(NamedTuple):
    kind: str
    seconds: float  # the most that it could save per step
    text: str
    overrides: list[str]


def advise(run: Run) -> list[Advice]:
    """Return the advice for one segment of a run, the largest gain first."""
    if not run.has("time/forward"):
        return []
    timed = (
        (_slow_device, _uneven_work, _slow_data, _rollouts, _bubble, _slow_link)
        if run.timed_steps >= _LEAST_TIMED_STEPS
        else ()
    )
    found = (each for rule in (_padding, *timed) for each in rule(run))
    least = _LEAST_GAIN * run.mean("step_seconds")
    return sorted((each for each in found if each.seconds >= least), key=lambda each: -each.seconds)[:_MOST_ADVICE]


def advice_lines(run: Run) -> list[tuple[str, str]]:
    """Return the text and the overrides of each piece of advice, or one line that says why there is none."""
    step = run.mean("step_seconds")
    lines = [
        (
            f"{text} It could save up to {units.seconds(seconds)} per step ({min(seconds / step, 1):.0%}).",
            " ".join(words),
        )
        for _, seconds, text, words in advise(run)
    ]
    return lines or [(_why_no_advice(run), "")]


def _why_no_advice(run: Run) -> str:
    if not run.has("time/forward"):
        return "These steps were logged without a breakdown, so there is no advice."
    if run.timed_steps < _LEAST_STRAGGLER_STEPS:
        least = _LEAST_STRAGGLER_STEPS
        return f"There are too few steps for advice: it takes {least} after the first, not skipped or profiled."
    if (idle := run.median("time/bubble") / run.median("step_seconds")) >= _LEAST_BUBBLE:
        return (
            f"The pipeline's ranks are idle for {idle:.0%} of a step, and more micro-batches would barely reduce that. "
            "Look at the link between the stages, and at whether they share processors."
        )
    text = "There is nothing to gain from a setting: no rank, link, data, padding or bubble slows this run much."
    if (late := run.mean("time/late_peers") / run.mean("step_seconds")) >= _LEAST_LATE:
        text += f" The ranks wait for each other for {late:.0%} of a step, as they do when they share processors."
    return text


def _slow_device(run: Run) -> Iterator[Advice]:
    if (straggler := lasting_straggler(run, _RECENT_STEPS)) and straggler.cause == "device":
        slowest = np.median(run.steady("rank/compute_seconds")[-_RECENT_STEPS:])
        hosts = [] if run.facts.is_mixin else run.facts.hosts[straggler.rank :][:1]
        words = [shlex.quote(f"--sbatch-option=exclude={host}") for host in hosts]
        text = (
            f"{describe_straggler(straggler, run)} Free it, or {'have ds-tp slurm ' * bool(hosts)}leave out its node."
        )
        yield Advice("device", float(slowest) * (1 - 1 / straggler.spread), text, words)


def _uneven_work(run: Run) -> Iterator[Advice]:
    """Find steps in which extra work delayed the slowest rank, which need not be the same rank each time."""
    extra = {kind: run.steady(f"rank/extra_work/{kind}") for kind in WORK_KINDS}
    delay = np.maximum(run.steady("rank/spread") - 1, 1e-9)
    is_explained = sum(extra.values()) >= delay / 2
    if is_explained.mean() < 0.5:
        return
    mean_rank = sum(run.steady(f"time/{name}") for name in ("forward", "backward", "optimizer"))
    seconds = float(((run.steady("rank/compute_seconds") - mean_rank) * is_explained).mean())
    cause = _cause_of_work(run, {kind: work[is_explained].mean() for kind, work in extra.items()})
    remedy, changes = _balance_work(run, cause)
    overrides = _as_overrides(run, changes)
    reason = _MORE_WORK[cause] + (_limit_of_dealing(run) if cause == "documents" else "")
    text = (
        f"The slowest rank computes {run.median('rank/spread'):.1f} times as long as the median rank, because it has "
        f"{reason}. {remedy if overrides else 'No nearby layout evens that out.'}"
    )
    yield Advice(cause, seconds, text, overrides)


def _limit_of_dealing(run: Run) -> str:
    """Say why dealing the samples by cost left the ranks uneven. It does not reach the ranks of a ring."""
    layout = run.config["parallelism"]
    if not run.facts.deals_samples or layout["dp"] == 1 or layout["cp"] > 1:
        return ""
    count = run.config["deepspeed"]["train_batch_size"] // layout["dp"]
    return f", which dealing by cost cannot even out with {count} sample{'s' * (count > 1)} per dp rank"


def _balance_work(run: Run, cause: Cause) -> tuple[str, Changes]:
    config, facts = run.config, run.facts
    tp, cp, dp, pp, ep = (config["parallelism"][axis] for axis in ("tp", "cp", "dp", "pp", "ep"))
    if cause == "heads":
        return f"Choose a tp that divides its {facts.heads}.", _move_ranks(
            config, tp // math.gcd(tp, facts.heads), "tp", "cp"
        )
    if cause == "stage":
        fewer = max(size for size in divisors(pp)[:-1] if size == 1 or facts.layers % size == 0)
        target = "cp" if config["deepspeed"]["train_batch_size"] % (dp * pp // fewer) else "dp"
        return "Use fewer stages, if memory allows.", _move_ranks(config, pp // fewer, "pp", target)
    if cause == "experts":
        return "Give each rank more experts, if memory allows.", {"parallelism.ep": divisors(ep)[-2]}
    factor = math.gcd(dp, facts.heads // (tp * cp))
    ulysses = {"parallelism.cp_mode": "ulysses", "parallelism.ulysses_size": None}
    changes = {} if facts.heads % (tp * cp) or cp * factor == 1 else _move_ranks(config, factor, "dp", "cp") | ulysses
    return "With Ulysses, every rank gets a share of every document.", changes


def _slow_data(run: Run) -> Iterator[Advice]:
    if (seconds := run.mean("rank/data_seconds")) < _LEAST_DATA * run.mean("step_seconds"):
        return
    cause = "Reading the data takes longer than computing on it."
    if run.facts.is_mixin:
        yield Advice("data", seconds, f"{cause} Raise dataloader_num_workers.", [])
        return
    if run.facts.reads_token_files:
        path = run.config["data"]["path"]
        remedy, changes = "Copy the token files", {"data.path": str(_LOCAL_DISK / Path(path).name)} if path else {}
    else:
        remedy, changes = "Keep the token cache", {"data.cache_dir": str(_LOCAL_DISK / "ds_tp")}
    where = "to" if run.facts.reads_token_files else "on"
    overrides = _as_overrides(run, changes)
    remedy = f"{remedy} {where} each node's local disk." if overrides else "Look at the disk that it is on."
    yield Advice("data", seconds, f"{cause} {remedy}", overrides)


def _rollouts(run: Run) -> Iterator[Advice]:
    if (share := run.mean("time/rollout") / run.mean("step_seconds")) >= _LEAST_ROLLOUTS:
        text = f"Rollouts take {share:.0%} of a step. Raise steps_per_generation, or generate on a vLLM server."
        yield Advice("rollouts", run.mean("time/rollout"), text, [])


def _padding(run: Run) -> Iterator[Advice]:
    share = 1 - run.mean("real_tokens") / run.mean("tokens")
    if share < _LEAST_PADDING or run.mean("time/rollout"):  # nothing evens out the lengths of completions
        return
    if run.facts.is_mixin:
        text = f"{share:.0%} of the tokens are padding. Pack the rows, group them by length, or take fewer at a time."
        yield Advice("padding", share * (run.mean("time/forward") + run.mean("time/backward")), text, [])
    elif not run.config["data"]["pack"]:
        text = (
            f"{share:.0%} of the tokens are padding. Packed, the same rows take fewer steps. "
            "That changes the samples, so it needs a new train.output_dir."
        )
        overrides = _as_overrides(run, {"data.pack": True})
        yield Advice("padding", share * run.mean("step_seconds"), text, overrides)


def _bubble(run: Run) -> Iterator[Advice]:
    config, step, measured = run.config, run.median("step_seconds"), run.median("time/bubble")
    layout, engine = config["parallelism"], config["deepspeed"]
    pp, count, size = layout["pp"], engine["gradient_accumulation_steps"], engine["train_micro_batch_size_per_gpu"]
    seconds = min(measured, step * (pp - 1) / (count + pp - 1))  # the schedule does not cause the rest
    if seconds < _LEAST_BUBBLE * step:
        return
    batches = f"{count} micro-batch{'es' * (count > 1)}"
    text = f"The pipeline's ranks are idle for {measured / step:.0%} of a step, with {batches} on {pp} stages."
    if size > 1:
        smaller = max((each for each in divisors(size)[:-1] if count * size // each >= 4 * pp), default=1)
        overrides = _as_overrides(run, _batch_changes(config, smaller, layout["dp"]))
        yield Advice("bubble", seconds * (1 - smaller / size), f"{text} Use more and smaller ones.", overrides)
    else:
        overrides = _as_overrides(run, _move_ranks(config, divisors(pp)[1], "pp", "cp"))
        yield Advice("bubble", seconds, f"{text} Use fewer stages, if memory allows.", overrides)


def _slow_link(run: Run) -> Iterator[Advice]:
    transfer = {axis: run.median(f"time/{axis}") for axis in ("tp", "cp", "dp", "ep")}
    axis, step = max(transfer, key=transfer.__getitem__), run.median("step_seconds")
    if transfer[axis] < _LEAST_TRANSFER * step:
        return
    text = (
        f"The link is too slow for its traffic: {TIME_PARTS[f'time/{axis}']} of "
        f"{units.size(run.mean(f'comm/{axis}/bytes'))} take {transfer[axis] / step:.0%} of a step, with no rank late."
    )
    remedies = (
        (seconds, remedy, _as_overrides(run, changes)) for seconds, remedy, changes in _ways_to_send_less(run, transfer)
    )
    fallback = transfer[axis], "No setting sends much less, so look at the network.", list[str]()
    least = _LEAST_GAIN * run.mean("step_seconds")  # `advise` would drop a smaller gain, and hide the cause
    seconds, remedy, overrides = max((each for each in remedies if each[2] and each[0] >= least), default=fallback)
    yield Advice("link", seconds, f"{text} {remedy}", overrides)


def _ways_to_send_less(run: Run, transfer: dict[str, float]) -> Iterator[tuple[float, str, Changes]]:
    """Yield the ways to send less on the slowest axis, each with the seconds that it could save."""
    config, axis = run.config, max(transfer, key=transfer.__getitem__)
    layout, engine = config["parallelism"], config["deepspeed"]
    stage, reductions = engine["zero_optimization"]["stage"], engine["gradient_accumulation_steps"]
    if axis == "dp" and stage > 1 and reductions > 1:
        yield transfer["dp"] * (1 - 1 / reductions), "ZeRO-1 sends once a step, if memory allows.", {ZERO_STAGE: 1}
    if axis == "tp" and layout["tp_mode"] == "reduce_scatter":  # one of the five transfers of a block
        yield transfer["tp"] / 5, "Gather once, if memory allows.", {"parallelism.tp_recompute_allgather": False}

    # pp is the outermost axis, so it replaces the axis that crosses between nodes.
    outermost = next(each for each in ("dp", "cp", "tp", "pp") if layout[each] > 1)
    source = outermost if axis in ("dp", "ep") else axis
    factors = [each for each in divisors(layout[source]) if 1 < each <= run.facts.layers // layout["pp"]]
    if factors and run.facts.can_pipeline and source != "pp":
        changes = _move_ranks(config, factors[-1], source, "pp")
        compute = run.median("time/forward") + run.median("time/backward")
        bubble = compute * (factors[-1] - 1) * layout["pp"] / (engine["train_batch_size"] / changes["parallelism.dp"])
        relieved = {axis, source, *["dp"] * (changes["parallelism.dp"] * changes["parallelism.cp"] == 1)}
        yield sum(map(transfer.__getitem__, relieved)) - bubble, "A pipeline sends far less, if memory allows.", changes
