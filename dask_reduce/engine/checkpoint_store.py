"""The on-disk store of checkpoints, and the pickle-free format in which it saves summaries.

`encode` writes a JSON tree, followed by the buffers that the tree points to. `decode` sets the
attributes of blank instances of this package's classes: it imports nothing, and calls no function
that the bytes name. `CheckpointStore` keeps the encoded values in files with a checksum.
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
from dask_reduce.engine.tasks import PackedTuple
from dask_reduce.errors import OutputError, ParameterError, first_line
from dask_reduce.terminal import printable

_PACKAGE = "dask_reduce."
_JSON_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES = {"list": list, "tuple": tuple}


class NotEncodableError(Exception):
    """A value cannot be encoded, because it holds something like a function or a user's class."""


def encode(value: Any, on_object: Callable[[Any], None] = lambda value: None) -> bytes:
    """Serialize a value, so that equal bytes imply equal values.

    `on_object` is called with each instance of this package's classes inside the value.
    """
    buffers = bytearray()

    def store(data: Any) -> list[int]:
        start = len(buffers)
        buffers.extend(data)
        return [start, len(buffers)]

    def to_node(value: Any) -> Any:
        cls: Any = tuple if isinstance(value, PackedTuple) else type(value)
        if cls in _JSON_SCALARS:
            return value
        if cls in (list, tuple):
            return [cls.__name__, *map(to_node, value)]
        if cls is dict:
            return ["dict", *([to_node(key), to_node(item)] for key, item in value.items())]
        if cls is np.ndarray or isinstance(value, np.generic):
            shape = value.shape if cls is np.ndarray else None
            return ["numpy", _dtype_name(value.dtype), shape, store(value.tobytes())]
        if _is_package_class(cls):
            on_object(value)
            attributes = {name: to_node(item) for name, item in vars(value).items()}
            return ["object", cls.__module__, cls.__qualname__, attributes]
        if isinstance(value, np.dtype):
            return ["dtype", _dtype_name(value)]
        tag, data = _arrow_bytes(value)
        return [tag, store(memoryview(data))]

    try:
        tree = json.dumps(to_node(value), separators=(",", ":"), check_circular=False)
    except (RecursionError, TypeError, pa.ArrowException) as error:
        raise NotEncodableError(str(error)) from error
    return b"".join([tree.encode(), b"\n", buffers])


def decode(data: bytes) -> Any:
    """Return the value that `encode` was given. Its classes must already be imported."""
    end = data.index(b"\n")
    buffers = memoryview(data)[end + 1 :]

    def from_node(node: Any) -> Any:
        if type(node) is not list:
            return node
        tag, *rest = node
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](map(from_node, rest))
        if tag == "dict":
            return {from_node(key): from_node(item) for key, item in rest}
        if tag == "object":
            module, name, attributes = rest
            cls = vars(sys.modules[module])[name]
            if not (isinstance(cls, type) and _is_package_class(cls)):
                raise ValueError(f"{module}.{name} is not a class of this package.")
            instance: Any = object.__new__(cls)
            vars(instance).update({name: from_node(item) for name, item in attributes.items()})
            return instance
        if tag == "dtype":
            return np.dtype(rest[0])
        buffer = buffers[slice(*rest[-1])]
        if tag == "numpy":
            array = np.frombuffer(buffer, rest[0])  # refuses Python objects
            return array[0] if rest[1] is None else array.reshape(rest[1]).copy()
        return _FROM_ARROW[tag](pa.py_buffer(bytes(buffer)))  # a copy is aligned

    return from_node(json.loads(data[:end]))


@functools.cache
def _is_package_class(cls: type) -> bool:
    """Whether the class is this package's, and has all its state in attributes."""
    return cls.__module__.startswith(_PACKAGE) and all(
        base.__module__.startswith(_PACKAGE) or base in (object, ABC, Generic)
        for base in cls.__mro__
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


#: A checkpoint is removed if none of this many latest runs has used it.
KEPT_RUNS = 20
_OWN_FILE_NAME = re.compile(r"[0-9a-f]{32,64}\.(run|summary|partial)")
_DIGEST_BYTES, _SIZE_BYTES = 32, 8

logger = logging.getLogger("dask_reduce.checkpoints")


@dataclass(frozen=True)
class CheckpointStore:
    """A folder of checkpoints. Each file holds a digest, a size and an LZ4-compressed value.

    The digest is a SHA-256 of the rest of the file, its name, the input files' `stamps` and the
    code's version. So one comparison detects a damaged, stale or renamed file before any of it is
    decoded.
    """

    folder: Path

    @classmethod
    def open_run(cls, folder: str | os.PathLike[str]) -> Self:
        """Open the store, record a new run, and remove what recent runs did not use."""
        if not isinstance(folder, (str, os.PathLike)) or not str(folder) or "://" in str(folder):
            raise ParameterError(
                "Checkpoints need the path of a folder, on a disk that all workers share."
            )
        # Listings skip names that start with an underscore, so the store may lie among the data.
        store = cls(Path(folder).expanduser().absolute() / "_checkpoints")
        try:
            store.folder.mkdir(parents=True, exist_ok=True)
            (store.folder / f"{uuid.uuid4().hex}.run").touch()
            store._prune()
        except OSError as error:
            raise OutputError(
                f"Checkpoints cannot be kept in {folder} ({first_line(error)}). "
                "Choose a folder that can be written to."
            ) from error
        return store

    def _prune(self) -> None:
        last_used = {}
        for name in filter(_OWN_FILE_NAME.fullmatch, os.listdir(self.folder)):
            with suppress(FileNotFoundError):  # a concurrent run may have removed it
                last_used[name] = (self.folder / name).stat().st_mtime_ns
        runs = sorted(time for name, time in last_used.items() if name.endswith(".run"))
        for name, time in last_used.items():
            if len(runs) > KEPT_RUNS and time < runs[-KEPT_RUNS - 1]:
                with suppress(OSError):
                    (self.folder / name).unlink()

    def load(self, name: str, stamps: bytes) -> Any:
        """Return the value saved with the same name and stamps, or None."""
        path = self.folder / f"{name}.summary"
        try:
            data = memoryview(path.read_bytes())
            digest, body = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
            if digest != _digest(name, stamps, body):
                logger.info("%s is stale or damaged, and is made again.", printable(str(path)))
                return None
            size = int.from_bytes(body[:_SIZE_BYTES])
            value = decode(pa.decompress(body[_SIZE_BYTES:], size, "lz4", asbytes=True))
        except (OSError, ValueError, LookupError, TypeError, pa.ArrowException):
            return None
        with suppress(OSError):
            os.utime(path)
        return value

    def save(self, name: str, stamps: bytes, value: Any, max_bytes: int) -> None:
        """Save a value atomically. A full disk loses the checkpoint, but does not fail the job."""
        partial = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            data = encode(value)
            if len(data) > max_bytes:
                logger.info("A summary that is larger than its files is not kept.")
                return
            body = len(data).to_bytes(_SIZE_BYTES) + pa.compress(data, "lz4", asbytes=True)
            partial.write_bytes(_digest(name, stamps, body) + body)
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


def _digest(name: str, stamps: bytes, body: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(_environment_digest() + name.encode() + hashlib.sha256(stamps).digest())
    digest.update(body)
    return digest.digest()


def _environment_digest() -> bytes:
    return hashlib.sha256(f"{code_digest()} {np.__version__} {pa.__version__}".encode()).digest()


@functools.cache
def code_digest() -> str:
    """Return a digest of the package's source, since two checkouts can share a release number."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted(package.rglob("*.py"), key=Path.as_posix):
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:10]
