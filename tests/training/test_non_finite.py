"""A non-finite step changes nothing, names its rows, and can be skipped."""

import contextlib
import io
import json
import math
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from deepspeed.runtime.lr_schedules import WarmupLR
from transformers import AutoModelForCausalLM

import ds_tp
from ds_tp.checkpoint.manifest import read_manifest
from ds_tp.checkpoint.rotation import list_checkpoints, step_of
from ds_tp.engine.backend import Backend
from ds_tp.launch.failures import Failure
from ds_tp.report import read_run, write_report
from tests.support import wandb_file
from tests.support.ranks import SHARED
from tests.support.tiny import (
    column,
    deepspeed_config,
    describe,
    random_samples,
    read_metrics,
    read_rows,
    relative_error,
    reuse_groups,
    run_config,
    shared_context,
    stored,
    tiny_model,
)

MOMENTUM = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}}
WARMUP = {"warmup_min_lr": 1e-3, "warmup_max_lr": 1e-2, "warmup_num_steps": 9}


def on_last_rank(value, otherwise):
    return value if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1 else otherwise


POISONS = {
    "loss and gradient, on one rank": lambda logprobs, _: logprobs.mean() * on_last_rank(math.nan, 1),
    "loss alone, on one rank": lambda logprobs, _: logprobs.mean() + on_last_rank(math.inf, 0),
    "loss that passes no gradient": lambda logprobs, _: logprobs.clamp(min=1).mean() + math.nan,
    "gradient alone": lambda logprobs, _: (logprobs - logprobs.detach()).sqrt().mean(),
}


def _state(engine):
    state = Backend(engine).optimizer.state
    held = {
        piece.name: {"weights": piece.master_buffer, **state.get(piece.master_buffer, {})}
        for piece in Backend(engine).fragments()
    }
    held["buffers"] = dict(Backend(engine).model.named_buffers())
    return {(name, kind): value.detach().clone() for name, kinds in held.items() for kind, value in kinds.items()}


def _poisoned_between_good_steps(layout, zero, bf16):
    context, samples = shared_context(layout), random_samples(4, 8)

    def build():
        model = ds_tp.parallelize(tiny_model(tie_word_embeddings=True), context)
        model.register_buffer("calls", torch.tensor(0))
        model.register_forward_pre_hook(lambda module, _: setattr(module, "calls", module.calls + 1))
        return ds_tp.initialize(model, context, deepspeed_config(zero, clip=0, bf16={"enabled": bf16}))

    engine, unharmed = build(), build()
    for poisons in (list(POISONS)[:1], POISONS):  # the first comes before the optimizer has any state
        before = _state(engine)
        for name in poisons:
            assert not ds_tp.train_step(engine, samples, POISONS[name]).grad_norm.isfinite(), name
            torch.testing.assert_close(_state(engine), before, rtol=0, atol=0)
        assert ds_tp.train_step(engine, samples) == ds_tp.train_step(unharmed, samples)
    torch.testing.assert_close(_state(engine), _state(unharmed), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layout", "zero", "bf16"),
    [
        *[({"tp": 2}, 0, bf16) for bf16 in (False, True)],
        *[({"pp": 2}, zero, bf16) for zero, bf16 in ((0, False), (0, True), (1, True))],
        *[({"dp": 2}, zero, bf16) for zero, bf16 in ((1, False), (2, True))],
        *[({"cp": 2}, 3, bf16) for bf16 in (False, True)],
    ],
    ids=describe,
)
def test_a_non_finite_step_changes_no_bit_and_leaves_no_trace(layout, zero, bf16):
    SHARED.run(2, _poisoned_between_good_steps, layout, zero, bf16)


def _own_loop_with_momentum(folder):
    context = shared_context({})
    ours, resumed, theirs = (torch.manual_seed(0) and torch.nn.Linear(4, 4) for _ in range(3))
    engines = [
        ds_tp.initialize(model, context, deepspeed_config(0, 1, 1, 0, optimizer=MOMENTUM)) for model in (ours, resumed)
    ]
    optimizer, inputs = torch.optim.SGD(theirs.parameters(), **MOMENTUM["params"]), torch.randn(3, 4)
    engines[0].backward(engines[0](inputs).sum() * math.nan)
    engines[0].step()
    ds_tp.save_checkpoint(engines[0], folder)
    ds_tp.load_checkpoint(engines[1], folder)
    for row in inputs:
        for engine in engines:
            engine.backward(engine(row).square().sum())
            engine.step()
        optimizer.zero_grad()
        theirs(row).square().sum().backward()
        optimizer.step()
    return ours.weight.detach(), resumed.weight.detach(), theirs.weight.detach()


def test_momentum_after_a_non_finite_first_gradient_is_torch_s(tmp_path):
    ours, resumed, theirs = SHARED.run(1, _own_loop_with_momentum, tmp_path / "saved")[0]
    torch.testing.assert_close([ours, resumed], [theirs, theirs])


POISONED_TOKEN = 100


def poisoned_config(workspace, folder, lines, *arguments, **changes):
    """Of 64 rows, read in order and 8 per step, those on `lines` hold the poisoned token."""
    rows = [json.loads(line) for line in (workspace / "data.jsonl").read_text().splitlines()]
    for line, row in enumerate(rows, 1):
        row["input_ids"] = [POISONED_TOKEN if line in lines else token % POISONED_TOKEN for token in row["input_ids"]]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    changes |= {"data.path": folder / "rows.jsonl", "data.shuffle": False}
    return run_config(workspace, folder / "run", *arguments, **changes)


def _poison_embedding(_, inputs, output):
    return output.masked_fill((inputs[0] == POISONED_TOKEN).unsqueeze(-1), math.nan)


def _poisoned_run(config, loss_fn=None, save=True):
    """The error, if any, and what was printed. Each step draws one random number."""
    reuse_groups()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        trainer = ds_tp.Trainer(config, loss_fn=loss_fn)
        if loss_fn is None:
            trainer.model.model.embed_tokens.register_forward_hook(_poison_embedding)
        step = Backend.train_step
        try:
            with mock.patch.object(Backend, "train_step", lambda *arguments: (torch.rand(()), step(*arguments))[1]):
                trainer.train(save=save)
        except ds_tp.RunError as error:
            return str(error), output.getvalue()
    return None, output.getvalue()


def poisoned_run(config, *arguments, **keywords):
    results = SHARED.run(config.parallelism.world_size, _poisoned_run, config, *arguments, **keywords)
    assert len({error for error, _ in results}) == 1
    return results[0]


def lines_in(text):
    return [int(line) for line in re.findall(r"rows\.jsonl, line (\d+)", text)]


def untouched_run(workspace, data, steps):
    """The losses, rates and last weights of transformers and torch, which leave out a step with a poisoned row."""
    model, rows = AutoModelForCausalLM.from_pretrained(workspace / "model"), read_rows(data)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    scheduler, losses, rates = WarmupLR(optimizer, **WARMUP), [], []
    for step in range(steps):
        batch = {name: field[8 * step : 8 * step + 8] for name, field in rows.items()}
        batch["labels"] = batch["labels"].masked_fill(batch["position_ids"] == 0, -100)
        rates.append(optimizer.param_groups[0]["lr"])
        losses.append(None)
        if POISONED_TOKEN not in batch["input_ids"]:
            loss = model(**batch, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            losses[-1] = pytest.approx(loss.item(), rel=1e-5)
        scheduler.step()
    return losses, rates, {name: weight.detach() for name, weight in model.named_parameters()}


def test_a_run_stops_saved_and_skips_on_in_other_layouts_as_one_process_does(workspace, tmp_path):
    changes = {"deepspeed.scheduler": {"type": "WarmupLR", "params": WARMUP}, "train.keep_last": 1}

    def leg(layout, zero, limit):
        settings = changes | {"train.max_skipped_steps": limit}
        return poisoned_run(poisoned_config(workspace, tmp_path, (22, 25, 31, 47), layout, zero, 8, **settings))

    error, printed = leg({"dp": 2}, 2, 0)
    (checkpoint,) = list_checkpoints(tmp_path / "run")
    assert error.startswith("Step 3 gave a non-finite result")
    assert (step_of(checkpoint), lines_in(error), lines_in(printed)) == (2, [22], [22])
    last_line = Failure.of_error(ds_tp.RunError(error), 0).last_line
    assert all(part in last_line for part in ("train.max_skipped_steps=1", str(checkpoint), "line 22"))

    for layout, zero in (({"pp": 2}, 0), ({"tp": 2}, 1)):  # the second must remember the skip of the first
        error, printed = leg(layout, zero, 1)
        assert error.startswith("Step 4 gave")
        assert "after 1 skipped in a row. To skip it, run again with train.max_skipped_steps=2" in error
        assert (lines_in(error), list(map(step_of, list_checkpoints(tmp_path / "run")))) == ([25, 31], [2, 3])

    error, printed = leg({"cp": 2}, 3, 2)
    assert (error, lines_in(printed), "skipped  3 of 8 steps" in printed) == (None, [25, 31, 47], True)
    losses, rates, weights = untouched_run(workspace, tmp_path / "rows.jsonl", 8)
    rows, manifest = read_metrics(tmp_path / "run"), read_manifest(list_checkpoints(tmp_path / "run")[-1])
    assert (column(rows, "loss"), column(rows, "lr")) == (losses, rates)
    assert [row["step"] for row in rows if row.get("skipped")] == [3, 4, 6]
    assert (manifest.step, manifest.optimizer["counters"]) == (8, {"step": 5})
    assert all(relative_error(weight, weights[name]) < 1e-4 for name, weight in stored(tmp_path / "run").items())

    unbroken = poisoned_config(workspace, tmp_path, (22, 25, 31, 47), {}, 0, 8, **changes)
    poisoned_run(unbroken.updated({"train.output_dir": tmp_path / "unbroken", "train.max_skipped_steps": 2}))
    assert column(read_metrics(tmp_path / "unbroken"), "loss") == losses
    assert read_manifest(list_checkpoints(tmp_path / "unbroken")[-1]).random_states == manifest.random_states


def _by_row(logprobs, samples):
    return -logprobs.mean() + (math.nan if POISONED_TOKEN in samples["input_ids"] else 0)


def _by_pair(logprobs, samples):
    return _by_row(logprobs.view(-1, 2, logprobs.shape[1]), samples)


@pytest.mark.parametrize(("loss_fn", "lines"), [(_by_row, [6]), (_by_pair, [5, 6, 7, 8])])
def test_an_own_loss_is_narrowed_to_the_sample_or_else_the_micro_batch(workspace, tmp_path, loss_fn, lines):
    error, _ = poisoned_run(poisoned_config(workspace, tmp_path, (6,), {"pp": 2}), loss_fn)
    assert (lines_in(error), "nothing to save" in error, list_checkpoints(tmp_path / "run")) == (lines, True, [])


def _non_finite_gradient(*arguments):
    return POISONS["gradient alone"](*arguments)


def test_with_finite_losses_all_rows_are_named_and_a_long_list_goes_to_a_file(workspace, tmp_path):
    config = poisoned_config(workspace, tmp_path, (), **{"deepspeed.train_batch_size": 40})
    error, _ = poisoned_run(config, _non_finite_gradient, save=False)
    assert "Each of its 40 samples has a finite loss" in error
    assert lines_in(error) == list(range(1, 33))
    assert lines_in(Path(re.search(r"and 8 more; (.*) lists all", error)[1]).read_text()) == list(range(1, 41))


def test_a_skipped_first_step_is_saved_resumed_and_reported(workspace, tmp_path):
    changes = {"deepspeed.optimizer": MOMENTUM, "train.max_skipped_steps": 1}
    config = poisoned_config(workspace, tmp_path, (1, 17), **changes)
    assert poisoned_run(config.updated({"train.steps": 1}))[0] is None
    assert poisoned_run(config.updated({"wandb.mode": "offline"}))[0] is None
    rows = read_metrics(tmp_path / "run")
    assert [(row["loss"], row["grad_norm"], row["skipped"]) for row in rows[::2]] == [(None, None, 1)] * 2
    assert [row.get("skipped") for row in wandb_file.read_run(tmp_path / "run")[1]] == [1, None, 1]
    write_report([read_run(tmp_path / "run")], tmp_path / "report.html")
    assert f"last loss {rows[1]['loss']:.4f}, 2 skipped as non-finite" in (tmp_path / "report.html").read_text()
