"""The stub shows the faults that it is there for, none of which a run on CPUs would."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ds_tp.context_parallel import collator
from tests.gpu import cases
from tests.support.ranks import run_ranks
from tests.support.tiny import shared_context


def _parity_with_the_batch_left_on_the_host():
    with mock.patch.object(collator, "to_device", lambda tensor, _device: tensor):
        cases.parity(None, cases.TINY, {}, 0, {})


def test_a_planted_device_mismatch_fails_its_case():
    with pytest.raises(AssertionError, match="Expected all tensors to be on the same device"):
        run_ranks(1, _parity_with_the_batch_left_on_the_host)


def _sum_of_uneven_sizes():
    context = shared_context({"dp": 2})
    dist.all_reduce(torch.ones(1 + context.rank, device=context.device))


def test_ranks_that_disagree_on_a_collective_fail():
    with pytest.raises(AssertionError, match="ncclInvalidUsage"):
        run_ranks(2, _sum_of_uneven_sizes)
