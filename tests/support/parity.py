"""One layout against the untouched model, through `ds_tp.verify`."""

import itertools
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

import ds_tp
from ds_tp.kernels import norm
from ds_tp.sharding import splits
from tests.support.nccl import as_on_gpus
from tests.support.ranks import SHARED, run_ranks
from tests.support.tiny import SHAPE, deepspeed_config, random_samples, shared_context, tiny_model, world_of

# A chunk of the loss is then 32 tokens, the hidden size.
SMALL_PIECES = {"MIN_PIECE_ROWS": 3, "MIN_NATIVE_PIECE_ROWS": 3, "MIN_CHUNK_LOGITS": 1}


@contextmanager
def small_tiles(tokens=8):
    """Rows of a few tokens count as long."""
    with (
        mock.patch.multiple(splits, MIN_TILE_TOKENS=tokens, TILE_TOKENS_PER_FEATURE=0),
        mock.patch.object(norm, "_TILE_ELEMENTS", 32 * tokens),
    ):
        yield


def swept(*values):
    """A case for `make sweep`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def halved(*axes):
    """The product of the axes. Every other case is left to the sweep, so that each value still meets the others'."""
    cases = (zip(*case, strict=True) for case in itertools.product(*map(enumerate, axes)))
    return [(swept if sum(places) % 2 else pytest.param)(*values) for places, values in cases]


def _verdict(layout, model, engine, batches):
    context = shared_context(layout)
    parallel = ds_tp.parallelize(tiny_model(**model), context, ds_tp.ParallelismConfig(**layout))
    reference = tiny_model(**model) if context.rank == 0 else None
    return ds_tp.verify(parallel, reference, context, deepspeed_config(**engine), batches, tolerance=1e-4)


def _verdict_on(backend, small_pieces, *arguments):
    with ExitStack() as stack:
        if small_pieces:
            stack.enter_context(mock.patch.multiple(splits, **SMALL_PIECES))
        if backend == "nccl":
            stack.enter_context(as_on_gpus(watch_reads=small_pieces))
        return _verdict(*arguments)


def verdict_of(
    layout, *, model=None, length=24, data=None, batches=None, steps=3, backend="gloo", small_pieces=False, **engine
):
    """With a `function` in place of `_verdict`, which may change its process, the ranks are fresh."""
    model, function = model or {}, engine.pop("function", None)
    rows = engine.get("micro", 2) * engine.get("accumulation", 2) * layout.get("dp", 1)
    vocab = (SHAPE | model)["vocab_size"]
    batches = batches or [random_samples(rows, length, seed, vocab, **(data or {})) for seed in range(steps)]
    if function:
        return run_ranks(world_of(layout), function, layout, model, engine, batches)[0]
    return SHARED.run(world_of(layout), _verdict_on, backend, small_pieces, layout, model, engine, batches)[0]


def assert_exact(layout, **options):
    verdict = verdict_of(layout, **options)
    assert verdict.passed, str(verdict)
