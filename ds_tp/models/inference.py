"""A model split over tp for its own `generate`: attention, masks and the cache stay transformers'."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.nn.attention import sdpa_kernel
from transformers import GenerationConfig

from ds_tp.kernels.choice import DECODING_BACKENDS
from ds_tp.models.blocks.attention import use_attention
from ds_tp.models.blocks.base import BlockContext
from ds_tp.models.spec import ModelSpec, ProbeResult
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
    """Shards `model` in place. All ranks of `pg` must make the same calls, and all get the full logits."""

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
        for block in (*spec.all_blocks, *spec.ends):
            block.install(BlockContext(tp, ep_pg=pg, is_generating=True))

    def generate(self, prompts: Sequence[Sequence[int]], settings: dict[str, Any], **options: Any) -> Any:
        """Call the model's `generate` on prompts padded to one length. `settings` are those of a `GenerationConfig`."""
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
