"""Counting the tokens that a step trains on, and the model's FLOPs for them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ds_tp.context_parallel.collator import Batch, Samples, real_tokens
from ds_tp.conventions import IGNORE_INDEX

FlopsPerToken = Callable[[int], float]
"""Takes the length of the token's document."""


class Tokens(NamedTuple):
    total: float
    real: float  # without padding
    trained: float  # that the loss counts
    model_flops: float


def tokens_of_samples(samples: Samples, flops_per_token: FlopsPerToken) -> Tokens:
    is_real = real_tokens(torch.from_numpy(samples["input_ids"]), torch.from_numpy(samples["labels"])).numpy()
    is_target = (samples["labels"][:, 1:] != IGNORE_INDEX) & (samples["position_ids"][:, 1:] != 0)
    return _tokens(samples["position_ids"], is_real, int(is_target.sum()), flops_per_token)


def tokens_of_batch(batch: Batch, flops_per_token: FlopsPerToken) -> Tokens:
    is_real = torch.arange(batch.length) < batch.real_lengths.unsqueeze(1)
    return _tokens(batch.full_position_ids[:, : batch.length].numpy(), is_real.numpy(), batch.counted, flops_per_token)


def _tokens(positions: np.ndarray, is_real: np.ndarray, targets: int, flops_per_token: FlopsPerToken) -> Tokens:
    starts, real = positions == 0, int(is_real.sum())
    starts[:, 0] = True
    lengths = np.diff(np.flatnonzero(starts[is_real]), append=real).tolist()
    return Tokens(is_real.size, real, targets, sum(length * flops_per_token(length) for length in lengths))
