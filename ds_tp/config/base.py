"""What every section of the config has in common."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from ds_tp.config.findings import ConfigErrors
from ds_tp.config.rules import validate_keys


class ConfigSection(BaseModel):
    """A frozen block of settings whose constructor raises one `UserError` with all its mistakes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    section: ClassVar[str]
    long_names: ClassVar[Mapping[str, str]] = {}  # another spelling of a key -> the key

    def __init__(self, /, **settings: Any) -> None:
        findings = ConfigErrors()
        draft = self._partial(settings, findings)
        findings.raise_mistakes()
        super().__init__(**draft.model_dump(exclude_unset=True))

    @classmethod
    def _partial(cls, settings: object, findings: ConfigErrors) -> Self:
        """Build the section from the settings that pass. Ask `findings.is_valid` before reading a key of it."""
        if isinstance(settings, cls):
            return settings
        rules = {name: field.rebuild_annotation() for name, field in cls.model_fields.items()}
        rules |= {long: rules[short] for long, short in cls.long_names.items()}
        values = validate_keys(rules, settings, cls.section, findings)
        for long, short in cls.long_names.items():
            if long in values and values.setdefault(short, values[long]) != values[long]:
                fix = f"{long} = {values[long]} is the same setting; keep one of them"
                findings.refuse(f"{cls.section}.{short}", values[short], fix)
            values.pop(long, None)
            findings.same_setting(f"{cls.section}.{short}", f"{cls.section}.{long}")
        for name, field in cls.model_fields.items():
            if field.is_required() and name not in values and findings.is_valid(f"{cls.section}.{name}"):
                findings.refuse(f"{cls.section}.{name}", None, f"give {field.description}")
        draft = cls.model_construct(**values)
        draft._check(findings)
        return draft

    def _check(self, findings: ConfigErrors) -> None:
        """Record the mistakes that span several keys of the section."""
