"""A model split over tp for its own `generate`: attention, masks and the cache stay transformers'."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.attention import sdpa_kernel
from transformers import GenerationConfig

from ds_tp.comm import collectives
from ds_tp.kernels.choice import DECODING_BACKENDS
from ds_tp.models.blocks.attention import use_attention
from ds_tp.models.blocks.context import BlockContext, place
from ds_tp.models.blocks.vocabulary import split_embedding
from ds_tp.models.patching import wrap_forward
from ds_tp.models.spec import ModelSpec, ProbeResult
from ds_tp.sharding.placement import Placement
from ds_tp.sharding.splits import aligned_split
from ds_tp.tensor_parallel.group import TensorParallel

_PADDING = 0  # It is masked, so any ordinary token will do.


@dataclass(frozen=True)
class InferenceForm:
    """How a model generates. The defaults are the fastest."""

    findings: ProbeResult
    use_cache: bool = True
    takes_padding: bool = True  # a prompt that is padded on the left gives what it gives alone
    eager: bool = False


class InferenceModel:
    """Shards `model` in place. All ranks of `pg` must make the same calls, and all get the whole logits."""

    def __init__(self, model: Any, form: InferenceForm, pg: ProcessGroup) -> None:
        self.model, self.form, self.pg = model.requires_grad_(False).eval(), form, pg
        model.generation_config = GenerationConfig()  # or it would fill in what a call leaves unset
        if getattr(text := model.config.get_text_config(decoder=True), "output_router_logits", False):
            text.output_router_logits = False
        if form.eager:
            use_attention(model, "eager")
        # One token is no sequence to shard, and each row is one document.
        tp = TensorParallel(pg)
        spec = ModelSpec.of(model, form.findings, pg.size(), pg.rank())
        for block in spec.all_blocks:
            block.install(BlockContext(tp, ep_pg=pg, is_generating=True))
        if form.findings.splits_vocabulary:
            split_embedding(model.get_input_embeddings(), tp)
            _split_head(model.get_output_embeddings(), pg)

    def generate(self, prompts: Sequence[Sequence[int]], settings: dict[str, Any], **options: Any) -> Any:
        """The model's own, on prompts padded to one length. `settings` are those of a `GenerationConfig`."""
        width = max(map(len, prompts))
        rows = [[_PADDING] * (width - len(prompt)) + list(prompt) for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        with sdpa_kernel(DECODING_BACKENDS):
            return self.model.generate(
                input_ids=torch.tensor(rows, device=self.model.device),
                attention_mask=torch.tensor(mask, device=self.model.device),
                generation_config=GenerationConfig(use_cache=self.form.use_cache, pad_token_id=_PADDING, **settings),
                synced_gpus=False,  # It is for ranks that have different prompts.
                **options,
            )


def _split_head(head: Any, pg: ProcessGroup) -> None:
    spans = aligned_split(head.out_features, pg.size())
    for parameter in head.parameters():
        place(parameter, Placement((head.out_features, *parameter.shape[1:]), 0, (spans[pg.rank()],)))
    wrap_forward(head, partial(_gathered_logits, list(map(len, spans)), pg))


def _gathered_logits(widths: list[int], pg: ProcessGroup, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
    own = F.pad(forward(hidden), (0, max(widths) - widths[pg.rank()]))
    parts = collectives.all_gather(own.unsqueeze(0), pg)()
    return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], -1)
