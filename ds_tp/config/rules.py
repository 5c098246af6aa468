"""The kinds of value that settings take, and the check of a block of settings against them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from ds_tp.config.findings import ConfigErrors
from ds_tp.config.suggestions import advice, misspelt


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
    """The one spelling of a word that may be written in any letter case, with - or _."""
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
    """The rules of a block that may hold other keys too. They pass as they are, unless one is a slip for these."""


def validate_keys(
    rules: Mapping[str, Any], block: object, prefix: str, findings: ConfigErrors, *, unset: tuple[object, ...] = (None,)
) -> dict[str, Any]:
    """Return the settings of `block` that pass their rule, and record the others.

    A rule is a type that pydantic understands, or the rules of an inner block. Pydantic's own models
    give nothing back once one field fails, which would hide the mistakes that span several keys.
    Values in `unset` count as left out, and so do those that their rule turns into None.
    """
    if block in unset:
        return {}
    if not isinstance(block, Mapping):
        findings.refuse(prefix, block, f"should be a block of settings, with keys such as {', '.join(list(rules)[:8])}")
        return {}
    passed = {}
    for name, value in block.items():
        key = f"{prefix}.{name}" if prefix else str(name)
        is_passed_on = isinstance(rules, OpenBlock) and isinstance(name, str) and not misspelt(name, rules)
        rule = rules.get(name, OpenBlock() if isinstance(value, Mapping) else JsonValue)
        if name not in rules and not is_passed_on:
            findings.refuse(key, "null" if value is None else value, f"unknown key; {advice(key, rules)}")
        elif value in unset:
            continue
        elif isinstance(rule, Mapping):
            passed[name] = validate_keys(rule, value, key, findings, unset=unset) or None
        else:
            try:
                passed[name] = TypeAdapter(rule).validate_python(value)
            except ValidationError as error:
                findings.refuse(key, value, "; ".join(dict.fromkeys(map(_explain_item, error.errors()))))
    return {name: value for name, value in passed.items() if value is not None}


def _explain_item(error: ErrorDetails) -> str:
    names = [name for name in error["loc"][1:] if isinstance(name, str)]
    return f"each {names[-1] if names else 'item'} {explain(error)}" if error["loc"] else explain(error)


def explain(error: ErrorDetails) -> str:
    text = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] in ("literal_error", "enum", "string_type") and isinstance(error["input"], bool):
        text += " (YAML reads a bare yes, no, on or off as a boolean)"
    if error["type"] == "string_type" and isinstance(error["input"], int | float):
        text += "; put it in quotes"
    return text
