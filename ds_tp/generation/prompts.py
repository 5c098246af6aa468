"""Reading prompts, and checking that the model can take them."""

import json
import reprlib
from collections.abc import Iterator
from pathlib import Path

from ds_tp.data.sources.textfile import read_lines
from ds_tp.decoding import SURROGATE
from ds_tp.errors import UserError
from ds_tp.generation.job import Prompt
from ds_tp.generation.text import Codec


def read_prompts(path: Path) -> Iterator[str]:
    """One for each line that is not blank: the line itself, or in a `.jsonl` file its `prompt`."""
    for number, line in read_lines(path, lambda _: None):
        try:
            prompt = json.loads(line)["prompt"] if ".jsonl" in path.name.lower() else line
        except (ValueError, KeyError, TypeError):
            prompt = None
        if not isinstance(prompt, str):
            raise UserError(f'{path}, line {number}: {reprlib.repr(line)} is not of the form {{"prompt": "text"}}.')
        yield prompt


def encode_prompt(text: str, codec: Codec, vocab_size: int, *, chat: bool) -> Prompt:
    name = f"The prompt {reprlib.repr(text)}"
    if SURROGATE.search(text):
        raise UserError(f"{name} is not valid UTF-8.")
    if not (token_ids := codec.encode(text, chat=chat)):
        raise UserError(f"{name} has no tokens, and this tokenizer adds no start token.")
    if max(token_ids) >= vocab_size:
        raise UserError(
            f"{name} has the token {max(token_ids)}, outside the model's vocabulary of {vocab_size}. "
            "Name the model's own tokenizer with --tokenizer."
        )
    return Prompt(text, token_ids)
