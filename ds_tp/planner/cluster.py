"""The machines: their memory, their speeds and their links. Units are bytes, seconds and FLOPs."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ds_tp.config.validation import Number, Positive, Size
from ds_tp.errors import UserError
from ds_tp.planner.job import Dtype

# A real step's time over an uncalibrated estimate. It spans the published runs of benchmarks/plan_published.py.
UNCALIBRATED_RANGE = (0.9, 1.5)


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

    def write(self, path: Path) -> None:
        try:
            path.write_text(self.model_dump_json(indent=2) + "\n")
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}") from None


def _achieved(peak: float, matmul: float = 0.7, attention: float = 0.4) -> Flops:
    return Flops(matmul=matmul * peak, attention=attention * peak)


def _preset(name: str, bf16: Flops, fp32: Flops, hbm: float, nvlink: float, network: float) -> Cluster:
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
    )


PRESETS = {
    "a100": _preset("the a100 preset", _achieved(312e12), _achieved(19.5e12), hbm=2.039e12, nvlink=300e9, network=25e9),
    # Fitted to published runs. FlashAttention-2, which packed rows take, leaves most of this GPU's peak unused.
    "h100": _preset(
        "the h100 preset", _achieved(989e12, 0.65, 0.22), _achieved(66.9e12), hbm=3.35e12, nvlink=450e9, network=50e9
    ),
}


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
