"""What one micro-batch asks of the GPU, forward and backward, at a real model's widths. It needs `--no-values`."""

import gc
from collections import Counter
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils
from triton.runtime.autotuner import Autotuner

import ds_tp
from ds_tp.comm.meter import Call
from ds_tp.comm.topology import Topology
from ds_tp.engine.allocate import allocate
from ds_tp.expert_parallel import dispatch
from ds_tp.hf.empty import empty_model, parameter_dtypes
from ds_tp.kernels import choice
from ds_tp.models.stage import stage_of
from ds_tp.sharding.splits import even_split
from tests.support.stub.library import counts

GPU = torch.device("cuda", 0)
_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "_grouped_mm"}


class Job(NamedTuple):
    model: dict  # the config's fields
    length: int = 8192
    documents: int = 1
    layout: dict = {}  # noqa: RUF012 (it is never changed)
    lora: dict | None = None


class Figures(NamedTuple):
    launches: float  # kernels and cuBLAS calls
    waits: float  # of the host for the device
    transfers: float  # NCCL's launches
    exposed_all_to_alls: float  # of which no piece had a matmul between its launch and its wait
    unfused_bytes: float  # read and written by operators that are not matmuls, attention or compiled
    fp32_flops: float  # of matmuls with fp32 factors
    peak_bytes: float  # of the allocator, above the weights and their gradients


def by_part(count, job):
    """The figures of one layer, and of all that is outside the layers, from models of 2 and 4 layers."""
    two, four = (np.array(count(job, layers)) for layers in (2, 4))
    layer = (four - two) / 2
    parts = {"layer": layer, "ends": two - 2 * layer, "two layers": two, "four layers": four}
    return {name: Figures(*values.tolist()) for name, values in parts.items()}


def count_ours(job, layers):
    """Of rank 0, in bf16 and `reduce_scatter` mode, without DeepSpeed."""
    layout = ds_tp.ParallelismConfig(**job.layout, tp_mode="reduce_scatter")
    with rank_0_of(layout) as topology, answers_in_place_of_values():
        stage = stage_of(ds_tp.parallelize(_with_lora(empty_model(_config(job, layers)), job), topology, layout))
        for parameter in stage.model.parameters():
            torch.utils.swap_tensors(parameter, _on_meta(parameter))
        allocate(parameter_dtypes(stage.model, torch.bfloat16), GPU)
        stage.model.to(GPU).train()
        stage.head._is_fitted = True  # the first micro-batch's check reads values
        samples = packed_sample(job.length, job.documents)

        def micro_batch():
            logits = stage.run(stage.collate(samples), None, stage.chunks[0])
            (logits.local_loss_sum() + logits.weighted_balancing()).backward()

        return _count(micro_batch)


def count_stock(job, layers):
    """Of untouched transformers, with the whole model and the whole row on one GPU."""
    config = _config(job, layers)
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None  # SDPA leaves the cap out
    with torch.device(GPU):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=attention)
    model = _with_lora(model, job).train()
    samples = {name: rows.to(GPU) for name, rows in packed_sample(job.length, job.documents).items()}
    find_documents = masking_utils.find_packed_sequence_indices

    def find_on_host(position_ids):  # it waits once, as the original does
        found = find_documents(position_ids.cpu())
        return None if found is None else found.to(GPU, non_blocking=True)

    with mock.patch.object(masking_utils, "find_packed_sequence_indices", find_on_host):
        return _count(lambda: model(**samples, labels=samples["input_ids"], use_cache=False).loss.backward())


@contextmanager
def joined_as_rank_0(layout):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=layout.world_size, device_id=GPU)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def rank_0_of(layout):
    sizes = {"tp": layout.tp, "pp": layout.pp, "dp": layout.dp or 1, "cp": layout.cp, "ep": layout.ep}
    with joined_as_rank_0(layout):
        yield Topology(**sizes, device=GPU, timeout=timedelta(minutes=10))


def prepare():
    """Call it before any model is imported."""
    torch.backends.cudnn.enabled = False  # it has a CUDA runtime of its own, which finds no device
    torch.backends.cuda.enable_cudnn_sdp(False)
    choice._compiler_problem = lambda device: None  # it reads a value
    # There is nothing to time, so each kernel is built in its first configuration alone.
    torch._inductor.config.triton.autotune_pointwise = False
    Autotuner.prune_configs = lambda self, _arguments: self.configs[:1]


def _config(job, layers):
    return AutoConfig.for_model(**job.model, num_hidden_layers=layers, max_position_embeddings=job.length)


def _with_lora(model, job):
    if job.lora is None:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(**job.lora))


def _on_meta(parameter):
    twin = torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)
    vars(twin).update(vars(parameter))
    return twin


def packed_sample(length, documents):
    cuts = np.sort(np.random.default_rng(0).choice(np.arange(1, length), documents - 1, replace=False))
    positions = torch.cat([torch.arange(size) for size in np.diff([0, *cuts, length])])[None]
    return {"input_ids": torch.ones_like(positions), "position_ids": positions}


@contextmanager
def answers_in_place_of_values():
    """The other ranks agree with this one, and all experts get the same load."""
    sort_copies, routed = dispatch.sort_copies, 0

    def counted_sort(keys, *args):
        nonlocal routed
        routed = keys.numel()
        return sort_copies(keys, *args)

    def even_counts(table):
        table.cpu()  # the wait
        loads = torch.tensor([len(rows) for rows in even_split(routed, table[0].numel())])
        return loads.view(table.shape[1:]).expand(table.shape).tolist()

    def echo(gathered, local, *_):
        gathered[:] = [local] * len(gathered)

    with (
        mock.patch.object(dispatch, "sort_copies", counted_sort),
        mock.patch.object(dispatch, "read_counts", even_counts),
        mock.patch.object(dist, "all_gather_object", echo),
        mock.patch.object(Topology, "all_equal", return_value=True),
    ):
        yield


def _count(micro_batch):
    gc.collect()
    for _ in range(2):  # these compile the kernels and allocate the gradients
        micro_batch()
    torch.cuda.reset_peak_memory_stats()
    held, before = torch.cuda.memory_allocated(), counts()
    micro_batch()
    after, peak = counts(), torch.cuda.max_memory_allocated() - held
    # In a pass of its own, since autograd allocates differently under a dispatch mode.
    with Operators() as operators:
        micro_batch()
    return Figures(
        launches=after.kernels + after.matmuls - before.kernels - before.matmuls,
        waits=after.waits - before.waits,
        transfers=after.transfers - before.transfers,
        exposed_all_to_alls=operators.exposed("all_to_all"),
        unfused_bytes=operators.unfused_bytes.total(),
        fp32_flops=operators.fp32_flops,
        peak_bytes=peak,
    )


class Operators(TorchDispatchMode):
    """Watches the operators that run outside compiled kernels, and the collectives between them."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.unfused_bytes = Counter()  # by operator
        self._is_overlapped = {}  # for each call of a collective
        self.matmuls = self.fp32_flops = 0
        self._patches = ExitStack()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def exposed(self, operation):
        return sum(call.name.startswith(operation) and not found for call, found in self._is_overlapped.items())

    def __enter__(self):
        transfer = Call.transfer

        def watched_transfer(call, launch, *, overlap):
            wait, at_launch = transfer(call, launch, overlap=overlap), [self.matmuls] * overlap
            self._is_overlapped.setdefault(call, False)

            def watched_wait():
                if at_launch:  # only the first wait counts
                    self._is_overlapped[call] |= self.matmuls > at_launch.pop()
                wait()

            return watched_wait

        self._patches.enter_context(mock.patch.object(Call, "transfer", watched_transfer))
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **(kwargs or {}))
        if operator.namespace != "aten" or operator.is_view:
            return results
        name = operator._opname.rstrip("_")
        if name in _MATMULS:
            right = args[2 if "add" in name else 1]
            self.matmuls += 1
            self.fp32_flops += (right.dtype == torch.float32) * 2 * results.numel() * right.shape[-2]
        elif not any(word in name for word in ("attention", "empty", "view", "embedding")):
            tensors = [each for each in tree_leaves((args, results)) if isinstance(each, torch.Tensor) and each.is_cuda]
            self.unfused_bytes[name] += sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)
        return results
