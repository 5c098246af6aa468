"""The communicators that start-up makes. Every rank of the job must join each split."""

import warnings

import torch
import torch.distributed as dist

import ds_tp
from ds_tp.comm.topology import axis_of
from tests.support.ranks import run_ranks
from tests.support.stub.library import counts
from tests.support.tiny import context_for, deepspeed_config, tiny_model


def _splits_of_a_pipeline():
    context = context_for({"pp": 2, "dp": 2})
    of_the_context = counts().splits
    model = ds_tp.parallelize(tiny_model(tie_word_embeddings=True), context)
    ds_tp.initialize(model, context, deepspeed_config())
    return of_the_context, counts().splits - of_the_context, [axis_of(pg) for pg in (context.dp_cp_pg, context.pp_pg)]


def test_deepspeed_s_pipeline_takes_our_groups():
    """Ours are dp, pp and each rank alone. DeepSpeed adds the whole job; its tied ends are the pp group."""
    assert run_ranks(4, _splits_of_a_pipeline) == [(3, 1, ["dp", "pp"])] * 4


def _sums_after_a_group_of_the_script_s_own():
    context_for({"dp": 4})  # joins the job
    dist.new_group([0, 1])
    with warnings.catch_warnings(action="error"):
        context = context_for({"tp": 2, "dp": 2})
    sums = [torch.tensor(context.rank, device=context.device) for _ in range(2)]
    for total, pg in zip(sums, (context.tp_pg, context.dp_pg), strict=True):
        dist.all_reduce(total, group=pg)
    priorities = [
        pg._get_backend(context.device).options.is_high_priority_stream for pg in (context.tp_pg, context.dp_pg)
    ]
    return context.tp_pg.group_name, context.dp_pg.group_name, [int(total) for total in sums], priorities


def test_ranks_agree_on_our_groups_after_a_script_has_made_its_own():
    tp_names, dp_names, sums, priorities = zip(*run_ranks(4, _sums_after_a_group_of_the_script_s_own), strict=True)
    assert (tp_names[0::2], dp_names[:2]) == (tp_names[1::2], dp_names[2:])
    assert sums == ([1, 2], [1, 4], [5, 2], [5, 4])
    assert set(map(tuple, priorities)) == {(True, False)}
