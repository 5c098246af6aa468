"""What a parallelized transformers model does when it is called."""

from abc import ABC, abstractmethod
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from ds_tp.comm.topology import Topology
from ds_tp.config import ParallelismConfig
from ds_tp.context_parallel.collator import Batch, ContextParallelCollator, Samples, on_host
from ds_tp.errors import UserError
from ds_tp.hf.own_loss import OwnLoss, check_own_loss
from ds_tp.models.objective import LazyLogits, MicroBatch
from ds_tp.sharding.shape import Chunk

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class Stage(ABC):
    """A pipeline rank's part of a language model, which is all of it when pp is 1.

    Attributes:
        head: gives the loss of the last hidden states, as `TensorParallelHead` does.
        ep: the ranks that share out the experts; 0 if no weight of the model has a data group of its own.
        tied_weight: the weight that the embedding and the head share, on the stages that hold it.
        own_loss: what the untouched model computes from labels.
        ignores_token_types: whether token types that are all 0 leave the untouched model's result as it is.
        balancing_coefficient: None if no balancing loss is computed.
    """

    head: Any
    ep = 0
    is_tied: bool
    tied_weight: nn.Parameter | None
    own_loss = OwnLoss.NEXT_TOKEN
    ignores_token_types = False
    balancing_coefficient: float | None = None

    def __init__(self, model: Any, topology: Topology, layout: ParallelismConfig, chunks: list[Chunk]) -> None:
        self.model, self.topology, self.chunks = model, topology, chunks
        self.layers = [index for chunk in chunks for index in chunk.layers]
        self.is_first, self.is_last = chunks[0].is_first, chunks[-1].is_last
        self.layout, self.is_whole = layout, layout.pp == 1
        self.collate = ContextParallelCollator(topology, layout.tp_mode, layout.cp_mode, layout.ulysses_size)

    @abstractmethod
    def run(self, batch: Batch, hidden_states: Tensor | None, chunk: Chunk) -> Tensor | LazyLogits:
        """From the tokens, or from what the chunk before gave, to what the next chunk takes, or to the logits."""

    @abstractmethod
    def weight_readers(self) -> dict[nn.Module, list[nn.Parameter]]:
        """For ZeRO-3: the modules that read other modules' weights."""

    def irregular_blocks(self) -> list[nn.Module]:
        """For ZeRO-3: the blocks whose parts the ranks may call unequally often."""
        return []

    def pool_balancing(self) -> None:  # noqa: B027
        """From now on, take the balancing loss over all dp ranks' rows together, as transformers does over a batch."""

    def begin_step(self) -> None:  # noqa: B027
        """`step_metrics` covers what follows."""

    def step_metrics(self) -> dict[str, float]:
        """Those that are particular to the model. All ranks must call it."""
        return {}

    def take_over(self) -> None:
        """Become the model's `forward`."""
        model = self.model
        model.forward, model.ds_tp_stage = self.forward, self
        model.save_pretrained = model.generate = refuse
        model.activation_checkpointing_enable = model.gradient_checkpointing_enable = refuse

    def forward(
        self,
        input_ids: Tensor | MicroBatch,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        hidden_states: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        logits_to_keep: Tensor | int = 0,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        """As in transformers, on whole sequences: the mean `loss` with labels, and the `logits` without."""
        if isinstance(input_ids, MicroBatch):
            return self._run(input_ids, hidden_states)
        if not self.is_whole:
            raise UserError("This rank holds one pipeline stage. Use ds_tp.train_step or ds_tp.token_logprobs.")
        given = {"attention_mask": attention_mask, "position_ids": position_ids, "labels": labels}
        fields = self.host_fields({"input_ids": input_ids, **given}, options)
        self.check_same_samples(fields)
        batch = self.collate(fields)
        if labels is None:
            logits = self._run(MicroBatch(batch, LazyLogits.logits), None)
            output = CausalLMOutput(logits=kept_logits(logits, logits_to_keep))
        else:
            self.check_loss()
            targets = torch.as_tensor(batch.counted if num_items_in_batch is None else num_items_in_batch)
            loss = self._run(MicroBatch(batch, lambda logits: logits.mean_loss(targets, batch.split.pg)), None)
            output = CausalLMOutput(loss=loss)
        return output.to_tuple() if return_dict is False else output

    def host_fields(self, samples: Samples, options: dict[str, Any]) -> dict[str, Tensor]:
        """The inputs of a transformers `forward`, on the host. Any of its other `options` that matters is refused."""
        given = {name: value for name, value in options.items() if value is not None and value is not False}
        types = {name: given.pop(name) for name in TOKEN_TYPES if name in given and self.ignores_token_types}
        if not given:
            fields = on_host({**samples, **types})
            given = {name: marks for name in types if (marks := fields.pop(name)).any()}
        if given:
            raise UserError(f"A parallelized model's forward cannot honour {', '.join(given)}.")
        return fields

    def check_same_samples(self, samples: Samples) -> None:
        if not self.topology.all_equal(samples, "pp", "cp", "tp"):
            raise UserError(
                "Ranks that differ only in tp, cp or pp were given different samples. Seed your shuffles, and key your "
                "sampler on context.dp_rank. For transformers.Trainer, use ds_tp.ParallelTrainerMixin."
            )

    def check_loss(self, accepted: OwnLoss = OwnLoss.UNSHIFTED) -> None:
        """Refuse to compute cross-entropy in place of another loss of the model's."""
        check_own_loss(self.model, self.own_loss, accepted)

    def _run(self, micro_batch: MicroBatch, hidden_states: Tensor | None) -> Tensor:
        output = self.run(micro_batch.batch, hidden_states, self.chunks[micro_batch.chunk])
        return micro_batch.objective(output) if isinstance(output, LazyLogits) else output


def kept_logits(logits: Tensor, logits_to_keep: Tensor | int) -> Tensor:
    return logits[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]


def stage_of(model: nn.Module) -> Stage | None:
    """None for anything but a parallelized transformers model."""
    return vars(model).get("ds_tp_stage")


def refuse(*_: object, **__: object) -> NoReturn:
    raise UserError(
        "This rank holds only part of the model, so this transformers method does not work on it. "
        "Use ds-tp export, ds-tp generate, or parallelize(..., recompute_layer=True)."
    )
