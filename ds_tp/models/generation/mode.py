"""Switching a sharded model from training to generation, for one call.

Training packs the rows, and runs our attention and fused layers. Generation runs the model's original code, with its
masks and its cache, on the same shards. Each block adds only the collectives that its shards need.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ds_tp.models.blocks.attention import IMPLEMENTATION, use_attention
from ds_tp.models.hooks import drop_training_hooks
from ds_tp.models.patching import hidden_of, restore_forward, restoring, with_hidden, wrap_forward
from ds_tp.models.spec import GenerationForm
from ds_tp.models.stage import Stage
from ds_tp.tensor_parallel.prompt import PromptShards


@contextmanager
def generating(stage: Stage, form: GenerationForm) -> Iterator[None]:
    """In this block, the model works as an unsharded one in eval mode does. All tp ranks get the full logits.

    Afterwards each module has the attributes that it had before, so the caller may patch the model further.
    """
    model, spec = stage.model, stage.spec
    with restoring(model):
        for module in model.modules():
            restore_forward(module, stage.original_forwards.get(module))
            drop_training_hooks(module)
            # As plain attributes, the parameters are found sooner, and ZeRO-3 does not see them being read.
            vars(module).update({**module._parameters, **vars(module), "training": False})
        use_attention(model, _attention_for(model, form))  # It copies the configs, so they may be changed.
        if getattr(text := model.config.get_text_config(decoder=True), "output_router_logits", False):
            text.output_router_logits = False

        shards = PromptShards(stage.topology.tp_pg, is_enabled=form.shards_prompt)
        for block in (*spec.all_blocks, *spec.ends):
            for wrapper in block.prepare_generation(shards):
                wrap_forward(block.module, wrapper)
        if shards.is_enabled:
            wrap_forward(spec.layers[0], partial(_sharding_prompt, shards))
            wrap_forward(spec.layers[-1], partial(_gathering_prompt, shards))
        yield


def _attention_for(model: Any, form: GenerationForm) -> str:
    if (current := model.config._attn_implementation) != IMPLEMENTATION and not form.eager:
        return current
    return "sdpa" if model._supports_sdpa and not form.eager else "eager"


def _sharding_prompt(shards: PromptShards, forward: Callable[..., Any], full: Tensor, *args: Any, **kwargs: Any) -> Any:
    return forward(shards.begin(full), *args, **kwargs)


def _gathering_prompt(shards: PromptShards, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    return with_hidden(output, shards.end(hidden_of(output)))
