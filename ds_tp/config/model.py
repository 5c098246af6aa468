"""The `model` section."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field

from ds_tp.config.base import ConfigSection
from ds_tp.config.findings import ConfigErrors
from ds_tp.config.lora import LoraSettings
from ds_tp.config.rules import AnyCase, PathText, Texts


def _plain_data(fields: dict[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(fields, allow_nan=False))
    except (TypeError, ValueError):
        raise ValueError("should hold only text, finite numbers, booleans, lists and blocks") from None


class ModelConfig(ConfigSection):
    """Which transformers model to train: one that exists, or one described by `overrides` alone."""

    section: ClassVar[str] = "model"

    name_or_path: PathText | None = None
    init: Annotated[Literal["pretrained", "random"], AnyCase] = "pretrained"
    overrides: Annotated[dict[str, Any], AfterValidator(_plain_data)] = Field(default_factory=dict)
    tokenizer: PathText | None = None
    plugins: Texts = Field(default_factory=list)
    lora: LoraSettings | None = None
    adapter: PathText | None = None
    freeze: Annotated[Texts | None, AfterValidator(lambda patterns: patterns or None)] = None

    @property
    def has_lora(self) -> bool:
        return self.lora is not None or self.adapter is not None

    @property
    def sets_vocabulary(self) -> bool:
        return "vocab_size" in self.overrides or "vocab_size" in (self.overrides.get("text_config") or ())

    @classmethod
    def _partial(cls, settings: object, findings: ConfigErrors) -> Self:
        if not isinstance(settings, Mapping) or settings.get("lora") is None:
            return super()._partial(settings, findings)
        mistakes = len(findings.mistakes)
        lora = LoraSettings._partial(settings["lora"], findings)
        return super()._partial({**settings, "lora": lora if len(findings.mistakes) == mistakes else None}, findings)

    def model_post_init(self, context: Any, /) -> None:
        object.__setattr__(self, "__pydantic_private__", None)  # pydantic 2.7 leaves it unset, and then cannot copy
        # It stays out of model_fields_set, so a config that later gains a name loads that model's weights.
        if self.name_or_path is None and "init" not in self.model_fields_set:
            self.__dict__["init"] = "random"

    def _check(self, findings: ConfigErrors) -> None:
        if self.lora is not None and self.adapter is not None:
            findings.refuse("model.adapter", self.adapter, "it brings its own LoRA settings; remove model.lora")
        if self.name_or_path is not None or not findings.is_valid("model.name_or_path"):
            return
        if "model_type" not in self.overrides and findings.is_valid("model.overrides"):
            fix = "give a hub name or a folder, or describe a new model in model.overrides, with its model_type"
            findings.refuse("model.name_or_path", None, fix)
        elif self.init == "pretrained":
            findings.refuse("model.init", self.init, "there are no weights to load; give name_or_path, or use random")
