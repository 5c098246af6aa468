"""Training on two hosts of two ranks each, under the launchers that users have."""

import subprocess
import sys
from pathlib import Path

import pytest

from ds_tp import Config
from tests.support.namespaces import two_hosts
from tests.support.ranks import run_ranks
from tests.support.tiny import read_metrics, train
from tests.support.waiting import steps_logged, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.separate]

BIN = Path(sys.executable).parent
LAYOUT = ["parallelism.tp=2", "parallelism.cp=2", "parallelism.tp_mode=reduce_scatter"]  # the ring crosses the link
TIMEOUT_SECONDS, MARGIN_SECONDS = 45, 30


def deepspeed(hosts, index, folder):
    hostfile = folder / f"hostfile-{index}"
    hostfile.write_text("".join(f"{host.address} slots=2\n" for host in hosts))
    return [BIN / "deepspeed", f"--hostfile={hostfile}", "--no_ssh"]


def torchrun(hosts, index, folder):
    return [BIN / "torchrun", f"--nnodes={len(hosts)}", "--nproc_per_node=2"]


def start(launcher, hosts, config_file, folder, *overrides):
    """Each host's launcher, and the file that takes its output."""
    nodes = {}
    for index, host in enumerate(hosts):
        command = [*launcher(hosts, index, folder), f"--node_rank={index}", f"--master_addr={hosts[0].address}"]
        command += ["--module", "ds_tp.train", "--config-file", config_file, f"train.output_dir={folder / 'run'}"]
        log = folder / f"node-{index}.log"
        with log.open("w") as file:
            nodes[subprocess.Popen(host.command(*command, *LAYOUT, *overrides), stdout=file, stderr=file)] = log
    return nodes


def results(run_dir):
    return [(row["step"], row["loss"], row["grad_norm"]) for row in read_metrics(run_dir)]


@pytest.fixture(scope="module")
def one_node(config_file):
    config = Config.from_file(config_file, LAYOUT)
    run_ranks(4, train, config)
    return results(config.train.output_dir)


@pytest.mark.parametrize("launcher", [deepspeed, torchrun])
def test_two_nodes_equal_one(launcher, config_file, one_node, tmp_path):
    with two_hosts(rate="1gbit") as hosts:
        for node, log in start(launcher, hosts, config_file, tmp_path).items():
            assert node.wait() == 0, log.read_text()
        assert all(host.tx_bytes() > 100_000 for host in hosts)
    assert results(tmp_path / "run") == one_node


@pytest.mark.parametrize("launcher", [deepspeed, torchrun])
def test_a_cut_link_ends_the_job_with_a_message(launcher, config_file, tmp_path):
    with two_hosts() as hosts:
        endless = ["train.steps=1000000", f"train.timeout_seconds={TIMEOUT_SECONDS}"]
        nodes = start(launcher, hosts, config_file, tmp_path, *endless)
        wait_until(lambda: steps_logged(tmp_path / "run"), "the first step")
        hosts[1].cut_link()
        wait_until(
            lambda: all(node.poll() is not None for node in nodes) and not any(host.pids() for host in hosts),
            "every process to end",
            TIMEOUT_SECONDS + MARGIN_SECONDS,
        )
    for node, log in nodes.items():
        assert node.returncode != 0
        assert "timed out: a rank is stuck, or its link is down" in log.read_text()
