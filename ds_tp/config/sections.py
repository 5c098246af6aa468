"""The `model`, `data`, `train` and `wandb` sections of a config."""

import json
import math
import os
from collections.abc import Callable, Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    WrapValidator,
)

from ds_tp.config.validation import (
    AnyCase,
    AsList,
    ConfigErrors,
    ConfigSection,
    Count,
    Number,
    PathText,
    Positive,
    Ratio,
    Size,
    Text,
    Texts,
)

_LARGEST_RANK = 2**16  # wider than the layers of any real model
_NOT_IN_PROJECTS = "/\\#?%:"
NoDecay = Literal["norm", "bias", "embedding"]

_LONGEST_TIMEOUT = 7 * 10**9  # torch's deadlines are int64 nanoseconds, and expire at once if they overflow


class LoraSettings(ConfigSection):
    """The arguments of peft's `LoraConfig`, with its defaults, except that all linear layers are targets."""

    section: ClassVar[str] = "model.lora"

    r: Annotated[Size, Field(le=_LARGEST_RANK)] = 8
    lora_alpha: Positive = 8.0
    lora_dropout: Annotated[Number, Field(lt=1)] = 0.0
    target_modules: Text | Annotated[list[Text], Field(min_length=1)] = "all-linear"
    modules_to_save: Texts = Field(default_factory=list)
    use_rslora: bool = False


def _plain_data(fields: dict[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(fields, allow_nan=False))
    except (TypeError, ValueError):
        raise ValueError("should hold only text, finite numbers, booleans, lists and blocks") from None


class ModelConfig(ConfigSection):
    """Which transformers model to train: an existing one, or a new one that `overrides` describes."""

    section: ClassVar[str] = "model"

    name_or_path: PathText | None = None
    init: Annotated[Literal["pretrained", "random"], AnyCase] = "pretrained"
    overrides: Annotated[dict[str, Any], AfterValidator(_plain_data)] = Field(default_factory=dict)
    tokenizer: PathText | None = None
    plugins: Texts = Field(default_factory=list)
    lora: LoraSettings | None = None
    adapter: PathText | None = None
    quantize: Annotated[Literal["nf4"] | None, AnyCase] = None
    freeze: Annotated[Texts | None, AfterValidator(lambda patterns: patterns or None)] = None

    @property
    def has_lora(self) -> bool:
        return self.lora is not None or self.adapter is not None

    @property
    def sets_vocabulary(self) -> bool:
        return "vocab_size" in self.overrides or "vocab_size" in (self.overrides.get("text_config") or ())

    @classmethod
    def _partial(cls, settings: object, errors: ConfigErrors) -> Self:
        if not isinstance(settings, Mapping) or settings.get("lora") is None:
            return super()._partial(settings, errors)
        mistakes = len(errors.mistakes)
        lora = LoraSettings._partial(settings["lora"], errors)
        return super()._partial({**settings, "lora": lora if len(errors.mistakes) == mistakes else None}, errors)

    def model_post_init(self, context: Any, /) -> None:
        object.__setattr__(self, "__pydantic_private__", None)  # pydantic 2.7 leaves it unset, and then cannot copy
        # `init` is not marked as set, so that a config which later gets a name loads that model's weights.
        if self.name_or_path is None and "init" not in self.model_fields_set:
            self.__dict__["init"] = "random"

    def _check(self, errors: ConfigErrors) -> None:
        if self.lora is not None and self.adapter is not None:
            errors.refuse("model.adapter", self.adapter, "an adapter already has LoRA settings; remove model.lora")
        if self.quantize and not self.has_lora and errors.is_valid("model.lora") and errors.is_valid("model.adapter"):
            errors.refuse("model.quantize", self.quantize, "weights in 4 bits cannot train; add model.lora")
        if self.name_or_path is not None or not errors.is_valid("model.name_or_path"):
            return
        if "model_type" not in self.overrides and errors.is_valid("model.overrides"):
            fix = "give a hub name or a folder, or describe a new model in model.overrides, with its model_type"
            errors.refuse("model.name_or_path", None, fix)
        elif self.init == "pretrained":
            errors.refuse("model.init", self.init, "there are no weights to load; give name_or_path, or use random")


def _iso_date(value: object) -> str | None:
    try:
        return None if value is None else date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError("should be a date, like 2026-01-31") from None


def default_cache_dir() -> str:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds_tp")


class DataSource(BaseModel):
    """One source of a mixture. It supplies samples in proportion to its `weight`, which is 1 if left out.

    If no source has a weight, an epoch reads every sample once.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    path: PathText
    weight: Positive | None = None


def _source_blocks(sources: object) -> object:
    for source in sources if isinstance(sources, list) else [None]:
        if not isinstance(source, DataSource) and not (
            isinstance(source, Mapping) and {"path"} <= set(source) <= set(DataSource.model_fields)
        ):
            raise ValueError(
                "should be a list of blocks with a path and a weight, such as [{path: a.jsonl, weight: 3}]"
            )
    return sources


class DataConfig(ConfigSection):
    """Where the samples come from and how they are cut."""

    section: ClassVar[str] = "data"

    path: PathText | None = None
    sources: Annotated[list[DataSource], Field(min_length=1), BeforeValidator(_source_blocks)] | None = None
    seq_len: Annotated[Count, Field(ge=2)] = Field(description="the number of tokens in a sample")
    shuffle: bool = True
    pack: bool = True
    text_field: Text = "text"
    overlong: Annotated[Literal["refuse", "truncate", "split"], AnyCase] = "refuse"
    token_dtype: Annotated[Literal["uint16", "uint32", "int32", "int64"] | None, AnyCase] = None
    cache_dir: PathText = Field(default_factory=default_cache_dir)
    eval_path: PathText | None = None
    template_date: Annotated[Text | None, BeforeValidator(_iso_date)] = None

    @property
    def paths(self) -> list[str]:
        """The paths of the training data."""
        return [self.path] if self.path else [source.path for source in self.sources or ()]

    @property
    def name(self) -> str:
        """The training data's name in messages."""
        return " + ".join(self.paths)

    def _check(self, errors: ConfigErrors) -> None:
        if self.path and self.sources:
            errors.refuse("data.path", self.path, "data.sources names the data too; keep one of them")
        elif not self.paths and errors.is_valid("data.path", "data.sources"):
            errors.refuse(
                "data.path", None, "give a file, a folder, a glob or hf:NAME[:CONFIG][@SPLIT], or data.sources"
            )


class WandbConfig(ConfigSection):
    """The Weights & Biases run. `mode=None` is online when logged in, else offline."""

    section: ClassVar[str] = "wandb"

    mode: Annotated[Literal["online", "offline", "disabled"] | None, AnyCase] = None
    project: Text = "ds-tp"
    entity: Text | None = None
    name: Text | None = None
    group: Text | None = None
    tags: Texts = Field(default_factory=list)

    def _check(self, errors: ConfigErrors) -> None:
        """Apply the W&B client's rules now. The client is slow to import, and would only object during training."""
        if (mode := self.mode or os.environ.get("WANDB_MODE")) == "disabled":
            return
        if mode == "shared":
            fix = "a shared run has no step counter, so a resume would log steps twice. Unset it, or set wandb.mode"
            errors.refuse("WANDB_MODE", mode, fix)
        if len(self.project) > 128 or set(self.project) & set(_NOT_IN_PROJECTS):
            fix = f"W&B takes up to 128 characters, without {' '.join(_NOT_IN_PROJECTS)} (a team goes in wandb.entity)"
            errors.refuse("wandb.project", self.project, fix)
        for tag in self.tags:
            if len(tag) > 64:
                errors.refuse("wandb.tags", tag, f"W&B takes up to 64 characters in a tag, and this has {len(tag)}")


def _resume_word(value: object) -> object:
    word = str(value).lower()
    if word in ("true", "yes", "on", "false", "no", "off", "none"):
        raise ValueError("should be auto (resume from the newest checkpoint), never (start afresh) or a path")
    return word if word in ("auto", "never") else value


def _steps_or_share(value: object, validate: Callable[[object], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("should be a whole number of steps, or a fraction of the run below 1") from None


def _one_or_more(steps: object) -> object:
    return [steps] if isinstance(steps, int) else steps


class TrainConfig(ConfigSection):
    """How long to train, with which learning-rate schedule, and when to save and evaluate."""

    section: ClassVar[str] = "train"

    steps: Size | None = None
    epochs: Positive | None = None
    lr_scheduler_type: Annotated[Text | None, AnyCase] = None
    warmup_steps: Annotated[Count | Annotated[Positive, Field(lt=1)], WrapValidator(_steps_or_share)] = 0
    warmup_ratio: Ratio = 0.0
    lr_scheduler_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    no_decay: Annotated[list[Annotated[NoDecay, AnyCase]], AsList] = Field(default_factory=list)
    router_bias_rate: Number = 0.0
    seed: Count = 0
    output_dir: PathText = "runs/default"
    save_every: Annotated[Count | None, AfterValidator(lambda steps: steps or None)] = None
    save_minutes: Number | None = None
    keep_last: Size = 3
    resume: Annotated[PathText, BeforeValidator(_resume_word)] = "auto"
    eval_every: Size | None = None
    eval_samples: Size | None = None
    timeout_seconds: Annotated[Positive, Field(le=_LONGEST_TIMEOUT)] = 600.0
    peak_tflops: Positive | None = None
    compile: bool | None = None
    deterministic: bool = False
    max_skipped_steps: Count = 0
    profile_steps: Annotated[list[Size], BeforeValidator(_one_or_more)] = Field(default_factory=list)

    @property
    def has_warmup(self) -> bool:
        return bool(self.warmup_steps or self.warmup_ratio)

    def warmup(self, steps: int) -> int:
        """Return the warm-up steps in a run of `steps`. As in transformers, `warmup_steps` below 1 is a ratio."""
        return int(self.warmup_steps) or math.ceil(steps * (self.warmup_steps or self.warmup_ratio))

    def _check(self, errors: ConfigErrors) -> None:
        if self.steps and self.epochs:
            errors.refuse(
                "train.epochs",
                self.epochs,
                f"train.steps = {self.steps} also sets the length of the run; keep one of them",
            )
        elif not (self.steps or self.epochs) and errors.is_valid("train.steps", "train.epochs"):
            errors.refuse("train.steps", None, "give the number of optimizer steps in all, or train.epochs")
        if self.steps and self.profile_steps and max(self.profile_steps) > self.steps:
            errors.refuse("train.profile_steps", self.profile_steps, f"the run ends with step {self.steps}")
        if self.warmup_steps and self.warmup_ratio:
            errors.refuse("train.warmup_ratio", self.warmup_ratio, "train.warmup_steps is given too; keep one of them")
        if self.lr_scheduler_kwargs and not self.lr_scheduler_type and errors.is_valid("train.lr_scheduler_type"):
            errors.refuse("train.lr_scheduler_kwargs", self.lr_scheduler_kwargs, "they need train.lr_scheduler_type")
