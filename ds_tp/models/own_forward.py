"""A pipeline stage that runs the model's own `forward`, with the other stages' weights taken out."""

from abc import abstractmethod
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_tp.comm.host import to_device
from ds_tp.comm.topology import Topology
from ds_tp.config import ParallelismConfig
from ds_tp.context_parallel.collator import Batch
from ds_tp.errors import UserError
from ds_tp.models.patching import hidden_of, wrap_forward
from ds_tp.models.stage import Stage
from ds_tp.sharding.shape import Chunk


class _StageEnds(Exception):
    """Leaves the model's `forward` after this stage's last layer."""

    def __init__(self, hidden_states: Tensor) -> None:
        self.hidden_states = hidden_states


class OwnForwardStage(Stage):
    """A later stage runs the code before the first layer too, on zeros, for the masks and tables that it makes."""

    def __init__(self, model: Any, topology: Topology, layout: ParallelismConfig, chunks: list[Chunk]) -> None:
        super().__init__(model, topology, layout, chunks)
        self._own_forward = model.forward
        self._chunk = chunks[0]  # the one that is running
        self._received: Tensor | None = None
        self._emptied_at_ends: list[tuple[nn.Module, str]] = []

    @abstractmethod
    def _document_logits(self, number: int, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        """The model's `forward` on one document of a micro-batch, `[1, length]`."""

    def _keep_own_ends(self, all_layers: nn.ModuleList, early: Container[nn.Parameter]) -> None:
        """Of the parameters outside the layers, the first stage holds the `early` ones and the last the others."""
        in_layers = set(all_layers.modules())
        for module in (module for module in self.model.modules() if module not in in_layers):
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter is not self.tied_weight and not (self.is_first if parameter in early else self.is_last):
                    _empty(module, name)
                    self._emptied_at_ends.append((module, name))

    def _keep_own_layers(self, all_layers: nn.ModuleList, outputs: int | None) -> None:
        """`outputs` is the length of the tuple that a layer returns, if it does."""

        def in_chunk(index: int, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            layers = self._chunk.layers
            if index not in layers:
                result = self._received if index == layers.start - 1 else hidden_states
                return result if outputs is None else (result, *[None] * (outputs - 1))
            output = forward(hidden_states, *args, **kwargs)
            if index == layers[-1] and not self._chunk.is_last:
                raise _StageEnds(hidden_of(output))
            return output

        for index, layer in enumerate(all_layers):
            if index not in self.layers:
                for module in layer.modules():
                    for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                        _empty(module, name)
            if not self.is_whole:
                wrap_forward(layer, partial(in_chunk, index))

    def _call(self, logits: Callable[[], Tensor], received: Tensor | None, chunk: Chunk) -> Tensor:
        """What the head takes, or what the next stage does."""
        for module, name in self._emptied_at_ends:
            setattr(module, name, self._any_parameter().new_zeros(()).expand(getattr(module, name).shape))
        self._received, self._chunk = received, chunk
        try:
            return self.head.input_from(logits())
        except _StageEnds as end:
            return end.hidden_states.contiguous()
        finally:
            self._received = None

    def _by_document(self, batch: Batch, received: Tensor | None, chunk: Chunk) -> Tensor:
        """Every cp rank runs every document, and then scores its own tokens."""
        results, done = [], 0
        for number, (row, tokens) in enumerate(batch.split.documents()):
            document = row, slice(tokens.start, min(tokens.stop, batch.length))
            ids = to_device(batch.whole_input_ids[document], self.topology.device)
            length = self._hidden_length(ids.shape[1])
            logits = partial(self._document_logits, number, ids, batch.whole_position_ids[document])
            own = None if received is None else received[:, done : done + length]
            results.append(self._call(logits, own, chunk))
            done += length
        if not chunk.is_last:  # padded, since stages expect one shape for one shape of batch
            joined = torch.cat(results, 1).movedim(1, -1)
            return F.pad(joined, (0, batch.whole_input_ids.numel() - done)).movedim(-1, 1).contiguous()
        rows = torch.cat(results).unflatten(0, (-1, batch.length))
        return batch.split.take(F.pad(rows, (0, 0, 0, batch.split.length - batch.length))).flatten(0, 1)

    def _hidden_length(self, tokens: int) -> int:
        """Of what passes between the layers for a document of so many tokens."""
        return tokens

    def _any_parameter(self) -> Tensor:
        return next(self.model.parameters())


def refusal_of_zero_3(model: nn.Module) -> UserError:
    return UserError(
        f"{type(model).__name__} runs one document at a time, so ranks call its layers unequally often, and ZeRO-3 "
        "would hang. Set deepspeed.zero_optimization.stage to 2."
    )


def _empty(module: nn.Module, name: str) -> None:
    """Another stage holds this parameter or buffer. A plain tensor of its shape stays for the code that looks at it."""
    shape = getattr(module, name).shape
    delattr(module, name)
    setattr(module, name, torch.empty(shape, device="meta"))
