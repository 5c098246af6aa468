"""The commands, the examples and the shipped configs."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

import ds_tp
from ds_tp import report
from ds_tp.cli import main
from ds_tp.cli.compare import plan_trials
from ds_tp.compare import Turns, take_turns
from ds_tp.errors import RunError
from ds_tp.launch import launcher
from tests.support.jobs import Job
from tests.support.ranks import Ranks, run_as_main, run_ranks
from tests.support.report_samples import make_config, make_row, write_run
from tests.support.tiny import SHAPE, column, read_metrics, run_config, train_on_ranks
from tests.support.wandb_file import read_run

ROOT = Path(__file__).parents[2]
SHIPPED = {  # the ranks and the ZeRO stage that each config is meant for
    "llama-8b-16gpu.yaml": (16, 1),
    "llama-8b-4m-tokens.yaml": (8, 3),
    "qwen3-30b-a3b-16gpu.yaml": (16, 1),
    "smollm2-135m.yaml": (6, 1),
    "tiny-pp2-cp2.json": (4, 1),
    "tiny-tp2.yaml": (2, 0),
}


@pytest.fixture
def config_file(workspace, tmp_path):
    file = tmp_path / "config.json"
    file.write_text(run_config(workspace, tmp_path / "run", {"tp": 2}).model_dump_json())
    return str(file)


@pytest.fixture
def forked_ranks(monkeypatch):
    """Commands get real ranks, but without the launcher's slow start."""

    def launch_together(module, jobs):
        with ExitStack() as stack:
            for ranks in [stack.enter_context(Ranks(job.ranks, run_as_main, module, job.arguments)) for job in jobs]:
                ranks.results()

    monkeypatch.setattr(launcher, "launch_together", launch_together)


def test_the_demo_learns_and_shows_each_axis_s_cost(tmp_path):
    with Job(tmp_path / "output", "-m", "ds_tp", "demo") as job:
        status, lines = job.finish()
    output = "\n".join(lines)
    assert status == 0, output
    losses = column(read_metrics(tmp_path / "runs/demo"), "loss")
    assert losses[-1] < 0.8 * losses[0]
    assert "tp 2 x cp 2 x dp 1 x pp 1" in output
    assert "reduce_scatter" in output
    assert re.findall(r"^\| ([\w ]+) 2 ", output, re.MULTILINE) == ["tp", "cp", "gradients over dp x cp"]
    assert "WARNING" not in output


def test_a_bare_checkout_trains_from_a_cold_start_with_no_wandb(config_file, tmp_path):
    assert main(["tokenize", config_file]) == 0  # or its progress would be on stderr too
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "ds_tp", checkout / "ds_tp")
    (checkout / "wandb.py").write_text("raise ModuleNotFoundError('wandb')")
    (checkout / "where.py").write_text("import os, ds_tp; os.write(2, f'{ds_tp.__file__}\\n'.encode())")
    variables = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
    variables |= {"PYTHONPATH": str(checkout), "PATH": os.defpath, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "ds_tp", "train", config_file, "--tp=1", "model.plugins=[where]"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert done.stderr.splitlines() == [str(checkout / "ds_tp/__init__.py")] * 2  # the command, and its rank
    assert "WARNING" not in done.stdout
    assert column(read_metrics(tmp_path / "run"), "step") == [1, 2, 3]


def test_help_and_config_mistakes_do_not_import_torch(config_file):
    script = "import sys, ds_tp.cli; status = ds_tp.cli.main(); assert 'torch' not in sys.modules; sys.exit(status)"
    arguments = ["train", config_file, "parallelism.tp_mdoe=x", "--pp", "2", "deepspeed.zero_optimization.stage=2"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert all(part in done.stderr for part in ("tp_mdoe", "tp_mode", "zero_optimization.stage"))
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--pp", "8"], "nearest layout"),
        (["data.path=absent.txt"], "absent.txt"),
        (["train.resume=absent"], "neither a checkpoint"),
    ],
)
def test_a_mistake_is_refused_before_any_rank_starts(config_file, monkeypatch, capsys, arguments, named):
    monkeypatch.setattr(launcher, "launch", None)
    assert main(["train", config_file, *arguments]) == 2
    assert named in capsys.readouterr().err


def test_a_misfit_resume_and_a_user_s_own_config_file_are_refused_early(workspace, tmp_path, config_file, capsys):
    assert main(["train", config_file, f"train.output_dir={tmp_path}"]) == 2
    assert "holds a config.json that is not a run's" in capsys.readouterr().err
    train_on_ranks(run_config(workspace, tmp_path / "run", steps=1))
    assert main(["train", config_file, "train.seed=1"]) == 2
    assert "train.seed was 0, and is now 1" in capsys.readouterr().err
    assert len(list((tmp_path / "run/logs").iterdir())) == 1  # the second rank never started


def test_tokenize_fills_the_cache(config_file, tmp_path, capsys):
    assert main(["tokenize", config_file, f"data.cache_dir={tmp_path / 'cache'}"]) == 0
    assert "1,536 tokens, 64 samples of 24" in capsys.readouterr().out
    assert any((tmp_path / "cache").iterdir())


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("limit", ["1e8", "100"])
def test_verify_prints_each_parameter_s_error(config_file, capsys, limit):
    assert main(["verify", config_file, "--tp-mode", "reduce_scatter", "--max-parameters", limit]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("gradient of model.norm.weight", "gradient norm", "loss", "PASSED"))
    assert ("shrunk" in output) == (limit == "100")


@pytest.mark.usefixtures("forked_ranks")
def test_compare_runs_both_modes_in_one_wandb_group(config_file, tmp_path, capsys):
    from_scratch = f"model={json.dumps({'overrides': SHAPE})}"
    assert main(["compare", config_file, "--steps", "4", "wandb.mode=offline", from_scratch]) == 0
    out, output = tmp_path / "run-compare", capsys.readouterr().out
    names = ("1-tp2-all_reduce", "2-tp2-reduce_scatter")
    runs = [read_run(out / name) for name in names]
    assert [config["tp_mode"] for config, _, _ in runs] == ["all_reduce", "reduce_scatter"]
    assert column(runs[0][1], "loss") == pytest.approx(column(runs[1][1], "loss"), rel=1e-5)
    assert len({records[0].run_group for _, _, records in runs} - {""}) == 1
    comparison = report.compare_runs([report.read_run(out / name) for name in names])
    assert output.endswith(f"{comparison.table()}\n\n{comparison.advice}\n\nReport: {out / 'report.html'}\n")
    assert "<svg" in (out / "report.html").read_text()
    assert not list(out.glob("*/checkpoints"))


@pytest.mark.usefixtures("forked_ranks")
def test_compare_can_hold_one_variant_at_a_time(config_file, tmp_path, capsys):
    assert (
        main(["compare", config_file, "--steps", "2", "--restarts", "2", "--layout", "tp=1", "--layout", "cp=2"]) == 0
    )
    logs = sorted((tmp_path / "run-compare").glob("**/metrics.jsonl"), key=lambda path: path.stat().st_mtime)
    order = [str(log.parent.relative_to(tmp_path / "run-compare")) for log in logs]
    assert order == ["1", "2-cp2-ring", "2-cp2-ring/round-2", "1/round-2"]
    assert "Too few rounds" in capsys.readouterr().out


def test_a_signal_in_a_round_s_last_step_ends_the_comparison(tmp_path, monkeypatch):
    write_run(config := make_config(tmp_path, steps=2), [make_row(1), make_row(2)])
    monkeypatch.setattr(launcher, "launch_together", lambda *_: True)
    with pytest.raises(RunError, match="stopped by a signal"):
        take_turns([config])


def test_of_several_jobs_the_one_that_failed_is_named():
    jobs = [launcher.Job(["-n1", "pass"], 1, "first"), launcher.Job(["-n1", "import os; os._exit(3)"], 1, "second")]
    with pytest.raises(RunError, match=r"^second: rank 0 exited with code 3"):
        launcher.launch_together("timeit", jobs)


def test_jobs_take_steps_in_turn_and_the_order_turns_round(tmp_path):
    taken = []

    def train(job):
        turns = Turns(tmp_path, job, 3)
        for step in range(1, 5):
            taken.append((step, job))
            config, context = SimpleNamespace(steps=4), SimpleNamespace(rank=0)
            turns.on_step_end(SimpleNamespace(step=step, config=config, parallel_context=context), {})

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(train, range(3)))
    assert taken[3:] == [(2, 0), (2, 1), (2, 2), (3, 2), (3, 1), (3, 0), (4, 0), (4, 1), (4, 2)]


def test_compared_layouts_keep_the_global_batch(workspace, tmp_path):
    base = run_config(workspace, tmp_path, {"tp": 2})
    trials = plan_trials(base, ["dp=8,zero=3", "cp=4,cp_mode=hybrid"], None, 4, tmp_path)
    assert [(trial.parallelism.world_size, trial.batch_size, trial.zero_stage) for trial in trials] == [
        (8, 8, 3),
        (4, 8, 0),
    ]
    trials = plan_trials(base, ["cp=4"], "ring,ulysses,hybrid", 4, tmp_path)
    assert [trial.parallelism.ulysses_degree for trial in trials] == [1, 4, 2]


def test_compared_fp16_runs_start_at_a_scale_that_skips_no_step(workspace, tmp_path):
    fp16 = {"deepspeed_config": {"fp16": {"enabled": True, "initial_scale_power": 32}}}
    trials = plan_trials(run_config(workspace, tmp_path, {"tp": 2}, **fp16), [], None, 4, tmp_path)
    assert [trial.deepspeed["fp16"] for trial in trials] == [{"enabled": True, "initial_scale_power": 8}] * 2


@pytest.mark.parametrize("file", sorted((ROOT / "configs").iterdir()), ids=lambda file: file.name)
def test_every_shipped_config_loads(file):
    if file.name.startswith("ds_config"):
        config = ds_tp.Config.from_file(ROOT / "configs/tiny-tp2.yaml", [f"deepspeed={file}"])
        assert config.batch_size == json.loads(file.read_text())["train_batch_size"]
    else:
        config = ds_tp.Config.from_file(file).resolved()
        assert (config.parallelism.world_size, config.zero_stage) == SHIPPED[file.name]


def example_losses(name, ranks, folder, *arguments):
    output = run_ranks(ranks, run_as_main, str(ROOT / "examples" / name), arguments, folder)[0]
    return [float(loss) for loss in re.findall(r"^step.* loss (\d+\.\d+)", output, re.MULTILINE)]


def test_the_own_model_example_learns_to_count(tmp_path):
    losses = example_losses("own_model.py", 4, tmp_path)
    assert losses[-1] < 0.1 * losses[0]


def test_the_dpo_example_is_the_same_in_any_layout(tmp_path):
    losses = example_losses("dpo.py", 1, tmp_path)
    assert losses[-1] < losses[0] == 0.6931
    assert example_losses("dpo.py", 4, tmp_path, "--tp=2", "--cp=2") == pytest.approx(losses, abs=2e-4)
    assert example_losses("dpo.py", 2, tmp_path, "--pp=2") == pytest.approx(losses, abs=2e-4)


def test_the_finetune_example(workspace, tmp_path):
    arguments = workspace / "data.jsonl", f"--model={workspace / 'model'}", "--steps=2"
    losses, run = example_losses("finetune.py", 2, tmp_path, *arguments), tmp_path / "runs/finetune"
    assert losses == pytest.approx(column(read_metrics(run), "loss"), abs=1e-4)
    assert len(losses) == 2
    assert main(["export", str(run), str(tmp_path / "finetuned")]) == 0
    before, after = (
        load_file(folder / "model.safetensors") for folder in (workspace / "model", tmp_path / "finetuned")
    )
    # Each of AdamW's two steps moves a weight by about the learning rate, 1e-4.
    assert all(0 < (after[name] - weight).abs().max() < 3e-4 for name, weight in before.items())


def test_the_type_stub_lists_the_public_names():
    assert sorted(re.findall(r" as (\w+)", (ROOT / "ds_tp/__init__.pyi").read_text())) == ds_tp.__all__
