"""Runs that others have published, and the planner's estimates of them."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ds_tp import TensorParallelLinearMode
from ds_tp.planner.cluster import PRESETS
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.timing import StepTimer
from ds_tp.report.analysis.tables import markdown
from tests.support.plans import LLAMA_8B, LLAMA_70B, LLAMA_405B, config_for

MODELS = {
    "8B": LLAMA_8B,
    "70B": LLAMA_70B,
    "405B": LLAMA_405B,
    # A Llama of MPT's width, depth and size: three MLP matrices hold what its two of 16,384 columns do.
    "MPT-7B": LLAMA_8B
    | {"vocab_size": 50368, "intermediate_size": 10920, "num_key_value_heads": 32, "tie_word_embeddings": True},
}


class Run(NamedTuple):
    """A published run, as our nearest layout. docs/performance.md has the sources, and how they differ from it."""

    source: str
    preset: str
    model: str
    seq_len: int
    published: float  # tokens/s per GPU
    dp: int
    micro: int = 1
    accumulation: int = 1
    recompute: bool = False
    tp: int = 1
    cp: int = 1
    pp: int = 1

    @property
    def layout(self):
        mode = TensorParallelLinearMode.REDUCE_SCATTER if self.tp > 1 else TensorParallelLinearMode.ALL_REDUCE
        batch = self.micro, self.accumulation
        return Layout(self.tp, self.pp, self.dp, self.cp, mode, 1, 3 if self.pp == 1 else 1, *batch, self.recompute)


RUNS = [
    Run("A", "h100", "8B", 8192, 6667, dp=8, micro=2),
    Run("A", "h100", "8B", 8192, 6514, dp=128, micro=2),
    Run("B", "h100", "8B", 32768, 3890, dp=8, recompute=True),
    Run("B", "h100", "8B", 65536, 2540, dp=4, cp=2, recompute=True),
    Run("B", "h100", "8B", 131072, 1071, dp=2, cp=4, recompute=True),
    Run("B", "h100", "8B", 262144, 548, dp=1, cp=8, recompute=True),
    Run("C", "h100", "8B", 8192, 4809.4, dp=8, tp=8, micro=12),
    Run("C", "h100", "70B", 8192, 652.4, dp=32, tp=8, micro=16, recompute=True),
    Run("D", "h100", "405B", 8192, 430e12 / (6 * 405e9), dp=64, tp=8, pp=16, accumulation=32),
    Run("E", "h100", "MPT-7B", 2048, 10643, dp=8, micro=6),
    Run("E", "h100", "MPT-7B", 8192, 6935, dp=8, micro=8, accumulation=2, recompute=True),
    Run("E", "h100", "MPT-7B", 65536, 1956, dp=8, accumulation=2, recompute=True),
    Run("E", "a100", "MPT-7B", 2048, 4641, dp=8, micro=6, accumulation=2),
    Run("E", "a100", "MPT-7B", 8192, 3206, dp=8, micro=8, accumulation=2, recompute=True),
    Run("E", "a100", "MPT-7B", 65536, 1013, dp=8, accumulation=2, recompute=True),
    Run("F", "a100", "8B", 8192, 2973, dp=64),
    Run("F", "a100", "70B", 8192, 331, dp=64, recompute=True),
]


@cache
def _job(model):
    """A trace serves every length and batch. DualPipeV is our nearest to an interleaved schedule."""
    return replace(Workload.of(config_for(MODELS[model], 2048, 1)), chunks_per_rank=2)


@cache
def estimated(run):
    """Tokens/s per GPU."""
    gpus = run.tp * run.pp * run.dp * run.cp
    job = replace(_job(run.model), seq_len=run.seq_len, batch=run.micro * run.accumulation * run.dp)
    return job.batch * job.seq_len / gpus / StepTimer(job, PRESETS[run.preset], gpus).seconds(run.layout)


def table():
    rows = [["source", "GPU", "model", "tokens", "layout", "published", "estimated", "time, real / estimated"]]
    for run in RUNS:
        sizes = [f"{axis} {getattr(run, axis)}" for axis in ("tp", "cp", "pp", "dp", "micro") if getattr(run, axis) > 1]
        figures = f"{run.published:,.0f}", f"{estimated(run):,.0f}", f"{estimated(run) / run.published:.2f}"
        layout = ", ".join(sizes + ["recompute"] * run.recompute)
        rows.append([run.source, run.preset, run.model, f"{run.seq_len:,}", layout, *figures])
    return markdown(rows)
