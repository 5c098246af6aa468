"""What a script can do to its model, its loss, its gradients and its batches: each is honoured, or refused by name."""

import os
import random
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils import prune
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

import ds_tp
from tests.support.mixin_runs import PARALLEL, RANKS, Script, assert_exact, build, run
from tests.support.mixin_scripts import LOSSES, ends_hidden_by_the_mask, packed_with_every_label, streaming
from tests.support.parity import swept
from tests.support.tiny import describe, random_samples, tiny_model

TP_DP, CP_DP = {"tp": 2}, {"cp": 2}
SHORT = {"max_steps": 2}


@pytest.mark.parametrize(
    ("loss", "extras", "layout"),
    [
        ("the model's mean", ends_hidden_by_the_mask, {}),
        ("smoothed, from logits", None, TP_DP),
        swept("over the step's targets", None, CP_DP),
        (None, packed_with_every_label, CP_DP),
    ],
    ids=describe,
)
def test_a_script_s_loss_and_batches_give_the_result_of_one_process(llama, tmp_path, loss, extras, layout):
    assert_exact(Script(llama, arguments=SHORT, methods=LOSSES.get(loss), extras=extras), tmp_path, layout)


@pytest.mark.slow
def test_the_model_s_own_loss_has_no_balancing_term_that_only_trl_asks_for(mixtral, tmp_path):
    assert_exact(Script(mixtral, "SFTTrainer", SHORT, methods=LOSSES["the model's mean"]), tmp_path, TP_DP)


def _shuffled_with_no_seed(_model):
    rows = [{"input_ids": row} for row in (1 + random_samples(12, 9, vocab=100)["input_ids"]).tolist()]
    random.Random(torch.distributed.is_initialized() and torch.distributed.get_rank()).shuffle(rows)
    return {"train_dataset": rows, "eval_dataset": rows[:7]}


class _ShowsABatch:
    def train(self, **options):
        if self.is_world_process_zero():
            print(next(iter(self.get_train_dataloader())))
        return super().train(**options)


def test_ranks_whose_datasets_differ_all_take_the_first_rank_s_which_may_look_at_a_batch_alone(llama, tmp_path):
    assert_exact(Script(llama, arguments=SHORT, extras=_shuffled_with_no_seed, methods=_ShowsABatch), tmp_path, TP_DP)


class _SlowAtOneRow(list):
    """Each rank's workers are late with another batch."""

    def __getitem__(self, row):
        time.sleep(0.5 * (row == 4 * (int(os.environ["RANK"]) % 2)))
        return super().__getitem__(row)


def _rows_seen_with_late_workers(model, output):
    seen, rows = [], _SlowAtOneRow({"input_ids": [3 + row] * 4} for row in range(16))

    class Noting:
        def compute_loss(self, model, inputs, *args, **kwargs):
            seen.extend((inputs["input_ids"][:, 0] - 3).tolist())
            return super().compute_loss(model, inputs, *args, **kwargs)

    loading = {"dataloader_in_order": False, "dataloader_num_workers": 2, "train_sampling_strategy": "sequential"}
    script = Script(
        model, arguments=loading | {"max_steps": 2}, extras=lambda _: {"train_dataset": rows}, methods=Noting
    )
    build(script, output, TP_DP).train()
    return seen


@pytest.mark.slow
def test_batches_stay_in_order_though_the_script_allows_any(llama, tmp_path):
    assert PARALLEL.run(RANKS, _rows_seen_with_late_workers, llama, tmp_path) == [list(range(16))] * RANKS


def _streamed_evaluation(model):
    return {"eval_dataset": streaming(model)["train_dataset"].take(7)}


def test_the_short_last_batch_of_a_streamed_evaluation_weighs_by_its_rows(llama, tmp_path):
    assert_exact(Script(llama, arguments={"max_steps": 1}, extras=_streamed_evaluation), tmp_path, TP_DP)


class _WithOwnBatchSampler:
    def get_train_dataloader(self):
        size, rows = self.args.per_device_train_batch_size, len(self.train_dataset)
        batches = [list(range(start, min(start + size, rows))) for start in range(0, rows, size)]
        loader = DataLoader(self.train_dataset, batch_sampler=batches, collate_fn=self.data_collator)
        return self.accelerator.prepare(loader)


@pytest.mark.slow
def test_a_script_s_own_batches_are_joined_over_dp(llama, tmp_path):
    assert_exact(Script(llama, methods=_WithOwnBatchSampler), tmp_path, TP_DP)


def _with_token_types(_model):
    def collate(rows):
        ids = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
        return {"input_ids": ids, "labels": ids, "token_type_ids": 0 * ids}

    return {"data_collator": collate}


def test_token_types_that_mean_nothing_are_taken(llama, tmp_path):
    script = Script(llama, arguments=SHORT, extras=_with_token_types)
    assert run(script, tmp_path, TP_DP).column("loss") == pytest.approx(run(script, tmp_path).column("loss"), rel=1e-4)


# Refusals. A change is a function of the trainer, made before it shards its model, or after.


class _WithZLoss(transformers.LlamaForCausalLM):
    weight_of_z = 0.0

    def forward(self, input_ids=None, labels=None, **rest):
        outputs = super().forward(input_ids=input_ids, labels=labels, **rest)
        if labels is not None:
            outputs.loss = outputs.loss + self.weight_of_z * outputs.logits.logsumexp(-1).square().mean()
        return outputs


def _add_z_loss(trainer):
    trainer.model.__class__, trainer.model.weight_of_z = _WithZLoss, 1e-4


def _up(trainer):
    return trainer.model.model.layers[0].mlp.up_proj


def _at(event, action):
    callback = type("Callback", (transformers.TrainerCallback,), {event: lambda *_, model, **__: action(model)})
    return lambda trainer: trainer.add_callback(callback)


def _with(**methods):
    return lambda trainer: setattr(trainer, "__class__", type("Scripted", (type(trainer),), methods))


def _collating(change):
    def install(trainer):
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: change(dict(collate(rows)))

    return install


def _backward_by(backward):
    def training_step(self, model, inputs, _targets):
        loss = self.compute_loss(model, inputs)
        backward(self.accelerator, loss, model)
        return loss.detach()

    return _with(training_step=training_step)


def _read_the_norm(accelerator, loss, model):
    accelerator.backward(loss)
    float(accelerator.clip_grad_norm_(model.parameters(), 0.5))


def _penalised(_self, model, inputs, **_):
    return model(**inputs).loss + sum(weight.square().sum() for weight in model.parameters())


def _on_all_logits(_self, model, inputs, **_):
    inputs.pop("labels")
    return F.cross_entropy(model(**inputs).logits[:, :-1].transpose(1, 2), inputs["input_ids"][:, 1:])


def _by_rank(self):
    return DataLoader(
        self.train_dataset, 2, sampler=DistributedSampler(self.train_dataset), collate_fn=self.data_collator
    )


def _with_data(change):
    return lambda trainer: setattr(trainer, "train_dataset", change(trainer.train_dataset, trainer.args.process_index))


class _Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def _split_by_node(rows, rank):
    from datasets import Dataset, distributed

    return distributed.split_dataset_by_node(Dataset.from_list(rows).to_iterable_dataset(), rank, RANKS)


def _nothing(*_):
    return None


def _halve_the_head(model):
    model.lm_head.weight.data.mul_(0.5)


def _draw_on_one_tp_rank(_model):
    torch.rand(torch.distributed.get_rank() % 2)


def _drop_out_and_draw(trainer):
    trainer.model.config.attention_dropout = 0.1
    _at("on_step_end", _draw_on_one_tp_rank)(trainer)


ANY_TIME = [
    (lambda trainer: _up(trainer).register_forward_hook(_nothing), "layers.0.mlp.up_proj has a hook"),
    (lambda trainer: trainer.model.model.layers[1].register_forward_pre_hook(_nothing), "layers.1 has a hook"),
    (lambda trainer: _up(trainer).weight.register_hook(_nothing), "up_proj.weight has a hook on its gradient"),
    (
        lambda trainer: setattr(_up(trainer), "forward", _nothing),
        "forward.* of model.layers.0.mlp.up_proj was replaced",
    ),
    (lambda trainer: setattr(trainer.model, "loss_function", _nothing), "loss_function of this LlamaForCausalLM"),
]
BEFORE = [
    (lambda trainer: prune.l1_unstructured(_up(trainer), "weight", 0.5), "up_proj has a hook"),
    (lambda trainer: setattr(trainer.model, "forward", _nothing), "forward of the model was replaced"),
    (lambda trainer: setattr(trainer.args, "auto_find_batch_size", True), "auto_find_batch_size"),
    (_add_z_loss, "loss of _WithZLoss is not plain cross-entropy"),
    (_drop_out_and_draw, "tp ranks would drop different elements"),
    (_at("on_train_begin", lambda model: model.lm_head.requires_grad_(False) and None), "weight was frozen"),
    (_at("on_step_end", _halve_the_head), "weight was changed in place"),
    (_at("on_pre_optimizer_step", _halve_the_head), "weight was changed in place"),
    (_at("on_pre_optimizer_step", lambda model: model.lm_head.weight.grad), "uses a parameter's `grad`"),
    (_backward_by(lambda _, loss, __: loss.backward()), "Call self.accelerator.backward"),
    (_backward_by(lambda accelerator, loss, _: accelerator.backward(loss, retain_graph=True)), "one plain backward"),
    (_backward_by(lambda accelerator, _, model: accelerator.clip_grad_norm_(model.parameters(), 3)), "clips gradients"),
    (_backward_by(_read_the_norm), "reads the gradient's norm"),
    (_with(compute_loss=_penalised), r"The loss reads model\.\S+weight directly"),
    (
        _with(compute_loss=lambda _, model, inputs, **__: model(**inputs).loss * (1 + torch.distributed.get_rank())),
        "different losses",
    ),
    (_with(compute_loss=_on_all_logits), "uses the logits of padding"),
    (_with(_get_train_sampler=lambda _, rows: DistributedSampler(rows)), "has a DistributedSampler"),
    (_with_data(_split_by_node), "comes from split_dataset_by_node"),
    (_with_data(lambda rows, rank: rows[rank:]), "datasets differ in length"),
    (_with_data(lambda rows, rank: _Stream(rows[: 4 if rank == 1 else 8])), "datasets differ in length"),
    (_with(get_train_dataloader=_by_rank), "different batches.*DistributedSampler"),
    (_collating(lambda batch: batch | {"labels": batch["input_ids"]}), "labels that padding would have to predict"),
    (_collating(lambda batch: batch | {"token_type_ids": batch["attention_mask"]}), "cannot honour token_type_ids"),
    (_collating(lambda batch: batch | {"attention_mask": batch["input_ids"] % 2}), "in the middle of a row"),
    (
        _collating(lambda batch: batch | {"attention_mask": None, "position_ids": 1 + batch["input_ids"]}),
        "position_ids jump",
    ),
]
AFTER = [
    (lambda trainer: setattr(trainer.model.model, "norm", torch.nn.Identity()), "submodule.* of model was replaced"),
    (lambda trainer: _up(trainer).weight.data.zero_(), "up_proj.weight was changed in place"),
    (lambda trainer: setattr(trainer.args, "max_grad_norm", 2.0), "clips gradients to 2.0"),
    (lambda trainer: setattr(trainer.args, "learning_rate", 0.5), "learning_rate: it was changed too late"),
    (lambda trainer: setattr(trainer.args, "gradient_accumulation_steps", 2), "accumulation_steps: it was changed"),
    (lambda trainer: setattr(trainer, "optimizer", None), "optimizer was replaced"),
]


def _refusals(model, output, is_sharded):
    for change, message in ANY_TIME + (AFTER if is_sharded else BEFORE):
        trainer = build(Script(model, arguments=SHORT | {"gradient_accumulation_steps": 1}), output, TP_DP)
        if is_sharded:
            trainer.evaluate()
        change(trainer)
        with pytest.raises(ds_tp.UserError, match=message):
            trainer.train()


@pytest.mark.parametrize("is_sharded", [False, True], ids=["before sharding", "after"])
def test_what_would_not_have_its_effect_is_refused(llama, tmp_path, is_sharded):
    PARALLEL.run(RANKS, _refusals, llama, tmp_path, is_sharded)


def _refused_beside_training(model, output):
    trainer = build(Script(model, lora={"r": 2}, wraps_model=True), output, TP_DP)
    trainer.evaluate()
    assert trainer.accelerator.unwrap_model(trainer.model_wrapped) is trainer.model
    with trainer.model.register_forward_hook(_nothing), pytest.raises(ds_tp.UserError, match="PeftModel has a hook"):
        trainer.evaluate()
    head = trainer.model.get_output_embeddings().weight.data
    original, editor = head.clone(), transformers.TrainerCallback()
    editor.on_prediction_step = lambda *_, **__: _halve_the_head(trainer.model)
    trainer.add_callback(editor)
    with pytest.raises(ds_tp.UserError, match="changed in place"):  # after the first batch's check
        trainer.evaluate()
    trainer.remove_callback(editor)
    head.copy_(original)
    if trainer.args.process_index == 1:
        trainer.model.get_output_embeddings().weight.data.zero_()
    with pytest.raises(ds_tp.UserError, match="changed in place"):
        trainer.save_model()
    trainer.add_callback(type("WandbCallback", (transformers.TrainerCallback,), {}))
    with mock.patch.dict(os.environ, WANDB_LOG_MODEL="end"), pytest.raises(ds_tp.UserError, match="WANDB_LOG_MODEL"):
        trainer.train()


def test_a_hook_on_a_peft_model_an_edit_before_saving_and_a_logger_that_saves_alone_are_refused(llama, tmp_path):
    PARALLEL.run(RANKS, _refused_beside_training, llama, tmp_path)


def _refused_models(model, output):
    stray = torch.nn.Parameter(torch.ones(1))
    script = Script(model, extras=lambda model: {"optimizers": (torch.optim.SGD([*model.parameters(), stray]), None)})
    with pytest.raises(ds_tp.UserError, match="a parameter that is not the model's"):
        build(script, output, TP_DP).train()
    gpt2 = replace(script, extras=lambda model: {"model": tiny_model(model_type="gpt2")} | _with_token_types(model))
    with pytest.raises(ds_tp.UserError, match="cannot honour token_type_ids"):  # it embeds them, zeros too
        build(gpt2, output, TP_DP).train()


@pytest.mark.slow
def test_a_parameter_or_an_input_that_would_be_dropped_is_refused(llama, tmp_path):
    PARALLEL.run(RANKS, _refused_models, llama, tmp_path)
