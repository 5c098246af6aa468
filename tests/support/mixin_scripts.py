"""Collators, datasets and losses as people write them for the stock trainers."""

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

from tests.support.mixin_runs import texts

EOS = 1


def _padded(rows, filler):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=filler)


def _collate_with_eos_as_pad(samples):
    rows = [[*sample["input_ids"], EOS] for sample in samples]
    input_ids = _padded(rows, EOS)
    return {"input_ids": input_ids, "attention_mask": input_ids != EOS, "labels": _padded(rows, -100)}


def ends_hidden_by_the_mask(_model):
    return {"data_collator": _collate_with_eos_as_pad}


def _collate_answers(samples):
    """Rows of up to four tokens have no answer, so a whole micro-batch may have no target."""
    rows = [sample["input_ids"] for sample in samples]
    input_ids, labels = _padded(rows, 0), _padded(rows, -100)
    labels[:, :4] = -100
    return {"input_ids": input_ids, "attention_mask": (input_ids != 0).long(), "labels": labels}


def answers_only(_model):
    return {"data_collator": _collate_answers}


def _collate_unmasked(samples):
    input_ids = _padded([sample["input_ids"] for sample in samples], 0)
    return {"input_ids": input_ids, "labels": input_ids}


def with_no_mask(_model):
    return {"data_collator": _collate_unmasked}


def packed(_model):
    return {"data_collator": DataCollatorWithFlattening(return_flash_attn_kwargs=True)}


def _collate_packed(samples):
    batch = DataCollatorWithFlattening()(samples)
    return {"input_ids": batch["input_ids"], "position_ids": batch["position_ids"], "labels": batch["input_ids"]}


def packed_with_every_label(_model):
    return {"data_collator": _collate_packed}


def other_reference(model):
    return {"ref_model": AutoModelForCausalLM.from_pretrained(f"{model.name_or_path}/reference")}


def streaming(_model):
    from datasets import Dataset

    rows = [{"input_ids": [int(word[1:]) for word in text.split()]} for text in texts(0, 24)]
    return {"train_dataset": Dataset.from_list(rows).to_iterable_dataset()}


def frozen_embedding(model):
    model.get_input_embeddings().requires_grad_(False)
    return {}


class _ModelsMean:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


class _Smoothed:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.2)
        return (loss, outputs) if return_outputs else loss


class _OverTheStep:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
        loss = 2 * outputs.loss * self.accelerator.num_processes
        return (loss, outputs) if return_outputs else loss


LOSSES = {"the model's mean": _ModelsMean, "smoothed, from logits": _Smoothed, "over the step's targets": _OverTheStep}
