"""The `parallelism` section: how the model and the batch are split over ranks."""

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, ClassVar, Literal, Self, cast

from pydantic import Field

from ds_tp.config.validation import AnyCase, ConfigErrors, ConfigSection, Size, normalize_case
from ds_tp.errors import UserError

AUTO = "auto"
_Ranks = Annotated[Size, Field(le=2**20)]


class _Mode(StrEnum):
    @classmethod
    def _missing_(cls, value: object) -> Self:
        for mode in cls:
            if mode == normalize_case(value):
                return mode
        raise UserError(f"{value!r} is not a {cls.__name__}; choose from {', '.join(cls)}")


class TensorParallelLinearMode(_Mode):
    """Whether the activations between blocks are replicated over tp, or sharded along the sequence."""

    ALL_REDUCE = "all_reduce"
    REDUCE_SCATTER = "reduce_scatter"


class ContextParallelMode(_Mode):
    """How attention reaches the tokens that other cp ranks hold."""

    RING = "ring"
    ULYSSES = "ulysses"
    HYBRID = "hybrid"


class ParallelismConfig(ConfigSection):
    """The size and mode of each axis. `dp=None` uses the ranks left after tp, pp and cp. ep adds no ranks."""

    section: ClassVar[str] = "parallelism"
    is_auto: ClassVar[bool] = False
    long_names: ClassVar[Mapping[str, str]] = {
        "tensor_parallel_size": "tp",
        "pipeline_parallel_size": "pp",
        "data_parallel_size": "dp",
        "context_parallel_size": "cp",
        "expert_parallel_size": "ep",
    }

    tp: _Ranks = 1
    pp: _Ranks = 1
    dp: _Ranks | None = None
    cp: _Ranks = 1
    ep: _Ranks = 1
    tp_mode: TensorParallelLinearMode = TensorParallelLinearMode.ALL_REDUCE
    cp_mode: ContextParallelMode = ContextParallelMode.RING
    ulysses_size: Size | None = None
    tp_linear_async_communication: bool = True
    tp_recompute_allgather: bool = True
    recompute_layer: bool = False
    moe_layer_recompute: bool = False
    activation_offload: bool = False
    pp_engine: Annotated[Literal["1f1b", "afab", "dualpipev"], AnyCase] = Field(default="1f1b", repr=False)

    @property
    def tensor_parallel_size(self) -> int:
        return self.tp

    @property
    def pipeline_parallel_size(self) -> int:
        return self.pp

    @property
    def data_parallel_size(self) -> int | None:
        return self.dp

    @property
    def context_parallel_size(self) -> int:
        return self.cp

    @property
    def expert_parallel_size(self) -> int:
        return self.ep

    @property
    def recomputes_layers(self) -> bool:
        return self.recompute_layer or self.activation_offload

    @property
    def ep_spans_dp(self) -> bool:
        """Whether an expert group has ranks with different samples, which must then run in step."""
        return self.tp * self.cp % self.ep > 0

    @property
    def chunks_per_rank(self) -> int:
        return 2 if self.pp_engine == "dualpipev" else 1

    @property
    def ulysses_degree(self) -> int:
        """The number of cp ranks that exchange heads. The ring runs over cp / ulysses_degree such groups."""
        return self.cp if self.cp_mode is ContextParallelMode.ULYSSES else self.ulysses_size or 1

    @property
    def world_size(self) -> int:
        """The number of ranks in the layout. `dp=None` counts as 1."""
        return self.tp * self.pp * (self.dp or 1) * self.cp

    @classmethod
    def _partial(cls, settings: object, errors: ConfigErrors) -> Self:
        if is_auto(settings):
            return cast(Self, AutoParallelism())
        if isinstance(settings, str):
            errors.refuse(
                cls.section, settings, f"should be {AUTO}, or a block of settings, with keys such as tp and cp"
            )
            settings = None
        return super()._partial(settings, errors)

    def _check(self, errors: ConfigErrors) -> None:
        if self.dp and errors.is_valid(*(f"parallelism.{axis}" for axis in ("tp", "cp", "dp"))):
            self._check_ep(self.tp * self.cp * self.dp, errors)
        if self.pp_engine == "dualpipev" and self.pp == 1 and errors.is_valid("parallelism.pp"):
            errors.refuse("parallelism.pp_engine", self.pp_engine, "there is no pipeline; set pp to 2, or remove it")

        key, size = "parallelism.ulysses_size", self.ulysses_size
        if not errors.is_valid(key, "parallelism.cp_mode"):
            return
        if self.cp_mode is not ContextParallelMode.HYBRID:
            if size is not None:
                errors.refuse(key, size, f"cp_mode {self.cp_mode} does not use it; remove it or set cp_mode: hybrid")
        elif size is None:
            errors.refuse(key, None, "cp_mode hybrid needs it; give a divisor of cp")
        elif self.cp % size and errors.is_valid("parallelism.cp"):
            errors.refuse(key, size, f"should divide cp = {self.cp}")

    def _check_ep(self, ranks: int, errors: ConfigErrors) -> None:
        if ranks % self.ep:
            fix = (
                f"should divide tp {self.tp} x cp {self.cp} x dp {self.dp} = {ranks}, since it adds no ranks; use "
                f"--ep {math.gcd(ranks, self.ep)}, or --dp {math.lcm(ranks, self.ep) // (self.tp * self.cp)}"
            )
            errors.refuse("parallelism.ep", self.ep, fix)


class AutoParallelism(ParallelismConfig):
    """Stands for `parallelism: auto` until the planner has chosen. Checks that need no layout see one rank."""

    is_auto: ClassVar[bool] = True


def is_auto(section: object) -> bool:
    """Whether a `parallelism` section, as it is written, leaves the layout to the planner."""
    return isinstance(section, str) and normalize_case(section) == AUTO
