"""Dropless dispatch: sort the tokens by expert, send them out, run the experts, and bring the results back."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm import collectives
from ds_tp.comm.collectives import AsyncTensor
from ds_tp.expert_parallel.experts import ExpertMLPs
from ds_tp.tensor_parallel.in_flight import launch


def run_experts(
    hidden_states: Tensor,
    choices: Tensor,
    weights: Tensor,
    experts: ExpertMLPs,
    pg: ProcessGroup,
    meanwhile: Callable[[], None] | None = None,
) -> Tensor:
    """For each token, the weighted sum of its chosen experts' outputs. `choices` and `weights` are `[tokens, top k]`.

    Rank i of `pg` holds the i-th run of the experts. `meanwhile` runs while the tokens travel, as does its backward.
    """
    meanwhile = meanwhile or (lambda: None)
    counts = count_choices(choices, len(experts.up) * pg.size())
    by_expert = _Order(choices.flatten())
    rows = by_expert.sort(hidden_states, copies=choices.shape[1])
    if pg.size() == 1:
        meanwhile()
        results = experts(rows, counts)
    else:
        results = _on_their_ranks(rows, counts, experts, pg, meanwhile)
    terms = by_expert.unsort(results).unflatten(0, choices.shape) * weights.unsqueeze(-1)
    return terms.sum(1).to(hidden_states.dtype)


def count_choices(choices: Tensor, experts: int, is_counted: Tensor | None = None) -> Tensor:
    """How many tokens chose each expert. Unlike `bincount`, it does not wait for the device."""
    ones = torch.ones_like(choices) if is_counted is None else is_counted.to(choices.dtype)[:, None].expand_as(choices)
    return choices.new_zeros(experts).scatter_add_(0, choices.flatten(), ones.flatten())


def read_counts(table: Tensor) -> list:
    """Copies counts of rows, by sending rank first, to the host. This is the layer's one wait for the device."""
    return table.tolist()


def _on_their_ranks(
    rows: Tensor, counts: Tensor, experts: ExpertMLPs, pg: ProcessGroup, meanwhile: Callable[[], None]
) -> Tensor:
    ranks, own = pg.size(), len(experts.up)
    table = collectives.all_gather(counts, pg)().view(ranks, ranks, own)  # by sender, receiver and expert
    arriving = table[:, pg.rank()]
    sizes = read_counts(table.sum(2))
    sent, received = sizes[pg.rank()], [row[pg.rank()] for row in sizes]

    outward = _all_to_all(rows, sent, received, pg)
    owners = torch.arange(own, device=rows.device).repeat(ranks)
    by_expert = _Order(owners.repeat_interleave(arriving.flatten(), output_size=sum(received)))
    meanwhile()
    results = experts(by_expert.sort(outward()), arriving.sum(0))
    return _all_to_all(by_expert.unsort(results), received, sent, pg)()


class _Order:
    """The stable order of some keys. Backward is a gather too, so no gradient is added up atomically."""

    def __init__(self, keys: Tensor) -> None:
        self._order = keys.argsort(stable=True)
        places = torch.arange(len(keys), device=keys.device)
        self._inverse = torch.empty_like(places).scatter_(0, self._order, places)

    def sort(self, rows: Tensor, copies: int = 1) -> Tensor:
        """Each row has so many neighbouring keys."""
        return _Permute.apply(rows, self._order // copies, self._inverse, copies)

    def unsort(self, rows: Tensor) -> Tensor:
        return _Permute.apply(rows, self._inverse, self._order, 1)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.copies = copies
        ctx.save_for_backward(inverse)
        return rows.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        terms = grad.index_select(0, *ctx.saved_tensors)
        return terms.unflatten(0, (-1, ctx.copies)).sum(1) if ctx.copies > 1 else terms, None, None, None


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], pg: ProcessGroup) -> AsyncTensor:
    there = partial(collectives.all_to_all, sent=sent, received=received, pg=pg, overlap=True)
    return launch(rows, there, partial(there, sent=received, received=sent))
