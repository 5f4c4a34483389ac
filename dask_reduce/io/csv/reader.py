"""Reading CSV files as Arrow batches, in two passes.

`infer_csv_schema` reads every cell as text, to count the rows and infer each column's type. A
`CsvPart` then converts one file's cells to those types. Both passes drop blank rows and trailing
totals alike.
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

from dask_reduce.core.batch import Batch, ReadRequest
from dask_reduce.core.dtypes import require_columns
from dask_reduce.errors import SourceError
from dask_reduce.io.csv.dialect import CsvDialect, CsvOptions, refuse_unclosed_quote
from dask_reduce.io.csv.formats import UNNAMED_PREFIX, CellParser
from dask_reduce.io.csv.inference import ColumnInference, RowLocation
from dask_reduce.io.listing import File
from dask_reduce.io.parquet import constant_column
from dask_reduce.io.schema import UnifiedSchema, unify
from dask_reduce.io.stores import iter_with_retries

_BLOCK_BYTES = 1 << 24
#: An input up to this size keeps its cells in memory between the two passes.
_MAX_CACHED_BYTES = 1 << 24
_TOTAL = re.compile(
    r"((grand |sub[- ]?)?total[es]?\b.*|totaal|sum|summe|gesamt\w*|average|mean|合计|合計|итого):?",
    re.IGNORECASE,
)
#: More consecutive rows than this with a label such as Total are taken for data.
_MAX_TOTAL_ROWS = 3


def infer_csv_schema(
    files: Sequence[File], options: CsvOptions, fitted: Mapping[str, str]
) -> tuple[list["CsvTable"], UnifiedSchema]:
    """Read the files once, to count their rows and infer the type of each column.

    `fitted` holds the column formats of a saved plan, which apply where `options` give none.
    """
    dialects = [CsvDialect.detect(file, options) for file in files]
    as_text = [pa.schema(dict.fromkeys(dialect.names, pa.string())) for dialect in dialects]
    unified = unify([file.path for file in files], as_text)
    require_columns(unified.schema, options.formats)
    columns = {
        name: ColumnInference(name, options, fitted.get(name)) for name in unified.schema.names
    }
    rows, size = [0] * len(files), 0
    cached: dict[int, list[pa.RecordBatch]] = defaultdict(list)
    for i, (file, dialect) in enumerate(zip(files, dialects, strict=True)):
        last_cell = None
        for cells in _read_cells(file, dialect):
            last_cell = cells.columns[-1][-1].as_py()
            location = RowLocation(file.path, rows[i], dialect.delimiter, dialect.possible_header)
            for name, column in zip(dialect.names, cells.columns, strict=True):
                columns[name].add(column, location)
            rows[i], size = rows[i] + cells.num_rows, size + cells.get_total_buffer_size()
            cached[i].append(cells)
            if size > _MAX_CACHED_BYTES:
                cached.clear()
        refuse_unclosed_quote(file, dialect, last_cell)
    parsers, formats, types = {}, {}, {}
    for name, inference in columns.items():
        best, format_ = inference.choose_parser()
        if format_:
            formats[name] = format_
        if best:
            parsers[name], types[name] = best, best.type
        elif inference.filled or not name.startswith(UNNAMED_PREFIX):
            types[name] = pa.string() if inference.filled else pa.null()
    csv_tables = [
        CsvTable(file, dialects[i], rows[i], parsers, formats, fitted, cached[i])
        for i, file in enumerate(files)
    ]
    return csv_tables, UnifiedSchema(pa.schema(types), unified.sources)


@dataclass(frozen=True)
class CsvTable:
    """One CSV file with its dialect, its row count and its columns' parsers."""

    file: File
    dialect: CsvDialect
    rows: int
    #: The parser of each column that is not text.
    cell_parsers: Mapping[str, CellParser]
    #: Each column's format where the cells determine it, as the option `formats` would give it.
    formats: Mapping[str, str]
    #: The formats of a plan, if the files were opened for one.
    fitted: Mapping[str, str]
    #: The cells of a small input, which need not be parsed again.
    cells: Sequence[pa.RecordBatch] = ()


@dataclass(frozen=True)
class CsvPart:
    """A `layout.Part` that consists of one whole CSV file."""

    csv_table: CsvTable
    keys: Mapping[str, pa.Scalar]
    schema: pa.Schema

    @property
    def rows(self) -> int:
        return self.csv_table.rows

    def read(self, request: ReadRequest) -> Iterator[Batch]:
        self.csv_table.file.check_unchanged()
        for cells in self.csv_table.cells or _read_cells(
            self.csv_table.file, self.csv_table.dialect
        ):
            yield Batch(self.schema, cells.num_rows, functools.partial(self._column, cells))

    def _column(self, cells: pa.RecordBatch, name: str) -> pa.Array:
        field = self.schema.field(name)
        if name not in self.csv_table.dialect.names or pa.types.is_null(field.type):
            return constant_column(self.keys, field, cells.num_rows)
        if parser := self.csv_table.cell_parsers.get(name):
            with self.csv_table.file.reading("CSV"):
                return parser.read(cells.column(name), self.csv_table.dialect.options.missing)
        text = cells.column(name)
        return _empty_as_null(pc.utf8_ltrim(text, " ")) if self.csv_table.dialect.padded else text


def _read_cells(file: File, dialect: CsvDialect) -> Iterator[pa.RecordBatch]:
    """Yield the file's data rows, with every column as text."""
    if not dialect.has_rows:
        return
    batches: Iterable[pa.RecordBatch] = iter_with_retries(lambda: _parse_file(file, dialect))
    if len(dialect.names) == 1:
        batches = _without_blank_lines(file, dialect, batches)
    elif dialect.options.totals != "keep":
        batches = _without_totals(file, dialect, batches)
    with file.reading("CSV"):
        yield from (cells for cells in batches if cells.num_rows)
    file.check_unchanged()


def _without_blank_lines(
    file: File, dialect: CsvDialect, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Apply the option `blank_rows` to a file of one column.

    A blank line is ambiguous there. Arrow writes a null as a blank line, whereas pandas writes "".
    """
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
    file: File, dialect: CsvDialect, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Drop trailing rows with a label such as Total, or raise if the option `totals` is unset.

    Such rows are buffered, and are yielded after all if a row of data follows them.
    """
    pending: list[pa.RecordBatch] = []
    for cells in batches:
        labels = (_total_label(cells, row) for row in reversed(range(cells.num_rows)))
        totals = len([*itertools.takewhile(bool, itertools.islice(labels, _MAX_TOTAL_ROWS + 1))])
        kept = cells.num_rows - (totals if totals <= _MAX_TOTAL_ROWS else 0)
        if kept:
            yield from [*pending, cells[:kept]]
            pending = []
        if kept < cells.num_rows:
            pending.append(cells[kept:])
    if pending and dialect.options.totals is None:
        raise SourceError(
            f"{file.path} ends with a row {_total_label(pending[0], 0)[:60]!r}, which looks like a "
            "total. Set the CSV option totals=skip to leave it out, or totals=keep if it is data."
        )


def _total_label(cells: pa.RecordBatch, row: int) -> str:
    """Return the row's first filled cell if it names a total and digits follow, or else ""."""
    filled = filter(None, (column[row].as_py() for column in cells.columns))
    label = next(filled, "")
    return label if _TOTAL.fullmatch(label.strip()) and re.search(r"\d", "".join(filled)) else ""


def _empty_as_null(text: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(text, ""), None, text)


def _parse_file(file: File, dialect: CsvDialect) -> Iterator[pa.RecordBatch]:
    """Parse the file as text. In a single column, a blank line is null and `""` is empty text."""
    file.check_unchanged()
    is_multicolumn = len(dialect.names) > 1
    skips_blank = is_multicolumn and dialect.options.blank_rows != "keep"
    with file.open_decompressed() as source:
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
                ignore_empty_lines=is_multicolumn,
                invalid_row_handler=lambda row: (
                    "error" if row.text.strip(f'{dialect.delimiter} \t"\x1a') else "skip"
                ),
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(dialect.names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=is_multicolumn,
            ),
        )
        for cells in reader:
            if skips_blank and all(column.null_count for column in cells.columns):
                cells = cells.filter(functools.reduce(pc.or_, map(pc.is_valid, cells.columns)))
            if cells.num_rows:
                yield cells
