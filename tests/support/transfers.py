"""The transfers that one MLP block launches on NCCL. Meta tensors and torch's fake group need no GPU."""

from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import ds_tp
from ds_tp.comm.meter import Call


def mlp_transfers():
    """Forward and backward, at Llama-3-8B's sizes and 8,192 tokens, by tp and operation."""
    counts = {}
    for tp in (2, 4, 8):
        dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=0, world_size=tp)
        mlp = ds_tp.TensorParallelMLP(4096, 14336, dist.group.WORLD, "reduce_scatter", device="meta")
        with mock.patch.object(Call, "transfer", autospec=True, side_effect=Call.transfer) as transfer:
            mlp(torch.empty(8192 // tp, 4096, device="meta", requires_grad=True)).sum().backward()
        counts[tp] = dict(Counter(launch.args[0].name.split()[0] for launch in transfer.call_args_list))
        dist.destroy_process_group()
    return counts
