"""This package's own objects as bytes and back, without unpickling.

The bytes are a JSON tree and the buffers that it points to. Decoding sets the attributes of blank
instances: it imports nothing, and calls no function that the bytes name.
"""

import functools
import json
import pickle
import sys
from abc import ABC
from collections.abc import Callable
from typing import Any, Generic

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce._compat.arrow import called_functions
from dask_reduce.engine.tasks import Parcel

_PACKAGE = "dask_reduce."
_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES = {"list": list, "tuple": tuple}


class NotEncodableError(Exception):
    """The bytes could not stand for the value, as with a function or a user's class."""


def encode(value: Any, on_object: Callable[[Any], None] = lambda value: None) -> bytes:
    """Equal bytes mean equal values. `on_object` sees each of the package's objects inside."""
    buffers = bytearray()

    def span(data: Any) -> list[int]:
        start = len(buffers)
        buffers.extend(data)
        return [start, len(buffers)]

    def node(value: Any) -> Any:
        kind: Any = tuple if isinstance(value, Parcel) else type(value)
        if kind in _PLAIN:
            return value
        if kind in (list, tuple):
            return [kind.__name__, *map(node, value)]
        if kind is dict:
            return ["dict", *([node(key), node(item)] for key, item in value.items())]
        if kind is np.ndarray or isinstance(value, np.generic):
            shape = value.shape if kind is np.ndarray else None
            return ["numpy", _dtype_name(value.dtype), shape, span(value.tobytes())]
        if _is_own(kind):
            on_object(value)
            attributes = {name: node(item) for name, item in vars(value).items()}
            return ["object", kind.__module__, kind.__qualname__, attributes]
        if isinstance(value, np.dtype):
            return ["dtype", _dtype_name(value)]
        tag, data = _arrow_bytes(value)
        return [tag, span(memoryview(data))]

    try:
        tree = json.dumps(node(value), separators=(",", ":"), check_circular=False)
    except (RecursionError, TypeError, pa.ArrowException) as error:
        raise NotEncodableError(str(error)) from error
    return b"".join([tree.encode(), b"\n", buffers])


def decode(data: bytes) -> Any:
    """The value that `encode` was given. Its classes must have been imported."""
    end = data.index(b"\n")
    buffers = memoryview(data)[end + 1 :]

    def value(node: Any) -> Any:
        if type(node) is not list:
            return node
        tag, *rest = node
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](map(value, rest))
        if tag == "dict":
            return {value(key): value(item) for key, item in rest}
        if tag == "object":
            module, name, attributes = rest
            kind = vars(sys.modules[module])[name]
            if not (isinstance(kind, type) and _is_own(kind)):
                raise ValueError(f"{module}.{name} is not a class of this package.")
            blank: Any = object.__new__(kind)
            vars(blank).update({name: value(item) for name, item in attributes.items()})
            return blank
        if tag == "dtype":
            return np.dtype(rest[0])
        buffer = buffers[slice(*rest[-1])]
        if tag == "numpy":
            array = np.frombuffer(buffer, rest[0])  # refuses Python objects
            return array[0] if rest[1] is None else array.reshape(rest[1]).copy()
        return _FROM_ARROW[tag](pa.py_buffer(bytes(buffer)))  # a copy is aligned

    return value(json.loads(data[:end]))


@functools.cache
def _is_own(kind: type) -> bool:
    """Whether the class is this package's, and has all its state in attributes."""
    return kind.__module__.startswith(_PACKAGE) and all(
        base.__module__.startswith(_PACKAGE) or base in (object, ABC, Generic)
        for base in kind.__mro__
    )


def _dtype_name(dtype: np.dtype) -> str:
    if dtype.kind not in "biufmM":
        raise NotEncodableError(f"an array of {dtype}")
    return dtype.str


def _arrow_bytes(value: Any) -> tuple[str, pa.Buffer]:
    if isinstance(value, pa.Schema):
        return "schema", value.serialize()
    if isinstance(value, pa.Field):
        return "field", pa.schema([value]).serialize()
    if isinstance(value, pa.DataType):
        return "type", pa.schema([("", value)]).serialize()
    if isinstance(value, pa.Table):
        return "table", _stream(value)
    if isinstance(value, pa.Array):
        return "array", _stream(pa.record_batch([value], [""]))
    if isinstance(value, pa.Scalar):
        return "scalar", _stream(pa.record_batch([pa.repeat(value, 1)], [""]))
    if isinstance(value, pc.Expression) and _is_deterministic(value):
        return "expression", pa.py_buffer(pickle.dumps(value))  # only compared, never decoded
    raise NotEncodableError(f"a {type(value).__qualname__}")


def _is_deterministic(expression: pc.Expression) -> bool:
    """Whether it calls neither `random` nor a user's function, whose code can change."""
    called = called_functions(expression)
    return called is not None and all(hasattr(pc, name) and name != "random" for name in called)


def _stream(rows: pa.Table | pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write(rows)
    return sink.getvalue()


def _array(buffer: pa.Buffer) -> pa.Array:
    return pa.ipc.open_stream(buffer).read_next_batch().column(0)


_FROM_ARROW: dict[str, Callable[[pa.Buffer], Any]] = {
    "schema": pa.ipc.read_schema,
    "field": lambda buffer: pa.ipc.read_schema(buffer).field(0),
    "type": lambda buffer: pa.ipc.read_schema(buffer).field(0).type,
    "table": lambda buffer: pa.ipc.open_stream(buffer).read_all(),
    "array": _array,
    "scalar": lambda buffer: _array(buffer)[0],
}
