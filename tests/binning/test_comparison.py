import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import mutual_info_score
from support import BINNERS, by_groups, mixed_frame, partitioned, write_lake

import dask_reduce as dr
from dask_reduce.io.parquet import ParquetPart

NAMES = ["x", "y", "n"]


@pytest.mark.parametrize("parts", [1, 4])
def test_the_figures_equal_those_of_each_binner_alone(parts):
    frame = mixed_frame().round(1)
    table = dr.compare_binners(partitioned(frame, parts), BINNERS, "label", NAMES)

    def information(data):
        known = (data[[name, "label"]].dropna() for name in NAMES)
        return sum(
            len(f) * mutual_info_score(pd.factorize(f.iloc[:, 0])[0], f["label"]) for f in known
        )

    for binner, row in zip(BINNERS, table.itertuples(), strict=True):
        alone = clone(binner).set_params(columns=NAMES, output="code").fit(frame, "label")
        codes = alone.transform(frame)
        np.testing.assert_equal(row.binner.cuts_, alone.cuts_)
        assert row.intervals == sum(len(cuts) + 1 for cuts in alone.cuts_.values())
        within = [frame[n] - frame[n].groupby(codes[n]).transform("mean") for n in NAMES]
        assert row.variance_lost == pytest.approx(
            np.mean([w.var() / frame[w.name].var() for w in within])
        )
        assert row.information_lost == pytest.approx(1 - information(codes) / information(frame))
        found = by_groups(codes[[*NAMES, "label"]], "label")
        assert (row.inconsistency, row.singletons) == (found.inconsistency, found.singletons)
        assert row.seconds > 0


def test_the_binners_share_their_reads(tmp_path, monkeypatch):
    lake, reads, read = write_lake(tmp_path, mixed_frame(), 1), [], ParquetPart.read
    monkeypatch.setattr(ParquetPart, "read", lambda *args: reads.append(1) or read(*args))
    binners = [dr.EqualWidthBinner(), dr.KMeansBinner(), dr.MDLPBinner(), dr.CAIMBinner()]
    dr.compare_binners(lake, binners, "label")
    assert len(reads) == 3


def test_without_a_target_and_with_an_array():
    frame = mixed_frame()
    table = dr.compare_binners(frame, {"few": dr.KMeansBinner(2), "many": dr.KMeansBinner(9)})
    assert list(table) == ["intervals", "variance_lost", "seconds", "binner"]
    assert table["variance_lost"]["many"] < table["variance_lost"]["few"]
    array = frame[NAMES].to_numpy()
    (fitted,) = dr.compare_binners(array, [dr.MDLPBinner()], frame["label"])["binner"]
    expected = dr.MDLPBinner().fit_transform(array, frame["label"])
    np.testing.assert_array_equal(fitted.transform(array), expected)
    with pytest.raises(dr.ParameterError, match="must agree"):
        dr.compare_binners(frame, [dr.KMeansBinner(), dr.QuantileBinner(special=0)])


def test_binners_that_print_alike_each_get_a_row():
    binners = [dr.FixedBinner(list(range(size))) for size in (200, 300)]
    table = dr.compare_binners(mixed_frame(), binners, columns=["x"])
    assert table["intervals"].tolist() == [201, 301]
