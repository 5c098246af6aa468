"""Estimate the memory, traffic and step time of every layout, and write the best as a config."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from ds_tp.config import Config
from ds_tp.config.arguments import add_config_arguments, overrides_from_arguments
from ds_tp.engine.devices import count_gpus
from ds_tp.errors import UserError
from ds_tp.outputs import unused_path
from ds_tp.planner.cluster import PRESETS, Cluster, Flops, Link, read_cluster
from ds_tp.planner.job import DTYPE_BYTES, Workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = _positive(int)
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub name, a folder, a config.json, or a CONFIG")
    parser.add_argument("--seq-len", type=count, metavar="N", help="tokens a sample; default: the config's")
    parser.add_argument("--batch-size", type=count, metavar="N", help="samples a step; default: the config's")
    parser.add_argument("--gpus", type=count, metavar="N", help="ranks in all; default: the config's, or one node")
    parser.add_argument("--dtype", choices=DTYPE_BYTES, help="default: the config's, or the cluster's")
    parser.add_argument("--top", type=count, default=10, metavar="N", help="rows to list; default: 10")
    parser.add_argument("--data", metavar="PATH", help="data.path of the written config")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: plan.yaml, or plan-2.yaml if it is taken")
    parser.add_argument("--force", action="store_true", help="let --out and --calibrate overwrite their files")
    group = parser.add_argument_group("the cluster")
    source = group.add_mutually_exclusive_group()
    source.add_argument("--cluster", default="h100", help=f"{', '.join(PRESETS)} or a calibrated file; default: h100")
    source.add_argument("--calibrate", type=Path, metavar="FILE", help="measure this node, save it, and plan for it")
    group.add_argument("--gpus-per-node", type=count, metavar="N")
    group.add_argument("--memory", type=_positive(float, 1e9), metavar="GB", help="of one GPU")
    group.add_argument("--host-memory", type=_positive(float, 1e9), metavar="GB", help="of one node, for offloading")
    group.add_argument("--tflops", type=_positive(float, 1e12), metavar="N", help="one GPU's achieved matmul rate")
    for where in ("inside", "between"):
        group.add_argument(f"--bandwidth-{where}", type=_positive(float, 1e9), metavar="GB/S", help=f"{where} nodes")
        group.add_argument(f"--latency-{where}", type=_positive(float, 1e-6), metavar="US", help=f"{where} nodes")
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from ds_tp.planner.request import PLACEHOLDER_DATA, read_request, split_pins, weights_notice
    from ds_tp.planner.search import plan
    from ds_tp.planner.table import summary

    if args.model is None and args.calibrate is None:
        raise UserError("Name a MODEL to plan for, or give --calibrate FILE.")
    for file in (args.out, args.calibrate):
        if file and file.exists() and not args.force:
            raise UserError(f"{file} exists. Name another file, or give --force.")
    pins, changes = split_pins(overrides_from_arguments(args))
    if args.model is None:
        _calibrate(args, args.dtype)
        return 0
    # Calibration waits for the job: it needs the dtype, and a mistake should not cost a measurement.
    known = None if args.calibrate else read_cluster(args.cluster)
    flags = {
        "data.path": args.data,
        "data.seq_len": args.seq_len,
        "deepspeed.train_batch_size": args.batch_size,
        "deepspeed.bf16.enabled": args.dtype and args.dtype == "bf16",
        "deepspeed.fp16.enabled": args.dtype and False,
    }
    config, config_pins, config_gpus = read_request(args.model, changes | _given(flags), _default_dtype(known))
    job = Workload.of(config)
    cluster = _amended(known or _calibrate(args, job.dtype), args, job)
    gpus = args.gpus or config_gpus or cluster.gpus_per_node
    estimates = plan(job, cluster, gpus, {**config_pins, **pins})
    print(summary(job, cluster, gpus, estimates, args.top))
    out = _write(estimates[0].layout.applied_to(config), args.out)
    needs_data = config_gpus is None and config.data.path == PLACEHOLDER_DATA and not args.data
    command = f"ds-tp train {out}" + (" data.path=YOUR_DATA" if needs_data else "")
    how = f"Run it with: {command}" if gpus <= cluster.gpus_per_node else "docs/clusters.md shows how to launch it."
    print(f"\nWrote the first layout to {out}{', with a placeholder for data.path' if needs_data else ''}. {how}")
    if notice := weights_notice(config.model):
        print(notice)
    return 0


def _positive(kind: type, unit: float = 1) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:  # argparse quotes this name in its message
        if not 0 < kind(text) * unit < math.inf:
            raise ValueError(text)
        return kind(text) * unit

    return positive_number


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _default_dtype(cluster: Cluster | None) -> str:
    """Return the cluster's dtype, or the one that calibration would choose on this node."""
    if cluster:
        return next(iter(cluster.flops))
    return "bf16" if count_gpus() else "fp32"


def _calibrate(args: argparse.Namespace, dtype: str | None) -> Cluster:
    from ds_tp.launch.launcher import launch

    arguments = [str(args.calibrate), "--force", *(["--dtype", dtype] if dtype else [])]
    launch("ds_tp.planner.calibrate", arguments, args.gpus_per_node or count_gpus() or 2)
    print(f"Wrote {args.calibrate}. Plan for it with --cluster {args.calibrate}.")
    return read_cluster(str(args.calibrate))


def _amended(cluster: Cluster, args: argparse.Namespace, job: Workload) -> Cluster:
    """Return the cluster with the flags' figures in place of its own."""
    changes = _given({"gpus_per_node": args.gpus_per_node, "memory": args.memory, "host_memory": args.host_memory})
    if args.tflops:
        known = cluster.flops.get(job.dtype) or next(iter(cluster.flops.values()))
        attention = args.tflops * known.attention / known.matmul
        changes["flops"] = {job.dtype: Flops(matmul=args.tflops, attention=attention)}
    for where in ("inside", "between"):
        link = getattr(cluster, where)
        given = _given({name: getattr(args, f"{name}_{where}") for name in ("bandwidth", "latency")})
        if link or "bandwidth" in given:
            changes[where] = Link(**(dict(link) if link else {"latency": cluster.inside.latency}) | given)
    if any(changes.get(speed, old) != old for speed, old in cluster if speed in ("flops", "inside", "between")):
        changes["calibrated"] = False
    return cluster.model_copy(update=changes)


def _write(config: Config, out: Path | None) -> Path:
    out = out or unused_path(Path("plan"), ".yaml")
    settings = config.model_dump(mode="json", exclude_unset=True)
    try:
        out.write_text(yaml.safe_dump({name: block for name, block in settings.items() if block}, sort_keys=False))
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error.strerror}") from None
    return out
