"""Comparing runs of the same steps, and choosing the best one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ds_tp.errors import UserError
from ds_tp.report import units
from ds_tp.report.analysis.tables import label_runs, markdown, run_costs
from ds_tp.report.run import Run

LEAST_ROUNDS = 6  # with fewer, one run wins them all by chance more than 5% of the time
_ERROR_RATE = 0.05
# Two launches of one config can differ by a few percent throughout, which only restarts average out.
_LEAST_LEAD, _LEAST_LEAD_WITH_RESTARTS = 1.07, 1.03
_MEMORY_TIE = 0.01


class Ratio(NamedTuple):
    """The ratio of two runs' step times: its median over the rounds, and a 95% confidence interval."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, ratios: np.ndarray) -> "Ratio":
        """Use the sign test: the number of rounds below the true median is binomial, whatever the noise is."""
        count, ordered = len(ratios), [0.0, *np.sort(ratios).tolist(), math.inf]
        tails = np.cumsum([math.comb(count, below) / 2**count for below in range(count)])
        outside = int(np.searchsorted(tails, _ERROR_RATE / 2, side="right"))
        return cls(float(np.median(ratios)), ordered[outside], ordered[-1 - outside])

    def __str__(self) -> str:
        return f"{self.median:.2f}" + (f" ({self.low:.2f} to {self.high:.2f})" if self.low else "")


@dataclass(frozen=True)
class Comparison:
    runs: Sequence[Run]
    best: Run
    advice: str
    loss_difference: float  # the largest in any step that all the runs made
    ratios: Sequence[Ratio]  # each run's step time over the fastest one's
    winner: Run | None  # the fastest, if the rounds agree on it

    @property
    def loss_note(self) -> str:
        return f"Largest difference in loss between the runs: {self.loss_difference:.2g}"

    @property
    def rows(self) -> list[list[str]]:
        ratios = ["ratio (95% interval)", *("1" if each.low == 1 == each.high else str(each) for each in self.ratios)]
        return [[*row, ratio] for row, ratio in zip(run_costs(self.runs), ratios, strict=True)]

    def table(self) -> str:
        return f"{markdown(self.rows)}\n\n{self.loss_note}"


class _Candidate(NamedTuple):
    run: Run
    label: str
    ratio: Ratio

    @property
    def activations(self) -> float:
        return self.run.mean("memory/activation_bytes")


def compare_runs(runs: Sequence[Run], rounds: Sequence[Sequence[float]] | None = None) -> Comparison:
    """Pick the fastest run. If several are tied, pick the one that needs the least activation memory.

    `rounds` holds each run's step time in each of its launches. By default, the runs alternated step by step, and each
    step is a round.
    """
    if len(runs) < 2:
        raise UserError("A comparison needs at least two runs.")
    seconds = np.array(_steps_as_rounds(runs) if rounds is None else rounds)
    first = int(np.median(seconds / seconds.mean(0), axis=1).argmin())
    ratios = [Ratio.of(times / seconds[first]) for times in seconds]
    rest = list(map(_Candidate, runs, label_runs(runs), ratios))
    fastest = rest.pop(first)
    rest.sort(key=lambda each: each.ratio.median)
    least_lead = _LEAST_LEAD if rounds is None else _LEAST_LEAD_WITH_RESTARTS
    if tied := [each for each in rest if each.ratio.low <= 1 or each.ratio.median <= least_lead]:
        best, advice = _pick_on_memory([fastest, *tied], seconds.shape[1])
    else:
        best, advice = fastest, _explain_lead(fastest, rest[0], seconds.shape[1])
    return Comparison(runs, best.run, advice, _loss_difference(runs), ratios, None if tied else fastest.run)


def _steps_as_rounds(runs: Sequence[Run]) -> list[np.ndarray]:
    shared = list(set.intersection(*(set(run.steady("step").tolist()) for run in runs)))
    if not shared:
        raise UserError("The runs have no timed step in common.")
    return [run.steady("step_seconds")[np.isin(run.steady("step"), shared)] for run in runs]


def _explain_lead(best: _Candidate, second: _Candidate, rounds: int) -> str:
    exposed, second_exposed = (units.seconds(each.run.comm("exposed_seconds")) for each in (best, second))
    advice = (
        f"Pick {best.label}: over {rounds} rounds, a step of {second.label} takes {second.ratio} times as long. "
        f"It waits {exposed} a step for communication, against {second_exposed}."
    )
    if second.activations < best.activations * (1 - _MEMORY_TIE):
        saving = 1 - second.activations / best.activations
        advice += f" If memory is short, {second.label} needs {saving:.0%} less for activations."
    return advice


def _pick_on_memory(tied: Sequence[_Candidate], rounds: int) -> tuple[_Candidate, str]:
    """Pick the run with the least activation memory from `tied`, which is sorted by step time."""
    labels = [each.label for each in tied]
    names = " and ".join(labels) if len(labels) == 2 else f"{len(labels)} runs ({'; '.join(labels)})"
    if rounds < LEAST_ROUNDS:
        timing = f"Too few rounds were timed to tell {names} apart: that takes {LEAST_ROUNDS}."
    else:
        timing = f"{rounds} rounds do not tell {names} apart in speed."
    least, *_, most = sorted(tied, key=lambda each: each.activations)
    if least.activations >= most.activations * (1 - _MEMORY_TIE):
        return tied[0], f"{timing} They also need the same activation memory, so any will do."
    saving = 1 - least.activations / most.activations
    return least, f"{timing} Pick {least.label}: it needs {saving:.0%} less activation memory than {most.label}."


def _loss_difference(runs: Sequence[Run]) -> float:
    """Return the largest difference between the runs' losses in any step.

    It is NaN if a loss is not finite, if only some runs skipped a step, or if they have no step in common.
    """
    skipped_by_all = set.intersection(*(run.skipped_steps for run in runs))
    losses = [{row["step"]: math.nan if row.get("skipped") else row["loss"] for row in run.rows} for run in runs]
    steps = [[by_step[step] for by_step in losses] for step in set(losses[0]).intersection(*losses) - skipped_by_all]
    if not steps or not all(math.isfinite(loss) for step in steps for loss in step):
        return math.nan
    return max(max(step) - min(step) for step in steps)
