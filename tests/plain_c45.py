"""C4.5 release 8 as the book tells it: recursive, slow, and sharing nothing with the package."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.stats import norm

Z = norm.ppf(0.75)


def information(counts):
    counts = np.asarray(counts, float)
    counts = counts[counts > 0]
    return -(counts * np.log2(counts / counts.sum())).sum()


def extra_errors(n, e):
    if e < 1:
        none = n * (1 - 0.25 ** (1 / n))
        return none + e * (extra_errors(n, 1) - none)
    if e + 0.5 >= n:
        return max(n - e, 0)
    f = (e + 0.5) / n
    upper = f + Z**2 / (2 * n) + Z * np.sqrt(f / n - f**2 / n + Z**2 / (4 * n**2))
    return n * upper / (1 + Z**2 / n) - e


@dataclass
class Node:
    counts: np.ndarray
    test: tuple | None = None
    children: dict = field(default_factory=dict)


class PlainC45:
    """A node's cases are a weight for every row of the table, mostly zero."""

    def __init__(self, frame, target, weights=None, min_cases=2, raising=True, prune=True):
        self.frame, self.min_cases, self.raising = frame.drop(columns=target), min_cases, raising
        self.classes, self.y = np.unique(frame[target], return_inverse=True)
        self.values = {name: column.to_numpy() for name, column in self.frame.items()}
        self.known = {name: column.notna().to_numpy() for name, column in self.frame.items()}
        weights = np.ones(len(frame)) if weights is None else np.asarray(weights, float)
        self.numeric = set(self.frame.select_dtypes("number"))
        few = self.numeric | {
            n for n in self.frame if self.frame[n].nunique() < 0.3 * weights.sum()
        }
        self.averaged, self.raised = few or set(self.frame), 0
        self.root = self.grow(weights)
        if prune:
            self.prune(self.root, weights)

    def counts(self, weights):
        return np.bincount(self.y, weights, len(self.classes))

    def masks(self, test, weights):
        name, threshold = test
        values, here = self.values[name], self.known[name] & (weights > 0)
        if threshold is None:
            return {value: here & (values == value) for value in sorted(set(values[here]))}
        return {"<=": here & (values <= threshold), ">": here & (values > threshold)}

    def deal(self, test, weights):
        known = self.known[test[0]]
        return {
            outcome: weights * (mask + ~known * weights[mask].sum() / weights[known].sum())
            for outcome, mask in self.masks(test, weights).items()
            if mask.any()
        }

    def measure(self, test, weights):
        table = np.array([self.counts(weights * m) for m in self.masks(test, weights).values()])
        gain = information(table.sum(axis=0)) - sum(map(information, table))
        return gain / weights.sum(), table.sum(axis=1)

    def candidate(self, name, weights):
        here = self.known[name] & (weights > 0)
        if not here.any():
            return None
        if name not in self.numeric:
            test = name, None
            gain, sizes = self.measure(test, weights)
            if (sizes > self.min_cases - 1e-6).sum() < 2:
                return None
        else:
            least = max(self.min_cases, min(25, 0.1 * weights[here].sum() / len(self.classes)))
            distinct, gain, tried = np.unique(self.values[name][here]), 0, 0
            for low, high in itertools.pairwise(distinct):
                this, sides = self.measure((name, low), weights)
                if sides.min() > least - 1e-6:
                    tried += 1
                    if this > gain + 1e-6:
                        gain, sizes, middle = this, sides, (low + high) / 2
            gain -= np.log2(max(tried, 1)) / weights.sum()
            if gain <= 1e-6:
                return None
            test = name, self.values[name][self.values[name] <= middle + 1e-9].max()
        spread = information([*sizes, weights[~self.known[name]].sum()]) / weights.sum()
        return test, gain, gain / spread

    def grow(self, weights):
        node = Node(self.counts(weights))
        errors = weights.sum() - node.counts.max()
        if weights.sum() < 2 * self.min_cases - 1e-6 or errors < 1e-6:
            return node
        found = [c for name in self.frame if (c := self.candidate(name, weights))]
        gains, best = [gain for test, gain, _ in found if test[0] in self.averaged], 0
        for test, gain, ratio in found if gains else ():
            if gain >= np.mean(gains) - 1e-3 and ratio > best + 1e-6:
                node.test, best = test, ratio
        if node.test:
            node.children = {k: self.grow(w) for k, w in self.deal(node.test, weights).items()}
        made = sum(leaf.counts.sum() - leaf.counts.max() for leaf in self.leaves(node))
        return Node(node.counts) if made >= errors - 1e-3 else node

    def leaves(self, node):
        below = [leaf for child in node.children.values() for leaf in self.leaves(child)]
        return below or [node]

    def cost(self, node, weights):
        if node is None or not node.test:
            errors = weights.sum() - self.counts(weights).max()
            return errors + extra_errors(weights.sum(), errors)
        parts = self.deal(node.test, weights)
        return sum(self.cost(node.children.get(outcome), w) for outcome, w in parts.items())

    def prune(self, node, weights):
        node.counts = self.counts(weights)
        if not node.test:
            return
        parts = self.deal(node.test, weights)
        node.children = {k: node.children.get(k) or Node(None) for k in parts}
        for outcome, part in parts.items():
            self.prune(node.children[outcome], part)
        largest = max(reversed(node.children.values()), key=lambda n: round(n.counts.sum(), 6))
        leaf, tree = self.cost(None, weights), self.cost(node, weights)
        branch = self.cost(largest, weights) if self.raising else np.inf
        if leaf <= min(tree, branch) + 0.1:
            node.test, node.children = None, {}
        elif branch <= tree + 0.1:
            node.test, node.children = largest.test, largest.children
            self.raised += 1
            self.prune(node, weights)

    def outline(self, node=None, depth=0):
        """The tests, as the package prints them."""
        node = node or self.root
        for outcome, child in node.children.items():
            name, threshold = node.test
            test = f"= {outcome}" if threshold is None else f"{outcome} {threshold:g}"
            yield "|   " * depth + f"{name} {test}"
            yield from self.outline(child, depth + 1)

    def probabilities(self, row, node=None):
        node = node or self.root
        if node.test:
            value, threshold = row[node.test[0]], node.test[1]
            if pd.isna(value):
                mixed = sum(
                    c.counts.sum() * self.probabilities(row, c) for c in node.children.values()
                )
                return mixed / node.counts.sum()
            outcome = value if threshold is None else "<=" if value <= threshold else ">"
            if outcome in node.children:
                return self.probabilities(row, node.children[outcome])
        return node.counts / node.counts.sum()


def noisy_table(seed, rows=200, missing=0.0, classes=3):
    """Few-valued numbers and categories, whose class follows them only in part."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "a": rng.integers(0, 12, rows) / 2,
            "b": rng.choice(list("pqr"), rows),
            "c": rng.integers(-4, 5, rows),
            "d": rng.choice(list("stuvwxy"), rows),
            "e": rng.choice(list("mn"), rows),
            "f": rng.choice(list("gh"), rows, p=[0.85, 0.15]),
        }
    )
    signal = (frame["a"] > 2) * 1 + (frame["b"] == "p") * (frame["c"] > 0) + (frame["d"] > "v")
    label = np.where(rng.random(rows) < 0.3, rng.integers(0, classes, rows), signal % classes)
    return frame.mask(rng.random(frame.shape) < missing).assign(label=label)


def outline(tree):
    return [line.split(":")[0] for line in tree.to_text().split("\n")][: tree.n_nodes_ - 1]
