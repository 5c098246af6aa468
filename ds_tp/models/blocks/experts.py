"""Mixtures of experts. ep splits the experts, and each tp and cp rank routes its local tokens.

So the router and a shared expert are replicated, and their gradients are summed over tp.
"""

import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.comm.simulated import SimulatedGroup
from ds_tp.expert_parallel.dispatch import run_experts
from ds_tp.expert_parallel.experts import ExpertMLPs, GroupedLinear
from ds_tp.hf.moe import find_experts, shared_expert_name
from ds_tp.kernels.gate import Gate
from ds_tp.kernels.router import Routed, top_k_weights
from ds_tp.models.blocks.base import FUSED, REPLICATED, SPLIT, Applied, Block, BlockContext, Tier, is_single_layer
from ds_tp.models.blocks.mlp import fuse_mlp, is_known_mlp, split_mlp
from ds_tp.models.blocks.recurrent import MIXES_TOKENS
from ds_tp.models.lora.adapter import enabled_adapter
from ds_tp.models.partial_grads import partial_grads_of
from ds_tp.models.patching import Wrapper, has_code_of, hidden_of, mapped, override_attrs, replace_forward, with_hidden
from ds_tp.models.state import current_state, is_running, reseed
from ds_tp.models.tiles import run_in_tiles
from ds_tp.sharding.placement import Placement
from ds_tp.sharding.splits import even_split, expert_tiles
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.mappings import gather_sequence, split_sequence
from ds_tp.tensor_parallel.mlp import gated_form, plain_form
from ds_tp.tensor_parallel.prompt import PromptShards

_HAS_EXPERTS = re.compile(r"Mo[Ee]|Experts")
_ALONE = TensorParallel(SimulatedGroup())  # type: ignore[arg-type]
_have_same_tokens = ContextVar("have_same_tokens", default=False)  # the ranks of the expert group, in generation


class Experts(Block):
    """Shards a mixture's experts over ep. The fused tier also uses our kernels for the router and shared expert."""

    has_experts = True

    def __init__(self, module: Any) -> None:
        self.experts = find_experts(module)
        super().__init__(module, [FUSED, SPLIT, REPLICATED] if self.experts else [REPLICATED])

    @classmethod
    def match(cls, module: nn.Module, tp: int, tp_rank: int) -> Self | None:
        holds_mixer = any(MIXES_TOKENS.search(type(inner).__name__) for inner in module.modules())
        is_named_so = _HAS_EXPERTS.search(type(module).__name__) and not holds_mixer and _has_repeated_parts(module)
        return cls(module) if (is_named_so or hasattr(module, "experts")) and not is_single_layer(module) else None

    def choose_tier(self, best: Tier | None, *, in_sharded_model: bool) -> None:
        """Replicate the experts of a model that runs by document, since its ranks do not call them in step."""
        super().choose_tier(best if in_sharded_model else REPLICATED, in_sharded_model=in_sharded_model)

    @property
    def takes_tiles(self) -> bool:
        return not self.is_replicated

    def placements(self, context: BlockContext) -> dict[str, Placement]:
        pg, weights = context.ep_pg, set(self.experts.parameters())
        if pg.size() * context.tp.pg.size() == 1:  # the experts are data-parallel like any other weight
            return {}
        local = even_split(len(self.experts.down_proj), pg.size())[pg.rank()]
        named = ((name, weight) for name, weight in self.module.named_parameters() if weight in weights)
        return {name: Placement(tuple(weight.shape), 0, (local,), ep=pg.size()) for name, weight in named}

    def dispatch(self, context: BlockContext) -> None:
        """Make the block send its tokens to the ranks that hold their experts."""
        replace_forward(self.experts, partial(_dispatched, self.experts, _gate_of(self.experts), context))

    def apply(self, context: BlockContext) -> Applied:
        module, experts, tp, ep_pg = self.module, self.experts, context.tp, context.ep_pg
        self._context = context
        self.dispatch(context)
        wrappers: list[Wrapper] = []
        for child in module.children() if self.is_fused else ():
            fuse_router(child)
        if self.is_fused and (name := shared_expert_name(module)):
            shared = getattr(module, name)
            if is_known_mlp(shared) and (split := split_mlp(shared, 1, 0)):
                fuse_mlp(shared, split, _ALONE)
            if ep_pg.size() > 1 or isinstance(ep_pg, SimulatedGroup):
                wrappers.append(partial(_with_late_shared_expert, module, name))
        wrappers += context.activations.experts_wrappers()
        if tp.pg.size() > 1 and not tp.sequence_parallel:
            wrappers.append(partial(_on_local_tokens, tp.pg))
        elif tp.sequence_parallel and getattr(module, "is_hash", False):
            wrappers.append(partial(_with_local_ids, tp.pg))
        return Applied(wrappers, partial_grads_of(module, tp.pg, but=set(experts.parameters())))

    def prepare_generation(self, shards: PromptShards) -> list[Wrapper]:
        if self.is_replicated:
            return super().prepare_generation(shards)
        self.dispatch(self._context)
        return [partial(_generating, shards, self._context.ep_pg)] if shards.pg.size() > 1 else []


def _has_repeated_parts(module: nn.Module) -> bool:
    """Every class of a model such as Qwen4-MoE has "Moe" in its name, so the name is not enough."""
    has_list = any(isinstance(inner, nn.ModuleList | nn.ModuleDict) for inner in module.modules())
    return has_list or any(weight.ndim == 3 for weight in module.parameters())


def fuse_router(router: Any) -> None:
    """Replace a router that takes the top k of a softmax with our kernel. Any other router is left as it is."""
    form = next((form for form, kind in _router_classes().items() if has_code_of(router, kind)), None)
    if "forward" in vars(router) or form is None:
        return
    normalizes = form != "optional norm" or bool(router.norm_topk_prob)

    def fused_router(hidden_states: Tensor) -> Routed:
        logits = F.linear(hidden_states.reshape(-1, router.hidden_dim), router.weight)
        dtype = torch.float32 if form == "fp32 weights" else logits.dtype
        return Routed(logits, *top_k_weights(logits, router.top_k, normalizes, dtype))

    replace_forward(router, fused_router)


@cache
def _router_classes() -> dict[str, Any]:
    from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter
    from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import Qwen3VLMoeTextTopKRouter

    return {"optional norm": Qwen3MoeTopKRouter, "norm": Qwen3VLMoeTextTopKRouter, "fp32 weights": MixtralTopKRouter}


def _gate_of(experts: Any) -> Gate:
    if not experts.has_gate:
        return plain_form(experts.act_fn)
    if experts._apply_gate.__name__ == "_default_apply_gate":
        return gated_form(experts.act_fn)
    if isinstance(activation := getattr(experts, "act_fn", None), nn.Module):
        # Pass its hooks by. A rank with no tokens does not call it, and ZeRO-3 needs the same calls on all ranks.
        vars(experts)["act_fn"] = activation.forward
    return Gate(experts._apply_gate, limit=_constant(experts, "limit"), alpha=_constant(experts, "alpha"))


def _constant(experts: nn.Module, name: str) -> float | None:
    value = getattr(experts, name, getattr(experts, f"swiglu_{name}", None))
    return value if isinstance(value, int | float) else None


def _dispatched(module: Any, gate: Gate, context: BlockContext, *args: Any, **kwargs: Any) -> Tensor:
    """The experts' `forward`, with the arguments of transformers' experts interface."""
    hidden_states, choices, weights = *args, *kwargs.values()
    context.observe_choices(module, choices)

    def mlps() -> ExpertMLPs:
        names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        up, down = (grouped_linear(module, name, is_transposed=module.is_transposed) for name in names)
        return ExpertMLPs(up, gate, down)

    shared = _shared_expert.get()
    meanwhile = partial(shared.compute, hidden_states) if shared else None
    return run_routed(module, mlps, (hidden_states, choices, weights), context, meanwhile)


def run_routed(
    experts: nn.Module,
    mlps: Callable[[], ExpertMLPs],
    routed: tuple[Tensor, Tensor, Tensor],
    context: BlockContext,
    meanwhile: Callable[[], None] | None = None,
) -> Tensor:
    """`run_experts` on the hidden states, choices and weights in `routed`: in tiles, if the pass has several."""
    if _have_same_tokens.get():
        return _sum_of_local_experts(*routed, mlps(), context.ep_pg)
    if not is_running() or (tiles := current_state().tiles) == 1:
        return run_experts(*routed, mlps(), context.ep_pg, meanwhile)
    if meanwhile:
        meanwhile()
    tiles = expert_tiles(tiles, context.tp.pg.size(), mlps().local_count, top_k=routed[1].shape[1])

    def run_tile(hidden_states: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        return run_experts(hidden_states, choices, weights, mlps(), context.ep_pg)

    return run_in_tiles(run_tile, experts, routed, tiles, sequence_parallel=True)


def _sum_of_local_experts(
    hidden_states: Tensor, choices: Tensor, weights: Tensor, experts: ExpertMLPs, pg: ProcessGroup
) -> Tensor:
    """For a few tokens that all ranks of `pg` hold. It takes one all-reduce, and does not wait for the device.

    A choice of another rank's expert goes to the first local one, with a weight of 0.
    """
    local = choices - pg.rank() * experts.local_count
    is_local = (local >= 0) & (local < experts.local_count)
    term = run_experts(hidden_states, local * is_local, weights * is_local, experts, _ALONE.pg)
    return collectives.all_reduce(term.contiguous(), pg)()


def grouped_linear(experts: Any, name: str, *, is_transposed: bool) -> GroupedLinear:
    bias = getattr(experts, f"{name}_bias") if getattr(experts, "has_bias", False) else None
    linear = GroupedLinear(getattr(experts, name), bias, is_transposed=is_transposed)
    if not (adapter := enabled_adapter(experts, name)):
        return linear
    if adapter.target.is_transposed == is_transposed:
        return linear._replace(A=adapter.A, B=adapter.B, scale=adapter.target.scale)
    # Llama 4 does not tell peft that its matrices are transposed, so the factors have each other's roles.
    return linear._replace(A=adapter.B.mT.contiguous(), B=adapter.A.mT.contiguous(), scale=adapter.target.scale)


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


def _with_local_ids(pg: ProcessGroup, forward: Callable[..., Any], hidden_states: Tensor, input_ids: Tensor) -> Any:
    """DeepSeek-V4's first layers route by token id, and the ids are never sharded over tp."""
    return forward(hidden_states, input_ids=input_ids.chunk(pg.size(), 1)[pg.rank()])


def _generating(
    shards: PromptShards,
    ep_pg: ProcessGroup,
    forward: Callable[..., Any],
    hidden_states: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Each tp rank routes a shard of the tokens. Where tp ranks hold all the experts, each routes all new tokens."""
    if shards.rows is not None:  # Token ids, by which a layer may route, are not sharded yet.
        args, kwargs = mapped((args, kwargs), Tensor, lambda ids: shards.take(ids) if ids.shape == shards.rows else ids)
        return forward(hidden_states, *args, **kwargs)
    if hidden_states.shape[-2] > 1 or shards.pg.size() % ep_pg.size():
        return _on_local_tokens(shards.pg, forward, hidden_states, *args, **kwargs)
    token = _have_same_tokens.set(True)
    try:
        return forward(hidden_states, *args, **kwargs)
    finally:
        _have_same_tokens.reset(token)


def _on_local_tokens(pg: ProcessGroup, forward: Callable[..., Any], full: Tensor, *args: Any, **kwargs: Any) -> Any:
    """In all_reduce mode all tp ranks hold all tokens. Each routes one shard of them, so that none is sent twice."""
    rows = full.shape[:-1]

    def local(tensor: Tensor) -> Tensor:
        if tensor.shape[: len(rows)] != rows:
            return tensor
        tokens = tensor.flatten(0, len(rows) - 1).movedim(0, -1)
        shard = split_sequence(F.pad(tokens, (0, -rows.numel() % pg.size())).movedim(-1, 0), pg)
        return shard.view(*[1] * (len(rows) - 1), *shard.shape).clone()

    args, kwargs = mapped(((full, *args), kwargs), Tensor, local)
    reseed(per_tp_rank=True)
    output = forward(*args, **kwargs)
    reseed(per_tp_rank=False)
    gathered = gather_sequence(hidden_of(output).flatten(0, -2), pg)
    return with_hidden(output, gathered[: rows.numel()].unflatten(0, rows))
