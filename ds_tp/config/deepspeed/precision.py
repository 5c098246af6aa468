"""DeepSpeed's keys for dtypes: that of the model, and those in which gradients are accumulated and sent."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ds_tp.config.deepspeed.keys import DEFAULT_BUCKET_ELEMENTS
from ds_tp.config.validation import ConfigErrors

Precision = Literal["fp32", "bf16", "fp16"]


class GradientFormat(NamedTuple):
    accumulated: Precision  # over a step's micro-batches
    sent: Precision  # over dp x cp
    default_bucket: int  # the elements that are reduced at once


def precision_of(settings: Mapping[str, Any]) -> Precision:
    """Return the model's precision, given a normalised DeepSpeed config."""
    return "fp16" if "fp16" in settings else "bf16" if settings["bf16"]["enabled"] else "fp32"


def gradient_format(settings: Mapping[str, Any], accumulation: int, data_ranks: int) -> GradientFormat:
    """Choose the gradients' dtypes. Unless the config names them, any sum of many terms is taken in fp32."""
    model, named = precision_of(settings), settings.get("data_types", {}).get("grad_accum_dtype")
    accumulated = named or ("fp32" if accumulation > 1 else model)
    # A sum of two terms is rounded once, whichever type it is taken in.
    sent = settings.get("communication_data_type") or named or ("fp32" if data_ranks > 2 else accumulated)
    is_widened = sent == "fp32" and model != "fp32"  # halving the bucket then keeps its size in bytes
    return GradientFormat(accumulated, sent, DEFAULT_BUCKET_ELEMENTS // (1 + is_widened))


def asks_for_buckets(zero: Mapping[str, Any]) -> bool:
    """Whether a `zero_optimization` block has settings that only ZeRO's reduction in buckets reads."""
    keys = ("reduce_bucket_size", "contiguous_gradients", "reduce_scatter", "use_multi_rank_bucket_allreduce")
    return any(key in zero for key in keys) or any(map(zero.get, ("overlap_comm", "round_robin_gradients")))


def normalise_precision(block: dict[str, Any], errors: ConfigErrors) -> None:
    """Check the precision keys. Afterwards, `bf16` is always present, and `fp16` only if it is enabled."""
    block.setdefault("bf16", {}).setdefault("enabled", False)
    if "fp16" in block and not block["fp16"].get("enabled"):
        del block["fp16"]
    model = precision_of(block)
    if model == "fp16" and block["bf16"]["enabled"]:
        errors.refuse("deepspeed.fp16.enabled", True, "bf16.enabled is true too; choose one")
    if errors.is_valid("deepspeed.bf16.enabled", "deepspeed.fp16.enabled"):
        _check_gradient_dtypes(block, model, errors)


def _check_gradient_dtypes(block: dict[str, Any], model: Precision, errors: ConfigErrors) -> None:
    if model != "fp16" and block.get("communication_data_type") == "fp16":
        fix = "without fp16.enabled no loss scale keeps the gradients in its range; use fp32 or bf16"
        errors.refuse("deepspeed.communication_data_type", "fp16", fix)
    key, dtype = "deepspeed.data_types.grad_accum_dtype", block.get("data_types", {}).get("grad_accum_dtype", model)
    if dtype == model:
        return
    if model == "fp32":
        errors.refuse(key, dtype, "an fp32 model would lose gradients of tied weights; remove it or set bf16.enabled")
    elif dtype != "fp32":
        errors.refuse(key, dtype, f"should be fp32, or {model} like the model")
