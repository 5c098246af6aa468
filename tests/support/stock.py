"""A recipe in one untouched process, and how far a run is from it."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, get_scheduler

from ds_tp.models.lora.peft_model import is_peft_model
from ds_tp.models.reference import per_document_loss
from tests.support.tiny import column, read_rows, stored

# With the default eps, Adam would blow up the rounding in gradients that are zero in theory.
ADAM = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.3}
SGD_WITH_MOMENTUM = {
    "deepspeed.optimizer": {"type": "SGD", "params": {"lr": 0.5, "momentum": 0.9}},
    "data.shuffle": False,
}
WITH_ADAM = {"deepspeed.optimizer.params": ADAM, "data.shuffle": False}


class Stock:
    """transformers' model, schedule and choice of decayed weights, with torch's AdamW."""

    def __init__(self, workspace, *, no_decay=(), schedule=("constant", 0, 0, None), frozen=()):
        self.model = AutoModelForCausalLM.from_pretrained(workspace / "model").train()
        self.rows, self.losses, self.norms, self.rates = read_rows(workspace / "data.jsonl"), [], [], []
        self._start = {name: weight.detach().clone() for name, weight in self.model.named_parameters()}
        decayed = set(Trainer.get_decay_parameter_names(None, self.model) if "norm" in no_decay else self._start)
        decayed -= {"model.embed_tokens.weight"} if "embedding" in no_decay else set()
        for name, weight in self.model.named_parameters():
            weight.requires_grad_(not any(part in name for part in frozen))
        groups = [
            {"params": [weight], "weight_decay": ADAM["weight_decay"] * (name in decayed)}
            for name, weight in self.model.named_parameters()
        ]
        self._optimizer = torch.optim.AdamW(groups, **ADAM)
        self._scheduler = get_scheduler(schedule[0], self._optimizer, *schedule[1:])

    def step(self, indices, rows=None, *, skip=False):
        rows = rows or self.rows
        batch = {name: field[torch.tensor(list(indices)) % len(field)] for name, field in rows.items()}
        batch["labels"] = batch["labels"].masked_fill(batch["position_ids"] == 0, -100)
        loss = self.model(**batch, use_cache=False).loss
        self._optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5).item()
        self.losses.append(loss.item())
        self.norms.append(math.inf if skip else norm)
        self.rates.append(self._scheduler.get_last_lr()[0])
        if not skip:
            self._optimizer.step()
            self._scheduler.step()

    def train(self, steps, skipped=()):
        for step in range(steps):
            self.step(range(8 * step, 8 * step + 8), skip=step + 1 in skipped)
        return self

    def assert_matches(self, rows, run_dir, tolerance=1e-4, update_tolerance=None):
        """The losses, the gradient norms, the rates, and each trained weight's change over the whole run."""
        assert column(rows, "loss") == pytest.approx(self.losses, rel=tolerance)
        norms = [math.inf if row.get("skipped") else row["grad_norm"] for row in rows]
        assert norms == pytest.approx(self.norms, rel=tolerance)
        assert column(rows, "lr") == self.rates
        ours, errors = stored(run_dir), {}
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                errors[name] = float(
                    (ours[name] - weight.detach()).norm() / (weight.detach() - self._start[name]).norm()
                )
        assert max(errors.values()) < (update_tolerance or tolerance), max(errors.items(), key=lambda item: item[1])


def train_by_document(model, workspace, steps):
    """Train as SGD_WITH_MOMENTUM says, and return each step's loss and gradient norm."""
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9), read_rows(workspace / "data.jsonl")
    results = []
    for step in range(steps):
        optimizer.zero_grad()
        base = model.get_base_model() if is_peft_model(model) else model
        loss = per_document_loss(base.train(), {name: field[8 * step : 8 * step + 8] for name, field in rows.items()})
        results.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()))
        optimizer.step()
    return results


def assert_same_steps(rows, expected):
    assert column(rows, "loss") == pytest.approx([loss for loss, _ in expected], rel=1e-4)
    assert column(rows, "grad_norm") == pytest.approx([norm for _, norm in expected], rel=1e-4)
