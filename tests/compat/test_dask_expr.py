"""Dask's expressions are still understood, and results and safeguards hold when they are not."""

import sys

import dask
import dask.dataframe as dd
import pandas as pd
import pytest
from dask.dataframe.dask_expr._expr import Expr
from dask.dataframe.dask_expr.io import parquet
from support import write_lake

import dask_reduce as dr
from dask_reduce._compat import dask_expr

ROWS = pd.DataFrame({"row": range(12), "x": range(0, 24, 2)})


@pytest.fixture
def frame(tmp_path):
    with dask.config.set(scheduler="sync"):
        yield dd.read_parquet(write_lake(tmp_path / "lake", ROWS, 2))


def test_the_expressions_are_understood(frame, tmp_path):
    picked = frame.assign(z=frame["x"]).drop(columns="row").rename(columns={"z": "y"})
    root, sources = dask_expr.trace_columns(picked["y"].to_frame())
    assert sources == {"y": "x"}
    read = dask_expr.parquet_read(root)
    assert read.partitions == [[(str(path), None)] for path in sorted(tmp_path.glob("lake/*"))]
    assert not read.has_index
    assert dask_expr.frame_inputs(picked, range) == ([], [str(tmp_path / "lake")])
    assert dask_expr.has_stable_order(dd.from_pandas(ROWS, 2)[["x"]] + 1)
    assert not dask_expr.has_stable_order(frame)
    assert [name for name in dask_expr._DETERMINISTIC if not _is_expression(name)] == []


def _is_expression(name, base=Expr):
    return base.__name__ == name or any(_is_expression(name, sub) for sub in base.__subclasses__())


def hide(monkeypatch, owner, name):
    """Make an attribute fail for this package alone, as if Dask had renamed it throughout."""
    original = next(vars(base)[name] for base in owner.__mro__ if name in vars(base))

    def get(self):
        if sys._getframe(1).f_globals["__name__"].startswith("dask_reduce"):
            raise LookupError(name)  # Dask's `__getattr__` would retry after an AttributeError
        return original.__get__(self, type(self))

    monkeypatch.setattr(owner, name, property(get), raising=False)


CHANGES = {
    "plan": lambda patch: hide(patch, parquet.ReadParquetFSSpec, "_plan"),
    "dataset info": lambda patch: hide(patch, parquet.ReadParquetFSSpec, "_dataset_info"),
    "expr": lambda patch: hide(patch, dd.DataFrame, "expr"),
    "base class": lambda patch: (
        patch.delattr(parquet, "ReadParquet"),
        hide(patch, parquet.ReadParquetFSSpec, "_plan"),
    ),
    "new parameter": lambda patch: patch.setattr(
        dask_expr, "_READ_PARAMETERS", dask_expr._READ_PARAMETERS - {"blocksize"}
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_dask_reads_the_files_and_they_stay_protected(frame, tmp_path, monkeypatch, change):
    CHANGES[change](monkeypatch)
    assert dask_expr.parquet_read(dask_expr.trace_columns(frame)[0]) is None
    sample = dr.systematic_sample(frame, 3)
    assert sample.compute()["x"].tolist() == ROWS["x"][::3].tolist()
    for data in (frame, sample):
        with pytest.raises(dr.OutputError, match="input"):
            dr.write_parquet(data, tmp_path / "lake", overwrite=True)


def test_an_unknown_expression_has_its_row_order_checked(monkeypatch):
    hide(monkeypatch, dd.DataFrame, "expr")
    assert not dr.read(dd.from_pandas(ROWS, 2)).stable_order
