"""NCCL's rules, enforced on gloo, so that the NCCL branches run with values on a CPU.

Every operation is over before its launch returns, so code that cannot hang here cannot hang on one stream per
communicator. But its result is delivered only by `wait()`, and until then the buffer holds garbage.
"""

import inspect
import json
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from deepspeed.comm import comm as deepspeed_comm
from torch.distributed import distributed_c10d as c10d
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ds_tp.comm import collectives
from ds_tp.kernels.packed import PackedWeight
from tests.support.nccl.side_channel import all_gather_json

# The parameters that each collective sends from, and receives into.
BUFFERS = {
    "all_reduce": ("tensor", "tensor"),
    "reduce": ("tensor", "tensor"),
    "broadcast": ("tensor", "tensor"),
    "all_gather": ("tensor", "tensor_list"),
    "all_gather_into_tensor": ("input_tensor", "output_tensor"),
    "all_gather_single": ("input_tensor", "output_tensor"),
    "reduce_scatter": ("input_list", "output"),
    "reduce_scatter_tensor": ("input", "output"),
    "reduce_scatter_single": ("input", "output"),
    "all_to_all_single": ("input", "output"),
    "barrier": (None, None),
}
NAMES = [name for name in (*BUFFERS, "batch_isend_irecv", "isend", "irecv", "new_group") if hasattr(dist, name)]
TORCH = {name: getattr(dist, name) for name in NAMES}
SIGNATURES = {name: inspect.signature(function) for name, function in TORCH.items()}
HEADER_BYTES = 256
PATIENCE = timedelta(seconds=100)


class Violation(AssertionError):
    pass


class Transfer:
    """A work whose result lies in copies of its buffers until it is waited for."""

    def __init__(self, checker, name, sent, received, results):
        self.name, self.received = name, received
        self._checker, self._results = checker, results
        for tensor in received:
            _bytes(tensor).fill_(0xFF)  # NaN in every float format
        self._watched = [(tensor, _bytes(tensor).clone()) for tensor in (*sent, *received)]
        checker.under_way.append(self)

    def wait(self, timeout=None):
        if self in self._checker.under_way:
            self._checker.under_way.remove(self)
            with self._checker.paused():
                if not all(torch.equal(_bytes(tensor), before) for tensor, before in self._watched):
                    raise Violation(f"A buffer of {self.name} was written during the transfer.")
                for tensor, result in zip(self.received, self._results, strict=True):
                    tensor.data.copy_(result)
            self.received = self._results = self._watched = ()
        return True


class Checker(TorchDispatchMode):
    """Stands between the callers and torch.distributed, and sees every operator, to catch one that reads too early."""

    def __init__(self):
        super().__init__()
        self.under_way, self.launched = [], []
        self._is_paused = False

    @classmethod
    def ignore_compile_internals(cls):
        return True  # a compiled kernel that reads too early gets the garbage

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if PackedWeight in types:  # it reads its blocks, which is what must be checked
            return NotImplemented
        if self.under_way and not (self._is_paused or function.is_view):
            self._check_use(function, [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)])
        return function(*args, **(kwargs or {}))

    @contextmanager
    def paused(self):
        was_paused, self._is_paused = self._is_paused, True
        try:
            with torch.no_grad(), torch._C._DisableTorchDispatch():
                yield
        except (RuntimeError, TimeoutError) as error:
            if "timed out" not in str(error).lower():
                raise
            raise Violation("The ranks wait for each other: their order differs.") from error
        finally:
            self._is_paused = was_paused

    def call(self, name, *args, **kwargs):
        if self._is_paused:
            return TORCH[name](*args, **kwargs)
        given = SIGNATURES[name].bind(*args, **kwargs)
        given.apply_defaults()
        with self.paused():
            if name == "new_group":
                return self._new_group(given.arguments)
            self.launched.append(name)
            if name in BUFFERS:
                return self._collective(name, given.arguments)
            if name == "batch_isend_irecv":
                ops = given.arguments["p2p_op_list"]
                return [self._batch([(op.op is dist.isend, op.tensor, op.peer, op.group, op.tag) for op in ops])]
            return self._batch([_unbatched(name, **given.arguments)])

    def _check_use(self, user, tensors):
        for transfer in self.under_way:
            if any(_overlap(tensor, buffer) for tensor in tensors for buffer in transfer.received):
                raise Violation(f"{user} uses the buffer of {transfer.name} before its wait.")

    def _check_buffers(self, name, tensors):
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise Violation(f"{name} was given a tensor that is not contiguous.")
        self._check_use(name, tensors)

    def _new_group(self, arguments):
        ranks = list(arguments["ranks"] or ())
        by_rank = [] if arguments["use_local_synchronization"] else all_gather_json(ranks, None, PATIENCE)
        if any(other != ranks for other in by_rank):
            raise Violation("The ranks make their groups in an order that differs.")
        return TORCH["new_group"](**arguments)

    def _collective(self, name, arguments):
        group, (source, target) = arguments["group"], BUFFERS[name]
        sent, received = (tree_leaves(arguments.get(key, [])) for key in (source, target))
        self._check_buffers(name, sent + received)
        options = [str(arguments.get(key)) for key in ("op", "src", "dst", "group_src", "group_dst")]
        kind = [name, *{str(tensor.dtype) for tensor in sent}, *options]
        by_rank = all_gather_json([kind, _sizes(name, arguments, sent, received)], group, PATIENCE)
        kinds, sizes = zip(*by_rank, strict=True)
        if any(other != kind for other in kinds):
            raise Violation(f"The ranks' order differs: they are at {kinds}.")
        # What each rank sends to each must be what that one expects from it.
        if [outgoing for outgoing, _ in sizes] != [*map(list, zip(*(incoming for _, incoming in sizes), strict=True))]:
            raise Violation(f"{name} has uneven sizes: the ranks send and expect {sizes}.")
        if not arguments["async_op"]:
            return TORCH[name](**arguments)
        copies = {key: _cloned(arguments[key]) for key in {source, target} if key}
        TORCH[name](**arguments | copies | {"async_op": False})
        return Transfer(self, name, sent, received, tree_leaves(copies.get(target, [])))

    def _batch(self, ops):
        if any(tag for *_, tag in ops):
            raise Violation("A send or a receive has a tag, which NCCL ignores.")
        self._check_buffers("send_recv", [tensor for _, tensor, *_ in ops])
        expected = [_header([str(tensor.dtype), tensor.numel()]) for _, tensor, *_ in ops]
        headers, copies = _cloned(expected), [tensor.clone() for _, tensor, *_ in ops]
        _exchange(ops, headers)
        if not all(map(torch.equal, headers, expected)):
            raise Violation("A send and its receive have uneven sizes, or their order differs.")
        _exchange(ops, copies)
        sent, received = ([op[1] for op in ops if op[0] == sends] for sends in (True, False))
        results = [copy for copy, op in zip(copies, ops, strict=True) if not op[0]]
        return Transfer(self, "send_recv", sent, received, results)


@contextmanager
def nccl_rules(*, watch_reads=True):
    """Inside, ds_tp takes its NCCL branches, and a broken rule raises `Violation`. All ranks must enter it.

    Watching reads doubles the time. Without it, one that comes too early shows only by the NaN that it spreads.
    """
    checker = Checker()
    checked = {name: partial(checker.call, name) for name in NAMES}
    gather, scatter = checked["all_gather_into_tensor"], checked["reduce_scatter_tensor"]
    with ExitStack() as stack:
        for namespace in (dist, c10d):
            stack.enter_context(mock.patch.multiple(namespace, **checked))
        stack.enter_context(
            mock.patch.multiple(
                collectives, is_gloo=lambda pg: False, all_gather_single=gather, _reduce_scatter=scatter
            )
        )
        _bind_deepspeed()
        try:
            with checker if watch_reads else nullcontext():
                yield checker
        finally:
            stack.close()
            _bind_deepspeed()
    if checker.under_way:
        raise Violation(f"Nobody waited for {checker.under_way[0].name}.")


def _bind_deepspeed():
    if backend := deepspeed_comm.cdb:
        backend.all_gather_function = dist.all_gather_into_tensor
        backend.reduce_scatter_function = dist.reduce_scatter_tensor


def _sizes(name, arguments, sent, received):
    """The elements that this rank sends to each rank, and those that it expects from each."""
    ranks = dist.get_world_size(arguments["group"])

    def spread(tensors, is_divided, splits=None):
        elements = sum(tensor.numel() for tensor in tensors)
        if splits:
            return [elements * split // max(1, sum(splits)) for split in splits]
        if len(tensors) > 1:
            return [tensor.numel() for tensor in tensors]
        return [elements / ranks if is_divided else elements] * ranks

    return (
        spread(sent, name.startswith(("reduce_scatter", "all_to_all")), arguments.get("input_split_sizes")),
        spread(received, name.startswith(("all_gather", "all_to_all")), arguments.get("output_split_sizes")),
    )


def _unbatched(name, tensor, group, tag, **peers):
    peer, group_peer = peers.values()
    return name == "isend", tensor, peer if group_peer is None else dist.get_global_rank(group, group_peer), group, tag


def _exchange(ops, tensors):
    works = [
        TORCH["isend" if sends else "irecv"](tensor, peer, group)
        for (sends, _, peer, group, _), tensor in zip(ops, tensors, strict=True)
    ]
    for work in works:
        work.wait(PATIENCE)


def _header(value):
    return torch.frombuffer(bytearray(json.dumps(value).encode().ljust(HEADER_BYTES)), dtype=torch.uint8)


def _cloned(tensors):
    return [tensor.clone() for tensor in tensors] if isinstance(tensors, list) else tensors.clone()


def _bytes(tensor):
    return tensor.data.view(-1).view(torch.uint8)


def _overlap(tensor, buffer):
    """Whether the stretch of memory that a tensor spans meets a contiguous buffer."""
    if not (tensor.numel() and buffer.numel()):
        return False
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return buffer.data_ptr() - extent * tensor.itemsize < tensor.data_ptr() < buffer.data_ptr() + buffer.nbytes
