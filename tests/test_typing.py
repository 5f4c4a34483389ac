import subprocess
import sys


def test_the_aliases_work_at_run_time_and_load_no_slow_library():
    code = (
        "import sys; from dask_reduce.typing import *;"
        "Data | None, Columns | None, TargetLike | None, Seed | None;"
        "print({'numpy', 'pandas', 'pyarrow', 'dask'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
