"""The fields that the configs of many model types share."""

import re
from collections.abc import Mapping
from typing import Any

HfConfig = Any
"""A transformers `PreTrainedConfig`."""
Fields = dict[str, Any]
"""What its `to_dict` gives."""

# Those of classification heads do not act in a language model.
_DROPOUT = re.compile(r"(?!summary_|classif)\w*(dropout|pdrop|drop_rate|drop_path|jitter)\w*")


def ropes(fields: Mapping[str, Any]) -> list[Fields]:
    """One block of rotary parameters, or one per layer type."""
    given = fields.get("rope_parameters") or {}
    return [given] if "rope_type" in given else [rope for rope in given.values() if isinstance(rope, dict)]


def dropout_rates(fields: Fields) -> dict[str, float]:
    """Those above 0."""
    return {name: rate for name, rate in fields.items() if _DROPOUT.fullmatch(name) and type(rate) is float and rate}
