"""Reading a YAML or JSON file of settings, with limits on its size."""

import io
import json
import re
from pathlib import Path
from typing import Any

import yaml

from ds_tp.config.validation import ConfigErrors
from ds_tp.decoding import check_decoded, open_text
from ds_tp.errors import UserError

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 32
MAX_VALUES = 10_000  # including keys, with YAML aliases expanded

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_TOO_MANY = f"it holds more than {MAX_VALUES} keys and values, with aliases expanded"
_JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_JSON_COMMENT = r"(?://|#).*|/\*(?s:.*?)(?:\*/|\Z)"
_JSON_TRAILING_COMMA = r",(?=\s*+[}\]])"
# Pasting from a web page leaves these behind, and the parsers' own errors would not name them.
_PASTED = {
    r"^```": "is a Markdown fence; remove it",
    r'^ *+([\w"]++:)?\xa0': "has a no-break space; type a plain space instead",
}


def read_settings(path: Path, errors: ConfigErrors) -> dict[Any, Any]:
    """Return the file's top-level block. Repeated keys are recorded in `errors`; an unreadable file raises."""
    try:
        text = _read_text(path)
        settings, repeats = _parse_json(text) if path.suffix.lower() == ".json" else parse_yaml(text)
        if not isinstance(settings, dict):
            raise ValueError("it should hold a block of `key: value` settings")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    errors.mistakes += (f"{path}, {repeat}" for repeat in repeats)
    # Keys that start with x- only hold YAML anchors, as in a Docker Compose file.
    return {key: value for key, value in settings.items() if not str(key).startswith("x-")}


def _read_text(path: Path) -> str:
    with (Path.home().joinpath(*path.parts[1:]) if path.parts[:1] == ("~",) else path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError("it is larger than 1 MB, the limit for a config")
    text = check_decoded(open_text(io.BytesIO(data)).read())
    if not text.strip():
        raise ValueError("it is empty")
    for pattern, cause in _PASTED.items():
        if found := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            raise ValueError(f"line {line} {cause}")
    return text


def _parse_json(text: str) -> tuple[Any, list[str]]:
    """Return the value of a JSON text and its repeated keys. As in DeepSpeed, comments and trailing commas are allowed.

    DeepSpeed's reader, hjson, is not used: it reads 1.0 as an integer, and a slip such as `False,` as a string.
    """
    for extra in (_JSON_COMMENT, _JSON_TRAILING_COMMA):  # Blanking them keeps the lines and columns of errors.
        text = re.sub(f"({_JSON_STRING})|{extra}", lambda match: match[1] or re.sub(".", " ", match[0]), text)
    try:
        settings = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}, column {error.colno}: {error.msg} (it is read as JSON)") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    # The json module does not know the line of a key. JSON is also YAML, if it is ASCII and a colon follows each key.
    as_yaml = re.sub(r'"(\s++):', r'":\1', text.expandtabs(1)).encode("ascii", "backslashreplace").decode()
    return settings, parse_yaml(as_yaml)[1]


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does: 3e-4 is a number, 010 is ten, and dates and 1:30 are text.

    A parser for YAML 1.2 would not do, because it reads `no` as text, which a transformers config takes for true.
    """

    _events = 0

    def get_event(self) -> Any:
        self._events += 1
        if self._events > 2 * MAX_VALUES:  # parsing a megabyte of values to the end would take many seconds
            raise ValueError(_TOO_MANY)
        return super().get_event()

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and implicit[0]:
            if re.fullmatch(r"[-+]?\d++(_\d++)*+", value):
                return "tag:yaml.org,2002:int"
            if re.fullmatch(r"[-+]?((\d++\.?\d*+|\.\d++)(e[-+]?\d++)?|\.inf|\.nan)", value, re.IGNORECASE):
                return "tag:yaml.org,2002:float"
            if tag.endswith((":int", ":float", ":timestamp", ":value")):
                return self.DEFAULT_SCALAR_TAG
        return tag


_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(str(node.value)))


def parse_yaml(text: str) -> tuple[Any, list[str]]:
    """Return the value of a YAML text and its repeated keys. Raises ValueError for what cannot be read."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None, []
        repeats = _check_nodes(root)  # first, since building the values expands merge keys
        return loader.construct_document(root), repeats
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise ValueError(where + ", ".join(filter(None, (error.context, error.problem))) + hint) from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    except (LookupError, AttributeError):
        raise ValueError("a value does not fit its !!tag") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _check_nodes(root: yaml.Node) -> list[str]:
    """Enforce the limits, with aliases expanded, and return a message for each repeated key."""
    repeats = []
    nodes = [(root, 1)]
    for node, depth in nodes:
        if isinstance(node, yaml.ScalarNode):
            continue
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
            lines: dict[str, int] = {}
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                line = key.start_mark.line + 1
                if first := lines.get(key.value):
                    repeats.append(f"line {line}: the key {key.value} is repeated from line {first}; keep one of them")
                lines[key.value] = line
        nodes += ((child, depth + 1) for child in children)
        if depth > MAX_DEPTH or len(nodes) > MAX_VALUES:
            raise ValueError(_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)
    return repeats
