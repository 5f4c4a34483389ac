"""The fitted attributes that an estimator saves in its plan.

An estimator lists them in `_saved`, by their keys in the plan. A subclass lists only those that
it adds::

    _saved = {"mean": array("columns"), "n_samples": Field(int)}

Loading a damaged value raises a built-in error, which `load` reports as a damaged plan.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from dask_reduce.errors import PlanError

#: Keys in the plan, each with its field.
Fields = Mapping[str, "Field"]
_REQUIRED = object()


def _unchanged(value: Any) -> Any:
    return value


@dataclasses.dataclass(frozen=True)
class Field:
    """How one fitted attribute is written to JSON and read back."""

    #: Turns the saved value into the attribute, and raises if the value is damaged.
    load: Callable[[Any], Any] = _unchanged
    #: Turns the attribute into mappings, sequences, numbers and text.
    save: Callable[[Any], Any] = _unchanged
    #: By default the key with a trailing underscore, as scikit-learn names fitted attributes.
    attribute: str | None = None
    #: The saved value to assume if a plan lacks the key. An array is filled with it.
    default: Any = _REQUIRED
    #: Whether the key is left out of the plan when the value is empty.
    omit_empty: bool = False
    #: For an array, the names of its axes. Axes of one name must have the same length, and
    #: "columns" has an entry for each of `columns_`. Only a first axis can bring in a new name.
    shape: tuple[str, ...] = ()


def array(*shape: str, finite: bool = True, default: Any = _REQUIRED) -> Field:
    """An array of floats, with the named axes."""
    convert = np.asarray_chkfinite if finite else np.asarray
    return Field(lambda saved: convert(saved, np.float64), default=default, shape=shape)


def record(dataclass: type) -> Field:
    """A dataclass of plain values."""
    return Field(lambda saved: dataclass(**saved), dataclasses.asdict)


def table(
    index: str, floats: Collection[str] | Callable[[str], bool], tuples: Collection[str] = ()
) -> Field:
    """A frame, saved as a list for each column.

    JSON keeps neither NaN, infinity nor tuples, so the columns that may hold them are named.
    If the names vary from fit to fit, `floats` may be a test of a name.
    """

    def save(frame: pd.DataFrame) -> dict[Any, list[Any]]:
        columns = frame.reset_index().to_dict("list")
        return {name: ["inf" if v == np.inf else v for v in columns[name]] for name in columns}

    def load(saved: Mapping[str, Any]) -> pd.DataFrame:
        frame = pd.DataFrame(dict(saved)).set_index(index)
        names = filter(floats, frame.columns) if callable(floats) else floats
        frame = frame.astype(dict.fromkeys(names, float))
        return frame.assign(**{name: frame[name].map(tuple) for name in tuples})

    return Field(load, save)


def save_fields(estimator: object) -> dict[str, Any]:
    """The "fitted" part of an estimator's plan."""
    state = {}
    for key, field in _fields_of(type(estimator)).items():
        value = getattr(estimator, field.attribute or f"{key}_")
        if not field.omit_empty or len(value):
            state[key] = field.save(value)
    return state


def load_fields(estimator: object, state: Mapping[str, Any], n_columns: int) -> None:
    """Set an estimator's fitted attributes from the "fitted" part of its plan."""
    lengths = {"columns": n_columns}
    for key, field in _fields_of(type(estimator)).items():
        absent = key not in state and field.default is not _REQUIRED
        value = field.load(field.default if absent else state[key])
        if field.shape:
            if not absent:
                lengths.setdefault(field.shape[0], len(value))
            shape = [lengths[axis] for axis in field.shape]
            value = np.full(shape, value) if absent else value.reshape(shape)
        setattr(estimator, field.attribute or f"{key}_", value)


def _fields_of(cls: type) -> Fields:
    """The fields of a class and of its bases, the bases' first."""
    listed = [vars(base)["_saved"] for base in reversed(cls.__mro__) if "_saved" in vars(base)]
    if not listed:
        raise PlanError(
            f"{cls.__name__} does not list its fitted attributes in _saved, so it has no JSON "
            "form. List them, or pickle it."
        )
    return {key: field for fields in listed for key, field in fields.items()}
