"""`parallelize`: checking a model and its layout, probing it, and sharding it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from ds_tp.comm.control import on_first_rank
from ds_tp.comm.topology import Topology
from ds_tp.config import ParallelismConfig
from ds_tp.errors import UserError
from ds_tp.hf.classifier import score_layer
from ds_tp.hf.config import check_hf_config, is_tested
from ds_tp.hf.hub_kernels import remove_hub_kernels
from ds_tp.hf.own_loss import OwnLoss, own_loss_of
from ds_tp.models import causal_lm, classifier, hooks
from ds_tp.models.causal_lm import refuse, take_over
from ds_tp.models.generation import generate
from ds_tp.models.lora.adapter import attach, disabled
from ds_tp.models.lora.peft_model import is_peft_model, parameters_of, unwrap
from ds_tp.models.lora.record import Lora
from ds_tp.models.lora.token_rows import attach_rows
from ds_tp.models.measure import shape_of
from ds_tp.models.plan import Plan, apply_plan
from ds_tp.models.plan_spec import spec_from_plan
from ds_tp.models.recurrence import avoid_unusable_kernels, torch_form
from ds_tp.models.spec import ModelSpec, find_layers, tied_weight_name
from ds_tp.models.stage import Stage, stage_of
from ds_tp.probe.admission import check_experts, findings_for, tested_findings
from ds_tp.probe.generation import generation_form
from ds_tp.probe.images import image_form
from ds_tp.probe.trial import undisturbed
from ds_tp.sharding.placement import ShardedModule
from ds_tp.sharding.shape import ModelShape, check_fit, chunks_of, stage_layers
from ds_tp.sharding.splits import even_split

Model = TypeVar("Model", bound=nn.Module)
_PLAN_LAYOUT = "ds_tp_plan_layout"
_NEED_PEFT_S_LAYERS = ["save_pretrained", "merge_and_unload", "merge_adapter", "unload", "add_adapter"]
_NEED_PEFT_S_LAYERS += ["load_adapter", "set_adapter", "disable_adapter_layers"]


def parallelize(
    model: Model,
    parallel_context: Topology,
    parallelism: ParallelismConfig | None = None,
    *,
    plan: Plan | None = None,
    seq_len: int = 0,
    sequence_dim: int = 0,
    images: bool = False,
    **modes: Any,
) -> Model:
    """Shard a transformers model, or any module given a `plan`, in place; parameters keep their names.

    The model is a causal language model or its sequence classifier, and may be a `PeftModel` with one LoRA adapter.

    The modes come from `parallelism`, or as its keys: `parallelize(model, context, tp_mode="reduce_scatter")`.
    `seq_len` lets pipeline stages be balanced with attention's work counted. `sequence_dim` goes with a plan.
    With `images`, the model takes a processor's images, and its vision tower trains unless the script has frozen it.
    """
    sizes = parallel_context.sizes
    if parallelism is not None and modes:
        raise UserError(f"Give {sorted(modes)} either in `parallelism` or as keywords, not both.")
    layout = parallelism or ParallelismConfig(**{**sizes, **modes})
    if (ep := parallel_context.expert_parallel_size) > 1:
        sizes |= {"ep": ep}
    # With dp and ep filled in, the layout is checked again.
    given = layout.model_dump(exclude_unset=True, exclude_none=True)
    layout = ParallelismConfig(**{name: sizes[name] for name in ("dp", "ep") if name in sizes} | given)
    for axis, size in sizes.items():
        if getattr(layout, axis) not in (size, None):
            raise UserError(f"{axis} is {getattr(layout, axis)} here, but {size} in the parallel context.")
    if stage_of(model) or any(isinstance(module, ShardedModule) for module in model.modules()):
        raise UserError("This model has tensor-parallel layers already.")
    if images and plan is not None:
        raise UserError("images=True is for a transformers model. With a plan, your own forward takes any input.")
    if images and layout.pp > 1:
        raise UserError("Images do not work with pp. Set pp to 1; tp, cp, ep and dp work.")
    remove_hub_kernels(model)
    avoid_unusable_kernels(model, parallel_context.device)
    if plan is not None:
        apply_plan(model, plan, parallel_context.tp_pg, layout, sequence_dim)
        vars(model)[_PLAN_LAYOUT] = layout
    elif is_peft_model(model):
        _refuse_bypassed_code(model)
        _shard_peft_model(model, parallel_context, layout, seq_len, images)
    elif isinstance(model, PreTrainedModel) and (model.can_generate() or score_layer(model)):
        _refuse_bypassed_code(model)
        _shard_in_place(model, parallel_context, layout, seq_len, images)
    else:
        raise UserError(
            f"{type(model).__name__} is not a transformers causal language model, or the sequence classifier of one, "
            "so it needs a plan."
        )
    return model


def stage_for(model: nn.Module, topology: Topology) -> Stage | None:
    """The model's stage. One with a plan gets it only now, since its layers might have gone to `pipeline_module`."""
    if (layout := vars(model).pop(_PLAN_LAYOUT, None)) is not None:
        spec = spec_from_plan(model, topology, layout)
        chunks = chunks_of(
            even_split(len(spec.layers), layout.pp * layout.chunks_per_rank), layout.pp, topology.pp_rank
        )
        Stage(spec, topology, layout, chunks).take_over(model.forward)
    return stage_of(model)


def _shard_peft_model(
    peft_model: Any, topology: Topology, layout: ParallelismConfig, seq_len: int, images: bool
) -> None:
    """Shard a `PeftModel`'s base model and adapters. The `PeftModel` stays, as a shell around them."""
    _check_layout(peft_model.get_base_model(), layout)  # while a refusal still leaves the model as it was
    if layout.pp > 1 and getattr(peft_model.active_peft_config, "trainable_token_indices", None):
        raise UserError("trainable_token_indices does not work with pp. Use modules_to_save, or set pp to 1.")
    model, parameters = peft_model.get_base_model(), parameters_of(peft_model)
    lora, adapters = unwrap(peft_model)

    def adapt() -> None:
        attach(model, adapters)
        attach_rows(model, lora, parameters)

    stage = _shard_in_place(model, topology, layout, seq_len, images, lora, adapt)

    def disable_adapter() -> AbstractContextManager[None]:
        if lora.saved:
            raise UserError("The adapter cannot be disabled: the originals of its modules_to_save are not kept.")
        return disabled(stage.model)

    def generate_as_peft(*args: Any, **kwargs: Any) -> Any:
        if "generation_config" in vars(peft_model):  # a script has set the shell's
            model.generation_config = peft_model.generation_config
        return model.generate(*args, **kwargs)

    vars(peft_model).update(forward=model.forward, generate=generate_as_peft, disable_adapter=disable_adapter)
    vars(peft_model).update(ds_tp_stage=stage)
    vars(peft_model).update(dict.fromkeys(_NEED_PEFT_S_LAYERS, refuse))


def _shard_in_place(
    model: Any,
    topology: Topology,
    layout: ParallelismConfig,
    seq_len: int,
    images: bool,
    lora: Lora | None = None,
    adapt: Callable[[], None] = lambda: None,
) -> Stage:
    check_hf_config(model.config)
    if model.is_activation_checkpointing:  # transformers' own would replay a layer without our state
        model.activation_checkpointing_disable()
        layout = layout.model_copy(update={"recompute_layer": True})
    shape, may_untie = _check_layout(model, layout), score_layer(model) or (lora and lora.unties)
    if is_tested(model.config) and bool(tied_weight_name(model)) != shape.tied and not may_untie:
        raise UserError(f"tie_word_embeddings is {shape.tied} in the model's config, but its weights say otherwise.")
    findings = tested_findings(model, layout.tp)
    findings = findings or on_first_rank("Probing the model", lambda: findings_for(model, layout))
    is_of_script = not type(model).forward.__module__.startswith("transformers.")
    if is_of_script and not any(parameter.is_meta for parameter in model.parameters()):
        own_loss = on_first_rank("Probing the model's loss", partial(_own_loss_as_given, model))
        findings = replace(findings, own_loss=max(own_loss, findings.own_loss))
    form = on_first_rank("Probing the model's images", partial(image_form, model, layout, findings)) if images else None
    spec = ModelSpec.of(model, replace(findings, images=form), layout.tp, topology.tp_rank)
    check_experts(spec, layout)
    if layout.recomputes_layers and not spec.layers:
        raise UserError(f"{type(model).__name__} has no list of layers, so none can be recomputed or offloaded.")
    spans = stage_layers(replace(shape, layers=len(spec.layers)), layout.pp * layout.chunks_per_rank, seq_len)
    adapt()  # only now, since the spec and the probe go by the model's own modules
    probe_generation = partial(generation_form, type(model), deepcopy(model.config), findings, layout)
    stage = Stage(spec, topology, layout, chunks_of(spans, layout.pp, topology.pp_rank), lora)
    stage.generation_form = cache(partial(on_first_rank, "Probing the model's generation", probe_generation))
    take_over(stage, classifier.forward if stage.is_classifier else causal_lm.forward)
    model.generate = partial(generate, stage, topology.cp_pg)
    return stage


def _check_layout(model: Any, layout: ParallelismConfig) -> ModelShape:
    """Refuse a layout that cannot hold the model. Returns the model's shape."""
    if layout.pp > 1 and score_layer(model):
        raise UserError("A sequence classifier does not work with pp. Set pp to 1; tp, cp, ep and dp work.")
    check_fit(shape := shape_of(model.config), layout)
    return shape


def _own_loss_as_given(model: Any) -> OwnLoss:
    """Find the loss of the model itself: a script may set a term's weight in an attribute that a tiny copy lacks."""
    modes = {module: module.training for module in model.modules()}
    with undisturbed(), torch_form(model):
        found = own_loss_of(model.train())
    for module, was_training in modes.items():
        module.training = was_training
    return found


def _refuse_bypassed_code(model: Any) -> None:
    """Refuse hooks that sharding would skip. Those on layers and their blocks still run, on this rank's tokens."""
    layers = find_layers(model)
    called = {*layers, *(block for layer in layers for block in layer.children())}
    called |= {module for module in model.modules() if layers in module.modules()}
    inner = [(name, module) for name, module in model.named_modules() if module not in called]
    hooks.refuse_attached(
        hooks.replaced_forwards(model.named_modules()),
        hooks.module_hooks(inner),
        hooks.parameter_hooks(model.named_parameters()),
    )
