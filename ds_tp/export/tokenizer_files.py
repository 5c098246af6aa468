"""The files of the tokenizer and the processor that a run trained with.

They are copied, not saved again, because transformers 5 saves them in a form that transformers 4 cannot read.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds_tp import hub, outputs
from ds_tp.checkpoint.provenance import Origin
from ds_tp.data import BYTES, load_tokenizer
from ds_tp.data.encode.tokenizer import tokenizer_stamp
from ds_tp.errors import UserError

_PROBE = "It's 12345 o'clock,  naïve\n\n\tworld! 你好 😀 "


def stamp_of_files(name: str | None) -> str | None:
    """Return a stamp that changes with the tokenizer's files, or None if this node has none of them."""
    return tokenizer_stamp(name) if name not in (None, BYTES) and hub.tokenizer_files(str(name)) else None


def keep_tokenizer(run_dir: Path, provenance: dict[str, Any]) -> None:
    """Copy the tokenizer into the run's folder, once, since its own folder may move or change before an export."""
    name, stamp = provenance["tokenizer"], provenance["tokenizer_stamp"]
    if stamp is None or (kept := _kept_path(run_dir, stamp)).exists() or stamp_of_files(name) != stamp:
        return
    draft = outputs.begin_folder(kept)
    _copy(name, draft)
    if (folder := hub.local_folder(name)) and (folder / "config.json").is_file():  # it may decide the tokenizer's class
        shutil.copyfile(folder / "config.json", draft / "config.json")
    for path in hub.processor_files(name):
        shutil.copyfile(path, draft / path.name)
    outputs.commit(draft, kept)


def find_tokenizer(origin: Origin, checkpoint: Path) -> str | None:
    """Return the tokenizer's original location if its files are unchanged, and otherwise the run's copy."""
    name, stamp = origin.tokenizer, origin.tokenizer_stamp
    if stamp is None or (now := stamp_of_files(name)) == stamp:
        return name
    if (kept := _kept_path(checkpoint.absolute().parent.parent, stamp)).is_dir():
        return str(kept)
    if now is not None:
        raise UserError(
            f"The tokenizer files of {name} have changed since training. Name the tokenizer to take with --tokenizer."
        )
    return name


def write_tokenizer(name: str, tokenizer: Any, folder: Path, say: Callable[[str], None]) -> None:
    """Copy the files of `tokenizer`, which was loaded from `name`, to a folder that has its config.json already."""
    _copy(name, folder)
    if not _loads_as(tokenizer, folder):
        _spell_out(tokenizer, folder)
        if not _loads_as(tokenizer, folder):
            say(f"WARNING: beside this model, transformers loads the tokenizer differently. Load it from {name}.")


def _kept_path(run_dir: Path, stamp: str) -> Path:
    return run_dir / f"tokenizer-{stamp[:12]}"


def _copy(name: str, folder: Path) -> None:
    for file, path in hub.tokenizer_files(name).items():
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / file)


def _loads_as(tokenizer: Any, folder: Path) -> bool:
    """Whether the tokenizer that loads from `folder` behaves like `tokenizer`."""

    def behaviour(tokenizer: Any) -> tuple:
        ends = tokenizer.bos_token_id, tokenizer.eos_token_id
        return tokenizer.encode(_PROBE), tokenizer.get_vocab(), tokenizer.chat_template, ends

    try:
        return behaviour(load_tokenizer(str(folder))) == behaviour(tokenizer)
    except UserError:
        return False


def _spell_out(tokenizer: Any, folder: Path) -> None:
    """Write out the tokenizer's class and special tokens, which some files, like GPT-2's, leave to the model's type."""
    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    if tokenizer.is_fast:
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    settings["tokenizer_class"] = "PreTrainedTokenizerFast" if tokenizer.is_fast else type(tokenizer).__name__
    file.write_text(json.dumps(tokenizer.special_tokens_map | settings, indent=2) + "\n")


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
