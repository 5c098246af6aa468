"""Running transformers' `generate` on every tp rank, with the ranks in step."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList
from transformers.generation import BaseStreamer, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ds_tp.comm import collectives
from ds_tp.errors import RunError
from ds_tp.generation.job import Sampling
from ds_tp.models.inference import InferenceModel
from ds_tp.sharding.random import derive_seed

Finish = Literal["eos", "length"]


class Token(NamedTuple):
    prompt: int  # the index of the prompt that it continues
    id: int
    finish: Finish | None  # why generation stops here, if it does


@torch.inference_mode()
def generate(
    model: InferenceModel,
    prompts: Sequence[Sequence[int]],
    emit: Callable[[Token], object],
    *,
    max_new_tokens: int,
    batch_size: int,
    sampling: Sampling,
    eos_ids: Collection[int],
) -> None:
    """Continue the prompts, and pass each new token to `emit` as soon as it is chosen."""
    batch_size = batch_size if model.form.takes_padding else 1
    for start in range(0, len(prompts), batch_size):
        indices = range(len(prompts))[start : start + batch_size]
        try:
            model.generate(
                [prompts[index] for index in indices],
                {"max_new_tokens": max_new_tokens, "eos_token_id": list(eos_ids) or None},
                logits_processor=LogitsProcessorList([_SharedChoice(model, sampling, indices)]),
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


class _SharedChoice(LogitsProcessor):
    """Masks every token but rank 0's choice, which greedy decoding then takes. Ranks that differed would hang."""

    def __init__(self, model: InferenceModel, sampling: Sampling, prompts: range) -> None:
        self._pg, self._dtype = model.pg, model.model.dtype
        self._sampler = Sampler(sampling, prompts, model.model.device)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        if not scores.isfinite().all():
            raise RunError(f"The model's logits are not finite: its weights are broken, or it overflows {self._dtype}.")
        tokens = collectives.broadcast(self._sampler.choose(scores), 0, self._pg)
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
