"""Collects what the checks find, so that the user sees every mistake at once."""

import reprlib
from dataclasses import dataclass, field

from ds_tp.errors import UserError

_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxother, _BRIEF.maxlevel = 200, 200, 2


@dataclass
class ConfigErrors:
    """Mistakes, which stop the run, and notices, which are printed when it starts."""

    mistakes: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    _refused: set[str] = field(default_factory=set)

    def refuse(self, key: str, value: object, fix: str) -> None:
        """Record a mistake at a dotted key. A value of None says that the key is missing."""
        self._refused.add(key)
        self.mistakes.append(f"{key} is missing: {fix}" if value is None else f"{key} = {_show(value)}: {fix}")

    def same_setting(self, key: str, spelling: str) -> None:
        """Count a mistake under another spelling of `key` against `key` too."""
        if spelling in self._refused:
            self._refused.add(key)

    def is_valid(self, *keys: str) -> bool:
        """Whether these keys and the blocks round them passed. A check that needs a refused value is skipped."""
        return not any(f"{key}.".startswith(f"{refused}.") for key in keys for refused in self._refused)

    def raise_mistakes(self) -> None:
        mistakes = list(dict.fromkeys(self.mistakes))
        if len(mistakes) > 1:
            raise UserError("\n  - ".join([f"The config has {len(mistakes)} mistakes:", *mistakes]))
        if mistakes:
            raise UserError(mistakes[0])


def _show(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return _BRIEF.repr(str(value) if isinstance(value, str) else value)  # str() unwraps an enum
