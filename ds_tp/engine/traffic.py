"""Sending DeepSpeed's own collectives through the meter, which also names them when they fail."""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from deepspeed.comm import comm as deepspeed_comm
from deepspeed.runtime.pipe import schedule
from deepspeed.runtime.pipe.engine import PipelineEngine
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.comm.meter import Call, phase, ring_bytes
from ds_tp.comm.timing import Work
from ds_tp.comm.topology import Topology

# A method of DeepSpeed's backend: its operation, the parameter that holds the full tensor, and all its parameters.
METERED = {
    "all_reduce": ("all_reduce", "tensor", "tensor op group async_op"),
    "all_reduce_coalesced": ("all_reduce", "tensors", "tensors op group async_op"),
    "all_gather": ("all_gather", "tensor_list", "tensor_list tensor group async_op"),
    "all_gather_into_tensor": ("all_gather", "output_tensor", "output_tensor input_tensor group async_op"),
    "reduce_scatter": ("reduce_scatter", "input_list", "output input_list op group async_op"),
    "reduce_scatter_tensor": ("reduce_scatter", "input_tensor", "output_tensor input_tensor op group async_op"),
    "broadcast": ("broadcast", "tensor", "tensor src group async_op"),
    "reduce": ("reduce", "tensor", "tensor dst op group async_op"),
}
_BACKWARD_INSTRUCTIONS = (
    schedule.BackwardPass,
    schedule.SendGrad,
    schedule.RecvGrad,
    schedule.ReduceGrads,
    schedule.ReduceTiedGrads,
)


def meter_deepspeed(topology: Topology) -> None:
    """Wrap the methods of DeepSpeed's one backend object in the meter. A later topology replaces an earlier one."""
    backend = deepspeed_comm.cdb
    axis_of = cache(topology.axis_of_group)
    for name in METERED:
        setattr(backend, name, partial(_collective, name, axis_of, partial(getattr(type(backend), name), backend)))
    backend.send = partial(_point_to_point, True, partial(type(backend).send, backend))
    backend.recv = partial(_point_to_point, False, partial(type(backend).recv, backend))
    backend.batch_isend_irecv = partial(_batch, partial(type(backend).batch_isend_irecv, backend))
    # The pipeline asks for every subgroup of every axis in turn, and each would split the whole job again.
    backend.new_group = topology.new_group


def _collective(
    name: str, axis_of: Callable[[ProcessGroup], str], method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Work | None:
    operation, full_name, parameters = METERED[name]
    given = dict(zip(parameters.split(), args, strict=False)) | kwargs
    group, overlap = given.get("group") or dist.group.WORLD, given.get("async_op", False)
    assert group is not None
    if group.size() == 1:
        return method(*args, **kwargs)
    full = given[full_name]
    sums = given.get("op", deepspeed_comm.ReduceOp.SUM) == deepspeed_comm.ReduceOp.SUM
    if name == "reduce_scatter_tensor" and collectives.is_gloo(group) and sums and not overlap:
        collectives.reduce_scatter(full, group, out=given["output_tensor"])()  # ours sends half the bytes
        return None
    full_bytes = full.nbytes if isinstance(full, Tensor) else sum(part.nbytes for part in full)
    call = Call(axis_of(group), operation, ring_bytes(operation, full_bytes, group.size()))
    wait = call.transfer(lambda: _as_works(method(*args, **kwargs), overlap), overlap=overlap)
    return SimpleNamespace(wait=wait) if overlap else None


def _point_to_point(sends: bool, method: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> None:
    call = Call("pp", "send_recv", sends * tensor.nbytes, calls=sends)
    call.transfer(lambda: _as_works(method(tensor, *args, **kwargs), False), overlap=False)


def _batch(method: Callable[..., Any], operations: list[Any]) -> list[Work]:
    """Meter a batch of DualPipeV's sends and receives, which it waits for at once."""
    sent = [operation.tensor.nbytes for operation in operations if operation.op == "isend"]
    Call("pp", "send_recv", sum(sent), calls=len(sent)).transfer(lambda: method(operations), overlap=False)
    return []


def _as_works(result: Any, is_handle: bool) -> list[Work]:
    return [result] if is_handle else []


def mark_phases(engine: DeepSpeedEngine) -> None:
    """Tell the meter which phase the engine is in."""
    engine.backward = phase("backward")(engine.backward)
    engine._backward_epilogue = phase("backward")(engine._backward_epilogue)
    engine._take_model_step = phase("optimizer")(engine._take_model_step)
    if isinstance(engine, PipelineEngine):
        engine._aggregate_total_loss = phase("optimizer")(engine._aggregate_total_loss)
        engine._INSTRUCTION_MAP = {
            instruction: phase("backward")(run) if instruction in _BACKWARD_INSTRUCTIONS else run
            for instruction, run in engine._INSTRUCTION_MAP.items()
        }
