"""What a trace of one tp rank found in each part of a model. FLOPs and bytes are per token, unless marked fixed."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple


@dataclass
class Exchange:
    """tp collectives that are in flight together. Their bytes are those of the full tensors."""

    is_backward: bool
    gathers: int = 0  # all-gathers and reduce-scatters
    gathered: float = 0
    all_reduces: int = 0
    all_reduced: float = 0
    beside_flops: float = 0  # of the matmuls that run before they are waited for
    cuttable_flops: float = 0  # of the matmuls that read or write their tensors, and can be cut into pieces with them


class AttentionCall(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    saved_inputs: float  # the bytes of q, k and v that nothing else saves
    may_be_kept: bool = True  # under recomputation


class ScanCall(NamedTuple):
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    gates: int  # the number of decays and betas, for all heads
    transition_size: int  # how many columns the map from one state to a later one has: the key size, or 1 in Mamba-2


@dataclass
class Cost:
    flops: float = 0  # in matmuls, forward and backward, but not in attention
    saved: float = 0  # from forward to backward
    largest_saved: float = 0


class Weight(NamedTuple):
    """A parameter as DeepSpeed sees it, for which a packed one is bytes. Experts are not yet sharded over ep."""

    elements: int
    element_bytes: int
    is_trained: bool
    is_expert: bool = False
    decoded_bytes: int = 0  # of a packed weight

    def local(self, ep: int) -> "Weight":
        if not self.is_expert:
            return self
        return self._replace(elements=self.elements // ep, decoded_bytes=self.decoded_bytes // ep)

    @property
    def nbytes(self) -> int:
        return self.elements * self.element_bytes


@dataclass
class Fetch:
    """The parameters that ZeRO-3 gathers for one module, and releases together."""

    weights: list[Weight] = field(default_factory=list)
    requested: int = 0  # elements, by this module and again by those inside it; without experts


@dataclass(eq=False)
class Part:
    """The embedding, one kind of layer, or the head."""

    weights: list[Weight] = field(default_factory=list)
    fetches: list[Fetch] = field(default_factory=list)  # of a layer, in the order of forward
    summed: Counter[int] = field(
        default_factory=Counter
    )  # elements, by the number of tp ranks that sum their gradients
    norms: int = 0  # of the hidden states
    local_tokens: Cost = field(default_factory=Cost)
    mlp: Cost = field(default_factory=Cost)  # on local tokens too, in blocks that can run in tiles
    all_tokens: Cost = field(default_factory=Cost)  # in blocks that every cp rank runs on every document
    cp_gathered: float = 0  # the inputs of those blocks
    dispatched: float = 0  # the copies of the hidden states that this rank sends to experts
    dispatched_inner: float = 0  # the features of those copies between the experts' two layers
    top_k: int = 0
    dispatched_flops: float = 0  # of the experts on those copies, in forward
    counted_experts: int = 0  # the experts whose row counts the ep ranks exchange
    fixed_saved: int = 0
    chunks_loss: bool = False  # or else it has all logits at once
    exchanges: list[Exchange] = field(default_factory=list)
    attention: list[AttentionCall] = field(default_factory=list)
    scans: list[ScanCall] = field(default_factory=list)
    fixed_halo: int = 0  # the bytes that the convolutions need from before a run of tokens

    @cached_property
    def tensors(self) -> list[int]:
        """The elements of each trained parameter that is not an expert."""
        return [weight.elements for weight in self.weights if weight.is_trained and not weight.is_expert]

    @cached_property
    def experts(self) -> list[int]:
        return [weight.elements for weight in self.weights if weight.is_trained and weight.is_expert]

    def flops(self, cp: int) -> float:
        return self.local_tokens.flops + self.mlp.flops + cp * self.all_tokens.flops

    def saved(self, cp: int) -> float:
        return self.local_tokens.saved + self.mlp.saved + cp * self.all_tokens.saved

    def largest_saved(self, cp: int) -> float:
        """Outside the MLP."""
        return max(self.local_tokens.largest_saved, cp * self.all_tokens.largest_saved)


@dataclass(eq=False)  # hashed by identity, which keeps the caches cheap
class Trace:
    tokens: int  # the number that was traced
    embedding: Part  # with all else that the first stage holds
    layers: list[Part]  # one of each kind
    head: Part  # with the final norm
    vocab: int  # the size of this rank's shard
    hidden_bytes: float  # between layers
    tied: Weight  # the embedding, if the head uses it too; or else it has no elements
    shared_saved: float = 0  # by several layers, as rotary tables are
    failure: str | None = None  # why the figures come from the weights alone

    @property
    def trained_tied(self) -> int:
        return self.tied.is_trained * self.tied.elements
