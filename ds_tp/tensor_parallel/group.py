"""The tp group, and how a model's layers use it."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.comm.collectives import AsyncTensor
from ds_tp.config import TensorParallelLinearMode
from ds_tp.tensor_parallel.mappings import splits_sequence


@dataclass(frozen=True)
class TensorParallel:
    """A tp group with the settings of the layers that are split over it.

    Attributes:
        sequence_parallel: between blocks, each rank holds one shard of the sequence. False for a group of one rank.
        overlap: collectives run beside the matmuls.
        regather: a column layer keeps only its shard of the input, and gathers it again in backward.
    """

    pg: ProcessGroup
    sequence_parallel: bool = False
    overlap: bool = False
    regather: bool = False

    @classmethod
    def of(cls, pg: ProcessGroup, mode: TensorParallelLinearMode | str, overlap: bool, regather: bool = False) -> Self:
        """Build it from the `mode` that the config and the public layers take."""
        return cls(pg, splits_sequence(mode) and pg.size() > 1, overlap, regather)

    @property
    def mode(self) -> TensorParallelLinearMode:
        modes = TensorParallelLinearMode
        return modes.REDUCE_SCATTER if self.sequence_parallel else modes.ALL_REDUCE

    @property
    def shards(self) -> int:
        """The number of shards into which the sequence is cut between blocks."""
        return self.pg.size() if self.sequence_parallel else 1

    def sequence_dim(self, tokens: Tensor, requested: int) -> int:
        """The dimension to move to the front, so that the ranks' shards lie end to end."""
        if not self.sequence_parallel:
            return 0
        if requested % tokens.ndim == tokens.ndim - 1:
            raise ValueError(f"sequence_dim {requested} is the feature dimension of a {tuple(tokens.shape)} input.")
        return requested % tokens.ndim

    def gather(self, hidden_states: Tensor) -> AsyncTensor:
        """Start gathering the full sequence. Without sequence parallelism this rank has it already."""
        if not self.sequence_parallel:
            return lambda: hidden_states
        return collectives.all_gather(hidden_states, self.pg, overlap=self.overlap)

    def reduce(self, partial: Tensor) -> AsyncTensor:
        """Start summing the ranks' terms, into shards with sequence parallelism. This may overwrite `partial`."""
        reduction = collectives.reduce_scatter if self.sequence_parallel else collectives.all_reduce
        return reduction(partial, self.pg, overlap=self.overlap)
