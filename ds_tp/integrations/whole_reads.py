"""What a script asks of a model that a trainer has sharded gets the full model's answer, or an error.

Nothing is gathered for it: scripts ask on one rank alone, which would then wait for the others forever.
"""

from collections.abc import Mapping
from functools import partial
from typing import NoReturn

from torch import nn

from ds_tp.errors import UserError
from ds_tp.models.lora.peft_model import is_peft_model
from ds_tp.sharding.placement import placement_of

_COUNTS = ("num_parameters", "get_memory_footprint", "get_nb_trainable_parameters", "print_trainable_parameters")
_READS = ("save_pretrained", "push_to_hub", "merge_and_unload", "unload", "get_adapter_state_dict")
_CHANGES = (
    *("resize_token_embeddings", "resize_position_embeddings", "set_input_embeddings", "set_output_embeddings"),
    *("tie_weights", "init_weights", "initialize_weights", "merge_adapter", "unmerge_adapter"),
    *("add_adapter", "add_weighted_adapter", "load_adapter", "delete_adapter", "set_requires_grad"),
    *("set_adapter", "disable_adapter_layers", "enable_adapter_layers"),
)


def guard(model: nn.Module, twins: Mapping[nn.Module, nn.Module]) -> None:
    """`twins` has each module's copy from before it was sharded, which knows the full sizes."""
    refusals = {name: partial(_refuse_read, name) for name in (*_COUNTS, *_READS)}
    refusals |= {name: partial(_refuse_change, name) for name in _CHANGES}
    has_adapter = is_peft_model(model)  # then even the names differ from peft's
    for module in model.modules():
        for name in [name for name in refusals if name in vars(module) or hasattr(type(module), name)]:
            is_answered = name in _COUNTS and module in twins
            vars(module)[name] = getattr(twins[module], name) if is_answered else refusals[name]
        # pickle and deepcopy look this up on the object.
        vars(module)["__reduce_ex__"] = partial(_refuse_read, "Pickling or copying a module")
        module.register_load_state_dict_pre_hook(lambda *_: _refuse_change("load_state_dict"))
        if has_adapter or any(map(_is_shard, module.parameters(recurse=False))):
            module.register_state_dict_pre_hook(lambda *_: _refuse_read("state_dict"))


def _is_shard(parameter: nn.Parameter) -> bool:
    placement = placement_of(parameter)
    return hasattr(parameter, "ds_id") or (placement is not None and placement.local_shape != placement.shape)


def _refuse_read(what: str, *_: object, **__: object) -> NoReturn:
    raise UserError(
        f"{what} needs the model as it was given, and the trainer has sharded it. "
        "Call trainer.save_model() on all ranks, and load that."
    )


def _refuse_change(what: str, *_: object, **__: object) -> NoReturn:
    raise UserError(
        f"{what} cannot change a model that the trainer has sharded. Call it before the trainer first trains, "
        "evaluates or saves, or on the model that trainer.save_model() writes."
    )
