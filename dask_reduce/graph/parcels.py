"""The summaries that one task hands to the next."""

import copy
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import cloudpickle

from dask_reduce.summaries.base import Summary

_LARGE_BYTES = 1 << 18


class Parcel(tuple[Any, ...]):
    """A tuple that travels between workers in few pieces.

    Dask sends each array of an ordinary one on its own, and summaries hold thousands of small ones.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> "Parcel":
        return Parcel(copy.deepcopy(summary, memo) for summary in self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        large: list[pickle.PickleBuffer] = []

        def is_copied(buffer: pickle.PickleBuffer) -> bool:
            if int(protocol) < 5 or memoryview(buffer).nbytes < _LARGE_BYTES:
                return True
            large.append(buffer)
            return False

        return _unpacked, (cloudpickle.dumps(tuple(self), 5, is_copied), *large)


def _unpacked(data: bytes, *large: Any) -> Parcel:
    return Parcel(pickle.loads(data, buffers=large))


def folded(empty: Sequence[Summary], parts: Iterable[Sequence[Summary]]) -> Parcel:
    """New summaries of all the parts, which are in row order."""
    total = copy.deepcopy(Parcel(empty))  # a task may be run again, so its inputs must not change
    for part in parts:
        for summary, other in zip(total, part, strict=True):
            summary.merge(other)
    return total
