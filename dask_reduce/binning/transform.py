"""Replacing values by their bins, and bins by their values."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.binning.bins import Bins, clipped_ticks
from dask_reduce.core.arrays import on_axis, present
from dask_reduce.core.batch import Batch
from dask_reduce.core.dtypes import NUMBERS, ORDERED, UNTYPED, require, require_same_family
from dask_reduce.core.grouping import canonical
from dask_reduce.engine.step import Edit, Step
from dask_reduce.errors import DataError

INTERVALS = pa.dictionary(pa.int32(), pa.large_string(), ordered=True)


class ColumnStep(Step):
    """Replaces each of some columns on its own, under the same name."""

    def __init__(self, bins: Mapping[str, Bins]) -> None:
        self.bins = bins
        self.writes, self.reads = bins, list(bins)

    @abstractmethod
    def type_of(self, name: str, type_: pa.DataType) -> pa.DataType: ...

    @abstractmethod
    def replaced(self, name: str, array: pa.Array, type_: pa.DataType) -> pa.Array:
        """The new column, of type `type_`."""

    def check(self, schema: pa.Schema) -> None:
        for name, bins in self.bins.items():
            require(schema, name, NUMBERS if bins.time is None else ORDERED)
            require_same_family(name, schema.field(name).type, bins.time or pa.float64())

    def needs(self, wanted: Sequence[str]) -> tuple[list[str], int]:
        return list(wanted), 0

    def output(self, schema: pa.Schema) -> pa.Schema:
        self.check(schema)
        return pa.schema(self._typed(f) if f.name in self.bins else f for f in schema)

    def _typed(self, field: pa.Field) -> pa.Field:
        metadata = {key: text for key, text in (field.metadata or {}).items() if key != UNTYPED}
        return pa.field(field.name, self.type_of(field.name, field.type), metadata=metadata or None)

    def edit(self, batch: Batch, state: Any) -> Edit:
        def column(name: str) -> pa.Array:
            type_ = self.type_of(name, batch.schema.field(name).type)
            return self.replaced(name, batch.pop(name), type_)

        return Edit(column=column)


def masked(values: np.ndarray, given: np.ndarray, type_: pa.DataType) -> pa.Array:
    """Positions on an axis as an array of some type, null where they are not `given`."""
    if pa.types.is_temporal(type_):
        with np.errstate(invalid="ignore"):
            ticks = values.round() if values.dtype.kind == "f" else values
            return masked(ticks, given, pa.type_for_alias(f"int{type_.bit_width}")).view(type_)
    data = np.ascontiguousarray(values, type_.to_pandas_dtype())
    bits = pa.py_buffer(np.packbits(given, bitorder="little")) if len(given) else None
    return pa.Array.from_buffers(type_, len(data), [bits, pa.py_buffer(data)])


def float_type(type_: pa.DataType) -> pa.DataType:
    return pa.float32() if type_ in (pa.float16(), pa.float32()) else pa.float64()


class Bin(ColumnStep):
    """Values become what `form`, a binner's `output`, says. Null and NaN become null."""

    def __init__(self, bins: Mapping[str, Bins], form: str) -> None:
        super().__init__(bins)
        self.form = form
        #: Made once, from the bins as they were fitted.
        self.labels = {n: b.labels() for n, b in bins.items() if form == "interval"}

    def type_of(self, name: str, type_: pa.DataType) -> pa.DataType:
        bins = self.bins[name]
        if self.form == "code":
            return pa.int8() if len(bins.cuts) < 128 else pa.int16()
        if self.form == "interval":
            return INTERVALS
        if bins.time is not None:
            return bins.time if pa.types.is_null(type_) else type_
        own = bins.ends if self.form == "boundary" else bins.values
        if own is None or own.dtype.kind == "f" or not pa.types.is_integer(type_):
            return float_type(type_)
        limits = np.iinfo(type_.to_pandas_dtype())
        fits = limits.min <= int(own.min()) and int(own.max()) <= limits.max
        return type_ if fits else pa.from_numpy_dtype(own.dtype)

    def replaced(self, name: str, array: pa.Array, type_: pa.DataType) -> pa.Array:
        bins = self.bins[name].for_type(array.type)
        values, codes, given = bins.locate(array)
        if self.form == "code":
            return masked(codes, given, type_)
        if self.form == "interval":
            indices = masked(codes + len(bins.special), given, type_.index_type)
            labels = pa.array(self.labels[name], type_.value_type)
            return pa.DictionaryArray.from_arrays(indices, labels, ordered=True, safe=False)
        assert bins.values is not None
        if bins.empty:  # the fit has no value to offer, so the column's own stay
            return masked(values, given, type_)
        if self.form == "boundary":
            assert bins.ends is not None
            smooth = _nearer(values, *bins.ends.T.take(codes, axis=1, mode="clip"))
        else:
            own = bins.values
            own = own if bins.time is None else clipped_ticks([*map(round, own.tolist())])
            smooth = own.take(codes, mode="clip")
        return masked(np.where(codes < 0, values, smooth) if bins.special else smooth, given, type_)


def _nearer(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    if values.dtype != low.dtype or low.dtype.kind == "f":
        return np.where(values > low / 2 + high / 2, high, low)
    half = (high.view(np.uint64) - low.view(np.uint64)) >> np.uint64(1)
    return np.where(values > low + half.view(low.dtype), high, low)


class Unbin(ColumnStep):
    """Codes or interval labels become the values that stand for their bins."""

    def __init__(self, bins: Mapping[str, Bins], form: str) -> None:
        super().__init__(bins)
        self.form = form

    def check(self, schema: pa.Schema) -> None:
        require(schema, self.reads, *[NUMBERS] * (self.form == "code"))

    def type_of(self, name: str, type_: pa.DataType) -> pa.DataType:
        return self.bins[name].time or pa.float64()

    def replaced(self, name: str, array: pa.Array, type_: pa.DataType) -> pa.Array:
        bins, array = self.bins[name], canonical(array)
        assert bins.values is not None
        if self.form == "code":
            array, known = array.cast(pa.float64(), safe=False), pa.array(bins.codes, pa.float64())
        else:
            array, known = array.cast(pa.large_string()), pa.array(bins.labels(), pa.large_string())
        places = pc.index_in(array, known)
        if places.null_count > array.null_count:
            stray = array.filter(pc.and_(array.is_valid(), places.is_null()))[0].as_py()
            raise DataError(f"Column {name!r} holds {stray!r}, which is none of its bins.")
        values = bins.plain([*bins.special[::-1], *bins.values.tolist()])
        return pa.array(values if bins.time else [v and float(v) for v in values], type_).take(
            places
        )


class Unspecial(ColumnStep):
    """Special values become null, so that a fit leaves them out."""

    def type_of(self, name: str, type_: pa.DataType) -> pa.DataType:
        return type_

    def replaced(self, name: str, array: pa.Array, type_: pa.DataType) -> pa.Array:
        values, valid = on_axis(array)
        given = present(values, valid)
        given = given.copy() if len(given) else np.ones(len(values), np.bool_)
        for special in self.bins[name].special_codes(array.type).values():
            given &= values != special
        if pa.types.is_floating(type_) or pa.types.is_integer(type_):
            return masked(values, given, type_)
        return pc.if_else(pa.array(given), array, None)
