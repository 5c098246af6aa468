"""Checking and sharding the ordinary models that a trainer is given."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

from ds_tp.comm.topology import Topology
from ds_tp.config import ParallelismConfig
from ds_tp.engine.allocate import allocate, is_partitioned, pack, unpartition
from ds_tp.errors import UserError
from ds_tp.hf.classifier import score_layer
from ds_tp.hf.empty import cast_buffers, parameter_dtypes
from ds_tp.hf.towers import has_vision_tower
from ds_tp.integrations.forward import Scoring, TrainerForward
from ds_tp.integrations.four_bit import replace_four_bit_layers
from ds_tp.integrations.lazy import LazyWeights, has_unread
from ds_tp.models import hooks
from ds_tp.models.generation import generate
from ds_tp.models.lora.peft_model import is_peft_model, parameters_of
from ds_tp.models.measure import shape_of
from ds_tp.models.packing import pack_weights
from ds_tp.models.stage import Stage, stage_of
from ds_tp.parallelization import parallelize
from ds_tp.sharding.source import read_into


def admit(model: Any) -> None:
    """Refuse a model that cannot be sharded. One that was loaded under ZeRO-3 first gets its full weights back."""
    ShardingFirst.remove_from(model)
    inner = transformers_model(model)
    if is_partitioned(model):
        unpartition(model)
        # Under ZeRO-3 transformers also keeps the renamings that matched nothing, and a save would revert those too.
        if conversions := getattr(inner, "_weight_conversions", None):
            inner._weight_conversions = [each for each in conversions if each.was_used()]
    if not is_decoder(model):
        raise UserError(
            "ParallelTrainerMixin trains causal language models and their sequence classifiers, and "
            f"{type(inner).__name__} is neither."
        )
    if stage_of(inner):
        raise UserError("This model is parallelized already. Give the trainer an ordinary one.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UserError("The model has weights on the meta device. Load all its weights, with no device_map.")
    if len(set(getattr(inner, "hf_device_map", {}).values())) > 1:
        raise UserError("The model is spread over several devices. Load it with no device_map.")
    replace_four_bit_layers(inner)
    hooks.refuse_attached(hooks.replaced_forwards(model.named_modules()), hooks.module_hooks(bypassed_modules(model)))


def is_decoder(model: Any) -> bool:
    inner = transformers_model(model)
    return isinstance(inner, PreTrainedModel) and (inner.can_generate() or score_layer(inner) is not None)


def bypassed_modules(model: Any) -> list[tuple[str, nn.Module]]:
    """List the modules whose hooks would not run as usual: all but the transformers model that the engine calls."""
    inner = transformers_model(model)
    shell = [] if model is inner else [("the PeftModel", model)]
    return shell + list(inner.named_modules())[1:]


def shard(model: Any, context: Topology, layout: ParallelismConfig, scoring: Scoring, *, images: bool) -> Stage:
    """Parallelize the model in place, and give it the `forward` that the trainers expect."""
    stage = stage_of(parallelize(model, context, layout, images=images))
    assert stage is not None
    stage.routing.pool_over_dp()
    stage.model.forward = TrainerForward(stage, scoring)
    if model is not stage.model:
        model.forward = stage.model.__call__  # with ZeRO-3's hooks
    # `train` calls these, but `layout` has already enabled activation checkpointing.
    stage.model.activation_checkpointing_enable = stage.model.gradient_checkpointing_enable = lambda *_, **__: None
    if not stage.is_classifier:
        stage.model.generate = partial(generate, stage, context.dp_cp_pg)  # a PeftModel's calls it
    model.save_pretrained = model.push_to_hub = _refuse
    return stage


class ShardingFirst:
    """A model's `generate` until it is sharded. The original would read all the weights, and run on the host."""

    def __init__(self, model: Any, shard_model: Callable[[], object]) -> None:
        self._model, self._shard_model = model, shard_model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._shard_model()
        self.remove_from(self._model)
        return self._model.generate(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model belongs to no trainer, so it gets the original method."""
        return partial, (type(self._model).generate, self._model)

    @classmethod
    def remove_from(cls, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(vars(module).get("generate"), cls):
                del module.generate


def _refuse(*_: object, **__: object) -> NoReturn:
    raise UserError("This rank holds only part of the model. Call trainer.save_model() on all ranks, and load that.")


def shard_reference(
    model: Any, context: Topology, layout: ParallelismConfig, scoring: Scoring, dtype: torch.dtype, *, images: bool
) -> None:
    """Shard a model that only scores tokens. It needs no engine."""
    admit(model)
    if not shape_of(model.config).experts:  # a dense teacher may have a mixture of experts as its student
        context, layout = copy(context), layout.model_copy(update={"ep": 1, "moe_layer_recompute": False})
        vars(context)["expert_parallel_size"] = 1
    weights = LazyWeights(parameters_by_name(model), context.device) if has_unread(model) else None
    inner, scoring = transformers_model(model), Scoring(temperature=scoring.temperature)
    images = images and has_vision_tower(inner) and inner.can_generate()  # a reward model is given only text
    shard(model.requires_grad_(False).eval(), context, layout, scoring, images=images)
    cast_buffers(model, dtype)
    if weights is None:
        pack(model, context.device, dtype)
    else:
        allocate(pack_weights(model, weights.packings, parameter_dtypes(model, dtype), context.device), context.device)
        for name, parameter in model.named_parameters():
            read_into(parameter, name, weights)
    model.to(context.device)


@contextmanager
def with_balancing_loss(model: Any) -> Iterator[None]:
    """A model that is sharded in this block computes its balancing loss, whatever its config says."""
    config = model.config.get_text_config()
    before, config.output_router_logits = config.output_router_logits, True
    try:
        yield
    finally:
        # Sharding gives the model a copy of its config.
        config.output_router_logits = model.config.get_text_config().output_router_logits = before


def parameters_by_name(model: Any) -> dict[str, nn.Parameter]:
    """Return the parameters of an unsharded model, by the names that they will have after sharding."""
    return parameters_of(model) if is_peft_model(model) else dict(model.named_parameters())


def transformers_model(model: Any) -> Any:
    """Return the transformers model inside a `PeftModel`, or else the model itself."""
    return model.get_base_model() if is_peft_model(model) else model
