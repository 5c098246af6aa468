"""Distillation. TRL's loss multiplies both models' full heads, so here the student's sharded head computes it."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from trl import DistillationConfig, DistillationTrainer

from ds_tp.conventions import IGNORE_INDEX
from ds_tp.integrations.forward import Teacher
from ds_tp.integrations.trl_trainers.rollouts import Rollouts
from ds_tp.models.images.inputs import IMAGE_INPUTS, TOKEN_TYPES, part_of
from ds_tp.models.stage import Stage


class ParallelDistillationTrainer(Rollouts, DistillationTrainer):
    _forward_redirection: Any
    _logs: dict[str, Any]
    _stage: Stage

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**self._bind(DistillationTrainer, DistillationConfig, args, kwargs))
        self._forward_redirection = _call_directly
        self._logs = {name: deque(maxlen=log.maxlen * self._batch_factor) for name, log in self._logs.items()}

    def get_train_dataloader(self) -> Any:
        with self._combined_batch():
            return super().get_train_dataloader()

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        with self._combined_batch():
            return super()._get_train_sampler(dataset)

    def _compute_loss(self, unwrapped_student: Any, inputs: dict[str, Any], num_items_in_batch: Any) -> Any:
        """Return the loss, the summed entropy, the number of targets, and each teacher's divergence and targets."""
        input_ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
        is_target = F.pad(inputs["completion_mask"] * inputs.get("tool_mask", 1), (inputs["prompt_ids"].shape[1], 0))
        labels = input_ids.masked_fill(is_target == 0, IGNORE_INDEX)
        fields = {"input_ids": input_ids, "attention_mask": mask, "labels": labels}
        fields |= {name: inputs[name] for name in (*IMAGE_INPUTS, *TOKEN_TYPES) if name in inputs}
        teacher_ids = inputs["teacher_id"] if self._multi_teacher else [None] * len(input_ids)

        def sums_for(teacher_id: str | None, model: nn.Module) -> Tensor:
            if not (rows := [row for row, each in enumerate(teacher_ids) if each == teacher_id]):
                return torch.zeros(3, device=input_ids.device)
            chosen = part_of(fields, rows, self._stage.images_in(fields)) if self._multi_teacher else fields
            scores = self.model_wrapped(**chosen, teacher=Teacher(model, self.beta, self.temperature))
            return torch.stack([scores.divergence.sum(), scores.entropy.sum(), scores.label_mask.sum().float()])

        divergences, entropies, counts = torch.stack([sums_for(*each) for each in self.teacher_models.items()], 1)
        targets = is_target.sum()
        loss = divergences.sum() / (targets.clamp(min=1) if num_items_in_batch is None else num_items_in_batch)
        return loss, entropies.detach().sum(), targets, torch.stack([divergences, counts]).detach()


def _call_directly(_engine: nn.Module, _model: nn.Module, method: Callable[..., Any], *args: Any) -> Any:
    """TRL would run its loss in place of the model's `forward`, to be inside the engine. Ours calls the engine."""
    return method(*args)
