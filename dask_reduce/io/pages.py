"""Numbers straight from a Parquet column chunk, where Arrow's reader does needless work.

Arrow decodes every row of a row group, and spreads values around their nulls one run at a time.
This decodes only the wanted rows, without a branch for the nulls. It knows flat columns of 4 or 8
bytes, in plain and dictionary pages. Anything else, damage included, is left for Arrow to read or
to report. The kernels check every position that comes from the file before they use it.
"""

import zlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dask_reduce.core.jit import count_ones, frozen, kernel
from dask_reduce.core.unaligned import load, store

_PHYSICAL = {
    "INT32": pa.int32(),
    "INT64": pa.int64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
}
_CODECS = ("UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP", "BROTLI")
_LEAST_PAGE_ROWS = 256
#: Bytes after each buffer, so that a whole word can be moved at any position in it.
_SLACK = 8

# A page's record: its header's fields by their Thrift numbers, 8 + those of the header within
# that, and then what is worked out from them.
_TYPE, _UNPACKED, _STORED, _CRC, _COUNT = 1, 2, 3, 4, 9
_ENCODING, _LEVEL_ENCODING = 10, 11
_ENCODING_2, _LEVEL_BYTES_2, _COMPRESSED_2 = 12, 13, 15
_START, _BODY, _END, _TAKEN, _FIELDS = 16, 17, 18, 19, 20
_ABSENT = -(1 << 40)
_DATA, _DICTIONARY, _DATA_2 = 0, 2, 3
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8
_ALL_ROWS = frozen(np.empty(0, np.int64))


def span_of(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Where a column chunk starts and ends in its file."""
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    return start, start + chunk.total_compressed_size


def can_decode(column: pq.ColumnSchema, type_: pa.DataType) -> bool:
    """Whether the column is flat, and stores the very numbers that Arrow's `type_` holds."""
    types, physical = pa.types, _PHYSICAL.get(column.physical_type)
    if physical is None or column.max_repetition_level or column.max_definition_level > 1:
        return False
    if types.is_signed_integer(type_) or types.is_decimal128(type_):
        return True
    unscaled = types.is_temporal(type_) and getattr(type_, "unit", "") != "s"
    is_number = types.is_integer(type_) or types.is_floating(type_) or unscaled
    return is_number and type_.bit_width == physical.bit_width


def decode(
    source: pa.NativeFile,
    column: pq.ColumnSchema,
    chunk: pq.ColumnChunkMetaData,
    type_: pa.DataType,
    rows: np.ndarray | None,
) -> pa.Array | None:
    """Some ascending rows of a chunk, or all; or None if only Arrow can tell what they are."""
    (start, end), total = span_of(chunk), chunk.num_values
    if chunk.compression not in _CODECS or not 0 < start < end <= source.size() - _SLACK:
        return None
    wanted = _ALL_ROWS if rows is None else frozen(rows.astype(np.int64, copy=False))
    pages = np.empty((total // _LEAST_PAGE_ROWS + 2, _FIELDS), np.int64)
    try:
        source.seek(start)
        stored = frozen(np.frombuffer(source.read_buffer(end - start + _SLACK), np.uint8))
        compressed = chunk.compression != "UNCOMPRESSED"
        pages = pages[: _list_pages(stored, total, wanted, compressed, pages)]
        unpacked = _unpacked(stored, pages, chunk)
    except (OSError, pa.ArrowException):
        return None
    physical, size = _PHYSICAL[column.physical_type], total if rows is None else len(rows)
    width, optional = physical.byte_width, column.max_definition_level > 0
    values, valid = pa.allocate_buffer(size * width + _SLACK), np.empty(size, np.uint8)
    flags, places = np.empty(total + _SLACK, np.uint8), np.empty(max(total, size) + 1, np.uint32)
    out = np.frombuffer(values, np.uint8)
    if _decode(stored, unpacked, pages, wanted, optional, width, flags, places, out, valid) != size:
        return None
    mask = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    if pa.types.is_decimal(type_):
        words = np.empty((size, 2), np.int64)
        words[:, 0] = np.frombuffer(values, f"i{width}", size)
        np.right_shift(words[:, 0], 63, out=words[:, 1])
        return pa.Array.from_buffers(type_, size, [mask, pa.py_buffer(words)])
    array = pa.Array.from_buffers(physical, size, [mask, values])
    return array.view(type_) if type_.byte_width == width else array.cast(type_)


def _unpacked(stored: np.ndarray, pages: np.ndarray, chunk: pq.ColumnChunkMetaData) -> np.ndarray:
    """The bodies of the compressed pages, end to end. Checksums are verified on the way."""
    bodies, codec, room = [], None, chunk.total_uncompressed_size
    for crc, start, body, end, size in pages[:, [_CRC, _START, _BODY, _END, _UNPACKED]].tolist():
        room -= size
        if room < 0 or (crc != _ABSENT and zlib.crc32(stored[start:end].data) != crc % 2**32):
            raise OSError("The page is damaged")
        if size:
            codec = codec or pa.Codec(chunk.compression)
            bodies.append(codec.decompress(stored[body:end], size))
    return np.frombuffer(b"".join([*bodies, bytes(_SLACK)]), np.uint8)


@kernel()
def _varint(word: int) -> tuple[int, int]:
    """The number of at most five bytes that `word` starts with, and its length."""
    number = 0
    for i in range(5):
        number |= (word >> 8 * i & 127) << 7 * i
        if not word >> 8 * i & 128:
            return number, i + 1
    return 0, -_ABSENT


@kernel()
def _list_pages(
    stored: np.ndarray, total: int, rows: np.ndarray, compressed: bool, pages: np.ndarray
) -> int:
    """Fill in the records of the pages that `rows` need, and count them; 0 if any is strange.

    `_TAKEN` counts the wanted rows up to a page's end, `_STORED` becomes its first row, and
    `_UNPACKED` the size of its body once decompressed, or 0 if it is not compressed.
    """
    at = listed = first = taken = 0
    size = len(stored) - _SLACK
    while first < total:
        if listed == len(pages):
            return 0
        page = pages[listed]
        for i in range(_FIELDS):
            page[i] = _ABSENT
        depth = fields = 0  # `fields` is a stack of bytes: the last field's number at each depth
        while depth >= 0:
            if at >= size or depth > 3:
                return 0
            mark = load(stored, at) & 255
            at, kind, fields = at + 1, mark & 15, fields + (mark >> 4)
            number, length = _varint(load(stored, at))
            if mark == 0:
                depth, fields = depth - 1, fields >> 8
            elif mark < 16 or fields & 255 > 15:
                return 0
            elif kind == 12:  # a struct
                depth, fields = depth + 1, fields << 8
            elif kind == 8:  # bytes
                at += length + number
            elif kind == 1 or kind == 2 or kind == 5 or kind == 6:  # true, false, integers
                at += length if kind > 2 else 0
                if depth < 2 and fields & 255 < 8:
                    value = (number >> 1) ^ -(number & 1) if kind > 2 else 2 - kind
                    page[8 * depth + (fields & 255)] = value
            else:
                return 0
        levels, packed, before = 0, compressed, taken
        if page[_TYPE] == _DATA_2:
            levels, packed = page[_LEVEL_BYTES_2], compressed and page[_COMPRESSED_2] != 0
            page[_ENCODING], page[_LEVEL_ENCODING] = page[_ENCODING_2], _RLE
        elif page[_TYPE] != _DATA and page[_TYPE] != _DICTIONARY:
            return 0
        end, count = at + page[_STORED], page[_COUNT]
        if not 0 <= levels <= end - at or end > size or count < 0 or page[_UNPACKED] < levels:
            return 0
        page[_START], page[_BODY], page[_END], page[_STORED] = at, at + levels, end, first
        page[_UNPACKED] = page[_UNPACKED] - levels if packed else 0
        if page[_TYPE] != _DICTIONARY:
            first += count
            while taken < len(rows) and rows[taken] < first:
                taken += 1
            taken = taken if len(rows) else first
        page[_TAKEN], at = taken, end
        listed += page[_TYPE] == _DICTIONARY or taken > before
    return listed if first == total else 0


@kernel()
def _read_flags(data: np.ndarray, at: int, end: int, count: int, flags: np.ndarray) -> int:
    """How many values are not null, or -1. If any is, `flags` tells which are not."""
    done = present = 0
    while done < count:
        if at >= end:
            return -1
        header, length = _varint(load(data, at))
        at, run = at + length, header >> 1
        step = header & 1  # 1 for packed bits, 0 for a run of one level
        size, run = (run, 8 * run) if step else (1, run)
        if at + size > end:
            return -1
        run, level = run if run < count - done else count - done, load(data, at) & 1
        if run == count and level and not step:
            return count
        for i in range((run + 7) // 8):
            bits = load(data, at + i) if step else -level
            bits &= 255 if run - 8 * i >= 8 else (1 << run - 8 * i) - 1
            spread = (bits & 127) * 0x0002040810204081 | bits >> 7 << 56
            store(flags, done + 8 * i, spread & 0x0101010101010101)
            present += count_ones(np.uint64(bits))
        at, done = at + size, done + run
    return present


@kernel()
def _read_codes(data: np.ndarray, at: int, end: int, places: np.ndarray, count: int) -> int:
    """Replace `count` ascending places by the codes there. Returns their bound, or -1."""
    width = load(data, at) & 255
    at, mask, k, first, greatest = at + 1, (1 << (width & 63)) - 1, 0, 0, -1
    while k < count:
        if at >= end or width > 32:
            return -1
        header, length = _varint(load(data, at))
        at, run, step = at + length, header >> 1, width * (header & 1)
        size, run = (run * width, 8 * run) if header & 1 else ((width + 7) // 8, run)
        if at + size > end:
            return -1
        while k < count and places[np.uint64(k)] < first + run:
            bit = (places[np.uint64(k)] - first) * step
            code = load(data, at + (bit >> 3)) >> (bit & 7) & mask
            places[np.uint64(k)], k = code, k + 1
            greatest = code if code > greatest else greatest
        at, first = at + size, first + run
    return greatest + 1


@kernel()
def _decode(
    stored: np.ndarray,
    unpacked: np.ndarray,
    pages: np.ndarray,
    rows: np.ndarray,
    optional: bool,
    width: int,
    flags: np.ndarray,
    places: np.ndarray,
    out: np.ndarray,
    valid: np.ndarray,
) -> int:
    """Fill `out` and `valid` from the listed pages. Returns how many rows were filled."""
    dictionary, dictionary_at, entries = stored, 0, 0
    done = unpacked_at = 0
    for p in range(len(pages)):
        page = pages[p]
        data, at, end = stored, page[_BODY], page[_END]
        count, encoding, taken = page[_COUNT], page[_ENCODING], page[_TAKEN]
        if page[_UNPACKED]:
            data, at, end = unpacked, unpacked_at, unpacked_at + page[_UNPACKED]
            unpacked_at = end
        if page[_TYPE] == _DICTIONARY:
            if at + count * width > end or (encoding != _PLAIN and encoding != _PLAIN_DICTIONARY):
                break
            dictionary, dictionary_at, entries = data, at, count
            continue
        present = count
        if optional:
            levels, start, stop = stored, page[_START], page[_BODY]
            if page[_TYPE] == _DATA:
                levels, start = data, at + 4
                at = stop = start + (load(data, at) & 0xFFFFFFFF)
            if at > end or page[_LEVEL_ENCODING] != _RLE:
                break
            present = _read_flags(levels, start, stop, count, flags)
            if present < 0:
                break

        # The places of the wanted values among those that the page stores, which are not null.
        kept = seen = place = 0
        if len(rows):
            for j in range(done, taken):
                row = rows[j] - page[_STORED]
                if present < count:
                    for i in range(seen, row):
                        place += flags[np.uint64(i)]
                seen, valid[j] = row, flags[row] if present < count else 1
                places[kept] = place if present < count else row
                kept += valid[j]
        else:
            kept = present
            for i in range(count):
                valid[np.uint64(done + i)] = flags[i] if present < count else 1
                places[i] = i
        if encoding in (_RLE_DICTIONARY, _PLAIN_DICTIONARY):
            bound = _read_codes(data, at, end, places, kept)
            if bound < 0 or bound > entries:
                break
            data, at = dictionary, dictionary_at
        elif encoding != _PLAIN or at + present * width > end:
            break
        places[kept] = k = 0
        for j in range(done, taken):
            given: Any = np.int64(valid[np.uint64(j)])
            store(out, j * width, load(data, at + places[np.uint64(k)] * width) & -given)
            k += given
        done = taken
    return done
