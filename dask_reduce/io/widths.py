"""How large a Parquet file's wide columns may be once decoded, told without decoding them.

A footer gives the size of the encoded pages. Dictionary and prefix encoding store a repeated text
once, so a page of a few kilobytes can decode to gigabytes. The longest text in the dictionary page
bounds that.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dask_reduce._compat.arrow import first_rows_of_leaf, leaf_columns
from dask_reduce.core.batch import WIDE_BYTES, rows_within, value_bytes

_FIXED_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}
_DICTIONARY = {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}
_PREFIXES = "DELTA_BYTE_ARRAY"
#: For each column, so many row groups are probed, and none more once they pass so many bytes.
_MOST_PROBES, _MOST_PROBED_BYTES = 8, 1 << 20
#: A probe would slow a small file down, so it is spared if the worst case is so many batches.
_UNPROBED_BATCHES = 4
_PROBED_ROWS = 32
#: Text is repetitive if its dictionary makes it this many times smaller.
_SHRINKS = 8
_PROBE_BUFFER_BYTES = 1 << 16


@dataclass
class Width:
    """A column's decoded bytes for each row, in the row group where they are most."""

    #: What the footer shows.
    stored: float = 0.0
    #: If every row held the longest repeated text. The true mean is at most twice this.
    most: float = 0.0


def widths_of(
    parquet: pq.ParquetFile,
    groups: Sequence[int],
    names: Sequence[str],
    reopen: Callable[..., pq.ParquetFile],
) -> dict[str, Width]:
    """The widths of some columns in some row groups. `reopen` takes `ParquetFile`'s options."""
    widths: dict[str, Width] = defaultdict(Width)
    if not names:
        return widths
    metadata, wanted = parquet.metadata, set(names)
    stored_groups = [metadata.row_group(group) for group in groups]
    rows = np.array([group.num_rows for group in stored_groups])
    for leaf, name in enumerate(leaf_columns(parquet)):
        if name not in wanted:
            continue
        chunks, width = [group.column(leaf) for group in stored_groups], widths[name]
        values = np.array([chunk.num_values for chunk in chunks])
        if (physical := chunks[0].physical_type) != "BYTE_ARRAY":
            size = _FIXED_BYTES.get(physical) or metadata.schema.column(leaf).length
            stored = most = size * (values / rows).max()
        else:
            sizes = np.array([chunk.total_uncompressed_size for chunk in chunks], np.float64)
            stored, longest = (sizes / rows).max(), 0
            # No text is longer than its chunk, which is proof enough for a small file.
            if values.sum() > rows_within(sizes.max() * len(names), _UNPROBED_BATCHES):
                probed = _probed(sizes, rows)
                longest = max(_longest(reopen, groups[i], leaf, chunks[i]) for i in probed)
            most = max(stored, longest * (values / rows).max())
        width.stored += stored
        width.most += most
    return widths


def is_repetitive(chunks: Sequence[pq.ColumnChunkMetaData], width: Width) -> bool:
    """Whether text is stored in a few bits a row, or in a small share of its decoded size.

    Arrow must be able to read it as a dictionary, which rules out delta-encoded pages.
    """
    if any("DELTA" in encoding for chunk in chunks for encoding in chunk.encodings):
        return False
    stored = sum(chunk.total_uncompressed_size for chunk in chunks)
    rows = sum(chunk.num_values for chunk in chunks)
    return stored < 3 * rows or stored < min(rows * width.most / _SHRINKS, WIDE_BYTES / _SHRINKS)


def _probed(sizes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Which chunks to look into. Those with the fewest bytes a row can hide most, so go first."""
    order = np.argsort(sizes / rows, kind="stable")
    order = order[np.linspace(0, len(order) - 1, min(len(order), _MOST_PROBES)).astype(int)]
    return order[: sizes[order].cumsum().searchsorted(_MOST_PROBED_BYTES) + 1]


def _longest(
    reopen: Callable[..., pq.ParquetFile], group: int, leaf: int, chunk: pq.ColumnChunkMetaData
) -> int:
    """The longest text in a chunk's dictionary or, if that tells little, in its first rows."""
    has_dictionary = not _DICTIONARY.isdisjoint(chunk.encodings)
    if not has_dictionary and _PREFIXES not in chunk.encodings:
        return 0
    # Pages this large hold more than indices, so the writer gave its dictionary up as too varied.
    dictionary_bytes = chunk.data_page_offset - (chunk.dictionary_page_offset or 0)
    has_dictionary &= chunk.total_compressed_size - dictionary_bytes < 4 * chunk.num_values
    encoded = [leaf] if has_dictionary else None
    parquet = reopen(read_dictionary=encoded, buffer_size=_PROBE_BUFFER_BYTES)
    if (first := first_rows_of_leaf(parquet, group, leaf, _PROBED_ROWS)) is None:
        return chunk.total_uncompressed_size
    values = _leaf_of(first)
    if has_dictionary:
        # The first value brings the whole dictionary. Arrow gives none for an extension type.
        if not (isinstance(values, pa.DictionaryArray) and len(values.dictionary)):
            return chunk.total_uncompressed_size
        values = values.dictionary
    return int(value_bytes(values).max(initial=0))


def _leaf_of(array: pa.Array) -> pa.Array:
    """The innermost values of a column of which one leaf was read."""
    if isinstance(array, pa.ExtensionArray):
        return _leaf_of(array.storage)
    if isinstance(array, pa.StructArray):
        return _leaf_of(array.field(0))
    return _leaf_of(array.values) if array.type.num_fields else array
