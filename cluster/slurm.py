"""Run one dask-reduce command on SLURM workers, with mutual TLS. Needs dask-jobqueue.

python cluster/slurm.py --tls FOLDER --jobs 20 -- run LAKE --target late --output OUT

The scheduler and the client run here. The nodes must share this Python, this folder, the
certificates and the data.
"""

import argparse
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import dask
import yaml
from dask_jobqueue import SLURMCluster
from distributed import Security

SETTINGS = Path(__file__).resolve().with_name("dask.yaml")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tls", required=True, type=Path, help="from certificates.sh")
    parser.add_argument("--jobs", type=int, default=4, help="SLURM jobs, of one worker each")
    parser.add_argument("--cores", type=int, default=4, help="for each job")
    parser.add_argument("--memory", default="8GiB", help="for each job")
    parser.add_argument("--walltime", default="02:00:00")
    parser.add_argument("--queue")
    parser.add_argument("--account")
    parser.add_argument("--interface", help="the network that the nodes share, such as ib0")
    parser.add_argument("--wait", default="3600", help="seconds that the jobs may be queued")
    parser.add_argument("command", nargs="+", help="what follows dask-reduce, after --")
    options = parser.parse_args()
    options.tls = options.tls.resolve()
    if not (options.tls / "ca.pem").exists():
        parser.error(f"{options.tls} holds no certificates. cluster/certificates.sh makes them.")
    return options


def main() -> int:
    options = parse()
    dask.config.update(dask.config.config, yaml.safe_load(SETTINGS.read_text()))
    files = {
        f"tls_{role}_{part}": str(options.tls / f"{role}.{suffix}")
        for role in ("scheduler", "worker", "client")
        for part, suffix in (("cert", "pem"), ("key", "key"))
    }
    with SLURMCluster(
        cores=options.cores,
        processes=1,
        memory=options.memory,
        walltime=options.walltime,
        queue=options.queue,
        account=options.account,
        interface=options.interface,
        job_name="dask-reduce",
        security=Security(True, tls_ca_file=str(options.tls / "ca.pem"), **files),
        scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
        job_script_prologue=[f"export DASK_CONFIG={shlex.quote(str(SETTINGS))}"],
    ) as cluster:
        cluster.scale(jobs=options.jobs)
        where = ["--scheduler", cluster.scheduler_address, "--tls", str(options.tls)]
        command = [sys.executable, "-m", "dask_reduce", *options.command, *where]
        with subprocess.Popen([*command, "--wait", options.wait]) as client:
            # The client cleans up first; leaving the cluster then cancels the jobs.
            signal.signal(signal.SIGTERM, lambda number, frame: client.terminate())
            signal.signal(signal.SIGINT, lambda number, frame: None)
            return client.wait()


if __name__ == "__main__":
    sys.exit(main())
