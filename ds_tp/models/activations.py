"""What a layer keeps for backward, and what it computes again.

Fused blocks always recompute their norms and gates, which costs little. This file decides about the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ds_tp.config import ParallelismConfig
from ds_tp.models.patching import Wrapper
from ds_tp.models.state import current_state, running


@dataclass(frozen=True)
class ActivationPolicy:
    """Decides which parts of a layer are recomputed in backward. By default, none are.

    Attributes:
        has_pending_collectives: whether a layer starts collectives that it waits for only later, as experts and
            adapters do. Recomputation must then run to the layer's end, or it would leave one in flight.
    """

    recomputes_layers: bool = False
    recomputes_experts: bool = False
    has_pending_collectives: bool = False

    @classmethod
    def of(cls, layout: ParallelismConfig, *, has_pending_collectives: bool = False) -> Self:
        recomputes_experts = layout.moe_layer_recompute and not layout.recompute_layer
        return cls(layout.recompute_layer, recomputes_experts, has_pending_collectives)

    def run_layer(self, compute: Callable[[Tensor], Any], hidden_states: Tensor) -> Any:
        """Run a layer, checkpointed if the policy says so. `compute` must seed its random numbers itself."""
        if not (self.recomputes_layers and torch.is_grad_enabled()):
            return compute(hidden_states)
        early_stop = not self.has_pending_collectives
        return checkpoint(compute, hidden_states, use_reentrant=False, preserve_rng_state=False, early_stop=early_stop)

    def planned_layer_wrappers(self) -> list[Wrapper]:
        """The wrappers for a layer of a model with a plan, which a script may also call without a stage."""
        return [partial(checkpoint, use_reentrant=False)] if self.recomputes_layers else []

    def experts_wrappers(self) -> list[Wrapper]:
        return [_recomputed] if self.recomputes_experts else []


def _recomputed(forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    state = current_state()

    def compute(hidden_states: Tensor) -> Any:
        # With no seed, the generator is left as it is.
        with running(replace(state, seed=None), sequence_parallel=True):
            return forward(hidden_states.clone(), *args, **kwargs)  # A router's jitter changes its input in place.

    is_random = state.seed is not None
    return checkpoint(compute, hidden_states, use_reentrant=False, preserve_rng_state=is_random, early_stop=False)
