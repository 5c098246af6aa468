"""Making a mixture-of-experts block run on this rank's own tokens, with its experts shared out over ep."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils.checkpoint import checkpoint

from ds_tp.comm.simulated import SimulatedGroup
from ds_tp.expert_parallel.dispatch import run_experts
from ds_tp.expert_parallel.experts import ExpertMLPs, GroupedLinear
from ds_tp.hf.moe import shared_expert_name
from ds_tp.kernels.gate import Gate
from ds_tp.models.in_place.blocks import PartialGrad, TensorParallel, fuse_mlp, mapped, place
from ds_tp.models.in_place.fusable import fuse_router, is_known_mlp
from ds_tp.models.in_place.splits import split_mlp
from ds_tp.models.in_place.state import (
    current_state,
    hidden_of,
    override_attrs,
    reseed,
    running,
    with_hidden,
    wrap_forward,
)
from ds_tp.models.lora.adapter import enabled_adapter
from ds_tp.models.spec import Block, Tier
from ds_tp.sharding.placement import Placement
from ds_tp.sharding.splits import even_split
from ds_tp.tensor_parallel.mappings import gather_sequence, split_sequence
from ds_tp.tensor_parallel.mlp import gated_form, plain_form

Observer = Callable[[nn.Module, Tensor], None]
"""Is shown each experts module with its tokens' choices."""

_ALONE = TensorParallel(SimulatedGroup(), sequence_parallel=False, overlap=False, recompute_allgather=False)  # type: ignore[arg-type]


def dispatch_block(
    block: Block, tier: Tier, tp: TensorParallel, ep_pg: ProcessGroup, observe: Observer, *, recompute: bool = False
) -> list[PartialGrad]:
    """The router and a shared expert stay whole, and each tp rank applies them to its own tokens."""
    module, experts = block.module, block.experts
    if ep_pg.size() * tp.pg.size() > 1:  # otherwise the experts are data-parallel like any other weight
        own = even_split(len(experts.down_proj), ep_pg.size())[ep_pg.rank()]
        for weight in experts.parameters():
            place(weight, Placement(tuple(weight.shape), 0, (own,), ep=ep_pg.size()))
    experts.forward = partial(_experts, experts, _gate_of(experts), ep_pg, observe)
    if tier is Tier.FUSED:
        for child in module.children():
            fuse_router(child)
    if tier is Tier.FUSED and (name := shared_expert_name(module)):
        shared = getattr(module, name)
        if is_known_mlp(shared) and (split := split_mlp(shared, 1, 0)):
            fuse_mlp(shared, split, _ALONE)
        if ep_pg.size() > 1 or isinstance(ep_pg, SimulatedGroup):
            wrap_forward(module, partial(_with_late_shared_expert, module, name))
    if recompute:
        wrap_forward(module, _recomputed)
    if tp.pg.size() > 1 and not tp.sequence_parallel:
        wrap_forward(module, partial(_on_own_tokens, tp.pg))
    return tp.summed(module, set(experts.parameters()))


def _gate_of(experts: Any) -> Gate:
    if not experts.has_gate:
        return plain_form(experts.act_fn)
    if experts._apply_gate.__name__ == "_default_apply_gate":
        return gated_form(experts.act_fn)
    return Gate(experts._apply_gate, limit=_constant(experts, "limit"), alpha=_constant(experts, "alpha"))


def _constant(experts: nn.Module, name: str) -> float | None:
    value = getattr(experts, name, getattr(experts, f"swiglu_{name}", None))
    return value if isinstance(value, int | float) else None


def _experts(module: Any, gate: Gate, pg: ProcessGroup, observe: Observer, *args: Any, **kwargs: Any) -> Tensor:
    """The call of transformers' experts interface."""
    hidden_states, choices, weights = *args, *kwargs.values()
    up, down = (_linear(module, name) for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"))
    observe(module, choices)
    shared = _shared_expert.get()
    meanwhile = partial(shared.compute, hidden_states) if shared else None
    return run_experts(hidden_states, choices, weights, ExpertMLPs(up, gate, down), pg, meanwhile)


def _linear(experts: Any, name: str) -> GroupedLinear:
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    linear = GroupedLinear(getattr(experts, name), bias, is_transposed=experts.is_transposed)
    adapter = enabled_adapter(experts, name)
    return linear._replace(A=adapter.A, B=adapter.B, scale=adapter.target.scale) if adapter else linear


class _LateSharedExpert:
    """Stands in for a block's shared expert, which then runs while the routed tokens travel.

    A block that calls it before its routed experts gets a tensor that is filled by the time that those return.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._promised: Tensor | None = None
        self._result: Tensor | None = None

    def __call__(self, hidden_states: Tensor) -> Tensor:
        if self._result is not None:
            return self._result.view_as(hidden_states)
        self._promised = torch.full_like(hidden_states, torch.nan)  # so that the probe notices an early use
        return self._promised

    def compute(self, hidden_states: Tensor) -> None:
        self._result = self._module(hidden_states)
        if self._promised is not None:
            self._promised.copy_(self._result.view_as(self._promised))


_shared_expert: ContextVar[_LateSharedExpert | None] = ContextVar("shared_expert", default=None)


def _with_late_shared_expert(
    block: nn.Module, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    token = _shared_expert.set(late := _LateSharedExpert(getattr(block, name)))
    try:
        with override_attrs({(block, name): late}):
            return forward(*args, **kwargs)
    finally:
        _shared_expert.reset(token)


def _recomputed(forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    state = current_state()

    def compute(hidden_states: Tensor) -> Any:
        with running(replace(state, seed=None), sequence_parallel=True):  # The generator goes on as it stands.
            return forward(hidden_states.clone(), *args, **kwargs)  # a router's jitter changes it in place

    is_random = state.seed is not None
    return checkpoint(compute, hidden_states, use_reentrant=False, preserve_rng_state=is_random, early_stop=False)


def _on_own_tokens(pg: ProcessGroup, forward: Callable[..., Any], whole: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Where all tp ranks hold all tokens, each takes a run of them, so that no token is sent twice."""
    rows = whole.shape[:-1]

    def own(tensor: Tensor) -> Tensor:
        if tensor.shape[: len(rows)] != rows:
            return tensor
        tokens = tensor.flatten(0, len(rows) - 1).movedim(0, -1)
        shard = split_sequence(F.pad(tokens, (0, -rows.numel() % pg.size())).movedim(-1, 0), pg)
        return shard.view(*[1] * (len(rows) - 1), *shard.shape).clone()

    args, kwargs = mapped(((whole, *args), kwargs), Tensor, own)
    reseed(per_tp_rank=True)
    output = forward(*args, **kwargs)
    reseed(per_tp_rank=False)
    gathered = gather_sequence(hidden_of(output).flatten(0, -2), pg)
    return with_hidden(output, gathered[: rows.numel()].unflatten(0, rows))
