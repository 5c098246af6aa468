"""The head of a sequence classifier. It is small, so every rank holds it and scores its local tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ds_tp.errors import UserError
from ds_tp.models.blocks.base import Applied, BlockContext
from ds_tp.models.blocks.vocabulary import ReplicatedHead
from ds_tp.models.state import is_running
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.mappings import gather_sequence

NO_NEXT_TOKEN = (
    "A sequence classifier predicts no tokens. Call the model or its engine with the batch, and take the output's "
    "`logits` or `loss`."
)


class ScoreHead(ReplicatedHead):
    """Its logits are the scores of all tokens, which it takes before the model's `forward` pools them.

    That pooling is of no use: the model sees all rows end to end, and only this cp rank's tokens of them.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.module = layer
        self._scores: list[Tensor] = []

    def apply_replicated(self, context: BlockContext) -> Applied:
        return Applied([partial(self._keep_scores, context.tp)])

    def input_from(self, logits: Tensor) -> Tensor:
        (scores,), self._scores = self._scores, []
        return super().input_from(scores)

    def __call__(self, inputs: Tensor, labels: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
        if labels is not None:
            raise UserError(NO_NEXT_TOKEN)
        return super().__call__(inputs, None, *args, **kwargs)

    def _keep_scores(self, tp: TensorParallel, forward: Callable[[Tensor], Tensor], hidden_states: Tensor) -> Tensor:
        scores = forward(hidden_states)
        if not is_running():
            return scores
        self._scores.append(gather_sequence(scores, tp.pg, 1) if tp.sequence_parallel else scores)
        return self._scores[-1].detach()
