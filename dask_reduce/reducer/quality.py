"""`Quality`: what a reduction cost, against a model trained on the whole input."""

import dataclasses
import html
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import pandas as pd
from rich import filesize

from dask_reduce.models.metrics import Metric, Score
from dask_reduce.terminal import printable

_MAX_NAMED = 10
_CAPS = {"baseline_rows": "your baseline_rows", "memory": "all that one worker's memory holds"}

#: A row of `Quality.frontier`, and the names of its fields.
FrontierPoint = tuple[str, int, int, int, float, float, float, bool, bool]
_FRONTIER = ["curve", "rows", "features", "bytes", "loss", "low", "high", "passes", "chosen"]


def _amount(loss: float, relative: bool) -> str:
    return f"{loss:z.2%}" if relative else f"{loss:z.4f}"


@dataclass(frozen=True)
class Check:
    """One learner's score on the whole input and on the reduced table, and the loss between."""

    learner: str
    metric: str
    #: "all", or a subgroup such as "city = Oslo".
    rows: str
    before: float
    after: float
    #: `low` and `high` bound the loss's 95% interval. If `relative`, these three and `allowed` are
    #: shares of `before`.
    loss: float
    low: float
    high: float
    allowed: float
    relative: bool

    @classmethod
    def from_scores(
        cls,
        learner: str,
        metric: Metric,
        subgroup: str | None,
        allowed: float,
        before: Score,
        after: Score,
        loss: Score | None = None,
    ) -> Self:
        """Build a check from two scores. `loss` defaults to the metric's own loss between them."""
        loss = loss or metric.loss(before, after)
        scores = before.value, after.value, loss.value, *loss.interval
        return cls(learner, metric.name, subgroup or "all", *scores, allowed, metric.relative)

    @property
    def loss_text(self) -> str:
        loss, low, high = (
            _amount(each, self.relative) for each in (self.loss, self.low, self.high)
        )
        return f"{loss} (95% interval {low} to {high})"

    @property
    def allowed_text(self) -> str:
        return f"{100 * self.allowed:g}%" if self.relative else f"{self.allowed:g}"

    @property
    def subject(self) -> str:
        where = "" if self.rows == "all" else f" where {self.rows}"
        return f"{self.metric} of {self.learner}{where}"


@dataclass(frozen=True, repr=False)
class Quality:
    """What a reduction cost: the verdict and the measured loss, as `Reducer.quality_`.

    Attributes
    ----------
    verdict : str
        "within": the 95% interval of every limit's loss is within that limit. "missed": a loss is
        beyond its limit. "undecided": neither, for the reason in `why`.
    metric : str
        The metric's name. Without a target it is "variance explained".
    relative : bool
        Whether `loss` and `max_loss` are shares of the baseline's score, and not differences.
    baseline, loss : float
        The score of a model on all rows and raw columns, and how much worse a model on the reduced
        table is. NaN where nothing was measured.
    interval : tuple of float
        A 95% interval for `loss`. It covers the sampling error of the scored rows, but not the
        randomness of training.
    checks : pandas.DataFrame
        The same for every limit: each learner, metric and subgroup that must hold.
    comparison : pandas.DataFrame
        Before and after: other metrics, calibration, a linear model, the worst subgroup, the
        training time and the model's size. A loaded plan lacks the times.
    decidable_loss : float
        For an undecided verdict, a `max_loss` that these rows could decide; NaN if there is none.
    capped : str
        "baseline_rows" or "memory" if the baseline was kept from all of the `input_rows`.
    charged : float
        The estimated gain from the rows that the baseline lacks. A sample's `loss` includes it.
    fell_back : bool
        Whether the output is not the table that was tested, because that one was not proven.
    stopped : str
        "time_budget" or "interrupt" if the search was cut short.
    settings : tuple of str
        The lossy arguments that were given, and so were not searched.
    baseline_rows, validation_rows, test_rows : int
        The rows that the baseline trained on, that guided the search, and that `loss` is from.
    holdout : str
        How rows were held out.
    rising : bool or None
        Whether the baseline scored clearly better than with a quarter of its rows, if known.
    near_perfect : bool
        Whether a few columns predict the target so well that leakage is likely.
    leaks : tuple of str
        Those columns.
    unread : tuple
        The columns that no model could read, which are kept, each with about its bytes.
    errors : pandas.DataFrame
        Without a target, for each changed column on all rows: the share of its variance that is
        lost, and its worst error.
    steps, costs, learning_curve : pandas.DataFrame
        On the validation rows: estimates of the loss from each step and from each dropped column,
        and the raw columns' score by training rows.
    frontier : pandas.DataFrame
        Size against loss, for each table that the search tried (`curve` is "search") and for
        samples of all raw columns ("sample"). `bytes` is an estimate. `loss`, with its 95% interval
        from `low` to `high`, is from the validation rows, which guided the search. `passes` says
        whether every limit held there with the search's margin, and `chosen` marks the output.

    See Also
    --------
    Reducer : Measures this, and has an example.
    verify : Measures the loss again on new rows.
    """

    verdict: str
    metric: str
    max_loss: float
    #: Empty if there was no target.
    learner: str
    holdout: str
    baseline_rows: int
    validation_rows: int
    test_rows: int
    settings: tuple[str, ...] = ()
    why: str = ""
    baseline: float = math.nan
    loss: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    fell_back: bool = False
    rising: bool | None = None
    near_perfect: bool = False
    leaks: tuple[str, ...] = ()
    step_losses: tuple[tuple[str, float], ...] = ()
    curve: tuple[tuple[int, float], ...] = ()
    relative: bool = False
    input_rows: int = 0
    capped: str = ""
    charged: float = 0.0
    decidable_loss: float = math.nan
    stopped: str = ""
    limits: tuple[Check, ...] = ()
    measures: tuple[tuple[str, float, float], ...] = ()
    linear: Check | None = None
    worst_subgroup: Check | None = None
    column_costs: tuple[tuple[str, float], ...] = ()
    column_errors: tuple[tuple[str, float, float], ...] = ()
    unread: tuple[tuple[str, int], ...] = ()
    remarks: tuple[str, ...] = ()
    #: Of the baseline and of the model on the reduced table: leaves or coefficients, and seconds.
    model_sizes: tuple[int, ...] = ()
    training_seconds: tuple[float, ...] = field(default=(), compare=False)
    points: tuple[FrontierPoint, ...] = ()

    @property
    def steps(self) -> pd.DataFrame:
        """The estimated loss from sampling rows, dropping columns and binning, and its total."""
        frame = pd.DataFrame(list(self.step_losses), columns=["step", "total"]).set_index("step")
        return frame.assign(loss=frame["total"].diff().fillna(frame["total"]))[["loss", "total"]]

    @property
    def costs(self) -> pd.DataFrame:
        """The estimated loss from each dropped column, the largest first."""
        frame = pd.DataFrame(list(self.column_costs), columns=["column", "loss"]).set_index(
            "column"
        )
        return frame.sort_values("loss", ascending=False, kind="stable")

    @property
    def errors(self) -> pd.DataFrame:
        """Without a target: each changed column's share of variance lost, and its worst error."""
        names = ["column", "loss", "worst_error"]
        return pd.DataFrame(list(self.column_errors), columns=names).set_index("column")

    @property
    def learning_curve(self) -> pd.DataFrame:
        """The validation score with the raw columns, by the number of training rows."""
        return pd.DataFrame(list(self.curve), columns=["rows", "score"]).set_index("rows")

    @property
    def frontier(self) -> pd.DataFrame:
        """Estimated size and validation loss, of the tried tables and of plain samples."""
        frame = pd.DataFrame(list(self.points), columns=_FRONTIER)
        return frame.sort_values(["curve", "bytes"], ascending=[False, True], ignore_index=True)

    @property
    def checks(self) -> pd.DataFrame:
        """The scores and the loss for each learner, metric and subgroup that has a limit."""
        names = [each.name for each in dataclasses.fields(Check)]
        return pd.DataFrame([dataclasses.astuple(check) for check in self.limits], columns=names)

    @property
    def comparison(self) -> pd.DataFrame:
        """Other measures, before and after the reduction."""
        rows = list(self.measures)
        if linear := self.linear:
            rows.append((linear.subject, linear.before, linear.after))
        if worst := self.worst_subgroup:
            rows.append(
                (f"{worst.metric} of the worst subgroup, {worst.rows}", worst.before, worst.after)
            )
        pairs = {"training time, in seconds": self.training_seconds, "model size": self.model_sizes}
        rows += [(name, *pair) for name, pair in pairs.items() if len(pair) == 2]
        return pd.DataFrame(rows, columns=["measure", "before", "after"]).set_index("measure")

    @property
    def warning(self) -> str:
        """The warning about target leakage, or an empty string."""
        if not self.near_perfect:
            return ""
        named = ", ".join(self.leaks) or "the features"
        return (
            f"Possible leak: the target is told almost perfectly by {named}. Exclude what will not "
            "be known when you predict, and run again: one leak can hide another."
        )

    @property
    def headline(self) -> str:
        """The verdict, in a sentence or two."""
        if not self.learner:
            return self._storage_headline
        settings = " and ".join(self.settings)
        applied = (
            f"Nothing was applied but your {settings}" if settings else "The table is unreduced"
        )
        if self.verdict == "undecided":
            decidable = f"A max_loss of {self.decidable_loss:g} could be decided."
            if math.isnan(self.decidable_loss):
                decidable = "" if self.stopped else "No max_loss could be decided on these rows."
            return f"Cannot tell the loss: {self.why}. {applied}. {decidable}".rstrip()
        if self.why:
            return f"{applied}: {self.why}."
        primary = self.limits[0] if self.limits else self._primary
        limit = f"the allowed loss of {primary.allowed_text}"
        if self.capped:
            limit += (
                f", relative to a model on only {self.baseline_rows:,} of the {self.input_rows:,} "
                f"rows ({_CAPS[self.capped]})"
            )
        moved = "rose" if self.metric in ("log loss", "RMSE", "MAE") else "fell"
        measured = (
            f"{self.metric} {moved} by {primary.loss_text} from {self.baseline:.4f}, "
            f"on {self.test_rows:,} test rows"
        )
        if self.verdict == "within":
            return f"Within {limit}: {measured}."
        worst = max(self.limits or [primary], key=lambda check: check.loss / check.allowed)
        if worst != primary:
            measured = (
                f"{worst.subject} lost {worst.loss_text}, where {worst.allowed_text} is allowed"
            )
        if self.fell_back:
            return f"The searched table missed {limit}: {measured}. It was given up. {applied}."
        return f"Your {settings} missed {limit}: {measured}."

    @property
    def _storage_headline(self) -> str:
        if not self.column_errors:
            return "No value was changed: what is kept is an exact copy."
        within = (
            "Within" if self.verdict == "within" else f"Your {' and '.join(self.settings)} missed"
        )
        changed = f"Columns changed: {len(self.column_errors):,}"
        if not self.loss:
            return f"Within your tolerances on all {self.test_rows:,} rows. {changed}."
        return (
            f"{within} the allowed loss of {self.max_loss:g} on all {self.test_rows:,} rows: the "
            f"variance explained fell by at most {self.loss:.2g}. {changed}."
        )

    @property
    def _primary(self) -> Check:
        """The reported loss as a `Check`. Plans of formats 1 and 2 have no `limits`."""
        scores = self.baseline, self.baseline - self.loss, self.loss, *self.interval
        return Check(self.learner, self.metric, "all", *scores, self.max_loss, self.relative)

    @property
    def notes(self) -> list[str]:
        """The facts that a reader needs to weigh the verdict, one in each sentence."""
        if not self.learner:
            return [
                f"{name}: the worst error is {worst:.4g}, and {share:.2g} of its variance is lost."
                for name, share, worst in self.column_errors
            ]
        notes = [f"Measured with {self.learner}. Held out: {self.holdout}."]
        if self.rising is not None:
            curve = "still rising" if self.rising else "level"
            notes.append(
                f"The baseline trained on {self.baseline_rows:,} rows. Its curve was {curve}."
            )
        if self.charged:
            charged = _amount(self.charged, self.relative)
            notes.append(f"The loss of a sample includes {charged} for what more rows might add.")
        notes += [
            f"The {check.subject} lost {check.loss_text}; {check.allowed_text} is allowed."
            for check in self.limits[1:]
            if check.rows == "all"
        ]
        if self.stopped and self.verdict == "within":
            notes.append("The search was cut short, so a smaller table may exist.")
        if self.unread:
            named = [f"{name} (about {filesize.decimal(size)})" for name, size in self.unread]
            more = f" and {len(named) - _MAX_NAMED:,} more" if len(named) > _MAX_NAMED else ""
            notes.append(
                f"Kept, since no model here can read them: {', '.join(named[:_MAX_NAMED])}{more}."
            )
        return [*notes, *self.remarks]

    def __repr__(self) -> str:
        return "\n".join(map(printable, filter(None, [self.warning, self.headline, *self.notes])))

    def _repr_html_(self) -> str:
        warning, headline, *notes = map(html.escape, [self.warning, self.headline, *self.notes])
        lines = [f"<strong>{text}</strong>" for text in (warning, headline) if text] + notes
        steps = self.steps.to_html(float_format="{:.4f}".format) if self.step_losses else ""
        return "".join(f"<p>{line}</p>" for line in lines) + steps

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, as a plan saves them."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Restore the fields of a plan. JSON holds tuples as lists, and NaN as null."""

        def restored(value: Any) -> Any:
            if isinstance(value, Mapping):
                return Check(**{name: restored(part) for name, part in value.items()})
            if isinstance(value, (list, tuple)):
                return tuple(map(restored, value))
            return math.nan if value is None else value

        absent = [
            name for name in ("rising", "linear", "worst_subgroup") if saved.get(name) is None
        ]
        fields: Any = {name: restored(value) for name, value in saved.items() if name not in absent}
        return cls(**fields)
