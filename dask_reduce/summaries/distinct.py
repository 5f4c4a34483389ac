"""An estimate of the number of distinct values: HyperLogLog, with Ertl's estimator."""

import math
from typing import Self

import numpy as np

from dask_reduce.core.hashing import mix
from dask_reduce.core.jit import frozen, kernel, leading_zeros

_BITS = 14  # 16 KiB, for a standard error of 0.8%
_BLOCK = 1024
_NEGATIVE_ZERO = np.uint64(1 << 63)


class Distinct:
    def __init__(self) -> None:
        self.registers = np.zeros(1 << _BITS, np.uint8)

    def add(self, words: np.ndarray) -> None:
        """Take in a 64-bit word for each value. The bits of -0.0 count as those of 0.0."""
        _observe(frozen(words.view(np.uint64)), np.empty(_BLOCK, np.uint64), self.registers)

    def merge(self, other: Self) -> None:
        np.maximum(self.registers, other.registers, out=self.registers)

    def estimate(self) -> int:
        size = len(self.registers)
        histogram = np.bincount(self.registers)
        if histogram[0] == size:
            return 0
        # Empty registers enter through a series, which removes the bias at small counts.
        empty = power = int(histogram[0]) / size
        for term in range(32):
            power *= power
            empty += power * 2.0**term
        total = size * empty + histogram[1:] @ 0.5 ** np.arange(1, len(histogram))
        return round(size * size / (2 * math.log(2)) / float(total))


@kernel()
def _observe(words: np.ndarray, hashes: np.ndarray, registers: np.ndarray) -> None:
    for start in range(0, len(words), _BLOCK):
        block = words[start : start + _BLOCK]
        for i in range(len(block)):
            hashes[i] = mix(np.uint64(0) if block[i] == _NEGATIVE_ZERO else block[i])
        for i in range(len(block)):
            register = hashes[i] & np.uint64(len(registers) - 1)
            rank = np.uint8(leading_zeros(hashes[i] | np.uint64(len(registers) - 1)) + 1)
            registers[register] = max(registers[register], rank)
