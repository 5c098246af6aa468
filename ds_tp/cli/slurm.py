"""Check a config, then submit a SLURM job of the right size that saves, requeues and resumes at its time limit."""

import argparse
import os
import sys

from ds_tp.cli import train
from ds_tp.cli.options import requested_gpus
from ds_tp.config import ParallelismConfig
from ds_tp.config.arguments import config_from_arguments
from ds_tp.errors import UserError
from ds_tp.launch import slurm
from ds_tp.launch.slurm import (
    SAVE_SECONDS,
    Allocation,
    JobScript,
    in_this_job,
    long_option,
    memory_options,
    ranks_per_node,
    signal_option,
)
from ds_tp.outputs import replace_file

_USUAL_GPUS = 8
_CPUS_PER_GPU = 4
_PASSED_ON = ("time", "partition", "account", "job-name")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    add = parser.add_argument
    add("--gpus-per-node", type=int, metavar="N", help="0 trains on CPUs; default: what the partition's nodes have")
    add("--cpus-per-task", type=int, metavar="N", help=f"for each rank; default: {_CPUS_PER_GPU} with a GPU, else 1")
    for name in _PASSED_ON:
        add(f"--{name}", dest=name, help="as for sbatch")
    add("--default-memory", action="store_true", help="take the cluster's default, not the GPUs' share of a node")
    add("--sbatch-option", action="append", default=[], metavar="NAME[=VALUE]", help="any other, such as mem=200G")
    add("--save-seconds", type=int, metavar="N", help=f"stop this long before the time limit; default: {SAVE_SECONDS}")
    add("--use-allocation", action="store_true", help="in a batch script: train in its job, if that is large enough")
    add("--dry-run", action="store_true", help="print the job script, and write nothing")


def run(args: argparse.Namespace) -> int:
    config = config_from_arguments(args.config, args)
    is_auto, ranks = config.parallelism.is_auto, requested_gpus(config, args)
    if (args.gpus_per_node or 0) < 0 or (args.cpus_per_task is not None and args.cpus_per_task < 1):
        raise UserError("--gpus-per-node must be at least 0, and --cpus-per-task at least 1.")
    in_job = args.use_allocation and "SLURM_JOB_ID" in os.environ
    named = {"job-name": "ds-tp"} | (slurm.options_of_this_job() if in_job else {})
    named |= {name: value for name in _PASSED_ON if (value := vars(args)[name])}
    options = [f"--{name}={value}" for name, value in named.items()]
    options += [signal_option(named.get("time"), args.save_seconds), *map(long_option, args.sbatch_option)]
    node = _usual_node(args, named.get("partition"))
    gpus = node.gpus if args.gpus_per_node is None else args.gpus_per_node
    # Unless --gpus says how many, `auto` takes all ranks of a running job, or one node of a new one.
    layout = ParallelismConfig(dp=ranks) if is_auto else config.parallelism
    here = in_this_job(layout, wants_gpus=gpus > 0) if in_job else None
    layout = ParallelismConfig(dp=ranks or gpus or 1) if is_auto else layout
    allocation = here or _in_new_job(layout, gpus, args.cpus_per_task)
    if not (here or args.default_memory):
        options += memory_options(node, allocation.gpus_per_node, options)
    config = config if is_auto else config.resolved(allocation.ranks)
    if config.train.epochs:  # the script tells a finished run by its last step
        from ds_tp.training.preflight import in_steps

        config = in_steps(config)
    script = JobScript(config, allocation, options)
    for notice in config.notices:
        print(notice, file=sys.stderr)
    if args.dry_run:
        print(script.text, end="")
        return 0
    if here:
        for name in ("save_seconds", "cpus_per_task", "sbatch_option", *_PASSED_ON):
            if vars(args)[name]:
                flag = name.replace("_", "-")
                raise UserError(f"--{flag} cannot change a job that is running. Give it to sbatch, or use ds-tp slurm.")
        _write(script)
        os.execvp("bash", ["bash", str(script.path)])  # in this process, which is the one that SLURM signals
    if in_job:
        print(f"This job cannot hold {allocation.ranks} ranks, so it hands over to one that can.", flush=True)
    from ds_tp.training.preflight import preflight

    preflight(config)
    _write(script)
    job = slurm.submit(script.path, script.options)
    print(f"Submitted batch job {job}\n  size:   {' '.join(allocation.job_options)}")
    print(f"  script: {script.path}\n  log:    {script.path.with_name(f'{job}.out')}")
    return 0


def _usual_node(args: argparse.Namespace, partition: str | None) -> slurm.Node:
    try:
        return slurm.usual_node(partition or os.environ.get("SBATCH_PARTITION"))
    except UserError as error:
        if args.gpus_per_node is not None:  # the partition may be another cluster's, which only sbatch knows
            return slurm.Node(args.gpus_per_node, megabytes=0)
        if not (args.dry_run and isinstance(error, slurm.CommandError)):
            raise
        print(f"SLURM does not answer here, so --gpus-per-node is taken to be {_USUAL_GPUS}.", file=sys.stderr)
        return slurm.Node(_USUAL_GPUS, megabytes=0)


def _in_new_job(layout: ParallelismConfig, gpus: int, cpus: int | None) -> Allocation:
    ranks = layout.world_size
    return Allocation(ranks, ranks_per_node(ranks, layout.tp, gpus), cpus or (_CPUS_PER_GPU if gpus else 1))


def _write(script: JobScript) -> None:
    for path, text in script.files.items():
        replace_file(path, [text])
