"""The linear recurrences of gated delta nets, KDA and Mamba-2, on packed documents.

Each head has a state S, `[key size, value size]`. For each token in turn:

    S = exp(log_decay) * S
    S = S + k (beta * (v - S'k))'     the delta rule, or with no beta just S + k v'
    output = scale * S'q

flash-linear-attention's kernels run where they can. The torch form takes a chunk of tokens at a time, as they do.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from itertools import accumulate, compress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_tp.kernels.choice import runs_fla
from ds_tp.kernels.forms import precise

_CHUNK, _CHUNK_WITH_DECAY_BY_FEATURE = 64, 16
_NORM_EPS = 1e-6
_NEGLIGIBLE_LOG = -40.0  # Smaller factors change nothing, and their products are denormal, which makes a CPU crawl.


class ScanInputs(NamedTuple):
    """q and k are `[tokens, key heads, key size]`, and each key head serves several neighbouring value heads.

    Attributes:
        v: `[tokens, heads, value size]`.
        log_decay: in fp32, `[tokens, heads]`, or for KDA `[tokens, heads, key size]`.
        beta: `[tokens, heads]`, for the delta rule.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor
    beta: Tensor | None = None


class _Chunks(NamedTuple):
    """The segments cut into chunks. First come all their first chunks, then the second ones, and so on."""

    size: int
    counts: list[int]  # how many segments have a first chunk, a second one, ...
    longest_first: Tensor  # the order of the segments within each of those steps
    tokens: Tensor  # the token in each place of each chunk, or the number of tokens for padding
    places: Tensor  # the place of each token


@dataclass(frozen=True)
class Segments:
    """Consecutive runs of tokens, each with a state of its own. What is planned for them serves every layer."""

    lengths: tuple[int, ...]
    device: torch.device

    @cached_property
    def edges(self) -> tuple[Tensor, Tensor]:
        """On the host, and on the device."""
        edges = torch.tensor([*accumulate(self.lengths, initial=0)])
        return edges, edges.to(self.device, non_blocking=True)

    def chunks(self, largest: int) -> _Chunks:
        size = min(largest, -(-sum(self.lengths) // len(self.lengths)))  # which keeps the padding below the tokens
        plans = vars(self).setdefault("_chunks", {})
        return plans.get(size) or plans.setdefault(size, self._cut(size))

    def _cut(self, size: int) -> _Chunks:
        lengths, order = torch.tensor(self.lengths).sort(descending=True, stable=True)
        starts, total = self.edges[0][order], sum(self.lengths)
        steps, segments = (torch.arange(0, int(lengths[0]), size)[:, None] < lengths).nonzero().T
        offsets = size * steps[:, None] + torch.arange(size)
        tokens = torch.where(offsets < lengths[segments, None], starts[segments, None] + offsets, total).flatten()
        indices = (each.to(self.device, non_blocking=True) for each in (order, tokens, tokens.argsort()[:total]))
        return _Chunks(size, steps.bincount().tolist(), *indices)


def scan(
    inputs: ScanInputs, segments: Segments, initial: Tensor | None = None, *, scale: float, normalizes: bool
) -> tuple[Tensor, Tensor | None]:
    """The output, shaped like v. Given each segment's `initial` state in fp32, it also returns their final states.

    `normalizes` first gives q and k a length of 1. Only the delta rule takes it.
    """
    if runs_fla(inputs.v.device, inputs.v.dtype):
        return _fla_scan(inputs, segments, initial, scale, normalizes)
    chunks = segments.chunks(_CHUNK if inputs.log_decay.ndim == 2 else _CHUNK_WITH_DECAY_BY_FEATURE)
    return _RecomputedScan.apply(partial(_torch_scan, chunks, scale, normalizes), *inputs, initial)


class _RecomputedScan(torch.autograd.Function):
    """Keeps only the inputs. The torch form's intermediate results are ten times as large."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], *inputs: Any) -> tuple[Tensor, Tensor | None]:
        ctx.run = run
        ctx.save_for_backward(*inputs)
        return run(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        inputs = [
            each.detach().requires_grad_() if needs else each
            for each, needs in zip(ctx.saved_tensors, needed, strict=True)
        ]
        with torch.enable_grad():
            results = [
                (result, grad)
                for result, grad in zip(ctx.run(*inputs), grads, strict=True)
                if result is not None and result.requires_grad
            ]
        outputs, output_grads = zip(*results, strict=True)
        found = iter(torch.autograd.grad(outputs, [*compress(inputs, needed)], output_grads))
        return None, *(next(found) if needs else None for needs in needed)


def _fla_scan(
    inputs: ScanInputs, segments: Segments, initial: Tensor | None, scale: float, normalizes: bool
) -> tuple[Tensor, Tensor | None]:
    q, k, v, log_decay, beta = inputs
    rule = "simple_gla" if beta is None else "gated_delta_rule" if log_decay.ndim == 2 else "kda"
    if beta is None:  # the one kernel that needs as many key heads as value heads
        q, k = (_for_each_value_head(each, v.shape[1]) for each in (q, k))
    output, final = getattr(import_module(f"fla.ops.{rule}"), f"chunk_{rule}")(
        *(each[None] for each in (q, k, v, log_decay)),
        **({} if beta is None else {"beta": beta[None], "use_qk_l2norm_in_kernel": normalizes}),
        scale=scale,
        initial_state=initial,
        output_final_state=initial is not None,
        cu_seqlens=segments.edges[1],
        cu_seqlens_cpu=segments.edges[0],  # or it would wait for the device
    )
    return output.squeeze(0), final


def _torch_scan(
    chunks: _Chunks,
    scale: float,
    normalizes: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    initial: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    def chunked(tensor: Tensor) -> Tensor:
        """`[chunks, heads, size, features]`. Padding has zeros, which leave the state as it is."""
        padded = F.pad(precise(tensor).reshape(*tensor.shape[:2], -1), (0, 0, 0, 0, 0, 1))
        return padded.index_select(0, chunks.tokens).unflatten(0, (-1, chunks.size)).transpose(1, 2).contiguous()

    with torch.autocast(v.device.type.replace("meta", "cpu"), enabled=False):
        q, k = chunked(q), chunked(k)
        if normalizes:
            q, k = (each * (each.square().sum(-1, keepdim=True) + _NORM_EPS).rsqrt() for each in (q, k))
        within = _within_chunks(scale * q, k, chunked(v), chunked(log_decay), None if beta is None else chunked(beta))
        output, final = _across_chunks(within, chunks, initial)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, chunks.places).to(v.dtype), final


class _Within(NamedTuple):
    """What each chunk does, as a function of the state S that enters it.

    It writes the values `v - erased @ S`, returns `q @ S + scores @ those`, and leaves `decay * S + k' @ those`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor
    erased: Tensor | None
    scores: Tensor


def _within_chunks(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None) -> _Within:
    size, heads = v.shape[2], v.shape[1]
    is_later = torch.ones(size, size, dtype=torch.bool, device=v.device).tril(-1)[..., None]
    # The decay from token j to token i. It is summed over just those tokens: a difference of two long sums would round.
    between = decay_factor((log_decay[:, :, :, None] * is_later).cumsum(2)).masked_fill(is_later.transpose(0, 1), 0)
    from_start = decay_factor(log_decay.cumsum(2))
    keys = _for_each_value_head(k, heads)

    def scores_of(queries: Tensor) -> Tensor:
        if log_decay.shape[-1] == 1:
            return _for_each_value_head(queries @ k.mT, heads) * between.squeeze(-1)
        return torch.einsum("nhijk,nhik->nhij", keys[:, :, None] * between, _for_each_value_head(queries, heads))

    erased = None
    if beta is not None:  # Each token's value depends on what the chunk's earlier tokens wrote.
        identity = torch.eye(size, dtype=v.dtype, device=v.device)
        inverse = torch.linalg.solve_triangular(beta * scores_of(k), identity, upper=False, unitriangular=True)
        mixing = inverse * beta.mT
        v, erased = mixing @ v, mixing @ (keys * from_start)
    queries = _for_each_value_head(q, heads) * from_start
    return _Within(queries, keys * between[:, :, -1], v, from_start[:, :, -1, :, None], erased, scores_of(q))


def _across_chunks(within: _Within, chunks: _Chunks, initial: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """One step for each chunk of the longest segment. A step takes all the segments that have not ended."""
    shape = chunks.counts[0], within.v.shape[1], within.k.shape[-1], within.v.shape[-1]
    state = within.v.new_zeros(shape) if initial is None else initial.index_select(0, chunks.longest_first)
    erased = [None] * len(chunks.counts) if within.erased is None else within.erased.split(chunks.counts)
    reads, writes, finals = [], [], []
    for q, k, v, decay, erasing in zip(*(each.split(chunks.counts) for each in within[:4]), erased, strict=True):
        if len(v) < len(state):
            state, ended = state.split([len(v), len(state) - len(v)])
            finals.append(ended)
        reads.append(q @ state)
        writes.append(v if erasing is None else v - erasing @ state)
        state = torch.addcmul(k.mT @ writes[-1], decay, state)
    output = torch.cat(reads) + within.scores @ torch.cat(writes)
    if initial is None:
        return output, None
    return output, torch.cat([state, *reversed(finals)]).index_select(0, chunks.longest_first.argsort())


def decay_factor(logarithm: Tensor) -> Tensor:
    return F.threshold(logarithm, _NEGLIGIBLE_LOG, -torch.inf).exp()


def _for_each_value_head(by_key_head: Tensor, heads: int) -> Tensor:
    copies = heads // by_key_head.shape[1]
    return by_key_head if copies == 1 else by_key_head.repeat_interleave(copies, 1)
