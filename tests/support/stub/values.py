"""Values for CUDA tensors over the stub driver, whose kernels do not run.

Each operator first runs its real CUDA host code, which checks the arguments and allocates the results. Then the CPU's
kernel fills them in, through CPU tensors that share their memory.
"""

import sys
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ds_tp.kernels.packed import PackedWeight
from tests.support.stub import cpu_kernels
from tests.support.stub.library import driver

CPU = torch.device("cpu")
# Besides views, these launch no kernel.
_HOST_ONLY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_", "is_set_to"}
_HOST_ONLY |= {"_local_scalar_dense", "_unsafe_view", "record_stream", "is_pinned", "_fused_sdp_choice"}
_HOST_ONLY |= {"_has_compatible_shallow_copy_type"}


def install():
    """For the rest of this thread's life, and for its backward passes."""
    from ds_tp.kernels import choice

    torch.backends.cudnn.enabled = False  # it has a CUDA runtime of its own, which finds no device
    torch.backends.cuda.enable_cudnn_sdp(False)
    sys.modules["fla"] = None  # its kernels are Triton's
    choice._compiler_problem = lambda device: None
    show = torch.Tensor.__repr__  # it turns the mode off, and DeepSpeed formats parameters as it starts
    torch.Tensor.__repr__ = lambda self, **options: show(self.detach().cpu() if self.is_cuda else self, **options)
    Values().__enter__()


class Values(TorchDispatchMode):
    supports_higher_order_operators = True  # FlexAttention's two

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or a process that does turn the compiler on would skip it

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the guard against that is slow

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if PackedWeight in types:  # it decodes itself, and calls the operator again
            return NotImplemented
        if operator.namespace == "higher_order":  # their eager form is Python, so it has no CUDA host code to run
            return _moved(operator(*tree_map_only(torch.Tensor, _alias, args)), args[0].device)
        if operator.namespace != "aten" or not (gpu := _gpu_among([*args, *kwargs.values()])):
            return operator(*args, **kwargs)
        if _is_composite(operator):  # only under inference mode; otherwise autograd has decomposed it
            with self:
                return operator.decompose(*args, **kwargs)
        if _is_host_only(operator):
            return operator(*args, **kwargs)
        seeded = _drawing_as(gpu, kwargs.get("generator")) if _is_random(operator) else nullcontext()
        if _is_sized_by_values(operator, args, kwargs):
            with seeded:
                values = _on_cpu(operator, args, kwargs)
            return args[0] if operator._schema.is_mutable else _moved(values, gpu)
        with _checking():
            results = operator(*args, **kwargs)
        with seeded:
            values = _on_cpu(operator, args, kwargs)
        if not operator._schema.is_mutable:
            _fill(results, values)
        return results


@cache
def _is_host_only(operator):
    return operator.is_view or torch.Tag.inplace_view in operator.tags or operator._opname in _HOST_ONLY


@cache
def _is_composite(operator):
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA")


@cache
def _is_random(operator):
    return torch.Tag.nondeterministic_seeded in operator.tags


def _is_sized_by_values(operator, args, kwargs):
    """The host code of these reads what a kernel wrote, so it cannot run."""
    if operator._opname in ("index", "index_put", "index_put_", "_index_put_impl_"):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return _reads_values(operator) and kwargs.get("output_size") is None


@cache
def _reads_values(operator):
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags))


def _devices(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield from _devices(value)
        elif isinstance(value, torch.Tensor | torch.device):
            yield value if isinstance(value, torch.device) else value.device


def _gpu_among(values):
    by_type = {device.type: device for device in _devices(values)}
    return None if "meta" in by_type else by_type.get("cuda")


@contextmanager
def _checking():
    driver().stub_set_checking(True)
    try:
        yield
    finally:
        driver().stub_set_checking(False)


@contextmanager
def _drawing_as(gpu, generator):
    """Seed the CPU's generator from the state of the GPU's, so that the same state gives the same draws."""
    if generator is None:
        generator = torch.cuda.default_generators[torch.cuda.current_device() if gpu.index is None else gpu.index]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**32)
        yield


def _on_cpu(operator, args, kwargs):
    options = {name: _alias(value) for name, value in kwargs.items() if name != "generator"}
    return cpu_kernels.REPLACED.get(operator, operator)(*_alias(args), **options)


def _alias(value):
    if isinstance(value, torch.Tensor) and value.is_cuda:
        memory = value.untyped_storage()
        same_memory = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), CPU, memory.nbytes())
        alias = torch.empty(0, dtype=value.dtype, device=CPU)
        return alias.set_(same_memory, value.storage_offset(), value.shape, value.stride())
    if isinstance(value, list | tuple):
        return [_alias(item) for item in value]
    return CPU if isinstance(value, torch.device) else value


def _moved(values, gpu):
    if isinstance(values, tuple):
        return tuple(_moved(value, gpu) for value in values)
    return values.contiguous().to(gpu) if isinstance(values, torch.Tensor) else values


def _fill(results, values):
    if isinstance(results, list | tuple):
        for result, value in zip(results, values, strict=True):
            _fill(result, value)
    elif isinstance(results, torch.Tensor) and values is not None and values.numel() and results.numel():
        _alias(results).copy_(values.reshape(results.shape))
