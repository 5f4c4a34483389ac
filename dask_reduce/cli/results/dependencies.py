"""What `dependencies` prints."""

from dask_reduce.cli.display import print_table
from dask_reduce.dependencies.discover import Dependencies, Dependency
from dask_reduce.terminal import printable

_KEYS_SHOWN = 5


def show(found: Dependencies, top: int) -> None:
    def cells(one: Dependency) -> list[str]:
        notes = [f"error {one.error:.3g}"] * (one.error > 0)
        notes += ["binned" if one.holds_on_raw else "only when binned"] * one.binned
        return [str(one), f"{one.redundancy:,}", ", ".join(notes)]

    if len(found):
        print_table(["Dependency", "Repeated rows", ""], map(cells, found[:top]), [1])
        print()
    limit = "" if found.max_lhs is None else f" with at most {found.max_lhs} columns on the left"
    rest = f"; {top:,} are shown, and --json lists all" * (len(found) > top)
    print(f"{len(found):,} minimal dependencies{limit}{rest}")
    keys = found.keys
    listed = "; ".join(", ".join(map(str, key)) for key in keys[:_KEYS_SHOWN])
    more = "; ..." * (len(keys) > _KEYS_SHOWN)
    print(printable(f"{len(keys):,} minimal keys{': ' * bool(keys)}{listed}{more}"))
