"""Several numeric columns of a batch as centred blocks, ready for BLAS.

Dask supplies the parallelism, so BLAS gets one thread while a task uses it.
"""

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from threadpoolctl import ThreadpoolController

from dask_reduce.core.arrays import ALL_VALID, all_finite, numbers_of
from dask_reduce.core.batch import Batch
from dask_reduce.core.jit import REORDER, frozen, kernel, offset

_BLOCK_CELLS = 1 << 19
_LEAST_BLOCK_ROWS = 2048
_FEW_COLUMNS = 48
_PILOT = 63
_FLOAT32 = pa.float32()
_LEAST_STRIP = 32
#: A batch with more values than this is not kept decoded from one sweep to the next.
_KEPT_CELLS = 1 << 25

#: Beyond this many columns, a table is worked on in blocks of columns.
WIDE = 2048
#: How many columns a reader should expect `Centres.strips` to hold.
STRIP_HELD = 128


class Columns:
    """`values` holds each column on its axis; `gappy` marks the finite rows of those with gaps.

    With `narrow`, float32 is left as it is, to be widened only as it is centred.
    """

    def __init__(self, batch: Batch, names: Sequence[str], narrow: bool = False) -> None:
        self.num_rows = batch.num_rows
        self.values: list[np.ndarray] = []
        self.gappy: dict[int, np.ndarray] = {}
        for i, name in enumerate(names):
            if narrow and (array := batch.stored(name)).type == _FLOAT32 and not array.null_count:
                values = frozen(array.to_numpy())
                valid, finite = ALL_VALID, all_finite(values)
            else:
                values, valid, finite = numbers_of(batch, name)
            self.values.append(values)
            if not finite:
                valid = frozen(np.isfinite(values) & (valid if len(valid) else True))
            if len(valid):
                self.gappy[i] = valid

    @classmethod
    def of_finite(cls, values: list[np.ndarray]) -> Self:
        """Columns that are already on their axes, and have no gaps."""
        columns = cls.__new__(cls)
        columns.num_rows, columns.values, columns.gappy = len(values[0]), values, {}
        return columns

    def typical_values(self) -> list[Any]:
        """For each column a value near its median, or 0 if it has none."""
        typical = []
        for i, values in enumerate(self.values):
            if i in self.gappy:
                usable = self.gappy[i]
                step = len(values) // _PILOT + 1
                some = values[::step][usable[::step]]
                values = some if len(some) >= _PILOT // 4 else values[usable]
            pilot = np.sort(values[:: len(values) // _PILOT + 1])
            middle = pilot[len(pilot) // 2] if len(pilot) else values.dtype.type(0)
            typical.append(np.float64(middle) if values.dtype.kind == "f" else middle)
        return typical

    def centred_blocks(
        self, origins: Sequence[Any], spare: int = 0, shifts: np.ndarray | None = None
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of rows, with a matrix row for each column: minus its origin, and 0 in the gaps.

        Below those are `spare` rows of zeros, for the caller to fill. `shifts` move the origins.
        """
        step = max(_LEAST_BLOCK_ROWS, _BLOCK_CELLS // len(self.values))
        scratch = np.zeros((len(self.values) + spare, min(step, self.num_rows)))
        for start in range(0, self.num_rows, step):
            rows = slice(start, min(start + step, self.num_rows))
            block = scratch[:, : rows.stop - start]
            self.centre(rows, origins, shifts, block)
            yield rows, block

    def centre(
        self, rows: slice, origins: Sequence[Any], shifts: np.ndarray | None, out: np.ndarray
    ) -> None:
        for i, values in enumerate(self.values):
            usable, shift = self.gappy.get(i, ALL_VALID), 0.0 if shifts is None else shifts[i]
            _centre(values[rows], usable[rows], origins[i], shift, out[i])

    def from_first(self, column: int, rows: np.ndarray) -> tuple[Any, np.ndarray]:
        """The first of some finite rows of a column, and all of them measured from it."""
        values = frozen(self.values[column][rows])
        shifted = np.empty(len(values))
        _centre(values, ALL_VALID, values[0], 0.0, shifted)
        return values[0], shifted


@dataclass(frozen=True)
class Centres:
    """The centre of column i is `origins[i] + shifts[i]`, which one float may be too coarse for."""

    names: Sequence[str]
    origins: Sequence[Any]
    shifts: np.ndarray

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def at(self, places: Sequence[int]) -> "Centres":
        names, origins = [self.names[i] for i in places], [self.origins[i] for i in places]
        return Centres(names, origins, self.shifts[places])

    def blocks(self, batch: Batch) -> Iterator[tuple[slice, np.ndarray]]:
        """Every column, centred, a run of rows at a time."""
        columns = Columns(batch, self.names, narrow=True)
        return columns.centred_blocks(self.origins, shifts=self.shifts)

    def strips(self, batch: Batch, again: bool = False) -> Iterator[tuple[slice, np.ndarray]]:
        """Every row, centred, a run of columns at a time, so that few are decoded at once.

        If they will be swept `again`, the columns of a small batch stay decoded.
        """
        width = max(_LEAST_STRIP, _BLOCK_CELLS // batch.num_rows)
        scratch = np.empty((min(width, len(self.names)), batch.num_rows))
        keep = again and batch.num_rows * len(self.names) <= _KEPT_CELLS
        for start in range(0, len(self.names), width):
            run = slice(start, start + width)
            names = self.names[run]
            columns = Columns(batch, names, narrow=True)
            columns.centre(slice(None), self.origins[run], self.shifts[run], scratch)
            for name in () if keep else names:
                batch.release(name)
            yield run, scratch[: len(names)]


@kernel()
def _centre(
    values: np.ndarray, usable: np.ndarray, origin: Any, shift: float, out: np.ndarray
) -> None:
    masked = len(usable) > 0
    for i in range(len(values)):
        out[i] = 0.0 if masked and not usable[i] else offset(values[i], origin) - shift


def add_gram(block: np.ndarray, total: np.ndarray) -> None:
    """`total += block @ block.T`, for a block with a multiple of four rows."""
    if len(block) <= _FEW_COLUMNS and block.shape[1] >= _LEAST_BLOCK_ROWS:
        _add_gram(np.ascontiguousarray(block), total)
    else:
        total += block @ block.T


@kernel(REORDER)
def _add_gram(block: np.ndarray, total: np.ndarray) -> None:
    """Sixteen dot products at a time. On few columns this is twice as fast as BLAS."""
    for start in range(0, block.shape[1], _LEAST_BLOCK_ROWS):
        run = slice(start, start + _LEAST_BLOCK_ROWS)
        for i in range(0, len(block), 4):
            a, b, c, d = block[i][run], block[i + 1][run], block[i + 2][run], block[i + 3][run]
            for j in range(0, i + 1, 4):
                e, f, g, h = block[j][run], block[j + 1][run], block[j + 2][run], block[j + 3][run]
                ae = af = ag = ah = be = bf = bg = bh = ce = cf = cg = ch = de = df = dg = dh = 0.0
                for k in range(len(a)):
                    w, x, y, z = e[k], f[k], g[k], h[k]
                    ae, af, ag, ah = ae + a[k] * w, af + a[k] * x, ag + a[k] * y, ah + a[k] * z
                    be, bf, bg, bh = be + b[k] * w, bf + b[k] * x, bg + b[k] * y, bh + b[k] * z
                    ce, cf, cg, ch = ce + c[k] * w, cf + c[k] * x, cg + c[k] * y, ch + c[k] * z
                    de, df, dg, dh = de + d[k] * w, df + d[k] * x, dg + d[k] * y, dh + d[k] * z
                tile = (ae, af, ag, ah, be, bf, bg, bh, ce, cf, cg, ch, de, df, dg, dh)
                for k in range(16):
                    total[i + k // 4, j + k % 4] += tile[k]
                    if j < i:
                        total[j + k % 4, i + k // 4] += tile[k]


_controller = functools.cache(ThreadpoolController)
_lock = threading.Lock()
_limit = ExitStack()
_users = 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is process-wide: the first task in sets it, and the last one out lifts it."""
    global _users
    with _lock:
        if _users == 0:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _limit.close()
