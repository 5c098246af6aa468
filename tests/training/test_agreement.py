"""Ranks whose nodes hold different things. Each rank works in a folder of its own, as if on its own disk."""

import importlib
import os
import shutil
import sys
from unittest import mock

import pytest
import torch.distributed as dist
from transformers.models.llama.modeling_llama import LlamaMLP

import ds_tp
from ds_tp.training import agreement
from ds_tp.training.agreement import describe_job
from ds_tp.training.inputs import load_inputs
from tests.support.ranks import run_ranks
from tests.support.tiny import make_workspace, run_config, tiny_model

MODEL = {"tie_word_embeddings": True, "attention_bias": True}  # the workspace's
# What rank 1 is given, and what the refusal must say.
DIFFERENCES = {
    "seed": ({"train.seed": 1}, "train.seed: 1, but 0 on rank 0"),
    "layout": ({"parallelism.tp": 1, "parallelism.cp": 2}, "parallelism.tp: 1, but 2 on rank 0"),
    "rate": ({"deepspeed.optimizer.params.lr": 0.5}, "deepspeed.optimizer.params.lr: 0.5, but 0.01 on rank 0"),
    "own key": ({"deepspeed.optimizer.params.eps": 0.5}, "deepspeed.optimizer.params.eps: 0.5, but None on rank 0"),
    "data": ({"data.path": "longer/data.jsonl"}, "the tokens of data.path: "),
    "held out": ({"data.eval_path": "copy/data.jsonl"}, "the tokens of data.eval_path: "),
    "weights": ({"model.name_or_path": "reseeded"}, "the weights of model.name_or_path: "),
    "model": ({"model.name_or_path": "longer/model"}, "the model's rms_norm_eps: 0.5, but 1e-06 on rank 0"),
}
COPIES = {"model.name_or_path": "copy/model", "data.path": "copy/data.jsonl", "data.cache_dir": "cache"}


def _outcome(config, changes, save=True):
    """The number of steps taken, and the refusal if there was one."""
    run = None
    try:
        run = ds_tp.Trainer(config.updated(changes) if os.environ["RANK"] == "1" else config)
        run.train(save=save)
    except ds_tp.UserError as error:
        return run.step if run else 0, str(error)
    return run.step, None


def _outcome_on_a_growing_file(config, file):
    """Rank 0 has read the file when a row is added, and rank 1 has not."""

    def grow_and_describe(*arguments, **keywords):
        file.write_text(f"{file.read_text()}\n{file.read_text().splitlines()[0]}")
        dist.barrier()
        return describe_job(*arguments, **keywords)

    if dist.get_rank() == 1:
        dist.barrier()
    with mock.patch("ds_tp.training.trainer.describe_job", describe_job if dist.get_rank() else grow_and_describe):
        return _outcome(config.updated({"data.path": file}), {}, save=False)


def _outcomes(config, folder):
    os.chdir(folder / f"node-{os.environ['RANK']}")
    unshared = config.updated({"train.output_dir": "run"})
    return {
        **{name: _outcome(config, changes) for name, (changes, _) in DIFFERENCES.items()},
        "growing": _outcome_on_a_growing_file(config, folder / "growing.jsonl"),
        "one saves": _outcome(config, {}, save=os.environ["RANK"] == "0"),
        "copies": _outcome(config, COPIES | {"wandb.name": "other"}),
        "unshared": _outcome(unshared, {}),
        "unshared trial": _outcome(unshared, {}, save=False),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("nodes")


@pytest.fixture(scope="module")
def outcomes(workspace, folder):
    (folder / "node-0").mkdir()
    shutil.copy(workspace / "data.jsonl", folder / "growing.jsonl")
    shutil.copytree(workspace, folder / "node-1/copy", ignore=shutil.ignore_patterns("cache"))
    make_workspace(folder / "node-1/longer", rows=65, rms_norm_eps=0.5, **MODEL)
    tiny_model(seed=1, **MODEL).save_pretrained(folder / "node-1/reseeded")
    first, second = run_ranks(2, _outcomes, run_config(workspace, folder / "run", {"tp": 2}, steps=1), folder)
    assert first == second
    return first


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_difference_is_refused_with_the_rank_and_the_key(outcomes, name):
    steps, message = outcomes[name]
    assert steps == 0
    assert message.startswith("Rank 1 does not run the same job as rank 0:\n")
    assert DIFFERENCES[name][1] in message


@pytest.mark.parametrize(
    ("name", "key"), [("growing", "the tokens of data.path: "), ("one saves", "save (--no-save): False, but True")]
)
def test_a_file_that_is_being_written_and_a_rank_that_would_not_save_are_refused(outcomes, name, key):
    steps, message = outcomes[name]
    assert (steps, message.startswith("Rank 1 does not run the same job"), key in message) == (0, True, True)


def test_the_code_of_a_plugin_and_the_packages_are_compared(workspace, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    config = run_config(workspace, tmp_path / "run", **{"model.plugins": ["node_plugin"]})
    jobs = []
    for slope in (1, 20):
        (tmp_path / "node_plugin.py").write_text(f"def forward(self, x): return {slope} * x")
        sys.modules.pop("node_plugin", None)
        importlib.invalidate_caches()
        monkeypatch.setattr(LlamaMLP, "forward", importlib.import_module("node_plugin").forward)
        monkeypatch.setattr(agreement, "version", lambda _, slope=slope: slope)
        jobs.append(describe_job(config, load_inputs(config), resumes=False))
    differing = {key for key in jobs[0] if jobs[0][key] != jobs[1][key]}
    assert differing == {"the code of model.plugins", "the version of transformers", "the version of deepspeed"}


def test_equal_copies_may_lie_anywhere(outcomes):
    assert outcomes["copies"] == (1, None)


def test_a_folder_that_is_not_shared_is_refused_before_the_first_step_unless_nothing_is_saved(outcomes, folder):
    steps, message = outcomes["unshared"]
    assert (steps, "rank 1 cannot see what rank 0 writes in run" in message) == (0, True)
    assert outcomes["unshared trial"] == (1, None)
    assert not list(folder.rglob(".probe-*"))
