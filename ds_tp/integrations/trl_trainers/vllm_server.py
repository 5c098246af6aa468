"""TRL's vLLM server mode. The first rank talks to the server, and hands it full weights, one tensor at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_tp.checkpoint.gathering import gather_on_demand
from ds_tp.checkpoint.lora import lora_of
from ds_tp.errors import RunError
from ds_tp.integrations.arguments import dtype_of, refuse
from ds_tp.integrations.models import parameters_by_name
from ds_tp.models.lora.sources import MergedWeights
from ds_tp.models.patching import override_attrs
from ds_tp.sharding.placement import Box
from ds_tp.sharding.source import read_full


def check_server(generation: Any) -> None:
    if generation.return_sampling_mask:
        why = "the sharded head normalises over the full vocabulary; start the server without it"
        refuse({"a vLLM server's return_sampling_mask, under top_k, top_p or min_p": why})


class _Gathered(NamedTuple):
    """A source of the model's current weights."""

    gather: Callable[[str], Tensor]

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        return box.of(self.gather(name))


def sync_weights(trainer: Any) -> None:
    """Run TRL's `sync_weights` on the first rank, with any adapter merged into its weights. All ranks must call it."""
    generation, backend, dtype = trainer.vllm_generation, trainer._backend, dtype_of(trainer.args)
    lora = lora_of(backend)
    if lora and lora.packed:
        refuse({"use_vllm with a quantised model": "packed weights cannot be gathered; generate without vLLM"})
    adapter = {name: shape for name, shape in lora.shapes.items() if name not in lora.saved} if lora else {}
    parameters = parameters_by_name(trainer._skeleton.model)
    shapes = {name: tuple(each.shape) for name, each in parameters.items() if name not in adapter}
    like = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()}
    like |= {name: torch.empty(shape, dtype=torch.float32, device="meta") for name, shape in adapter.items()}

    def named_weights(gather: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        source: Any = MergedWeights(_Gathered(gather), lora) if lora else _Gathered(gather)
        for name, shape in shapes.items():
            yield name, read_full(source, name, shape).to(backend.context.device, dtype)

    def send(gather: Callable[[str], Tensor]) -> None:
        # TRL would gather all weights one more time, for their shapes.
        dtype_name = str(dtype).removeprefix("torch.")
        generation._weight_metadata = [(name, dtype_name, list(shape)) for name, shape in shapes.items()]
        try:
            with override_attrs({(generation, "_iter_named_params"): partial(named_weights, gather)}):
                type(generation).sync_weights(generation)
        except Exception as error:  # TRL's client raises plain ones, which would leave the other ranks waiting
            raise RunError(f"Sending the weights to the vLLM server failed: {error}") from error

    gather_on_demand(backend, like, send)
