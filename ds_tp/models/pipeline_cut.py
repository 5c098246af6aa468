"""Running one pipeline stage through a model's original `forward`, with the other stages' weights taken out.

A later stage also runs the code before the first layer, on zeros, because that code makes the masks and the rotary
tables. It passes over the earlier layers, takes the hidden states that it received, and leaves after its last layer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ds_tp.models.patching import hidden_of, wrap_forward
from ds_tp.models.spec import ModelSpec
from ds_tp.sharding.shape import Chunk


class _ChunkEnds(Exception):
    """Leaves the model's `forward` after the last layer of a chunk."""

    def __init__(self, hidden_states: Tensor) -> None:
        self.hidden_states = hidden_states


class PipelineCut:
    def __init__(self, spec: ModelSpec, chunks: list[Chunk]) -> None:
        self._spec, self._is_first, self._is_last = spec, chunks[0].is_first, chunks[-1].is_last
        self._is_uncut = len(chunks) == 1 and self._is_first and self._is_last
        self.layers = [index for chunk in chunks for index in chunk.layers]
        holds_an_end = self._is_first or self._is_last
        self.tied_weight = spec.model.get_parameter(spec.tied_name) if spec.tied_name and holds_an_end else None
        self._dropped_at_ends: list[tuple[nn.Module, str]] = []
        self._running = chunks[0]
        self._received: Tensor | None = None

    def drop_other_ends(self, sequence_shards: int) -> None:
        """Keep the parameters used before the layers only on the first stage, and those after only on the last."""
        spec = self._spec
        if self._is_uncut:
            return
        for table in (block.module for block in spec.embeddings):
            wrap_forward(table, partial(self._look_up, table.embedding_dim, sequence_shards))
        early = {parameter for name, parameter in spec.model.named_parameters() if spec.is_early(name)}
        in_layers = set(spec.layers.modules())
        for module in (module for module in spec.model.modules() if module not in in_layers):
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter is not self.tied_weight and not (self._is_first if parameter in early else self._is_last):
                    _drop(module, name)
                    self._dropped_at_ends.append((module, name))

    def drop_other_layers(self) -> None:
        for index, layer in () if self._is_uncut else enumerate(self._spec.layers):
            for module in () if index in self.layers else layer.modules():
                for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                    _drop(module, name)
            wrap_forward(layer, partial(self._in_chunk, index))

    def run(self, forward: Callable[[], Tensor], received: Tensor | None, chunk: Chunk) -> Tensor:
        """Run one chunk. The last returns the result of `forward`, and any other the hidden states for the next."""
        for module, name in self._dropped_at_ends:
            setattr(module, name, self._zeros().expand(getattr(module, name).shape))
        self._running, self._received = chunk, received
        try:
            return forward()
        except _ChunkEnds as end:
            return end.hidden_states.contiguous()
        finally:
            self._received = None

    def _look_up(
        self, width: int, shards: int, forward: Callable[..., Tensor], ids: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        if self._running.is_first:
            return forward(ids, *args, **kwargs)
        return self._zeros(*ids.shape[:-1], ids.shape[-1] // shards, width)

    def _in_chunk(
        self, index: int, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        layers, outputs = self._running.layers, self._spec.findings.layer_outputs
        if index not in layers:
            result = self._received if index == layers.start - 1 else hidden_states
            return result if outputs is None else (result, *[None] * (outputs - 1))
        output = forward(hidden_states, *args, **kwargs)
        if index == layers[-1] and not self._running.is_last:
            raise _ChunkEnds(hidden_of(output))
        return output

    def _zeros(self, *shape: int) -> Tensor:
        return next(filter(Tensor.is_floating_point, self._spec.model.parameters())).new_zeros(shape)


def _drop(module: nn.Module, name: str) -> None:
    """Replace a parameter or a buffer by a plain tensor with no data, since the model's code may ask for its shape."""
    shape = getattr(module, name).shape
    delattr(module, name)
    setattr(module, name, torch.empty(shape, device="meta"))
