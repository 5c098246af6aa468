"""The meter's bytes against the kernel's counters, in a network namespace that carries nothing else. Needs root."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

import ds_tp
from benchmarks.workloads import WORKLOADS
from ds_tp.conventions import AXES
from tests.support.ranks import run_ranks

RS = {"tp_mode": "reduce_scatter"}
CASES = {
    "tp 2 all_reduce": ({"tp": 2}, 0),
    "tp 2 reduce_scatter": ({"tp": 2, **RS}, 0),
    "tp 2 reduce_scatter, no second gather": ({"tp": 2, "tp_recompute_allgather": False, **RS}, 0),
    "tp 4 all_reduce": ({"tp": 4}, 0),
    "tp 4 reduce_scatter, no second gather": ({"tp": 4, "tp_recompute_allgather": False, **RS}, 0),
    "cp 2 ring": ({"cp": 2}, 0),
    "cp 2 ulysses": ({"cp": 2, "cp_mode": "ulysses"}, 0),
    "cp 4 hybrid": ({"cp": 4, "cp_mode": "hybrid", "ulysses_size": 2}, 0),
    **{f"dp 2 ZeRO-{zero}": ({"dp": 2}, zero) for zero in (1, 2, 3)},
    "pp 2": ({"pp": 2}, 0),
    "pp 2 DualPipeV": ({"pp": 2, "pp_engine": "dualpipev"}, 0),
    "ep 2 over tp": ({"tp": 2, "ep": 2, **RS}, 0),
    "ep 4 over dp": ({"dp": 4, "ep": 4}, 0),
}
WIDE = WORKLOADS["wide"]
# Few weights and many tokens, so that attention's traffic is not lost beside the gradients'.
NARROW = WIDE._replace(hidden=128, mlp=64, vocab=64, length=256, rows=16)
ROUTED = NARROW._replace(model_type="qwen3_moe")


def loopback_bytes():
    dist.barrier()
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    dist.barrier()
    return int(line.split(":")[1].split()[8])


def measure(config):
    """Bytes a rank and step, counted and metered. The difference between two run lengths leaves start-up out."""
    trainer = ds_tp.Trainer(config)
    trainer.train_step()
    after_one = loopback_bytes()
    rows = [trainer.train_step() for _ in range(2)]
    counted = (loopback_bytes() - after_one) / len(rows) / dist.get_world_size()
    return counted, {axis: sum(row[f"comm/{axis}/bytes"] for row in rows) / len(rows) for axis in AXES}


def ring_formula(layout):
    """Four all-reduces a layer, one for the embedding and one for the head."""
    if (
        "tp" in layout
        and "ep" not in layout
        and (layout.get("tp_mode") is None or not layout.get("tp_recompute_allgather", True))
    ):
        stream = WIDE.rows * WIDE.length * WIDE.hidden * 4
        return (4 * WIDE.layers + 2) * 2 * stream * (layout["tp"] - 1) / layout["tp"]
    return None


def main():
    if "--inside" not in sys.argv:
        os.execvp("unshare", ["unshare", "--net", sys.executable, "-m", __spec__.name, "--inside"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ.update(OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo")
    print("| layout | metered, MB | counted, MB | counted / metered | counted / ring formula |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as root:
        folders = {each: each.save(Path(root) / str(number)) for number, each in enumerate((WIDE, NARROW, ROUTED))}
        for name, (layout, zero) in CASES.items():
            workload = ROUTED if "ep" in layout else NARROW if "cp" in layout or "pp_engine" in layout else WIDE
            config = workload.config(folders[workload], name, layout, zero)
            counted, by_axis = run_ranks(config.parallelism.world_size, measure, config)[0]
            metered = sum(by_axis.values())
            name += f", {by_axis['ep'] / metered:.0%} of it on ep" * ("ep" in layout)
            formula = f"{counted / ring_formula(layout):.3f}" if ring_formula(layout) else ""
            print(
                f"| {name} | {metered / 1e6:.2f} | {counted / 1e6:.2f} | {counted / metered:.3f} | {formula} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
