"""The folder that checkpoints are kept in, each sealed against damage and changed code.

This package's own objects as bytes and back, without unpickling.

The bytes are a JSON tree and the buffers that it points to. Decoding sets the attributes of blank
instances: it imports nothing, and calls no function that the bytes name.
"""

import functools
import hashlib
import json
import logging
import os
import pickle
import re
import sys
import uuid
from abc import ABC
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce._compat.arrow import called_functions
from dask_reduce.engine.tasks import Parcel
from dask_reduce.errors import OutputError, ParameterError, first_line
from dask_reduce.terminal import printable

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


#: A checkpoint that none of so many runs has used is removed.
KEPT_RUNS = 20
_OURS = re.compile(r"[0-9a-f]{32,64}\.(run|summary|partial)")
_SEAL_BYTES, _SIZE_BYTES = 32, 8

logger = logging.getLogger("dask_reduce.checkpoints")


@dataclass(frozen=True)
class CheckpointStore:
    """Each file holds a seal, a size, and a compressed value.

    The seal is a hash of the rest, of the caller's `proof` and of the code. So one comparison
    finds a file that is damaged, stale or under another's name, before any of it is decoded.
    """

    folder: Path

    @classmethod
    def opened(cls, given: str | os.PathLike[str]) -> Self:
        """Begin a run, and remove what the last few did not use."""
        if not isinstance(given, (str, os.PathLike)) or not str(given) or "://" in str(given):
            raise ParameterError(
                "Checkpoints need the path of a folder, on a disk that all workers share."
            )
        # Listings skip a name with an underscore, so this may lie inside a lake.
        store = cls(Path(given).expanduser().absolute() / "_checkpoints")
        try:
            store.folder.mkdir(parents=True, exist_ok=True)
            (store.folder / f"{uuid.uuid4().hex}.run").touch()
            store._prune()
        except OSError as error:
            raise OutputError(
                f"Checkpoints cannot be kept in {given} ({first_line(error)}). "
                "Choose a folder that can be written to."
            ) from error
        return store

    def _prune(self) -> None:
        used = {}
        for name in filter(_OURS.fullmatch, os.listdir(self.folder)):
            with suppress(FileNotFoundError):  # another run may be at work
                used[name] = (self.folder / name).stat().st_mtime_ns
        runs = sorted(time for name, time in used.items() if name.endswith(".run"))
        for name, time in used.items():
            if len(runs) > KEPT_RUNS and time < runs[-KEPT_RUNS - 1]:
                with suppress(OSError):
                    (self.folder / name).unlink()

    def load(self, name: str, proof: bytes) -> Any:
        """What was saved with the same name and proof, or else None."""
        path = self.folder / f"{name}.summary"
        try:
            data = memoryview(path.read_bytes())
            seal, body = data[:_SEAL_BYTES], data[_SEAL_BYTES:]
            if seal != _seal(name, proof, body):
                logger.info("%s is stale or damaged, and is made again.", printable(str(path)))
                return None
            size = int.from_bytes(body[:_SIZE_BYTES])
            value = decode(pa.decompress(body[_SIZE_BYTES:], size, "lz4", asbytes=True))
        except (OSError, ValueError, LookupError, TypeError, pa.ArrowException):
            return None
        with suppress(OSError):
            os.utime(path)
        return value

    def save(self, name: str, proof: bytes, value: Any, most_bytes: int) -> None:
        """All or nothing. A full disk costs the checkpoint, not the job."""
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            data = encode(value)
            if len(data) > most_bytes:
                logger.info("A summary that is larger than its files is not kept.")
                return
            body = len(data).to_bytes(_SIZE_BYTES) + pa.compress(data, "lz4", asbytes=True)
            partial.write_bytes(_seal(name, proof, body) + body)
            partial.replace(self.folder / f"{name}.summary")
        except NotEncodableError as error:
            logger.info("A summary that holds %s is not kept.", error)
        except OSError as error:
            if not self.folder.is_dir():
                raise OutputError(
                    f"The checkpoint folder {self.folder.parent} is missing where a task runs. "
                    "Choose one on a disk that all workers share, under the same path."
                ) from error
            logger.warning(
                printable(f"A checkpoint was not saved in {self.folder} ({first_line(error)}).")
            )
        finally:
            with suppress(OSError):
                partial.unlink()


def _seal(name: str, proof: bytes, body: bytes | memoryview) -> bytes:
    seal = hashlib.sha256(_code() + name.encode() + hashlib.sha256(proof).digest())
    seal.update(body)
    return seal.digest()


def _code() -> bytes:
    return hashlib.sha256(f"{this_version()} {np.__version__} {pa.__version__}".encode()).digest()


@functools.cache
def this_version() -> str:
    """A digest of the code, since two checkouts can share a release number."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted(package.rglob("*.py"), key=Path.as_posix):
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:10]
