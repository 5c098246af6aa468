"""A parallel model's `forward`, as the trainers call it.

Every rank is given the batch of one process, and returns that process's result. In between, each dp rank computes only
its local rows. So nothing that a trainer or a script does with the result depends on dp.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import CausalLMOutput
from transformers.utils import ModelOutput

from ds_tp.comm.host import to_device
from ds_tp.context_parallel.collator import Batch
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.errors import UserError
from ds_tp.hf.own_loss import OwnLoss
from ds_tp.models.causal_lm import host_fields, kept_logits
from ds_tp.models.objective import LazyLogits, MicroBatch, mean_over, scale_gradient
from ds_tp.models.stage import Stage, stage_of
from ds_tp.tensor_parallel.loss import TokenStatistics
from ds_tp.tensor_parallel.mappings import leave_parallel

# What a packing collator adds for other attention kernels. `position_ids` says the same.
_DOCUMENT_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_IS_MODEL_OUTPUT = "ds_tp_model_output"
_NO_PADDING = f"A parallel model does not compute padding. Set the labels to {IGNORE_INDEX} where attention_mask is 0."


@dataclass
class TokenScores(ModelOutput):
    """The per-token values that TRL asks for in place of logits.

    Each is `[batch, length - 1]`, and 0 where the next token is not a target.
    """

    log_probs: Tensor | None = None
    label_mask: Tensor | None = None
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    is_top1: Tensor | None = None
    divergence: Tensor | None = None  # from a teacher
    aux_loss: Tensor | None = None  # a scalar, without its coefficient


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


@dataclass
class Loss(ModelOutput):
    """An output that holds only the loss.

    Asking for its logits raises. If they were None, a script might silently leave out a term of its loss.
    """

    loss: Tensor | None = None

    @property
    def logits(self) -> NoReturn:
        raise UserError(
            "Given labels, a parallel model returns only the loss, and never builds the logits. To get those, call it "
            "without labels."
        )

    def __getitem__(self, key: Any) -> Any:
        return self.logits if key == "logits" else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.logits if key == "logits" else super().get(key, default)


class LocalRows:
    """This dp rank's rows of a batch, without their padding. A batch of one row is divided by its documents.

    A rank that gets none runs a row of padding, which has no weight in any loss.

    Attributes:
        batch: this rank's tokens.
        counted: the number of targets on all ranks.
    """

    def __init__(self, fields: Mapping[str, Tensor], stage: Stage) -> None:
        input_ids, self._topology = fields["input_ids"], stage.topology
        self._shape, self._padding = input_ids.shape, input_ids.numel()
        self._is_real = is_real = _real_tokens(fields)
        targets, positions = _targets(fields, is_real), _positions(fields, is_real)
        self.counted = int((targets != IGNORE_INDEX).sum())

        rows = self._local_rows(is_real, positions)
        index = pad_sequence([*rows, torch.full((2,), self._padding)], True, self._padding)[: max(len(rows), 1)]
        self._index = to_device(index.flatten(), self._topology.device)

        def take(field: Tensor, filler: int) -> Tensor:
            return F.pad(field.flatten(), (0, 1), value=filler)[index]

        real_lengths = (index != self._padding).sum(1)
        self.batch = stage.collate.shard(
            take(input_ids, 0), take(targets, IGNORE_INDEX), take(positions, 1), real_lengths
        )

    def gather(self, local: Tensor) -> Tensor:
        """Gather per-token values from all dp ranks, into the shape of the trainer's batch. Padding gets zeros."""
        pg, features = self._topology.dp_pg, local.shape[2:]
        term = local.new_zeros(self._padding + 1, *features)
        term = term.index_copy(0, self._index, scale_gradient(local, pg.size()).flatten(0, 1))
        return leave_parallel(term, pg, "all_reduce")[:-1].view(*self._shape, *features)

    def check_padding_is_unused(self, grad: Tensor) -> None:
        """Refuse a gradient of `gather`'s result that is not 0 at padding. NaN passes, as fp16 may overflow."""
        if grad[~self._is_real].nan_to_num().any():
            raise UserError(f"The loss uses the logits of padding. {_NO_PADDING}")

    def _local_rows(self, is_real: Tensor, positions: Tensor) -> list[Tensor]:
        """Return the tokens of each local row, as indices into the flattened batch."""
        tokens, is_one_row = is_real.flatten().nonzero().flatten(), len(is_real) == 1
        starts = (positions[is_real][1:] == 0).nonzero().flatten() + 1 if is_one_row else is_real.sum(1).cumsum(0)[:-1]
        pieces, topology = tokens.tensor_split(starts), self._topology
        ranks, rank = topology.data_parallel_size, topology.dp_rank
        if not is_one_row:
            return [pieces[number] for number in torch.arange(len(pieces)).tensor_split(ranks)[rank].tolist()]
        # By tokens, not by documents: TRL pads a packed row with documents of one token.
        lengths = torch.tensor(list(map(len, pieces)))
        middles = lengths.cumsum(0) - (lengths + 1) // 2
        local = tokens[(middles * ranks // max(len(tokens), 1)).repeat_interleave(lengths) == rank]
        return [local] if len(local) else []


class TrainerForward:
    """Replaces the model's `forward`. It returns `TokenScores` given a `teacher`, or TRL's `fused_lm_head=True`."""

    def __init__(self, stage: Stage, scoring: Scoring) -> None:
        self._stage, self._scoring = stage, scoring
        self._data_pg = stage.topology.dp_cp_pg

    def __call__(
        self,
        input_ids: Tensor | None = None,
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
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        stage = self._stage
        if position_ids is not None:
            options = {name: value for name, value in options.items() if name not in _DOCUMENT_BOUNDS}
        if output_router_logits is None:
            output_router_logits = getattr(stage.model.config.get_text_config(), "output_router_logits", False)
        if output_router_logits and not stage.routing.balancing:
            raise UserError(
                "This model computes no balancing loss. Set output_router_logits in its config before training, or "
                "under TRL set router_aux_loss_coef=0."
            )
        given = {"attention_mask": attention_mask, "position_ids": position_ids, "labels": labels}
        fields = host_fields(stage, {"input_ids": input_ids, "shift_labels": shift_labels, **given}, options)
        if not stage.topology.all_equal(fields, "dp", "cp", "tp"):
            raise UserError(
                "The ranks gave the model different batches. Under ParallelTrainerMixin every rank gets the full "
                "batch, and the model splits it over dp. Build your DataLoader with no DistributedSampler, return "
                "self.accelerator.prepare(loader), and seed any random change to a batch alike on all ranks."
            )
        rows = LocalRows(fields, stage)
        if teacher:
            objective = partial(self._divergence, rows, teacher, teacher.logits(rows.batch))
        elif fused_lm_head:
            objective = partial(self._scores, rows, 1 if shift_labels is None else 0)
        elif labels is None:
            objective = partial(self._logits, rows, logits_to_keep)
        else:
            stage.check_loss(OwnLoss.NEXT_TOKEN)
            objective = partial(self._loss, rows, num_items_in_batch, output_router_logits)
        output = stage.forward(MicroBatch(rows.batch, objective))
        return output.to_tuple() if return_dict is False else output

    def _loss(self, rows: LocalRows, targets: Tensor | int | None, with_balancing: bool, logits: LazyLogits) -> Any:
        targets = torch.as_tensor(rows.counted if targets is None else targets)
        loss = (logits if with_balancing else logits._replace(balancing=None)).mean_loss(targets, self._data_pg)
        # As in transformers, a mean over no targets is NaN with no gradient. The Trainer leaves it out of its log.
        return Loss(loss=_marked(loss) + 0 / targets)

    def _logits(self, rows: LocalRows, logits_to_keep: Tensor | int, logits: LazyLogits) -> Any:
        gathered = rows.gather(_marked(logits.logits()))
        if gathered.requires_grad:
            gathered.register_hook(rows.check_padding_is_unused)
        return CausalLMOutput(logits=kept_logits(gathered, logits_to_keep))

    def _scores(self, rows: LocalRows, unscored: int, logits: LazyLogits) -> Any:
        """Compute TRL's scores. The last `unscored` positions of a row have no next token, and are dropped."""
        batch, scoring, reports = logits.batch, self._scoring, list[TokenStatistics]()
        report = reports.append if scoring.with_statistics else None
        local = {"log_probs": logits.local_logprobs(temperature=scoring.temperature, report=report)}
        for statistics in reports:
            local |= {name: value.view_as(batch.labels) for name, value in statistics._asdict().items()}
            local["is_top1"] = local.pop("prediction") == batch.labels
        if scoring.trains_entropy and torch.is_grad_enabled():
            local["entropy"] = logits.local_entropy(self._stage.topology.tp_pg, scoring.temperature)
        scores = _gathered(local, rows, unscored, logits)
        if logits.balancing is not None:
            scores["aux_loss"] = _marked(mean_over(self._data_pg.size() * logits.balancing, self._data_pg))
        return TokenScores(**scores)

    def _divergence(self, rows: LocalRows, teacher: Teacher, teacher_logits: LazyLogits, logits: LazyLogits) -> Any:
        pg = self._stage.topology.tp_pg
        divergence, entropy = logits.local_divergence(teacher_logits, pg, teacher.beta, teacher.temperature)
        return TokenScores(**_gathered({"divergence": divergence, "entropy": entropy}, rows, 1, logits))


def _gathered(local: dict[str, Tensor], rows: LocalRows, unscored: int, logits: LazyLogits) -> dict[str, Tensor]:
    """Gather this rank's scores over cp and dp, all in one tensor, and add `label_mask`."""
    is_target = logits.batch.labels != IGNORE_INDEX
    local = local | {"label_mask": is_target}
    stacked = torch.stack([value.masked_fill(~is_target, 0).float() for value in local.values()], -1)
    gathered = rows.gather(_marked(logits.gather(stacked)))
    columns = gathered[:, : gathered.shape[1] - unscored].unbind(-1)
    return {
        name: column.contiguous() if value.requires_grad else column.detach().to(value.dtype)
        for (name, value), column in zip(local.items(), columns, strict=True)
    }


def weights_read_directly(loss: Tensor) -> Iterator[Tensor]:
    """Yield the weights that a loss depends on directly, and not through the model's outputs."""
    waiting, seen = list[Any]([loss.grad_fn]), set()
    while waiting:
        if (node := waiting.pop()) and node not in seen and _IS_MODEL_OUTPUT not in node.metadata:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield from [node.variable] if hasattr(node, "variable") else []


def _marked(output: Tensor) -> Tensor:
    """Tag a model output in the autograd graph, so that `weights_read_directly` stops there."""
    node: Any = output.grad_fn
    if node:
        node.metadata[_IS_MODEL_OUTPUT] = True
    return output


def _real_tokens(fields: Mapping[str, Tensor]) -> Tensor:
    is_real = fields.get("attention_mask", torch.ones_like(fields["input_ids"])) != 0
    if ((F.pad(is_real.int(), (1, 0)).diff() > 0).sum(1) > 1).any():
        raise UserError(
            "attention_mask hides tokens in the middle of a row, which a parallel model cannot do. If the mask is "
            "`input_ids != pad` and that token also ends each turn, make the mask from the rows' lengths."
        )
    return is_real


def _targets(fields: Mapping[str, Tensor], is_real: Tensor) -> Tensor:
    """Return each position's target. A row's last real token may predict a masked one, as when EOS is the pad token."""
    labels = fields.get("labels", torch.full_like(fields["input_ids"], IGNORE_INDEX))
    targets = fields.get("shift_labels", F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX))
    if (targets[~is_real] != IGNORE_INDEX).any():
        raise UserError(f"The batch has labels that padding would have to predict. {_NO_PADDING}")
    return targets


def _positions(fields: Mapping[str, Tensor], is_real: Tensor) -> Tensor:
    positions = fields.get("position_ids", is_real.cumsum(1) - 1)
    if "attention_mask" not in fields and ((positions.diff() != 1) & (positions[:, 1:] != 0)).any():
        raise UserError("position_ids jump within a row, but not to 0. Start each packed document at position 0.")
    return positions
