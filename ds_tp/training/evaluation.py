"""The loss on held-out data."""

import math
from collections.abc import Callable

import numpy as np
import torch

from ds_tp.comm import collectives
from ds_tp.comm.control import on_every_rank
from ds_tp.conventions import IGNORE_INDEX
from ds_tp.data import Dataset
from ds_tp.engine.backend import Backend


def evaluate(
    backend: Backend, dataset: Dataset, limit: int | None, should_stop: Callable[[], bool] = lambda: False
) -> dict[str, float]:
    """Compute the loss of the first `limit` samples, counting each once in any layout. All ranks must call it.

    `should_stop` is called before each batch, and must give the same answer on all ranks. If it returns true, the
    result is empty.
    """
    context = backend.context
    count = min(limit or len(dataset), len(dataset))
    local_size = backend.samples_per_step
    totals = torch.zeros(2, dtype=torch.float64, device=context.device)
    for start in range(0, count, local_size * context.data_parallel_size):
        if should_stop():
            return {}
        indices = start + context.dp_rank * local_size + np.arange(local_size)
        samples = _read_together(dataset, indices % count)
        samples["labels"][indices >= count] = IGNORE_INDEX  # fillers, so that all dp ranks run in step
        totals[0] -= backend.token_logprobs(samples).double().sum()
        totals[1] += int(((samples["labels"] != IGNORE_INDEX) & (samples["position_ids"] != 0))[:, 1:].sum())
    loss_sum, targets = collectives.all_reduce(totals, context.dp_pg)().tolist()
    loss = loss_sum / max(targets, 1)
    return {"eval/loss": loss, "eval/perplexity": math.exp(min(loss, 700))}


def _read_together(dataset: Dataset, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Read samples, and raise on all ranks if any cannot, so that none is left waiting in a collective."""
    samples: dict[str, np.ndarray] = {}
    on_every_rank("Reading the held-out data", lambda: samples.update(dataset.read(indices)))
    return samples
