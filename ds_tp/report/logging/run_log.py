"""What a training run tells its user: a banner, each step in the terminal, the metrics file and W&B, and a summary."""

import os
import textwrap
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Self, TextIO

from ds_tp.config import Config
from ds_tp.config.deepspeed.block import offloads_of
from ds_tp.report import units
from ds_tp.report.analysis.advice import advice_lines, describe_straggler, lasting_straggler
from ds_tp.report.analysis.tables import axis_costs, describe_memory, markdown, step_parts
from ds_tp.report.files import METRICS_FILE, WANDB_DIR, Facts, MetricsWriter, Row, read_rows, record_start
from ds_tp.report.logging.terminal import Terminal
from ds_tp.report.logging.wandb_mirror import WandbMirror
from ds_tp.report.run import Run
from ds_tp.report.settings import active_modes, layout

_WATCHED_STEPS = 10  # in which a rank must be the slowest to get a notice
_OFFLOADED = {"offload_optimizer": "optimizer", "offload_param": "parameters"}
_WIDTH = 100


class RunLog:
    """Logs a run on rank 0, as a context manager. Entering it drops any logged steps from `first_step` on."""

    def __init__(
        self, config: Config, *, run_id: str, first_step: int, stream: TextIO, facts: Facts | None = None
    ) -> None:
        self._config = config.resolved()
        self._run_id = run_id
        self._first_step = first_step
        self._dir = Path(config.train.output_dir)
        self._terminal = Terminal(stream, config.steps)
        self._wandb: WandbMirror | None = None
        self._facts = facts or Facts()
        self._recent: deque[Row] = deque(maxlen=1 + _WATCHED_STEPS)
        self._stragglers: set[int] = set()
        self._save_seconds: list[float] = []
        self._unlogged: Row = {}

    def __enter__(self) -> Self:
        # The metrics file comes first: it marks the folder, and so its config file, as a run's.
        self._metrics = MetricsWriter(self._dir / METRICS_FILE, self._first_step)
        self._start = record_start(self._dir, self._first_step, self._config.to_dict(), self._facts)
        if (self._config.wandb.mode or os.environ.get("WANDB_MODE")) != "disabled":
            try:
                self._wandb = WandbMirror(self._dir, self._run_id, self._first_step, self.say)
            except OSError as error:
                self.say(f"W&B logging did not start ({error}). {METRICS_FILE} still gets every step.")
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._terminal.close()
        if self._wandb:
            self._wandb.close(failed=error_type is not None)

    def log(self, metrics: Row) -> None:
        self._metrics.append({**metrics, **self._unlogged})
        self._unlogged = {}
        self._terminal.show_step(metrics)
        self._watch_ranks(metrics)

    def note_save(self, seconds: float) -> None:
        """Add a save's pause to the next step's row. A step is logged before it is saved, so a kill loses no row."""
        self._save_seconds.append(seconds)
        self._unlogged = {"save_seconds": seconds}

    def _watch_ranks(self, metrics: Row) -> None:
        self._recent.append({key: value for key, value in metrics.items() if key.startswith(("rank/", "step", "skip"))})
        if len(self._recent) > _WATCHED_STEPS:
            recent = Run(self._dir, self._start.config, self._recent, [self._start])
            straggler = lasting_straggler(recent, _WATCHED_STEPS)
            if straggler and straggler.rank not in self._stragglers:
                self._stragglers.add(straggler.rank)
                self.say(f"WARNING: {describe_straggler(straggler, recent)}")

    def hurry(self) -> None:
        """Wait only briefly for W&B on exit, because a job that was told to stop may have little time left."""
        if self._wandb:
            self._wandb.hurry()

    def say(self, text: str) -> None:
        """Print a notice above the progress bar."""
        self._terminal.say(text)

    def announce(self, facts: Mapping[str, str]) -> None:
        """Print the banner: the layout, the optimizer and the batch, followed by the caller's `facts`."""
        config = self._config
        parallelism = config.to_dict()["parallelism"]
        ranks = config.parallelism.world_size
        banner = {
            "layout": f"{layout(parallelism)} ({ranks} rank{'s' if ranks != 1 else ''})",
            "modes": ", ".join(f"{key} {mode}" for key, mode in active_modes(parallelism).items()),
            "engine": _describe_engine(config),
            "optimizer": _describe_optimizer(config),
            "schedule": _describe_schedule(config),
            "batch": f"{config.batch_size} samples of {config.data.seq_len} tokens (micro batch "
            f"{config.micro_batch_size} x accumulation {config.accumulation_steps} x dp {parallelism['dp']})",
            **facts,
        }
        width = max(map(len, banner))
        self.say("".join(f"{name:<{width}}  {value}\n" for name, value in banner.items() if value))

    def summarize(self) -> None:
        """Print where the time went, what to change, how the loss moved and where the files are."""
        self._terminal.close()
        full_run = Run(self._dir, self._start.config, read_rows(self._dir / METRICS_FILE))
        # Steps before a resume may have run on another layout.
        if new_rows := full_run.rows[int(full_run.steps.searchsorted(self._first_step)) :]:
            for line in _summary_lines(Run(self._dir, full_run.config, new_rows, [self._start]), self._save_seconds):
                self.say(line)
        if full_run.rows:
            ends = (f"{row['loss']:.4f} at step {row['step']}" for row in full_run.trained_ends)
            self.say("loss     " + " -> ".join(ends))
            if full_run.skipped_steps:
                self.say(f"skipped  {len(full_run.skipped_steps)} of {len(full_run.rows)} steps, as non-finite")
        self.say(f"metrics  {self._dir / METRICS_FILE}")
        if self._wandb:
            self.say(f"W&B      {self._dir / WANDB_DIR}")


def _describe_engine(config: Config) -> str:
    parts = [f"ZeRO stage {config.zero_stage}", config.precision]
    if config.precision == "fp16":
        fixed = config.deepspeed["fp16"].get("loss_scale")
        parts.append(f"loss scale {fixed}" if fixed else "dynamic loss scale")
    if offloads := offloads_of(config.deepspeed):
        parts.append(f"{' and '.join(_OFFLOADED[key] for key in offloads)} offloaded to the CPU")
    clipping = config.deepspeed["gradient_clipping"]
    return ", ".join([*parts, f"gradients clipped at {clipping}" if clipping else "no gradient clipping"])


def _describe_optimizer(config: Config) -> str:
    optimizer = config.deepspeed["optimizer"]
    params = dict(optimizer["params"])
    peak = config.deepspeed.get("scheduler", {}).get("params", {}).get("warmup_max_lr", params.pop("lr"))
    decay = f"weight decay {params.pop('weight_decay'):g}"
    decay += f" (none on {', '.join(config.train.no_decay)})" if config.train.no_decay else ""
    return ", ".join([optimizer["type"], f"peak lr {peak:g}", decay, *_listed(params)])


def _describe_schedule(config: Config) -> str:
    train, length = config.train, f"{config.steps:,} steps"
    if scheduler := config.deepspeed.get("scheduler"):
        params = {name: value for name, value in scheduler["params"].items() if name != "warmup_max_lr"}
        return ", ".join([scheduler["type"], length, *_listed(params)])
    warmup = 0 if train.lr_scheduler_type == "constant" else train.warmup(config.steps)
    parts = [train.lr_scheduler_type or "constant", length, f"{warmup:,} of warm-up" if warmup else "no warm-up"]
    return ", ".join([*parts, *_listed(train.lr_scheduler_kwargs)])


def _listed(settings: Mapping[str, Any]) -> list[str]:
    return [f"{name} {value}" for name, value in settings.items()]


def _summary_lines(run: Run, save_seconds: Sequence[float]) -> Iterator[str]:
    """Yield the summary of the costs of `run`, which holds only the steps since the latest start."""
    yield f"\nA mean step of {units.seconds(run.mean('step_seconds'))}, averaged over the ranks\n"
    yield markdown(step_parts(run)) + "\n"
    if len(costs := axis_costs(run)) > 1:
        yield "Its communication (exposed: compute waited, for the transfer or for a late rank)\n"
        yield markdown(costs) + "\n"
    for text, overrides in advice_lines(run):
        yield textwrap.fill(text, _WIDTH, break_on_hyphens=False) + (f"\n    {overrides}\n" if overrides else "\n")
    step = run.mean("step_seconds")
    total, real, trained = (units.count(run.mean(f"{kind}tokens") / step) for kind in ("", "real_", "trained_"))
    yield f"speed    {total} tokens/s, of which {real} are not padding and {trained} are trained on"
    yield f"memory   {describe_memory(run.rows[-1])}; peak {units.size(run.rows[-1]['memory/peak_bytes'])}"
    outside_steps = {"saving": save_seconds, "evaluation": list(run.series("eval_seconds").values())}
    if spent := [f"{name} {len(each)} x {units.seconds(fmean(each))}" for name, each in outside_steps.items() if each]:
        yield f"beside   {', '.join(spent)}"
