import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from ds_tp.config import Config, ContextParallelMode, DataConfig, ParallelismConfig, TensorParallelLinearMode
from tests.support.configs import make, refusal


def test_importing_needs_no_heavy_library():
    code = "import sys, ds_tp.config.arguments; print({'torch', 'deepspeed', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("spelling", ["reduce_scatter", "REDUCE_SCATTER", "Reduce-Scatter"])
def test_a_mode_has_any_spelling(spelling):
    assert TensorParallelLinearMode(spelling) is TensorParallelLinearMode.REDUCE_SCATTER
    assert ParallelismConfig(tp_mode=spelling).tp_mode is TensorParallelLinearMode.REDUCE_SCATTER


def test_an_unknown_mode_names_the_choices():
    assert "ring, ulysses, hybrid" in refusal(ContextParallelMode, "star")


@pytest.mark.parametrize(
    ("key", "value"),
    [("model.lora.r", 10**12), *(("deepspeed.fp16.initial_scale_power", power) for power in (5000, -1))],
)
def test_an_absurd_size_is_refused_by_key(key, value):
    assert f"{key} = {value}" in refusal(make(deepspeed={"fp16": {"enabled": True}}).updated, {key: value})


def test_long_names():
    layout = ParallelismConfig(tensor_parallel_size=2, tp=2, pipeline_parallel_size=3, context_parallel_size=4)
    assert layout == ParallelismConfig(tp=2, pp=3, cp=4)
    assert (layout.tensor_parallel_size, layout.pipeline_parallel_size, layout.context_parallel_size) == (2, 3, 4)
    assert (layout.data_parallel_size, layout.world_size) == (None, 24)
    assert "tp = 2: tensor_parallel_size = 4" in refusal(ParallelismConfig, tp=2, tensor_parallel_size=4)


@pytest.mark.parametrize(("mode", "size", "degree"), [("ring", None, 1), ("ulysses", None, 8), ("hybrid", 2, 2)])
def test_ulysses_degree(mode, size, degree):
    assert ParallelismConfig(cp=8, cp_mode=mode, ulysses_size=size).ulysses_degree == degree


def test_a_nanotron_block_loads():
    block = {"tp": 2, "pp_engine": "1f1b", "tp_mode": None, "expert_parallel_size": 1, "moe_layer_recompute": False}
    config = make(parallelism=block)
    assert (config.parallelism, config.notices) == (ParallelismConfig(tp=2), ())
    assert "afab runs as 1F1B" in make(parallelism={"pp_engine": "afab"}).resolved().notices[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parallelism.tp_mdoe": "x"}, "parallelism.tp_mdoe = 'x': unknown key; did you mean tp_mode?"),
        ({"paralelism.tp": 2}, "did you mean parallelism?"),
        ({"train.zzz": 1}, "the keys here are steps, epochs"),
        ({"parallelism.tp_mode": "sp"}, "tp_mode = 'sp': should be 'all_reduce' or 'reduce_scatter'"),
        ({"parallelism.tp": 0}, "tp = 0: should be greater than or equal to 1"),
        ({"parallelism.tp": True}, "tp = true: should be a number"),
        ({"parallelism.tp": 2.5}, "tp = 2.5: should be a valid integer"),
        ({"parallelism": 4}, "parallelism = 4: should be a block"),
        ({"parallelism.cp_mode": "hybrid"}, "ulysses_size is missing"),
        ({"parallelism.ulysses_size": 2}, "set cp_mode: hybrid"),
        ({"parallelism": {"cp": 4, "cp_mode": "hybrid", "ulysses_size": 3}}, "should divide cp = 4"),
        ({"parallelism": {"context_parallel_size": 0, "cp_mode": "hybrid", "ulysses_size": 3}}, "size = 0"),
        (
            {"parallelism": {"tp": 2, "dp": 3, "expert_parallel_size": 4}},
            "= 6, since it adds no ranks; use --ep 2, or --dp 6",
        ),
        ({"parallelism.pp_engine": "dualpipev"}, "there is no pipeline; set pp to 2"),
        (
            {"parallelism": {"pp": 2, "dp": 1, "pp_engine": "DualPipeV"}},
            "needs at least 2 x pp = 4 micro-batches; set it to 4",
        ),
        ({"model.name_or_path": None}, "with its model_type"),
        ({"model": {"init": "pretrained", "overrides": {"model_type": "llama"}}}, "no weights to load"),
        ({"model.overrides.rms_norm_eps": float("nan")}, "finite numbers"),
        ({"data.seq_len": 1}, "greater than or equal to 2"),
        ({"data.path": None}, "data.path is missing"),
        ({"data.path": " "}, "not blank"),
        ({"train.seed": -1}, "train.seed = -1"),
        ({"train.timeout_seconds": float("inf")}, "finite number"),
        ({"train.peak_tflops": 0}, "greater than 0"),
        ({"train.output_dir": 123}, "put it in quotes"),
        ({"train.resume": False}, "never (start afresh)"),
        ({"train.eval_every": 2}, "give data.eval_path"),
        ({"train.eval_samples": 2}, "give data.eval_path"),
        ({"wandb.mode": False}, "'disabled' (YAML reads a bare"),
    ],
)
def test_one_mistake_gives_one_line(changes, message):
    error = refusal(make().updated, changes)
    assert message in error
    assert "\n" not in error


def test_all_mistakes_are_listed_at_once():
    error = refusal(
        make,
        train={"steps": 0},
        parallelism={"tp_mdoe": "reduce_scatter", "pp": 2, "dp": 2, "cp_mode": "hybrid"},
        deepspeed={"zero_optimization": {"stage": 2}, "train_batch_size": 3, "amp": {"enabled": True}},
    )
    assert "6 mistakes" in error
    for part in ("steps = 0", "tp_mdoe", "ulysses_size", "stage = 2", "train_batch_size = 3", "amp"):
        assert part in error


def test_defaults(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config = make(train={"steps": 1e3, "save_every": 0})
    assert (config.model.init, config.train.steps, config.train.save_every) == ("pretrained", 1000, None)
    assert config.data.cache_dir == str(tmp_path / "ds_tp")


def test_init_follows_the_name():
    scratch = make(model={"overrides": {"model_type": "llama"}})
    assert scratch.model.init == "random"
    assert scratch.updated({"model.name_or_path": "m"}).model.init == "pretrained"


def test_paths(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    data = DataConfig(path=Path("a/b.txt"), seq_len=2, eval_path="~/e.txt")
    assert (make(data=data).data.path, data.eval_path) == ("a/b.txt", str(tmp_path / "e.txt"))


def test_a_config_is_frozen():
    with pytest.raises(ValueError, match="frozen"):
        make().parallelism.tp = 2


def test_round_trips():
    config = make(
        model={"overrides": {"model_type": "llama", "layer_types": ("a", "b")}},
        parallelism={"tensor_parallel_size": 2, "cp_mode": "ULYSSES"},
        deepspeed={"optimizer": {"type": "adam", "params": {"adam_w_mode": False, "betas": "auto"}}},
    )
    for original in (config, config.resolved(4)):
        assert Config(**json.loads(json.dumps(original.to_dict()))) == original
        assert pickle.loads(pickle.dumps(original)).updated({}) == original
    assert config.to_dict()["parallelism"]["tp"] == 2
    assert config != config.resolved(4)


def test_resolving_fills_dp_once():
    config = make(parallelism={"tp": 2, "cp": 2}).resolved(12)
    assert config.parallelism.dp == 3
    assert config.resolved() == config.resolved(12) == config


@pytest.mark.parametrize(("dp", "product"), [(None, "dp 1 x cp 1 = 3"), (2, "dp 2 x cp 1 = 6")])
def test_a_layout_must_fill_the_world(dp, product):
    error = refusal(make(parallelism={"tp": 3, "dp": dp}).resolved, 4)
    assert f"tp 3 x pp 1 x {product}, but the world size is 4" in error
