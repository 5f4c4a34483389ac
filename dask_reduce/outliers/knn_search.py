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
from dask_reduce.core.jit import REORDER, as_readonly, call_llvm, count_ones, kernel, trailing_zeros


def _has_avx512() -> bool:
    try:
        return bool(binding.get_host_cpu_features().get("avx512f"))
    except RuntimeError:  # LLVM cannot tell on this system
        return False


#: The float32 values in one SIMD vector. Six such vectors fit the processor's registers.
_VECTOR_SIZE = 64 if _has_avx512() else 16
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), _VECTOR_SIZE)
#: Reference points in one block. It must exceed `knn.MAX_NEIGHBOURS`.
_BLOCK = 64
#: Query rows that share one read of the reference points.
_TILE = 6
#: The squared norm of the dummy points that fill the last block.
_PADDING = 1e32


class NeighbourSearch:
    """An index of the reference rows. Rows with equal coordinates are merged into one point.

    The sorted targets of point `i` are `targets[bounds[i] : bounds[i + 1]]`.
    """

    def __init__(self, coordinates: np.ndarray, targets: np.ndarray) -> None:
        _, first, point = np.unique(
            coordinates + 0.0, axis=0, return_index=True, return_inverse=True
        )
        # Points keep the order of the rows, which decides between equal distances.
        point = first.argsort().argsort()[point]
        self.points = np.ascontiguousarray(coordinates[np.sort(first)])
        self.targets = targets[np.lexsort((targets, point))]
        self.bounds = np.concatenate([[0], np.cumsum(np.bincount(point))])

    def _terms(self) -> np.ndarray:
        """The points' side of the distance product, by (block, term, point).

        The terms of a point x are -2x for each column, its squared norm, and each column's square.
        """
        count, width = self.points.shape
        terms = np.zeros((-(-count // _BLOCK) * _BLOCK, 2 * width + 1), np.float32)
        squares = self.points**2
        terms[:count] = np.column_stack([-2 * self.points, squares.sum(axis=1), squares])
        terms[count:, width:] = _PADDING
        blocks = terms.reshape(-1, _BLOCK, 2 * width + 1).transpose(0, 2, 1)
        aligned = _aligned(blocks.size).reshape(blocks.shape)
        aligned[:] = blocks
        return aligned

    def targets_near(self, coordinates: np.ndarray, own: np.ndarray, count: int) -> np.ndarray:
        """The targets of the `count` nearest reference rows, for each column of `coordinates`.

        Distances skip the coordinates that are NaN. One reference row with the same coordinates and
        the target `own` is taken to be the query row itself, and is left out.
        """
        terms, near_targets = self._terms(), np.empty((len(own), count))
        approximate = _aligned(_TILE * len(terms) * _BLOCK).reshape(_TILE, -1)
        reference = map(as_readonly, (terms, self.points, self.bounds, self.targets))
        _search(as_readonly(coordinates), as_readonly(own), *reference, approximate, near_targets)
        return near_targets


def _aligned(size: int) -> np.ndarray:
    """An empty float32 array aligned to a cache line. A vector across two lines takes two reads."""
    buffer = np.empty(size + 16, np.float32)
    return buffer[-buffer.ctypes.data % 64 // 4 :][:size]


class _VectorType(numba.types.Type):
    """The numba type of a SIMD vector of `_VECTOR_SIZE` float32 values."""

    def __init__(self) -> None:
        super().__init__("Float32Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, type_: Any) -> None:
        super().__init__(manager, type_, _LLVM_VECTOR)


_vector = _VectorType()


def _vector_pointer(context: Any, builder: Any, array: Any, values: Any) -> Any:
    start = element_pointer(context, builder, array, *values[:2])
    return builder.bitcast(start, _LLVM_VECTOR.as_pointer())


def _load(context: Any, array: Any, start: Any) -> Any:
    """Load the vector at flat position `start` of a contiguous array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(
            _vector_pointer(context, builder, array, values), align=4, typ=_LLVM_VECTOR
        )

    return _vector(array, numba.int64), generate


def _store(context: Any, array: Any, start: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _vector_pointer(context, builder, array, values), align=4)

    return numba.void(array, numba.int64, _vector), generate


def _broadcast(context: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.insert_element(_LLVM_VECTOR(None), values[0], ir.IntType(32)(0))
        return builder.shuffle_vector(
            first, first, ir.VectorType(ir.IntType(32), _VECTOR_SIZE)(None)
        )

    return _vector(numba.float32), generate


def _multiply_add(context: Any, first: Any, second: Any, total: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call_llvm(builder, f"llvm.fmuladd.v{_VECTOR_SIZE}f32", values)

    return _vector(_vector, _vector, _vector), generate


def _minimum(context: Any, first: Any, second: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *values), *values)

    return _vector(_vector, _vector), generate


def _less_equal(context: Any, first: Any, second: Any) -> Any:
    """A bit mask in which bit i is set if `first[i] <= second[i]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<=", *values), ir.IntType(_VECTOR_SIZE))
        return builder.zext(bits, ir.IntType(64))

    return numba.uint64(_vector, _vector), generate


load: Any = intrinsic(_load)
store: Any = intrinsic(_store)
broadcast: Any = intrinsic(_broadcast)
multiply_add: Any = intrinsic(_multiply_add)
minimum: Any = intrinsic(_minimum)
less_equal: Any = intrinsic(_less_equal)


@kernel()
def _approximate_distances(
    weights: np.ndarray, terms: np.ndarray, approximate: np.ndarray, minima: np.ndarray
) -> None:
    """Set `rough = weights.T @ terms`: the squared distances, less each query's own squared norm.

    `minima` gets, for each query and each position within a block, the minimum over all blocks.
    """
    size = approximate.shape[1]
    for start in range(0, _TILE * _BLOCK, _VECTOR_SIZE):
        store(minima, start, broadcast(np.inf))
    for block in range(len(terms)):
        for lane in range(0, _BLOCK, _VECTOR_SIZE):
            a = b = c = d = e = f = broadcast(0)
            for term in range(len(weights)):
                values = load(terms, (block * terms.shape[1] + term) * _BLOCK + lane)
                a = multiply_add(broadcast(weights[term, 0]), values, a)
                b = multiply_add(broadcast(weights[term, 1]), values, b)
                c = multiply_add(broadcast(weights[term, 2]), values, c)
                d = multiply_add(broadcast(weights[term, 3]), values, d)
                e = multiply_add(broadcast(weights[term, 4]), values, e)
                f = multiply_add(broadcast(weights[term, 5]), values, f)
            for row, sums in enumerate((a, b, c, d, e, f)):
                store(approximate, row * size + block * _BLOCK + lane, sums)
                store(minima, row * _BLOCK + lane, minimum(load(minima, row * _BLOCK + lane), sums))


@kernel()
def _shortlist(
    approximate: np.ndarray,
    minima: np.ndarray,
    wanted: int,
    norm: float,
    width: int,
    out: np.ndarray,
) -> int:
    """Write the points that may be among the `wanted` nearest to `out`, and return their count."""
    # The `wanted`-th smallest of the minima is an upper bound on the `wanted`-th smallest of all.
    limit = np.float32(np.inf)
    for value in minima:
        below = 0
        for lane in range(0, _BLOCK, _VECTOR_SIZE):
            below += count_ones(less_equal(load(minima, lane), broadcast(value)))
        limit = min(limit, value if below >= wanted else np.float32(np.inf))
    # `reach` bounds the query's length plus that of any point within the limit, and so the float32
    # rounding error.
    reach = 2 * np.sqrt(norm) + np.sqrt(max(np.float64(limit) + norm, 0.0))
    cut = broadcast(limit + (2 * width + 8) * 2.0**-23 * reach * reach + 1e-30)
    listed = 0
    for start in range(0, len(approximate), _VECTOR_SIZE):
        near = less_equal(load(approximate, start), cut)
        # Write the first candidate unconditionally, since a branch here would be hard to predict.
        out[listed] = start + trailing_zeros(near)
        listed += near != 0
        near &= near - np.uint64(1)
        while near:
            out[listed] = start + trailing_zeros(near)
            listed += 1
            near &= near - np.uint64(1)
    return listed


@kernel(REORDER)
def _exact_nearest(
    query: np.ndarray,
    points: np.ndarray,
    listed: np.ndarray,
    distances: np.ndarray,
    nearest: np.ndarray,
) -> None:
    """Fill `nearest` and `distances` from the listed points, in float64. The earlier wins a tie."""
    kept = 0
    for point in listed:
        if point >= len(points):
            break
        distance = 0.0
        for j in range(len(query)):
            step = query[j] - points[point, j]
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
def _lower_bound(ordered: np.ndarray, start: int, stop: int, value: float) -> int:
    """`np.searchsorted` on `ordered[start:stop]`. This loop compiles far faster."""
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (middle + 1, stop) if ordered[middle] < value else (start, middle)
    return start


@kernel()
def _gather_targets(
    own: float,
    nearest: np.ndarray,
    distances: np.ndarray,
    bounds: np.ndarray,
    targets: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` with the targets of the nearest points, leaving out the query row itself.

    A point with more rows than are needed gives evenly spaced ones of its sorted targets.
    """
    filled = 0
    for i in range(len(nearest)):
        start, stop = bounds[nearest[i]], bounds[nearest[i] + 1]
        rows, itself = stop - start, stop
        if distances[i] == 0:
            at = _lower_bound(targets, start, stop, own)
            if at < stop and targets[at] == own:
                rows, itself, own = rows - 1, at, np.nan
        taken = min(rows, len(out) - filled)
        for j in range(taken):
            at = start + (j if taken == rows else (2 * j + 1) * rows // (2 * taken))
            out[filled + j] = targets[at + (at >= itself)]
        filled += taken


@kernel()
def _search(
    coordinates: np.ndarray,
    own: np.ndarray,
    terms: np.ndarray,
    points: np.ndarray,
    bounds: np.ndarray,
    targets: np.ndarray,
    approximate: np.ndarray,
    near_targets: np.ndarray,
) -> None:
    """Fill `near_targets` with the neighbours' targets, for `_TILE` query rows at a time."""
    width, wanted = len(coordinates), min(near_targets.shape[1] + 1, len(points))
    weights = np.zeros((2 * width + 1, _TILE), np.float32)
    tile, norms = np.empty((_TILE, width)), np.empty(_TILE)
    minima, listed = (
        np.empty((_TILE, _BLOCK), np.float32),
        np.empty(approximate.shape[1] + 1, np.uint32),
    )
    distances, nearest = np.empty(wanted), np.empty(wanted, np.uint32)
    for start in range(0, len(own), _TILE):
        rows, has_nulls = min(_TILE, len(own) - start), False
        for i in range(rows):
            norm = 0.0
            for j in range(width):
                tile[i, j] = value = coordinates[j, start + i]
                present = value == value
                weights[j, i], weights[width + 1 + j, i] = value if present else 0.0, present
                norm += value * value if present else 0.0
                has_nulls |= not present
            norms[i] = norm
        # With missing values, the squares of the present columns replace the squared norm.
        for i in range(rows):
            weights[width, i] = not has_nulls
        _approximate_distances(
            weights if has_nulls else weights[: width + 1], terms, approximate, minima
        )
        for i in range(rows):
            count = _shortlist(approximate[i], minima[i], wanted, norms[i], width, listed)
            _exact_nearest(tile[i], points, listed[:count], distances, nearest)
            _gather_targets(
                own[start + i], nearest, distances, bounds, targets, near_targets[start + i]
            )
