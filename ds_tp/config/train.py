"""The `train` section."""

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationError, WrapValidator

from ds_tp.config.base import ConfigSection
from ds_tp.config.findings import ConfigErrors
from ds_tp.config.rules import AnyCase, AsList, Count, Number, PathText, Positive, Ratio, Size, Text

NoDecay = Literal["norm", "bias", "embedding"]

_LONGEST_TIMEOUT = 7 * 10**9  # torch's deadlines are int64 nanoseconds, and one that overflows has passed


def _resume_word(value: object) -> object:
    word = str(value).lower()
    if word in ("true", "yes", "on", "false", "no", "off", "none"):
        raise ValueError("should be auto (go on from the newest checkpoint), never (start afresh) or a path")
    return word if word in ("auto", "never") else value


def _steps_or_share(value: object, validate: Callable[[object], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("should be a whole number of steps, or a share of the run below 1") from None


def _one_or_more(steps: object) -> object:
    return [steps] if isinstance(steps, int) else steps


class TrainConfig(ConfigSection):
    """How long to train and on which schedule, and when to save and evaluate."""

    section: ClassVar[str] = "train"

    steps: Size | None = None
    epochs: Positive | None = None
    lr_scheduler_type: Annotated[Text | None, AnyCase] = None
    warmup_steps: Annotated[Count | Annotated[Positive, Field(lt=1)], WrapValidator(_steps_or_share)] = 0
    warmup_ratio: Ratio = 0.0
    lr_scheduler_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    no_decay: Annotated[list[Annotated[NoDecay, AnyCase]], AsList] = Field(default_factory=list)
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
        """The warm-up's length in a run of `steps`. As in transformers, `warmup_steps` below 1 is a ratio."""
        return int(self.warmup_steps) or math.ceil(steps * (self.warmup_steps or self.warmup_ratio))

    def _check(self, findings: ConfigErrors) -> None:
        if self.steps and self.epochs:
            findings.refuse(
                "train.epochs", self.epochs, f"train.steps = {self.steps} is a length too; keep one of them"
            )
        elif not (self.steps or self.epochs) and findings.is_valid("train.steps", "train.epochs"):
            findings.refuse("train.steps", None, "give the number of optimizer steps in all, or train.epochs")
        if self.steps and self.profile_steps and max(self.profile_steps) > self.steps:
            findings.refuse("train.profile_steps", self.profile_steps, f"the run ends with step {self.steps}")
        if self.warmup_steps and self.warmup_ratio:
            findings.refuse(
                "train.warmup_ratio", self.warmup_ratio, "train.warmup_steps is given too; keep one of them"
            )
        if self.lr_scheduler_kwargs and not self.lr_scheduler_type and findings.is_valid("train.lr_scheduler_type"):
            findings.refuse("train.lr_scheduler_kwargs", self.lr_scheduler_kwargs, "they need train.lr_scheduler_type")
