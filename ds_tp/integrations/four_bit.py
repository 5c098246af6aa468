"""Taking over a model that bitsandbytes has loaded in NF4, as an ordinary QLoRA script gives it to a trainer.

Its layers become plain linear ones whose weights are unread, with the quantised tensors in the place of files.
"""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ds_tp.hf.quantization import Quantization, quantization_in
from ds_tp.hf.quantized_weights import QuantizedFiles
from ds_tp.integrations.lazy import UnreadParameter
from ds_tp.models.blocks.split import is_transposed
from ds_tp.sharding.source import FileSource


def replace_four_bit_layers(model: Any) -> None:
    """Do nothing unless the transformers model is in NF4. bitsandbytes' other schemes are refused."""
    quantization = quantization_in(model.config.to_dict())
    if not (quantization and quantization.scheme == "nf4" and hasattr(model, "hf_quantizer")):
        return
    for layer in model.modules():
        if hasattr(layer._parameters.get("weight"), "quant_state"):
            _replace(layer, quantization, model.dtype)
    model.hf_quantizer.remove_quantization_config(model)


def _replace(layer: Any, quantization: Quantization, dtype: Any) -> None:
    stored = _InMemory(layer)
    layer.__class__ = layer.source_cls
    weights = QuantizedFiles(stored, quantization, has_conv1d=is_transposed(layer))
    layer.weight = UnreadParameter.in_source(weights, "weight", dtype).requires_grad_(False)
    layer.quant_state = None
    if is_transposed(layer):
        layer.nx, layer.nf = layer.weight.shape


class _InMemory(FileSource):
    """The tensors that a layer would save, on the host."""

    def __init__(self, layer: nn.Module) -> None:
        self._tensors = {key: tensor.cpu() for key, tensor in layer.state_dict().items()}
        super().__init__([Path()], "the model")

    def _list(self, file: Path) -> dict[str, tuple[int, ...]]:
        return {key: tuple(tensor.shape) for key, tensor in self._tensors.items()}

    def _map(self, file: Path, key: str) -> Tensor:
        return self._tensors[key]
