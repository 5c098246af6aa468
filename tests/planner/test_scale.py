"""One rank of a 70B model on 1,024 ranks: meta tensors, torch's fake process group, and the real layers."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import ds_tp
from ds_tp.comm.topology import Topology
from ds_tp.models.objective import LazyLogits, MicroBatch
from ds_tp.models.stage import stage_of
from ds_tp.planner.job import Layout, Workload
from ds_tp.planner.memory import memory
from ds_tp.planner.traffic import traffic
from ds_tp.training.metrics.memory import ActivationMeter
from tests.support.plans import LLAMA_70B, config_for
from tests.support.ranks import run_ranks


def _one_micro_batch(config):
    layout, device = config.parallelism, torch.device("meta")
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=0, world_size=layout.world_size)
    topology = Topology(tp=layout.tp, pp=1, dp=layout.dp, cp=layout.cp, device=device, timeout=timedelta(minutes=1))
    model = ds_tp.parallelize(ds_tp.open_model(config.model)[0], topology, layout).to(device, torch.bfloat16)
    batch = stage_of(model).collate({"input_ids": torch.zeros(1, config.data.seq_len, dtype=torch.long)})
    with ds_tp.Meter(device) as meter, ActivationMeter() as activations:
        model(MicroBatch(batch, LazyLogits.local_loss_sum)).backward()
    sent = {axis: sum(cost.bytes for key, cost in meter.costs.items() if key.axis == axis) for axis in ("tp", "cp")}
    return sent, activations.peak_bytes, sum(parameter.nbytes for parameter in model.parameters())


def test_one_rank_of_70b_on_1024():
    modes = {"tp_mode": "reduce_scatter", "cp_mode": "hybrid", "ulysses_size": 2}
    config = config_for(LLAMA_70B, 32768, 16, tp=16, cp=4, dp=16, **modes)
    ((sent, activations, weights),) = run_ranks(1, _one_micro_batch, config)
    job, layout = Workload.of(config), Layout.of(config)
    one, two = (traffic(job, layout._replace(accumulation=count)) for count in (1, 2))  # no optimizer ran here
    assert (two.tp - one.tp, two.cp - one.cp) == (sent["tp"], sent["cp"])
    assert memory(job, layout).activations == pytest.approx(activations, rel=0.1)
    assert memory(job, layout).weights == weights
