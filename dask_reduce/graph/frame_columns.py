"""A Dask frame that only picks columns of a dataset is read as that dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dask_reduce.core.batch import Batch
from dask_reduce.core.columns import is_text, is_untyped
from dask_reduce.graph.dask_frames import FrameSource, dataset_behind
from dask_reduce.graph.dataset import Dataset, Mapped
from dask_reduce.graph.frame_files import FrameFiles, files_of
from dask_reduce.graph.steps import Edit, Step

_ENCODED = pa.dictionary(pa.int32(), pa.large_string())
#: The expression that another only takes columns from, and each column's label there.
_Trace = tuple[Any, dict[Any, Any]]


def frame_dataset(frame: dd.DataFrame) -> Dataset:
    """The frame's rows, with the frame's schema, by the fastest way that gives the same values."""
    computed = FrameSource(frame)
    root, sources = _traced(frame.expr, {})
    dataset = dataset_behind(root) or files_of(root)
    step = dataset and _AsFrame.of(dataset, computed, sources)
    return _Picked(dataset, step, computed) if dataset and step else computed


class _Picked(Mapped):
    def __init__(self, parent: Dataset, step: Step, computed: FrameSource) -> None:
        super().__init__(parent, step)
        self.frame, self.origin = computed.frame, computed.origin
        self.fingerprint = parent.fingerprint and f"{parent.fingerprint}-{computed.fingerprint}"


def _traced(expression: Any, known: dict[str, _Trace]) -> _Trace:
    def trace(operand: Any) -> _Trace:
        if operand._name not in known:  # each assignment can double the ways to an operand
            known[operand._name] = _traced(operand, known)
        return known[operand._name]

    kind, labels = type(expression).__name__, list(expression.columns)
    if kind in ("Projection", "Drop") and expression.frame.ndim == 2:
        root, sources = trace(expression.frame)
        if all(label in sources for label in labels):
            return root, {label: sources[label] for label in labels}
    elif kind in ("ToFrame", "RenameFrame"):
        root, sources = trace(expression.frame)
        if len(sources) == len(set(labels)) == len(labels):
            return root, dict(zip(labels, sources.values(), strict=True))
    elif kind == "Assign" and all(type(v).__name__ == "Projection" for v in expression.vals):
        (root, sources), added = trace(expression.frame), list(map(trace, expression.vals))
        if all(other._name == root._name and len(only) == 1 for other, only in added):
            values = (source for _, only in added for source in only.values())
            return root, sources | dict(zip(expression.keys, values, strict=True))
    return expression, dict(zip(labels, labels, strict=True))


class _AsFrame(Step):
    """Gives columns the names and the types that a frame has for them."""

    def __init__(self, schema: pa.Schema, sources: Mapping[str, str]) -> None:
        self.schema, self.sources = schema, sources
        #: The type that each is cast to, if any.
        self.writes: dict[str, pa.DataType | None] = {}
        #: Dask makes categories of hive keys.
        self.categories: dict[str, pa.Array] = {}

    @classmethod
    def of(
        cls, dataset: Dataset, frame: FrameSource, sources: Mapping[Any, Any]
    ) -> "_AsFrame | None":
        """None if pandas could change the values of a column on their way into the frame."""
        step = cls(frame.schema, {str(label): str(source) for label, source in sources.items()})
        fields = dict(zip(dataset.schema.names, dataset.schema, strict=True))
        keys = dataset.origin.hive_keys if isinstance(dataset, FrameFiles) else ()
        for field, dtype in zip(frame.schema, frame.meta.dtypes, strict=True):
            source = step.sources[field.name]
            if (stored := fields.get(source)) is None:
                return None
            if source in keys:
                if (categories := _key_categories(dataset, source, dtype)) is None:
                    return None
                step.categories[field.name], step.writes[field.name] = categories, stored.type
            elif is_untyped(stored):  # so it has been through this step before
                step.writes[field.name] = None
            elif (wanted := _type_in_frame(stored.type, field)) is None:
                return None
            elif wanted != stored.type or source != field.name or is_untyped(field):
                step.writes[field.name] = wanted
        return step

    def needs(self, wanted: Sequence[str]) -> tuple[list[str], int]:
        return list(dict.fromkeys(self.sources[name] for name in wanted)), 0

    def output(self, schema: pa.Schema) -> pa.Schema:
        return self.schema

    def edit(self, batch: Batch, state: Any) -> Edit:
        def column(name: str) -> pa.Array:
            array, wanted = batch.pop(self.sources[name]), self.writes[name]
            if wanted is None:
                return array
            if name in self.categories:
                categories = self.categories[name]
                codes = pc.index_in(array.cast(wanted).cast(categories.type), categories)
                return pa.DictionaryArray.from_arrays(codes, categories)
            encoded = pa.types.is_dictionary(array.type) and is_text(self.schema.field(name).type)
            return array.cast(_ENCODED if encoded else wanted)

        return Edit(column=column)


def _type_in_frame(stored: pa.DataType, field: pa.Field) -> pa.DataType | None:
    """The type of a stored column once it has been through pandas, if it keeps its values."""
    if isinstance(stored, pa.BaseExtensionType):
        return None
    if pa.types.is_dictionary(stored) or pa.types.is_dictionary(field.type):
        if not (pa.types.is_dictionary(stored) and pa.types.is_dictionary(field.type)):
            return None
        values = pa.large_string() if is_text(stored.value_type) else stored.value_type
        return pa.dictionary(pa.int32(), values, stored.ordered)
    wanted = pa.large_string() if is_text(stored) else stored
    return wanted if is_untyped(field) or wanted == field.type else None


def _key_categories(files: Any, name: str, dtype: Any) -> pa.Array | None:
    """The frame's categories for a hive key, if each file's value is among them."""
    stored = pa.types.is_dictionary(files.schema.field(name).type)  # then the files have it too
    if stored or not isinstance(dtype, pd.CategoricalDtype):
        return None
    categories = pa.array(dtype.categories)
    values = [piece.keys[name] for part in files.parts for piece in part.pieces]
    try:
        found = pc.is_in(pa.array(values).cast(categories.type), categories, skip_nulls=True)
    except pa.ArrowException:
        return None
    return None if found.false_count else categories
