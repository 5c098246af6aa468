"""The memory that rank 0 of a job takes for whole steps, with DeepSpeed's engine. It needs `--no-values`."""

import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from typing import NamedTuple
from unittest import mock

import torch

import ds_tp
from ds_tp.engine.backend import Backend
from ds_tp.engine.mpu import context_of
from ds_tp.engine.optimizers import Fragment
from ds_tp.kernels import choice
from ds_tp.models import activations
from ds_tp.models.stage import stage_of
from tests.support.stub import counting
from tests.support.stub.host_memory import without_host_values


class Peaks(NamedTuple):
    """In bytes. The peaks are since the process began, so they include building the engine."""

    allocated: int
    reserved: int  # with what the allocator caches, which it never has to give back here
    pinned: int  # on the host
    between_steps: int  # allocated after the last step


def measure(config, documents=1):
    """Take two steps, the second with the optimizer's state, in a new process, whose allocator has cached nothing."""
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=_print_to_stderr) as pool:
        return pool.submit(_take_two_steps, config, documents).result()


def _take_two_steps(config, documents=1):
    config = config.resolved()
    if config.parallelism.chunks_per_rank > 1:
        raise ValueError("Under DualPipeV, rank 0 learns shapes from other ranks, and there are none. Measure 1F1B.")
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed would repeat one for its collectives
    counting.prepare()
    activations.available_host_bytes = lambda: 2 * 10**12  # a node of H100s'; what is offloaded takes no memory here
    choice.configure(compile=config.train.compile, deterministic=config.train.deterministic)
    with counting.joined_as_rank_0(config.parallelism), counting.answers_in_place_of_values():
        context = context_of(config)
        model, weights = ds_tp.open_model(config.model.model_copy(update={"init": "random"}))
        model = ds_tp.parallelize(model, context, config.parallelism, seq_len=config.data.seq_len)
        stage_of(model).head._is_fitted = True  # the first micro-batch's check reads values
        with without_host_values(), _scalars_read_as_zero(), mock.patch.object(Fragment, "fill", lambda *_: None):
            engine = ds_tp.initialize(model, context, config.deepspeed, weights=weights, no_decay=config.train.no_decay)
            backend, sample = Backend(engine), counting.packed_sample(config.data.seq_len, documents)
            for _ in range(2):
                backend.train_step({name: row.repeat(backend.samples_per_step, 1) for name, row in sample.items()})
                assert engine.was_step_applied()
        return Peaks(
            allocated=torch.cuda.max_memory_allocated(),
            reserved=torch.cuda.max_memory_reserved(),
            pinned=torch.cuda.host_memory_stats()["allocated_bytes.peak"],
            between_steps=torch.cuda.memory_allocated(),
        )


@contextmanager
def _scalars_read_as_zero():
    """No kernel has written the gradient norm or the overflow flag, and a stray NaN would skip the step."""

    def zero(scalar):
        return torch.tensor(0, dtype=scalar.dtype).item()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_local_scalar_dense", zero, "CUDA", allow_override=True)
        yield


def _print_to_stderr():
    """DeepSpeed's messages would break the caller's table."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
