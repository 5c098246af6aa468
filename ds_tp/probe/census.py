"""The results of `make census`: in which layouts each model type has equalled one process."""

import json
from importlib.resources import files
from typing import Any


def read_census() -> dict[str, Any]:
    return json.loads(files("ds_tp.probe").joinpath("census.json").read_bytes())
