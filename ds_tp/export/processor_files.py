"""The files with which a multimodal model's processor prepares images and sound."""

import shutil
from collections.abc import Callable
from pathlib import Path

from ds_tp import hub
from ds_tp.checkpoint.provenance import Origin


def write_processor(origin: Origin, tokenizer: str | None, folder: Path, say: Callable[[str], None]) -> None:
    """Copy the source's processor, or if that is gone, the one beside the tokenizer."""
    has_towers = any(name.startswith(("vision", "audio")) for name in origin.hf_config.sub_configs)
    files = hub.processor_files(origin.source, download=has_towers) if origin.source else []
    if has_towers and not files and tokenizer:
        files = hub.processor_files(tokenizer)
    if has_towers and not files and origin.source:
        say(f"The export has no processor: none was found in {origin.source}. --model names a folder that has one.")
    for path in files:
        shutil.copyfile(path, folder / path.name)
