"""One rank of `ds-tp generate`, whose only argument is the job's file. Rank 0 prints the answers."""

import json
import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TextIO

import torch

from ds_tp.comm.host import tune_for_cpu
from ds_tp.errors import RunError
from ds_tp.generation.decoding import Token, generate
from ds_tp.generation.job import GenerationJob, Prompt
from ds_tp.generation.source import open_source
from ds_tp.generation.text import Codec, TextStream
from ds_tp.kernels import choice
from ds_tp.launch.rank import rank_log, redirect_output, run_rank

_HEADING_WIDTH = 70


class Printer:
    """Prints answers in the order of their prompts. The first unfinished one streams, and later ones wait."""

    def __init__(self, prompts: Sequence[Prompt], codec: Codec, write: Callable[[str], object], *, as_json: bool):
        self._prompts, self._write, self._as_json = prompts, write, as_json
        self._waiting = [deque[Token]() for _ in prompts]
        self._streams = [TextStream(codec, prompt.token_ids) for prompt in prompts]
        self._turn, self._token_ids, self._text = 0, list[int](), ""

    def add(self, token: Token) -> None:
        self._waiting[token.prompt].append(token)
        while self._turn < len(self._prompts) and self._waiting[self._turn]:
            self._print(self._waiting[self._turn].popleft())

    def _print(self, token: Token) -> None:
        prompt, stream = self._prompts[token.prompt], self._streams[token.prompt]
        piece = "" if token.finish == "eos" else stream.push(token.id)
        piece += stream.held_text() if token.finish else ""
        self._token_ids.append(token.id)
        self._text += piece
        if not self._as_json:
            if len(self._token_ids) == 1 and len(self._prompts) > 1:
                self._write("\n" * (token.prompt > 0) + f"==> {_heading(prompt.text)} <==\n")
            self._write(piece)
        if token.finish:
            record = {"prompt": prompt.text, "text": self._text, "token_ids": self._token_ids, "finish": token.finish}
            self._write(json.dumps(record) + "\n" if self._as_json else "\n")
            self._turn, self._token_ids, self._text = self._turn + 1, [], ""


def _heading(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _HEADING_WIDTH else line[: _HEADING_WIDTH - 3] + "..."


def main() -> None:
    file = Path(sys.argv[1])
    try:
        with redirect_output(rank_log(file.parent)) as terminal:
            run_job(GenerationJob.load(file), terminal)
    except BrokenPipeError as error:
        raise RunError("standard output was closed before all the text was written.") from error


def run_job(job: GenerationJob, terminal: TextIO) -> None:
    from ds_tp.engine.mpu import ParallelContext  # DeepSpeed may print as it loads

    choice.configure(compile=False)  # on one token, a compiled kernel costs more to call than it saves
    context = ParallelContext(job.tp, 1, 1)
    if context.device.type == "cpu":
        tune_for_cpu()
    write = partial(print, end="", file=terminal, flush=True)
    printer = Printer(job.prompts, Codec(job.tokenizer), write, as_json=job.as_json) if context.rank == 0 else None
    dtype = getattr(torch, job.dtype)
    generate(
        open_source(job.model, job.plugins, job.base, check=False).load(context, dtype, job.tp_mode),
        [prompt.token_ids for prompt in job.prompts],
        printer.add if printer else lambda _: None,  # the other ranks only compute
        max_new_tokens=job.max_new_tokens,
        batch_size=job.batch_size,
        sampling=job.sampling,
        eos_ids=job.eos_ids,
    )


if __name__ == "__main__":
    run_rank(main)
