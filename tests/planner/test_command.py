import json
import re
from pathlib import Path

import numpy as np
import pytest

from ds_tp import Config
from ds_tp.cli import main
from ds_tp.planner.cluster import PRESETS, UNCALIBRATED_RANGE
from ds_tp.planner.job import Layout
from tests.support.plans import LLAMA_70B, LLAMA_405B, config_for
from tests.support.ranks import run_ranks
from tests.support.tiny import SHAPE, read_metrics, train

SIZES = "--seq-len 4096 --batch-size 64"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, fields in {"70b": LLAMA_70B, "405b": LLAMA_405B, "tiny": SHAPE}.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(fields))


def plan(arguments):
    return main(["plan", *arguments.split()])


@pytest.mark.slow
def test_405b_is_planned_on_16384_gpus(capsys):
    assert plan("405b --seq-len=8192 --batch-size=2048 --gpus=16384") == 0
    assert "estimates" in capsys.readouterr().out
    assert Config.from_file("plan.yaml").parallelism.world_size == 16384


@pytest.mark.parametrize("model", ["tiny/config.json", "renamed.json"])
def test_the_written_config_trains(model, tmp_path):
    np.save("tokens.npy", np.arange(100, dtype=np.int32))
    Path("renamed.json").write_text(json.dumps(SHAPE | {"architectures": ["LlamaForCausalLM"]}))
    changes = "train.steps=1 wandb.mode=disabled data.cache_dir=cache"
    assert plan(f"{model} --seq-len 16 --batch-size 4 --gpus 2 --data tokens.npy {changes}") == 0
    run_ranks(2, train, Config.from_file("plan.yaml"))
    assert len(read_metrics(tmp_path / "runs/default")) == 1


@pytest.mark.parametrize(
    ("changes", "init", "notice"),
    [("", "random", "It trains from random weights"), ("model.lora.r=4", "pretrained", "tiny has no weights")],
)
def test_a_folder_without_weights_is_pointed_out(capsys, changes, init, notice):
    assert plan(f"tiny --seq-len 16 --batch-size 4 --gpus 1 {changes}") == 0
    assert Config.from_file("plan.yaml").model.init == init
    assert notice in capsys.readouterr().out


def test_a_config_gives_the_defaults_keeps_its_settings_and_flags_pin_choices():
    given = config_for(LLAMA_70B, 4096, 64, tp=8, dp=8).updated(
        {"train.seed": 7, "deepspeed.zero_optimization": {"stage": 3, "overlap_comm": True}}
    )
    Path("run.json").write_text(json.dumps(given.to_dict()))
    assert plan("run.json --pp 4 --cp 2 --cp-mode Ulysses parallelism.recompute_layer=true") == 0
    config = Config.from_file("plan.yaml").resolved(64)
    layout = config.parallelism
    assert (layout.pp, layout.cp, layout.cp_mode, layout.recompute_layer) == (4, 2, "ulysses", True)
    assert (config.model, config.data, config.train, config.batch_size) == (given.model, given.data, given.train, 64)


def test_an_offload_in_the_config_stays_unless_an_override_turns_it_off(capsys):
    device = "deepspeed.zero_optimization.offload_optimizer.device"
    assert plan(f"tiny {SIZES} --gpus 2 {device}=cpu parallelism.activation_offload=true") == 0
    assert "on the host" in capsys.readouterr().out
    assert (plan("plan.yaml"), plan(f"plan.yaml {device}=none")) == (0, 0)
    layouts = (Layout.of(Config.from_file(f"plan{number}.yaml")) for number in ("", "-2", "-3"))
    assert [layout[-2:] for layout in layouts] == [(True, True), (False, True), (False, False)]


def test_a_named_accumulation_dtype_is_kept_and_the_plan_can_be_planned_again():
    assert plan(f"tiny {SIZES} deepspeed.data_types.grad_accum_dtype=fp32") == 0
    assert plan("plan.yaml --gpus 2") == 0
    config = Config.from_file("plan-2.yaml")
    assert config.deepspeed["data_types"] == {"grad_accum_dtype": "fp32"}


def test_calibration_comes_after_the_job_is_read_and_takes_its_dtype(monkeypatch):
    launched = []

    def launch(_module, arguments, _ranks):
        launched.append(arguments)
        PRESETS["h100"].write(Path(arguments[0]))

    monkeypatch.setattr("ds_tp.launch.launcher.launch", launch)
    assert (plan("tiny --calibrate cluster.json"), launched) == (2, [])
    Path("run.json").write_text(json.dumps(config_for(SHAPE, 16, 4).to_dict()))
    assert plan("run.json --calibrate cluster.json") == 0
    assert [arguments[-2:] for arguments in launched] == [["--dtype", "bf16"]]


def test_files_are_overwritten_only_when_asked():
    Path("plan.yaml").write_text("mine")
    assert (plan(f"tiny {SIZES}"), plan(f"tiny {SIZES} --out plan.yaml"), plan("--calibrate plan.yaml")) == (0, 2, 2)
    assert Path("plan.yaml").read_text() == "mine"
    assert plan(f"tiny {SIZES} --out plan.yaml --force") == 0
    assert Path("plan.yaml").read_text() == Path("plan-2.yaml").read_text()


def test_flags_amend_the_cluster():
    assert plan(f"70b {SIZES} --gpus 8 --cluster a100 --memory 500 --tflops 100 --bandwidth-inside 10") == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"70b {SIZES} --gpus 1", "memory is short by"),
        (f"70b {SIZES} --gpus 8 --host-memory 500", "of host memory for each node"),
        (f"70b {SIZES} --gpus 128 --pp 128", "at most 81 stages"),
        (f"70b {SIZES} --gpus 64 --tp 3", "must be 64"),
        (f"70b {SIZES} --gpus 64 --cp 2 --cp-mode hybrid", "2 has no such divisor"),
        (f"tiny {SIZES} parallelism.moe_layer_recompute=true", "the model has no experts"),
        (f"tiny {SIZES} --pp 2 parallelism.pp_engine=dualpipev", "layers, and the model has 2; use --pp 1"),
        (f"tiny {SIZES} --gpus 2 --ep 4 model.overrides.model_type=mixtral", "a stage's 2 ranks; use --ep 2"),
        (f"70b {SIZES} --tp-mode fast", "parallelism.tp_mode"),
        (f"70b {SIZES} --cluster v100", "not a100 or h100"),
        (f"70b {SIZES} --cluster 70b/config.json", "not a cluster file"),
        (f"tiny {SIZES} --out missing/plan.yaml", "Cannot write"),
        ("70b", "give --seq-len and --batch-size"),
        ("missing.yaml", "Cannot read"),
        ("", "Name a MODEL"),
    ],
)
def test_mistakes_exit_2_and_say_what_is_wrong(arguments, message, capsys):
    assert plan(arguments) == 2
    assert message in capsys.readouterr().err
    assert not Path("plan.yaml").exists()


def _rows(capsys):
    """Each row's layout, and the figures of its step time, for times of seconds."""
    rows = [line.strip("| ").split("|") for line in capsys.readouterr().out.splitlines() if "ZeRO" in line]
    return [(row[0].strip(), [float(each) for each in re.findall(r"([\d.]+) s", row[-1])]) for row in rows]


def test_a_presets_time_is_a_range_and_the_layouts_within_the_first_are_tied(capsys):
    assert plan("70b --seq-len 4096 --batch-size 64 --gpus 32 --tp 8 --bandwidth-between 2 --top 1000") == 0
    rows, (low, high) = _rows(capsys), UNCALIBRATED_RANGE
    assert all(most / least == pytest.approx(high / low, rel=0.01) for _, (least, most) in rows)
    tied, rest = ([times[0] / low for name, times in rows if ("(tied)" in name) == wanted] for wanted in (True, False))
    assert len(tied) > 1
    assert max(tied) < rows[0][1][1] < min(rest)


def test_a_calibrated_file_of_the_first_release_gives_single_times_until_a_flag_changes_a_speed(capsys):
    link = {"bandwidth": 3e11, "latency": 5e-6, "skew": 0.0, "all_reduce_efficiency": 1.0, "overlap": 1.0}
    node = {"name": "the calibrated GPU", "device": "cuda", "gpus_per_node": 8, "memory": 8e10, "op_seconds": 1e-5}
    speeds = {"memory_bandwidth": 2e12, "flops": {"bf16": {"matmul": 6e14, "attention": 3e14}}}
    Path("cluster.json").write_text(json.dumps(node | speeds | {"inside": link, "between": None}))
    command = f"70b {SIZES} --cluster cluster.json --tp 8 --tp-mode all_reduce --memory 500"
    assert plan(command) == 0
    assert [len(times) for _, times in _rows(capsys)] == [1]
    assert plan(f"{command} --tflops 100") == 0
    assert [(len(times), "(tied)" in name) for name, times in _rows(capsys)] == [(2, False)]
