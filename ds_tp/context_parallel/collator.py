"""From whole samples to this rank's part of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ds_tp.comm.host import to_device
from ds_tp.comm.topology import Topology
from ds_tp.config import ContextParallelMode, ParallelismConfig, TensorParallelLinearMode
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.errors import UserError
from ds_tp.sharding.splits import padded_length
from ds_tp.tensor_parallel.mappings import splits_sequence

Samples = Mapping[str, Any]
"""`input_ids`, and optionally `labels` and `position_ids`, each `[batch, length]`: whole, and not shifted."""

_NOT_GIVEN = torch.empty(0, 0)


@dataclass(frozen=True)
class Batch:
    """This cp rank's tokens of a micro-batch, on its device. The tensors are `[batch, tokens]`."""

    input_ids: Tensor
    labels: Tensor  # shifted: each position's own target
    position_ids: Tensor  # as in the whole sequence
    split: SequenceSplit
    counted: int  # targets in the whole sequences, all cp ranks together
    length: int  # of the whole sequences, before padding
    whole_input_ids: Tensor = _NOT_GIVEN  # of all cp ranks, padded, on the host
    whole_position_ids: Tensor = _NOT_GIVEN
    real_lengths: Tensor = _NOT_GIVEN  # of each sequence without its padding, on the host


class ContextParallelCollator:
    """Shifts labels, pads to a length that the layout can split, and takes this cp rank's tokens.

    Ranks that differ only in tp, cp or pp must be given the same samples.
    """

    def __init__(
        self,
        parallel_context: Topology,
        tp_mode: TensorParallelLinearMode | str = TensorParallelLinearMode.ALL_REDUCE,
        cp_mode: ContextParallelMode | str = ContextParallelMode.RING,
        ulysses_size: int | None = None,
    ) -> None:
        self._pg, self._device = parallel_context.cp_pg, parallel_context.device
        modes = {"cp": self._pg.size(), "cp_mode": cp_mode, "ulysses_size": ulysses_size}
        self._ulysses_size = ParallelismConfig(**modes).ulysses_degree  # type: ignore[arg-type]
        self._sequence_shards = parallel_context.tensor_parallel_size if splits_sequence(tp_mode) else 1

    def __call__(self, samples: Samples | Sequence[Samples]) -> Batch:
        """Takes a batch, or a list of single samples of any lengths, as a `DataLoader` gives them."""
        if isinstance(samples, Mapping):
            input_ids, labels, position_ids, is_real = _completed(samples)
        else:
            rows = [_completed({key: [value] for key, value in sample.items()}) for sample in samples]
            input_ids, labels, position_ids, is_real = (
                pad_sequence([row[field][0] for row in rows], batch_first=True, padding_value=filler)
                for field, filler in enumerate((0, IGNORE_INDEX, 1, 0))
            )
        length, cp = input_ids.shape[1], self._pg.size()
        ring = cp // self._ulysses_size
        padding = padded_length(length, cp=cp, ring=ring, sequence_shards=self._sequence_shards) - length
        # A document's first token is not a target. Padding comes last, so no real token attends to it.
        targets = labels.masked_fill(position_ids == 0, IGNORE_INDEX)[:, 1:]
        targets = F.pad(targets, (0, padding + 1), value=IGNORE_INDEX)
        input_ids, position_ids = F.pad(input_ids, (0, padding)), F.pad(position_ids, (0, padding), value=1)
        split = SequenceSplit(position_ids, self._pg, self._ulysses_size)
        own = to_device(torch.stack([split.take(whole) for whole in (input_ids, targets, position_ids)]), self._device)
        counted = int((targets != IGNORE_INDEX).sum())
        return Batch(own[0], own[1], own[2], split, counted, length, input_ids, position_ids, is_real.sum(1))


def real_tokens(input_ids: Tensor, labels: Tensor) -> Tensor:
    """False for padding: the run of token 0 that ends a row, as far as it has no label."""
    return ((input_ids != 0) | (labels != IGNORE_INDEX)).flip(1).cumsum(1).flip(1) > 0


def _completed(samples: Samples) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    fields = _on_host(_given_fields(samples))
    input_ids = fields["input_ids"]
    labels, kept = fields.get("labels", input_ids), fields.get("attention_mask", torch.ones_like(input_ids))
    if (kept[:, 1:] > kept[:, :-1]).any():
        raise UserError("attention_mask hides tokens before the end of a row. Pad on the right.")
    position_ids = fields.get("position_ids", torch.arange(input_ids.shape[1]).expand_as(input_ids))
    return input_ids, labels.masked_fill(kept == 0, IGNORE_INDEX), position_ids, kept * real_tokens(input_ids, labels)


def _given_fields(samples: Samples) -> dict[str, Tensor]:
    optional = [name for name in ("labels", "attention_mask", "position_ids") if samples.get(name) is not None]
    fields = {}
    for name in ("input_ids", *optional):
        if isinstance(value := samples[name], list):
            value = torch.stack([torch.as_tensor(row) for row in value])
        fields[name] = tensor = torch.as_tensor(value).long()
        if tensor.ndim != 2 or 0 in tensor.shape or tensor.shape != fields["input_ids"].shape:
            raise UserError(f"{name} has shape {tuple(tensor.shape)}; all fields must be [batch, length], alike.")
    return fields


def _on_host(fields: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers' trainers put a batch on the device. Each copy back waits for it, so all fields go in one."""
    if not (on_device := {name: tensor for name, tensor in fields.items() if not tensor.is_cpu}):
        return fields
    return fields | dict(zip(on_device, torch.stack(list(on_device.values())).cpu(), strict=True))
