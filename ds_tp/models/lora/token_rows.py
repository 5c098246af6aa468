"""peft's `trainable_token_indices`: trained rows that replace some of those of a frozen embedding or head."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_tp.models.lora.record import ROWS, Lora
from ds_tp.models.patching import override_attrs, wrap_forward
from ds_tp.tensor_parallel.embedding import look_up
from ds_tp.tensor_parallel.mappings import sum_gradients


@dataclass
class _Tokens:
    ids: tuple[int, ...]
    span: range  # of the vocabulary, on this rank
    pg: ProcessGroup | None = None


def attach_rows(model: nn.Module, lora: Lora, parameters: Mapping[str, nn.Parameter]) -> None:
    """Add the trained rows to their module as a second parameter. A tied embedding and head share it."""
    for path, ids in lora.tokens.items():
        host: Any = model.get_submodule(path)
        host.register_parameter(ROWS, parameters[lora.rows_name(path)])
        host.ds_tp_tokens = _Tokens(tuple(ids), range(len(host.weight)))
        wrap_forward(host, partial(_with_rows, host))


def split_rows(host: Any, span: range, pg: ProcessGroup) -> None:
    """Limit this tp rank to the rows in its span of the vocabulary. It still stores all of them, as they are few."""
    if hasattr(host, ROWS):
        host.ds_tp_tokens.span, host.ds_tp_tokens.pg = span, pg


def weight_with_rows(host: Any) -> Tensor:
    """This rank's part of the module's weight, with any trained rows in place."""
    weight, rows = host.weight, getattr(host, ROWS, None)
    if rows is None:
        return weight
    tokens = host.ds_tp_tokens
    (rows,) = sum_gradients([rows], tokens.pg) if tokens.pg else [rows]
    sources, targets = _local_indices(tokens.ids, tokens.span, weight.device)
    return weight.index_copy(0, targets, rows.index_select(0, sources).to(weight.dtype))


def _with_rows(host: nn.Module, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    weight = weight_with_rows(host)
    with override_attrs({(host, "weight"): weight}):
        return look_up(forward, inputs, weight) if isinstance(host, nn.Embedding) else forward(inputs)


@cache
def _local_indices(ids: Sequence[int], span: range, device: torch.device) -> tuple[Tensor, ...]:
    pairs = [(row, token - span.start) for row, token in enumerate(ids) if token in span]
    with torch.inference_mode(False):  # training may follow
        return torch.tensor(pairs, dtype=torch.long, device=device).view(-1, 2).T.contiguous().unbind()
