"""Steps with a non-finite loss or gradient: finding the samples that caused it, and deciding whether to go on."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ds_tp.comm.control import on_every_rank, on_first_rank
from ds_tp.config import Config
from ds_tp.engine.backend import Backend
from ds_tp.errors import RunError
from ds_tp.models.objective import LossFunction
from ds_tp.outputs import replace_file
from ds_tp.training.samples import StepSamples

_TASK = "Finding the non-finite samples"
_ROWS_SHOWN = 32
_OTHER_FIXES = (
    "To go on with corrected rows, give this run as train.resume, and another train.output_dir.\n"
    "If the model has diverged, resume from an earlier checkpoint into another train.output_dir, at a lower rate."
)


class NonFiniteStep(RunError):
    """Raised when more steps in a row are non-finite than `train.max_skipped_steps` allows."""

    def __init__(self, result: str, details: str) -> None:
        super().__init__(f"{result}\n{details}")
        self.result, self.details = result, details


class NonFiniteSteps:
    """Counts and explains the non-finite steps. The engine has already skipped their updates."""

    def __init__(self, config: Config, samples: StepSamples, loss_fn: LossFunction | None) -> None:
        self.in_a_row = 0
        self._config, self._samples, self._loss_fn = config, samples, loss_fn
        self._losses: list[Tensor] = []  # of this step's micro-batches, on the last stage

    def begin_step(self, backend: Backend) -> LossFunction | None:
        """Remember the state that `rewind` restores, and return the `loss_fn` to train this step with."""
        self._losses, self._random_state, self._progress = [], torch.get_rng_state(), backend.progress
        self._scale, self._scale_can_fall = backend.loss_scale, bool(backend.scaler and backend.scaler.can_fall)
        return self._loss_fn and self._recorded_loss

    def skip(self, backend: Backend, loss: float, grad_norm: float) -> str:
        """Count the step just taken, and return a notice or raise `NonFiniteStep`. All ranks must call it."""
        if self._scale_can_fall and math.isfinite(loss):  # expected while fp16's loss scale falls to its level
            return f"Step {backend.step} overflowed fp16 at a loss scale of {self._scale:,.0f}, and was skipped."
        self.in_a_row += 1
        limit = self._config.train.max_skipped_steps
        stops = self.in_a_row > limit
        result = f"Step {backend.step} gave a non-finite result (loss {loss}, gradient norm {grad_norm})"
        if backend.scaler and math.isfinite(loss):
            result += f" at a loss scale of {self._scale:,.0f}, which deepspeed.fp16 does not let fall"
        samples = self._describe_samples(backend, stops)
        if stops:
            streak = f", after {self.in_a_row - 1} skipped in a row" if self.in_a_row > 1 else ""
            fix = f"To skip it, run again with train.max_skipped_steps={self.in_a_row}."
            raise NonFiniteStep(f"{result}{streak}. {fix}", f"{samples}\n{_OTHER_FIXES}")
        return f"WARNING: {result}, and was skipped ({self.in_a_row} in a row, of at most {limit}). {samples}"

    def rewind(self, backend: Backend) -> None:
        """Go back to before the step that raised, so that a resume takes it again."""
        self.in_a_row -= 1
        backend.progress = self._progress
        torch.set_rng_state(self._random_state)

    def _recorded_loss(self, logprobs: Tensor, samples: dict[str, Tensor]) -> Tensor:
        assert self._loss_fn is not None
        loss = self._loss_fn(logprobs, samples)
        self._losses.append(loss.detach())
        return loss

    def _describe_samples(self, backend: Backend, stops: bool) -> str:
        step = backend.step
        order, local = self._samples.indices(step)
        is_non_finite = self._non_finite_samples(backend, self._samples.read(step), stops)
        non_finite = np.concatenate(on_every_rank(_TASK, lambda: local[is_non_finite]))
        suspects = order[np.isin(order, non_finite)] if len(non_finite) else order
        if len(non_finite):
            finding = f"The loss is non-finite in {len(suspects)} of its {len(order)} samples, which hold these rows:"
        else:
            finding = f"Each of its {len(order)} samples has a finite loss, so the cause may be in any of their rows:"
        return finding + on_first_rank(_TASK, lambda: self._list_rows(suspects, step))

    def _non_finite_samples(self, backend: Backend, samples: dict[str, np.ndarray], stops: bool) -> np.ndarray:
        logprobs = backend.token_logprobs(samples)
        found = ~logprobs.isfinite().all(1)
        if self._losses:
            by_micro_batch = ~torch.stack(self._losses).flatten().isfinite().to(found.device)
            by_sample = by_micro_batch.repeat_interleave(len(found) // len(self._losses))
            if stops:  # `loss_fn` may keep state, so a run that goes on must not call it again
                found |= self._non_finite_alone(logprobs, samples) & by_sample
            found = found if found.any() else by_sample
        return found.cpu().numpy()

    @torch.no_grad()
    def _non_finite_alone(self, logprobs: Tensor, samples: dict[str, np.ndarray]) -> Tensor:
        """Call `loss_fn` on each sample by itself, and return which give a non-finite loss."""
        assert self._loss_fn is not None
        fields = {name: torch.as_tensor(values, device=logprobs.device) for name, values in samples.items()}
        found = logprobs.new_zeros(len(logprobs), dtype=torch.bool)
        with suppress(Exception):  # a loss over pairs, for example, cannot take a single sample
            for row in range(len(logprobs)):
                alone = {name: values[row : row + 1] for name, values in fields.items()}
                found[row] = not self._loss_fn(logprobs[row : row + 1], alone).isfinite()
        return found

    def _list_rows(self, samples: np.ndarray, step: int) -> str:
        rows = list(dict.fromkeys(row for index in samples for row in self._samples.dataset.locate(int(index))))
        if len(rows) > _ROWS_SHOWN:
            path = Path(self._config.train.output_dir, "logs", f"non-finite-step-{step}.txt")
            replace_file(path, (f"{row}\n" for row in rows))
            rows[_ROWS_SHOWN:] = [f"and {len(rows) - _ROWS_SHOWN:,} more; {path} lists all"]
        return ";".join(f"\n  {row}" for row in rows) + "."
