"""The request to generate, which the command checks and passes to its ranks in a file."""

import math
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from ds_tp.errors import UserError


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"--temperature is {self.temperature}; it must be finite and at least 0.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"--top-k is {self.top_k}; it must be at least 1.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"--top-p is {self.top_p}; it must be above 0 and at most 1.")
        if self.temperature == 0 and (self.top_k or self.top_p):
            raise UserError(
                "--temperature 0 is greedy, so --top-k and --top-p would do nothing. Keep one or the other."
            )


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: list[int]


@dataclass(frozen=True)
class GenerationJob:
    model: str  # a hub name, a model's folder, or one checkpoint whose files have been checked
    plugins: list[str]
    tokenizer: str
    prompts: list[Prompt]
    eos_ids: list[int]
    max_new_tokens: int
    sampling: Sampling
    batch_size: int
    tp: int
    dtype: str  # torch's name for it
    as_json: bool
    tp_mode: str = "all_reduce"
    base: str | None = None  # the model that a checkpoint started from, if the user named it

    def save(self, path: Path) -> None:
        path.write_bytes(TypeAdapter(GenerationJob).dump_json(self))

    @classmethod
    def load(cls, path: Path) -> "GenerationJob":
        return TypeAdapter(cls).validate_json(path.read_bytes())
