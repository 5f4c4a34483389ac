"""Committing an output in a store that has no rename.

A run is named `N-ID`, where commit N - 1 was the newest when it began. It writes to the hidden
`_dask_reduce/N-ID/`, copies its parts into view under names that end in `-N-ID.parquet`, and then
creates `_dask_reduce/N.json`, which lists its files. A store lets only one run create that name,
so it is the moment of the commit. Only then is the earlier output deleted.

Every other run numbered N or less can no longer commit, so anyone may delete its files. Commits
are never deleted: a slow run could otherwise take a number for a second time. A run's hidden folder
outlasts its parts in view, so a part with neither such a folder nor a commit came from elsewhere.
"""

import json
import posixpath
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass

from dask_reduce.errors import OutputExistsError, SourceError
from dask_reduce.io.stores import Url, for_each

LOG = "_dask_reduce"
#: For other tools: there only while the parts in view are exactly those of the newest commit.
SUCCESS = "_SUCCESS"
_RUN = r"([0-9]+-[0-9a-f]{16})"
_PART = re.compile(rf"(?:^|/)part-[0-9]+-{_RUN}\.parquet$")
_STAGED = re.compile(rf"^{LOG}/{_RUN}/")
_BEGUN = ".begun"


@dataclass(frozen=True)
class Commit:
    run: str
    #: Relative to the output folder.
    files: tuple[str, ...]
    #: Files of the earlier output, such as a report, that nothing in this one replaces.
    dropped: tuple[str, ...]


def _number(run: str) -> int:
    return int(run.partition("-")[0])


def is_part(name: str) -> bool:
    return bool(_PART.search(name))


def newest(folder: Url) -> Commit | None:
    names = [entry.name for entry in (folder / LOG).iterdir()]
    numbers = [int(name[:-5]) for name in names if re.fullmatch(r"[0-9]+\.json", name)]
    return _numbered(folder, max(numbers)) if numbers else None


def _numbered(folder: Url, number: int) -> Commit:
    record = folder / LOG / f"{number}.json"
    content = record.read_bytes()
    try:
        fields = json.loads(content)
        if _number(fields["run"]) == number:
            return Commit(fields["run"], tuple(fields["files"]), tuple(fields["dropped"]))
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise SourceError(f"{record} is damaged. Delete {folder}, and write it again.")


def first_stray(folder: Url, names: Iterable[str]) -> str | None:
    """Of some files in the output `folder`, one that looks like a part, but no run here wrote."""
    runs: dict[str, set[str]] = {}
    for name in names:
        if (part := _PART.search(name)) and not name.startswith(f"{LOG}/"):
            runs.setdefault(part[1], set()).add(name)
    # Each look is at something that changes later than the one before, so a live run is no stray.
    for run, parts in sorted(runs.items()):
        if not (folder / LOG / run).is_dir():
            with suppress(FileNotFoundError):
                parts -= set(_numbered(folder, _number(run)).files)
            for name in sorted(parts):
                if (folder / name).is_file():
                    return name
    return None


class Run:
    """One try at writing `folder`. It fails if another commits after this is made."""

    def __init__(self, folder: Url) -> None:
        self.folder = folder
        self.replaces = newest(folder)
        number = _number(self.replaces.run) + 1 if self.replaces else 1
        self.name = f"{number}-{uuid.uuid4().hex[:16]}"
        self.staging = folder / LOG / self.name
        self._may_have_committed = False

    @contextmanager
    def staged(self) -> Iterator[Url]:
        (self.staging / _BEGUN).write_text("")  # learn now, not after the fit, that we may not
        try:
            yield self.staging
            self._commit()
        except BaseException as error:
            winner = self.replaces
            with suppress(OSError):
                winner = newest(self.folder)
                # A request that got no answer may yet arrive.
                undecided = self._may_have_committed and winner == self.replaces
                _settle(self.folder, failed=None if undecided else self.name)
            if isinstance(error, Exception) and winner and winner != self.replaces:
                if winner.run == self.name:
                    return
                raise self._overtaken() from None
            raise
        _settle(self.folder)

    def _overtaken(self) -> OutputExistsError:
        return OutputExistsError(
            f"Another run finished writing {self.folder} after this one began, and its output "
            "stays. Write to another folder."
        )

    def _commit(self) -> None:
        folder, staged = self.folder, sorted(self.staging.sizes().keys() - {_BEGUN})
        if newest(folder) != self.replaces:
            raise self._overtaken()
        files = {name: re.sub(r"(?=\.parquet$)", f"-{self.name}", name) for name in staged}
        _remove(folder, [SUCCESS])
        parts = [name for name in staged if is_part(files[name])]
        for_each(folder.fs, lambda name: _copy(self.staging / name, folder / files[name]), parts)
        record = folder / LOG / f"{_number(self.name)}.json"
        earlier = (*self.replaces.files, *self.replaces.dropped) if self.replaces else ()
        dropped = tuple(name for name in earlier if not is_part(name) and name not in files)
        content = json.dumps(asdict(Commit(self.name, tuple(files.values()), dropped))).encode()
        self._may_have_committed = True
        record.ask(lambda: folder.fs.pipe_file(record.location, content, mode="create"))


def _settle(folder: Url, failed: str | None = None) -> None:
    """Make what is in view match the newest commit. Anyone may do this, at any time."""
    commit, present = newest(folder), folder.sizes()
    kept, number = (commit.run, _number(commit.run)) if commit else (None, 0)
    runs = {name: run[1] for name in present if (run := _STAGED.match(name) or _PART.search(name))}
    dead = {
        n for n, run in runs.items() if run != kept and (run == failed or _number(run) <= number)
    }
    # First, so that a slow earlier run has no plan left to copy over ours.
    hidden = set(filter(_STAGED.match, dead))
    begun = {name for name in hidden if name.endswith(_BEGUN)}
    for names in (hidden - begun, dead - hidden, begun):
        _remove(folder, names)
    if commit is None:
        return
    staging = f"{LOG}/{commit.run}"
    if f"{staging}/{_BEGUN}" in present:
        _remove(folder, present.keys() & commit.dropped)
    for name in commit.files:
        if not is_part(name) and f"{staging}/{name}" in present:
            with suppress(FileNotFoundError):  # someone else has settled it
                _copy(folder / staging / name, folder / name)
    _remove(folder, [name for name in present if name.startswith(f"{staging}/")])
    if {name for name in runs.keys() - dead if is_part(name)} == {*filter(is_part, commit.files)}:
        (folder / SUCCESS).write_text("")


def _copy(source: Url, target: Url) -> None:
    source.ask(lambda: source.fs.cp_file(source.location, target.location))


def _remove(folder: Url, names: Collection[str]) -> None:
    def remove(file: Url) -> None:
        with suppress(FileNotFoundError):
            file.ask(lambda: file.fs.rm_file(file.location))

    for_each(folder.fs, remove, [folder / name for name in names])


def _output_of(folder: Url) -> Url | None:
    """The output that `folder` is, or is a subfolder of."""
    for candidate in (folder, folder.parent):
        with suppress(PermissionError):
            if candidate.location.strip("/") and (candidate / LOG).is_dir():
                return candidate
    return None


def uncommitted(root: Url, names: Collection[str], is_wanted: Callable[[str], bool]) -> set[str]:
    """Those of the listed files that no finished run has written. Other files are not ours."""
    parts = set(filter(is_part, names))
    for location in sorted({posixpath.dirname(name) for name in parts}):
        output = _output_of(Url(root.fs, location))
        commit = output and newest(output)
        if output and not commit:
            raise SourceError(
                f"{output} is the output of a run that has not finished. Wait for it, or run it "
                "again."
            )
        if not output or not commit:  # a copy, made without the log
            parts -= {name for name in parts if posixpath.dirname(name) == location}
            continue
        listed = {(output / name).location for name in commit.files if is_part(name)}
        if missing := sorted(filter(is_wanted, listed.difference(names))):
            raise SourceError(
                f"{Url(root.fs, missing[0])} is part of {output}, but was not there. If the output "
                "was just replaced, read it again; otherwise write it again."
            )
        here = (name for name in parts - listed if posixpath.dirname(name) == location)
        if stray := first_stray(output, (n.removeprefix(f"{output.location}/") for n in here)):
            raise SourceError(
                f"{output / stray} looks like a part of {output}, but no run there wrote it. Move "
                "it out. To read several outputs as one, give each a subfolder of one folder."
            )
        parts -= listed
    return parts


def read_committed(file: Url) -> bytes:
    """A file such as `plan.json`, which a killed run may have committed but not yet put in view."""
    if not file.is_web:
        with suppress(FileNotFoundError, PermissionError):
            if (commit := newest(file.parent)) and file.name in commit.files:
                return (file.parent / LOG / commit.run / file.name).read_bytes()
    return file.read_bytes()
