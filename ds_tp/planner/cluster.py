"""The machines: their memory, their speeds and their links. Units are bytes, seconds and FLOPs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ds_tp.config.validation import Number, Positive, Size
from ds_tp.errors import UserError
from ds_tp.planner.job import Dtype

if TYPE_CHECKING:  # it imports torch, which the command line does not wait for
    from ds_tp.planner.memory import Memory

# A real step's time over an uncalibrated estimate. It spans the published runs of benchmarks/plan_published.py.
UNCALIBRATED_RANGE = (0.9, 1.5)

USABLE_MEMORY = 0.9  # the rest is for the runtime, the communication library and fragmentation
USABLE_HOST_MEMORY = 0.95


class Budget(NamedTuple):
    """The bytes that one rank may use."""

    device: float
    host: float | None = None  # None where offloading frees nothing, or it is not known whether it would fit
    is_cpu: bool = False

    def on_device(self, need: "Memory") -> float:
        return need.total + self.is_cpu * need.host

    def holds(self, need: "Memory") -> bool:
        return self.on_device(need) <= self.device and (self.host is None or need.host <= self.host)


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Link(_Record):
    bandwidth: Positive  # one way, for each rank, with all ranks sending at once
    latency: Number  # of each hop
    skew: Number = 0.0  # the wait for the rank that runs late, once for each collective
    all_reduce_efficiency: Positive = 1.0  # an all-reduce's bandwidth over that of plain sends
    overlap: Annotated[Number, Field(le=1)] = 1.0  # how much of a transfer compute can hide; loopback needs the cores


class Flops(_Record):
    """The rates that are achieved in practice, which are below the peak."""

    matmul: Positive
    attention: Positive


class Cluster(_Record):
    name: str
    device: Literal["cuda", "cpu"]
    gpus_per_node: Size
    memory: Positive
    memory_bandwidth: Positive
    op_seconds: Number  # the host's time to dispatch one operation
    flops: Annotated[dict[Dtype, Flops], Field(min_length=1)]
    inside: Link
    between: Link | None = None  # unknown after calibrating on one node
    calibrated: bool = True  # all speeds were measured; files of the first release do not say so

    host_memory: Positive | None = None  # of a node
    host_bandwidth: Positive = 25e9  # between a GPU and pinned memory, one way

    def budget(self, gpus: int) -> Budget:
        """What each rank of a job on `gpus` ranks may use."""
        is_cpu = self.device == "cpu"
        host = None if is_cpu else self.host_memory
        return Budget(
            USABLE_MEMORY * self.memory, host and USABLE_HOST_MEMORY * host / min(gpus, self.gpus_per_node), is_cpu
        )

    def write(self, path: Path) -> None:
        try:
            path.write_text(self.model_dump_json(indent=2) + "\n")
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}") from None


def _achieved(peak: float, matmul: float = 0.7, attention: float = 0.4) -> Flops:
    return Flops(matmul=matmul * peak, attention=attention * peak)


def _preset(name: str, bf16: Flops, fp32: Flops, hbm: float, nvlink: float, network: float, pcie: float) -> Cluster:
    """Build a preset from peak bandwidths. The fraction that is achieved, and the latencies, are assumptions."""
    return Cluster(
        name=name,
        device="cuda",
        gpus_per_node=8,
        memory=80e9,
        memory_bandwidth=0.8 * hbm,
        op_seconds=10e-6,
        flops={"bf16": bf16, "fp32": fp32},
        inside=Link(bandwidth=0.8 * nvlink, latency=5e-6),
        between=Link(bandwidth=0.8 * network, latency=10e-6),
        calibrated=False,
        host_memory=2000e9,
        host_bandwidth=0.8 * pcie,
    )


PRESETS = {
    "a100": _preset(
        "the a100 preset", _achieved(312e12), _achieved(19.5e12), hbm=2.039e12, nvlink=300e9, network=25e9, pcie=32e9
    ),
    # Fitted to published runs. FlashAttention-2, which packed rows take, leaves most of this GPU's peak unused.
    "h100": _preset(
        "the h100 preset",
        _achieved(989e12, 0.65, 0.22),
        _achieved(66.9e12),
        hbm=3.35e12,
        nvlink=450e9,
        network=50e9,
        pcie=64e9,
    ),
}

# Rough figures for a core, with which `parallelism: auto` orders layouts. The ranks at hand give the rest.
CPU = Cluster(
    name="CPU",
    device="cpu",
    gpus_per_node=1,
    memory=1e9,
    memory_bandwidth=10e9,
    op_seconds=5e-6,
    flops=dict.fromkeys(("bf16", "fp32"), Flops(matmul=60e9, attention=30e9)),
    inside=Link(bandwidth=1e9, latency=100e-6, skew=200e-6, overlap=0),
    between=Link(bandwidth=0.5e9, latency=200e-6, skew=200e-6, overlap=0),
    calibrated=False,
)


def read_cluster(name: str) -> Cluster:
    """Return the preset of this name, or read the file that calibration wrote."""
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    try:
        return Cluster.model_validate_json(Path(name).read_bytes())
    except OSError as error:
        raise UserError(f"The cluster {name} is not {' or '.join(PRESETS)}, nor a file: {error.strerror}") from None
    except ValidationError as error:
        mistakes = (f"{'.'.join(map(str, item['loc'])) or 'the file'}: {item['msg']}" for item in error.errors())
        raise UserError(f"{name} is not a cluster file. {'; '.join(mistakes)}") from None
