"""What a parallel model returns to a trainer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from ds_tp.errors import UserError
from ds_tp.integrations.rows import LocalRows
from ds_tp.models.causal_lm import kept_logits
from ds_tp.models.objective import LazyLogits
from ds_tp.models.stage import Stage

_IS_MODEL_OUTPUT = "ds_tp_model_output"


@dataclass
class TokenScores(ModelOutput):
    """The per-token values that TRL asks for in place of logits.

    Each is `[batch, length - 1]`, and 0 where the next token is not a target.
    """

    log_probs: Tensor | None = None
    label_mask: Tensor | None = None
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    is_top1: Tensor | None = None
    divergence: Tensor | None = None  # from a teacher
    aux_loss: Tensor | None = None  # a scalar, without its coefficient


class HeadCall(NamedTuple):
    """Given this, the model runs only its head. It is called for ZeRO-3's sake, which then gathers the weight."""

    run: Callable[[], Tensor]


class Pass:
    """A forward pass up to the head. All ranks may run that later, for as long as its weights stay the same."""

    def __init__(
        self, stage: Stage, rows: LocalRows, logits: LazyLogits, kept: Tensor | int, updates: Callable[[], int]
    ) -> None:
        self.stage, self.rows, self._logits, self._kept, self._updates = stage, rows, logits, kept, updates
        self._has_grad, self._version = torch.is_grad_enabled(), self._weights_version()

    def full_logits(self, logits: LazyLogits) -> Tensor:
        return kept_logits(self.rows.gather_for_script(marked(logits.logits()), "logits"), self._kept)

    def later(self, objective: Callable[[LazyLogits], Tensor]) -> Tensor:
        """Run an objective after the model's call has returned."""
        if self._weights_version() != self._version:
            raise UserError(
                "The logits are built when they are first read, and the head has changed since the model returned "
                "this output. Read them before the optimizer's step, and before you switch the adapter."
            )
        with torch.set_grad_enabled(self._has_grad):
            return self.stage.model(HeadCall(lambda: objective(self._logits)))

    def _weights_version(self) -> list[int]:
        head = self.stage.head.module
        stand_ins = [each for each in vars(head).values() if isinstance(each, Tensor)] if head else []
        return [self._updates(), *map(id, stand_ins)]


@dataclass
class LazyOutput(ModelOutput):
    """A causal model's output, whose logits are built when they are first read. All ranks must then read them.

    They are not among its keys, because DeepSpeed and the Trainer go through those.
    """

    loss: Tensor | None = None
    hidden_states: tuple[Tensor | None, ...] | None = None

    def of(self, forward_pass: Pass) -> "LazyOutput":
        self.forward_pass = forward_pass
        return self

    @cached_property
    def logits(self) -> Tensor:
        return self.forward_pass.later(self.forward_pass.full_logits)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self.logits if key == "logits" else super().__getitem__(key)
        if key == 0 and self.loss is not None:
            return self.loss
        return tuple(each for each in (self.loss, self.logits, self.hidden_states) if each is not None)[key]

    def __contains__(self, key: object) -> bool:
        return key == "logits" or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.logits if key == "logits" else super().get(key, default)


def weights_read_directly(loss: Tensor) -> Iterator[Tensor]:
    """Yield the weights that a loss depends on directly, and not through the model's outputs."""
    waiting, seen = list[Any]([loss.grad_fn]), set()
    while waiting:
        if (node := waiting.pop()) and node not in seen and _IS_MODEL_OUTPUT not in node.metadata:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield from [node.variable] if hasattr(node, "variable") else []


def marked(output: Tensor) -> Tensor:
    """Tag a model output in the autograd graph, so that `weights_read_directly` stops there."""
    node: Any = output.grad_fn
    if node:
        node.metadata[_IS_MODEL_OUTPUT] = True
    return output
