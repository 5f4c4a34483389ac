"""The style that all plots share. Matplotlib is imported only when something is drawn."""

from typing import Any

from dask_reduce.terminal import printable_lines

#: Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#999999")
INK = "#333333"


def escape_label(text: Any) -> str:
    """Escape a user's text for a label. Matplotlib reads text between dollar signs as math."""
    return printable_lines(str(text)).replace("$", r"\$")


def axes(
    ax: Any, title: Any = "", x: Any = "", y: Any = "", size: tuple[float, float] = (7, 4)
) -> Any:
    """Label and style `ax`, or the axes of a new figure if it is None, and return them."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
    ax.set_prop_cycle(color=COLOURS)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(title=escape_label(title), xlabel=escape_label(x), ylabel=escape_label(y))
    return ax
