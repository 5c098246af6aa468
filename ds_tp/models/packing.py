"""Which frozen weights stay quantised under LoRA, and turning a sharded model's parameters into their packed form.

A packed parameter keeps its name, and holds its shard's blocks as bytes. That is what DeepSpeed sees and partitions.
The module's own code finds a `PackedWeight` under that name instead, so every tier computes as it did.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ds_tp.config import ModelConfig
from ds_tp.hf.config import meta_model, read_quantization
from ds_tp.hf.fields import HfConfig
from ds_tp.hf.moe import is_expert_stack
from ds_tp.hf.quantization import NF4_ON_LOADING, Quantization
from ds_tp.hf.quantized_weights import Packing
from ds_tp.kernels.packed import PackedWeight
from ds_tp.models.blocks.split import is_transposed
from ds_tp.sharding.placement import Box, placement_of
from ds_tp.sharding.splits import covering

_COUNTED = "ds_tp_counted_blocks"


def expected_packings(settings: ModelConfig, hf_config: HfConfig) -> dict[str, Packing]:
    """The weights that a run will hold packed if they are frozen, by name, from the configs alone."""
    quantization = read_quantization(settings) or (NF4_ON_LOADING if settings.quantize else None)
    return packings_for(meta_model(hf_config), quantization) if quantization and settings.has_lora else {}


def packings_for(model: Any, quantization: Quantization) -> dict[str, Packing]:
    """The weights that a scheme quantises: the linear layers that transformers would choose, and the experts."""
    from transformers.quantizers import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    listed = None if quantization.skipped is None else list(quantization.skipped)
    skipped = HfQuantizer.get_modules_to_not_convert(model, listed, model._keep_in_fp32_modules)
    packings: dict[str, Packing] = {}
    for name, module, weight in packable_weights(model):
        if weight.ndim == 3:
            transposed = getattr(module, "is_transposed", type(module).__name__ == "Llama4TextExperts")
            scheme = quantization.experts
        else:
            transposed = is_transposed(module)
            has_layers = quantization.scheme != "mxfp4" and (type(module) is nn.Linear or transposed)
            scheme = quantization.scheme if has_layers else None
        if scheme and should_convert_module(name.rpartition(".")[0], skipped):
            packing = Packing.of(scheme, tuple(weight.shape), transposed, quantization.block)
            packings |= {name: packing} if packing.format.code_bytes else {}  # half a byte cannot end a row
    return packings


def packable_weights(model: Any) -> Iterator[tuple[str, nn.Module, nn.Parameter]]:
    """Yield the weights of the text decoder's linear layers and experts, each with its name and its module."""
    decoder, head = set(model.get_decoder().modules()), model.get_output_embeddings()
    for name, weight in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        is_matrix = weight.ndim == 2 and (isinstance(module, nn.Linear) or is_transposed(module))
        if module in decoder and module is not head and (is_matrix or is_expert_stack(module, weight)):
            yield name, module, weight


def pack_weights(
    model: nn.Module, packings: Mapping[str, Packing], dtypes: Mapping[nn.Parameter, torch.dtype], device: torch.device
) -> dict[nn.Parameter, torch.dtype]:
    """Turn these parameters of a sharded model, on the meta device, into bytes that decode to their `dtypes`.

    Returns the dtypes in which all the parameters are then held.
    """
    weights = {
        parameter: _pack(parameter, packings[name], dtypes[parameter], device)
        for name, parameter in model.named_parameters()
        if name in packings
    }
    for module in model.modules():
        vars(module).update(
            {name: weights[each] for name, each in module.named_parameters(recurse=False) if each in weights}
        )
    return {**dtypes, **dict.fromkeys(weights, torch.uint8)}


def _pack(parameter: nn.Parameter, packing: Packing, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A shard that is cut within a block holds that whole block, so its values do not depend on the layout."""
    shape, columns, counted = packing.packed_shape, range(packing.matrix[1]), Box.full(packing.packed_shape)
    like = torch.empty((parameter.mT if packing.is_transposed else parameter).shape, dtype=dtype, device="meta")
    if placement := placement_of(parameter):
        dim = 1 - placement.dim if packing.is_transposed and parameter.ndim == 2 else placement.dim
        placement = replace(placement, shape=shape, dim=dim)
        if dim:
            (span,) = placement.spans
            blocks, columns = covering(span, packing.format.size)
            placement = replace(placement, spans=(blocks,))
            counted = counted._replace(columns=counted.columns[(blocks.start + bool(columns.start)) * shape[-1] :])
        shape = placement.local_shape
    packed = nn.Parameter(torch.empty(shape, dtype=torch.uint8, device="meta"), requires_grad=False)
    packed.__dict__.update(parameter.__dict__ | {_COUNTED: counted})
    torch.utils.swap_tensors(parameter, packed)  # It stays the same object, which blocks and ties refer to.
    if placement:
        placement.tag(parameter)
    return PackedWeight(parameter, packing.format, columns, like.mT if packing.is_transposed else like, device)


def counted_part(parameter: Tensor, box: Box) -> Box:
    """The part of a box that this tp rank counts. A block that two shards hold goes to the one in which it starts."""
    return box.intersect(vars(parameter).get(_COUNTED, box))


def describe_packing(packings: Mapping[str, Packing]) -> str:
    """Say how many values are packed, for the banner of a run."""
    schemes = " and ".join(sorted({packing.format.scheme for packing in packings.values()}))
    values = sum(torch.Size(packing.shape).numel() for packing in packings.values())
    return f"; {values:,} stay packed as {schemes}" if packings else ""
