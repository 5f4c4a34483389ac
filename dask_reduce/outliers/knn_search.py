"""Exact k-nearest-neighbour search by brute force. Start at `NeighbourSearch`.

A float32 matrix product gives an approximate distance to every reference point. The few points that
could be among the nearest, given its rounding error, are then measured in float64.

The product uses explicit SIMD vectors, because numba vectorizes loops over memory but cannot keep
the sums of a matrix product in registers. The vector type needs `models.PrimitiveModel`, which
numba does not document. Import this module only where a search is about to run.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.extending import intrinsic, models, register_model

from dask_reduce._compat.numba_codegen import element_pointer
from dask_reduce.core.jit import REORDER, call_llvm, count_ones, frozen, kernel, trailing_zeros


def _has_wide_registers() -> bool:
    try:
        return bool(binding.get_host_cpu_features().get("avx512f"))
    except RuntimeError:  # LLVM cannot tell on this system
        return False


#: Six runs of this many values fit the processor's registers.
LANES = 64 if _has_wide_registers() else 16
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_BLOCK = 64  # points; more than MAX_NEIGHBOURS
_TILE = 6  # rows that share one read of the points
_PADDING = 1e32


class NeighbourSearch:
    """Reference rows at the same place are one point, whose targets are kept in order."""

    def __init__(self, places: np.ndarray, targets: np.ndarray) -> None:
        _, first, point = np.unique(places + 0.0, axis=0, return_index=True, return_inverse=True)
        # Points keep the order of the rows, which decides between equal distances.
        point = first.argsort().argsort()[point]
        self.points = np.ascontiguousarray(places[np.sort(first)])
        self.targets = targets[np.lexsort((targets, point))]
        self.bounds = np.concatenate([[0], np.cumsum(np.bincount(point))])

    def _terms(self) -> np.ndarray:
        """By block, term and point: -2x for each column, the squared norm, then each square."""
        count, width = self.points.shape
        terms = np.zeros((-(-count // _BLOCK) * _BLOCK, 2 * width + 1), np.float32)
        squares = self.points**2
        terms[:count] = np.column_stack([-2 * self.points, squares.sum(axis=1), squares])
        terms[count:, width:] = _PADDING
        blocks = terms.reshape(-1, _BLOCK, 2 * width + 1).transpose(0, 2, 1)
        aligned = _aligned(blocks.size).reshape(blocks.shape)
        aligned[:] = blocks
        return aligned

    def targets_near(self, places: np.ndarray, own: np.ndarray, count: int) -> np.ndarray:
        """For each column of `places`, the targets of its `count` nearest reference rows.

        Distances skip the coordinates that are NaN. One reference row with the same place and
        the target `own` is taken to be the row itself, and left out.
        """
        terms, found = self._terms(), np.empty((len(own), count))
        rough = _aligned(_TILE * len(terms) * _BLOCK).reshape(_TILE, -1)
        reference = map(frozen, (terms, self.points, self.bounds, self.targets))
        _search(frozen(places), frozen(own), *reference, rough, found)
        return found


def _aligned(size: int) -> np.ndarray:
    """A vector that straddles two cache lines takes two reads."""
    spare = np.empty(size + 16, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][:size]


class _Lanes(numba.types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, type_: Any) -> None:
        super().__init__(manager, type_, _VECTOR)


_LANES = _Lanes()


def _place(context: Any, builder: Any, array: Any, values: Any) -> Any:
    start = element_pointer(context, builder, array, *values[:2])
    return builder.bitcast(start, _VECTOR.as_pointer())


def _load(context: Any, array: Any, start: Any) -> Any:
    """The values from position `start` of a contiguous array on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_place(context, builder, array, values), align=4, typ=_VECTOR)

    return _LANES(array, numba.int64), generate


def _store(context: Any, array: Any, start: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _place(context, builder, array, values), align=4)

    return numba.void(array, numba.int64, _LANES), generate


def _repeat(context: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), values[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _LANES(numba.float32), generate


def _multiply_add(context: Any, first: Any, second: Any, total: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", values)

    return _LANES(_LANES, _LANES, _LANES), generate


def _lesser(context: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *values), *values)

    return _LANES(_LANES, _LANES), generate


def _at_most(context: Any, first: Any, second: Any) -> Any:
    """Bit i tells whether `first[i] <= second[i]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<=", *values), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return numba.uint64(_LANES, _LANES), generate


load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
repeat: Any = intrinsic(_repeat)
multiply_add: Any = intrinsic(_multiply_add)
lesser: Any = intrinsic(_lesser)
at_most: Any = intrinsic(_at_most)


@kernel()
def _rank(weights: np.ndarray, terms: np.ndarray, rough: np.ndarray, least: np.ndarray) -> None:
    """`rough = weights.T @ terms`, and the least of it at each position within the blocks."""
    size = rough.shape[1]
    for start in range(0, _TILE * _BLOCK, LANES):
        store(least, start, repeat(np.inf))
    for block in range(len(terms)):
        for lane in range(0, _BLOCK, LANES):
            a = b = c = d = e = f = repeat(0)
            for term in range(len(weights)):
                values = load(terms, (block * terms.shape[1] + term) * _BLOCK + lane)
                a = multiply_add(repeat(weights[term, 0]), values, a)
                b = multiply_add(repeat(weights[term, 1]), values, b)
                c = multiply_add(repeat(weights[term, 2]), values, c)
                d = multiply_add(repeat(weights[term, 3]), values, d)
                e = multiply_add(repeat(weights[term, 4]), values, e)
                f = multiply_add(repeat(weights[term, 5]), values, f)
            for row, sums in enumerate((a, b, c, d, e, f)):
                store(rough, row * size + block * _BLOCK + lane, sums)
                store(least, row * _BLOCK + lane, lesser(load(least, row * _BLOCK + lane), sums))


@kernel()
def _shortlist(
    rough: np.ndarray, least: np.ndarray, wanted: int, norm: float, width: int, out: np.ndarray
) -> int:
    """The points that may be among the `wanted` nearest, in order, and how many there are."""
    limit = np.float32(np.inf)
    for value in least:
        below = 0
        for lane in range(0, _BLOCK, LANES):
            below += count_ones(at_most(load(least, lane), repeat(value)))
        limit = min(limit, value if below >= wanted else np.float32(np.inf))
    # A point within the limit is no farther from the origin than this, less the row's own length.
    reach = 2 * np.sqrt(norm) + np.sqrt(max(np.float64(limit) + norm, 0.0))
    cut = repeat(limit + (2 * width + 8) * 2.0**-23 * reach * reach + 1e-30)
    listed = 0
    for start in range(0, len(rough), LANES):
        near = at_most(load(rough, start), cut)
        # The first is written unasked, since a branch here would be hard to predict.
        out[listed] = start + trailing_zeros(near)
        listed += near != 0
        near &= near - np.uint64(1)
        while near:
            out[listed] = start + trailing_zeros(near)
            listed += 1
            near &= near - np.uint64(1)
    return listed


@kernel(REORDER)
def _measure(
    place: np.ndarray,
    points: np.ndarray,
    listed: np.ndarray,
    distances: np.ndarray,
    nearest: np.ndarray,
) -> None:
    """Fill `nearest` with the nearest of the listed points. The earlier wins a tie."""
    kept = 0
    for point in listed:
        if point >= len(points):
            break
        distance = 0.0
        for j in range(len(place)):
            step = place[j] - points[point, j]
            distance += step * step if step == step else 0.0
        if kept == len(nearest) and distance >= distances[kept - 1]:
            continue
        kept = min(kept + 1, len(nearest))
        at = np.uint64(kept - 1)
        while at > 0 and distances[at - np.uint64(1)] > distance:
            distances[at], nearest[at] = distances[at - np.uint64(1)], nearest[at - np.uint64(1)]
            at -= np.uint64(1)
        distances[at], nearest[at] = distance, point


@kernel()
def _first_from(ordered: np.ndarray, start: int, stop: int, value: float) -> int:
    """`np.searchsorted` within a run, which compiles in a fraction of the time."""
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if ordered[middle] < value else (start, middle)
    return start


@kernel()
def _gather(
    own: float,
    nearest: np.ndarray,
    distances: np.ndarray,
    bounds: np.ndarray,
    targets: np.ndarray,
    out: np.ndarray,
) -> None:
    """A point with more rows than are wanted gives evenly spaced ones, which stand for all."""
    filled = 0
    for i in range(len(nearest)):
        start, stop = bounds[nearest[i]], bounds[nearest[i] + 1]
        rows, itself = stop - start, stop
        if distances[i] == 0:
            at = _first_from(targets, start, stop, own)
            if at < stop and targets[at] == own:
                rows, itself, own = rows - 1, at, np.nan
        taken = min(rows, len(out) - filled)
        for j in range(taken):
            at = start + (j if taken == rows else (2 * j + 1) * rows // (2 * taken))
            out[filled + j] = targets[at + (at >= itself)]
        filled += taken


@kernel()
def _search(
    places: np.ndarray,
    own: np.ndarray,
    terms: np.ndarray,
    points: np.ndarray,
    bounds: np.ndarray,
    targets: np.ndarray,
    rough: np.ndarray,
    found: np.ndarray,
) -> None:
    width, wanted = len(places), min(found.shape[1] + 1, len(points))
    weights = np.zeros((2 * width + 1, _TILE), np.float32)
    tile, norms = np.empty((_TILE, width)), np.empty(_TILE)
    least, listed = np.empty((_TILE, _BLOCK), np.float32), np.empty(rough.shape[1] + 1, np.uint32)
    distances, nearest = np.empty(wanted), np.empty(wanted, np.uint32)
    for start in range(0, len(own), _TILE):
        rows, gaps = min(_TILE, len(own) - start), False
        for i in range(rows):
            norm = 0.0
            for j in range(width):
                tile[i, j] = value = places[j, start + i]
                given = value == value
                weights[j, i], weights[width + 1 + j, i] = value if given else 0.0, given
                norm += value * value if given else 0.0
                gaps |= not given
            norms[i] = norm
        for i in range(rows):  # with gaps, the given columns' squares take the place of the norm
            weights[width, i] = not gaps
        _rank(weights if gaps else weights[: width + 1], terms, rough, least)
        for i in range(rows):
            count = _shortlist(rough[i], least[i], wanted, norms[i], width, listed)
            _measure(tile[i], points, listed[:count], distances, nearest)
            _gather(own[start + i], nearest, distances, bounds, targets, found[start + i])
