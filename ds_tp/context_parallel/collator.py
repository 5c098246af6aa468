"""Turning full samples into this cp rank's shard of them."""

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
"""`input_ids`, and optionally `labels` and `position_ids`, each `[batch, length]`: full, and not shifted."""

_NOT_GIVEN = torch.empty(0, 0)


@dataclass(frozen=True)
class Batch:
    """This cp rank's tokens of a micro-batch, on its device. The tensors are `[batch, tokens]`."""

    input_ids: Tensor
    labels: Tensor  # shifted: what each position must predict
    position_ids: Tensor  # as in the full sequence
    split: SequenceSplit
    counted: int  # targets in the full sequences, all cp ranks together
    length: int  # of the full sequences, before padding
    full_input_ids: Tensor = _NOT_GIVEN  # of all cp ranks, padded, on the host
    full_position_ids: Tensor = _NOT_GIVEN
    real_lengths: Tensor = _NOT_GIVEN  # of each sequence without its padding, on the host
    images: Any = None  # the `Images` of the full sequences, for a model that takes them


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
        # A document's first token is not a target.
        targets = F.pad(labels.masked_fill(position_ids == 0, IGNORE_INDEX)[:, 1:], (0, 1), value=IGNORE_INDEX)
        return self.shard(input_ids, targets, position_ids, is_real.sum(1))

    def shard(self, input_ids: Tensor, targets: Tensor, position_ids: Tensor, real_lengths: Tensor) -> Batch:
        """Pad and shard rows that are on the host. `targets` are the labels, already shifted."""
        length, cp = input_ids.shape[1], self._pg.size()
        ring = cp // self._ulysses_size
        padding = padded_length(length, cp=cp, ring=ring, sequence_shards=self._sequence_shards) - length
        # Padding comes last, so no real token attends to it.
        targets = F.pad(targets, (0, padding), value=IGNORE_INDEX)
        input_ids, position_ids = F.pad(input_ids, (0, padding)), F.pad(position_ids, (0, padding), value=1)
        split = SequenceSplit(position_ids, self._pg, self._ulysses_size)
        local = to_device(torch.stack([split.take(full) for full in (input_ids, targets, position_ids)]), self._device)
        counted = int((targets != IGNORE_INDEX).sum())
        return Batch(local[0], local[1], local[2], split, counted, length, input_ids, position_ids, real_lengths)


def real_tokens(input_ids: Tensor, labels: Tensor) -> Tensor:
    """A mask that is False for padding, which is the unlabelled run of token 0 at the end of a row."""
    return ((input_ids != 0) | (labels != IGNORE_INDEX)).flip(1).cumsum(1).flip(1) > 0


def _completed(samples: Samples) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    fields = on_host({name: samples.get(name) for name in ("input_ids", "labels", "attention_mask", "position_ids")})
    input_ids = fields["input_ids"]
    labels, kept = fields.get("labels", input_ids), fields.get("attention_mask", torch.ones_like(input_ids))
    if (kept[:, 1:] > kept[:, :-1]).any():
        raise UserError("attention_mask hides tokens before the end of a row. Pad on the right.")
    position_ids = fields.get("position_ids", torch.arange(input_ids.shape[1]).expand_as(input_ids))
    # Where the pad token is the EOS, the mask hides the token that ends a row, and its label must count all the same.
    # Labels that go on into the padding mark no such token.
    follows_kept = F.pad(kept[:, :-1], (1, 0), value=1) != 0
    are_padded = "labels" in fields and bool((labels[~follows_kept] == IGNORE_INDEX).all())
    is_real = kept * real_tokens(input_ids, labels)
    return input_ids, labels if are_padded else labels.masked_fill(kept == 0, IGNORE_INDEX), position_ids, is_real


def on_host(samples: Samples) -> dict[str, Tensor]:
    """The fields that are not None, as `[batch, length]` integers on the host. `input_ids` must come first."""
    fields = {}
    for name, value in samples.items():
        if value is None and name != "input_ids":
            continue
        if isinstance(value, list):
            value = torch.stack([torch.as_tensor(row) for row in value])
        fields[name] = tensor = torch.as_tensor(() if value is None else value).long()
        if tensor.ndim != 2 or 0 in tensor.shape or tensor.shape != fields["input_ids"].shape:
            raise UserError(f"{name} has shape {tuple(tensor.shape)}; all fields must be [batch, length], alike.")
    # transformers' trainers put a batch on the device. Each copy back waits for it, so all fields go in one.
    if not (on_device := {name: tensor for name, tensor in fields.items() if not tensor.is_cpu}):
        return fields
    return fields | dict(zip(on_device, torch.stack(list(on_device.values())).cpu(), strict=True))
