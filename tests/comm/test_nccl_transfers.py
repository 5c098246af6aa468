"""What the NCCL branches launch: how many transfers, and of which kind."""

from collections import Counter
from unittest import mock

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator

import ds_tp
from ds_tp.engine.backend import Backend
from ds_tp.engine.setup import initialize
from ds_tp.verification.reference import InMemorySource
from tests.support.nccl.checker import nccl_rules
from tests.support.ranks import SHARED, run_ranks
from tests.support.tiny import deepspeed_config, random_samples, shared_context, tiny_model
from tests.support.transfers import mlp_transfers


def test_an_mlp_launches_eight_native_collectives_at_any_tp():
    expected = {"all_gather": 5, "reduce_scatter": 3}
    assert run_ranks(1, mlp_transfers)[0] == {2: expected, 4: expected, 8: expected}


def _launched_by_attention(documents, window, modes):
    context = shared_context({"cp": 4})
    split = ds_tp.ContextParallelCollator(context, **modes)(random_samples(1, 32, documents=documents)).split
    q = torch.randn(1, 8, 4, 8, requires_grad=True)
    with nccl_rules() as checker:
        ds_tp.context_parallel_attention(q, q, q, split, window=window).sum().backward()
    return Counter(checker.launched)


@pytest.mark.parametrize(
    ("documents", "window", "hops"),
    [([32], None, 3), ([32], 5, 2), ([6, 26], 3, 2), ([6, 2, *[4] * 6], None, 1), ([4] * 8, None, 0)],
)
def test_the_ring_sends_nothing_for_a_hop_that_is_empty_on_all_ranks(documents, window, hops):
    expected = Counter(batch_isend_irecv=3 * hops)  # keys and values in each direction, and their gradients
    assert SHARED.run(4, _launched_by_attention, documents, window, {}) == [expected] * 4


def test_ulysses_takes_the_native_all_to_all():
    assert SHARED.run(4, _launched_by_attention, [32], None, {"cp_mode": "ulysses"})[0] == {"all_to_all_single": 4}


def _gathers_of_unfinished_weights():
    """A device on which a write of the weights is over only once it has been synchronised."""
    context, model = shared_context({"dp": 2}), tiny_model()
    weights, events = InMemorySource(tiny_model(seed=1).state_dict()), []

    def noting(owner, method, event):
        function = getattr(owner, method)
        return mock.patch.object(owner, method, lambda *a, **k: (events.append(event), function(*a, **k))[1])

    engine = initialize(ds_tp.parallelize(model, context), context, deepspeed_config(3, accumulation=1))
    with (
        noting(get_accelerator(), "synchronize", "synchronised"),
        noting(engine.optimizer, "_unflatten_partitioned_parameters", "written"),
        noting(PartitionedParameterCoordinator, "fetch_sub_module", "gathered"),
    ):
        Backend(engine).load_weights(weights)
        for _ in range(2):
            engine.backward(engine(**random_samples(2, 8)).loss)
            engine.step()
    return events


def test_zero_3_never_gathers_weights_that_are_still_being_written():
    events = SHARED.run(2, _gathers_of_unfinished_weights)[0]
    after_writes = [after for before, after in zip(events, [*events[1:], None], strict=True) if before == "written"]
    assert after_writes == ["synchronised"] * 3
    assert "gathered" in events
