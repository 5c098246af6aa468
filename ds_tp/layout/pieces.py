"""How work is cut so that its communication can travel beside it. The layers and the planner both go by this."""

from ds_tp.layout.splits import even_split

MIN_PIECE_ROWS = 256  # fewer make a matmul too small to keep the device busy
MAX_PIECES = 4
MIN_CHUNK_LOGITS = 2**21  # fewer spend their time on the chunk's three collectives


def matmul_pieces(rows: int, shards: int = 1) -> list[slice]:
    """The pieces of one of a matmul's `shards`, which has these rows."""
    count = max(1, min(MAX_PIECES // shards, rows // MIN_PIECE_ROWS))
    return [slice(span.start, span.stop) for span in even_split(rows, count)]


def loss_chunk_tokens(hidden: int, vocab: int, tp: int) -> int:
    """A chunk's logits are at least as large as the head's weight: smaller ones would spend their time reading it."""
    return max(hidden, MIN_CHUNK_LOGITS * tp // vocab)
