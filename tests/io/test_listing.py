"""A file is read, or is known not to be data, or stops the job."""

import json
import os
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import write_files

import dask_reduce as dr
from dask_reduce.io.stores import Url


def put(path, x):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": [x]}), path)
    return path


def values(data):
    return dr.read(data).to_arrow()["x"].to_pylist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("000001_0", b""),
        ("000001_0", bytes(100)),
        ("b.orc", b"ORC"),
        ("k=1/license_plates.json", b"{}"),
        ("part-1.txt", b"x\n1"),
    ],
)
def test_a_file_that_may_hold_rows_stops_the_job(tmp_path, name, content):
    put(tmp_path / "000000_0", 1)
    put(tmp_path / name, 2).write_bytes(content)
    for data in (tmp_path, f"{tmp_path}/*", f"{tmp_path}/**"):
        with pytest.raises(dr.SourceError, match=f"{name} is .* rows may be missing"):
            dr.read(data)
    assert values(f"{tmp_path}/**/*0_0") == [1]


def test_what_is_known_not_to_be_data_is_skipped(tmp_path):
    put(tmp_path / "a.parquet", 1)
    put(tmp_path / "b.parquet._COPYING_", 2)
    for name in ("README.md", "LICENSE", "a.parquet.md5", "plan.json", "k=1_$folder$"):
        (tmp_path / name).touch()
    assert values(tmp_path) == values(f"{tmp_path}/*") == [1]


def test_a_pattern_that_names_text_files_reads_them(tmp_path):
    for i in range(2):
        (tmp_path / f"{i}.txt").write_text(f"x,y\n{i},5\n")
    assert values(f"{tmp_path}/*.txt") == [0, 1]


def test_a_pattern_follows_links_and_stops_at_a_folder_it_cannot_list(tmp_path, monkeypatch):
    lake = put(tmp_path / "lake/a/0.parquet", 1).parents[1]
    (lake / "b").symlink_to(put(tmp_path / "elsewhere/0.parquet", 2).parent)
    assert values(f"{lake}/*/*.parquet") == [1, 2]
    (lake / "a/loop").symlink_to(lake)
    assert values(f"{lake}/**/*.parquet") == [1, 2]

    def listdir(path, real=os.listdir):
        if path.endswith("/b"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "listdir", listdir)
    with pytest.raises(dr.SourceError, match="Permission denied"):
        dr.read(f"{lake}/*/*.parquet")


@pytest.mark.parametrize("name", ["o::p", "local:o", "data:o", "[o]"])
def test_a_name_is_taken_as_it_is(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "o/a.parquet", 1)
    put(tmp_path / name / "a.parquet", 2)
    for data in (name, f"{name}/*.parquet", tmp_path / name, f"file://{tmp_path}/{name}"):
        assert values(data) == [2]


def test_a_url_is_a_chain_only_if_a_protocol_follows(tmp_path):
    for name, x in (("o", 1), ("o::p", 2)):
        content = put(tmp_path / "a.parquet", x).read_bytes()
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{name}/a.parquet", content)
    assert values(f"memory://{tmp_path.name}/o::p") == [2]
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.parquet", content)
    assert values(f"zip://a.parquet::file://{tmp_path}/all.zip") == [2]


def log_batch(table, batch, *names):
    entries = ({"path": f"hdfs://old/place/{name}", "action": "add"} for name in names)
    (table / "_spark_metadata").mkdir(exist_ok=True)
    (table / "_spark_metadata" / batch).write_text("\n".join(["v1", *map(json.dumps, entries)]))


def test_only_what_a_spark_stream_committed_is_read(tmp_path):
    table = tmp_path / "lake/table"
    for x, name in enumerate(["k=a b/0", "k=a b/1", "k=c/1", "k=c/0"]):
        put(table / f"{name}.parquet", x)
    (table / "k=c/unfinished.parquet").write_bytes(b"PAR1")
    log_batch(table, "8", "k=a%20b/0.parquet")
    log_batch(table, "9.compact", "k=a%20b/0.parquet")
    log_batch(table, "10", "k=c/1.parquet")
    assert values(table) == values(table.parent) == values(f"{table}/*/*.parquet") == [0, 2]
    assert values(table / "k=c") == [2]
    with pytest.raises(dr.SourceNotFoundError, match="committed"):
        dr.read(table / "k=c/0.parquet")

    (table / "k=c/1.parquet").unlink()
    assert values(table / "k=a b") == [0]
    with pytest.raises(dr.SourceError, match="k=c/1.parquet was committed"):
        dr.read(table)
    log_batch(table, "12")
    with pytest.raises(dr.SourceError, match="lacks batch 11"):
        dr.read(table)


def test_only_what_databricks_committed_is_read(tmp_path):
    # Replaced, committed, left by a retried task, of a failed job, and older than the markers.
    names = [f"part-{x}-tid-{tid}-a-c000.parquet" for x, tid in enumerate([1, 2, 2, 3, 9])]
    for x, name in enumerate(names):
        put(tmp_path / name, x)
    for tid in (1, 2, 3):
        (tmp_path / f"_started_{tid}").touch()
    (tmp_path / "_committed_1").write_text(json.dumps({"added": names[:1], "removed": []}))
    (tmp_path / "_committed_2").write_text(json.dumps({"added": names[1:2], "removed": names[:1]}))
    assert values(tmp_path) == values(f"{tmp_path}/*.parquet") == [1, 4]

    put(tmp_path / "other.parquet", 5)
    with pytest.raises(dr.SourceError, match="other.parquet is in no _committed_"):
        dr.read(tmp_path)
    (tmp_path / "_committed_3").touch()
    with pytest.raises(dr.SourceError, match="_committed_3 cannot be read"):
        dr.read(tmp_path)


def test_a_transactional_hive_table_is_refused(tmp_path):
    for name in ("base_0000002", "delta_0000001_0000001_0000"):
        write_files(tmp_path / name, {"x": [1]})
    with pytest.raises(dr.SourceError, match="transactional Hive table"):
        dr.read(tmp_path)


class CachesListings(MemoryFileSystem):
    """As adlfs: a file's details come from its folder's listing, and one path is forgotten."""

    def ls(self, path, detail=True, **options):
        self.dircache[path] = super().ls(path, detail=True)
        return super().ls(path, detail=detail)

    def info(self, path, **options):
        known = (entry for entry in self.dircache.get(self._parent(path), ()))
        return next((e for e in known if e["name"] == path), None) or super().info(path)

    def invalidate_cache(self, path=None):
        for cached in [path] if path else list(self.dircache):
            self.dircache.pop(cached, None)


def test_a_rewritten_file_is_noticed_behind_a_cached_listing(tmp_path):
    fs, folder = CachesListings(), f"/{tmp_path.name}"
    fs.pipe(f"{folder}/a.parquet", put(tmp_path / "a.parquet", "a").read_bytes())
    lake = dr.read(Url(fs, folder))
    fs.pipe(f"{folder}/a.parquet", put(tmp_path / "a.parquet", "longer").read_bytes())
    with pytest.raises(dr.SourceChangedError):
        lake.compute()


@pytest.mark.parametrize("ending", [".bak", "~", ".tmp", ".inprogress", ".OLD"])
def test_a_backup_is_not_read_beside_its_original(tmp_path, ending):
    put(tmp_path / "a.parquet", 1)
    spare = put(tmp_path / f"a.parquet{ending}", 2)
    for data in (tmp_path, f"{tmp_path}/*"):
        with pytest.raises(dr.SourceError, match="may be there twice"):
            dr.read(data)
    assert values(f"{tmp_path}/*.parquet") == [1]
    assert values(spare) == values(f"{tmp_path}/*{ending}") == [2]


def test_what_a_volume_or_a_desktop_adds_is_skipped(tmp_path):
    put(tmp_path / "a.parquet", 1)
    put(tmp_path / "lost+found/#12", 2)
    for name in ("Icon\r", "a.parquet:Zone.Identifier", "README.md~"):
        (tmp_path / name).touch()
    assert values(tmp_path) == values(f"{tmp_path}/**") == [1]
