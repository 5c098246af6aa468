"""A run's complete config, and the checks that involve several sections."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, PrivateAttr, SerializerFunctionWrapHandler, field_serializer

from ds_tp.config.deepspeed.batch import check_step_size, fill_batch
from ds_tp.config.deepspeed.block import FILLED_IN, normalise_deepspeed
from ds_tp.config.deepspeed.overlay import OVERLAY, overlaid
from ds_tp.config.deepspeed.precision import Precision, precision_of
from ds_tp.config.overrides import apply_changes, load_deepspeed_files, parse_overrides
from ds_tp.config.parallelism import AUTO, ParallelismConfig
from ds_tp.config.reading import read_settings
from ds_tp.config.sections import DataConfig, ModelConfig, TrainConfig, WandbConfig
from ds_tp.config.validation import ConfigErrors, validate_keys
from ds_tp.errors import UserError

SECTIONS = (ModelConfig, DataConfig, TrainConfig, ParallelismConfig, WandbConfig)
_SHORTEST_TIMEOUT = 0.1


class Config(BaseModel):
    """Everything that defines a run. A section may be given as a dict, and `deepspeed` also as a path.

    Any mistake raises one `UserError` that lists them all.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: ModelConfig
    data: DataConfig
    train: TrainConfig
    parallelism: ParallelismConfig
    deepspeed: dict[str, Any]
    wandb: WandbConfig

    _notices: tuple[str, ...] = PrivateAttr()
    # `updated` starts from these unresolved blocks, so that each "auto" is filled in again from the new values.
    _deepspeed_as_written: dict[str, Any] = PrivateAttr()

    def __init__(self, /, **settings: Any) -> None:
        errors = ConfigErrors()
        written = load_deepspeed_files(settings, errors)
        super().__init__(**self._validated(settings | written, errors))
        self._notices = tuple(errors.notices)
        self._deepspeed_as_written = copy.deepcopy(written)

    @classmethod
    def from_file(cls, path: str | Path, overrides: Sequence[str] = ()) -> Self:
        """Read a YAML or JSON file, then apply `section.key=value` overrides."""
        errors = ConfigErrors()
        settings = read_settings(Path(path), errors)
        settings = apply_changes(settings, parse_overrides(overrides, errors), errors, beside=Path(path).parent)
        cls._validated(settings, errors)  # reports the file's mistakes together with the settings'
        config = cls(**settings)
        config._notices = tuple(errors.notices)
        return config

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """Return a validated copy with new values at dotted keys, such as `{"parallelism.tp": 2}`."""
        errors = ConfigErrors()
        settings = self.model_dump(exclude_unset=True) | self._deepspeed_as_written
        settings = apply_changes(settings, changes.items(), errors)
        self._validated(settings, errors)
        return type(self)(**settings)

    def resolved(self, world_size: int | None = None) -> Self:
        """Return a copy with dp and the batch keys filled in for `world_size` ranks (by default, the layout's)."""
        layout = self.parallelism
        if layout.is_auto:
            raise UserError(
                "parallelism is auto, which is decided only when training starts, and this needs a layout. "
                "Name one with --tp, --dp and the like, or write one with ds-tp plan."
            )
        world_size = layout.world_size if world_size is None else world_size
        dp = layout.dp or max(1, world_size // layout.world_size)
        product = layout.tp * layout.pp * dp * layout.cp
        if product != world_size:
            ranks = product if layout.dp else f"a multiple of {layout.world_size}"
            raise UserError(
                f"parallelism: tp {layout.tp} x pp {layout.pp} x dp {dp} x cp {layout.cp} = {product}, "
                f"but the world size is {world_size}; change the sizes or start {ranks} ranks"
            )
        errors = ConfigErrors()
        # Whether the block's batch keys conflict with the overlay's depends on dp.
        with_dp = self.updated({"parallelism.dp": dp}) if self.has_overlay and not layout.dp else self
        batch = fill_batch(with_dp.deepspeed, dp, errors)
        errors.raise_mistakes()
        config = with_dp.updated({"parallelism.dp": dp} | {f"deepspeed.{key}": size for key, size in batch.items()})
        config._notices = with_dp._notices  # they also name the batch keys that were "auto"
        return config

    def with_steps(self, steps: int) -> Self:
        """Return a copy with `train.steps` in place of `train.epochs`, once the size of the data is known."""
        config = self.updated({"train.steps": steps})
        known = {*self._notices, *self.updated({}).notices}
        new = [notice for notice in config.notices if notice not in known and not notice.startswith(FILLED_IN)]
        config._notices = (*self._notices, *new)
        return config

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values, which load back to an equal config."""
        return self.model_dump(mode="json")

    @field_serializer("parallelism", mode="wrap")
    def _dump_parallelism(self, layout: ParallelismConfig, dump: SerializerFunctionWrapHandler) -> Any:
        return AUTO if layout.is_auto else dump(layout)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.to_dict() == other.to_dict()

    @property
    def notices(self) -> tuple[str, ...]:
        """Messages for the start of a run, about settings that were filled in or that work differently here."""
        return self._notices

    @property
    def has_overlay(self) -> bool:
        """Whether a `deepspeed_config` file was merged into the `deepspeed` block."""
        return OVERLAY in self._deepspeed_as_written

    @property
    def zero_stage(self) -> int:
        """It is 0 while `parallelism: auto` leaves it open."""
        return self.deepspeed["zero_optimization"].get("stage", 0)

    @property
    def bf16(self) -> bool:
        return self.deepspeed["bf16"]["enabled"]

    @property
    def precision(self) -> Precision:
        return precision_of(self.deepspeed)

    @property
    def steps(self) -> int:
        if self.train.steps is None:
            raise UserError("The steps of train.epochs depend on the data. Read them from `trainer.config`.")
        return self.train.steps

    @property
    def batch_size(self) -> int:
        """The samples in one optimizer step, over all ranks."""
        return self._batch_key("train_batch_size")

    @property
    def micro_batch_size(self) -> int:
        return self._batch_key("train_micro_batch_size_per_gpu")

    @property
    def accumulation_steps(self) -> int:
        return self._batch_key("gradient_accumulation_steps")

    def _batch_key(self, key: str) -> int:
        if key not in self.deepspeed:
            raise UserError(f"deepspeed.{key} depends on the number of ranks; call config.resolved() first")
        return self.deepspeed[key]

    @classmethod
    def _validated(cls, settings: Mapping[str, Any], errors: ConfigErrors) -> dict[str, Any]:
        """Return the validated sections, or raise all the mistakes, including those already in `errors`."""
        validate_keys(dict.fromkeys((*cls.model_fields, OVERLAY), Any), settings, "", errors)
        sections: dict[str, Any] = {
            kind.section: kind._partial(settings.get(kind.section), errors) for kind in SECTIONS
        }
        train, parallelism = sections["train"], sections["parallelism"]
        if sections["data"].eval_path is None and errors.is_valid("data.eval_path"):
            for name in ("eval_every", "eval_samples"):
                if value := getattr(train, name):
                    errors.refuse(f"train.{name}", value, "there is nothing to evaluate; give data.eval_path")
        if parallelism.pp_engine == "afab":
            errors.notices.append("parallelism.pp_engine: afab runs as 1F1B, which gives the same result.")
        if train.timeout_seconds < _SHORTEST_TIMEOUT and parallelism.world_size > 1:
            fix = "that is too short for the ranks to connect; give the longest wait in seconds, such as 600"
            errors.refuse("train.timeout_seconds", train.timeout_seconds, fix)

        def mistakes_in(candidate: object) -> list[str]:
            normalise_deepspeed(candidate, parallelism, train, True, trial := ConfigErrors())
            return trial.mistakes

        given = settings["deepspeed"]
        if settings.get(OVERLAY) is not None:
            given = overlaid(given, settings[OVERLAY], mistakes_in, errors)
        sections["deepspeed"] = normalise_deepspeed(given, parallelism, train, True, errors)
        if sections["deepspeed"]["optimizer"].get("params", {}).get("weight_decay") and not train.no_decay:
            errors.notices.append(
                "Weight decay applies to every weight. "
                "transformers' Trainer skips some; to match it, set train.no_decay=[norm,bias]."
            )
        batch = "train_batch_size"
        if parallelism.is_auto and batch not in sections["deepspeed"] and errors.is_valid(f"deepspeed.{batch}"):
            fix = "with parallelism: auto, give the samples in a step, or they would depend on the planner's dp"
            errors.refuse(f"deepspeed.{batch}", None, fix)
        if errors.is_valid("data.seq_len"):
            check_step_size(sections["deepspeed"], sections["data"].seq_len, parallelism, errors)
        errors.raise_mistakes()
        return sections
