"""What an attention kernel is given, and what it returns."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from ds_tp.kernels.attention.block_mask import BlockMask

Grads = tuple[Tensor, Tensor, Tensor]


class Documents(NamedTuple):
    """Where documents start and end in a tile's tokens, rows laid end to end."""

    edges: Tensor
    longest: int


class AttentionTile(NamedTuple):
    """One kernel call. Unless it has a `mask`, every query in it sees at least one key.

    A causal tile is square. Each query of a rank lies in exactly one that is not gathered.
    With a `window_left`, the tile's query i sees only its keys from i - window_left on.
    Under a `mask`, a query that sees no key gets an output of 0 and a log-sum-exp of -inf.
    """

    rows: slice | Tensor
    queries: slice | Tensor
    keys: slice | Tensor
    causal: bool = False
    window_left: int | None = None
    documents: Documents | None = None
    dropout_seed: int = 0
    mask: BlockMask | None = None

    @property
    def is_gathered(self) -> bool:
        """Whether its indices are tensors, `[parts, 1]` rows and `[parts, tokens]`, so that indexing makes a copy."""
        return isinstance(self.rows, Tensor)


class AttentionKernel(ABC):
    """Tensors are `[batch, tokens, heads, head_dim]`; the log-sum-exp is `[batch, tokens, heads]`, in fp32."""

    name: str
    packs_documents = False
    takes_block_mask = False
    head_dim_multiple = 1

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, tile: AttentionTile, scale: float) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, tile: AttentionTile, scale: float
    ) -> Grads:
        """This tile's terms of the gradients, from the *merged* output and log-sum-exp."""


def transposed(*tensors: Tensor) -> list[Tensor]:
    """From tokens before heads to heads before tokens, or back."""
    return [tensor.transpose(1, 2) for tensor in tensors]
