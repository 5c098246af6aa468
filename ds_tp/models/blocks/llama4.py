"""Llama 4's attention and experts, which differ from those of every other model in transformers."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ds_tp.comm.host import to_device
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.expert_parallel.experts import ExpertMLPs
from ds_tp.models.blocks.attention import Attention, packed_attention, with_attention
from ds_tp.models.blocks.base import REPLICATED, SPLIT, BlockContext
from ds_tp.models.blocks.experts import Experts, grouped_linear, run_routed
from ds_tp.models.patching import Wrapper, replace_forward, undecorated_forward, with_globals
from ds_tp.models.state import current_state
from ds_tp.tensor_parallel.mlp import gated_form
from ds_tp.tensor_parallel.prompt import PromptShards


class TemperedAttention(Attention):
    """A layer with no rotary positions scales each query by its position, which it takes to be its place in the row."""

    @classmethod
    def match(cls, module: nn.Module, tp: int, tp_rank: int) -> Self | None:
        is_tempered = getattr(module, "attn_temperature_tuning", False) and not getattr(module, "use_rope", True)
        return super().match(module, tp, tp_rank) if is_tempered and undecorated_forward(module) else None

    def replace_functions(self, context: BlockContext) -> None:
        if context.is_packed:
            self.module.attn_temperature_tuning = False
            forward = with_globals(undecorated_forward(self.module), self.module, **with_attention(_tempered_attention))
            replace_forward(self.module, forward, "tempered_queries")

    def prepare_generation(self, shards: PromptShards) -> list[Wrapper]:
        self.module.attn_temperature_tuning = True
        return super().prepare_generation(shards)


def _tempered_attention(module: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
    scales = current_state().split.planned(_query_scales, module.floor_scale, module.attn_scale, query.device)
    return packed_attention(module, (query * scales).to(query.dtype), *args, **kwargs)


def _query_scales(split: SequenceSplit, period: int, strength: float, device: torch.device) -> Tensor:
    periods = (split.take(split.offsets()).view(-1, 1) + 1.0).div(period).floor()
    return to_device(periods.log1p() * strength + 1, device)


class InputScaledExperts(Experts):
    """The router's score multiplies an expert's input. transformers runs every expert on every token."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.experts, self.tiers = module.experts, (SPLIT, REPLICATED)

    @classmethod
    def match(cls, module: nn.Module, tp: int, tp_rank: int) -> Self | None:
        return cls(module) if type(module).__name__ == "Llama4TextMoe" else None

    def dispatch(self, context: BlockContext) -> None:
        replace_forward(self.module, partial(_dispatched, self.module, context))


def _dispatched(block: Any, context: BlockContext, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    tokens, experts = hidden_states.flatten(0, -2), block.experts
    scores, logits = block.router(tokens)
    choices = logits.topk(block.top_k).indices
    context.observe_choices(experts, choices)
    copies = (tokens[:, None] * scores.gather(1, choices)[..., None]).flatten(0, 1)

    def mlps() -> ExpertMLPs:
        up, down = (grouped_linear(experts, name, is_transposed=True) for name in ("gate_up_proj", "down_proj"))
        return ExpertMLPs(up, gated_form(experts.act_fn), down)

    shared, ones = block.shared_expert(tokens), copies.new_ones(len(copies), 1)
    routed = run_routed(experts, mlps, (copies, choices.view(-1, 1), ones), context)
    return shared + routed.unflatten(0, choices.shape).sum(1), logits
