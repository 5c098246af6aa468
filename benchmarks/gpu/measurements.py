"""Each measurement runs in a process of its own, and returns its figures."""

import math
import time
from datetime import timedelta
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM

import ds_tp
from benchmarks.memory import held_for_backward
from ds_tp.comm import collectives
from ds_tp.comm.topology import Topology
from ds_tp.kernels import choice
from ds_tp.models.measure import shape_of
from ds_tp.models.objective import LazyLogits, MicroBatch
from ds_tp.models.stage import stage_of
from ds_tp.training.metrics.communication import communication
from ds_tp.training.metrics.step import known_peak_tflops
from tests.support.transfers import mlp_transfers

_fake_reduce_scatter = collectives._reduce_scatter


class Workload(NamedTuple):
    fields: dict
    length: int
    accumulation: int
    rounds: int
    model_type: str = "llama"

    def part(self, share):
        """Fewer layers, and a vocabulary cut in proportion, so that the head keeps its share of the work."""
        cut = {name: self.fields[name] // share for name in ("num_hidden_layers", "vocab_size")}
        return self._replace(fields=self.fields | cut)

    def model(self, device):
        torch.manual_seed(0)
        config = AutoConfig.for_model(
            self.model_type, **self.fields, max_position_embeddings=self.length, use_cache=False
        )
        with torch.device(device):
            return AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", dtype=torch.bfloat16)

    def tokens(self, rows):
        return torch.randint(self.fields["vocab_size"], (rows, self.length), generator=torch.Generator().manual_seed(0))


def _fields(hidden, mlp, layers, heads, vocab):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocab}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": 8}


LLAMA_3_8B = Workload(_fields(4096, 14336, 32, 32, 128256), length=8192, accumulation=8, rounds=5)
TINY = Workload(_fields(64, 128, 4, 8, 256), length=32, accumulation=2, rounds=1)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_QWEN3_30B = _fields(2048, 6144, 48, 32, 151936) | _EXPERTS | {"num_key_value_heads": 4, "head_dim": 128}
QWEN3_30B_A3B = LLAMA_3_8B._replace(fields=_QWEN3_30B, model_type="qwen3_moe")
_TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_hidden_layers": 16}
TINY_MIXTURE = TINY._replace(fields=TINY.fields | _TINY_EXPERTS, model_type="qwen3_moe")


def whole_engine(folder, workload, contestant):
    """Steps of ZeRO-1 and AdamW in bf16, by `stock` transformers, by `ours`, or by ours with `plain` kernels."""
    context = ds_tp.ParallelContext(1, 1, 1)
    device, model, rows = context.device, workload.model(context.device), workload.tokens(workload.accumulation)
    choice.configure(compile=False if contestant == "plain" else None)
    settings = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": workload.accumulation}
    settings |= {"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}}
    engine = ds_tp.initialize(model if contestant == "stock" else ds_tp.parallelize(model, context), context, settings)

    def stock_step():
        losses = []
        for row in rows.to(device).split(1):
            loss = engine(input_ids=row, labels=row).loss
            engine.backward(loss)
            engine.step()
            losses.append(loss.detach())
        return float(torch.stack(losses).mean())

    def our_step():
        with ds_tp.Meter(device):
            return float(ds_tp.train_step(engine, {"input_ids": rows}).loss)

    step = stock_step if contestant == "stock" else our_step
    losses = [step(), step()]
    seconds = median(_seconds(step, device) for _ in range(workload.rounds))
    figures = _speed(model, rows, seconds, device) | {"losses": losses, "held_bytes": held_for_backward(step)}
    row = rows[:1].to(device)
    _profile(lambda: engine.backward(engine(input_ids=row, labels=row).loss), folder)
    return figures


def one_rank_of(folder, workload, tp):
    """Forward and backward of one tp rank. Its collectives go to torch's fake group, so they are local copies."""
    device = torch.device("cuda", 0)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=tp)
    topology = Topology(tp=tp, pp=1, dp=1, cp=1, device=device, timeout=timedelta(minutes=1))
    model = ds_tp.parallelize(workload.model(device), topology, tp_mode="reduce_scatter")
    rows = workload.tokens(workload.accumulation)
    collectives._reduce_scatter = _own_term

    def bare(rows=rows):
        for row in rows.split(1):
            loss = model(MicroBatch(stage_of(model).collate({"input_ids": row}), LazyLogits.local_loss_sum))
            loss.backward()
        model.zero_grad()
        return float(loss.detach())

    def metered():
        with ds_tp.Meter(device) as meter:
            bare()
        communication(meter.costs, device)

    assert math.isfinite(bare())
    turns = [(bare, metered)[:: (-1) ** turn] for turn in range(2 * workload.rounds)]
    pairs = [{step: _seconds(step, device) for step in order} for order in turns]
    ratios = sorted(pair[metered] / pair[bare] for pair in pairs)
    _profile(lambda: bare(rows[:1]), folder)
    figures = _speed(model, rows, median(pair[bare] for pair in pairs), device, tp)
    return figures | {"metered_over_bare": median(ratios), "range": [ratios[0], ratios[-1]]}


def transfers(_folder):
    return {tp: sum(counts.values()) for tp, counts in mlp_transfers().items()}


def _own_term(shard, whole, **options):
    """Before torch 2.13 the fake group writes nothing here, and matmuls on stale memory run at another speed."""
    shard.copy_(whole[: len(shard)])
    return _fake_reduce_scatter(shard, whole, **options)


def _seconds(step, device):
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    step()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def _speed(model, rows, seconds, device, ranks=1):
    shape, peak = shape_of(model.config), known_peak_tflops(device, bf16=True)
    tflops = rows.numel() * shape.training_flops(rows.shape[1]) / ranks / seconds / 1e12
    return {
        "kernels": choice.describe(device, torch.bfloat16, shape.head_dim),
        "tokens_per_second": rows.numel() / seconds,
        "tflops": tflops,
        "mfu": peak and tflops / peak,
    }


def _profile(step, folder):
    """Of one micro-batch: reading the events of a whole step takes minutes."""
    with torch.profiler.profile() as profile:
        step()
    profile.export_chrome_trace(str(folder / "trace.json.gz"))
    averages = profile.key_averages()
    # Where the profiler may not read the card, it has only the host's times.
    order = "self_device_time_total" if any(each.self_device_time_total for each in averages) else "self_cpu_time_total"
    (folder / "profile.txt").write_text(averages.table(sort_by=order, row_limit=50))
