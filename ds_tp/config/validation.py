"""Checking settings against rules, so that all the mistakes in a config are reported together."""

import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import ErrorDetails

from ds_tp.config.suggestions import advice, misspelt
from ds_tp.errors import UserError

_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxother, _BRIEF.maxlevel = 200, 200, 2


@dataclass
class ConfigErrors:
    """Collects a config's mistakes, which stop the run, and its notices, which are printed when it starts."""

    mistakes: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    _refused: set[str] = field(default_factory=set)

    def refuse(self, key: str, value: object, fix: str) -> None:
        """Record a mistake at a dotted key. A value of None says that the key is missing."""
        self._refused.add(key)
        self.mistakes.append(f"{key} is missing: {fix}" if value is None else f"{key} = {_format_value(value)}: {fix}")

    def same_setting(self, key: str, spelling: str) -> None:
        """Mark `key` as invalid if it was refused under another `spelling`."""
        if spelling in self._refused:
            self._refused.add(key)

    def is_valid(self, *keys: str) -> bool:
        """Whether these keys and the blocks that hold them passed. Use it to skip checks that need a refused value."""
        return not any(f"{key}.".startswith(f"{refused}.") for key in keys for refused in self._refused)

    def raise_mistakes(self) -> None:
        """Raise one `UserError` that lists all the mistakes, if there are any."""
        mistakes = list(dict.fromkeys(self.mistakes))
        if len(mistakes) > 1:
            raise UserError("\n  - ".join([f"The config has {len(mistakes)} mistakes:", *mistakes]))
        if mistakes:
            raise UserError(mistakes[0])


def _format_value(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return _BRIEF.repr(str(value) if isinstance(value, str) else value)  # str() unwraps an enum


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number, not a boolean")
    return value


def _not_blank(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("should be text that is not blank and has no NUL character")
    return text


def _path_to_text(value: object) -> object:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return str(Path.home()) + text[1:] if isinstance(text, str) and text.partition("/")[0] == "~" else text


def normalize_case(value: object) -> object:
    """Convert a word to lower case with underscores. Other values are returned unchanged."""
    return value.lower().replace("-", "_") if isinstance(value, str) else value


AnyCase = BeforeValidator(normalize_case)
Count = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_bool)]
Size = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_not_bool)]
Number = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_bool)]
Positive = Annotated[Number, Field(gt=0)]
Ratio = Annotated[Number, Field(le=1)]
Text = Annotated[str, AfterValidator(_not_blank)]
PathText = Annotated[Text, BeforeValidator(_path_to_text)]
AsList = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Texts = Annotated[list[Text], AsList]


class OpenBlock(dict[str, Any]):
    """The rules of a block that also accepts other keys, unless they look like misspellings of the listed ones."""


def validate_keys(
    rules: Mapping[str, Any], block: object, prefix: str, errors: ConfigErrors, *, unset: tuple[object, ...] = (None,)
) -> dict[str, Any]:
    """Return the settings of `block` that pass their rule, and record the others.

    A rule is a type that pydantic understands, or the rules of an inner block. Pydantic's own models
    give nothing back once one field fails, which would hide the mistakes that span several keys.
    Values in `unset` count as left out, and so do those that their rule turns into None.
    """
    if block in unset:
        return {}
    if not isinstance(block, Mapping):
        errors.refuse(prefix, block, f"should be a block of settings, with keys such as {', '.join(list(rules)[:8])}")
        return {}
    passed = {}
    for name, value in block.items():
        key = f"{prefix}.{name}" if prefix else str(name)
        is_passed_on = isinstance(rules, OpenBlock) and isinstance(name, str) and not misspelt(name, rules)
        rule = rules.get(name, OpenBlock() if isinstance(value, Mapping) else JsonValue)
        if name not in rules and not is_passed_on:
            errors.refuse(key, "null" if value is None else value, f"unknown key; {advice(key, rules)}")
        elif value in unset:
            continue
        elif isinstance(rule, Mapping):
            passed[name] = validate_keys(rule, value, key, errors, unset=unset) or None
        else:
            try:
                passed[name] = _validator(rule).validate_python(value)
            except ValidationError as error:
                errors.refuse(key, value, "; ".join(dict.fromkeys(map(_explain_item, error.errors()))))
    return {name: value for name, value in passed.items() if value is not None}


@cache  # building one costs far more than using it
def _validator(rule: Any) -> TypeAdapter[Any]:
    return TypeAdapter(rule)


def _explain_item(error: ErrorDetails) -> str:
    names = [name for name in error["loc"][1:] if isinstance(name, str)]
    return f"each {names[-1] if names else 'item'} {explain(error)}" if error["loc"] else explain(error)


def explain(error: ErrorDetails) -> str:
    """Reword one of pydantic's errors for a user."""
    text = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] in ("literal_error", "enum", "string_type") and isinstance(error["input"], bool):
        text += " (YAML reads a bare yes, no, on or off as a boolean)"
    if error["type"] == "string_type" and isinstance(error["input"], int | float):
        text += "; put it in quotes"
    return text


class ConfigSection(BaseModel):
    """A frozen block of settings whose constructor raises one `UserError` with all its mistakes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    section: ClassVar[str]
    long_names: ClassVar[Mapping[str, str]] = {}  # another spelling of a key -> the key

    def __init__(self, /, **settings: Any) -> None:
        errors = ConfigErrors()
        draft = self._partial(settings, errors)
        errors.raise_mistakes()
        super().__init__(**draft.model_dump(exclude_unset=True))

    @classmethod
    def _partial(cls, settings: object, errors: ConfigErrors) -> Self:
        """Build the section from its valid settings only. Check `errors.is_valid` before reading a key."""
        if isinstance(settings, cls):
            return settings
        rules = {name: field.rebuild_annotation() for name, field in cls.model_fields.items()}
        rules |= {long: rules[short] for long, short in cls.long_names.items()}
        values = validate_keys(rules, settings, cls.section, errors)
        for long, short in cls.long_names.items():
            if long in values and values.setdefault(short, values[long]) != values[long]:
                fix = f"{long} = {values[long]} is the same setting; keep one of them"
                errors.refuse(f"{cls.section}.{short}", values[short], fix)
            values.pop(long, None)
            errors.same_setting(f"{cls.section}.{short}", f"{cls.section}.{long}")
        for name, info in cls.model_fields.items():
            if info.is_required() and name not in values and errors.is_valid(f"{cls.section}.{name}"):
                errors.refuse(f"{cls.section}.{name}", None, f"give {info.description}")
        draft = cls.model_construct(**values)
        draft._check(errors)
        return draft

    def _check(self, errors: ConfigErrors) -> None:
        """Record the mistakes that span several keys of the section."""
