"""Epochs, schedules, weight decay, mixtures, stages and callbacks, against one untouched process."""

import io
import json
from contextlib import redirect_stdout

import pytest
import torch
from transformers import TrainingArguments, get_scheduler

import ds_tp
from ds_tp import Callback
from ds_tp.checkpoint.rotation import list_checkpoints, step_of
from ds_tp.engine.parameter_groups import spared_parameters
from ds_tp.engine.schedule import FactorLR
from ds_tp.errors import UserError
from ds_tp.training.preflight import in_steps, preflight
from ds_tp.training.schedule import NAMES, schedule_of
from tests.support.configs import make, refusal
from tests.support.parity import swept
from tests.support.ranks import SHARED
from tests.support.stock import WITH_ADAM, Stock
from tests.support.tiny import (
    column,
    describe,
    make_workspace,
    random_samples,
    read_metrics,
    read_rows,
    reuse_groups,
    run_config,
    tiny_model,
    train_on_ranks,
)

KWARGS = {
    "cosine_with_restarts": {"num_cycles": 3},
    "polynomial": {"power": 2, "lr_end": 1e-5},
    "inverse_sqrt": {"timescale": 7},
    "cosine_with_min_lr": {"min_lr": 2e-5},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1, "warmup_lr_rate": 0.2},
    "warmup_stable_decay": {"num_decay_steps": 9, "decay_type": "1-sqrt"},
}
ALL = ["norm", "bias", "embedding"]


def _said(config, callbacks=()):
    reuse_groups()
    with redirect_stdout(io.StringIO()) as output:
        ds_tp.Trainer(config, callbacks=callbacks).train()
    return output.getvalue()


def said(config, *arguments):
    """Train, and return what the terminal shows."""
    return SHARED.run(config.parallelism.world_size, _said, config, *arguments)[0]


def write_rows(path, rows, length, seed):
    samples = random_samples(rows, length, seed, documents=0.1, masked=0.2)
    path.write_text(
        "\n".join(json.dumps({name: field[row].tolist() for name, field in samples.items()}) for row in range(rows))
    )
    return read_rows(path)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_schedule_is_transformers_value_for_value(name):
    kwargs = KWARGS.get(name, {})
    ratio = {} if name == "constant" else {"warmup_ratio": 0.07}  # transformers ignores it there, so we refuse it
    config = make(train={"steps": 40, "lr_scheduler_type": name, "lr_scheduler_kwargs": kwargs, **ratio})
    ours, theirs = (torch.optim.SGD([torch.zeros(1)], lr=1e-4) for _ in range(2))
    warmup = TrainingArguments(warmup_steps=0.07, use_cpu=True).get_warmup_steps(40)
    schedulers = FactorLR(schedule_of(config), ours), get_scheduler(name, theirs, warmup, 40, kwargs)
    for _ in range(40):
        assert ours.param_groups[0]["lr"] == theirs.param_groups[0]["lr"]
        for scheduler in schedulers:
            scheduler.step()


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("cosin", {}, "choose from linear, cosine"),
        ("reduce_lr_on_plateau", {}, "it follows a metric"),
        ("cosine", {"min_lr": 0}, "unexpected keyword argument 'min_lr'"),
        ("constant_with_warmup", {"num_cycles": 1}, "no such argument"),
        ("cosine_with_min_lr", {}, "One of min_lr or min_lr_rate"),
        ("warmup_stable_decay", {"num_decay_steps": 2, "min_lr_ratio": "low"}, "schedule fails"),
    ],
)
def test_a_schedule_that_cannot_run_is_refused_before_any_rank_starts(workspace, tmp_path, name, kwargs, message):
    changes = {"train.lr_scheduler_type": name, "train.lr_scheduler_kwargs": kwargs}
    assert message in refusal(preflight, run_config(workspace, tmp_path, **changes).resolved())


def test_a_key_that_deepspeed_does_not_know_is_refused_before_any_rank_starts(workspace, tmp_path):
    config = run_config(workspace, tmp_path, **{"deepspeed.zero_optimization.round_robin_gradient": True})
    assert "did you mean round_robin_gradients?" in refusal(preflight, config.resolved())


@pytest.mark.parametrize(("kind", "parts"), [("norm", ("ln_",)), ("bias", (".bias",)), ("embedding", ("wte", "wpe"))])
def test_each_kind_of_weight_is_found(kind, parts):
    model = tiny_model(model_type="gpt2")
    spared = spared_parameters(model, [kind])
    assert {name: weight in spared for name, weight in model.named_parameters()} == {
        name: any(part in name for part in parts) for name, _ in model.named_parameters()
    }
    assert "not 'norms'" in refusal(spared_parameters, model, ["norms"])


@pytest.mark.parametrize(
    ("layout", "zero", "no_decay"),
    [
        ({"tp": 2, "pp": 2}, 1, ALL),
        ({"pp": 4}, 1, ["embedding"]),
        swept({"tp": 2, "cp": 2, "tp_mode": "reduce_scatter"}, 2, ["norm", "bias"]),
        swept({"tp": 2, "dp": 2}, 3, ALL),
        swept({"pp": 2}, 0, ALL),
    ],
    ids=describe,
)
def test_a_recipe_in_epochs_equals_one_process(workspace, tmp_path, layout, zero, no_decay):
    if layout.get("pp") == 4:
        workspace = make_workspace(tmp_path, num_hidden_layers=4, tie_word_embeddings=True)
    recipe = {
        "train.epochs": 0.6,
        "train.lr_scheduler_type": "cosine",
        "train.warmup_ratio": 0.3,
        "train.no_decay": no_decay,
    }
    output = said(run_config(workspace, tmp_path / "run", layout, zero, **WITH_ADAM, **recipe))
    rows = read_metrics(tmp_path / "run")
    Stock(workspace, no_decay=no_decay, schedule=("cosine", 2, 5, None)).train(5).assert_matches(rows, tmp_path / "run")
    assert column(rows, "epoch") == [step / 8 for step in range(1, 6)]
    assert f"AdamW, peak lr 0.01, weight decay 0.3 (none on {', '.join(no_decay)})" in output
    assert "cosine, 5 steps, 2 of warm-up" in output


def test_a_mixture_and_its_schedule_depend_on_neither_layout_nor_resume(workspace, tmp_path):
    other = write_rows(tmp_path / "other.jsonl", 5, 24, seed=1)
    sources = [{"path": workspace / "data.jsonl", "weight": 3}, {"path": tmp_path / "other.jsonl", "weight": 1}]
    recipe = WITH_ADAM | {"data.sources": sources, "train.lr_scheduler_type": "linear"}
    said(run_config(workspace, tmp_path / "run", {"dp": 4}, 2, 4, **recipe), [StopAt(2)])
    rows = train_on_ranks(run_config(workspace, tmp_path / "run", {"tp": 2, "cp": 2}, 1, 4, **recipe))

    stock = Stock(workspace, schedule=("linear", 0, 4, None))
    both = {name: torch.cat([stock.rows[name], other[name]]) for name in other}
    for step in range(4):
        stock.step([*range(6 * step, 6 * step + 6), *(64 + row % 5 for row in (2 * step, 2 * step + 1))], both)
    stock.assert_matches(rows, tmp_path / "run")

    sources[0]["weight"] = 2
    error = refusal(preflight, run_config(workspace, tmp_path / "run", steps=5, **recipe).resolved())
    assert "data.sources: the weights or the tokens" in error and "begin a new stage" in error


def test_new_stages_keep_the_optimizers_state(workspace, tmp_path):
    longer = write_rows(tmp_path / "longer.jsonl", 12, 32, seed=2)
    first, second, third = (tmp_path / name for name in ("first", "second", "third"))
    rows = train_on_ranks(run_config(workspace, first, {"tp": 2, "dp": 2}, 1, 2, **WITH_ADAM))

    smaller = WITH_ADAM | {"deepspeed.train_batch_size": 4, "train.resume": first}
    assert "on from sample 16" in said(run_config(workspace, second, {"tp": 2, "dp": 2}, 3, 3, **smaller))

    stage = smaller | {"data.path": tmp_path / "longer.jsonl", "data.seq_len": 32, "train.epochs": 1}
    config = run_config(workspace, third, {"tp": 2, "cp": 2}, 2, **stage | {"train.resume": second})
    assert in_steps(config.resolved()).steps == 6
    output = said(config, [StopAt(4)])
    assert "A new stage begins after step 3: data.seq_len was 24, and is now 32" in output
    assert "new stage" not in said(config.updated({"train.resume": "auto"}))

    stock = Stock(workspace).train(2)
    stock.step(range(16, 20))
    for start in range(0, 12, 4):
        stock.step(range(start, start + 4), longer)
    stock.assert_matches(rows + read_metrics(second) + read_metrics(third), third)

    for changes, message in [
        ({"train.steps": 2}, "the steps of a new stage are counted on"),
        ({"model.freeze": ["*.mlp.*"]}, "model.freeze was None"),
        ({"model.lora": {"r": 2}}, "model.lora was None"),
    ]:
        assert message in refusal(preflight, run_config(workspace, tmp_path / "no", **smaller | changes).resolved())


class StopAt(Callback):
    """On the last rank alone."""

    def __init__(self, step):
        self._step = step

    def on_step_end(self, trainer, metrics):
        if trainer.step == self._step and trainer.parallel_context.rank == trainer.parallel_context.world_size - 1:
            trainer.stop()


class Witness(Callback):
    def on_step_end(self, trainer, metrics):
        metrics["own/twice"] = torch.tensor(2 * trainer.step)

    def on_evaluate(self, trainer, metrics):
        return {"own/gap": metrics["eval/loss"] - metrics["loss"]}

    def on_save(self, trainer, directory):
        assert (directory / "manifest.json").exists()
        (directory.parents[1] / f"saw-{trainer.step}-{trainer.parallel_context.rank}").touch()


def test_callbacks_add_metrics_and_one_rank_stops_all(workspace, tmp_path):
    changes = {
        "data.eval_path": workspace / "data.jsonl",
        "train.eval_samples": 8,
        "train.eval_every": 2,
        "train.save_every": 2,
    }
    output = said(run_config(workspace, tmp_path, {"tp": 2, "pp": 2}, steps=9, **changes), [Witness(), StopAt(3)])
    rows = read_metrics(tmp_path)
    assert column(rows, "own/twice") == [2, 4, 6]
    assert [row.get("own/gap") for row in rows] == [None, *(row["eval/loss"] - row["loss"] for row in rows[1:])]
    assert list(map(step_of, list_checkpoints(tmp_path))) == [2, 3]
    assert {path.name for path in tmp_path.glob("saw-*")} == {
        f"saw-{step}-{rank}" for step in (2, 3) for rank in range(4)
    }
    assert "Stopped by a callback, and saved at step 3" in output


class Adds(Callback):
    def __init__(self, **metrics):
        self._metrics = metrics

    def on_step_end(self, trainer, metrics):
        metrics.update(self._metrics)


class NeverCalled(Callback):
    def on_train_begin(self): ...


def _refusal_of(config, callback):
    with pytest.raises(UserError) as caught:
        _said(config, [callback])
    return str(caught.value)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Witness, "must be an instance"),
        (NeverCalled(), "NeverCalled.on_train_begin would never be called"),
        (Adds(loss=0.0), "changed the metric 'loss'"),
        (Adds(note="fine"), "which is not a number"),
    ],
)
def test_a_callback_that_cannot_work_is_refused(workspace, tmp_path, callback, message):
    assert message in SHARED.run(1, _refusal_of, run_config(workspace, tmp_path), callback)[0]
