"""Dropless dispatch: sort the tokens by expert, send them out, run the experts, and bring the results back.

Each all-to-all travels in two pieces, a and b, beside the experts' matmuls:

    forward    links    out a | out b     | back a    | back b
               device         | experts a | experts b |
    backward   links    out a | out b     | back a    | back b
               device         | dgrad a   | dgrad b   | wgrads

A shared expert runs beside forward's "out", and beside backward's "back".
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.comm.collectives import AsyncTensor
from ds_tp.comm.meter import Call
from ds_tp.comm.topology import axis_of
from ds_tp.expert_parallel.experts import ExpertMLPs, WgradOperands
from ds_tp.expert_parallel.route import PIECES, Piece, Route, plan_route, sending_keys, slots_per_rank, unpack_indices
from ds_tp.kernels.grouped import add_biases
from ds_tp.kernels.permute import gather_rows, sort_copies
from ds_tp.tensor_parallel.functional import autocast_dtype


def run_experts(
    hidden_states: Tensor,
    choices: Tensor,
    weights: Tensor,
    experts: ExpertMLPs,
    pg: ProcessGroup,
    meanwhile: Callable[[], None] | None = None,
) -> Tensor:
    """For each token, the weighted sum of its chosen experts' outputs. `choices` and `weights` are `[tokens, top k]`.

    Rank i of `pg` holds the i-th range of the experts. `meanwhile` runs while the tokens travel, as does its backward.
    """
    meanwhile = meanwhile or (lambda: None)
    dtype, ranks = autocast_dtype(hidden_states) or experts.up.matrix.dtype, pg.size()
    experts = experts.to(dtype)
    keys = choices if ranks == 1 else sending_keys(choices, experts.local_count, ranks)
    permutation = sort_copies(keys, experts.local_count if ranks == 1 else ranks * slots_per_rank(experts.local_count))
    rows = permutation.permute(hidden_states.to(dtype))
    if ranks == 1:
        meanwhile()
        results = _LocalExperts.apply(experts, permutation.ends, rows, *experts.weights)
    else:
        table = collectives.all_gather(permutation.counts, pg)().view(ranks, PIECES, ranks, -1)
        route, indices = plan_route(read_counts(table), pg.rank(), experts.local_count, rows.device)
        exchange = _Exchange(route, pg)
        link = _Send.apply(exchange, rows)
        meanwhile()
        results = _RemoteExperts.apply(experts, exchange, indices, link, *experts.weights)
    return permutation.combine(results, weights, hidden_states.dtype)


def read_counts(table: Tensor) -> list:
    """Copies counts of rows, by sending rank first, to the host. This is the layer's one wait for the device."""
    return table.tolist()


class _LocalExperts(torch.autograd.Function):
    """Runs the experts on sorted rows, on a rank that holds all of them."""

    @staticmethod
    def forward(ctx: Any, experts: ExpertMLPs, ends: Tensor, rows: Tensor, *weights: Tensor | None) -> Tensor:
        inner, results = experts.forward(rows, ends)
        ctx.experts = experts.with_weights([None] * len(weights))  # or recomputation could not free them
        ctx.save_for_backward(ends, rows, inner, *weights)
        return results if experts.down.bias is None else add_biases(results, experts.down.bias, ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ends, rows, inner, *weights = ctx.saved_tensors
        experts = ctx.experts.with_weights(weights)
        operands = WgradOperands.allocate(rows, inner, grad, experts)
        inner_grad = experts.backward_to_inner(operands, slice(None), inner, ends)
        rows_grad = experts.up.dgrad(inner_grad, ends) if ctx.needs_input_grad[2] else None
        return None, None, rows_grad, *experts.wgrads(operands, ends, None, ctx.needs_input_grad[3:])


class _Exchange:
    """A layer's all-to-alls. Rows go out to their experts and come back, and in backward so do their gradients."""

    def __init__(self, route: Route, pg: ProcessGroup) -> None:
        self.route, self._pg = route, pg
        self._outward: list[AsyncTensor] = []
        self._returning: list[AsyncTensor] = []
        self._return: tuple[Call, Tensor] | None = None

    def send(self, rows: Tensor) -> None:
        """Launch all pieces of the sorted rows."""
        call = self._call(rows, [piece.sent for piece in self.route.pieces])
        self._outward = [
            collectives.all_to_all(rows[piece.sent_span], piece.sent, piece.received, self._pg, overlap=True, call=call)
            for piece in self.route.pieces
        ]

    def receive(self) -> Tensor:
        """Wait for the next piece."""
        return self._outward.pop(0)()

    def send_back(self, piece: Piece, rows: Tensor) -> None:
        if self._return is None:
            call = self._call(rows, [each.received for each in self.route.pieces])
            self._return = call, rows.new_empty(self.route.pieces[-1].sent_span.stop, rows.shape[1])
        call, out = self._return[0], self._return[1][piece.sent_span]
        self._returning.append(
            collectives.all_to_all(rows, piece.received, piece.sent, self._pg, overlap=True, call=call, out=out)
        )

    def receive_back(self) -> Tensor:
        """Wait for all pieces. They lie in the order in which they were sent out."""
        assert self._return is not None
        _, rows = self._return
        self.finish()
        return rows

    def finish(self) -> None:
        self._return = None
        while self._returning:
            self._returning.pop(0)()

    def _call(self, rows: Tensor, counts: list[list[int]]) -> Call:
        """The meter counts the pieces as one call."""
        leaving = sum(sum(each) - each[self._pg.rank()] for each in counts)
        return Call(axis_of(self._pg), "all_to_all", leaving * rows.shape[1] * rows.itemsize)


class _Send(torch.autograd.Function):
    """Launches the rows, and in backward waits for their gradients. Its result only links it to `_RemoteExperts`."""

    @staticmethod
    def forward(ctx: Any, exchange: _Exchange, rows: Tensor) -> Tensor:
        ctx.exchange = exchange
        exchange.send(rows)
        return rows.new_empty(0, rows.shape[1])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, Tensor]:
        return None, ctx.exchange.receive_back()


class _RemoteExperts(torch.autograd.Function):
    """Runs the local experts on the rows that arrive, and returns the results to the ranks that sent them."""

    @staticmethod
    def forward(
        ctx: Any, experts: ExpertMLPs, exchange: _Exchange, packed: Tensor, link: Tensor, *weights: Tensor | None
    ) -> Tensor:
        route = exchange.route
        _, indices = unpack_indices(packed, route, experts.local_count)
        rows, inners = link.new_empty(route.received, link.shape[1]), []
        for piece, (by_expert, by_sender, ends) in zip(route.pieces, indices, strict=True):
            inner, results = experts.forward(
                gather_rows(exchange.receive(), by_expert, rows[piece.received_span]), ends
            )
            exchange.send_back(piece, gather_rows(results, by_sender, None, experts.down.bias, ends))
            inners.append(inner)
        ctx.experts, ctx.exchange = experts.with_weights([None] * len(weights)), exchange
        ctx.save_for_backward(packed, rows, *inners, *weights)
        return exchange.receive_back()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        packed, rows, *saved = ctx.saved_tensors
        inners, experts, exchange = saved[:PIECES], ctx.experts.with_weights(saved[PIECES:]), ctx.exchange
        exchange.send(grad)
        Variable._execution_engine.queue_callback(exchange.finish)  # in case backward stops before `_Send`
        route, returns_gradients = exchange.route, ctx.needs_input_grad[3]
        all_ends, indices = unpack_indices(packed, route, experts.local_count)
        operands = WgradOperands.allocate(rows, inners[0], torch.empty_like(rows), experts)
        for piece, (by_expert, by_sender, ends), inner in zip(route.pieces, indices, inners, strict=True):
            gather_rows(exchange.receive(), by_expert, operands.result_grad[piece.received_span])
            inner_grad = experts.backward_to_inner(operands, piece.received_span, inner, ends)
            if returns_gradients:
                exchange.send_back(piece, gather_rows(experts.up.dgrad(inner_grad, ends), by_sender))
        wgrads = experts.wgrads(operands, all_ends, route.idle, ctx.needs_input_grad[4:])
        return None, None, None, rows[:0].clone() if returns_gradients else None, *wgrads
