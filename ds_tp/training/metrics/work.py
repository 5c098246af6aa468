"""The tokens and FLOPs of a step."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import nn

from ds_tp.context_parallel.collator import real_tokens
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.tensor_parallel.embedding import TensorParallelEmbedding

# Dense bf16 TFLOP/s from NVIDIA's data sheets, by a part of the device's name. The first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def count_tokens(samples: Mapping[str, np.ndarray], flops_per_token: Callable[[int], float]) -> dict[str, float]:
    """What is in the samples besides padding. `flops_per_token` takes the length of a document."""
    is_real = real_tokens(torch.from_numpy(samples["input_ids"]), torch.from_numpy(samples["labels"])).numpy()
    starts = samples["position_ids"] == 0
    starts[:, 0] = True
    lengths = np.diff(np.flatnonzero(starts[is_real]), append=is_real.sum())
    return {
        "real_tokens": int(is_real.sum()),
        "trained_tokens": int(((samples["labels"] != IGNORE_INDEX) & ~starts).sum()),
        "model_flops": sum(length * flops_per_token(length) for length in lengths.tolist()),
    }


def dense_weights(model: nn.Module) -> int:
    """The elements of this rank's matrices by which every token is multiplied. Count before ZeRO-3 takes them away."""
    return sum(
        weight.numel()
        for module in model.modules()
        if not isinstance(module, nn.Embedding | TensorParallelEmbedding)
        for weight in module.parameters(recurse=False)
        if weight.ndim == 2  # not a stack of experts
    )


def known_peak_tflops(device: torch.device, bf16: bool) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" and bf16 else ""
    return next((peak for part, peak in _PEAK_TFLOPS.items() if part in name), None)
