"""Several data sets as one."""

import hashlib
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ds_tp.config import DataConfig
from ds_tp.data.dataset import Dataset
from ds_tp.data.sampling.order import Interleaving, samples_at

_MOST_SHARES_LISTED = 20


class Concatenation(Dataset):
    """The samples of `data.sources`, one source after another. An epoch reads each once."""

    def __init__(self, parts: Sequence[Dataset], config: DataConfig) -> None:
        cuts = [cut for part in parts for cut in part.cuts]
        super().__init__([cut.corpus for cut in cuts], config, cuts=cuts)
        self.notices = tuple(
            f"{path}: {notice}" for path, part in zip(config.paths, parts, strict=True) for notice in part.notices
        )


class Mixture(Concatenation):
    """Its order gives each source its weight's share of the samples."""

    def __init__(self, parts: Sequence[Dataset], config: DataConfig) -> None:
        super().__init__(parts, config)
        weights = [Fraction(str(source.weight or 1)) for source in config.sources or ()]
        total = sum(weights)
        shares = [weight / total for weight in weights]
        self._interleaving = Interleaving(shares)
        self._lengths = np.array([len(part) for part in parts])
        self._starts = self._lengths.cumsum() - self._lengths
        if len(parts) > 1:
            recipe = [f"{part.fingerprint} {share}" for part, share in zip(parts, shares, strict=True)]
            self.fingerprint = hashlib.sha256(" ".join(recipe).encode()).hexdigest()
        self.notices = (*self._describe_shares(config.paths, shares), *self.notices)

    def order(self, first: int, count: int, *, shuffle: bool, seed: int) -> np.ndarray:
        """Each source goes through its own epochs."""
        sources, places = self._interleaving.at(range(first, first + count))
        seeds = sources.astype(np.uint64) + np.uint64(seed % 2**64)
        return self._starts[sources] + samples_at(places, self._lengths[sources], shuffle=shuffle, seed=seeds)

    def _describe_shares(self, paths: list[str], shares: list[Fraction]) -> list[str]:
        passes = np.array(shares, dtype=float) * len(self) / self._lengths
        lines = [
            f"{path}: {float(share):.1%} of the samples, which is {count:.3g} passes over its {length:,} per epoch."
            for path, share, count, length in zip(paths, shares, passes, self._lengths, strict=True)
        ]
        if len(lines) <= _MOST_SHARES_LISTED:
            return lines
        extremes = lines[passes.argmin()], lines[passes.argmax()]
        return [f"Of {len(lines):,} sources, these get the fewest and the most passes:", *extremes]
