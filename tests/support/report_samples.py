"""Configs, metrics and runs shaped like the trainer's."""

import io
from pathlib import Path

from ds_tp.config import Config
from ds_tp.report import Run, RunLog, read_run
from ds_tp.report.analysis.tables import TIME_PARTS
from ds_tp.report.files import Facts
from ds_tp.report.plots.panels import SECTIONS

FACTS = Facts(hosts=["node-a", "node-a", "node b", "node b"], heads=8, layers=4, can_pipeline=True)
PANELS = [panel for panels in SECTIONS.values() for panel in panels]


def make_config(output_dir: Path, *, steps=4, wandb=None, **parallelism) -> Config:
    return Config(
        model={"name_or_path": "some/model"},
        data={"path": "corpus.txt", "seq_len": 64},
        train={"steps": steps, "output_dir": str(output_dir)},
        parallelism={"tp": 2, "cp": 2, "dp": 1} | parallelism,
        deepspeed={"train_batch_size": 4, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 1.0},
        wandb={"mode": "disabled"} if wandb is None else wandb,
    )


def make_row(step: int, *, loss=None, seconds=0.2, activations=8e6, tp_ops=("all_reduce",)) -> dict[str, float]:
    row = {
        "step": step,
        "loss": 6 / step if loss is None else loss,
        "grad_norm": 1.5,
        "lr": 3e-4,
        "tokens": 256,
        "step_seconds": seconds,
        "tokens_per_second": 256 / seconds,
        "memory/peak_bytes": 4e8 + activations,
        "memory/activation_bytes": activations,
    }
    shares = {"time/forward": 0.25, "time/backward": 0.5, "time/optimizer": 0.1, "time/tp": 0.1, "time/cp": 0.05}
    row |= {key: seconds * shares.get(key, 0) for key in TIME_PARTS}
    row |= {"real_tokens": 256, "trained_tokens": 252, "real_tokens_per_second": 256 / seconds}
    row |= {"rank/slowest": step % 4, "rank/spread": 1.02, "rank/compute_seconds": 0.86 * seconds}
    row |= {f"rank/extra_work/{kind}": 0 for kind in ("weights", "attention", "experts")} | {"rank/data_seconds": 0}
    row |= {"memory/weight_bytes": 1e6, "memory/gradient_bytes": 1e6, "memory/optimizer_bytes": 2e6}
    for axis, ops, nbytes, exposed in (
        ("tp", tp_ops, 4e6, 0.05),
        ("cp", ("send_recv",), 1e6, 0.01),
        ("dp", (), 0, 0),
        ("pp", (), 0, 0),
    ):
        totals = {"calls": 8 * len(ops), "bytes": nbytes, "seconds": 2 * exposed, "exposed_seconds": exposed}
        parts = [f"comm/{axis}/{op}/{phase}" for op in ops for phase in ("forward", "backward")]
        row |= {f"{part}/{field}": total / len(parts) for part in parts for field, total in totals.items()}
        row |= {f"comm/{axis}/{field}": total for field, total in totals.items()}
        row[f"comm/{axis}/bytes_per_second"] = nbytes / totals["seconds"] if ops else 0
    return row


def write_run(config: Config, rows, *, first_step=1) -> str:
    """Logs `rows` as the trainer would, and returns what was printed."""
    stream = io.StringIO()
    with RunLog(config, run_id="abc123", first_step=first_step, stream=stream, facts=FACTS) as log:
        for row in rows:
            log.log(row)
    return stream.getvalue()


def make_run(output_dir: Path, rows, changes=None, *, first_step=1, **parallelism) -> Run:
    write_run(make_config(output_dir, **parallelism).updated(changes or {}), rows, first_step=first_step)
    return read_run(output_dir)
