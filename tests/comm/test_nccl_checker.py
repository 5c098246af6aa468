"""The checker catches a planted fault of each kind."""

from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ds_tp.comm import collectives
from ds_tp.comm.collectives import P2PBuffer
from tests.support.nccl import checker
from tests.support.nccl.checker import Violation, nccl_rules
from tests.support.parity import _verdict_on, verdict_of
from tests.support.ranks import SHARED, run_ranks
from tests.support.tiny import shared_context


def two_collectives_swapped(pg, tensor):
    for collective in (collectives.all_reduce, collectives.all_gather)[:: 1 - 2 * pg.rank()]:
        collective(tensor, pg)()


def groups_made_in_another_order(pg, _):
    dist.new_group([pg.rank()])


def read_before_the_wait(pg, tensor):
    collectives.all_reduce(tensor, pg, overlap=True)
    tensor[2:].sum()


def sent_before_it_has_arrived(pg, tensor):
    collectives.all_reduce(tensor, pg, overlap=True)
    collectives.all_gather(tensor, pg)


def written_during_the_send(pg, tensor):
    pending = collectives.all_gather(tensor, pg, overlap=True)
    tensor[0] += 1
    pending()


def never_waited_for(pg, tensor):
    collectives.reduce_scatter(tensor, pg, overlap=True)


def with_a_tag(pg, tensor):
    (dist.send if pg.rank() else dist.recv)(tensor, 1 - pg.rank(), pg, tag=7)


def not_contiguous(pg, tensor):
    collectives.send_recv([P2PBuffer(tensor[::2], 1 - pg.rank())], [P2PBuffer(torch.empty(2), 1 - pg.rank())], pg)


def uneven_gather(pg, tensor):
    collectives.all_gather(tensor[pg.rank() :], pg)


def uneven_all_to_all(pg, tensor):
    collectives.all_to_all(tensor, [1, 3], [2, 2], pg)


def uneven_send(pg, tensor):
    collectives.send_recv([P2PBuffer(tensor, 1 - pg.rank())], [P2PBuffer(torch.empty(5), 1 - pg.rank())], pg)


FAULTS = {
    two_collectives_swapped: "order differs",
    groups_made_in_another_order: "order that differs",
    read_before_the_wait: "aten.sum.* before its wait",
    sent_before_it_has_arrived: "before its wait",
    written_during_the_send: "written during the transfer",
    never_waited_for: "Nobody waited for reduce_scatter",
    with_a_tag: "has a tag",
    not_contiguous: "not contiguous",
    uneven_gather: "uneven sizes",
    uneven_all_to_all: "uneven sizes",
    uneven_send: "uneven sizes",
}


def _caught(fault, message):
    pg = shared_context({"tp": 2}).tp_pg
    with pytest.raises(Violation, match=message), nccl_rules():
        fault(pg, torch.ones(4))


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_planted_fault_is_caught_on_every_rank(fault):
    SHARED.run(2, _caught, fault, FAULTS[fault])


def _deadlock(on_two_groups):
    shared_context({"tp": 2})
    groups = [dist.new_group() for _ in range(2)]
    checker.PATIENCE = timedelta(seconds=0.5)
    with pytest.raises(Violation, match="wait for each other"), nccl_rules():
        if on_two_groups:
            collectives.all_reduce(torch.ones(1), groups[dist.get_rank()], overlap=True)
        else:  # as gloo's own branch does: the receive first, and in no batch with its send
            dist.irecv(torch.ones(1), 1 - dist.get_rank(), groups[dist.get_rank()])


@pytest.mark.parametrize("on_two_groups", [True, False])
def test_an_order_that_only_gloo_survives_is_caught(on_two_groups):
    run_ranks(2, _deadlock, on_two_groups)


def _with_a_wait_left_out(watch_reads, *arguments):
    def impatient(tensor, pg, **options):
        late.append(all_reduce(tensor, pg, **options))
        return (lambda: tensor) if options.get("overlap") else late[-1]

    all_reduce, late = collectives.all_reduce, []
    with mock.patch.object(collectives, "all_reduce", impatient):
        try:
            return _verdict_on("nccl", watch_reads, *arguments)
        except Violation as violation:
            return str(violation)


@pytest.mark.parametrize(("watch_reads", "message"), [(True, "before its wait"), (False, "Nobody waited")])
def test_a_wait_left_out_of_a_layer_fails_its_parity_case(watch_reads, message):
    assert message in verdict_of({"tp": 2}, steps=1, function=partial(_with_a_wait_left_out, watch_reads))
