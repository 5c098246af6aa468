"""DeepSpeed's `optimizer` block, as arguments for torch.optim."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from ds_tp.config.deepspeed_keys import UNSET, refused
from ds_tp.config.findings import ConfigErrors
from ds_tp.config.rules import Number, Positive, Ratio, validate_keys

_COMMON = {
    "lr": Number,
    "weight_decay": Number,
    "torch_adam": bool,
    "max_grad_norm": refused("it is no argument of the optimizer; set deepspeed.gradient_clipping"),
}
_ADAM = _COMMON | {
    "betas": Annotated[list[Annotated[Number, Field(lt=1)]], Field(min_length=2, max_length=2)],
    "eps": Positive,
    "adam_w_mode": bool,
    "decoupled_weight_decay": bool,
    "amsgrad": refused("its extra state is not verified under sharding and is not saved; remove it"),
    "bias_correction": refused("torch's Adam always corrects the bias; remove it", True),
}
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "AdamW": _ADAM,
    "Adam": _ADAM,
    "SGD": _COMMON | {"momentum": Number, "dampening": Ratio, "nesterov": bool},
}


def normalise_optimizer(block: Mapping[str, Any], findings: ConfigErrors) -> dict[str, Any]:
    """Return `{type, params}`: the name of a torch.optim class and its keyword arguments."""
    key, given = "deepspeed.optimizer", block.get("params", {})
    if given.get("lr") == "auto":
        findings.refuse(f"{key}.params.lr", "auto", "no other block gives it; write a number, such as 3e-4")
    name = find_type(block.get("type", "AdamW"), OPTIMIZERS)
    if name is None:
        why = "Muon, Lamb and others with per-tensor statistics would take them of each shard, and give a wrong update"
        findings.refuse(f"{key}.type", block["type"], f"choose from {', '.join(OPTIMIZERS)}; {why}")
        return {}
    defaults = {"lr": 1e-3 if "type" in block else 1e-4, "weight_decay": 0.0}
    params = defaults | validate_keys(OPTIMIZERS[name], given, f"{key}.params", findings, unset=UNSET)
    if block and given.get("lr") is None:
        findings.notices.append(f"{key}.params.lr is not given, so it is {params['lr']}.")
    params.pop("torch_adam", None)  # always so here

    # DeepSpeed's Adam is AdamW unless told otherwise. Plain Adam is written with torch's own word for
    # that, so that it stays plain when the result is read again.
    coupled = [word for word in ("adam_w_mode", "decoupled_weight_decay") if not params.pop(word, True)]
    if coupled and name == "AdamW":
        findings.refuse(f"{key}.params.{coupled[0]}", False, "AdamW always decouples it; remove it or use type: Adam")
    elif coupled:
        params["decoupled_weight_decay"] = False
    elif name == "Adam":
        name = "AdamW"
    if params.get("nesterov") and (not params.get("momentum") or params.get("dampening")):
        findings.refuse(f"{key}.params.nesterov", True, "it needs a momentum above 0 and no dampening")
    return {"type": name, "params": params}


def find_type(name: str, known: Mapping[str, Any]) -> str | None:
    return next((candidate for candidate in known if candidate.lower() == name.lower()), None)
