"""What a trainer may ask of the inside of a forward pass: NEFTune's noise, and the layers' hidden states."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ds_tp.comm.host import to_device
from ds_tp.errors import UserError
from ds_tp.integrations.outputs import marked
from ds_tp.integrations.rows import LocalRows
from ds_tp.models.objective import LazyLogits
from ds_tp.models.stage import Stage
from ds_tp.tensor_parallel.mappings import gather_sequence

_DRAWN_TOKENS = 2**14  # at a time


@contextmanager
def adding_noise(stage: Stage, rows: LocalRows, alpha: float) -> Iterator[None]:
    """Add NEFTune's noise to the embeddings. Each rank draws that of the full batch, so no layout changes it."""
    _check_runs_in_one_call(stage, "neftune_noise_alpha")
    embedding, topology = stage.model.get_input_embeddings(), stage.topology
    shape, width, tokens = rows.fields["input_ids"].shape, embedding.embedding_dim, rows.local_tokens()
    if stage.spec.shards_sequence_at_ends(stage.layout):
        tokens = tokens.chunk(topology.tp_pg.size())[topology.tp_pg.rank()]
    bound, noise = alpha / math.sqrt(shape[1] * width), torch.zeros(len(tokens), width, device=topology.device)
    for start in range(0, shape.numel(), _DRAWN_TOKENS):
        drawn = noise.new_empty(min(_DRAWN_TOKENS, shape.numel() - start), width).uniform_(-bound, bound)
        (local,) = ((start <= tokens) & (tokens < start + len(drawn))).nonzero(as_tuple=True)
        targets, sources = to_device(torch.stack([local, tokens[local] - start]), topology.device)
        noise[targets] = drawn[sources]
    if not topology.all_equal(drawn[-1, :4].cpu(), "dp", "cp", "tp"):
        raise UserError("The ranks would add different noise for NEFTune. Let no rank draw random numbers alone.")
    with embedding.register_forward_hook(lambda _module, _ids, embedded: embedded + noise.to(embedded.dtype)):
        yield


class HiddenStates:
    """Has transformers record the layers' outputs. `wanted` is its `output_hidden_states`, which may select some."""

    def __init__(self, stage: Stage, wanted: Any) -> None:
        _check_runs_in_one_call(stage, "output_hidden_states")
        self._stage, self._wanted = stage, wanted
        self._recorded: tuple[Tensor | None, ...] | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        def ask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {"output_hidden_states": self._wanted}

        def keep(_: nn.Module, _args: Any, output: Any) -> None:
            self._recorded = getattr(output, "hidden_states", None)

        decoder = self._stage.model.get_decoder()
        with decoder.register_forward_pre_hook(ask, with_kwargs=True), decoder.register_forward_hook(keep):
            yield

    def gathered(self, rows: LocalRows, logits: LazyLogits) -> tuple[Tensor | None, ...]:
        """Gather them over tp, cp and dp, into the shape of the trainer's batch."""
        if self._recorded is None:
            raise UserError(f"output_hidden_states: {type(self._stage.model).__name__}'s decoder returned none.")
        local_shape = rows.batch.labels.shape

        def gather(states: Tensor) -> Tensor:
            if states.shape[1] < local_shape.numel():
                states = gather_sequence(states, self._stage.topology.tp_pg, 1)
            return rows.gather_for_script(marked(logits.gather(states[0].unflatten(0, local_shape))), "hidden states")

        return tuple(None if states is None else gather(states) for states in self._recorded)


def _check_runs_in_one_call(stage: Stage, setting: str) -> None:
    if not stage.spec.findings.sharding:
        raise UserError(f"{setting} does not work for {type(stage.model).__name__}, which runs one document at a time.")
