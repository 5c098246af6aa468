"""An embedding and a head with more rows than their stored weights have, for added tokens."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ds_tp.hf.conversion import ConvertedSource
from ds_tp.sharding.placement import Box

_ROWS = 4096  # at a time


def grown_tensors(model: Any, stored: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The model's shapes of the tensors that have a row for each token, and more rows than are `stored`."""
    tokens = model.config.get_text_config(decoder=True).vocab_size
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name in stored}
    return {
        name: shape
        for name, shape in shapes.items()
        if shape[:1] == (tokens,) and shape[1:] == stored[name][1:] and stored[name][0] < tokens
    }


class GrownWeights:
    """A new row is the mean of the old ones, so the model starts out predicting the old tokens as it did."""

    def __init__(self, source: ConvertedSource, grown: dict[str, tuple[int, ...]]) -> None:
        self._source, self.grown = source, grown
        self._mean_row = cache(self._mean)

    def read(self, name: str, shape: tuple[int, ...], box: Box) -> Tensor:
        if name not in self.grown:
            return self._source.read(name, shape, box)
        stored = self._source.shapes[name]
        old = box.intersect(Box.whole(stored))
        parts = [self._source.read(name, stored, old).float()] if old.size else []
        if added := len(box.rows) - len(old.rows):
            parts.append(self._mean_row(name)[box.columns.start : box.columns.stop].expand(added, -1))
        return torch.cat(parts)

    def _mean(self, name: str) -> Tensor:
        stored = self._source.shapes[name]
        rows, columns = Box.whole(stored)
        blocks = (self._source.read(name, stored, Box(rows[top : top + _ROWS], columns)) for top in rows[::_ROWS])
        return (torch.stack([block.sum(0, dtype=torch.float64) for block in blocks]).sum(0) / len(rows)).float()
