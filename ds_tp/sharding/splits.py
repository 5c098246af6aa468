"""How features, heads and tokens are divided among ranks, and into pieces that overlap with communication."""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple

from ds_tp.errors import UserError

_ALIGNMENT = 8
# Fewer rows make a matmul too small to keep the device busy.
MIN_PIECE_ROWS = 256
MIN_NATIVE_PIECE_ROWS = 1024
MIN_TILE_TOKENS = 4096
TILE_TOKENS_PER_FEATURE = 4
MAX_GLOO_PIECES = 4
SHARE_OF_HEADROOM = 0.5  # of the memory that steps left unused, the part that attention's outputs may take
MIN_CHUNK_LOGITS = 2**21  # fewer spend their time on the chunk's three collectives


def even_split(total: int, parts: int) -> list[range]:
    """Consecutive ranges whose lengths differ by at most one, the longer ones first."""
    size, extra = divmod(total, parts)
    edges = accumulate((size + (part < extra) for part in range(parts)), initial=0)
    return [range(start, stop) for start, stop in pairwise(edges)]


def aligned_split(total: int, parts: int) -> list[range]:
    """Nearly even ranges, cut at multiples of 8 where the total allows. Other widths make GPU matmuls slow."""
    if total < _ALIGNMENT * parts:
        return even_split(total, parts)
    *others, last = (scaled(span, _ALIGNMENT) for span in even_split(total // _ALIGNMENT, parts))
    return [*others, range(last.start, total)]


def scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def covering(span: range, size: int) -> tuple[range, range]:
    """The blocks of `size` elements that a span touches, and the span's place within those."""
    blocks = range(span.start // size, math.ceil(span.stop / size))
    return blocks, range(span.start % size, span.stop - blocks.start * size)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


class HeadSlice(NamedTuple):
    """One rank's query heads, and the key/value heads that they read."""

    query: range
    kv: range


def split_heads(heads: int, kv_heads: int, ranks: int) -> list[HeadSlice]:
    """Give each rank entire kv groups. With fewer kv heads than ranks, replicate each and split its queries.

    A rank's kv heads are then either all unique or all replicas, so each shard counts once in the gradient norm.
    """
    if heads % kv_heads:
        raise UserError(f"{heads} attention heads are not a multiple of {kv_heads} key/value heads.")
    if ranks > heads:
        raise UserError(f"{heads} attention heads cannot be split over {ranks} ranks.")
    group = heads // kv_heads
    if kv_heads >= ranks:
        return [HeadSlice(scaled(kv, group), kv) for kv in even_split(kv_heads, ranks)]
    return [
        HeadSlice(range(kv * group + query.start, kv * group + query.stop), range(kv, kv + 1))
        for kv, replica_ranks in enumerate(even_split(ranks, kv_heads))
        for query in even_split(group, len(replica_ranks))
    ]


def padded_length(length: int, *, cp: int, ring: int, sequence_shards: int) -> int:
    """The next length that splits into zigzag halves for the ring, and again over tp's sequence shards."""
    multiple = math.lcm(cp * sequence_shards, 2 * ring if ring > 1 else 1)
    return math.ceil(length / multiple) * multiple


def native_pieces(rows: int, shards: int = 1, is_covered: bool = False) -> list[slice]:
    """Cut each of a matmul's `shards`, of `rows` rows, into one or two pieces. More would be launch-bound."""
    is_cut = not is_covered and rows > 1 and rows * shards >= 2 * MIN_NATIVE_PIECE_ROWS
    return _slices(rows, 2 if is_cut else 1)


def gloo_pieces(rows: int, shards: int = 1) -> list[slice]:
    """Cut each shard into pieces for gloo, where the shards already travel separately."""
    return _slices(rows, max(1, min(MAX_GLOO_PIECES // shards, rows // MIN_PIECE_ROWS)))


def _slices(rows: int, count: int) -> list[slice]:
    return [slice(span.start, span.stop) for span in even_split(rows, count)]


def loss_chunk_tokens(hidden: int, vocab: int, tp: int) -> int:
    """The tokens in one chunk of the loss.

    A chunk's logits are at least as large as the head's weight, or reading that weight would take most of the time.
    """
    return max(hidden, MIN_CHUNK_LOGITS * tp // vocab)


def token_tiles(tokens: int, hidden: int) -> int:
    """The number of tiles in which a checkpointed layer takes these tokens of a cp rank.

    A tile has several times as many tokens as features, so that summing its wgrads costs little beside its matmuls.
    """
    return max(1, tokens // max(MIN_TILE_TOKENS, TILE_TOKENS_PER_FEATURE * hidden))


def expert_tiles(tiles: int, tp: int, local_experts: int, top_k: int) -> int:
    """Fewer than a layer's `tiles`: a rank routes only its share of the tokens, and each expert gets some of those."""
    return max(1, tiles * min(top_k, local_experts) // (tp * local_experts))


def attention_groups(tiles: int, kv_heads: int, ulysses: int) -> int:
    """In how many equal groups attention takes its heads. Each group must have kv heads for all Ulysses ranks."""
    return max((count for count in range(1, tiles + 1) if kv_heads % (count * ulysses) == 0), default=1)
