"""The example under the real launchers, and the log in W&B."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.mixin_runs import PARALLEL, RANKS, Run, Script, build, texts
from tests.support.ranks import free_port
from tests.support.tiny import relative_error
from tests.support.wandb_file import read_run

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples" / "trl_sft.py"
ACCELERATE = "-m accelerate.commands.launch --num_processes 2 --main_process_port {port}"
LAUNCHERS = {
    "torchrun": "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
    "deepspeed": "-m deepspeed.launcher.runner --num_gpus 2 --master_port {port}",
    "accelerate": f"{ACCELERATE} --multi_gpu",
    "accelerate with ZeRO-2": f"{ACCELERATE} --use_deepspeed --zero_stage 2",
}


def _example(launcher, model, folder, *options):
    data = folder / "data.jsonl"
    data.write_text("\n".join(json.dumps({"text": text}) for text in texts(0)))
    options += ("--model", model, "--data", data, "--output_dir", folder / "out", "--bf16", "false", "--max_steps", 2)
    options += ("--learning_rate", 1e-2, "--adam_epsilon", 1e-3)
    environment = os.environ | {"CI": "1", "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    command = [sys.executable, *launcher.format(port=free_port()).split(), EXAMPLE, *map(str, options)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return Run(folder / "out", [], model).updates(), result.stdout


@pytest.fixture(scope="module")
def alone(llama, tmp_path_factory):
    return _example("", llama, tmp_path_factory.mktemp("alone"))[0]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_example_trains_alike_under_every_launcher(llama, tmp_path, alone, launcher):
    axis = "cp" if "ZeRO" in launcher else "tp"
    updates, printed = _example(LAUNCHERS[launcher], llama, tmp_path, f"--{axis}", 2, "--logging_steps", 1)
    assert printed.count(f"comm/{axis}/bytes") == 2
    assert max(relative_error(updates[name], update) for name, update in alone.items()) < 1e-4


SCRIPT = """
import os, psutil, transformers, ds_tp

class Trainer(ds_tp.ParallelTrainerMixin, transformers.Trainer): ...

transformers.TrainingArguments("out", use_cpu=True).device
context = ds_tp.ParallelContext(2, 1, 1)
sockets = psutil.Process().net_connections("tcp") + psutil.Process().parent().net_connections("tcp")
hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
assert hosts == {"127.0.0.1"}, hosts
ds_tp.comm.control.on_every_rank("Ending", os.getpid)
"""
OFF_THE_NETWORK = {
    "deepspeed": LAUNCHERS["deepspeed"],
    "torchrun": "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-conf store_type=file "
    "--local-addr 127.0.0.1",
}


@pytest.mark.parametrize("launcher", OFF_THE_NETWORK)
def test_the_manual_s_commands_listen_on_the_loopback_alone(tmp_path, launcher):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, *OFF_THE_NETWORK[launcher].format(port=free_port()).split(), "script.py"]
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout + result.stderr


def _train_with_wandb(model, output):
    import wandb

    os.environ.update(WANDB_MODE="offline", WANDB_DIR=str(output))
    trainer = build(Script(model, arguments={"report_to": "wandb"}), output, {"tp": 2})
    trainer.train()
    wandb.teardown()
    return trainer.state.log_history


def test_the_communication_figures_reach_wandb_from_one_rank(llama, tmp_path):
    log = Run(tmp_path, PARALLEL.run(RANKS, _train_with_wandb, llama, tmp_path)[0], llama)
    _, history, runs = read_run(tmp_path)
    assert len({run.run_id for run in runs}) == 1
    for name in ("loss", "comm/tp/bytes", "comm/dp/exposed_seconds"):
        assert Run(tmp_path, history, llama).column(f"train/{name}") == log.column(name) != []
