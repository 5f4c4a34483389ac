"""The size of an exact copy, against DuckDB's with Zstandard and Parquet version 2.

REAL_TABLES is a folder with celeba, diabetes, diamonds and hotel as NAME.parquet.
"""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
from clicks import click_lake
from harness import verdict
from tables import lineitem

import dask_reduce as dr


def inputs(folder):
    if "REAL_TABLES" in os.environ:
        yield from ((p.stem, p) for p in sorted(Path(os.environ["REAL_TABLES"]).glob("*.parquet")))
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/flights_lake.py"))
    example["write_lake"](folder / "flights")
    yield "flights", folder / "flights"
    yield "lineitem", lineitem(0.3, "parquet")
    yield "clicks", click_lake()


def main():
    print("\nSizes as a share of DuckDB's; the target for an exact copy is at most 1")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for table, path in inputs(folder):
            files, rival = path / "**/*.parquet" if path.is_dir() else path, folder / "rival"
            options = "format parquet, compression zstd, parquet_version v2"
            duckdb.execute(f"copy (from read_parquet(?)) to '{rival}' ({options})", [str(files)])
            out = folder / f"{table}-copy"
            command = [sys.executable, "-m", "dask_reduce", "run", path, "--max-loss=0", "-o", out]
            subprocess.run(command, check=True, capture_output=True)
            copy = sum(part.stat().st_size for part in out.glob("data/*.parquet"))
            plain = dr.write_parquet(path, folder / f"{table}-plain").bytes
            size = rival.stat().st_size
            verdict(
                copy <= size, f"{table:10}copy {copy / size:.3f}, write_parquet {plain / size:.3f}"
            )


if __name__ == "__main__":
    main()
