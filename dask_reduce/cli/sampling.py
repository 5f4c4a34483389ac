"""Each method of the `sample` command, with its options as the library's arguments."""

import csv
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa

import dask_reduce as dr
from dask_reduce.core.dtypes import require
from dask_reduce.core.literals import array_of
from dask_reduce.core.params import one_of
from dask_reduce.engine.dataset import Dataset
from dask_reduce.engine.write import write_folders
from dask_reduce.errors import ParameterError
from dask_reduce.io.output import Output

_CONDITION = re.compile(r"\s*(.+?)\s*(==|!=|<=|>=|=|<|>)\s*(.*?)\s*")
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 50_000


@dataclass(frozen=True)
class Sampler:
    lake: Dataset
    #: The options that were given, by their parameters' names.
    given: dict[str, Any]
    seed: int
    overwrite: bool

    def run(self, method: str) -> tuple[dict[str, Any], pd.DataFrame | None]:
        """Facts about the sample, and a table if the method has one."""
        if "output" in self.given and "target" in self.given:
            # A folder that cannot be used is better refused before the training than after.
            Output(self.given["output"], self.overwrite, self.lake.origin.paths)
        facts, table = getattr(self, f"_{method}")()
        return {"method": method, "input_rows": self.lake.num_rows, **facts}, table

    def _options(self, *names: str, **renamed: str) -> dict[str, Any]:
        """The given ones among some options, under the library's names."""
        wanted = dict(zip(names, names, strict=True)) | renamed
        return {ours: self.given[flag] for ours, flag in wanted.items() if flag in self.given}

    def _drawing(self, *names: str, **renamed: str) -> dict[str, Any]:
        return {"random_state": self.seed, **self._options("key", *names, **renamed)}

    def _written(self, table: Dataset) -> dict[str, Any]:
        if (output := self.given.get("output")) is None:
            return {}
        written = dr.write_parquet(table, output, self.overwrite)
        return {**dataclasses.asdict(written), "output": output}

    def _require_size(self) -> None:
        if ("rows" in self.given) == ("frac" in self.given):
            raise ParameterError("Give the sample's size as either --rows or --frac.")

    def _random(self) -> tuple[dict[str, Any], None]:
        self._require_size()
        options = self._drawing("frac", "replace", "weights", "output_weight", n="rows")
        return self._written(dr.random_sample(self.lake, **options)), None

    def _systematic(self) -> tuple[dict[str, Any], None]:
        options = self._options("step", "start", "weights", "output_weight")
        return self._written(dr.systematic_sample(self.lake, **options)), None

    def _stratified(self) -> tuple[dict[str, Any], None]:
        names = "by", "frac", "allocation", "variable", "min_per_stratum"
        options = self._drawing(*names, "weights", "output_weight", n="rows")
        options["bins"] = bins = self._bins()
        if "count" not in self.given:
            self._require_size()
        elif "allocation" in self.given:
            raise ParameterError("--count is an allocation of its own. Leave out --allocation.")
        else:
            options["allocation"] = self._counts(binned=bins or ())
        return self._written(dr.stratified_sample(self.lake, **options)), None

    def _inverse(self) -> tuple[dict[str, Any], pd.DataFrame]:
        if {*self._options("by", "count", "where", "rows")} not in (
            {"by", "count"},
            {"where", "rows"},
        ):
            raise ParameterError("Give either --by and --count, or --where and --rows.")
        goal = self._options("by", n="rows")
        if "where" in self.given:
            goal["where"] = [*map(self._condition, self.given["where"])]
        else:
            goal["counts"] = self._counts()
        drawn = dr.inverse_sample(self.lake, **goal, **self._drawing("weights", "output_weight"))
        return self._written(drawn), dr.estimate_share(drawn, **goal)

    def _split(self) -> tuple[dict[str, Any], None]:
        options = self._drawing("group", stratify="by") | self._test_size()
        train, test = dr.train_test_split(self.lake, bins=self._bins(), **options)
        output = self.given["output"]
        written = write_folders({"train": train, "test": test}, output, self.overwrite)
        rows = {f"{name}_rows": part.rows for name, part in written.items()}
        return {**rows, "output": output}, None

    def _incremental(self) -> tuple[dict[str, Any], pd.DataFrame]:
        options = self._drawing("target", "scoring", "start", columns="column", max_rows="rows")
        found = dr.incremental_sample(
            self.lake, estimator=self._model(), **options, **self._test_size()
        )
        facts = {"chosen_rows": found.n_rows, "converged": found.converged, "score": found.score}
        facts["held_out_rows"] = found.n_held_out
        return facts | self._written(found.sample), found.curve

    def _average(self) -> tuple[dict[str, Any], None]:
        target = self.given["target"]
        share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / max(1, self.lake.num_rows or 0))
        split: Any = {"test_size": share} | self._test_size() | self._drawing()
        train, test = dr.train_test_split(self.lake, **split)
        options = self._drawing("combine", n_samples="samples", n_rows="rows", columns="column")
        model = dr.AverageSampler(self._model(), **options).fit(train, target)
        predicted = model.predict(self.lake, self.given.get("keep"))
        facts: dict[str, Any] = {"samples": len(model.estimators_), "rows_in_each": model.n_rows_}
        facts["held_out_score"] = model.score(test, target)
        return facts | self._written(predicted), None

    def _model(self) -> Any:
        from dask_reduce.models.scikit_learn import (
            MODELS,
            model_for,  # slow to import
        )

        name = one_of("--model", self.given.get("model", "boosting"), MODELS)
        return model_for(name, self.lake, self.given["target"])

    def _test_size(self) -> dict[str, Any]:
        if (size := self.given.get("test_size")) is None:
            return {}
        return {"test_size": int(size) if size.is_integer() else size}

    def _bins(self) -> dict[str, Any] | None:
        bins = {}
        for text in self.given.get("bins", ()):
            name, _, wanted = text.rpartition("=")
            if not name and len(self.given.get("by", ())) != 1:
                raise ParameterError("Say which --by column to bin, as --bins COLUMN=N.")
            name = name or self.given["by"][0]
            cuts = (self._cut(name, cut) for cut in wanted.split(",") if cut)
            bins[name] = int(wanted) if wanted.isdecimal() else [*cuts]
        return bins or None

    def _cut(self, name: str, text: str) -> Any:
        """Integers and times stay exact."""
        type_ = self._type(name)
        if pa.types.is_temporal(type_):
            return _value(text, type_)
        return int(text) if text.removeprefix("-").isdecimal() else _value(text, pa.float64())

    def _counts(self, binned: Any = ()) -> dict[Any, int]:
        types = [pa.int64() if name in binned else self._type(name) for name in self.given["by"]]
        counts = {}
        for text in self.given["count"]:
            stratum, equals, count = text.rpartition("=")
            texts: Sequence[str] = [stratum] if len(types) == 1 else next(csv.reader([stratum]), [])
            if not (equals and count.isdecimal() and len(texts) == len(types)):
                raise ParameterError(
                    f"--count takes VALUE=N, with a value for each --by column, not {text!r}."
                )
            values = tuple(
                _value(t, type_) if t else None for t, type_ in zip(texts, types, strict=True)
            )
            counts[values if len(values) > 1 else values[0]] = int(count)
        return counts

    def _condition(self, text: str) -> tuple[str, str, Any]:
        if not (match := _CONDITION.fullmatch(text)):
            raise ParameterError(f"--where takes a column, a comparison and a value, not {text!r}.")
        name, comparison, value = match.groups()
        return name, comparison, value

    def _type(self, name: str) -> pa.DataType:
        require(self.lake.schema, name)
        type_ = self.lake.schema.field(name).type
        return getattr(type_, "value_type", type_)


def _value(text: str, type_: pa.DataType) -> Any:
    try:
        return array_of([text], type_)[0].as_py()
    except ValueError as error:
        raise ParameterError(f"{text!r} is not a value of its column's type, {type_}.") from error
