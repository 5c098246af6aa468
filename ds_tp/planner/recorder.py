"""Recording one forward and backward pass on meta tensors, and charging its costs to the parts of the model."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from ds_tp.comm.collectives import async_result
from ds_tp.comm.meter import in_autograd
from ds_tp.comm.simulated import SimulatedGroup
from ds_tp.planner.parts import AttentionCall, Cost, Exchange, Part, ScanCall

aten = torch.ops.aten
_MATMULS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)


class Account(NamedTuple):
    part: Part
    work: Cost


class _Matmul(NamedTuple):
    flops: float
    result: UntypedStorage
    node: object


class Recorder(TorchDispatchMode):
    """Charges forward to the open account, and backward to the account in which its autograd node was made.

    Attributes:
        summed: for each parameter whose gradient is summed over tp, the number of ranks that sum it.
    """

    def __init__(self, tokens: int, first: Part) -> None:
        super().__init__()
        self.summed: dict[Tensor, int] = {}
        self._tokens, self._account = tokens, Account(first, first.local_tokens)
        self._accounts, self._first_nodes = [self._account], [0]
        self._savers: defaultdict[UntypedStorage, list[Account]] = defaultdict(list)
        self._in_flight = 0
        self._last_matmul: _Matmul | None = None
        self._gathered: dict[UntypedStorage, tuple[Exchange, object]] = {}

    @property
    def account(self) -> Account:
        if (node := torch._C._current_autograd_node()) is not None:
            self._account = self._account_of(node) or self._account
        return self._account

    def open(self, account: Account) -> None:
        self._account = account
        self._accounts.append(account)
        self._first_nodes.append(torch.autograd._get_sequence_nr())

    def run(self, forward: Callable[[], Tensor]) -> float:
        """Record `forward`, which returns the loss, and backward. Returns the saved bytes that parts share."""
        with self, self._saving():
            loss = forward()
        self._first_nodes.append(torch.autograd._get_sequence_nr())
        for node in _graph(loss.grad_fn):
            self._read(node)
        with self:
            loss.backward()
        return self._charge_saved()

    def launch(self, operation: str, full: Tensor) -> Callable[[], None]:
        """Record a collective, and return the function that waits for it."""
        node = torch._C._current_autograd_node()
        if not full.is_floating_point() or hasattr(node, "ranks"):  # a check of seeds, or one of `summed`
            return lambda: None
        exchanges = self.account.part.exchanges
        if not (self._in_flight and exchanges):
            exchanges.append(Exchange(in_autograd()))
        exchange, size, last = exchanges[-1], full.nbytes / self._tokens, self._last_matmul
        if operation == "all_reduce":
            exchange.all_reduces, exchange.all_reduced = exchange.all_reduces + 1, exchange.all_reduced + size
        else:
            exchange.gathers, exchange.gathered = exchange.gathers + 1, exchange.gathered + size
        if operation == "all_gather":
            self._gathered[full.untyped_storage()] = exchange, node
        elif last and last.result is full.untyped_storage() and last.node is node:
            exchange.cuttable_flops += last.flops
        self._in_flight += 1
        pending = [exchange]

        def wait() -> None:
            self._in_flight -= len(pending)
            pending.clear()

        return wait

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operation = kwargs or {}, func.overloadpacket
        # Meta tensors have no values. Code that looks at some gets zeros, and code that checks some is told yes.
        if args and isinstance(first := args[0], Tensor) and first.is_meta:
            if operation in (aten.allclose, aten.equal):
                return True
            if operation is aten._local_scalar_dense or kwargs.get("device") == torch.device("cpu"):
                return func(torch.zeros(first.shape, dtype=first.dtype), *args[1:], **kwargs)
        if operation is aten._grouped_mm:  # on meta tensors it takes only bf16
            left, right, ends = args[:3]
            self.account.work.flops += 2 * left.numel() * right.shape[-1] / self._tokens
            return left.new_empty(*ends.shape * (right.ndim == 2), len(left), right.shape[-1])
        result = func(*args, **kwargs)
        if operation in _MATMULS and result.is_meta:
            self._multiply(flop_registry[operation](*args, out_val=result) / self._tokens, args, result)
        return result

    def _multiply(self, flops: float, factors: Sequence[Tensor], result: Tensor) -> None:
        part, work = self.account
        work.flops += flops
        if self._in_flight and part.exchanges:
            part.exchanges[-1].beside_flops += flops
        if torch.is_grad_enabled():  # the model's own matmul, which is never cut
            return
        node = torch._C._current_autograd_node()
        self._last_matmul = _Matmul(flops, result.untyped_storage(), node)
        exchange, launched_in = self._gathered.pop(factors[0].untyped_storage(), (None, None))
        if exchange and launched_in is node:
            exchange.cuttable_flops += flops

    @contextmanager
    def _saving(self) -> Iterator[None]:
        def pack(tensor: Tensor) -> Tensor:
            if not (isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)):
                self._savers[tensor.untyped_storage()].append(self._account)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            yield

    def _account_of(self, node: Any) -> Account | None:
        """The account in which the node was made, or None if backward itself made it."""
        index = bisect_right(self._first_nodes, node._sequence_nr()) - 1
        return self._accounts[index] if index < len(self._accounts) else None

    def _read(self, node: Any) -> None:
        """Record those autograd functions of ours whose work is not proportional to the tokens."""
        if (account := self._account_of(node)) is None:
            return
        if node.name() == "_SumGradientsBackward":
            self.summed |= {source.variable: len(node.ranks) for source, _ in node.next_functions if source}
        elif node.name() == "_SummedLossBackward":
            account.part.chunks_loss = True
            if (weight_grad := node.saved_tensors[-1]) is not None:
                account.part.fixed_saved += weight_grad.nbytes
                del self._savers[weight_grad.untyped_storage()]
        elif node.name() == "_RingAttentionBackward":
            q, k, v = node.saved_tensors[:3]
            uses = Counter(tensor.untyped_storage() for tensor in (q, k, v))
            alone = sum(storage.nbytes() for storage, count in uses.items() if len(self._savers[storage]) == count)
            call = AttentionCall(q.shape[2], k.shape[2], q.shape[3], node.ring.window, alone / self._tokens)
            account.part.attention.append(call)
        elif node.name() == "_SelectedAttentionBackward":  # It scores all pairs, and sends what a ring does.
            q, k, v = node.saved_tensors[:3]
            head_dim = (k.shape[3] + v.shape[3]) // 2
            account.part.attention.append(AttentionCall(q.shape[2], k.shape[2], head_dim, None, 0, may_be_kept=False))
            gathered = (k.numel() + v.numel()) * (2 * k.itemsize + 4) / self._tokens  # and their gradients' fp32 sums
            account.part.all_tokens.largest_saved = gathered
        elif node.name() == "_RecomputedScanBackward":
            _, k, v, *gates = (tensor for tensor in node.saved_tensors if tensor is not None)
            (key_heads, keys), (heads, values) = k.shape[1:], v.shape[1:]
            gate_count, transition_size = sum(gate[0].numel() for gate in gates), keys if len(gates) > 1 else 1
            account.part.scans.append(ScanCall(heads, key_heads, keys, values, gate_count, transition_size))
        elif node.name() == "_ConvolutionBackward":
            tokens, _, weight, _ = node.saved_tensors
            account.part.fixed_halo += tokens[0].nbytes * (weight.shape[1] - 1)

    def _charge_saved(self) -> float:
        shared = 0.0
        for storage, accounts in self._savers.items():
            size, work = storage.nbytes() / self._tokens, accounts[0].work
            if len({account.part for account in accounts}) > 1:
                shared += size
            else:
                work.saved, work.largest_saved = work.saved + size, max(work.largest_saved, size)
        return shared


class RecordingGroup(SimulatedGroup):
    """One rank of a tp group whose other ranks do not exist."""

    recorder: Recorder

    def all_reduce(self, tensor: Tensor) -> Callable[[], Tensor]:
        return self._launch("all_reduce", tensor, tensor)

    def all_gather(self, shard: Tensor) -> Callable[[], Tensor]:
        full = shard.new_empty(self.size() * len(shard), *shard.shape[1:])
        return self._launch("all_gather", full, full)

    def reduce_scatter(self, shard: Tensor, full: Tensor) -> Callable[[], Tensor]:
        return self._launch("reduce_scatter", full, shard)

    def send_recv(self, outgoing: Sequence[Any], incoming: Sequence[Any]) -> Callable[[], None]:
        return lambda: None  # Over tp, only the gradients of `Recorder.summed` travel this way.

    def _launch(self, operation: str, full: Tensor, result: Tensor) -> Callable[[], Tensor]:
        return async_result(self.recorder.launch(operation, full), result)


def _graph(root: Any) -> set[Any]:
    nodes, unvisited = {root}, [root]
    while unvisited:
        found = {source for source, _ in unvisited.pop().next_functions if source} - nodes
        nodes |= found
        unvisited += found
    return nodes
