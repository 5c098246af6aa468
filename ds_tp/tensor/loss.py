"""Cross-entropy over a vocabulary that is split across ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.layout.splits import even_split
from ds_tp.tensor.embedding import locate


class Scores(NamedTuple):
    losses: Tensor
    softmax: Tensor  # over this rank's columns
    share: Tensor  # the factor that makes it the softmax over all columns


class Targets:
    """A run of labels, as one rank of the vocabulary sees them."""

    def __init__(self, labels: Tensor, vocab_size: int, pg: ProcessGroup) -> None:
        self.pg = pg
        self.counted = labels != IGNORE_INDEX
        span = even_split(vocab_size, pg.size())[pg.rank()]
        columns, elsewhere = locate(labels * self.counted, span, vocab_size)
        self.columns, self.here = columns.unsqueeze(1), ~elsewhere

    def score(self, logits: Tensor) -> Callable[[], Scores]:
        """Start sharing this rank's part of each token's softmax. The returned function waits for the others'."""
        dtype = torch.promote_types(logits.dtype, torch.float32)
        softmax = logits.softmax(1, dtype=dtype)
        # torch's softmax drops small terms from its sum. Over a large vocabulary the probabilities then miss 1 by
        # enough to show in the gradients' fourth digit, so they are summed again, accurately.
        total = softmax.sum(1)
        log_sum = logits.amax(1).to(dtype) - (softmax.amax(1) / total).log()
        picked = logits.gather(1, self.columns).squeeze(1).to(dtype).masked_fill(~self.here, 0)
        gathered = collectives.all_gather(torch.stack([log_sum, picked]).unsqueeze(0), self.pg, overlap=True)

        def finish() -> Scores:
            ranks = gathered()
            whole_log_sum = ranks[:, 0].logsumexp(0)
            losses = (whole_log_sum - ranks[:, 1].sum(0)).masked_fill(~self.counted, 0)
            return Scores(losses, softmax, ranks[:, 0].softmax(0)[self.pg.rank()] / total)

        return finish

    def logits_grad(self, softmax: Tensor, share: Tensor, loss_grad: Tensor | float = 1.0) -> Tensor:
        """Turns `softmax` into the gradient of the logits, in place."""
        weight = self.counted.to(softmax.dtype) * loss_grad
        softmax.mul_((share * weight).unsqueeze(1))
        return softmax.scatter_add_(1, self.columns, (-weight * self.here).unsqueeze(1))


def vocab_parallel_cross_entropy(logits: Tensor, labels: Tensor, pg: ProcessGroup, vocab_size: int) -> Tensor:
    """Each token's loss, from the logits that a column layer gives this rank. A label of -100 gives 0."""
    held = len(even_split(vocab_size, pg.size())[pg.rank()])
    if logits.shape != (*labels.shape, held):
        raise ValueError(f"Expected logits of shape {(*labels.shape, held)} on this rank, not {tuple(logits.shape)}.")
    return _CrossEntropy.apply(logits.reshape(-1, held), Targets(labels.flatten(), vocab_size, pg)).view(labels.shape)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Targets) -> Tensor:
        losses, softmax, share = targets.score(logits)()
        ctx.targets = targets
        ctx.save_for_backward(softmax, share)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        softmax, share = ctx.saved_tensors
        return ctx.targets.logits_grad(softmax.clone(), share, grad), None
