import argparse

import pytest

from ds_tp.config import ParallelismConfig
from ds_tp.config.arguments import add_config_arguments, config_from_arguments
from ds_tp.config.overrides import TEXT_KEYS
from tests.support.configs import MINIMAL_YAML, refusal

LAYOUT = "parallelism: {tensor_parallel_size: 2, cp: 4, cp_mode: hybrid, ulysses_size: 2}\n"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run.yaml").write_text(MINIMAL_YAML + LAYOUT + "deepspeed: ds.json\n")
    (tmp_path / "ds.json").write_text('{"train_batch_size": 8, "zero_optimization": {"stage": 1}}')
    parser = argparse.ArgumentParser()
    parser.add_argument("config")
    add_config_arguments(parser)

    def parse(*words):
        args = parser.parse_intermixed_args([str(tmp_path / "run.yaml"), *words])
        return config_from_arguments(args.config, args)

    return parse


def test_flags_replace_either_spelling(run):
    config = run("--tp", "4", "parallelism.context_parallel_size=2", "--tp_mode", "Reduce-Scatter", "--cp-mode", "ring")
    assert config.parallelism == ParallelismConfig(tp=4, cp=2, tp_mode="reduce_scatter")
    assert run("--cp-mode", "HYBRID").parallelism.ulysses_size == 2
    assert run("parallelism.pp=3", "--pp", "2", "--dp", "2").parallelism.world_size == 2 * 3 * 2 * 4


def test_a_typed_ulysses_size_is_not_dropped(run):
    assert "does not use it" in refusal(run, "parallelism.ulysses_size=4", "parallelism.cp_mode=ring")


def test_overrides_reach_into_a_deepspeed_file(run, tmp_path):
    config = run("deepspeed.optimizer.params.lr=3e-4", "deepspeed.optimizer.params.betas=[0.8, 0.9]")
    assert (config.zero_stage, config.batch_size) == (1, 8)
    assert config.deepspeed["optimizer"]["params"] == {"lr": 3e-4, "weight_decay": 0, "betas": [0.8, 0.9]}
    (tmp_path / "other #1.yaml").write_text("train_batch_size: 4")
    config = run("deepspeed.bf16.enabled=true", "--deepspeed_config", str(tmp_path / "other #1.yaml"))
    assert (config.zero_stage, config.batch_size, config.bf16) == (1, 4, True)
    assert run(f"deepspeed={tmp_path / 'other #1.yaml'}").zero_stage == 0


@pytest.mark.parametrize("text", ["123", "1e3", "a: b", "a #b", "$HOME/x=y", "[a-c]*.txt", "*.jsonl"])
def test_text_stays_text(run, text):
    keys = sorted(TEXT_KEYS - {"wandb.mode"})
    config = run("wandb.mode=disabled", *(f"{key}={text}" for key in keys)).to_dict()
    assert {config[section][name] for section, name in (key.split(".") for key in keys)} == {text}


def test_lists_and_null(run):
    config = run("wandb.tags=[a, b]", "model.plugins=my.family", "wandb.project=p", "wandb.project=null")
    assert (config.wandb.tags, config.model.plugins, config.wandb.project) == (["a", "b"], ["my.family"], "ds-tp")


def test_bad_overrides_are_listed_with_the_other_mistakes(run):
    error = refusal(run, "steps", "train..seed=1", "train.steps.x=1", "train.seed=[", "data.path=", "--tp", "0")
    for part in (
        "6 mistakes",
        "section.key=value",
        "joined by dots",
        "not a block",
        "cannot read the value",
        "empty",
        "tp = 0",
    ):
        assert part in error
