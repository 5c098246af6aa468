"""What a save sends through the first rank."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ds_tp
from ds_tp.checkpoint import gathering
from ds_tp.engine.backend import Backend
from tests.support.nccl.checker import nccl_rules
from tests.support.ranks import SHARED
from tests.support.tiny import deepspeed_config, describe, shared_context, tiny_model

FIELDS = {"hidden_size": 128, "intermediate_size": 200, "attention_bias": True}
BUFFER_BYTES = 10_000


class _Traffic(TorchDispatchMode):
    """The bytes of all the tensors that each collective is given."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            self.calls.append(sum(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)))
        return func(*args, **(kwargs or {}))


def _save(layout, zero, folder):
    context, full = shared_context(layout), tiny_model(**FIELDS).bfloat16().state_dict()
    model = ds_tp.parallelize(tiny_model(**FIELDS), context, ds_tp.ParallelismConfig(**layout))
    settings = deepspeed_config(zero, optimizer={"type": "AdamW"})
    engine = ds_tp.initialize(model, context, settings)
    with mock.patch.object(gathering, "_BUFFER_BYTES", BUFFER_BYTES):
        for watcher in (nccl_rules(), gathered := _Traffic()):
            with watcher:
                weights = gathering.gather_weights(Backend(engine), full)
            torch.testing.assert_close(weights, full if context.rank == 0 else {}, rtol=0, atol=0)
    with _Traffic() as saved:
        ds_tp.save_checkpoint(engine, folder / "checkpoint")
    return sum(weight.nbytes for weight in full.values()), gathered.calls, saved.calls


@pytest.mark.parametrize(("layout", "zero"), [({"dp": 4}, 1), ({"tp": 2, "dp": 2}, 3)], ids=describe)
def test_gathering_moves_the_model_once_in_small_pieces_and_a_checkpoint_moves_no_weights(layout, zero, tmp_path):
    model_bytes, gathered, saved = SHARED.run(4, _save, layout, zero, tmp_path)[0]
    *pieces, _counts = gathered
    assert sum(pieces) == model_bytes
    assert max(gathered) <= BUFFER_BYTES
    assert 0 < sum(saved) < model_bytes / 4  # the manifest's entries, most of it the random state
