"""Saved models, checkpoints and resuming."""

import copy
import io
import json
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import count
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.trainer_pt_utils import LengthGroupedSampler

import ds_tp
from ds_tp.checkpoint.manifest import MANIFEST, read_manifest
from ds_tp.integrations import checkpoint_folders
from tests.support.mixin_runs import (
    CP_DP,
    EVERY_STEP,
    PARALLEL,
    RANKS,
    STOCK,
    TP_CP,
    TP_DP,
    Script,
    assert_exact,
    build,
    resumed,
    run,
    save_model,
    weights_in,
    zero,
)
from tests.support.parity import swept


def test_a_checkpoint_is_a_whole_model_and_resumes_in_another_layout(llama, tmp_path):
    script = Script(llama)
    first = assert_exact(script.changed(**EVERY_STEP, save_total_limit=3), tmp_path, TP_CP, stock=script)
    stock, last = run(script, tmp_path), first.folder / "checkpoint-3"
    assert {path.name for path in stock.folder.iterdir()} <= {path.name for path in last.iterdir()}
    for name in ("config.json", "generation_config.json"):
        assert json.loads((last / name).read_text()) == json.loads((stock.folder / name).read_text())
    assert AutoTokenizer.from_pretrained(last).pad_token == "<pad>"
    loaded, expected = (AutoModelForCausalLM.from_pretrained(each).state_dict() for each in (last, stock.folder))
    torch.testing.assert_close(loaded, expected)
    # train_loss is the mean over the steps of one call.
    again = resumed(script.changed(**zero(3)), first, 1)
    assert_exact(again, tmp_path, TP_DP, ignoring=("train_loss",), stock=script)


@pytest.mark.slow
def test_experts_resume_with_another_ep(mixtral, tmp_path):
    script = Script(mixtral)
    first = run(script.changed(**EVERY_STEP), tmp_path, TP_DP | {"ep": 4})
    assert_exact(resumed(script, first, 2), tmp_path, CP_DP, ignoring=("train_loss",), stock=script)


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_a_resume_with_dropout_changes_no_bit(tmp_path, kind, step):
    script = Script(save_model(tmp_path / "model", model_type="gpt2"), kind, {"max_steps": 4})
    whole = run(script.changed(**EVERY_STEP), tmp_path, TP_DP)
    second = run(resumed(script, whole, step), tmp_path, TP_DP)
    assert second.column("loss") == whole.column("loss")
    torch.testing.assert_close(weights_in(second.folder), weights_in(whole.folder), rtol=0, atol=0)


@pytest.mark.slow
def test_the_best_model_is_loaded_at_the_end(llama, tmp_path):
    best = {"eval_strategy": "steps", "load_best_model_at_end": True, "save_total_limit": 1}
    parallel = assert_exact(Script(llama, arguments=EVERY_STEP | best | zero(3)), tmp_path, TP_DP)
    losses = parallel.column("eval_loss")
    assert losses[-1] == pytest.approx(min(losses)) != losses[-2]
    assert len(list(parallel.folder.glob("checkpoint-*"))) == 1


class _TrainsTwice:
    def train(self, **options):
        super().train(**options)
        return super().train(**options)


def test_loading_the_best_model_leaves_the_optimizer_as_it_is(llama, tmp_path):
    best = {"eval_strategy": "steps", "load_best_model_at_end": True, "max_steps": 2}
    parallel = assert_exact(Script(llama, arguments=EVERY_STEP | best, methods=_TrainsTwice), tmp_path, TP_DP)
    first, last, loaded = parallel.column("eval_loss")
    assert loaded == pytest.approx(first) != last


def _evaluate_save_and_train_twice(script, output, layout):
    trainer = build(script, output, layout)
    loss = trainer.evaluate()["eval_loss"]
    trainer.save_model(output / "untrained")
    trainer.train()
    trainer.train()
    trainer.train(resume_from_checkpoint=True)
    return loss, trainer.evaluate()["eval_loss"]


@pytest.mark.slow
def test_the_methods_work_in_any_order(llama, tmp_path):
    script = Script(llama, "SFTTrainer", {"save_strategy": "steps", "save_steps": 2})
    actual = PARALLEL.run(RANKS, _evaluate_save_and_train_twice, script.changed(**zero(3)), tmp_path / "a", TP_DP)
    (expected,) = STOCK.run(1, _evaluate_save_and_train_twice, script, tmp_path / "b", None)
    assert actual == [pytest.approx(expected, rel=1e-4)] * RANKS
    torch.testing.assert_close(weights_in(tmp_path / "a" / "untrained"), weights_in(llama), rtol=0, atol=0)


def _frozen_embedding(model):
    model.get_input_embeddings().requires_grad_(False)
    torch.manual_seed(0)
    model.model.norm.register_buffer("table", torch.randn(5))
    return {}


def _save_before_and_after_a_step(script, output):
    trainer = build(script, output, TP_DP)
    given = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
    trainer.save_model(output / "untrained")
    trainer.train()
    return given


@pytest.mark.parametrize(("precision", "stage"), [("bf16", 3), swept("bf16", 0), swept("fp16", 1)])
def test_a_16_bit_run_saves_what_it_did_not_train_bit_for_bit(llama, tmp_path, precision, stage):
    arguments = EVERY_STEP | zero(stage, **{precision: {"enabled": True}}) | {precision: True, "max_steps": 1}
    script = Script(llama, arguments=arguments, extras=_frozen_embedding)
    given = PARALLEL.run(RANKS, _save_before_and_after_a_step, script, tmp_path)[0]
    del given["lm_head.weight"]  # tied
    torch.testing.assert_close(weights_in(tmp_path / "untrained"), given, rtol=0, atol=0)
    saved = weights_in(tmp_path / "checkpoint-1")
    unchanged = {name for name in given if torch.equal(saved[name], given[name])}
    assert unchanged == {"model.embed_tokens.weight", "model.norm.table"}


def _edit_configs(script, output, layout):
    trainer = build(script, output, layout)
    model, first_config = trainer.model, trainer.model.config
    trainer.evaluate()
    first_config.held_by_the_script, model.config.use_cache = 1, True
    model.generation_config = GenerationConfig(max_new_tokens=7)
    trainer.save_model(output / "edited")
    model.config = copy.deepcopy(model.config)
    model.config.max_position_embeddings = 77
    trainer.save_model(output / "replaced")
    files = ("config.json", "generation_config.json")
    return [(output / folder / name).read_text() for folder in ("edited", "replaced") for name in files]


def test_the_configs_are_saved_as_the_script_left_them(mixtral, tmp_path):
    """Sharding changes the attention and the balancing loss in its own copy of the config."""
    script = Script(mixtral, "SFTTrainer")
    (expected,) = STOCK.run(1, _edit_configs, script, tmp_path / "stock", None)
    assert PARALLEL.run(RANKS, _edit_configs, script, tmp_path / "parallel", TP_CP)[0] == expected


def _read_afterwards(script, output):
    import peft

    trainer = build(script, output, TP_DP)
    model = trainer.model
    layer = next(module for module in model.modules() if hasattr(module, "self_attn"))

    def counts():
        of_adapter = model.get_nb_trainable_parameters() if script.lora else model.model.num_parameters()
        return model.num_parameters(), model.num_parameters(True), trainer.get_num_trainable_parameters(), of_adapter

    expected = counts()
    trainer.evaluate()
    assert counts() == expected
    reads = [model.state_dict, layer.state_dict, layer.mlp.up_proj.state_dict, trainer.model_wrapped.state_dict]
    reads += [lambda: torch.save(model, io.BytesIO()), lambda: copy.deepcopy(layer)]
    reads += [lambda: model.base_model.save_pretrained(output), lambda: model.resize_token_embeddings(200)]
    reads += [lambda: model.load_state_dict({}, strict=False), lambda: layer.load_state_dict({}, strict=False)]
    if script.lora:
        reads += [lambda: peft.get_peft_model_state_dict(model), model.merge_and_unload, model.base_model.unload]
        model.peft_config["default"] = replace(model.peft_config["default"], base_model_name_or_path=str(output))
        model.config.save_pretrained(output)
    else:
        assert layer.input_layernorm.state_dict()["weight"].shape == (model.config.hidden_size,)
    for read in reads:
        with pytest.raises(ds_tp.UserError, match=r"trainer\.save_model\(\)"):
            read()
    trainer.save_model()


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["full", "lora"])
def test_what_a_script_reads_from_a_sharded_model_is_whole_or_refused(llama, tmp_path, lora):
    PARALLEL.run(RANKS, _read_afterwards, Script(llama, lora=lora, wraps_model=True), tmp_path)
    if lora:
        assert json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"] == str(tmp_path)


class _Killed(BaseException):
    pass


def _write_folder(checkpoint, content):
    checkpoint.mkdir(parents=True)
    for name in ("weights", checkpoint_folders.TRAINER_STATE):
        (checkpoint / name).write_text(content)


@pytest.mark.parametrize("step", [2, 4], ids=["the same step again", "a later step"])
def test_a_kill_at_any_rename_or_removal_leaves_a_whole_checkpoint(tmp_path, monkeypatch, step):
    def dying(function, calls, last):
        def call(*args, **kwargs):
            if next(calls) == last:
                raise _Killed
            return function(*args, **kwargs)

        return call

    seen = []
    for last in count():
        run_dir, calls, is_done = tmp_path / str(last), count(), False
        _write_folder(run_dir / "checkpoint-2", "old")
        with monkeypatch.context() as patch, suppress(_Killed):
            for name in ("rename", "unlink", "rmdir"):
                patch.setattr(os, name, dying(getattr(os, name), calls, last))
            _write_folder(staged := checkpoint_folders.begin(run_dir) / f"checkpoint-{step}", "new")
            checkpoint_folders.commit(staged, run_dir)
            checkpoint_folders.rotate(run_dir, 1, {run_dir / staged.name})
            is_done = True
        checkpoint_folders.recover(run_dir)
        contents = [[file.read_text() for file in folder.iterdir()] for folder in sorted(run_dir.iterdir())]
        assert contents and all(each in (["old"] * 2, ["new"] * 2) for each in contents)
        seen.append(contents[-1][0])
        if is_done:
            break
    assert seen == sorted(seen, reverse=True) and seen[0] == "old" and contents == [["new"] * 2]


def test_rotation_removes_an_unfinished_checkpoint_before_a_whole_one(tmp_path):
    for step in (2, 3):
        _write_folder(tmp_path / f"checkpoint-{step}", "whole")
    (tmp_path / "checkpoint-4").mkdir()
    checkpoint_folders.rotate(tmp_path, 2, {tmp_path / "checkpoint-3"})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-2", "checkpoint-3"]


def _die_in_a_save_and_resume(script, output):
    trainer = build(script, output, TP_DP)
    save_rng_state = trainer._save_rng_state

    def dying(folder):
        if trainer.state.global_step == 2:
            raise _Killed
        save_rng_state(folder)

    trainer._save_rng_state = dying
    with pytest.raises(_Killed):
        trainer.train()
    assert [path.name for path in output.glob("checkpoint-*")] == ["checkpoint-1"]
    torch.distributed.barrier()
    if trainer.is_world_process_zero():  # as an earlier version left it
        shutil.copytree(output / "checkpoint-1", output / "checkpoint-2", ignore=shutil.ignore_patterns("trainer_*"))
    trainer = build(script, output, TP_DP)
    with pytest.warns(UserWarning, match="checkpoint-2 is unfinished.*Falling back to .*checkpoint-1"):
        trainer.train(resume_from_checkpoint=True)


def test_a_resume_after_a_kill_in_a_save_goes_on_from_the_last_whole_checkpoint(llama, tmp_path):
    script, output = Script(llama), tmp_path / "run"
    PARALLEL.run(RANKS, _die_in_a_save_and_resume, script.changed(**EVERY_STEP, save_total_limit=1), output)
    assert sorted(path.name for path in output.iterdir()) == ["_ds_tp_metrics", "checkpoint-3"]
    torch.testing.assert_close(weights_in(output / "checkpoint-3"), weights_in(run(script, tmp_path).folder))


def _resume_with_other_sizes(script, output):
    build(script.changed(**EVERY_STEP), output, TP_DP).train()
    for step in (1, 2):  # within an epoch, and at its end
        checkpoint = output / f"checkpoint-{step}"
        for words in ("8 samples per step, and this run has 4", "another number of samples per step than"):
            with pytest.raises(ds_tp.UserError, match=f"{words}.*gradient_accumulation_steps"):
                build(script.changed(gradient_accumulation_steps=1), output, TP_DP).train(str(checkpoint))
            torch.distributed.barrier()
            if torch.distributed.get_rank() == 0:  # as the first release wrote it
                manifest = replace(read_manifest(checkpoint / "ds_tp"), metadata={})
                (checkpoint / "ds_tp" / MANIFEST).write_text(manifest.to_json())
            torch.distributed.barrier()
    same = script.changed(per_device_train_batch_size=8, gradient_accumulation_steps=1)
    return build(same, output, TP_CP).train(str(output / "checkpoint-1")).global_step


def test_a_resume_with_other_samples_per_step_is_refused(llama, tmp_path):
    script = Script(llama, arguments={"max_steps": 2})
    assert PARALLEL.run(RANKS, _resume_with_other_sizes, script, tmp_path) == [2] * RANKS


class _Recording:
    def training_step(self, model, inputs, *args):
        self.seen += inputs["input_ids"][:, 0].tolist()
        return super().training_step(model, inputs, *args)


def _numbered(is_streamed):
    from datasets import Dataset

    rows = Dataset.from_list([{"input_ids": [3 + number] * (2 + number * 7 % 9)} for number in range(32)])
    return rows.to_iterable_dataset(4) if is_streamed else rows


def _samples_of_a_run_with_no_recorded_order(model, output, is_streamed):
    from accelerate.data_loader import prepare_data_loader

    order = {} if is_streamed else {"train_sampling_strategy": "group_by_length"}
    script = Script(model, arguments=EVERY_STEP | order, methods=_Recording)
    script = replace(script, extras=lambda _: {"train_dataset": _numbered(is_streamed)})

    def seen(resume=None):
        trainer = build(script, output, TP_DP)
        trainer.seen = []
        trainer.train(resume and str(output / resume))
        return trainer.seen

    seen()
    if torch.distributed.get_rank() == 0:
        manifest = replace(read_manifest(output / "checkpoint-1" / "ds_tp"), metadata={})
        (output / "checkpoint-1" / "ds_tp" / MANIFEST).write_text(manifest.to_json())
    torch.distributed.barrier()
    with mock.patch("torch.randperm", lambda size, **_: torch.arange(size)):
        resumed, resumed_again, by_rank = seen("checkpoint-1"), seen("checkpoint-2"), []
        for rank in range(2):  # as each dp rank read them
            rows = _numbered(is_streamed)
            sampler = None if is_streamed else LengthGroupedSampler(4, rows)
            loader = DataLoader(rows, 2, sampler=sampler, collate_fn=lambda rows: [row["input_ids"][0] for row in rows])
            by_rank.append(list(prepare_data_loader(loader, num_processes=2, process_index=rank)))
    expected = [sample for batches in zip(*by_rank, strict=True) for batch in batches for sample in batch]
    assert (resumed, resumed_again) == (expected[8:24], expected[16:24])


@pytest.mark.slow
@pytest.mark.parametrize("is_streamed", [False, True], ids=["grouped by length", "streamed"])
def test_a_run_whose_dp_ranks_ordered_their_own_samples_goes_on_in_that_order(llama, tmp_path, is_streamed):
    PARALLEL.run(RANKS, _samples_of_a_run_with_no_recorded_order, llama, tmp_path, is_streamed)
