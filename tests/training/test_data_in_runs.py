"""What a run does with its data, on real ranks."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import ds_tp
from ds_tp.checkpoint.rotation import list_checkpoints
from ds_tp.data.chat import template
from ds_tp.training.inputs import load_inputs
from ds_tp.training.preflight import preflight
from tests.support.chat_templates import DATED, assistant, save_byte_tokenizer, user
from tests.support.data_samples import STORED
from tests.support.ranks import SHARED
from tests.support.tiny import column, make_workspace, read_metrics, read_rows, reuse_groups, run_config, train_on_ranks


def _train_in(folder, steps):
    from contextlib import chdir

    reuse_groups()
    with chdir(folder):
        trainer = ds_tp.Trainer(ds_tp.Config.from_file("run.json").updated({"train.steps": steps}))
        notices = list(trainer._notices)
        trainer.train()
    return notices


def test_a_run_of_the_first_release_ends_on_its_own_tokens(tmp_path):
    """That release trained on the prompts of these rows too. Its cache is gone."""
    folder = shutil.copytree(STORED / "run-format-1", tmp_path / "copy")
    expected = column(read_metrics(folder / "run"), "loss")
    for steps in (3, 4):
        (notices,) = SHARED.run(1, _train_in, folder, steps)
        assert any("an earlier ds_tp misread" in notice for notice in notices)
        assert column(read_metrics(folder / "run"), "loss") == pytest.approx(expected[:steps], rel=1e-5)


def test_a_run_of_the_second_release_ends_on_its_cut_chats_and_equal_shares(tmp_path):
    """That release cut these rows at the samples' ends, and drew as often from the small source as from the large."""
    folder = shutil.copytree(STORED / "run-format-2-sources", tmp_path / "copy")
    expected = read_metrics(folder / "run")
    for steps in (3, 4):  # the second time from a checkpoint of today's
        (notices,) = SHARED.run(1, _train_in, folder, steps)
        assert any("packed or mixed in another way" in notice for notice in notices)
    rows = read_metrics(folder / "run")
    for key in ("loss", "epoch"):
        assert column(rows, key) == pytest.approx(column(expected, key), rel=1e-5)
    assert rows[-1]["eval/loss"] == pytest.approx(expected[-1]["eval/loss"], rel=1e-5)


def test_an_old_run_whose_packing_cannot_be_repeated_is_refused(tmp_path, monkeypatch):
    """The rows are the same, but in a file that the old rules take for metadata."""
    monkeypatch.chdir(folder := shutil.copytree(STORED / "run-format-2-sources", tmp_path / "copy"))
    (folder / "in").mkdir()
    shutil.copy("large.jsonl", "in/large.json")
    (folder / "in" / "empty.jsonl").touch()
    sources = [{"path": "in", "weight": 1}, {"path": "small.jsonl", "weight": 1}]
    with pytest.raises(ds_tp.UserError, match=r"an earlier ds_tp packed in \+ small\.jsonl in another way"):
        preflight(ds_tp.Config.from_file("run.json").updated({"data.sources": sources}).resolved())


def test_a_new_stage_of_an_old_run_gets_todays_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "run-format-2-sources", tmp_path / "copy"))
    stage = ["train.resume=run", "train.output_dir=next", "data.seq_len=9"]
    inputs = load_inputs(ds_tp.Config.from_file("run.json", stage).resolved())
    assert inputs.dataset.is_best_fit and inputs.held_out.is_best_fit


def test_a_run_whose_file_replaced_the_whole_block_is_told_how_to_go_on(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "run-format-1", tmp_path / "copy"))
    (file := tmp_path / "ds.json").write_text(json.dumps({"train_micro_batch_size_per_gpu": 2}))
    larger = "deepspeed.train_batch_size=8"
    with pytest.raises(ds_tp.UserError, match=r"(?s)train_batch_size was 2.*deepspeed=FILE"):
        preflight(ds_tp.Config.from_file("run.json", [larger, f"deepspeed_config={file}"]).resolved())
    preflight(ds_tp.Config.from_file("run.json", [larger, f"deepspeed={file}"]).resolved())


def test_a_stored_lora_run_in_fp16_knows_its_base_and_goes_on(tmp_path):
    folder = shutil.copytree(STORED / "run-format-2-lora", tmp_path / "copy")
    expected = read_metrics(folder / "run")
    (notices,) = SHARED.run(1, _train_in, folder, 4)
    assert any("Resuming after step 2" in notice for notice in notices)
    for key in ("loss", "lr", "loss_scale"):  # processors round fp16 matmuls differently
        assert column(read_metrics(folder / "run"), key) == pytest.approx(column(expected, key), rel=2e-3)


def _train_on_day(config, day):
    class Clock(template.datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(2030, 1, day)

    reuse_groups()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(template, "datetime", Clock)
        patch.setattr("transformers.utils.chat_template_utils.datetime", Clock)
        ds_tp.Trainer(config).train()


def test_a_run_with_a_dated_template_resumes_on_a_later_day(tmp_path):
    workspace = make_workspace(tmp_path, vocab_size=264)
    (workspace / "data.jsonl").write_text(json.dumps({"messages": [user("Hi"), assistant("Hello")]}))
    for day in (1, 2):
        changes = {"model.tokenizer": save_byte_tokenizer(tmp_path / "tokenizer", DATED), "data.seq_len": 96}
        SHARED.run(1, _train_on_day, run_config(workspace, tmp_path / "run", steps=day, **changes), day)
        shutil.rmtree(workspace / "cache")
    assert column(read_metrics(tmp_path / "run"), "step") == [1, 2]


def _weighted(logprobs, samples):
    return -(logprobs.sum(1) * samples["reward"]).mean()


def _train_weighted(config):
    reuse_groups()
    ds_tp.Trainer(config, loss_fn=_weighted).train()


def test_a_loss_of_ones_own_gets_the_rows_further_fields(tmp_path):
    workspace = make_workspace(tmp_path, rows=8)
    rows = map(json.loads, (workspace / "data.jsonl").read_text().splitlines())
    lines = [json.dumps({"input_ids": row["input_ids"], "reward": i / 4 - 1}) for i, row in enumerate(rows)]
    (workspace / "data.jsonl").write_text("\n".join(lines))
    SHARED.run(4, _train_weighted, run_config(workspace, tmp_path / "run", {"pp": 2, "dp": 2}, steps=1))
    model, samples = AutoModelForCausalLM.from_pretrained(workspace / "model"), read_rows(workspace / "data.jsonl")
    ids = samples["input_ids"]
    loss = _weighted(model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0], samples)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    (row,) = read_metrics(tmp_path / "run")
    assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def _train_while_rewritten(config):
    reuse_groups()
    trainer, take_step = ds_tp.Trainer(config), ds_tp.Trainer.train_step

    def step():
        if trainer.step == 2:
            torch.distributed.barrier()
            if trainer.parallel_context.rank == 0:
                np.save(config.data.path, np.zeros(5, dtype=int))
            torch.distributed.barrier()
        return take_step(trainer)

    trainer.train_step = step
    with pytest.raises(ds_tp.RunError) as stop:
        trainer.train()
    return str(stop.value)


def test_a_token_file_rewritten_under_a_run_stops_it_with_its_work_saved(tmp_path):
    workspace, tokens = make_workspace(tmp_path), np.random.default_rng(0).integers(20, size=2400)
    np.save(tmp_path / "a.npy", tokens)
    config = run_config(workspace, tmp_path / "run", {"dp": 2}, steps=5, **{"data.path": tmp_path / "a.npy"})
    for message in SHARED.run(2, _train_while_rewritten, config):
        assert "a.npy was changed" in message and "Step 3 is saved" in message
    assert [path.name for path in list_checkpoints(tmp_path / "run")] == ["step-00000003"]
    np.save(tmp_path / "a.npy", tokens)
    unbroken = train_on_ranks(config.updated({"train.output_dir": tmp_path / "unbroken"}))
    assert column(train_on_ranks(config), "loss") == column(unbroken, "loss")


def _train_with_held_out_rewritten(config):
    reuse_groups()
    rank = torch.distributed.get_rank()
    config = config.updated({"data.eval_path": f"{config.data.eval_path}/{rank}.npy"})
    trainer = ds_tp.Trainer(config)
    if rank == 1:
        np.save(config.data.eval_path, np.zeros(5, dtype=int))
    with pytest.raises(ds_tp.RunError) as stop:
        trainer.train()
    return str(stop.value)


def test_a_held_out_file_rewritten_on_one_rank_stops_the_run_with_its_work_saved(tmp_path):
    for rank in (0, 1):
        np.save(tmp_path / f"{rank}.npy", np.arange(2400) % 20)
    settings = {"data.eval_path": tmp_path, "train.eval_every": 2}
    config = run_config(make_workspace(tmp_path / "in"), tmp_path / "run", {"tp": 2}, steps=5, **settings)
    for message in SHARED.run(2, _train_with_held_out_rewritten, config):
        assert "1.npy was changed" in message and "Step 2 is saved" in message
    assert [path.name for path in list_checkpoints(tmp_path / "run")] == ["step-00000002"]
    assert column(read_metrics(tmp_path / "run"), "step") == [1, 2]


def _start_on_own_rewards(config):
    reuse_groups()
    config = config.updated({"data.path": f"{config.data.path}/{torch.distributed.get_rank()}.jsonl"})
    with pytest.raises(ds_tp.UserError) as refusal:
        ds_tp.Trainer(config, loss_fn=_weighted)
    return str(refusal.value)


def test_ranks_whose_rows_differ_in_a_field_that_the_loss_gets_are_refused(tmp_path):
    for rank in (0, 1):
        (tmp_path / f"{rank}.jsonl").write_text(json.dumps({"input_ids": [1, 2, 3], "group": 7, "reward": rank}))
    config = run_config(make_workspace(tmp_path / "in"), tmp_path / "run", {"dp": 2}, **{"data.path": tmp_path})
    for message in SHARED.run(2, _start_on_own_rewards, config):
        assert "Rank 1" in message and "the field 'reward' of data.path" in message and "group" not in message
