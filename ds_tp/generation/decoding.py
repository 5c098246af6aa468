"""Generating for the command: batches of prompts, a generator for each prompt, and each token as it is chosen."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList
from transformers.generation import BaseStreamer, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ds_tp.errors import RunError
from ds_tp.generation.job import Sampling
from ds_tp.models import generation
from ds_tp.models.stage import Stage
from ds_tp.probe.generation import left_padded
from ds_tp.sharding.random import derive_seed

Finish = Literal["eos", "length"]


class Token(NamedTuple):
    prompt: int  # the index of the prompt that it continues
    id: int
    finish: Finish | None  # why generation stops here, if it does


def generate(
    stage: Stage,
    prompts: Sequence[Sequence[int]],
    emit: Callable[[Token], object],
    *,
    max_new_tokens: int,
    batch_size: int,
    sampling: Sampling,
    eos_ids: Collection[int],
) -> None:
    """Continue the prompts, and pass each new token to `emit` as soon as it is chosen."""
    batch_size = batch_size if stage.generation_form().takes_padding else 1
    config = GenerationConfig(max_new_tokens=max_new_tokens, eos_token_id=list(eos_ids) or None, pad_token_id=0)
    for start in range(0, len(prompts), batch_size):
        indices = range(len(prompts))[start : start + batch_size]
        try:
            generation.generate(
                stage,
                stage.topology.cp_pg,
                **left_padded([torch.tensor(prompts[index], device=stage.topology.device) for index in indices]),
                generation_config=config,
                logits_processor=LogitsProcessorList([_Choice(stage.model, sampling, indices)]),
                streamer=_Streamer(emit, indices, max_new_tokens, eos_ids),
            )
        except torch.OutOfMemoryError as error:
            raise RunError("There is no memory for this batch. Lower --max-new-tokens or --batch-size.") from error


class Sampler:
    """Samples with transformers' filters, but with a generator for each prompt, so batching changes no sample."""

    def __init__(self, sampling: Sampling, prompts: range, device: torch.device) -> None:
        self._is_greedy = sampling.temperature == 0
        self._generators = [torch.Generator(device).manual_seed(derive_seed(sampling.seed, index)) for index in prompts]
        self._filters: Any = LogitsProcessorList()
        self._filters.append(TemperatureLogitsWarper(max(float(sampling.temperature), torch.finfo().tiny)))
        if sampling.top_k is not None:
            self._filters.append(TopKLogitsWarper(sampling.top_k))
        if sampling.top_p is not None and sampling.top_p < 1:
            self._filters.append(TopPLogitsWarper(sampling.top_p))

    def choose(self, logits: Tensor) -> Tensor:
        if self._is_greedy:
            return logits.argmax(1)
        shifted = logits - logits.amax(1, keepdim=True)  # so that a low temperature cannot overflow the best
        rows = zip(self._filters(None, shifted).softmax(1), self._generators, strict=True)
        return torch.cat(
            [torch.multinomial(probabilities, 1, generator=generator) for probabilities, generator in rows]
        )


class _Choice(LogitsProcessor):
    """Masks every token but the sampler's choice, which greedy decoding then takes."""

    def __init__(self, model: Any, sampling: Sampling, prompts: range) -> None:
        self._dtype, self._sampler = model.dtype, Sampler(sampling, prompts, model.device)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        if not scores.isfinite().all():
            raise RunError(f"The model's logits are not finite: its weights are broken, or it overflows {self._dtype}.")
        tokens = self._sampler.choose(scores)
        return torch.full_like(scores, -math.inf).scatter_(1, tokens.unsqueeze(1), 0)


class _Streamer(BaseStreamer):
    """Emits new tokens. transformers first passes the prompts, then a token for every row, even for ended ones."""

    def __init__(self, emit: Callable[[Token], object], prompts: range, most: int, eos_ids: Collection[int]) -> None:
        self._emit, self._prompts, self._most, self._eos_ids = emit, prompts, most, eos_ids
        self._running, self._step = set(prompts), 0

    def put(self, value: Tensor) -> None:
        for index, token in zip(self._prompts, value.tolist(), strict=True):
            if self._step and index in self._running:
                self._emit(Token(index, token, finish := self._finish(token)))
                if finish:
                    self._running.remove(index)
        self._step += 1

    def end(self) -> None:
        """Nothing to do: each row's last token was marked as such."""

    def _finish(self, token: int) -> Finish | None:
        return "eos" if token in self._eos_ids else "length" if self._step == self._most else None
