"""fsspec still has the two helpers, and the fallbacks agree with them."""

import gzip
import io

import pytest

from dask_reduce._compat.fsspec_helpers import decompressed, glob_matcher

PATHS = ["/t", "/t/a.pq", "/t/b.csv", "/t/k=1/a.pq", "/t/k=1/j=2/a.pq", "/u/a.pq"]


@pytest.mark.parametrize("compression", ["gzip", None])
def test_decompression(monkeypatch, compression):
    def content():
        stored = io.BytesIO(gzip.compress(b"x,y") if compression else b"x,y")
        with decompressed(stored, compression) as stream:
            return stream.read()

    assert content() == b"x,y"
    monkeypatch.delattr("fsspec.compression.compr")  # fails if fsspec has dropped it
    assert content() == b"x,y"


@pytest.mark.parametrize("pattern", ["/t/*", "/t/**", "/t/**/*.pq", "/?/[!b].*", "/t/*/a.pq"])
def test_globs(monkeypatch, pattern):
    expected = list(filter(glob_matcher(pattern), PATHS))
    monkeypatch.delattr("fsspec.utils.glob_translate")  # fails if fsspec has dropped it
    assert list(filter(glob_matcher(pattern), PATHS)) == expected != []
