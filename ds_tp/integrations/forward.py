"""A parallel model's `forward` as the trainers call it.

Every rank is given the batch of one process, and returns that process's result. In between, each dp rank computes only
its own rows. So whatever a trainer or a script makes of the result does not depend on dp.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput
from transformers.utils import ModelOutput

from ds_tp.conventions import IGNORE_INDEX
from ds_tp.errors import UserError
from ds_tp.hf.own_loss import OwnLoss
from ds_tp.integrations.rows import LocalRows
from ds_tp.models.objective import LazyLogits, MicroBatch, mean_over
from ds_tp.models.stage import Stage, kept_logits
from ds_tp.tensor_parallel.loss import TokenStatistics

# What a packing collator adds for other attention kernels. `position_ids` says the same.
_DOCUMENT_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_IS_MODEL_OUTPUT = "ds_tp_model_output"


@dataclass
class TokenScores(ModelOutput):
    """What TRL asks for in place of logits: `[batch, length - 1]`, and 0 where the next token is no target."""

    log_probs: Tensor | None = None
    label_mask: Tensor | None = None
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    is_top1: Tensor | None = None
    aux_loss: Tensor | None = None  # a scalar, without its coefficient


@dataclass
class Loss(ModelOutput):
    """A script that asks for more is told why there is none. Given None, it might leave out a term of its loss."""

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


class TrainerForward:
    """With `fused_lm_head=True`, which is how TRL calls its own head, the result is `TokenScores`."""

    def __init__(self, stage: Stage, *, with_statistics: bool) -> None:
        self._stage, self._with_statistics = stage, with_statistics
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
        output_router_logits: bool | None = None,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        stage = self._stage
        if position_ids is not None:
            options = {name: value for name, value in options.items() if name not in _DOCUMENT_BOUNDS}
        if output_router_logits is None:
            output_router_logits = getattr(stage.model.config.get_text_config(), "output_router_logits", False)
        if output_router_logits and stage.balancing_coefficient is None:
            raise UserError(
                "This model computes no balancing loss. Set output_router_logits in its config before training, or "
                "under TRL set router_aux_loss_coef=0."
            )
        given = {"attention_mask": attention_mask, "position_ids": position_ids, "labels": labels}
        fields = stage.host_fields({"input_ids": input_ids, "shift_labels": shift_labels, **given}, options)
        if not stage.topology.all_equal(fields, "dp", "cp", "tp"):
            raise UserError(
                "The ranks gave the model different batches. Under ParallelTrainerMixin every rank gets the whole "
                "batch, and the model shares out its rows. Build your DataLoader with no DistributedSampler, return "
                "self.accelerator.prepare(loader), and seed any random change to a batch alike on all ranks."
            )
        rows = LocalRows(fields, stage)
        if fused_lm_head:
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
        """`unscored` positions at the end of a row have no next token."""
        batch, reports = logits.batch, list[TokenStatistics]()
        if self._with_statistics:
            logits = logits._replace(head=partial(logits.head, report=reports.append))
        is_target = batch.labels != IGNORE_INDEX
        local = {"log_probs": logits.local_logprobs(), "label_mask": is_target}
        for statistics in reports:
            local |= {name: value.view_as(is_target) for name, value in statistics._asdict().items()}
            local["is_top1"] = local.pop("prediction") == batch.labels
        stacked = torch.stack([value.masked_fill(~is_target, 0).float() for value in local.values()], -1)
        gathered = rows.gather(_marked(logits.gather(stacked)))
        columns = gathered[:, : gathered.shape[1] - unscored].unbind(-1)
        scores = {name: value.detach().to(local[name].dtype) for name, value in zip(local, columns, strict=True)}
        scores["log_probs"] = columns[0].contiguous()
        if logits.balancing is not None:
            scores["aux_loss"] = _marked(mean_over(self._data_pg.size() * logits.balancing, self._data_pg))
        return TokenScores(**scores)


def read_beside_the_model(loss: Tensor) -> Iterator[Tensor]:
    """The weights that a loss depends on other than through the model's outputs."""
    waiting, seen = list[Any]([loss.grad_fn]), set()
    while waiting:
        if (node := waiting.pop()) and node not in seen and _IS_MODEL_OUTPUT not in node.metadata:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield from [node.variable] if hasattr(node, "variable") else []


def _marked(output: Tensor) -> Tensor:
    node: Any = output.grad_fn
    if node:
        node.metadata[_IS_MODEL_OUTPUT] = True
    return output
