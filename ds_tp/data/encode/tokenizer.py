"""Loading a tokenizer, and detecting changes to its files without loading it."""

import hashlib
import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ds_tp import hub
from ds_tp.errors import UserError

BYTES = "bytes"


class LazyTokenizer:
    """A tokenizer that is loaded and hashed only when needed, and then once for all sources."""

    def __init__(self, name: str | None) -> None:
        self.name = name

    @cached_property
    def loaded(self) -> Any | None:
        """The tokenizer, or None for `BYTES` and if there is no name."""
        tokenizer = None if self.name is None or self.name == BYTES else load_tokenizer(self.name)
        self.forget_stamps()  # loading may have downloaded its files
        return tokenizer

    @cached_property
    def stamps(self) -> tuple[str | None, list[object]]:
        """The hash of its files, and the fields of the model's config from which transformers picks its class."""
        fields = {}
        if self.name and self.name != BYTES and (folder := hub.local_folder(self.name)):
            with suppress(OSError, ValueError, TypeError):  # a tokenizer needs no model beside it
                fields = dict(json.loads((folder / "config.json").read_bytes()))
        return tokenizer_stamp(self.name), [fields.get("model_type"), fields.get("tokenizer_class")]

    def forget_stamps(self) -> None:
        """Drop the cached `stamps`, in case files were downloaded. Once it is loaded, no more can arrive."""
        if "loaded" not in vars(self):
            vars(self).pop("stamps", None)


def load_tokenizer(name: str) -> Any:
    """Load the transformers tokenizer of a hub name or a folder."""
    from transformers import AutoTokenizer

    advice = f"Name a model or a folder that has one, use {BYTES!r}, or train on token data."
    try:
        folder = hub.tokenizer_folder(name)
        tokenizer = AutoTokenizer.from_pretrained(folder, config=_named_config(folder, name), trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds, with no common base.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot load a tokenizer from {name!r}: {reason}\n{advice}") from error
    # Given only a model's config, transformers makes up a tokenizer that knows nothing but its special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UserError(f"{name!r} holds no tokenizer. {advice}")
    return tokenizer


def _named_config(folder: Path, name: str) -> Any:
    """Load the model's config under its hub name, from which transformers picks some tokenizer classes."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError):  # a tokenizer needs no model beside it
        return None
    config.name_or_path = name
    return config


def tokenizer_stamp(name: str | None) -> str | None:
    """Hash the tokenizer's local files, including its chat template. Return its name if it has no local files."""
    if name is None or name == BYTES or (folder := hub.local_folder(name)) is None:
        return name
    digest = hashlib.sha256()
    for path in sorted({path for pattern in hub.TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()}):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
