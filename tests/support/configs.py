"""A smallest valid config, and ways to vary it."""

from typing import Any

import pytest

from ds_tp.config import Config
from ds_tp.errors import UserError

MINIMAL = {"model": {"name_or_path": "m"}, "data": {"path": "d.txt", "seq_len": 8}, "train": {"steps": 5}}
MINIMAL_YAML = "model: {name_or_path: m}\ndata: {path: d.txt, seq_len: 8}\ntrain:\n  steps: 5\n"


def make(**sections: Any) -> Config:
    return Config(**MINIMAL | sections)


def refusal(function: Any, *args: Any, **kwargs: Any) -> str:
    with pytest.raises(UserError) as caught:
        function(*args, **kwargs)
    return str(caught.value)
