"""The fallback for a block of any kind: every tp rank runs all of it, and if need be every cp rank too."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_tp.comm.simulated import SimulatedGroup
from ds_tp.context_parallel.split import SequenceSplit
from ds_tp.models.patching import Wrapper, hidden_of, mapped, sequence_dim, with_hidden
from ds_tp.models.state import current_state, reseed, running
from ds_tp.tensor_parallel.group import TensorParallel
from ds_tp.tensor_parallel.mappings import gather_sequence, split_sequence
from ds_tp.tensor_parallel.prompt import PromptShards


def replicating_wrappers(tp: TensorParallel, *, by_document: bool) -> list[Wrapper]:
    wrappers: list[Wrapper] = [_by_document] if by_document else []
    return [*wrappers, partial(_on_full_sequence, tp.pg)] if tp.sequence_parallel else wrappers


def _on_full_sequence(
    pg: ProcessGroup, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    full = gather_sequence(hidden_states, pg, sequence_dim(hidden_states))
    reseed(per_tp_rank=False)
    output = forward(full, *args, **kwargs)
    reseed(per_tp_rank=True)
    return with_hidden(output, split_sequence(hidden_of(output), pg, sequence_dim(hidden_of(output))))


def on_full_prompt(
    shards: PromptShards, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    output = forward(shards.gather(hidden_states), *args, **kwargs)
    return with_hidden(output, shards.take(hidden_of(output)))


def _by_document(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gather the tokens over cp and run the block on each document, so that no state carries over into the next."""
    state = current_state()
    split, rows = state.split, state.split.local_shape
    gathered, outputs = gather_arguments((args, kwargs), split), []
    for number, document in enumerate(split.documents()):
        document_args, document_kwargs = mapped(gathered, PerToken, lambda each, at=document: each.tensor[at])
        alone = SequenceSplit(torch.ones(document_args[0].shape[:2]), SimulatedGroup())  # type: ignore[arg-type]
        with running(state.part((next(state.draws), number), split=alone), sequence_parallel=False):
            outputs.append(forward(*document_args, **document_kwargs))
    joined = torch.cat(list(map(hidden_of, outputs)), 1)[0].unflatten(0, (rows[0], -1))
    return with_hidden(outputs[0], split.take(joined).flatten(0, 1).unsqueeze(0))


@dataclass(frozen=True)
class PerToken:
    """Marks an argument that has a value for each token of the full rows."""

    tensor: Tensor


def gather_arguments(arguments: Any, split: SequenceSplit) -> Any:
    """Gather each argument that has a value for each local token, and mark it as `PerToken`."""
    rows = split.local_shape

    def gather(tensor: Tensor) -> Any:
        is_by_token = tensor.shape[:2] == (1, rows[0] * rows[1])
        return PerToken(split.gather(tensor[0].unflatten(0, rows), partial_gradient=True)) if is_by_token else tensor

    return mapped(arguments, Tensor, gather)
