"""A shuffle that needs no memory, so that any position of any corpus can be looked up at once."""

import numpy as np

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def shuffled(positions: np.ndarray, size: int, seed: list[int]) -> np.ndarray:
    """The entries at `positions` of a random permutation of `range(size)`.

    A Feistel network permutes the numbers below a power of four. Those that land outside the range go
    round again.
    """
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.random.SeedSequence(seed).generate_state(6, np.uint64)
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            mixed = (right + key) * _MIXER
            mixed = (mixed ^ (mixed >> np.uint64(29))) * _MIXER
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[pending] = (left << half) | right
        pending = values >= size
    return values.astype(np.int64)
