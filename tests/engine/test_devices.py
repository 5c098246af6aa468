"""Whether a job runs on GPUs, and which one each rank takes, with stand-ins for what CUDA reports."""

import os
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ds_tp
from ds_tp.cli import main
from ds_tp.engine import devices, mpu
from ds_tp.environment import Launch, read_launch
from ds_tp.launch import launcher
from tests.support.jobs import Job
from tests.support.ranks import run_ranks
from tests.support.tiny import run_config

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020).\nPlease update your GPU driver."


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets the variables and the GPUs that this process finds. By default it has a CUDA wheel and nothing else."""

    def set_up(*, working=0, device_file=False, nvml=0, cuda="13.0", **variables):
        os.environ.update(variables)
        if device_file:
            (tmp_path / "nvidia0").touch()
        monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: working > 0)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: working)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: nvml)
        monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError(OLD_DRIVER)))

    kept = {name: value for name, value in os.environ.items() if not name.startswith(("DS_", "CUDA", "SLURM", "NCCL"))}
    with mock.patch.dict(os.environ, kept, clear=True):
        yield set_up


@pytest.fixture
def config_file(workspace, tmp_path):
    file = tmp_path / "config.json"
    file.write_text(run_config(workspace, tmp_path / "run", {"tp": 2}).model_dump_json())
    return str(file)


@pytest.mark.parametrize(
    "signs",
    [
        {"device_file": True},
        {"nvml": 1},
        {"CUDA_VISIBLE_DEVICES": "0,1"},
        {"CUDA_VISIBLE_DEVICES": "0,1", "CROSS_RANK": "0", "device_file": True},
        {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "8"},
        {"DS_ACCELERATOR": "cuda", "cuda": None},
    ],
    ids=str,
)
def test_a_gpu_that_cuda_cannot_start_is_refused(machine, signs):
    machine(**signs)
    with pytest.raises(ds_tp.UserError, match=r"CUDA does not start on .* too old \(found version 12020\)\. Please"):
        devices.prefer_cpu_without_gpu()


@pytest.mark.parametrize(
    "signs",
    [
        {},
        {"CUDA_VISIBLE_DEVICES": "0,1", "CROSS_RANK": "0"},
        {"device_file": True, "DS_ACCELERATOR": "cpu"},
        {"device_file": True, "CUDA_VISIBLE_DEVICES": ""},
        {"device_file": True, "CUDA_VISIBLE_DEVICES": "-1"},
        {"device_file": True, "SLURM_JOB_ID": "7"},
    ],
    ids=str,
)
def test_a_machine_with_no_gpu_and_a_wish_for_the_cpu_give_a_quiet_cpu_run(machine, capsys, signs):
    machine(**signs)
    devices.check_ranks_fit(64)
    assert (os.environ["DS_ACCELERATOR"], capsys.readouterr().err) == ("cpu", "")


def test_a_cpu_build_of_torch_beside_a_gpu_says_so(machine, capsys):
    machine(device_file=True, cuda=None)
    devices.prefer_cpu_without_gpu()
    assert os.environ["DS_ACCELERATOR"] == "cpu"
    assert "has no CUDA. This runs on the CPU." in capsys.readouterr().err


def test_the_command_and_the_library_refuse_a_broken_cuda(machine, config_file, capsys):
    machine(device_file=True)
    assert main(["train", config_file]) == 2
    assert "CUDA does not start" in capsys.readouterr().err
    with pytest.raises(ds_tp.UserError, match="CUDA does not start"):
        ds_tp.ParallelContext(1, 1, 1)
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("flags", "variables", "named"),
    [
        ([], {"DS_ACCELERATOR": "cuda", "CUDA_VISIBLE_DEVICES": ""}, "CUDA does not start"),
        (["--share-gpus"], {}, "GPU"),
    ],
)
def test_a_rank_s_module_refuses_too(config_file, tmp_path, flags, variables, named):
    arguments = ["-m", "ds_tp.train", "--config-file", config_file, "--tp=1", *flags]
    with Job(tmp_path / "output", *arguments, **variables) as job:
        status, lines = job.finish()
    assert status == 2
    assert named in lines[-1]


def test_more_ranks_than_gpus_need_the_flag(machine, config_file, capsys, monkeypatch):
    machine(working=1)
    assert main(["train", config_file]) == 2
    assert "is to run 2 ranks, and has 1 GPU. " in (refusal := capsys.readouterr().err)
    assert "--share-gpus" in refusal
    monkeypatch.setattr(launcher, "launch", lambda _module, _arguments, ranks: devices.check_ranks_fit(ranks))
    assert main(["train", config_file, "--share-gpus"]) == 0
    assert os.environ["DS_TP_SHARE_GPUS"] == "1"


@pytest.mark.parametrize("command", ["demo", "train", "verify", "generate"])
def test_the_flag_is_refused_on_the_cpu(command, config_file, workspace, capsys):
    own = {"demo": [], "generate": [str(workspace / "model"), "--prompt=A", "--tokenizer=bytes"]}
    assert main([command, *own.get(command, [config_file]), "--share-gpus"]) == 2
    assert "--share-gpus needs a GPU" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["slurm", "compare", "tokenize"])
def test_other_commands_do_not_take_the_flag(command, config_file, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([command, config_file, "--share-gpus"])
    assert "unrecognized arguments: --share-gpus" in capsys.readouterr().err


def claims(gpus, ranks=4, nodes=1):
    """What each rank of the last node leaves in its environment."""
    for local_rank in range(ranks):
        with mock.patch.dict(os.environ):
            index = devices.claim_gpu(Launch(ranks * (nodes - 1) + local_rank, ranks * nodes, local_rank, ranks), gpus)
            assert os.environ["LOCAL_RANK"] == str(index)
            yield dict(os.environ)


@pytest.mark.parametrize(
    ("gpus", "variables", "indices"),
    [
        (4, {}, "0123"),
        (4, {"DS_TP_SHARE_GPUS": "1"}, "0123"),
        (1, {"CUDA_VISIBLE_DEVICES": "5"}, "0000"),  # as with srun --gpus-per-task=1
    ],
)
def test_a_rank_with_a_gpu_of_its_own_leaves_nccl_alone(machine, gpus, variables, indices):
    machine(**variables)
    ranks = list(claims(gpus))
    assert "".join(rank["LOCAL_RANK"] for rank in ranks) == indices
    assert not [name for rank in ranks for name in rank if name.startswith("NCCL")]


@pytest.mark.parametrize(("gpus", "variables"), [(1, {}), (2, {"CUDA_VISIBLE_DEVICES": "0,1"})])
def test_a_rank_with_no_gpu_is_refused(machine, gpus, variables):
    machine(**variables)
    with pytest.raises(ds_tp.UserError, match="--share-gpus"):
        list(claims(gpus))


@pytest.mark.parametrize(("gpus", "nodes", "indices"), [(1, 1, "0000"), (3, 1, "0120"), (2, 2, "0101")])
def test_ranks_that_share_gpus_look_like_separate_hosts_to_nccl(machine, gpus, nodes, indices):
    machine(DS_TP_SHARE_GPUS="1", OMPI_COMM_WORLD_LOCAL_RANK="9")
    ranks = list(claims(gpus, nodes=nodes))
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"):
        assert "".join(rank[name] for rank in ranks) == indices
    assert len({rank["NCCL_HOSTID"] for rank in ranks}) == 4
    assert {rank.get("NCCL_SOCKET_IFNAME") for rank in ranks} == {"lo" if nodes == 1 else None}


def _gpu_after_joining(gpus, current):
    """The GPU that is set, and the one that DeepSpeed will take. The job itself is gloo's."""
    accelerator = SimpleNamespace(
        device_name=lambda: "cuda",
        device_count=lambda: gpus,
        current_device=lambda: current,
        set_device=mock.Mock(),
        communication_backend_name=lambda: "gloo",
        current_device_name=lambda: "cpu",
    )
    with mock.patch.object(mpu, "get_accelerator", lambda: accelerator):
        mpu._join_job(timedelta(seconds=120))
    return *accelerator.set_device.call_args.args, int(os.environ["LOCAL_RANK"])


def _join_in_each_way():
    rank, found = read_launch().rank, {}
    with mock.patch.dict(os.environ, DS_TP_SHARE_GPUS="1"):
        found["shared"] = _gpu_after_joining(gpus=1, current=0)
    found["joined under a launcher, with no choice"] = _gpu_after_joining(gpus=2, current=0)
    found["joined under a launcher"] = _gpu_after_joining(gpus=8, current=rank + 4)
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    found["joined under mp.spawn"] = _gpu_after_joining(gpus=2, current=rank)
    del os.environ["LOCAL_RANK"]
    dist.group.WORLD.bound_device_id = torch.device("cuda", 1 - rank)
    found["joined with device_id"] = _gpu_after_joining(gpus=2, current=0)
    return found


def test_a_job_that_the_user_has_joined_keeps_its_gpus():
    first, second = run_ranks(2, _join_in_each_way)
    assert {way: (first[way], second[way]) for way in first} == {
        "shared": ((0, 0), (0, 0)),
        "joined under a launcher, with no choice": ((0, 0), (1, 1)),
        "joined under a launcher": ((4, 4), (5, 5)),
        "joined under mp.spawn": ((0, 0), (1, 1)),
        "joined with device_id": ((1, 1), (0, 0)),
    }
