"""Each token's divergence from a teacher, over a split vocabulary and a chunk of tokens at a time.

Backward computes both models' logits again. It keeps three numbers for each token, so its softmax needs no collective.
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ds_tp.comm import collectives
from ds_tp.kernels import matmul
from ds_tp.kernels.divergence import local_log_sum, local_sums, logits_grad
from ds_tp.sharding.splits import loss_chunk_tokens
from ds_tp.tensor_parallel.chunked_loss import join_chunks, take_chunk
from ds_tp.tensor_parallel.group import TensorParallel

_CHUNKS_PER_LOSS_CHUNK = 4  # a chunk has two models' logits, and more temporaries than a cross-entropy's


class ShardedLogits(NamedTuple):
    """This rank's columns of a model's logits: `soft_cap(inputs @ weight.T, softcap)`, or with no weight, `inputs`."""

    inputs: Tensor  # a shard of the tokens under sequence parallelism
    weight: Tensor | None
    softcap: float | None
    tp: TensorParallel

    def chunk(self, rows: slice, shards: int) -> tuple[Tensor, Tensor]:
        """The inputs and the uncapped logits of the same `rows` in each of the sequence's `shards`."""
        inputs = self.tp.gather(self.rows_of(self.inputs, rows, shards).flatten(0, 1))()
        return inputs, inputs if self.weight is None else matmul.forward(self.weight)(inputs)

    def rows_of(self, like_inputs: Tensor, rows: slice, shards: int) -> Tensor:
        """A view of the part of a chunk that this rank holds, as `[shards, rows, features]`."""
        return like_inputs.unflatten(0, (shards // self.tp.shards, -1))[:, rows]


def chunked_divergence(
    student: ShardedLogits, teacher: ShardedLogits | None, beta: float, vocab_size: int
) -> tuple[Tensor, Tensor]:
    """Each token's divergence (see `kernels.divergence`), and the student's entropy. Only the first has a gradient.

    The models may differ in width, and in whether they shard the sequence.
    """
    shards = max(student.tp.shards, teacher.tp.shards if teacher else 1)
    width = 1 if student.weight is None else student.weight.shape[1]
    tokens = loss_chunk_tokens(width, vocab_size, student.tp.pg.size()) // _CHUNKS_PER_LOSS_CHUNK
    chunks = _Chunks(len(student.inputs) * student.tp.shards // shards, max(tokens // shards, 1), shards)
    return _Divergence.apply(chunks, beta, *student, *(teacher or ()))


class _Chunks(NamedTuple):
    shard_length: int
    size: int  # in rows of each shard
    shards: int

    def rows(self) -> Iterator[slice]:
        return (slice(start, start + self.size) for start in range(0, self.shard_length, self.size))


def _models(fields: tuple[Any, ...]) -> list[ShardedLogits]:
    size = len(ShardedLogits._fields)
    return [ShardedLogits(*fields[start : start + size]) for start in range(0, len(fields), size)]


def _operands(models: list[ShardedLogits], logits: list[Tensor], log_sums: Tensor) -> list[Any]:
    """The kernels' first six arguments."""
    given = list(chain(*zip(logits, (model.softcap for model in models), log_sums, strict=True)))
    return given + [None] * (6 - len(given))


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunks: _Chunks, beta: float, *fields: Any) -> tuple[Tensor, Tensor]:
        models, log_sums, sums = _models(fields), [], []
        pg = models[0].tp.pg
        for rows in chunks.rows():
            logits = [model.chunk(rows, chunks.shards)[1] for model in models]
            local = torch.stack(
                [local_log_sum(each, model.softcap) for each, model in zip(logits, models, strict=True)]
            )
            log_sums.append(collectives.all_gather(local.unsqueeze(0), pg)().logsumexp(0))
            sums.append(local_sums(*_operands(models, logits, log_sums[-1]), beta))
            del logits  # before the next chunk's are made
        totals = collectives.all_reduce(join_chunks(sums, chunks.shards), pg)()
        divergence, entropy, sum_of_g = (each.clone() for each in totals)
        tensors = [each for model in models for each in (model.inputs, model.weight)]
        ctx.save_for_backward(join_chunks(log_sums, chunks.shards), sum_of_g, *tensors)
        ctx.chunks, ctx.beta, ctx.settings = chunks, beta, [(model.softcap, model.tp) for model in models]
        ctx.mark_non_differentiable(entropy)
        return divergence, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, divergence_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        chunks, (log_sums, sum_of_g, *tensors) = ctx.chunks, ctx.saved_tensors
        models = [
            ShardedLogits(inputs, weight, *settings)
            for inputs, weight, settings in zip(tensors[::2], tensors[1::2], ctx.settings, strict=True)
        ]
        student, weight_grad = models[0], None
        inputs_grad = student.inputs.new_empty(student.inputs.shape) if ctx.needs_input_grad[2] else None
        for rows in chunks.rows():
            inputs, logits = map(list, zip(*(model.chunk(rows, chunks.shards) for model in models), strict=True))
            take = partial(take_chunk, rows=rows, shards=chunks.shards)
            grad = logits_grad(
                *_operands(models, logits, take(log_sums)), ctx.beta, take(sum_of_g), take(divergence_grad)
            )
            del logits
            if inputs_grad is not None and student.weight is not None:
                reducing = student.tp.reduce(matmul.dgrad(student.weight)(grad))
            if ctx.needs_input_grad[3]:
                weight_grad = matmul.accumulate_wgrad(weight_grad, grad, inputs[0])
            if inputs_grad is not None:
                target = student.rows_of(inputs_grad, rows, chunks.shards)
                target.copy_((grad if student.weight is None else reducing()).view_as(target))
        return None, None, inputs_grad, weight_grad, *[None] * (len(ctx.needs_input_grad) - 4)
