"""A parallel model's `forward`, as the trainers call it.

Every rank is given the batch of one process, and returns that process's result. In between, each dp rank computes only
its local rows. So nothing that a trainer or a script does with the result depends on dp.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from ds_tp.context_parallel.collator import Batch
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.errors import UserError
from ds_tp.hf.own_loss import OwnLoss
from ds_tp.integrations.layer_hooks import HiddenStates, adding_noise
from ds_tp.integrations.outputs import HeadCall, LazyOutput, Pass, TokenScores, marked
from ds_tp.integrations.rows import LocalRows
from ds_tp.integrations.targets import Targets
from ds_tp.kernels.forms import precise
from ds_tp.models.causal_lm import host_inputs
from ds_tp.models.classifier import pooled_output
from ds_tp.models.images.decoder import has_three_axes
from ds_tp.models.objective import LazyLogits, MicroBatch, mean_over
from ds_tp.models.stage import Stage, stage_of
from ds_tp.tensor_parallel.loss import TokenStatistics

# What a packing collator adds for other attention kernels. `position_ids` says the same.
_DOCUMENT_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


LogitsTiming = Literal["at once", "at once if there is no loss", "when read"]


@dataclass(frozen=True)
class Scoring:
    """How a model computes its `TokenScores`."""

    with_statistics: bool = False
    temperature: float = 1.0
    trains_entropy: bool = False  # it is a term of the loss, and so needs a gradient


@dataclass(frozen=True)
class Teacher:
    """A sharded model, and the settings of the divergence from it."""

    model: nn.Module
    beta: float
    temperature: float

    @torch.no_grad()
    def logits(self, batch: Batch) -> LazyLogits:
        stage = stage_of(self.model.eval())
        assert stage is not None
        return stage.forward(MicroBatch(batch, lambda logits: logits))  # type: ignore[arg-type, return-value]


class TrainerForward:
    """Replaces the model's `forward`. It returns `TokenScores` given a `teacher`, or TRL's `fused_lm_head=True`.

    Attributes:
        builds_logits: when an output gets its logits. The Trainer's predictions need them at once.
        noise_alpha: NEFTune's, for the passes in training mode.
        on_training_batch: is told the local tokens of each pass that takes gradients.
        updates: counts the changes of the weights.
    """

    def __init__(self, stage: Stage, scoring: Scoring) -> None:
        self._stage, self._scoring = stage, scoring
        self._data_pg = stage.topology.dp_cp_pg
        self.builds_logits: LogitsTiming = "at once if there is no loss"
        self.noise_alpha: float | None = None
        self.on_training_batch: Callable[[Batch], None] = lambda _: None
        self.updates: Callable[[], int] = lambda: 0

    def __call__(
        self,
        input_ids: Tensor | HeadCall | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        shift_labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        logits_to_keep: Tensor | int = 0,
        fused_lm_head: bool = False,
        teacher: Teacher | None = None,
        output_router_logits: bool | None = None,
        output_hidden_states: Any = None,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        if isinstance(input_ids, HeadCall):
            return input_ids.run()
        stage, with_balancing = self._stage, self._wants_balancing(output_router_logits)
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        rows = self.local_rows(given | {"shift_labels": shift_labels}, labels, options)
        timing = "at once" if return_dict is False else self.builds_logits
        if stage.is_classifier:
            objective = partial(self._pooled, rows, labels)
        elif teacher:
            objective = partial(self._divergence, rows, teacher, teacher.logits(rows.batch))
        elif fused_lm_head:
            objective = partial(self._scores, rows, 1 if shift_labels is None else 0)
        elif labels is None:
            objective = partial(self._causal_output, rows, logits_to_keep, timing, None)
        else:
            stage.check_loss(OwnLoss.NEXT_TOKEN)
            loss_of = partial(self._loss, rows, num_items_in_batch, with_balancing)
            objective = partial(self._causal_output, rows, logits_to_keep, timing, loss_of)
        if output_hidden_states is None and not (teacher or fused_lm_head):
            output_hidden_states = stage.model.config.get_text_config().output_hidden_states
        output = self._run(rows, objective, output_hidden_states)
        return output.to_tuple() if return_dict is False else output

    def _wants_balancing(self, output_router_logits: bool | None) -> bool:
        stage = self._stage
        if output_router_logits is None and not stage.is_classifier:
            output_router_logits = getattr(stage.model.config.get_text_config(), "output_router_logits", False)
        if output_router_logits and not stage.routing.balancing:
            raise UserError(
                "This model computes no balancing loss. Set output_router_logits in its config before training, or "
                "under TRL set router_aux_loss_coef=0."
            )
        return bool(output_router_logits)

    def local_rows(self, given: dict[str, Any], labels: Tensor | None, options: dict[str, Any]) -> LocalRows:
        stage = self._stage
        if (positions := given["position_ids"]) is not None and positions.shape[:-2] != (3,):  # those mark no documents
            options = {name: value for name, value in options.items() if name not in _DOCUMENT_BOUNDS}
        by_row, by_token = (labels, None) if stage.is_classifier else (None, labels)
        fields, images = host_inputs(stage, given | {"labels": by_token}, options)
        if not stage.topology.all_equal((fields, by_row, images and images.summary), "dp", "cp", "tp"):
            raise UserError(
                "The ranks gave the model different batches. Under ParallelTrainerMixin every rank gets the full "
                "batch, and the model splits it over dp. Build your DataLoader with no DistributedSampler, return "
                "self.accelerator.prepare(loader), and seed any random change to a batch alike on all ranks."
            )
        if images and images.positions is None and positions is not None and has_three_axes(stage.model):
            raise UserError(
                "With position_ids of [batch, length], transformers would place the images' tokens as if they were "
                "text. Leave them out, or give [4, batch, length]: the text positions, and then the three axes."
            )
        return LocalRows(fields, stage, images)

    def _run(self, rows: LocalRows, objective: Callable[[LazyLogits], Any], wanted_states: Any) -> Any:
        stage, alpha = self._stage, self._stage.model.training and self.noise_alpha
        states = HiddenStates(stage, wanted_states) if wanted_states else None

        def finish(logits: LazyLogits) -> Any:
            output = objective(logits)
            if states:
                output["hidden_states"] = states.gathered(rows, logits)
            return output

        with (
            adding_noise(stage, rows, alpha) if alpha else nullcontext(),
            states.recording() if states else nullcontext(),
        ):
            output = stage.forward(MicroBatch(rows.batch, finish))
        if torch.is_grad_enabled():
            self.on_training_batch(rows.batch)
        return output

    def _causal_output(
        self,
        rows: LocalRows,
        kept: Tensor | int,
        timing: LogitsTiming,
        loss_of: Callable[[LazyLogits], Tensor] | None,
        logits: LazyLogits,
    ) -> Any:
        forward_pass = Pass(self._stage, rows, logits, kept, self.updates)
        loss: Any = loss_of and loss_of(logits)
        if timing == "at once" or (timing == "at once if there is no loss" and loss is None):
            return CausalLMOutput(loss=loss, logits=forward_pass.full_logits(logits))
        return LazyOutput(loss=loss).of(forward_pass)

    def _loss(self, rows: LocalRows, targets: Tensor | int | None, with_balancing: bool, logits: LazyLogits) -> Tensor:
        targets = torch.as_tensor(rows.counted if targets is None else targets)
        loss = (logits if with_balancing else logits._replace(balancing=None)).mean_loss(targets, self._data_pg)
        # As in transformers, a mean over no targets is NaN with no gradient. The Trainer leaves it out of its log.
        return marked(loss) + 0 / targets

    def _pooled(self, rows: LocalRows, labels: Tensor | None, scores: LazyLogits) -> Any:
        return pooled_output(self._stage.model, precise(rows.gather(marked(scores.logits()))), rows.fields, labels)

    def _scores(self, rows: LocalRows, unscored: int, logits: LazyLogits) -> Any:
        """Compute TRL's scores. The last `unscored` positions of a row have no next token, and are dropped."""
        targets = Targets(rows.is_local_target(), self._stage.topology.tp_rank, logits)
        logits = targets.select(logits)
        batch, scoring, reports = logits.batch, self._scoring, list[TokenStatistics]()
        report = reports.append if scoring.with_statistics else None
        local = {"log_probs": logits.local_logprobs(temperature=scoring.temperature, report=report)}
        for statistics in reports:
            local |= {name: value.view_as(batch.labels) for name, value in statistics._asdict().items()}
            local["is_top1"] = local.pop("prediction") == batch.labels
        if scoring.trains_entropy and torch.is_grad_enabled():
            local["entropy"] = logits.local_entropy(self._stage.topology.tp_pg, scoring.temperature)
        scores = _gathered(local, rows, unscored, logits, targets)
        if logits.balancing is not None:
            scores["aux_loss"] = marked(mean_over(self._data_pg.size() * logits.balancing, self._data_pg))
        return TokenScores(**scores)

    def _divergence(self, rows: LocalRows, teacher: Teacher, teacher_logits: LazyLogits, logits: LazyLogits) -> Any:
        pg = self._stage.topology.tp_pg
        targets = Targets(rows.is_local_target(), pg.rank(), logits, teacher_logits)
        logits, teacher_logits = targets.select(logits), targets.select(teacher_logits)
        divergence, entropy = logits.local_divergence(teacher_logits, pg, teacher.beta, teacher.temperature)
        return TokenScores(**_gathered({"divergence": divergence, "entropy": entropy}, rows, 1, logits, targets))


def _gathered(
    local: dict[str, Tensor], rows: LocalRows, unscored: int, logits: LazyLogits, targets: Targets
) -> dict[str, Tensor]:
    """Gather this rank's scores over cp and dp, all in one tensor, and add `label_mask`."""
    is_target = logits.batch.labels != IGNORE_INDEX
    local = local | {"label_mask": is_target}
    stacked = torch.stack([value.masked_fill(~is_target, 0).float() for value in local.values()], -1)
    gathered = rows.gather(marked(logits.gather(targets.scatter(stacked))))
    columns = gathered[:, : gathered.shape[1] - unscored].unbind(-1)
    return {
        name: column.contiguous() if value.requires_grad else column.detach().to(value.dtype)
        for (name, value), column in zip(local.items(), columns, strict=True)
    }
