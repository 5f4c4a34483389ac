"""What a reduction cost, as measured on rows that played no part in choosing it."""

import dataclasses
import html
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd


@dataclass(frozen=True, repr=False)
class Quality:
    """The outcome of a search.

    Attributes
    ----------
    verdict : str
        "within" `max_loss`, "missed", or "undecided", for the reason in `why`.
    metric : str
        "AUC", "R2", or without a target "variance explained".
    baseline, loss, interval
        On the test rows: the score with all eligible raw columns, how much lower the reduced
        table's was, and a 95% interval for that loss. It covers the luck of the test rows, not
        that of training. NaN where no test was made.
    fell_back : bool
        Whether the searched table was given up, leaving the lossless steps and `settings`.
    settings : tuple of str
        The lossy arguments that were given, and so were not searched.
    baseline_rows, validation_rows, test_rows : int
    holdout : str
        How those rows were set apart, and how many classes were too rare to score.
    rising : bool or None
        Whether the baseline scored clearly better than with a quarter of its rows, if known.
    near_perfect, leaks
        Whether the baseline is suspiciously good, and a few columns that nearly reach its score.
    steps, learning_curve : pandas.DataFrame
        On the validation rows: the loss after each step, and the raw columns' score by rows.
    """

    verdict: str
    metric: str
    max_loss: float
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

    @property
    def steps(self) -> pd.DataFrame:
        frame = pd.DataFrame(list(self.step_losses), columns=["step", "total"]).set_index("step")
        return frame.assign(loss=frame["total"].diff().fillna(frame["total"]))[["loss", "total"]]

    @property
    def learning_curve(self) -> pd.DataFrame:
        return pd.DataFrame(list(self.curve), columns=["rows", "score"]).set_index("rows")

    @property
    def shortlisted(self) -> bool:
        """Whether columns went before rows, so that the learning curve is of the best columns."""
        return bool(self.step_losses) and self.step_losses[0][0] == "columns"

    @property
    def warning(self) -> str:
        """What to say of leaks before all else, if anything."""
        if not self.near_perfect:
            return ""
        found = f"{', '.join(self.leaks)} alone nearly reach" + "es" * (len(self.leaks) == 1)
        found = found if self.leaks else "no small set of columns was found that reaches"
        return (
            f"Possible leak: the {self.metric} is near perfect, and "
            f"{found} it. Exclude what will not be known "
            "when you predict, and run again: one leak can hide another."
        )

    @property
    def headline(self) -> str:
        """The verdict, in a sentence or two."""
        handed = "the lossless steps"
        if self.settings:
            handed = f"the lossless steps and your {' and '.join(self.settings)}"
        if self.verdict == "undecided":
            return f"Cannot tell the loss: {self.why}. Only {handed} were applied."
        if self.why:
            return f"Only {handed} were applied: {self.why}."
        low, high = self.interval
        measured = (
            f"{self.metric} fell by {self.loss:.4f} (95% interval {low:.4f} to {high:.4f}) from "
            f"{self.baseline:.4f}, on {self.test_rows:,} test rows"
        )
        if self.verdict == "within":
            return f"Within the allowed loss of {self.max_loss:g}: {measured}."
        if self.fell_back:
            return (
                f"The searched table missed the allowed loss of {self.max_loss:g}: {measured}. "
                f"It was given up, and only {handed} were applied."
            )
        return (
            f"Your {' and '.join(self.settings)} missed the allowed loss of {self.max_loss:g}: "
            f"{measured}."
        )

    @property
    def notes(self) -> list[str]:
        """What a reader needs to weigh the verdict."""
        notes = [f"Measured with {self.learner}. Held out: {self.holdout}."]
        if self.rising is not None:
            notes.append(
                f"The baseline had {self.baseline_rows:,} rows, and its learning curve "
                + (
                    "was still rising, so more rows may score higher."
                    if self.rising
                    else "was level."
                )
            )
        if self.metric != "variance explained" and not self.near_perfect:
            notes.append("Only a near-perfect score is checked for leaks, so there may be some.")
        return notes

    def __repr__(self) -> str:
        return "\n".join(filter(None, [self.warning, self.headline, *self.notes]))

    def _repr_html_(self) -> str:
        warning, headline, *notes = map(html.escape, [self.warning, self.headline, *self.notes])
        lines = [f"<strong>{text}</strong>" for text in (warning, headline) if text] + notes
        steps = self.steps.to_html(float_format="{:.4f}".format) if self.step_losses else ""
        return "".join(f"<p>{line}</p>" for line in lines) + steps

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        def restored(value: Any) -> Any:
            if isinstance(value, list):
                return tuple(map(restored, value))
            return math.nan if value is None else value

        return cls(**{name: v if name == "rising" else restored(v) for name, v in saved.items()})
