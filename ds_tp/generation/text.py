"""Reading and encoding prompts, and decoding new tokens into text as they arrive."""

import json
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from ds_tp.data import BYTES, load_tokenizer
from ds_tp.data.encode.text import TextEncoder
from ds_tp.data.sources.textfile import read_lines
from ds_tp.decoding import SURROGATE
from ds_tp.errors import UserError
from ds_tp.generation.job import Prompt

_REPLACEMENT = "\ufffd"
_NEVER_UTF8 = 0xFF


class Codec:
    """A transformers tokenizer, or the built-in bytes."""

    def __init__(self, name: str) -> None:
        self._name, self.tokenizer = name, None if name == BYTES else load_tokenizer(name)
        self._encoder = TextEncoder(self.tokenizer)
        eos = None if self.tokenizer is None else self.tokenizer.eos_token_id
        self.eos_ids: list[int] = [] if eos is None else [eos]

    def encode(self, text: str, *, chat: bool) -> list[int]:
        """Encode a text as training starts a document, with no end token. With `chat`, as a user's turn."""
        if not chat:
            return [int(token) for token in (*self._encoder.opening, *self._encoder.encode([text])[0])]
        if self.tokenizer is None or not self.tokenizer.chat_template:
            raise UserError(f"--chat needs a chat template, and the tokenizer {self._name!r} has none.")
        try:
            turn = [{"role": "user", "content": text}]
            rendered = self.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"The chat template of {self._name!r} refuses the prompt: {error}") from error
        return self._encoder.encode([rendered])[0].tolist()

    def decode(self, token_ids: Sequence[int]) -> str:
        if self.tokenizer is None:  # the model's vocabulary may go beyond the bytes
            return bytes(min(token, _NEVER_UTF8) for token in token_ids).decode(errors="replace")
        return self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class TextStream:
    """Decodes each token after the ones before it, since alone it might lose its leading space."""

    def __init__(self, codec: Codec, prompt: Sequence[int]) -> None:
        self._codec, self._context = codec, list(prompt)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """Return the text that this token completes. It is empty while a character still lacks some of its bytes."""
        self._held.append(token)
        text = self.held_text()
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._context, self._held = self._held, []
        return text

    def held_text(self) -> str:
        return self._codec.decode(self._context + self._held)[len(self._codec.decode(self._context)) :]


def read_prompts(path: Path) -> Iterator[str]:
    """Yield a prompt for each line that is not blank: the line itself, or its `prompt` in a `.jsonl` file."""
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
