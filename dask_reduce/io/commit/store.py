"""Committing an output in a store that has no rename.

A run is named `N-ID`, where commit N - 1 was the newest when it began. It stages its files in a
hidden folder, puts up a guard, copies its parts into view under names that end in `-N-ID.parquet`,
and then creates `_dask_reduce/N.json`, which lists its files. A store lets only one run create that
name, so it is the moment of the commit. Only then is the earlier output deleted, and the guard.

Every other run numbered N or less can no longer commit, so anyone may delete its files. Commits
are never deleted: a slow run could otherwise take a number for a second time. The folder
`_dask_reduce/N-ID/` outlasts a run's parts in view, so a part with neither such a folder nor a
commit came from elsewhere.

Polars reads every file below a folder that is not empty, whatever its name. So a finished commit
is sealed: its list moves into the name of an empty file, and `N.json` is emptied.

The files in an output folder that are not its data: staged parts, guards and litter.
"""

import itertools
import json
import posixpath
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field

from dask_reduce.errors import OutputExistsError, SourceError
from dask_reduce.io.stores import Url, for_each

#: Ends a part's name until it is published. Dask reads every `*.parquet`, even in hidden folders.
STAGED = ".staged"
#: Several files cannot be replaced in one step. While they are, a guard lies among them: a file
#: that is named like a part but is not Parquet, so that readers fail and do not mix two runs' rows.
GUARD_TEXT = (
    "dask_reduce is replacing the files in this folder, or was killed while it did. Until the job "
    "has run to its end, they are not one whole table. Do not delete this file.\n"
)
_GUARD = re.compile(r"(?:^|/)part-0-UNFINISHED-[0-9a-f-]+\.parquet$")
_LITTER = re.compile(
    r"\.DS_Store|\._.+|\.directory|Thumbs\.db|[Dd]esktop\.ini|_SUCCESS|\..+\.crc|.+_\$folder\$"
)
_FIXTURE = re.compile(
    r"lost\+found|\.snapshots?|\.zfs|\.nfs[0-9a-f]+|\.Trash(es|-[0-9]+)?|\.fseventsd"
    r"|\.Spotlight-V100|\.TemporaryItems|\.ipynb_checkpoints|\.gitkeep|\.gitignore|\.keep"
)

LOG = "_dask_reduce"
#: For other tools: there only while the parts in view are exactly those of the newest commit.
SUCCESS = "_SUCCESS"
_RUN = r"([0-9]+-[0-9a-f]{16})"
_PART = re.compile(rf"(?:^|/)part-[0-9]+-{_RUN}\.parquet$")
_PART_OR_GUARD = re.compile(rf"(?:^|/)part-(?:[0-9]+|0-UNFINISHED)-{_RUN}\.parquet$")
_STAGED = re.compile(rf"^{LOG}/{_RUN}/")
_RECORD = re.compile(rf"{LOG}/([0-9]+)(\.json|-[0-9a-f]{{16}}--[^/]+)")
_BEGUN = ".begun"


def guard_name(run: str) -> str:
    return f"part-0-UNFINISHED-{run}.parquet"


def is_guard(name: str) -> bool:
    return bool(_GUARD.search(name))


def is_litter(name: str) -> bool:
    """Whether a file browser or Hadoop left this note on a folder's files. It may go with them."""
    return bool(_LITTER.fullmatch(name))


def is_fixture(name: str) -> bool:
    """Whether this belongs to the folder or its volume, and so stays when the data is replaced."""
    return bool(_FIXTURE.fullmatch(name))


@dataclass(frozen=True)
class Commit:
    run: str
    #: Relative to the output folder.
    files: tuple[str, ...] = field(compare=False)
    #: Files of the earlier output, such as a report, that nothing in this one replaces.
    dropped: tuple[str, ...] = field(default=(), compare=False)

    @property
    def seal(self) -> str:
        """The list of files as one name, such as `N-ID--data.3-parts--plan.json`."""
        folders = [posixpath.dirname(name) for name in self.files if is_part(name)]
        counts = (
            f"{folder}.{len(list(same))}-parts" for folder, same in itertools.groupby(folders)
        )
        return "--".join([self.run, *counts, *itertools.filterfalse(is_part, self.files)])

    @classmethod
    def of_seal(cls, seal: str) -> "Commit":
        run, *entries = seal.split("--")
        files = []
        for entry in entries:
            parts = re.fullmatch(r"(.*)\.([0-9]+)-parts", entry)
            files += _part_names(parts[1], int(parts[2]), run) if parts else [entry]
        return cls(run, tuple(files))


def _part_names(folder: str, count: int, run: str) -> list[str]:
    digits = max(5, len(str(count)))
    return [posixpath.join(folder, f"part-{i:0{digits}}-{run}.parquet") for i in range(count)]


def _number(run: str) -> int:
    return int(run.partition("-")[0])


def is_part(name: str) -> bool:
    return bool(_PART.search(name))


def _log_of(folder: Url) -> list[str]:
    return [entry.name for entry in (folder / LOG).iterdir()]


def _last_number(folder: Url) -> int:
    records = (name for name in _log_of(folder) if re.fullmatch(r"[0-9]+\.json", name))
    return max((int(name.removesuffix(".json")) for name in records), default=0)


def newest(folder: Url) -> Commit | None:
    number = _last_number(folder)
    while number:
        if commit := _numbered(folder, number):
            return commit
        previous, number = number, _last_number(folder)
        if number == previous:
            raise _damaged(folder, number)
    return None


def _numbered(folder: Url, number: int) -> Commit | None:
    """None if a later commit has taken its place, and its list is gone."""
    content = (folder / LOG / f"{number}.json").read_bytes()
    if not content:
        seals = (name for name in _log_of(folder) if re.match(f"{_RUN}--", name))
        return next((Commit.of_seal(seal) for seal in seals if _number(seal) == number), None)
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        fields = json.loads(content)
        if _number(fields["run"]) == number:
            return Commit(fields["run"], tuple(fields["files"]), tuple(fields["dropped"]))
    raise _damaged(folder, number)


def _damaged(folder: Url, number: int) -> SourceError:
    record = folder / LOG / f"{number}.json"
    return SourceError(f"{record} is damaged. Delete {folder}, and write it again.")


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
                if commit := _numbered(folder, _number(run)):
                    parts -= set(commit.files)
            for name in sorted(parts):
                if (folder / name).is_file():
                    return name
    return None


class Run:
    """One try at writing `folder`. It fails if another commits after this is made.

    `is_table` tells whether the parts lie at the top of `folder`. Polars could not read such a
    folder with staged files below it, so they go beside it if the store allows that.
    """

    def __init__(self, folder: Url, is_table: bool) -> None:
        self.folder, self._is_table = folder, is_table
        self.replaces = last = newest(folder)
        self.name = f"{_number(last.run) + 1 if last else 1}-{uuid.uuid4().hex[:16]}"
        self.staging = folder / LOG / self.name
        self._beside: Url | None = None
        self._may_have_committed = False
        if last and (folder / LOG / last.run).is_dir() and not first_stray(folder, folder.sizes()):
            self._settle()  # for a run that was killed after its commit

    def _stage_beside(self) -> None:
        if self.folder.parent.location.strip("/"):
            beside = self.folder.parent / f".{self.folder.name}{STAGED}"
            with suppress(OSError):  # this needs the rights to list, to write and to delete
                beside.sizes()
                (beside / self.name / _BEGUN).write_text("")
                _remove(beside / self.name, [_BEGUN])
                self._beside, self.staging = beside, beside / self.name

    @contextmanager
    def staged(self) -> Iterator[Url]:
        (self.staging / _BEGUN).write_text("")  # learn now, not after the fit, that we may not
        try:
            if self._is_table:
                self._stage_beside()
            yield self.staging
            self._commit()
        except BaseException as error:
            winner = self.replaces
            with suppress(OSError):
                winner = newest(self.folder)
                # A request that got no answer may yet arrive.
                undecided = self._may_have_committed and winner == self.replaces
                self._settle(failed=None if undecided else self.name)
            if isinstance(error, Exception) and winner and winner != self.replaces:
                if winner.run == self.name:
                    return
                raise self._overtaken() from None
            raise
        self._settle()

    def _overtaken(self) -> OutputExistsError:
        return OutputExistsError(
            f"Another run finished writing {self.folder} after this one began, and its output "
            "stays. Write to another folder."
        )

    def _commit(self) -> None:
        folder, staged = self.folder, sorted(self.staging.sizes().keys() - {_BEGUN})
        if newest(folder) != self.replaces:
            raise self._overtaken()
        parts = [name for name in staged if name.endswith(STAGED)]
        others = [name for name in staged if not name.endswith(STAGED)]
        copies: dict[str, str] = {}
        for subfolder, group in itertools.groupby(parts, posixpath.dirname):
            names = list(group)
            copies |= zip(names, _part_names(subfolder, len(names), self.name), strict=True)
        _remove(folder, [SUCCESS])
        for subfolder in sorted({posixpath.dirname(name) for name in parts}):
            (folder / posixpath.join(subfolder, guard_name(self.name))).write_text(GUARD_TEXT)
        for_each(folder.fs, lambda name: _copy(self.staging / name, folder / copies[name]), parts)
        record = folder / LOG / f"{_number(self.name)}.json"
        earlier = (*self.replaces.files, *self.replaces.dropped) if self.replaces else ()
        dropped = tuple(name for name in earlier if not is_part(name) and name not in others)
        commit = Commit(self.name, (*copies.values(), *others), dropped)
        content = json.dumps(asdict(commit)).encode()
        self._may_have_committed = True
        record.ask(lambda: folder.fs.pipe_file(record.location, content, mode="create"))

    def _settle(self, failed: str | None = None) -> None:
        """Make what is in view match the newest commit. Anyone may do this, at any time."""
        folder = self.folder
        commit, present = newest(folder), folder.sizes()
        kept, number = (commit.run, _number(commit.run)) if commit else (None, 0)

        def is_over(run: str) -> bool:
            return run == failed or _number(run) <= number

        found = ((name, _STAGED.match(name) or _PART_OR_GUARD.search(name)) for name in present)
        runs = {name: run[1] for name, run in found if run}
        over = {name for name, run in runs.items() if is_over(run)}
        begun, guards = {n for n in over if n.endswith(_BEGUN)}, set(filter(is_guard, over))
        dead = {name for name in over - begun - guards if runs[name] != kept}
        # Staged files go first, so that a slow earlier run has nothing left to copy into view.
        if self._beside:
            staged = ((name, re.match(f"{_RUN}/", name)) for name in self._beside.sizes())
            _remove(self._beside, [name for name, run in staged if run and is_over(run[1])])
        hidden = set(filter(_STAGED.match, dead))
        _remove(folder, hidden)
        _remove(folder, dead - hidden)
        if commit:
            _publish(folder, commit, present)
        _remove(folder, set(filter(_STAGED.match, over - begun - dead)))
        _remove(folder, guards)
        _remove(folder, begun)
        in_view = {name for name in runs.keys() - dead - guards if not _STAGED.match(name)}
        if commit and in_view == set(filter(is_part, commit.files)):
            (folder / SUCCESS).write_text("")


def _publish(folder: Url, commit: Commit, present: Mapping[str, int]) -> None:
    """Put a commit's plan and report in view, and leave only empty records in the log."""
    staging, number = f"{LOG}/{commit.run}", _number(commit.run)
    if f"{staging}/{_BEGUN}" not in present:
        return
    _remove(folder, present.keys() & commit.dropped)
    for name in commit.files:
        if not is_part(name) and f"{staging}/{name}" in present:
            with suppress(FileNotFoundError):  # someone else has settled it
                _copy(folder / staging / name, folder / name)
    if Commit.of_seal(commit.seal).files != commit.files:
        return  # 0.3.0 left gaps in the numbers of its parts
    (folder / LOG / commit.seal).write_text("")
    for name, size in present.items():
        if record := _RECORD.fullmatch(name):
            if record[2] == ".json" and size and int(record[1]) <= number:
                (folder / name).write_text("")
            elif record[2] != ".json" and int(record[1]) < number:
                _remove(folder, [name])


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
    parts = {name for name in names if is_part(name) or is_guard(name)}
    for location in sorted({posixpath.dirname(name) for name in parts}):
        output = _output_of(Url(root.fs, location))
        commit = newest(output) if output else None
        own = {name for name in parts if posixpath.dirname(name) == location}
        if not commit and (output or any(map(is_guard, own))):
            raise SourceError(
                f"{output or Url(root.fs, location)} is the output of a run that has not finished. "
                "Wait for it, or run it again."
            )
        if not output or not commit:  # a copy, made without the log
            parts -= own
            continue
        listed = {(output / name).location for name in commit.files if is_part(name)}
        if missing := sorted(filter(is_wanted, listed.difference(names))):
            raise SourceError(
                f"{Url(root.fs, missing[0])} is part of {output}, but was not there. If the output "
                "was just replaced, read it again; otherwise write it again."
            )
        here = own - listed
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
