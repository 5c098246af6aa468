"""An adapter's names in a multimodal model, and in the text-only model that `AutoModelForCausalLM` makes of it.

For Qwen3.5, one has `model.language_model.layers` and the other `model.layers`. peft skips an adapter's tensors that
are named for the other model, with only a warning.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any

import torch

from ds_tp.hf.hub_kernels import without_hub_kernels
from ds_tp.models.lora.record import PEFT_PREFIX, Lora
from ds_tp.models.spec import find_layers


class TextNames:
    """Translates the paths of modules and parameters between `model` and its text-only `text_model`."""

    def __init__(self, model: Any, text_model: Any) -> None:
        self.text_model = text_model
        full, text = _landmarks(model), _landmarks(text_model)
        self._to_text, self._to_full = dict(zip(full, text, strict=True)), dict(zip(text, full, strict=True))
        self._full_decoder = f"{full[0]}."
        self._text_parts = tuple(f"{text[0]}.{name}." for name, _ in text_model.get_submodule(text[0]).named_children())

    def to_text(self, path: str) -> str | None:
        """The path in the text-only model, or None for a path in a tower."""
        return _translated(path, self._to_text)

    def to_full(self, path: str) -> str | None:
        return _translated(path, self._to_full)

    def are_used_by(self, keys: Iterable[str]) -> bool:
        """Whether an adapter with these keys in its file was made for the text-only model, and for no other."""
        paths = [key.removeprefix(PEFT_PREFIX) for key in keys]
        has_full_names = any(path.startswith(self._full_decoder) for path in paths)
        return not has_full_names and any(path.startswith(self._text_parts) for path in paths)


def text_names(model: Any) -> TextNames | None:
    """The translator for this model, or None if it has no text-only twin. Call it before peft wraps the model."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    if MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), type(model)) is type(model):
        return None
    with torch.device("meta"), without_hub_kernels():
        return TextNames(model, AutoModelForCausalLM.from_config(deepcopy(model.config), attn_implementation="eager"))


def renamed_key(key: str, rename: Callable[[str], str | None]) -> str | None:
    """Apply `rename` to the path within a key of peft's files."""
    path = rename(key.removeprefix(PEFT_PREFIX))
    return path and PEFT_PREFIX + path


def renamed_options(lora: Lora, renames: Sequence[Callable[[str], str | None]]) -> dict[str, Any]:
    """peft's options for the same adapters under each renaming. Patterns cannot be renamed, so paths replace them."""

    def spellings(paths: Iterable[str]) -> list[str]:
        return sorted({name for path in paths for rename in renames if (name := rename(path))})

    options = lora.peft_config
    suffixes = tuple(f".{name}" for name in options.get("target_parameters") or ())
    paths = {name: name if f".{name}".endswith(suffixes) else name.rpartition(".")[0] for name in lora.targets}
    ranks, alphas = {}, {}
    for weight, target in lora.targets.items():
        alpha = round(target.scale * (target.rank**0.5 if options.get("use_rslora") else target.rank), 9)
        if (target.rank, alpha) != (options["r"], options["lora_alpha"]):
            pattern = _exactly(spellings([paths[weight]]))
            ranks[pattern], alphas[pattern] = target.rank, alpha
    modules = spellings(path for weight, path in paths.items() if path != weight)
    saved = (_saved_module(name, options["modules_to_save"]) for name in lora.saved)
    return options | {
        "target_modules": _exactly(modules) if modules else [],  # a list matches by suffix, and so in a tower too
        "target_parameters": spellings(path for weight, path in paths.items() if path == weight) or None,
        "modules_to_save": spellings(saved) or None,
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
        **dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern")),
    }


def _exactly(paths: Iterable[str]) -> str:
    return f"^(?:{'|'.join(map(re.escape, paths))})"


def _saved_module(parameter: str, modules_to_save: list[str]) -> str:
    parents = (parameter.rsplit(".", depth)[0] for depth in range(parameter.count("."), 0, -1))
    return next(parent for parent in parents if parent.endswith(tuple(modules_to_save)))


def _landmarks(model: Any) -> tuple[str, str]:
    """The paths of the module that holds the text layers, and of the head."""
    paths = {module: path for path, module in model.named_modules()}
    return paths[find_layers(model)].rpartition(".")[0], paths[model.get_output_embeddings()]


def _translated(path: str, prefixes: dict[str, str]) -> str | None:
    found = (new + path.removeprefix(old) for old, new in prefixes.items() if f"{path}.".startswith(f"{old}."))
    return next(found, None)
