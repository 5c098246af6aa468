"""From a prompt to tokens, and from new tokens to text as they come."""

from collections.abc import Sequence

from ds_tp.data import BYTES, load_tokenizer
from ds_tp.data.encode.text import TextEncoder
from ds_tp.errors import UserError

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
        """As training opens a document, but left open. With `chat`, as a user's turn that awaits its answer."""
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
    """Decodes each token behind the ones before it, since alone it might lose its leading space."""

    def __init__(self, codec: Codec, prompt: Sequence[int]) -> None:
        self._codec, self._context = codec, list(prompt)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """The text that this token completes: none while a character lacks some of its bytes."""
        self._held.append(token)
        text = self.held_text()
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._context, self._held = self._held, []
        return text

    def held_text(self) -> str:
        return self._codec.decode(self._context + self._held)[len(self._codec.decode(self._context)) :]
