"""Cross-entropy over a vocabulary that is split across ranks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.kernels.cross_entropy import local_softmax
from ds_tp.sharding.splits import aligned_split, even_split


class Scores(NamedTuple):
    """Each token's loss, and a function from the losses' gradient to the logits'. It can be called only once."""

    losses: Tensor
    logits_grad: Callable[[Tensor | float, torch.dtype], Tensor]


class TokenStatistics(NamedTuple):
    """Statistics of each token's distribution over the full vocabulary. They have no gradient."""

    entropy: Tensor
    mean_logits: Tensor
    log_sum_sq_probs: Tensor
    prediction: Tensor  # the likeliest token


class Vocabulary(NamedTuple):
    """A vocabulary that is split over a group, and this rank's span of it."""

    size: int
    span: range
    pg: ProcessGroup

    def locate(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row in this rank's span, and whether it lies in another rank's (then the row is 0).

        A token outside the vocabulary lies in no rank's span, so it keeps a row that makes the lookup fail.
        """
        rows = token_ids - self.span.start
        elsewhere = ((token_ids >= 0) & (rows < 0)) | ((token_ids >= self.span.stop) & (token_ids < self.size))
        return rows.masked_fill(elsewhere, 0), elsewhere

    def score(
        self, logits: Tensor, labels: Tensor, softcap: float | None = None, *, in_place: bool = False
    ) -> Callable[[], Scores]:
        """Start sharing this rank's part of each token's softmax. The returned function waits for the others'.

        With `in_place`, the logits' gradient may overwrite them.
        """
        counted = labels != IGNORE_INDEX
        columns, elsewhere = self.locate(labels * counted)
        softmax = local_softmax(logits, columns.unsqueeze(1), softcap, in_place)
        local = torch.stack([softmax.log_sum, softmax.picked.masked_fill(elsewhere, 0)])
        gathered = collectives.all_gather(local.unsqueeze(0), self.pg, overlap=True)

        def finish() -> Scores:
            log_sums, picked = gathered().unbind(1)

            def logits_grad(losses_grad: Tensor | float, dtype: torch.dtype) -> Tensor:
                weight = counted.to(log_sums.dtype) * losses_grad
                return softmax.grad(log_sums.softmax(0)[self.pg.rank()] * weight, weight * ~elsewhere, dtype)

            return Scores((log_sums.logsumexp(0) - picked.sum(0)).masked_fill(~counted, 0), logits_grad)

        return finish

    def statistics(self, moments: Tensor) -> TokenStatistics:
        """Combine every rank's `local_moments` into statistics over the full vocabulary."""
        top, column, below, total, weighted, squares = moments
        local = torch.stack([top, column + self.span.start, below + top * len(self.span), total, weighted, squares])
        tops, tokens, logit_sums, totals, weighted, squares = collectives.all_gather(local[None], self.pg)().unbind(1)
        top, holder = tops.max(0, keepdim=True)
        shift = tops - top  # each rank's sums are relative to its own top logit
        total = (totals * shift.exp()).sum(0)
        return TokenStatistics(
            entropy=total.log() - ((weighted + shift * totals) * shift.exp()).sum(0) / total,
            mean_logits=logit_sums.sum(0) / self.size,
            log_sum_sq_probs=(squares * (2 * shift).exp()).sum(0).log() - 2 * total.log(),
            prediction=tokens.gather(0, holder)[0].long(),
        )


def vocab_parallel_cross_entropy(
    logits: Tensor, labels: Tensor, pg: ProcessGroup, vocab_size: int, *, spans: Sequence[range] | None = None
) -> Tensor:
    """Compute each token's loss from this rank's shard of the logits. A label of -100 gives 0.

    `spans` are those of the layer that made the logits. They are needed only if you chose them yourself.
    """
    splits = [spans] if spans else [split(vocab_size, pg.size()) for split in (even_split, aligned_split)]
    shapes = dict.fromkeys((*labels.shape, len(split[pg.rank()])) for split in splits)
    if logits.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"Expected logits of shape {expected} on this rank, not {tuple(logits.shape)}.")
    width, span = logits.shape[-1], splits[0][pg.rank()]
    if splits[0] != splits[-1]:
        span, labels = range(width), _counted_from_local_start(labels, width, vocab_size, pg)
    vocabulary = Vocabulary(vocab_size, span, pg)
    return _CrossEntropy.apply(logits.reshape(-1, width), labels.flatten(), vocabulary).view(labels.shape)


def _counted_from_local_start(labels: Tensor, width: int, vocab_size: int, pg: ProcessGroup) -> Tensor:
    """Renumber the vocabulary so that this rank's span starts at 0.

    The start follows from the other ranks' widths. Those stay on the device, so the host never waits.
    """
    start = collectives.all_gather(labels.new_full((1,), width), pg)()[: pg.rank()].sum()
    return torch.where((labels >= 0) & (labels < vocab_size), (labels - start) % vocab_size, labels)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, vocabulary: Vocabulary) -> Tensor:
        losses, logits_grad = vocabulary.score(logits, labels)()
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(logits_grad(1.0, losses.dtype))
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * grad.unsqueeze(1), None, None
