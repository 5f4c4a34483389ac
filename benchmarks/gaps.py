"""Ranks the matrix's gaps, and judges its targets.

python benchmarks/gaps.py TIMES.jsonl   # also prints the table of docs/performance.md
"""

import json
import sys
from statistics import geometric_mean

from harness import verdict


def worst(title, ratios, limit, unit="x"):
    """`ratios` maps (operation, shape) to a figure that should be at most `limit`."""
    if ratios:
        over = sorted((key for key in ratios if ratios[key] > limit), key=ratios.get, reverse=True)
        verdict(not over, f"{title}: {len(over)} of {len(ratios)} are above {limit}{unit}")
        for key in over:
            print(f"         {ratios[key]:8.2f}{unit}  {', '.join(key)}")


def ratios(rows, above, below):
    return {
        (row["name"], row["shape"]): row[above] / row[below]
        for row in rows
        if above in row and below in row
    }


def summarize(rows):
    large = [row for row in rows if row["shape"] != "small"]
    print()
    if slower := ratios(large, "path", "peer"):
        mean = 1 / geometric_mean(slower.values())
        verdict(mean >= 3, f"{mean:.2f}x as fast as the peers, on geometric mean; the target is 3x")
    worst("our time over the fastest peer's", slower, 1)
    worst("a Dask frame's time over its path's", ratios(rows, "dask", "path"), 2)
    small = [row for row in rows if row["shape"] == "small" and row["quick"] and "path" in row]
    worst("1,000 rows", {(row["name"],): 1000 * row["path"] for row in small}, 30, " ms")
    alone = ratios([row for row in large if "peer" not in row], "path", "floor")
    if alone:
        print("  Farthest above the decode floor, of those without a peer:")
    for key in sorted(alone, key=alone.get, reverse=True)[:15]:
        print(f"         {alone[key]:8.0f}x  {', '.join(key)}")


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        summarize([json.loads(line) for line in file])
