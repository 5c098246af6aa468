"""Dividing a trainer's batch over the dp ranks, and putting their results back into its shape."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ds_tp.comm.host import to_device
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.errors import UserError
from ds_tp.kernels.forms import precise
from ds_tp.models.images.inputs import Images
from ds_tp.models.objective import scale_gradient
from ds_tp.models.stage import Stage
from ds_tp.tensor_parallel.mappings import leave_parallel

_NO_PADDING = f"A parallel model does not compute padding. Set the labels to {IGNORE_INDEX} where attention_mask is 0."


class LocalRows:
    """This dp rank's rows of a batch, without their padding. A batch of one row is divided by its documents.

    A rank that gets none runs a row of padding, which has no weight in any loss.

    Attributes:
        batch: this rank's tokens.
        counted: the number of targets on all ranks.
        fields: the trainer's batch, on the host.
    """

    def __init__(self, fields: Mapping[str, Tensor], stage: Stage, images: Images | None = None) -> None:
        self.fields, self._topology, input_ids = fields, stage.topology, fields["input_ids"]
        self._shape, self._padding = input_ids.shape, input_ids.numel()
        self._is_real = is_real = _real_tokens(fields)
        targets, positions = _targets(fields, is_real), _positions(fields, is_real)
        self._is_target = targets != IGNORE_INDEX
        self.counted = int(self._is_target.sum())

        rows = self._rows_of(self._topology.dp_rank, is_real, positions)
        index = pad_sequence([*rows, torch.full((2,), self._padding)], True, self._padding)[: max(len(rows), 1)]
        self._host_index, self._index = index, to_device(index.flatten(), self._topology.device)

        def take(field: Tensor, filler: int) -> Tensor:
            return F.pad(field.flatten(), (0, 1), value=filler)[index]

        real_lengths = (index != self._padding).sum(1)
        self.batch = stage.collate.shard(
            take(input_ids, 0), take(targets, IGNORE_INDEX), take(positions, 1), real_lengths
        )
        if images:
            axes = None if images.positions is None else torch.stack([take(axis, 0) for axis in images.positions])
            dp_ranks = self._dp_ranks_of((input_ids == images.token_id) & bool(images.tokens), positions)
            self.batch = replace(self.batch, images=replace(images, positions=axes, dp_ranks=dp_ranks))

    def gather(self, local: Tensor) -> Tensor:
        """Gather per-token values from all dp ranks, into the shape of the trainer's batch. Padding gets zeros."""
        pg, features = self._topology.dp_pg, local.shape[2:]
        term = local.new_zeros(self._padding + 1, *features)
        term = term.index_copy(0, self._index, scale_gradient(local, pg.size()).flatten(0, 1))
        return leave_parallel(term, pg, "all_reduce")[:-1].view(*self._shape, *features)

    def gather_for_script(self, local: Tensor, what: str) -> Tensor:
        """Like `gather`, but in fp32 as Accelerate would return it. A loss that uses its padding is refused."""

        def check(grad: Tensor) -> None:
            if grad[~self._is_real].nan_to_num().any():  # NaN passes, as fp16 may overflow
                raise UserError(f"The loss uses the {what} of padding. {_NO_PADDING}")

        gathered = self.gather(local)
        if gathered.requires_grad:
            gathered.register_hook(check)
        return precise(gathered)

    def local_tokens(self) -> Tensor:
        """For each of this cp rank's tokens, its index in the trainer's flattened batch. Padding's lies beyond that."""
        split = self.batch.split
        return split.take(F.pad(self._host_index, (0, split.length - self.batch.length), value=self._padding)).flatten()

    def is_local_target(self) -> Tensor:
        """For each of this cp rank's tokens, whether it has a target. It is on the host."""
        return F.pad(self._is_target.flatten(), (0, 1))[self.local_tokens()]

    def _dp_ranks_of(self, is_image: Tensor, positions: Tensor) -> Tensor:
        """Return the dp rank that has each image token."""
        if (is_image & ~self._is_real).any():
            raise UserError("attention_mask hides an image's tokens. Leave that image out, or do not mask it.")
        dp_ranks = torch.zeros(is_image.numel(), dtype=torch.long)
        for rank in range(1, self._topology.data_parallel_size):
            for row in self._rows_of(rank, self._is_real, positions):
                dp_ranks[row] = rank
        return dp_ranks[is_image.flatten()]

    def _rows_of(self, rank: int, is_real: Tensor, positions: Tensor) -> list[Tensor]:
        """Return the tokens of each of a dp rank's rows, as indices into the flattened batch."""
        tokens, is_one_row = is_real.flatten().nonzero().flatten(), len(is_real) == 1
        starts = (positions[is_real][1:] == 0).nonzero().flatten() + 1 if is_one_row else is_real.sum(1).cumsum(0)[:-1]
        pieces, ranks = tokens.tensor_split(starts), self._topology.data_parallel_size
        if not is_one_row:
            return [pieces[number] for number in torch.arange(len(pieces)).tensor_split(ranks)[rank].tolist()]
        # By tokens, not by documents: TRL pads a packed row with documents of one token.
        lengths = torch.tensor(list(map(len, pieces)))
        middles = lengths.cumsum(0) - (lengths + 1) // 2
        local = tokens[(middles * ranks // max(len(tokens), 1)).repeat_interleave(lengths) == rank]
        return [local] if len(local) else []


def _real_tokens(fields: Mapping[str, Tensor]) -> Tensor:
    is_real = fields.get("attention_mask", torch.ones_like(fields["input_ids"])) != 0
    if ((F.pad(is_real.int(), (1, 0)).diff() > 0).sum(1) > 1).any():
        raise UserError(
            "attention_mask hides tokens in the middle of a row, which a parallel model cannot do. If the mask is "
            "`input_ids != pad` and that token also ends each turn, make the mask from the rows' lengths."
        )
    return is_real


def _targets(fields: Mapping[str, Tensor], is_real: Tensor) -> Tensor:
    """Return each position's target. A row's last real token may predict a masked one, as when EOS is the pad token."""
    labels = fields.get("labels", torch.full_like(fields["input_ids"], IGNORE_INDEX))
    targets = fields.get("shift_labels", F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX))
    if (targets[~is_real] != IGNORE_INDEX).any():
        raise UserError(f"The batch has labels that padding would have to predict. {_NO_PADDING}")
    return targets


def _positions(fields: Mapping[str, Tensor], is_real: Tensor) -> Tensor:
    positions = fields.get("position_ids", is_real.cumsum(1) - 1)
    if "attention_mask" not in fields and ((positions.diff() != 1) & (positions[:, 1:] != 0)).any():
        raise UserError("position_ids jump within a row, but not to 0. Start each packed document at position 0.")
    return positions
