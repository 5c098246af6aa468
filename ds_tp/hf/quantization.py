"""What a config's `quantization_config` says about how the model's weights are stored.

That block describes the files, not the model. So it is read here, and left out of the config that ds_tp works with.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ds_tp.errors import UserError
from ds_tp.hf.fields import Fields

KEY = "quantization_config"
_TEXT = "text_config"
_FP8_BLOCK = (128, 128)


@dataclass(frozen=True)
class Quantization:
    """A scheme, and the weights to which it applies. In stored weights, the files have the last word on those."""

    scheme: Literal["fp8", "mxfp4", "nf4"]
    block: tuple[int, int] | None = None  # FP8's rows and columns for one scale; None is the whole matrix
    skipped: tuple[str, ...] | None = None  # patterns for the modules that are not quantised; None is the usual ones
    experts: Literal["fp8", "mxfp4", "nf4"] | None = None  # the scheme of stacked experts, if they are quantised


NF4_ON_LOADING = Quantization("nf4", experts="nf4")


def quantization_in(fields: Mapping[str, Any]) -> Quantization | None:
    """Read the quantisation from the fields of a config.json. A scheme that cannot be read is refused."""
    text = fields.get(_TEXT)
    block = fields.get(KEY) or (text.get(KEY) if isinstance(text, Mapping) else None)
    if not block:
        return None
    if not isinstance(block, Mapping):
        raise UserError(f"{KEY} is {block!r}; it should be a block with a quant_method.")
    name = _name_of(block)
    skipped = block.get("modules_to_not_convert") or block.get("ignored_layers") or block.get("llm_int8_skip_modules")
    skipped = tuple(skipped) if skipped else None
    if name == "bitsandbytes nf4":
        return Quantization("nf4", skipped=skipped)
    if name == "mxfp4":
        return Quantization("mxfp4", skipped=skipped, experts="mxfp4")
    if name == "fp8":
        experts = block.get("expert_dtype", fields.get("expert_dtype"))
        return Quantization("fp8", _fp8_block(block), skipped, "mxfp4" if experts == "fp4" else "fp8")
    raise UserError(
        f"The model is quantised with {name}, and ds_tp reads only fp8, mxfp4 and bitsandbytes nf4. Start from the "
        "unquantised model, which model.quantize=nf4 holds in 4 bits for LoRA. To train from random weights, set "
        f"model.init=random and model.overrides.{'' if fields.get(KEY) else f'{_TEXT}.'}{KEY}=null."
    )


def quantization_for_loading(
    fields: Mapping[str, Any], asked: Mapping[str, Any] | None
) -> tuple[Quantization | None, Quantization | None]:
    """How a model's weights are stored, and how they must be rounded if `from_pretrained` is `asked` for a config."""
    stored, wanted = quantization_in(fields), quantization_in({KEY: asked})
    if not (asked and wanted) or (stored and stored.scheme == wanted.scheme):
        return stored, None
    if stored or wanted.scheme != "nf4":
        raise UserError(
            f"{KEY} asks for {wanted.scheme}, but ds_tp rounds only unquantised weights, and only to nf4. Leave it out."
        )
    if asked.get("bnb_4bit_use_double_quant"):
        raise UserError(
            "bnb_4bit_use_double_quant takes the mean over a whole matrix, and each rank reads only its slice. "
            "Set it to False, or give the trainer a model that bitsandbytes has quantised already."
        )
    return None, wanted


def without_quantization(fields: Mapping[str, Any]) -> Fields:
    kept = {name: value for name, value in fields.items() if name != KEY}
    return kept | {_TEXT: without_quantization(kept[_TEXT])} if isinstance(kept.get(_TEXT), Mapping) else kept


def _name_of(block: Mapping[str, Any]) -> str:
    if block.get("load_in_4bit"):
        return f"bitsandbytes {block.get('bnb_4bit_quant_type', 'fp4')}"
    method = block.get("quant_method") or "an unnamed scheme"
    return "bitsandbytes int8" if block.get("load_in_8bit") else str(getattr(method, "value", method))


def _fp8_block(block: Mapping[str, Any]) -> tuple[int, int] | None:
    if (sizes := block.get("weight_block_size", _FP8_BLOCK)) is None:
        return None
    if not (isinstance(sizes, list | tuple) and len(sizes) == 2 and all(type(n) is int and n > 0 for n in sizes)):
        raise UserError(f"{KEY}.weight_block_size is {sizes!r}; it should be two whole numbers above 0.")
    return sizes[0], sizes[1]
