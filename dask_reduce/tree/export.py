"""A fitted tree as text and as a plot."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dask_reduce.base.plots import COLOURS, INK, axes, escape_label
from dask_reduce.tree.attributes import Attribute
from dask_reduce.tree.nodes import LEAF, Tree

_MAX_DRAWN_BRANCHES = 6
_MAX_DRAWN_LEAVES = 16
_MAX_LABEL_LENGTH = 22


def format_value(value: Any, type_: pa.DataType | None = None) -> str:
    """Format a name or a value on one line, escaping control characters."""
    if isinstance(value, float):
        narrow = type_ is not None and pa.types.is_float32(type_)
        return str(np.float32(value) if narrow else value).removesuffix(".0")
    text = str(value)
    return text if text.isprintable() and text.strip() else repr(text)


def format_cases(total: float, errors: float) -> str:
    """Format a leaf's weights as C4.5 does: ``(cases)``, or ``(cases/errors)``."""
    return f"({round(total, 2)}/{round(errors, 2)})" if errors > 1e-6 else f"({round(total, 2)})"


@dataclass(frozen=True)
class TreeView:
    """A tree in preorder with its attributes and classes, for display."""

    tree: Tree
    attributes: Sequence[Attribute]
    classes: pa.Array

    def lines(self, max_depth: int) -> list[str]:
        """Return a line for each branch, indented by depth, down to `max_depth`."""
        tree, (_, depths) = self.tree, self.tree.walk()
        if tree.size == 1:
            return [self._outcome(0)]
        lines = []
        for node in np.flatnonzero(depths <= max_depth)[1:]:
            line = "|   " * (depths[node] - 1) + self.condition(node)
            if tree.column[node] == LEAF:
                line += f": {self._outcome(node)}"
            elif depths[node] == max_depth:
                line += f": {self._outcome(node)} ..."
            lines.append(line)
        return lines

    def condition(self, node: int, rounded: bool = False) -> str:
        """Return the condition that leads to a node from its parent, such as ``wind <= 5``."""
        return f"{self._name(self.tree.parent[node])} {self._test(node, rounded)}"

    def plot(self, ax: Any, max_depth: int | None) -> Any:
        """Draw the tree and return the axes. A node shows at most its six largest branches."""
        tree, drawn = self.tree, self._drawn(max_depth)
        depths = tree.walk()[1]
        ends = [node for node in sorted(drawn) if not drawn[node]]
        x = {node: float(i) for i, node in enumerate(ends)}
        for node in sorted(drawn, reverse=True):
            if drawn[node]:
                x[node] = (x[drawn[node][0]] + x[drawn[node][-1]]) / 2
        levels = depths[ends].max()
        ax = axes(ax, size=(min(max(5, 1.45 * len(ends)), 60), min(1.2 + 1.1 * levels, 60)))
        ax.set(xlim=(-0.6, len(ends) - 0.4), ylim=(levels + 0.4, -0.4))
        ax.set_axis_off()
        text = {"ha": "center", "va": "center", "fontsize": 8, "color": INK}
        for node, children in drawn.items():
            depth, label, colour = depths[node], self._outcome(node, "\n"), "white"
            if tree.column[node] == LEAF:
                colour = COLOURS[tree.counts[node].argmax() % len(COLOURS)] + "55"
            elif children:
                hidden = np.count_nonzero(tree.parent == node) - len(children)
                label = self._name(node)
                if hidden:
                    label += f"\nand {hidden:,} more branches"
            else:
                label += "\n..."
            for fill in ("white", colour):  # the first box hides the lines under the second
                box = {"boxstyle": "round,pad=0.4", "facecolor": fill, "edgecolor": INK}
                ax.text(x[node], depth, _truncate(label), bbox=box, **text)
            for child in children:
                ax.plot([x[node], x[child]], [depth, depth + 1], color=COLOURS[-1], zorder=0)
                box = {"boxstyle": "square,pad=0.1", "facecolor": "white", "edgecolor": "none"}
                place = 0.4 * x[node] + 0.6 * x[child], depth + 0.6
                ax.text(*place, _truncate(self._test(child, rounded=True)), bbox=box, **text)
        return ax

    def _drawn(self, max_depth: int | None) -> dict[int, list[int]]:
        """Map the nodes to draw to their children. Without a depth, take as many levels as fit."""
        (starts, children), totals = self.tree.children(), self.tree.totals
        drawn: dict[int, list[int]] = {0: []}
        level, ends = [0], 1
        for _ in itertools.count() if max_depth is None else range(max_depth):
            more = {}
            for node in level:
                own = children[starts[node] : starts[node + 1]]
                more[node] = sorted(own[np.argsort(-totals[own])[:_MAX_DRAWN_BRANCHES]].tolist())
            ends += sum(max(len(own) - 1, 0) for own in more.values())
            level = [child for own in more.values() for child in own]
            if not level or (max_depth is None and ends > _MAX_DRAWN_LEAVES):
                break
            drawn |= more | {child: [] for child in level}
        return drawn

    def _name(self, node: int) -> str:
        return format_value(self.attributes[self.tree.column[node]].name)

    def _test(self, node: int, rounded: bool = False) -> str:
        """Return a node's condition without the column's name, such as ``<= 5``."""
        parent, branch = self.tree.parent[node], self.tree.branch[node]
        attribute = self.attributes[self.tree.column[parent]]
        if not attribute.ordered:
            return f"= {format_value(attribute.value(branch))}"
        value = attribute.value(self.tree.threshold[parent])
        if rounded and isinstance(value, float):
            value = float(f"{value:.6g}")
        return f"{'>' if branch else '<='} {format_value(value, attribute.type)}"

    def _outcome(self, node: int, gap: str = " ") -> str:
        """Return a node's majority class with its cases and errors."""
        counts = self.tree.counts[node]
        total, label = float(counts.sum()), self.classes[counts.argmax()].as_py()
        return format_value(label) + gap + format_cases(total, total - float(counts.max()))


def _truncate(label: str) -> str:
    lines = label.split("\n")
    return escape_label(
        "\n".join(s if len(s) <= _MAX_LABEL_LENGTH else s[:_MAX_LABEL_LENGTH] + "~" for s in lines)
    )
