"""Running on SLURM: sizing a job, writing its script, and submitting it. Nothing here imports torch."""

import hashlib
import json
import math
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ds_tp.config import Config, ParallelismConfig
from ds_tp.environment import per_node
from ds_tp.errors import UserError

_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_INHERITED = {
    "job-name": "SLURM_JOB_NAME",
    "partition": "SLURM_JOB_PARTITION",
    "account": "SLURM_JOB_ACCOUNT",
    "qos": "SLURM_JOB_QOS",
    "reservation": "SLURM_JOB_RESERVATION",
}
SAVE_SECONDS = 120
_MAX_SAVE_SECONDS = 65535
_USABLE_MEMORY = 0.9  # of a node's: sites keep some for the system
_BODY = Path(__file__).with_name("slurm_job.sh")


class Allocation(NamedTuple):
    ranks: int
    gpus_per_node: int  # one rank each; with 0, SLURM spreads the ranks over whatever CPUs are free
    cpus_per_rank: int

    @property
    def task_options(self) -> list[str]:
        """The options for both sbatch and srun. Some releases of srun do not inherit --cpus-per-task."""
        options = [f"--ntasks={self.ranks}", f"--cpus-per-task={self.cpus_per_rank}"]
        if self.gpus_per_node:
            options += [f"--nodes={self.ranks // self.gpus_per_node}", f"--ntasks-per-node={self.gpus_per_node}"]
        return options

    @property
    def job_options(self) -> list[str]:
        # Not --gpus-per-task, which would hide a node's other GPUs from a rank, and so from NCCL.
        return self.task_options + ([f"--gpus-per-node={self.gpus_per_node}"] if self.gpus_per_node else [])


def ranks_per_node(ranks: int, tp: int, gpus: int) -> int:
    """Return the most ranks that fill all nodes equally, splitting no tp group if possible. It is 0 without GPUs."""
    even = [count for count in range(1, gpus + 1) if ranks % count == 0]
    return max([count for count in even if count % tp == 0] or even, default=0)


def in_this_job(layout: ParallelismConfig, wants_gpus: bool) -> Allocation | None:
    """Place the layout's ranks in the running batch job's allocation. Return None if that is too small."""
    env, ranks = os.environ, layout.world_size
    nodes, gpus = int(env["SLURM_JOB_NUM_NODES"]), int(env.get("SLURM_GPUS_ON_NODE", 0))
    if not wants_gpus:
        tasks = sum(per_node(env["SLURM_TASKS_PER_NODE"]))
        if layout.dp is None and "SLURM_NTASKS" in env:
            ranks *= max(1, tasks // ranks)
        return Allocation(ranks, 0, int(env.get("SLURM_CPUS_PER_TASK", 1))) if ranks <= tasks else None
    if layout.dp is None:
        ranks *= max(1, nodes * gpus // ranks)
    each, cpus = ranks_per_node(ranks, layout.tp, gpus), min(per_node(env["SLURM_JOB_CPUS_PER_NODE"]))
    return Allocation(ranks, each, cpus // each) if ranks <= nodes * each and each <= cpus else None


class CommandError(UserError):
    """A SLURM command is missing, or it failed."""


class Node(NamedTuple):
    gpus: int
    megabytes: int


def usual_node(partition: str | None) -> Node:
    """Return the most common kind of GPU node in a partition, or a CPU node if it has none.

    Without a name, the default partition is used.
    """
    rows = [
        line.split(maxsplit=2) for line in _run_command("sinfo", "--all", "--Node", "-h", "-o", "%P %m %G").splitlines()
    ]
    wanted = partition.split(",") if partition else [name.rstrip("*") for name, *_ in rows if name.endswith("*")]
    nodes = [
        Node(sum(map(int, re.findall(r"\bgpu(?::[^:,(]+)?:(\d+)(?=[,(]|$)", resources))), int(megabytes))
        for name, megabytes, resources in rows
        if name.rstrip("*") in wanted
    ]
    if not nodes:
        problem = f"no partition {partition!r}" if partition else "no default partition"
        raise UserError(f"SLURM has {problem}. Give --partition one of: {', '.join(sorted({row[0] for row in rows}))}.")
    counts = [node.gpus for node in nodes]
    gpus = max(filter(None, counts), key=counts.count, default=0)
    return min(node for node in nodes if node.gpus == gpus)


def options_of_this_job() -> dict[str, str]:
    """Return the sbatch options that a job inherits when it is submitted in place of the running one."""
    options = {name: value for name, variable in _INHERITED.items() if (value := os.environ.get(variable))}
    return options | {"time": _run_command("squeue", "-h", "-j", os.environ["SLURM_JOB_ID"], "-o", "%l")}


def submit(script: Path, options: Sequence[str]) -> str:
    """Submit the script and return the job's id. Its options are repeated, or SBATCH_* variables override them."""
    return _run_command("sbatch", "--parsable", *options, str(script)).partition(";")[0]


def _run_command(*command: str) -> str:
    # A surrounding job's variables would pass into the new job, and its srun would take them for options.
    env = {key: value for key, value in os.environ.items() if not key.startswith("SLURM_") or key in _CLIENT_VARIABLES}
    try:
        return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        raise CommandError(f"{command[0]} was not found. Run this on a SLURM login node, or add --dry-run.") from None
    except subprocess.CalledProcessError as error:
        raise CommandError(f"{command[0]} failed:\n{error.stderr.strip()}") from None


def long_option(text: str) -> str:
    """Normalise `qos=high` or `--qos=high` to the latter."""
    if not re.fullmatch(r"(--)?[a-z][a-z-]+(=.*)?", text, re.DOTALL):
        raise UserError(f"--sbatch-option is {text!r}; give one long option as NAME or NAME=VALUE, such as qos=high.")
    return "--" + text.removeprefix("--")


def signal_option(time: str | None, save_seconds: int | None) -> str:
    """Ask for SIGUSR1 to the batch script, early enough to finish a step and save."""
    limit = _seconds(time) if time else math.inf
    if save_seconds is None:
        save_seconds = int(min(SAVE_SECONDS, limit / 4))
    elif not 0 < save_seconds < min(limit, _MAX_SAVE_SECONDS):
        raise UserError(f"--save-seconds is {save_seconds}; it must be above 0, and below --time and 65535.")
    return f"--signal=B:USR1@{save_seconds}"


def memory_options(node: Node, gpus: int, given: Sequence[str]) -> list[str]:
    """Ask for the share of a node's memory that goes with `gpus`: a site's default is often sized for CPU jobs."""
    settings = [*given, *(f"{name}=" for name in os.environ)]
    if not node.gpus or any(re.match(r"(--mem(-per-.pu)?|SBATCH_MEM_PER_\w+)=", setting) for setting in settings):
        return []
    megabytes = int(_USABLE_MEMORY * node.megabytes * min(1, gpus / node.gpus))
    return [f"--mem={megabytes}M"] if megabytes else []  # a site that does not count memory reports 1 MB


def directive(option: str) -> str:
    """Write an option as an #SBATCH line."""
    if not option.isprintable():
        raise UserError(f"A job script cannot hold {option!r}: it has a line break or another control character.")
    # sbatch reads quotes as a shell does, but takes a backslash as an escape inside them too.
    name, equals, value = option.replace("\\", "\\\\").partition("=")
    return f"#SBATCH {name}{equals}{shlex.quote(value) if equals else ''}"


def _seconds(time: str) -> float:
    if time.upper() in ("UNLIMITED", "INFINITE"):
        return math.inf
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        raise UserError(f"--time is {time!r}; give MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS.")
    days, _, clock = time.rpartition("-")
    fields = clock.split(":")
    units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(int(field) * unit for field, unit in zip(fields, units, strict=False))
    return seconds or math.inf  # to SLURM, 0 is no limit


class JobScript:
    """A job's files: its script, which is a header followed by slurm_job.sh, and the config that it reads.

    `options` are passed to sbatch, and override the defaults here.
    """

    def __init__(self, config: Config, allocation: Allocation, options: Sequence[str] = ()) -> None:
        run_dir = Path(config.train.output_dir).absolute()
        if "\\" in str(run_dir):
            raise UserError(f"train.output_dir: SLURM cannot write its log under {run_dir}, which has a backslash.")
        settings = json.dumps(config.to_dict(), indent=2) + "\n"
        # Named by content, so that a later submission cannot change what a waiting job will read.
        digest = hashlib.sha256(repr((settings, allocation, options)).encode()).hexdigest()
        self.path = run_dir / "slurm" / f"job-{digest[:8]}.sh"
        self.options = [
            *allocation.job_options,
            f"--output={str(self.path.parent).replace('%', '%%')}/%j.out",
            "--open-mode=append",
            "--requeue",
            *options,
        ]
        variables = {
            "work_dir": Path.cwd(),
            "python": sys.executable,
            "config": self.path.with_suffix(".json"),
            "run_dir": run_dir,
            "resume": config.train.resume,
            "steps": config.train.steps,
        }
        header = ["#!/bin/bash", *map(directive, self.options), ""]
        header += [f"{name}={shlex.quote(str(value))}" for name, value in variables.items()]
        header += [f"tasks=({shlex.join(allocation.task_options)})", ""]
        self.text = "\n".join([*header, _BODY.read_text(encoding="utf-8")])
        self.files = {self.path.with_suffix(".json"): settings, self.path: self.text}
