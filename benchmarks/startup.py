"""What a command costs before it has any data to speak of: imports, help and compilation."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from harness import run_jobs, timed, verdict
from lake import table

START_SECONDS, COMPILE_SECONDS = 0.3, 15
#: `apply` uses the plan that `run` writes.
COMMANDS = {
    "run": "lake.parquet --target label --output run --overwrite",
    "apply": "run/plan.json lake.parquet --output apply --overwrite",
    "profile": "lake.parquet",
    "rank": "lake.parquet --target label",
    "tree": "lake.parquet --target label",
    "bin": "lake.parquet",
    "pca": "lake.parquet",
    "sample": "lake.parquet --rows 100 --output sample --overwrite",
    "dependencies": "lake.parquet --max-lhs 2",
}


def python(*arguments, **options):
    return lambda: subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True, **options
    )


def start():
    print("\nA whole process, best of 7")
    works = {
        "import dask_reduce": python("-c", "import dask_reduce"),
        "dask-reduce --help": python("-m", "dask_reduce", "--help"),
    }
    for name in COMMANDS:
        works[f"dask-reduce {name} --help"] = python("-m", "dask_reduce", name, "--help")
    seconds = {}
    for name, work in works.items():
        seconds[name], _ = timed(work)
        print(f"  {name:44}{seconds[name]:8.3f} s", flush=True)
    worst = max(seconds.values())
    verdict(worst < START_SECONDS, f"at most {worst:.2f} s; the target is {START_SECONDS} s")


def commands():
    print(f"\n{'Each command on 1,000 rows':30}{'cold':>10}{'warm':>10}{'compiling':>12}")
    worst = 0
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(table(0, rows=1000), Path(folder, "lake.parquet"))
        for name, arguments in COMMANDS.items():
            env = os.environ | {"NUMBA_CACHE_DIR": str(Path(folder, "kernels", name))}
            work = python("-m", "dask_reduce", name, *arguments.split(), cwd=folder, env=env)
            cold, _ = timed(work, runs=0, warm=False)
            warm, _ = timed(work, runs=2, warm=False)
            print(f"  {name:28}{cold:8.2f} s{warm:8.2f} s{cold - warm:10.2f} s", flush=True)
            worst = max(worst, cold - warm)
    verdict(worst < COMPILE_SECONDS, f"at most {worst:.1f} s; the target is {COMPILE_SECONDS} s")


if __name__ == "__main__":
    run_jobs(start, commands)
