"""DeepSpeed's `optimizer` and `scheduler` blocks, and how they combine with the schedule in `train`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from ds_tp.config.deepspeed.keys import UNSET, refused
from ds_tp.config.sections import TrainConfig
from ds_tp.config.validation import AnyCase, ConfigErrors, Number, Positive, Ratio, Size, validate_keys

_COMMON = {
    "lr": Number,
    "weight_decay": Number,
    "torch_adam": bool,
    "max_grad_norm": refused("it is not an argument of the optimizer; set deepspeed.gradient_clipping"),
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
_KEY = "deepspeed.scheduler"
_POSITION = "last_batch_iteration"
_DEFAULT_WARMUP_STEPS = 1000  # DeepSpeed's
_WARMUP = {"warmup_num_steps": Size, "warmup_type": Annotated[Literal["log", "linear"], AnyCase]}
_RATES = {"warmup_min_lr": Number, "warmup_max_lr": Number}
SCHEDULERS: dict[str, dict[str, Any]] = {
    "WarmupLR": _WARMUP | _RATES,
    "WarmupDecayLR": _WARMUP | _RATES | {"total_num_steps": Size},
    "WarmupCosineLR": _WARMUP | {"total_num_steps": Size, "warmup_min_ratio": Ratio, "cos_min_ratio": Ratio},
}


def normalise_optimizer(block: Mapping[str, Any], errors: ConfigErrors) -> dict[str, Any]:
    """Return `{type, params}`: the name of a torch.optim class and its keyword arguments."""
    key, given = "deepspeed.optimizer", block.get("params", {})
    if given.get("lr") == "auto":
        errors.refuse(
            f"{key}.params.lr", "auto", "there is no other setting to take it from; write a number, such as 3e-4"
        )
    name = find_type(block.get("type", "AdamW"), OPTIMIZERS)
    if name is None:
        why = "Muon, Lamb and the like would compute per-tensor statistics on each shard, and give a wrong update"
        errors.refuse(f"{key}.type", block["type"], f"choose from {', '.join(OPTIMIZERS)}; {why}")
        return {}
    defaults = {"lr": 1e-3 if "type" in block else 1e-4, "weight_decay": 0.0}
    params = defaults | validate_keys(OPTIMIZERS[name], given, f"{key}.params", errors, unset=UNSET)
    if block and given.get("lr") is None:
        errors.notices.append(f"{key}.params.lr is not given, so it is {params['lr']}.")
    params.pop("torch_adam", None)  # ds_tp always uses torch's optimizers

    # DeepSpeed's Adam is AdamW unless told otherwise. Plain Adam is marked with torch's
    # `decoupled_weight_decay`, so that it stays plain when the result is normalised again.
    coupled = [word for word in ("adam_w_mode", "decoupled_weight_decay") if not params.pop(word, True)]
    if coupled and name == "AdamW":
        errors.refuse(f"{key}.params.{coupled[0]}", False, "AdamW always decouples it; remove it or use type: Adam")
    elif coupled:
        params["decoupled_weight_decay"] = False
    elif name == "Adam":
        name = "AdamW"
    if params.get("nesterov") and (not params.get("momentum") or params.get("dampening")):
        errors.refuse(f"{key}.params.nesterov", True, "it needs a momentum above 0 and no dampening")
    return {"type": name, "params": params}


def find_type(name: str, known: Mapping[str, Any]) -> str | None:
    """Return the known name that equals `name`, ignoring case."""
    return next((candidate for candidate in known if candidate.lower() == name.lower()), None)


def normalise_scheduler(
    block: Mapping[str, Any] | None, lr: float | None, train: TrainConfig | None, errors: ConfigErrors
) -> dict[str, Any] | None:
    """Return `{type, params}`, or None if DeepSpeed is to have no scheduler.

    The optimizer's `lr` and the run's settings, if known, fill in missing values.
    """
    if block and block.get("params", {}).get(_POSITION) == -1:  # the default, which transformers' examples write out
        block = {**block, "params": {name: value for name, value in block["params"].items() if name != _POSITION}}
    if block is None or (train and train.lr_scheduler_type):
        if train:
            _check_transformers_schedule(block, train, errors)
        return None
    name = find_type(block.get("type", ""), SCHEDULERS)
    if name is None:
        fix = f"choose from {', '.join(SCHEDULERS)}, or remove the block and set train.lr_scheduler_type"
        errors.refuse(f"{_KEY}.type", block.get("type"), fix)
        return None
    key, rules, given = f"{_KEY}.params", SCHEDULERS[name], block.get("params", {})
    params = validate_keys(rules, given, key, errors, unset=UNSET)
    _fill_warmup(params, given.get("warmup_num_steps"), train, errors)
    if "total_num_steps" in rules and "total_num_steps" not in params:
        if train and train.steps:
            params["total_num_steps"] = train.steps
        elif not train and errors.is_valid(f"{key}.total_num_steps"):
            errors.refuse(f"{key}.total_num_steps", given.get("total_num_steps"), "give the total number of steps")
    if "warmup_max_lr" in rules:
        if lr is not None:
            # Left out, WarmupDecayLR would peak at 0.001 whatever the optimizer's lr is.
            if params.setdefault("warmup_max_lr", lr) != lr:
                errors.notices.append(f"{key}.warmup_max_lr = {params['warmup_max_lr']} replaces the optimizer's lr.")
        elif given.get("warmup_max_lr") == "auto" and errors.is_valid("deepspeed.optimizer.type"):
            errors.refuse(f"{key}.warmup_max_lr", "auto", "there is no optimizer block to take it from; give a number")
    if errors.is_valid(f"{key}.warmup_num_steps", f"{key}.total_num_steps") and not (train and train.epochs):
        errors.notices += _schedule_notices(key, params, train.steps if train else None)
    return {"type": name, "params": params}


def _check_transformers_schedule(block: Mapping[str, Any] | None, train: TrainConfig, errors: ConfigErrors) -> None:
    if block is not None and (not block.get("params") or any(value != "auto" for value in block["params"].values())):
        fix = f'{_KEY} is a schedule too; remove one of them, or make all that block\'s params "auto"'
        errors.refuse("train.lr_scheduler_type", train.lr_scheduler_type, fix)
    elif block is not None:
        errors.notices.append(f'{_KEY} has only "auto" values, so train.lr_scheduler_type replaces it.')
    if not train.has_warmup:
        return
    if not train.lr_scheduler_type:
        errors.notices.append("train.lr_scheduler_type is not given, so the rate is constant after the warm-up.")
    elif train.lr_scheduler_type == "constant":
        fix = "this schedule has no warm-up; use constant_with_warmup, or remove the warm-up"
        errors.refuse("train.lr_scheduler_type", "constant", fix)
    elif train.steps and (warmup := train.warmup(train.steps)) >= train.steps:
        errors.notices.append(
            f"The warm-up has {warmup} steps and the run {train.steps}, so it never reaches its peak."
        )


def _fill_warmup(params: dict[str, Any], given: object, train: TrainConfig | None, errors: ConfigErrors) -> None:
    key = f"{_KEY}.params.warmup_num_steps"
    if train is None:
        if given == "auto":
            errors.refuse(key, "auto", "there is no train section to take it from; give a number of steps")
    elif train.steps is None:  # until the epochs are counted
        params |= {"warmup_num_steps": "auto"} if given == "auto" else {}
    elif given == "auto":
        params["warmup_num_steps"] = max(1, train.warmup(train.steps))  # DeepSpeed refuses 0
    elif train.has_warmup and params.get("warmup_num_steps") != train.warmup(train.steps) and errors.is_valid(key):
        errors.refuse(key, given, f'train asks for a warm-up of {train.warmup(train.steps)} steps; write "auto" here')


def _schedule_notices(key: str, params: Mapping[str, Any], steps: int | None) -> Iterator[str]:
    """Warn if the warm-up or the schedule does not fit the length of the run."""
    warmup, total = params.get("warmup_num_steps", _DEFAULT_WARMUP_STEPS), params.get("total_num_steps")
    warmup_is = f"{key}.warmup_num_steps is {warmup}{'' if 'warmup_num_steps' in params else ' by default'}"
    if steps and warmup >= steps:
        yield f"{warmup_is} and train.steps is {steps}, so the warm-up takes the whole run and never reaches its peak."
    elif total and warmup >= total:
        yield f"{warmup_is} and total_num_steps is {total}, so the rate falls to its minimum after the warm-up."
    elif steps and total and total != steps:
        outcome = f"the last {steps - total} steps run at" if total < steps else "the run ends before it reaches"
        yield f"{key}.total_num_steps is {total} and train.steps is {steps}, so {outcome} the minimum learning rate."
