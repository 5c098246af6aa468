"""The order in which training reads the samples.

Stored runs resume on this order, so it must never change. That is why it uses plain integer arithmetic: numpy does not
promise that its generators stay the same, and its permutations take memory for every sample.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

_ROUNDS = 8
_PLACES_AT_ONCE = 2**14
_POWERS_OF_FOUR = 4 ** np.arange(32, dtype=np.uint64)


def sample_indices(step: int, batch_size: int, count: int, *, shuffle: bool, seed: int) -> np.ndarray:
    """Return the `batch_size` samples, out of `count`, for `step` (from 1). Each epoch reads every sample once."""
    if min(step, batch_size, count) < 1:
        raise ValueError(f"step, batch_size and count must be at least 1, not {step}, {batch_size} and {count}")
    return samples_at(np.arange((step - 1) * batch_size, step * batch_size), count, shuffle=shuffle, seed=seed)


def samples_at(places: np.ndarray, count: int | np.ndarray, *, shuffle: bool, seed: int | np.ndarray) -> np.ndarray:
    """Return the samples at these positions (from 0) of the order. `count` and `seed` may be given per position."""
    counts = np.full(len(places), count, dtype=np.uint64)
    epochs, indices = np.divmod(places.astype(np.uint64), counts)
    if shuffle:
        seeds = np.full(len(places), seed if isinstance(seed, np.ndarray) else seed % 2**64, dtype=np.uint64)
        keys = np.empty((_ROUNDS, len(places)), dtype=np.uint64)
        key = _mix(_mix(seeds) + epochs)
        for round_keys in keys:
            round_keys[:] = key = _mix(key)
        half_bits = np.maximum(np.searchsorted(_POWERS_OF_FOUR, counts), 2).astype(np.uint64)
        # The cipher permutes a power of four. Applying it again until a value falls below `count` permutes `count`.
        outside = np.arange(len(places))
        while len(outside):
            indices[outside] = _feistel(indices[outside], keys[:, outside], half_bits[outside])
            outside = outside[indices[outside] >= counts[outside]]
    return indices.astype(np.int64)


class Interleaving:
    """The order in which the sources of a mixture take turns.

    The first source takes a place whenever its share of the places so far, rounded, grows. The others divide the rest
    among them in the same way. So the shares hold over any range of places, to within a few samples.
    """

    def __init__(self, shares: Sequence[Fraction]) -> None:
        scale = math.lcm(*(share.denominator for share in shares))
        weights = [int(share * scale) for share in shares]  # Python's integers, which cannot overflow
        totals = reversed(list(accumulate(reversed(weights))))  # of each source and those after it
        self._ratios = list(zip(weights, totals, strict=True))

    def at(self, places: range) -> tuple[np.ndarray, np.ndarray]:
        """Return the source at each position, and how many earlier positions that source had."""
        sources, before = [0] * len(places), [0] * len(places)
        for offset in range(0, len(places), _PLACES_AT_ONCE):
            # `start` counts the earlier places that the sources before this one left free.
            free, start = list(range(offset, min(offset + _PLACES_AT_ONCE, len(places)))), places.start + offset
            for source, (weight, total) in enumerate(self._ratios):
                had = (2 * weight * start + total) // (2 * total)
                has = (2 * weight * (start + len(free)) + total) // (2 * total)
                while has > had:  # from the last, so that each pop leaves the earlier places where they are
                    has -= 1
                    slot = free.pop(((2 * has + 1) * total - 1) // (2 * weight) - start)
                    sources[slot], before[slot] = source, has
                start -= had
        return np.array(sources, dtype=np.int64), np.array(before, dtype=np.int64)


def _feistel(values: np.ndarray, keys: np.ndarray, half_bits: np.ndarray) -> np.ndarray:
    """A permutation of the integers of `2 * half_bits` bits, chosen by a key for each round."""
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left, right = values >> half_bits, values & mask
    for key in keys:
        left, right = right, left ^ (_mix(right ^ key) & mask)
    return (left << half_bits) | right


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
