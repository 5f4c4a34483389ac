"""CSV files as batches. Types are settled by one read of every cell, not by the first rows."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dask_reduce.core.batch import Batch, Request
from dask_reduce.errors import SourceError
from dask_reduce.io.csv_format import UNNAMED, CsvOptions, Dialect, refuse_open_end
from dask_reduce.io.csv_values import Dated, Number, Spelling, cleaned, spellings
from dask_reduce.io.listing import File
from dask_reduce.io.parquet import constant_column
from dask_reduce.io.retrying import resumed
from dask_reduce.io.schemas import Unified, unify

_BLOCK_BYTES = _HELD_BYTES = 1 << 24


@dataclass(frozen=True)
class Sheet:
    """A CSV file, and how to read it. A column without a spelling is text."""

    file: File
    dialect: Dialect
    rows: int
    spelling: Mapping[str, Spelling]
    #: The cells of a small input, which need not be parsed again.
    cells: Sequence[pa.RecordBatch] = ()


@dataclass(frozen=True)
class CsvPart:
    sheet: Sheet
    keys: Mapping[str, pa.Scalar]
    schema: pa.Schema

    @property
    def rows(self) -> int:
        return self.sheet.rows

    def read(self, request: Request) -> Iterator[Batch]:
        self.sheet.file.check_unchanged()
        for cells in self.sheet.cells or _cells(self.sheet.file, self.sheet.dialect):
            yield Batch(self.schema, cells.num_rows, functools.partial(self._column, cells))

    def _column(self, cells: pa.RecordBatch, name: str) -> pa.Array:
        field = self.schema.field(name)
        if name not in self.sheet.dialect.names or pa.types.is_null(field.type):
            return constant_column(self.keys, field, cells.num_rows)
        if spelling := self.sheet.spelling.get(name):
            with self.sheet.file.reading("CSV"):
                return spelling.read(cells.column(name))
        text = cells.column(name)
        if not self.sheet.dialect.padded:
            return text
        text = pc.utf8_ltrim(text, " ")
        return pc.if_else(pc.equal(text, ""), None, text)


def survey(files: Sequence[File], options: CsvOptions) -> tuple[list[Sheet], Unified]:
    """Read the files once, to count their rows and find the type of each column."""
    dialects = [Dialect.of(file, options) for file in files]
    as_text = [pa.schema(dict.fromkeys(dialect.names, pa.string())) for dialect in dialects]
    unified = unify([file.path for file in files], as_text)
    fitting: dict[str, list[Spelling]] = {}
    examples: dict[str, str] = {}
    filled: set[str] = set()
    marked: set[str] = set()
    rows, size = [0] * len(files), 0
    held: list[list[pa.RecordBatch]] = [[] for _ in files]
    for i, (file, dialect) in enumerate(zip(files, dialects, strict=True)):
        last_cell = None
        for cells in _cells(file, dialect):
            last_cell = cells.columns[-1][-1].as_py()
            rows[i], size = rows[i] + cells.num_rows, size + cells.get_total_buffer_size()
            held[i] += [cells] * (size <= _HELD_BYTES)
            for name, column in zip(dialect.names, cells.columns, strict=True):
                if column.null_count == len(column) or fitting.get(name) == []:
                    continue
                filled.add(name)
                if not options.as_text and len(values := cleaned(column.unique()).drop_null()):
                    known = fitting.get(name) or spellings(options.date_format)
                    fitting[name] = _still_fitting(known, values)
                    if name not in marked and pc.match_substring_regex(values, "[.,]").true_count:
                        marked.add(name)
                    examples.setdefault(name, f"{values[0].as_py()!r} in {file.path}")
        refuse_open_end(file, dialect, last_cell)
    chosen = _choose(fitting, marked, examples, options, dialects[0].delimiter)
    schema = pa.schema(
        (
            name,
            chosen[name].type if name in chosen else pa.string() if name in filled else pa.null(),
        )
        for name in unified.schema.names
        if name in filled or not name.startswith(UNNAMED)
    )
    sheets = [
        Sheet(file, dialects[i], rows[i], chosen, held[i] if size <= _HELD_BYTES else ())
        for i, file in enumerate(files)
    ]
    return sheets, Unified(schema, unified.sources)


def _still_fitting(known: list[Spelling], values: pa.Array) -> list[Spelling]:
    first = values[0].as_py()
    # Trying dozens of date formats on each column of a wide file would take seconds.
    like_a_date = sum(first.count(mark) for mark in "/.- ") >= 2 or len(known) < 20
    return [s for s in known if (like_a_date or not isinstance(s, Dated)) and s.fits(values)]


def _choose(
    fitting: Mapping[str, list[Spelling]],
    marked: set[str],
    examples: Mapping[str, str],
    options: CsvOptions,
    delimiter: str,
) -> dict[str, Spelling]:
    """One spelling for each column. Where 1,234 or 01/02/2024 is unclear, clear columns decide."""
    readings = {name: _readings(known, name in marked) for name, known in fitting.items() if known}
    clear = {reading for rivals in readings.values() if len(rivals) == 1 for reading in rivals}
    if options.decimal or (delimiter == "," and "," not in clear):
        clear = clear - {".", ","} | {options.decimal or "."}
    chosen = {}
    for name, rivals in readings.items():
        left = list(rivals if len(rivals) == 1 else rivals.keys() & clear)
        if len(left) != 1:
            option = "decimal" if "." in rivals else "date_format"
            raise SourceError(
                f"Column {name!r} can be read in two ways (see {examples[name]}). "
                f"Set the CSV option {option} to {' or '.join(map(repr, rivals))}."
            )
        chosen[name] = rivals[left[0]]
    return chosen


def _readings(known: Sequence[Spelling], marked: bool) -> dict[str, Spelling]:
    """The spellings that would give different values, by their decimal mark or date format.

    Unless some cell is `marked` with a point or a comma, both marks give the same numbers.
    """
    readings: dict[str, Spelling] = {}
    for spelling in known:
        if marked and isinstance(spelling, Number) and isinstance(known[0], Number):
            readings.setdefault(spelling.mark, spelling)
        elif isinstance(spelling, Dated) and isinstance(known[0], Dated):
            # May is both a short and a long month name.
            readings.setdefault(spelling.format.replace("%B", "%b"), spelling)
    return readings or {"": known[0]}


def _cells(file: File, dialect: Dialect) -> Iterator[pa.RecordBatch]:
    """The file's rows as text, without the rows that hold nothing."""
    if not dialect.has_rows:
        return
    with file.reading("CSV"):
        yield from resumed(lambda: _parsed(file, dialect))
    file.check_unchanged()


def _parsed(file: File, dialect: Dialect) -> Iterator[pa.RecordBatch]:
    file.check_unchanged()
    with file.unpacked() as source:
        reader = pyarrow.csv.open_csv(
            source,
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=_BLOCK_BYTES,
                skip_rows=dialect.lines_before_data,
                column_names=dialect.names,
                encoding=dialect.encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: (
                    "error" if row.text.strip(f'{dialect.delimiter} \t"\x1a') else "skip"
                ),
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(dialect.names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        for cells in reader:
            if all(column.null_count for column in cells.columns):
                cells = cells.filter(functools.reduce(pc.or_, map(pc.is_valid, cells.columns)))
            if cells.num_rows:
                yield cells
