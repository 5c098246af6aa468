"""A linear recurrence across the cp ranks. A Ulysses group trades tokens for heads, and the ring passes the state.

A run of tokens turns the state S that enters it into M S + U, and adds R S to its outputs. One pass with no gradient
finds M, U and R for the tokens at the ranks' borders. After one exchange of M and U, every rank knows the state that
enters each of its runs, and scans them all in one call. Backward reuses M and R to find the gradient of the state that
leaves each run. So no rank waits for the one before it, and the messages do not grow with the length.

A delta rule takes one more scan to find them. In Mamba-2, M is just the summed decay, and U is one matmul.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_tp.comm import collectives
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.context_parallel.ulysses import ulysses_scan
from ds_tp.kernels.forms import precise
from ds_tp.kernels.scan import ScanInputs, Segments, decay_factor, scan
from ds_tp.sharding.ring import zigzag_chunks

Scan = Callable[..., tuple[Tensor, Any]]


def context_parallel_scan(inputs: ScanInputs, split: SequenceSplit, *, scale: float, normalizes: bool) -> Tensor:
    """Scan each document. The inputs hold this rank's tokens of all rows, end to end."""
    run_scan = partial(scan, scale=scale, normalizes=normalizes)
    summarise = partial(_summarise_decay, scale) if inputs.beta is None else partial(_summarise_delta_rule, run_scan)
    around_ring = partial(_ring_scan, split, run_scan, summarise)
    return ulysses_scan(inputs, split, around_ring) if split.ulysses_size > 1 else around_ring(inputs)


class _Run(NamedTuple):
    """Consecutive tokens of one row that one ring rank holds."""

    ring_rank: int
    slot: int  # its number among that rank's runs
    continues: bool  # its first token is in the same document as the token before it
    is_one_segment: bool


@dataclass(frozen=True)
class _Plan:
    """A segment is the part of a document that lies in one run.

    Attributes:
        runs: those of all ranks, in the order of their tokens. The other attributes name a run by its index here.
        entered: for each local run that a state enters, its first segment.
        left: for each local run that a state leaves, its last segment.
        borders: the local tokens of each of those segments.
    """

    segments: Segments
    runs: list[_Run]
    slots: int
    entered: dict[int, int]
    left: dict[int, int]
    borders: dict[int, slice]
    border_segments: Segments


def _plan(split: SequenceSplit, device: torch.device) -> _Plan:
    held = [_joined(zigzag_chunks(split.length, split.ring_size, rank)) for rank in range(split.ring_size)]
    spans = sorted((span.start, span.stop, rank, at) for rank, each in enumerate(held) for at, span in enumerate(each))
    runs, lengths, entered, left = list[_Run](), list[int](), dict[int, int](), dict[int, int]()
    for row, edges in enumerate(split.edges):
        for start, stop, rank, at in spans:
            inner = edges[bisect_right(edges, start) : bisect_left(edges, stop)]
            if rank == split.ring_rank:
                entered |= {} if start in edges else {len(runs): len(lengths)}
                lengths += [end - begin for begin, end in pairwise([start, *inner, stop])]
                left |= {} if stop in edges else {len(runs): len(lengths) - 1}
            runs.append(_Run(rank, 2 * row + at, start not in edges, not inner))
    starts = [*accumulate(lengths, initial=0)]
    borders = {
        segment: slice(*starts[segment : segment + 2]) for segment in sorted({*entered.values(), *left.values()})
    }
    border_segments = Segments(tuple(lengths[segment] for segment in borders), device)
    return _Plan(Segments(tuple(lengths), device), runs, 2 * len(split.edges), entered, left, borders, border_segments)


def _joined(chunks: list[range]) -> list[range]:
    """The two chunks in the middle of a row are neighbours."""
    return [range(chunks[0].start, chunks[-1].stop)] if chunks[0].stop == chunks[-1].start else chunks


def _ring_scan(split: SequenceSplit, run_scan: Scan, summarise: Callable[..., Any], inputs: ScanInputs) -> Tensor:
    plan = split.planned(_plan, inputs.v.device)
    if not any(run.continues for run in plan.runs):
        return run_scan(inputs, plan.segments)[0]
    with torch.no_grad(), torch.autocast(inputs.v.device.type, enabled=False):
        summaries = summarise(inputs, plan) if plan.borders else {}
        updates, transitions = _exchanged(summaries, inputs, plan, split)
        initial = _initial_states(updates, transitions, plan)
    output, final = run_scan(inputs, plan.segments, initial)
    responses = (each for segment in plan.entered.values() for each in summaries[segment].response)
    return _PassGradientBack.apply(output, final, split, plan, transitions, *responses)


class _Summary(NamedTuple):
    """What a segment does with the state that enters it.

    Attributes:
        final: U and M side by side, `[heads, key size, value size + key size]`. Mamba-2's M is its diagonal alone.
        response: R, as a tensor of `[tokens, heads or key heads, key size]`, and a factor of `[tokens, heads]` or None.
    """

    final: Tensor
    response: tuple[Tensor, Tensor | None]


def _summarise_delta_rule(run_scan: Scan, inputs: ScanInputs, plan: _Plan) -> dict[int, _Summary]:
    """From [0, identity], with zeros as the extra values, the scan ends at [U, M]. Its extra output is R."""
    (heads, values), keys = inputs.v.shape[1:], inputs.k.shape[-1]
    taken = ScanInputs(*(torch.cat([each[at] for at in plan.borders.values()]) for each in inputs if each is not None))
    start = inputs.log_decay.new_zeros(len(plan.borders), heads, keys, values + keys)
    start[..., values:].diagonal(dim1=2, dim2=3).fill_(1)
    output, finals = run_scan(taken._replace(v=F.pad(taken.v, (0, keys))), plan.border_segments, start)
    responses = output[..., values:].split(plan.border_segments.lengths)
    return {
        segment: _Summary(final, (response.contiguous() if segment in plan.entered.values() else response, None))
        for segment, final, response in zip(plan.borders, finals, responses, strict=True)
    }


def _summarise_decay(scale: float, inputs: ScanInputs, plan: _Plan) -> dict[int, _Summary]:
    def summary(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor) -> _Summary:
        from_start, to_end = decay_factor(log_decay.cumsum(0)), decay_factor(log_decay[1:].flip(0).cumsum(0).flip(0))
        update = _outer_sum(precise(k), v * F.pad(to_end, (0, 0, 0, 1), value=1)[..., None])
        transition = from_start[-1, :, None, None].expand(-1, k.shape[2], 1)
        return _Summary(torch.cat([update, transition], 2), (q, scale * from_start))

    return {segment: summary(*(each[at] for each in inputs[:4])) for segment, at in plan.borders.items()}


def _outer_sum(keys: Tensor, values: Tensor) -> Tensor:
    """The sum over the tokens of k v', `[heads, key size, value size]`. A key head may serve several heads."""
    return torch.einsum("tgk,tgrv->grkv", keys, values.unflatten(1, (keys.shape[1], -1))).flatten(0, 1)


def _exchanged(
    summaries: Mapping[int, _Summary], inputs: ScanInputs, plan: _Plan, split: SequenceSplit
) -> tuple[Tensor, Tensor]:
    """U and M of every run's last segment, as `[ring, slots, heads]` of matrices. Mamba-2's M is 1 x 1."""
    (heads, values), keys = inputs.v.shape[1:], inputs.k.shape[-1]
    size = 1 if inputs.beta is None else keys
    local = inputs.log_decay.new_zeros(plan.slots, heads, keys, values + size)
    for run, segment in plan.left.items():
        local[plan.runs[run].slot] = summaries[segment].final
    gathered = _around_ring(local, split)
    return gathered[..., :values], gathered[..., :size, values:].contiguous()


def _initial_states(updates: Tensor, transitions: Tensor, plan: _Plan) -> Tensor:
    leaving = _Chain(plan.runs, updates, transitions, step=-1)
    return _by_segment({segment: leaving[run - 1] for run, segment in plan.entered.items()}, plan, like=updates[0, 0])


class _PassGradientBack(torch.autograd.Function):
    """Returns the scan's output. In backward, it gives the final states their gradient from later ranks' outputs."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, final: Tensor, split: SequenceSplit, plan: _Plan, *maps: Any) -> Tensor:
        ctx.split, ctx.plan, ctx.state_shape = split, plan, final.shape[1:]
        ctx.save_for_backward(*maps)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, (transitions, *responses) = ctx.plan, ctx.saved_tensors
        runs = plan.runs
        direct = transitions.new_zeros(plan.slots, *ctx.state_shape)
        for (run, segment), response, factor in zip(plan.entered.items(), responses[::2], responses[1::2], strict=True):
            local = grad[plan.borders[segment]]
            local = local if factor is None else local * factor[..., None]
            direct[runs[run].slot] = _outer_sum(response.to(local.dtype), local)
        direct = _around_ring(direct, ctx.split)
        entering = _Chain(runs, direct, transitions.mT, step=1)
        grads = {segment: entering[run + 1] for run, segment in plan.left.items()}
        return grad, _by_segment(grads, plan, like=direct[0, 0]), *[None] * (3 + len(responses))


class _Chain(dict[int, Tensor]):
    """For each run, the state that leaves it (`step` -1) or the gradient that enters it (1), computed on demand.

    That is the run's term. If a document passes right through the run, its neighbour's is mapped and added.
    """

    def __init__(self, runs: list[_Run], terms: Tensor, maps: Tensor, step: int) -> None:
        self._runs, self._terms, self._maps, self._step = runs, terms, maps, step

    def __missing__(self, index: int) -> Tensor:
        runs, neighbour = self._runs, index + self._step
        at, later = runs[index][:2], max(index, neighbour)
        self[index] = self._terms[at]
        if runs[index].is_one_segment and later < len(runs) and runs[later].continues:
            add_mapped = torch.addcmul if self._maps.shape[-1] == 1 else torch.baddbmm
            self[index] = add_mapped(self[index], self._maps[at], self[neighbour])
        return self[index]


def _by_segment(states: Mapping[int, Tensor], plan: _Plan, like: Tensor) -> Tensor:
    """A state for every local segment, with zeros for those that are not given."""
    stacked = like.new_zeros(len(plan.segments.lengths), *like.shape)
    for segment, state in states.items():
        stacked[segment] = state
    return stacked


def _around_ring(tensor: Tensor, split: SequenceSplit) -> Tensor:
    """Stack the tensors of the ranks that have the same heads, in the order of the ring."""
    if split.ulysses_size == 1:
        return collectives.all_gather(tensor[None], split.pg)()
    sizes = [tensor.numel() * ((peer - split.pg.rank()) % split.ulysses_size == 0) for peer in range(split.pg.size())]
    copies = tensor.flatten().repeat(split.ring_size)
    return collectives.all_to_all(copies, sizes, sizes, split.pg)().view(split.ring_size, *tensor.shape)
