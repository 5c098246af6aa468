"""An adapter for each of DeepSpeed's optimizer wrappers: where it keeps the fp32 weights, and what it gets wrong."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from torch import Tensor, nn
from torch.optim import Optimizer

from ds_tp.comm import collectives
from ds_tp.comm.topology import Topology
from ds_tp.engine.experts import data_group_of, ep_of
from ds_tp.engine.precision import accumulate_in_grad
from ds_tp.errors import UserError
from ds_tp.sharding.placement import Box, Section, local_box, placement_of, sections_of
from ds_tp.sharding.source import TensorSource
from ds_tp.sharding.splits import even_split, overlap


@dataclass(frozen=True)
class Fragment:
    """A range of the elements of one parameter's tp shard, at `offset` in the fp32 `master_buffer`."""

    name: str
    shape: tuple[int, ...]  # of the full parameter
    sections: list[Section]  # of the tp shard
    elements: range
    owned: range  # the elements that this rank, and no other, saves
    master_buffer: Tensor
    offset: int
    trained: bool

    def pieces(self, like_master: Tensor, elements: range) -> Iterator[tuple[Box, Tensor]]:
        """Yield views of the master buffer, or of state with its layout, each with its box in the full parameter."""
        flat, start = like_master.detach().view(-1), self.offset + elements.start - self.elements.start
        for box in local_box(self.sections).cut(elements):
            values = flat[start : start + box.size].view(box.shape)
            for section in self.sections:
                if (part := box.intersect(section.local)).size:
                    yield section.to_full(part), values[part.within(box)]
            start += box.size

    def fill(self, like_master: Tensor, source: TensorSource) -> None:
        for box, piece in self.pieces(like_master, self.elements):
            piece.copy_(source.read(self.name, self.shape, box))


class _Master(NamedTuple):
    buffer: Tensor
    offset: int = 0
    partition: range | None = None  # this data rank's elements, padding included; None if each holds them all


class OptimizerAdapter:
    def __init__(self, engine: DeepSpeedEngine, topology: Topology) -> None:
        self._engine, self._wrapper, self._topology = engine, engine.optimizer, topology

    @property
    def optimizer(self) -> Optimizer:
        return self._wrapper.optimizer

    def patch(self) -> None:
        """Correct the wrapper's faults, once."""

    def release_weights(self) -> None:
        """Drop any gathered weights, before the fp32 weights are overwritten."""

    def update_weights(self) -> None:
        """Copy the fp32 weights to those that the model computes with."""

    def fragment(self, name: str, parameter: Tensor) -> Fragment:
        """This rank's fragment of a parameter. It is empty if the parameter lies in other ranks' partitions."""
        shape, sections = sections_of(parameter, getattr(parameter, "ds_shape", None))  # ZeRO-3 takes the data away
        master, data_pg = self._master(parameter), data_group_of(parameter, self._topology)
        elements = range(local_box(sections).size)
        if master.partition is None:
            owned = even_split(len(elements), data_pg.size())[data_pg.rank()]
        else:
            owned = elements = overlap(master.partition, elements)
        owned = owned if is_counted_here(parameter, self._topology) else range(0)
        return Fragment(name, shape, sections, elements, owned, master.buffer, master.offset, parameter.requires_grad)

    def _master(self, parameter: Any) -> _Master:
        return _Master(parameter)


class _Fp32(OptimizerAdapter):
    """fp32 without ZeRO, where DeepSpeed uses no wrapper."""

    @property
    def optimizer(self) -> Optimizer:
        return self._wrapper

    def patch(self) -> None:
        """Replace DeepSpeed's clip, which counts tied weights twice, omits later stages' norms, and applies NaN."""
        self._engine.clip_fp32_gradients = lambda: None
        parameters, limit = list(self._engine.module.parameters()), self._engine.gradient_clipping()
        self.optimizer.register_step_pre_hook(partial(clip_gradients, parameters, self._topology, limit))


class _Bf16(OptimizerAdapter):
    """bf16 without ZeRO, where each trained parameter has a full fp32 copy."""

    @cached_property
    def _masters(self) -> dict[Any, Tensor]:
        return dict(zip(chain(*self._wrapper.fp16_groups), chain(*self._wrapper.fp32_groups), strict=True))

    def patch(self) -> None:
        """Undo the step that the wrapper takes while it is built, and accumulate gradients in fp32."""
        self.optimizer.state.clear()
        for parameter, master in self._masters.items():
            master.detach().copy_(parameter.detach())
        accumulate_in_grad(self._engine, list(self._masters))
        if experts := list(filter(ep_of, self._masters)):
            self._count_experts(experts)

    def _count_experts(self, experts: list[Any]) -> None:
        """Add the experts to the gradient norm, from which the wrapper leaves them out."""
        wrapper, step, clip = self._wrapper, self._wrapper.step, self._wrapper.unscale_and_clip_grads
        wrapper.overflow_checker.has_moe_params = False  # it would take the groups of the largest ep ever used

        def counted_step(closure: None = None) -> Any:
            if not math.isfinite(square := float(square_of_experts(experts, self._topology))):
                return wrapper._skip_invalid_grad_norm()

            def clip_all(dense_norm: float) -> Any:
                wrapper._global_grad_norm = math.sqrt(dense_norm**2 + square)
                return clip(wrapper._global_grad_norm)

            wrapper.unscale_and_clip_grads = clip_all
            return step(closure)

        wrapper.step = counted_step

    def update_weights(self) -> None:
        for parameter, master in self._masters.items():
            parameter.copy_(master)

    def _master(self, parameter: Any) -> _Master:
        return _Master(self._masters.get(parameter, parameter))


class _Fp32Accumulation(OptimizerAdapter):
    """`BF16_Optimizer`. As in ZeRO-1, each group lies in one flat buffer, partitioned over the data ranks."""

    def patch(self) -> None:
        """Make it count and clip the gradient of a weight that only other data ranks have used."""
        wrapper, step = self._wrapper, self._wrapper.step

        def step_with_every_gradient(closure: None = None) -> Any:
            wrapper.fp32_groups_has_gradients = [[True] * len(group) for group in wrapper.bf16_groups]
            return step(closure)

        wrapper.step = step_with_every_gradient

    def update_weights(self) -> None:
        self._wrapper.update_lp_params()

    def _master(self, parameter: Any) -> _Master:
        if not hasattr(parameter, "_hp_mapping"):  # frozen
            return _Master(parameter)
        if (mapping := parameter._hp_mapping) is None:
            return _Master(parameter, 0, range(0))
        (buffer,) = self.optimizer.param_groups[mapping.param_group_index]["params"]
        address = mapping.lp_fragment_address
        return _Master(buffer, mapping.hp_fragment_address.start, range(address.start, address.start + address.numel))


class _Zero1And2(OptimizerAdapter):
    @cached_property
    def _offsets(self) -> dict[Any, tuple[int, int]]:
        """Each parameter's group, and its start in that group's flat buffer.

        DeepSpeed's `_hp_mapping` has them too, but in the order from before `round_robin_gradients`.
        """
        groups = zip(self._wrapper.round_robin_bit16_groups, self._wrapper.round_robin_bit16_offsets, strict=True)
        return {
            parameter: (number, start)
            for number, group in enumerate(groups)
            for parameter, start in zip(*group, strict=True)
        }

    def patch(self) -> None:
        """Give the fp32 weights 16-bit gradients too, since a bucket holds only one dtype."""
        for parameter in self._offsets:
            if parameter.dtype != self._wrapper.dtype:
                parameter.grad_dtype = self._wrapper.dtype

    def update_weights(self) -> None:
        self._wrapper.update_lp_params()

    def _master(self, parameter: Any) -> _Master:
        if parameter not in self._offsets:  # frozen
            return _Master(parameter)
        group, start = self._offsets[parameter]
        buffer = self._wrapper.single_partition_of_fp32_groups[group]
        first = data_group_of(parameter, self._topology).rank() * len(buffer) - start  # as an element of the parameter
        return _Master(buffer, max(-first, 0), range(max(first, 0), max(first + len(buffer), 0)))


class _Zero3(OptimizerAdapter):
    """ZeRO-3. It gathers on a stream that never waits for writes to the weights, so each write is synchronised."""

    def patch(self) -> None:
        get_accelerator().synchronize()  # the first partitioning
        step = self._wrapper.step

        def finished_step(closure: None = None) -> Any:
            result = step(closure)
            get_accelerator().synchronize()
            return result

        self._wrapper.step = finished_step

    def release_weights(self) -> None:
        self._wrapper._partition_all_parameters()

    def update_weights(self) -> None:
        for group in range(len(self._wrapper.fp16_groups)):
            self._wrapper._reassign_or_swap_out_partitioned_parameters(group)
        get_accelerator().synchronize()

    def _master(self, parameter: Any) -> _Master:
        size, rank = parameter.partition_numel(), data_group_of(parameter, self._topology).rank()
        partition = range(rank * size, (rank + 1) * size)
        if not parameter.requires_grad:
            return _Master(parameter.ds_tensor, 0, partition)
        group, offset, _ = self._wrapper.grad_position[self._wrapper.get_param_id(parameter)]
        return _Master(self._wrapper.fp32_partitioned_groups_flat[group], offset, partition)


def adapter_of(engine: DeepSpeedEngine, topology: Topology) -> OptimizerAdapter:
    wrapper = engine.optimizer
    if isinstance(wrapper, FP16_Optimizer):
        raise UserError("FusedAdam in bf16 needs ZeRO stage 1 or higher.")
    if wrapper is engine.basic_optimizer:
        return _Fp32(engine, topology)
    if isinstance(wrapper, FP16_UnfusedOptimizer):
        return _Bf16(engine, topology)
    if isinstance(wrapper, BF16_Optimizer):
        return _Fp32Accumulation(engine, topology)
    return (_Zero3 if isinstance(wrapper, DeepSpeedZeroOptimizer_Stage3) else _Zero1And2)(engine, topology)


def is_counted_here(parameter: Tensor, topology: Topology) -> bool:
    """Whether this rank is the one, among a shard's replicas over tp and pp, that counts and saves it."""
    shard = placement_of(parameter)
    is_owner = topology.tp_rank == 0 if shard is None else shard.owner
    return is_owner and not getattr(parameter, "ds_pipe_replicated", False)


def clip_gradients(
    parameters: Sequence[nn.Parameter], topology: Topology, limit: float, optimizer: Any, *_: object
) -> None:
    """Clip the gradients before an fp32 step without ZeRO, and skip the step if their norm is not finite."""
    grads = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    counted = [grad for each, grad in grads.items() if is_counted_here(each, topology) and not ep_of(each)]
    square = _sum_of_squares(counted, topology.device)
    if experts := [parameter for parameter in parameters if ep_of(parameter)]:
        square += square_of_experts(experts, topology) * (topology.tp_rank == 0)
    norm = collectives.all_reduce(square, topology.mp_pg)().sqrt()
    optimizer._global_grad_norm = norm  # where the engine looks for it
    divisor = ((norm + 1e-6) / limit).clamp(min=1) if limit > 0 else None
    if all(group.get("fused") for group in optimizer.param_groups):
        # As for torch's gradient scaler: the fused kernel divides, or skips the step, with no wait on the host.
        optimizer.grad_scale, optimizer.found_inf = divisor, norm.isfinite().logical_not().float()
        if _awaits_first_state(optimizer) and not norm.isfinite():
            optimizer.zero_grad(set_to_none=True)  # SGD would allocate its momentum, and skip filling it
    elif not norm.isfinite():
        optimizer.zero_grad(set_to_none=True)
    elif divisor is not None and grads:
        torch._foreach_div_(list(grads.values()), divisor)


def square_of_experts(experts: Sequence[nn.Parameter], topology: Topology) -> Tensor:
    """The squared gradient norm of all this stage's experts."""
    square = _sum_of_squares([each.grad for each in experts if each.grad is not None], topology.device)
    return collectives.all_reduce(square, topology.expert_groups(ep_of(experts[0])).ep_pg)()


def _awaits_first_state(optimizer: Any) -> bool:
    """Whether a group is yet to get its state. A tower's gets it only with the first image."""
    groups = (group for group in optimizer.param_groups if group.get("momentum") != 0)
    stepped = ([each for each in group["params"] if each.grad is not None] for group in groups)
    return any(weights and not any(map(optimizer.state.get, weights)) for weights in stepped)


def _sum_of_squares(tensors: list[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), device=device)
    if device.type == "cpu":  # torch's CPU norm loses three digits on a large embedding
        return torch.stack([torch.dot(flat, flat) for flat in (each.flatten().float() for each in tensors)]).sum()
    return torch.stack(torch._foreach_norm(tensors, dtype=torch.float32)).square().sum()
