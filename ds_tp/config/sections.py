"""The `data` and `wandb` sections."""

import os
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ds_tp.config.base import ConfigSection
from ds_tp.config.findings import ConfigErrors
from ds_tp.config.rules import AnyCase, Count, PathText, Positive, Text, Texts

_NOT_IN_PROJECTS = "/\\#?%:"


def _iso_date(value: object) -> str | None:
    try:
        return None if value is None else date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError("should be a date, like 2026-01-31") from None


def default_cache_dir() -> str:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds_tp")


class DataSource(BaseModel):
    """One part of a mixture. Its share of the samples is its `weight`, or 1, over the sum of all the weights.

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
        """Of the training data."""
        return [self.path] if self.path else [source.path for source in self.sources or ()]

    @property
    def name(self) -> str:
        """The training data, for a message."""
        return " + ".join(self.paths)

    def _check(self, findings: ConfigErrors) -> None:
        if self.path and self.sources:
            findings.refuse("data.path", self.path, "data.sources names the data too; keep one of them")
        elif not self.paths and findings.is_valid("data.path", "data.sources"):
            findings.refuse(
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

    def _check(self, findings: ConfigErrors) -> None:
        """The rules of W&B's client, which is slow to import and would apply them only once training is under way."""
        if (mode := self.mode or os.environ.get("WANDB_MODE")) == "disabled":
            return
        if mode == "shared":
            fix = "a shared run has no step of its own, so a resume would log steps twice. Unset it, or set wandb.mode"
            findings.refuse("WANDB_MODE", mode, fix)
        if len(self.project) > 128 or set(self.project) & set(_NOT_IN_PROJECTS):
            fix = f"W&B takes up to 128 characters, without {' '.join(_NOT_IN_PROJECTS)} (a team goes in wandb.entity)"
            findings.refuse("wandb.project", self.project, fix)
        for tag in self.tags:
            if len(tag) > 64:
                findings.refuse("wandb.tags", tag, f"W&B takes up to 64 characters in a tag, and this has {len(tag)}")
