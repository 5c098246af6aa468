"""The Trainer's label smoothing, by chunks of tokens over the split vocabulary."""

from typing import Any

import torch
from torch import Tensor
from transformers.trainer_pt_utils import LabelSmoother

from ds_tp.context_parallel.collator import on_host
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.integrations.outputs import LazyOutput, marked
from ds_tp.integrations.rows import LocalRows
from ds_tp.models.objective import LazyLogits, mean_over


class ShardedLabelSmoother(LabelSmoother):
    def __call__(
        self, model_output: Any, labels: Tensor, shift_labels: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        if not isinstance(model_output, LazyOutput):  # it has its logits already
            return super().__call__(model_output, labels, shift_labels, num_items_in_batch)
        forward_pass = model_output.forward_pass
        fields = {name: each for name, each in forward_pass.rows.fields.items() if not name.endswith("labels")}
        rows = LocalRows(on_host(fields | {"labels" if shift_labels else "shift_labels": labels}), forward_pass.stage)
        targets = torch.as_tensor(rows.counted if num_items_in_batch is None else num_items_in_batch)
        topology = forward_pass.stage.topology

        def loss(logits: LazyLogits) -> Tensor:
            logits = logits._replace(batch=rows.batch)
            summed_over_vocabulary = logits.local_divergence(None, topology.tp_pg, beta=0.0, temperature=1.0)[0]
            uniform = summed_over_vocabulary.masked_fill(rows.batch.labels == IGNORE_INDEX, 0).sum()
            term = self.epsilon * uniform / logits.head.vocabulary.size
            term = term - (1 - self.epsilon) * logits.local_logprobs().sum()
            return marked(mean_over(term * topology.dp_cp_pg.size(), topology.dp_cp_pg)) / targets

        return forward_pass.later(loss)
