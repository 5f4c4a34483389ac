"""The folder that checkpoints are kept in, each sealed against damage and changed code."""

import functools
import hashlib
import logging
import os
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dask_reduce.engine.encoding import NotEncodableError, decode, encode
from dask_reduce.errors import OutputError, ParameterError, first_line
from dask_reduce.terminal import printable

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
