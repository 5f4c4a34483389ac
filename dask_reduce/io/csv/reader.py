"""Reading CSV files as Arrow batches, in two passes.

`survey` reads every cell as text, to count the rows and infer each column's type. A `CsvPart` then
converts one file's cells to those types. Blank rows and rows of totals are handled in both passes.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dask_reduce.core.batch import Batch, Request
from dask_reduce.core.dtypes import require
from dask_reduce.errors import SourceError
from dask_reduce.io.csv.dialect import CsvOptions, Dialect, refuse_open_end
from dask_reduce.io.csv.formats import UNNAMED, Spelling
from dask_reduce.io.csv.inference import ColumnSurvey, Place
from dask_reduce.io.listing import File
from dask_reduce.io.parquet import constant_column
from dask_reduce.io.schema import Unified, unify
from dask_reduce.io.stores import resumed

_BLOCK_BYTES = _HELD_BYTES = 1 << 24
_TOTAL = re.compile(
    r"((grand |sub[- ]?)?total[es]?\b.*|totaal|sum|summe|gesamt\w*|average|mean|合计|合計|итого):?",
    re.IGNORECASE,
)
#: More rows than this with such a label, one after another, are data.
_MOST_TOTALS = 3


@dataclass(frozen=True)
class Sheet:
    """A CSV file, and how to read it. A column without a spelling is text."""

    file: File
    dialect: Dialect
    rows: int
    spelling: Mapping[str, Spelling]
    #: For each column that shows it, the value that the option `formats` would have.
    formats: Mapping[str, str]
    #: The formats of a plan, if the files were opened for one.
    fitted: Mapping[str, str]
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
                return spelling.read(cells.column(name), self.sheet.dialect.options.missing)
        text = cells.column(name)
        return _empty_as_null(pc.utf8_ltrim(text, " ")) if self.sheet.dialect.padded else text


def survey(
    files: Sequence[File], options: CsvOptions, fitted: Mapping[str, str]
) -> tuple[list[Sheet], Unified]:
    """Read the files once, to count their rows and find the type of each column.

    `fitted` has the formats of a plan. They decide what `options` leave open.
    """
    dialects = [Dialect.of(file, options) for file in files]
    as_text = [pa.schema(dict.fromkeys(dialect.names, pa.string())) for dialect in dialects]
    unified = unify([file.path for file in files], as_text)
    require(unified.schema, options.formats)
    columns = {name: ColumnSurvey(name, options, fitted.get(name)) for name in unified.schema.names}
    rows, size = [0] * len(files), 0
    held: dict[int, list[pa.RecordBatch]] = defaultdict(list)
    for i, (file, dialect) in enumerate(zip(files, dialects, strict=True)):
        last_cell = None
        for cells in _cells(file, dialect):
            last_cell = cells.columns[-1][-1].as_py()
            place = Place(file.path, rows[i], dialect.delimiter, dialect.worded_row)
            for name, column in zip(dialect.names, cells.columns, strict=True):
                columns[name].add(column, place)
            rows[i], size = rows[i] + cells.num_rows, size + cells.get_total_buffer_size()
            held[i].append(cells)
            if size > _HELD_BYTES:
                held.clear()
        refuse_open_end(file, dialect, last_cell)
    spelling, formats, types = {}, {}, {}
    for name, found in columns.items():
        chosen, format_ = found.reading()
        if format_:
            formats[name] = format_
        if chosen:
            spelling[name], types[name] = chosen, chosen.type
        elif found.filled or not name.startswith(UNNAMED):
            types[name] = pa.string() if found.filled else pa.null()
    sheets = [
        Sheet(file, dialects[i], rows[i], spelling, formats, fitted, held[i])
        for i, file in enumerate(files)
    ]
    return sheets, Unified(pa.schema(types), unified.sources)


def _cells(file: File, dialect: Dialect) -> Iterator[pa.RecordBatch]:
    """The file's rows of data, as text."""
    if not dialect.has_rows:
        return
    batches: Iterable[pa.RecordBatch] = resumed(lambda: _parsed(file, dialect))
    if len(dialect.names) == 1:
        batches = _without_blank_lines(file, dialect, batches)
    elif dialect.options.totals != "keep":
        batches = _without_totals(file, dialect, batches)
    with file.reading("CSV"):
        yield from (cells for cells in batches if cells.num_rows)
    file.check_unchanged()


def _without_blank_lines(
    file: File, dialect: Dialect, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """In one column, pandas writes a null as "". Arrow writes a blank line, which may be no row."""
    blank_rows, seen_blank = dialect.options.blank_rows, False
    for cells in batches:
        text = cells.column(0)
        blank = pc.utf8_is_space(text).fill_null(True)
        rows = blank.false_count
        if blank_rows is None and rows and (seen_blank or blank[:rows].true_count):
            raise SourceError(
                f"{file.path} has one column, and blank lines among its rows. Set the CSV option "
                "blank_rows=keep if they are nulls, or blank_rows=skip to leave them out."
            )
        seen_blank |= blank.true_count > 0
        if blank_rows != "keep":
            text = text.filter(pc.invert(blank))
        yield pa.record_batch([_empty_as_null(text)], cells.schema)


def _without_totals(
    file: File, dialect: Dialect, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Rows with a label such as Total are held back, until a row of data follows them."""
    waiting: list[pa.RecordBatch] = []
    for cells in batches:
        labels = (_total_label(cells, row) for row in reversed(range(cells.num_rows)))
        totals = len([*itertools.takewhile(bool, itertools.islice(labels, _MOST_TOTALS + 1))])
        kept = cells.num_rows - (totals if totals <= _MOST_TOTALS else 0)
        if kept:
            yield from [*waiting, cells[:kept]]
            waiting = []
        if kept < cells.num_rows:
            waiting.append(cells[kept:])
    if waiting and dialect.options.totals is None:
        raise SourceError(
            f"{file.path} ends with a row {_total_label(waiting[0], 0)[:60]!r}, which looks like a "
            "total. Set the CSV option totals=skip to leave it out, or totals=keep if it is data."
        )


def _total_label(cells: pa.RecordBatch, row: int) -> str:
    """The row's first cell if it names a total and digits follow. Otherwise empty."""
    filled = filter(None, (column[row].as_py() for column in cells.columns))
    label = next(filled, "")
    return label if _TOTAL.fullmatch(label.strip()) and re.search(r"\d", "".join(filled)) else ""


def _empty_as_null(text: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(text, ""), None, text)


def _parsed(file: File, dialect: Dialect) -> Iterator[pa.RecordBatch]:
    """With one column, a blank line is given as null and a quoted empty cell as empty text."""
    file.check_unchanged()
    several = len(dialect.names) > 1
    skips_blank = several and dialect.options.blank_rows != "keep"
    with file.unpacked() as source:
        reader = pyarrow.csv.open_csv(
            source,
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=_BLOCK_BYTES,
                skip_rows=dialect.lines_before_data,
                column_names=dialect.names,
                encoding=dialect.options.encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=several,
                invalid_row_handler=lambda row: (
                    "error" if row.text.strip(f'{dialect.delimiter} \t"\x1a') else "skip"
                ),
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(dialect.names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=several,
            ),
        )
        for cells in reader:
            if skips_blank and all(column.null_count for column in cells.columns):
                cells = cells.filter(functools.reduce(pc.or_, map(pc.is_valid, cells.columns)))
            if cells.num_rows:
                yield cells
