"""Training a parallel model beside its reference, and comparing every gradient."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ds_tp.comm.control import on_every_rank
from ds_tp.context_parallel.collator import Samples
from ds_tp.engine.backend import Backend, train_step
from ds_tp.engine.mpu import ParallelContext
from ds_tp.engine.optimizers import Fragment
from ds_tp.engine.setup import initialize
from ds_tp.environment import variable_set
from ds_tp.errors import UserError
from ds_tp.models.images.inputs import has_images, part_of
from ds_tp.models.reference import per_document_loss
from ds_tp.sharding.source import TensorSource
from ds_tp.verification.reference import LEARNING_RATE, TASK, InMemorySource, ReferenceModel, Step, clip_divisor
from ds_tp.verification.result import StepErrors, VerifyResult, relative

_TOLERANCE = 1e-4
_ROUNDING_MARGIN = 4  # our rounding and the reference's are two draws of one noise
_ROUNDING_DRAWS = 4  # one draw may be far too small for a parameter of a few elements, such as a recurrence's decay
_WIDEST_TOLERANCE = 1e-2  # a reference that is noisier, as with dropout, must not excuse a fault
_IGNORED_KEYS = ("optimizer", "scheduler", "bf16", "bfloat16", "fp16", "data_types", "communication_data_type")


def verify(
    model: nn.Module,
    reference: nn.Module | None,
    parallel_context: ParallelContext,
    config: Mapping[str, Any],
    batches: Iterable[Samples],
    *,
    step: Step = lambda engine, samples: train_step(engine, samples).loss,
    reference_step: Step = per_document_loss,
    weights: TensorSource | None = None,
    tolerance: float | None = None,
) -> VerifyResult:
    """Train both models with SGD in fp32, a global batch a step, and compare loss, norm and gradients.

    All ranks must call it. `reference` is the plain model, with the same parameter names; only rank 0's is used,
    and `model` gets its weights, unless `weights` are given. `config` is DeepSpeed's; its optimizer is ignored.
    `step(engine, this dp rank's samples)` takes one optimizer step and returns a loss whose mean over dp x cp is
    the step's. `reference_step(reference, all samples)` runs forward and backward, and returns the loss.
    Their defaults suit a transformers model.

    `tolerance` is the largest relative error. By default it is 1e-4, or more if the reference's own rounding calls
    for it; to measure that, `reference_step` may be run on each batch again.
    """
    reference_model = ReferenceModel(reference, reference_step, parallel_context)
    weights = weights or InMemorySource({name: reference_model.weight(name) for name in reference_model.shapes})
    settings = {key: value for key, value in config.items() if key not in _IGNORED_KEYS}
    engine = initialize(model, parallel_context, settings, optimizer=_RecordingSGD, weights=weights)
    backend = Backend(engine)
    names = on_every_rank(TASK, lambda: {fragment.name for fragment in backend.fragments()})
    if unmatched := set().union(*names) ^ set(reference_model.shapes):
        raise UserError(f"Only one of the two models has the parameter {min(unmatched)}.")
    if not (batches := list(batches)):
        raise UserError("verify needs at least one batch.")
    start = reference_model.copy_weights() if tolerance is None else []
    steps, near_ties = [], 0
    for number, batch in enumerate(batches):
        if reference_step is per_document_loss:
            batches[number], left_out = reference_model.without_near_ties(batch)
            near_ties += left_out
        steps.append(_compare_step(backend, partial(step, engine), reference_model, batches[number]))
    result = VerifyResult(steps, _TOLERANCE if tolerance is None else tolerance, near_ties=near_ties)
    if tolerance is not None or result.worst * _ROUNDING_MARGIN <= _TOLERANCE:
        return result
    for seed in range(_ROUNDING_DRAWS):
        rounding = max(result.rounding or 0, reference_model.rounding(start, batches, backend.clip_norm, seed))
        tolerance = min(max(_TOLERANCE, _ROUNDING_MARGIN * rounding), _WIDEST_TOLERANCE)
        if (result := VerifyResult(steps, tolerance, rounding, near_ties)).passed or result.worst > _WIDEST_TOLERANCE:
            break
    return result


def _compare_step(
    backend: Backend, step: Callable[[Samples], Tensor], reference_model: ReferenceModel, batch: Samples
) -> StepErrors:
    context, limit = backend.context, backend.clip_norm
    fields = {name: torch.as_tensor(values) for name, values in batch.items()}
    if has_images(fields):
        size = len(fields["input_ids"]) // context.data_parallel_size
        rows = slice(context.dp_rank * size, (context.dp_rank + 1) * size)
        local = part_of(fields, rows, backend.stage().images_in(fields))
    else:
        local = {name: values.chunk(context.data_parallel_size)[context.dp_rank] for name, values in fields.items()}
    with variable_set("TRITON_F32_DEFAULT", "ieee"):  # or fla's kernels would round their fp32 matmuls to TF32
        loss = step(local).detach() / context.dp_cp_pg.size()
    dist.all_reduce(loss, group=context.dp_cp_pg)
    norm = float(backend.grad_norm)
    true_loss, true_norm = reference_model.backward(batch)

    held = defaultdict(list)
    for fragment in backend.fragments():
        held[fragment.name].append(fragment)
    # Clipping would spread one parameter's fault over all of them, so it is undone first.
    unclip = clip_divisor(norm, limit)
    squares = torch.stack(
        [_squares(backend, held[name], reference_model.gradient(name), unclip) for name in reference_model.shapes]
    )
    dist.all_reduce(squares)
    errors = [relative(off**0.5, size**0.5, true_norm) for off, size in squares.tolist()]
    local_errors = relative(abs(float(loss) - true_loss), abs(true_loss)), relative(abs(norm - true_norm), true_norm)
    loss_error, norm_error = map(max, zip(*on_every_rank(TASK, lambda: local_errors), strict=True))
    reference_model.descend(true_norm, limit)
    return StepErrors(loss_error, norm_error, dict(zip(reference_model.shapes, errors, strict=True)))


class _RecordingSGD(torch.optim.Optimizer):
    """SGD that keeps each gradient as its state, where it can be read at any ZeRO stage."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": LEARNING_RATE})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
            self.state[parameter]["gradient"] = gradient
            parameter.sub_(gradient, alpha=LEARNING_RATE)


def _squares(backend: Backend, held: list[Fragment], expected: Tensor, unclip: float) -> Tensor:
    """The squared error and the squared norm of the gradient fragments that this rank holds, replicas included."""
    squares = expected.new_zeros(2, dtype=torch.float64)
    for fragment in held:
        if not fragment.trained:  # all the gradient that the reference has is missed
            squares += expected.square().sum()
            continue
        # The optimizer has no record of a step that was skipped as non-finite.
        gradient = backend.optimizer.state[fragment.master_buffer].get("gradient")
        gradient = torch.full_like(fragment.master_buffer, math.nan) if gradient is None else gradient
        for box, piece in fragment.pieces(gradient, fragment.elements):
            true = box.of(expected)
            squares += torch.stack([(piece * unclip - true).square().sum(), true.square().sum()])
    return squares
