"""The workload to be trained, and a layout in which to train it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from ds_tp.config import Config, ContextParallelMode, TensorParallelLinearMode
from ds_tp.config.deepspeed.precision import Precision, gradient_format
from ds_tp.planner.parts import Trace
from ds_tp.sharding.shape import ModelShape
from ds_tp.sharding.splits import padded_length

if TYPE_CHECKING:  # it imports torch, which the command line does not wait for
    from ds_tp.planner.model import TracedModel

Dtype = Literal["bf16", "fp32"]
DTYPE_BYTES = {"bf16": 2, "fp32": 4}
# The config key of each choice that the planner makes.
CHOICES = {
    **{name: f"parallelism.{name}" for name in ("tp", "pp", "dp", "cp", "ep", "tp_mode", "cp_mode", "ulysses_size")},
    "recompute": "parallelism.recompute_layer",
    "activation_offload": "parallelism.activation_offload",
    "optimizer_device": "deepspeed.zero_optimization.offload_optimizer.device",
    "zero": "deepspeed.zero_optimization.stage",
    "micro": "deepspeed.train_micro_batch_size_per_gpu",
    "accumulation": "deepspeed.gradient_accumulation_steps",
}
Pins = Mapping[str, Any]
"""Choices that the user has made, by their names in `CHOICES`."""


def global_batch(config: Config) -> int:
    """The number of samples in a step. If the config states it, the config's layout need not be valid."""
    return config.deepspeed.get("train_batch_size") or config.resolved().batch_size


def _offloads_optimizer(config: Config) -> bool:
    return config.deepspeed["zero_optimization"].get("offload_optimizer", {}).get("device") == "cpu"


class Layout(NamedTuple):
    """One value for each choice that the planner makes."""

    tp: int
    pp: int
    dp: int
    cp: int
    tp_mode: TensorParallelLinearMode
    ulysses: int  # cp ranks that exchange heads; the ring runs over such groups
    zero: int
    micro: int
    accumulation: int
    recompute: bool
    ep: int = 1
    activation_offload: bool = False  # only with `recompute`
    optimizer_offload: bool = False

    @classmethod
    def of(cls, config: Config) -> Self:
        config = config.resolved()
        parallelism = config.parallelism
        split = (
            parallelism.tp,
            parallelism.pp,
            parallelism.dp or 1,
            parallelism.cp,
            parallelism.tp_mode,
            parallelism.ulysses_degree,
        )
        batch = config.micro_batch_size, config.accumulation_steps
        offloads = parallelism.activation_offload, _offloads_optimizer(config)
        return cls(*split, config.zero_stage, *batch, parallelism.recomputes_layers, parallelism.ep, *offloads)

    @property
    def ring(self) -> int:
        return self.cp // self.ulysses

    @property
    def data_ranks(self) -> int:
        """The size of ZeRO's group."""
        return self.dp * self.cp

    @property
    def expert_data_ranks(self) -> int:
        """The number of ranks that hold the same experts."""
        return self.tp * self.data_ranks // self.ep

    @property
    def sequence_shards(self) -> int:
        return self.tp if self.tp_mode is TensorParallelLinearMode.REDUCE_SCATTER else 1

    @property
    def cp_mode(self) -> ContextParallelMode:
        if self.ulysses == 1:
            return ContextParallelMode.RING
        return ContextParallelMode.ULYSSES if self.ring == 1 else ContextParallelMode.HYBRID

    @property
    def ulysses_size(self) -> int | None:
        return self.ulysses if self.cp_mode is ContextParallelMode.HYBRID else None

    @property
    def optimizer_device(self) -> str:
        return "cpu" if self.optimizer_offload else "none"

    def obeys(self, pins: Pins) -> bool:
        """Whether it makes the pinned choices. A mode makes no difference on an axis of one rank."""
        idle = ("cp_mode", "ulysses_size") if self.cp == 1 else ()
        return all(getattr(self, name) == value for name, value in pins.items() if name not in idle)

    def applied_to(self, config: Config) -> Config:
        changes = {key: getattr(self, name) for name, key in CHOICES.items()}
        if self.optimizer_offload == _offloads_optimizer(config):
            del changes[CHOICES["optimizer_device"]]
        changes["deepspeed.train_batch_size"] = self.micro * self.accumulation * self.dp
        return config.updated(changes | self.conflicts_in(config))

    def conflicts_in(self, config: Config) -> dict[str, Any]:
        """The config's other settings that this layout cannot keep, with their new values."""
        changes: dict[str, Any] = {}
        if self.pp == 1 and config.parallelism.chunks_per_rank > 1:
            changes["parallelism.pp_engine"] = None
        if self.pp > 1 and config.deepspeed["zero_optimization"].get("overlap_comm"):
            changes["deepspeed.zero_optimization.overlap_comm"] = False  # the pipeline engine refuses it
        return changes


def describe(layout: Layout) -> str:
    """Describe a layout in words, leaving out the choices that make no difference."""
    cp_mode = f"hybrid {layout.ulysses}" if layout.ulysses_size else layout.cp_mode
    axes = {"tp": f" {layout.tp_mode}", "cp": f" {cp_mode}", "pp": "", "dp": "", "ep": ""}
    words = [f"{axis} {getattr(layout, axis)}{mode}" for axis, mode in axes.items() if getattr(layout, axis) > 1]
    words += [f"ZeRO {layout.zero}", f"micro {layout.micro}", *["recompute"] * layout.recompute]
    offloaded = ["activations"] * layout.activation_offload + ["optimizer"] * layout.optimizer_offload
    return ", ".join([*words, f"offload {' and '.join(offloaded)}"] if offloaded else words)


class Gradients(NamedTuple):
    accumulated_bytes: int  # of one element
    sent_bytes: int
    bucket: int  # elements


@dataclass(frozen=True, eq=False)  # hashed by identity, which keeps the caches cheap
class Workload:
    """The settings that affect the cost but that the planner does not choose. ZeRO's sizes are in elements."""

    model: "TracedModel"
    seq_len: int
    batch: int
    precision: Precision
    dtype: Dtype  # fp16 is taken to cost what bf16 does
    offloads_parameters: bool  # at ZeRO stage 3
    element_bytes: int
    deepspeed: Mapping[str, Any]  # for what depends on the layout too
    moments: int  # fp32 optimizer states per weight
    chunks_per_rank: int  # with pp above 1
    recomputes_experts: bool
    tp_overlap: bool
    compiles: bool  # on a GPU
    sub_group: int
    persistence_threshold: int
    prefetch: int
    reuse_distance: int

    @classmethod
    def of(cls, config: Config) -> Self:
        from ds_tp.planner.model import TracedModel

        settings = config.deepspeed
        dtype: Dtype = "fp32" if config.precision == "fp32" else "bf16"
        zero, optimizer = settings["zero_optimization"], settings["optimizer"]
        return cls(
            model=TracedModel(config),
            seq_len=config.data.seq_len,
            batch=global_batch(config),
            precision=config.precision,
            dtype=dtype,
            offloads_parameters="offload_param" in zero,
            element_bytes=DTYPE_BYTES[dtype],
            deepspeed=settings,
            moments=int(bool(optimizer["params"].get("momentum"))) if optimizer["type"] == "SGD" else 2,
            chunks_per_rank=config.parallelism.chunks_per_rank,
            recomputes_experts=config.parallelism.moe_layer_recompute,
            tp_overlap=config.parallelism.tp_linear_async_communication,
            compiles=config.train.compile is not False,
            # The defaults are DeepSpeed's.
            sub_group=max(1, zero.get("sub_group_size", 1_000_000_000)),
            persistence_threshold=zero.get("stage3_param_persistence_threshold", 100_000),
            prefetch=zero.get("stage3_prefetch_bucket_size", 50_000_000),
            reuse_distance=zero.get("stage3_max_reuse_distance", 1_000_000_000),
        )

    @property
    def shape(self) -> ModelShape:
        return self.model.shape

    def gradients(self, layout: Layout) -> Gradients:
        accumulated, sent, default_bucket = gradient_format(self.deepspeed, layout.accumulation, layout.data_ranks)
        bucket = self.deepspeed["zero_optimization"].get("reduce_bucket_size", default_bucket)
        return Gradients(4 if accumulated == "fp32" else 2, 4 if sent == "fp32" else 2, bucket)

    def chunks(self, pp: int) -> int:
        """The number of chunks on each pipeline rank."""
        return self.chunks_per_rank if pp > 1 else 1

    def trace(self, layout: Layout) -> Trace:
        return self.model.trace(layout.tp, layout.tp_mode)

    def tokens(self, layout: Layout) -> int:
        """The tokens of a micro-batch that one cp rank runs, padding included."""
        return layout.micro * self.length(layout) // (1 if self.model.runs_by_document else layout.cp)

    def length(self, layout: Layout) -> int:
        return padded_length(self.seq_len, cp=layout.cp, ring=layout.ring, sequence_shards=layout.sequence_shards)
