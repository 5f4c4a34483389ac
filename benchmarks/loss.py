"""Whether the main job keeps its promise, as LightGBM finds on unseen rows, and what that costs.

python benchmarks/loss.py [JOB ...] [OPTION ...]

promise     Seeded runs of every case: the claimed loss, and the checked one.
size        The output's bytes against a plain sample's. It runs only if named.
clicks      Time, memory and loss of the command on 4 million rows.
clicks_10x  Time and memory on 40 million rows. It runs only if named.
real_times  The command's time on real tables, against an earlier release.

REAL_TABLES is a folder with celeba, diabetes, diamonds and hotel as NAME.parquet.
PREVIOUS_RELEASE is the source folder of the earlier release.
"""

import argparse
import contextlib
import functools
import json
import os
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import psutil
import scipy.stats
from clicks import FILES, click_lake
from harness import verdict
from loss_cases import CASES, FLIGHTS, FLIGHTS_EXCLUDE, HOTEL_EXCLUDE, click_log, real_path
from loss_check import MAX_LOSS, Loss, is_reduced, losses, read, train
from loss_rival import rival_of

import dask_reduce as dr

GIB = 1 << 30
SCHEDULERS = {"threads": [], "workers": ["--workers", "2", "--memory-limit", "2GiB"]}
SIZE_CASES = ("diamonds_price", "diamonds_cut", "diabetes", "celeba", "hotel", "flights", "clicks")
SIZE_TARGETS = {"default": 3.5, "compact": 7}
TRAINING_TARGET = 3


@dataclass
class Run:
    """One fit of one case."""

    name: str
    verdict: str
    losses: list[Loss]
    reduced: bool
    fault: str | None


@dataclass
class Size:
    """One output against the plain sample. A ratio above 1 is in the output's favour."""

    case: str
    seed: int
    losses: dict[str, list[Loss]]  # by the way of training
    same_loss: float
    same_limits: float
    training: float | None


@dataclass
class Command:
    """One finished `dask-reduce run`."""

    seconds: float
    peak_bytes: int
    result: dict


@functools.lru_cache(maxsize=8)
def table_of(make, seed, rows):
    """Cases that share a table share its baseline too."""
    return make(seed, rows)


def stored_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*.parquet"))


def transformed(reducer, table):
    return reducer.transform(table.unseen.drop(columns=table.target))


def flagged(loss):
    return f"{loss}{' DOUBLED' if loss.doubled else ' OVER' if loss.exceeded else ''}"


def case_table(name, seed, scale):
    case = CASES[name]
    return table_of(case.make, 0 if case.one_table else seed, int(case.rows * scale))


def reduce_table(table, seed, **options):
    """The fitted Reducer, its output as read back, the output's bytes, and the seconds taken."""
    roles = {"exclude": list(table.exclude) or None, "group": table.group, "weights": table.weights}
    reducer = dr.Reducer(max_loss=MAX_LOSS, random_state=seed, **roles, **options)
    with tempfile.TemporaryDirectory() as folder:
        path, out = table.source, Path(folder, "out")
        if not isinstance(path, Path):
            table.source.to_parquet(path := Path(folder, "input.parquet"), index=False)
        start, lake = time.perf_counter(), dr.read(path)
        dr.write_parquet(reducer.fit(lake, table.target).reduce(lake), out)
        seconds = time.perf_counter() - start
        return reducer, read(out), stored_bytes(out), seconds


def run_case(name, seed, scale):
    case, table = CASES[name], case_table(name, seed, scale)
    reducer, small, stored, seconds = reduce_table(table, seed, **case.options)
    ratio = table.zstandard_bytes / stored
    quality, small_unseen = reducer.quality_, transformed(reducer, table)
    found = losses(table, small, small_unseen, case.options.get("by"))
    fault = case.expect and case.expect(table, reducer, small, small_unseen)
    claimed = "      -" if pd.isna(quality.loss) else f"{quality.loss:+.4f}"
    main, *others = map(flagged, found)
    print(
        f"  {name:20}{seed:3} {quality.verdict:10}claimed {claimed}, checked {main:22}"
        f"{ratio:8,.1f}x{seconds:7.1f} s",
        *others,
        *([f"FAULT: {fault}"] if fault else []),
        sep="; ",
        flush=True,
    )
    reduced = is_reduced(table, small, small_unseen)
    return Run(f"{name} {seed}", quality.verdict, found, reduced, fault)


def listed(names):
    return f" ({', '.join(names)})" if names else ""


def print_totals(runs, failed):
    within = [run for run in runs if run.verdict == "within"]
    over = [run.name for run in within if any(loss.exceeded for loss in run.losses)]
    doubled = [run.name for run in within if any(loss.doubled for loss in run.losses)]
    others = [run for run in runs if run.verdict != "within"]
    harmed = [run.name for run in others if any(loss.exceeded for loss in run.losses)]
    faults = [run.name for run in runs if run.fault]
    verdicts = Counter(run.verdict for run in runs)
    print(f"\n  {len(runs)} runs{listed([f'{n} {name}' for name, n in verdicts.items()])}")
    print(f"  {sum(run.reduced for run in within)} of {len(within)} within reduced anything")
    verdict(
        len(over) <= 0.05 * len(within),
        f"{len(over)} of {len(within)} within exceed a limit by more than the noise{listed(over)}; "
        "the target is at most 5%",
    )
    verdict(not doubled, f"{len(doubled)} double a limit{listed(doubled)}; the target is none")
    verdict(not harmed, f"{len(harmed)} with another verdict exceed a limit{listed(harmed)}")
    verdict(not faults, f"{len(faults)} break their case's own expectation{listed(faults)}")
    verdict(not failed, f"{len(failed)} raised an error{listed(failed)}")


def run_cases(run, names, options):
    """The results of `run(name, seed)` for each case and seed, and the runs that raised."""
    results, failed = [], []
    for name in options.case or names:
        if CASES[name].real and "REAL_TABLES" not in os.environ:
            print(f"  {name} is skipped: REAL_TABLES is not set")
            continue
        first = options.first_seed
        for seed in range(first, first + (options.seeds or CASES[name].seeds)):
            try:
                results.append(run(name, seed))
            except Exception as error:  # counted, so that one case does not cost the others
                if options.traceback:
                    raise
                print(f"  {name:20}{seed:3} {type(error).__name__}: {error}", flush=True)
                failed.append(f"{name} {seed}")
    return results, failed


def promise(options):
    print(f"\nThe promise of max_loss={MAX_LOSS}; sizes are against the input as Zstandard Parquet")
    print_totals(*run_cases(functools.partial(run_case, scale=options.scale), CASES, options))


def measure_size(name, seed, scale, compact):
    table, options = case_table(name, seed, scale), CASES[name].options
    by = options.get("by")
    rival = rival_of(f"{name}-{0 if CASES[name].one_table else seed}", table, by)
    if compact:
        options = options | {"compact": True}
    reducer, small, stored, fit_seconds = reduce_table(table, seed, **options)
    small_unseen = transformed(reducer, table)
    found = {"weighted": losses(table, small, small_unseen, by)}
    if not compact:
        found["unweighted"] = found["weighted"]
        if "sample_weight" in small:
            found["unweighted"] = losses(
                table, small.drop(columns="sample_weight"), small_unseen, by
            )

    share = max(loss.share for each in found.values() for loss in each)
    rows = rival.rows_for(share)
    same_loss, same_limits = rival.stored_bytes(rows), rival.stored_bytes(rival.rows_for(1))
    training = None
    if compact:
        # An output without features needs no training, and is timed as a millisecond.
        seconds = max(train(table, small, small_unseen).seconds, 1e-3)
        training = rival.training_seconds(rows) / seconds
    size = Size(name, seed, found, same_loss / stored, same_limits / stored, training)
    print(
        f"  {name:20}{seed:3} {reducer.quality_.verdict:10}{len(small):10,}{stored / 1e3:9,.1f}"
        f"{share:7.2f}{rows:12,}{same_loss / 1e3:10,.1f}{size.same_loss:7.2f}x"
        f"{same_limits / 1e3:12,.1f}{size.same_limits:7.2f}x{fit_seconds:7.1f} s"
    )
    print(f"{'':6}{table.zstandard_bytes / stored:.2f}x smaller than the input")
    for way, each in found.items():
        print(f"{'':6}{way:12}{'; '.join(map(flagged, each))}", flush=True)
    if compact:
        print(f"{'':6}LightGBM trains {training:.1f}x as fast as on the sample", flush=True)
    return size


def mean_ratio(sizes, ratio):
    """The geometric mean, in which each case counts once however many seeds it has."""
    seeds = Counter(size.case for size in sizes)
    ratios = [getattr(size, ratio) for size in sizes]
    return scipy.stats.gmean(ratios, weights=[1 / seeds[size.case] for size in sizes])


def print_size_totals(sizes, mode):
    def none_of(bad, text):
        names = [f"{size.case} {size.seed}" for size in bad]
        verdict(not names, f"{len(names)} of {len(sizes)} {text}{listed(names)}")

    print(f"\n  {mean_ratio(sizes, 'same_limits'):.2f}x smaller than the sample within the limits")
    mean, target = mean_ratio(sizes, "same_loss"), SIZE_TARGETS[mode]
    text = f"{mean:.2f}x smaller than the sample of the same loss"
    verdict(mean >= target, f"{text}; the target is {target}x")
    if mode == "compact":
        mean = mean_ratio(sizes, "training")
        text = f"LightGBM trains {mean:.2f}x as fast as on that sample"
        verdict(mean >= TRAINING_TARGET, f"{text}; the target is {TRAINING_TARGET}x")
    else:
        none_of([size for size in sizes if size.same_loss < 1], "are larger than that sample")
    for way in sizes[0].losses:
        over = [size for size in sizes if any(loss.exceeded for loss in size.losses[way])]
        none_of(over, f"exceed a limit by more than the noise, {way}")


def size(options):
    print(
        "\nThe output against a uniform sample of the raw rows, without the excluded columns, as\n"
        "Zstandard Parquet. `loss` is the output's worst loss as a share of its limit; the\n"
        "default is trained both with and without weights. The targets are against the smallest\n"
        "sample that loses no more, where a negative loss counts as 0. The smallest sample within\n"
        "the limits keeps no margin, so it is the harder rival. A sample is at most the whole\n"
        "table. Means are geometric."
    )
    for mode in options.mode or SIZE_TARGETS:
        print(f"\n  {mode:34}{'the output':>26}{'sample of the same loss':>30}", end="")
        print(f"{'within the limits':>20}\n{'rows':>46}{'kB':>9}{'loss':>7}", end="")
        print(f"{'rows':>12}{'kB':>10}{'ratio':>8}{'kB':>12}{'ratio':>8}{'fit':>9}")
        run = functools.partial(measure_size, scale=options.scale, compact=mode == "compact")
        sizes, failed = run_cases(run, SIZE_CASES, options)
        if sizes:
            print_size_totals(sizes, mode)
        verdict(not failed, f"{len(failed)} raised an error{listed(failed)}")


def resident_bytes(process):
    """Of the process and all its descendants. Pages that they share count for each."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += each.memory_info().rss
    return total


def run_command(arguments, out, release=None):
    """Runs the installed package, or else the one in the folder `release`."""
    command = [sys.executable, "-m", "dask_reduce", "run", *arguments, "-o", out, "--json"]
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryFile("w+") as output:
        # `python -m` looks in the working directory first, so that decides which package runs.
        with open(Path(empty, "errors.txt"), "w+") as errors:
            start, peak = time.perf_counter(), 0
            process = psutil.Popen(command, cwd=release or empty, stdout=output, stderr=errors)
            while process.poll() is None:
                peak = max(peak, resident_bytes(process))
                time.sleep(0.05)
            seconds = time.perf_counter() - start
            if process.returncode:
                errors.seek(0)
                raise RuntimeError(f"run exited with {process.returncode}:\n{errors.read()}")
        output.seek(0)
        return Command(seconds, peak, json.load(output))


def measure_clicks(table, schedulers, gibibytes, times=None, check=True):
    """`gibibytes` is the memory target on threads, and `times` that of time, if there is one."""
    with tempfile.TemporaryDirectory() as folder:
        run_command([click_lake(2, 10_000), "--target", "click"], Path(folder, "warm"))  # compiles
        # All commands go first, so that none has to share the memory with LightGBM's rows.
        arguments = [table.source, "--target", "click"]
        commands = {
            name: run_command([*arguments, *SCHEDULERS[name]], Path(folder, name))
            for name in schedulers
        }
        for name, command in commands.items():
            out, quality = Path(folder, name), command.result["quality"]
            ratio = table.zstandard_bytes / stored_bytes(out / "data")
            print(f"\n{command.result['before']['rows']:,} clicks, on {name}")
            print(f"  {quality['headline']}")
            peak = command.peak_bytes / GIB
            print(f"  {command.seconds:.1f} s, {peak:.2f} GiB in all; {ratio:,.1f}x smaller")
            if name == "threads":
                verdict(peak < gibibytes, f"{peak:.2f} GiB; the target is {gibibytes} GiB")
            compare_with_judge(command, times)
            if check:
                check_output(table, command, out)


def compare_with_judge(command, times):
    seconds = command.result["quality"].get("training_seconds")
    if not seconds:
        return verdict(False, "the result does not give the judge's training time")
    ratio = command.seconds / seconds[0]
    text = f"{ratio:.1f}x one training of the judge on all rows ({seconds[0]:.1f} s)"
    return verdict(ratio <= times, f"{text}; the target is {times}x") if times else print(" ", text)


def check_output(table, command, out):
    seconds = table.baseline.seconds
    print(f"  {command.seconds / seconds:.1f}x one training of LightGBM ({seconds:.1f} s)")
    small_unseen = transformed(dr.load(out / "plan.json"), table)
    for loss in losses(table, read(out / "data"), small_unseen):
        verdict(not loss.exceeded, f"LightGBM's loss: {loss}; the limit is {loss.limit}")


def clicks(options):
    table = table_of(click_log, 0, int(CASES["clicks"].rows * options.scale))
    measure_clicks(table, options.on or SCHEDULERS, 1.5, times=5)


def clicks_10x(options):
    table = click_log(0, int(10 * CASES["clicks"].rows * options.scale), 10 * FILES)
    measure_clicks(table, options.on or SCHEDULERS, 3, check=options.check)


def real_commands(folder):
    """The arguments for each whole real table. The flights are written to `folder`."""

    def excluding(globs):
        return [word for glob in globs for word in ("--exclude", glob)]

    if "REAL_TABLES" in os.environ:
        yield "diamonds_price", [real_path("diamonds"), "--target", "price"]
        yield "diamonds_cut", [real_path("diamonds"), "--target", "cut"]
        yield "hotel", [real_path("hotel"), "--target", "is_canceled", *excluding(HOTEL_EXCLUDE)]
        yield "diabetes", [real_path("diabetes"), "--target", "readmit30", "--group", "patient_nbr"]
        yield "celeba", [real_path("celeba"), "--target", "Bald"]
    else:
        print("  all but the flights are skipped: REAL_TABLES is not set")
    FLIGHTS["write_lake"](folder)
    yield "flights", [folder, "--target", "late", *excluding(FLIGHTS_EXCLUDE)]


def real_times(options):
    if "PREVIOUS_RELEASE" not in os.environ:
        print("\nreal_times is skipped: PREVIOUS_RELEASE is not set")
        return
    previous = Path(os.environ["PREVIOUS_RELEASE"]).resolve()
    if not (previous / "dask_reduce").is_dir():
        sys.exit(f"PREVIOUS_RELEASE has no dask_reduce folder: {previous}")
    print(f"\nReal tables against the previous release, best of {options.repeats}; target 1.5x")
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in real_commands(Path(folder, "flights")):
            if options.case and name not in options.case:
                continue
            seconds = {previous: [], None: []}
            for _ in range(options.repeats):
                for release, times in seconds.items():
                    with tempfile.TemporaryDirectory() as parent:
                        times.append(run_command(arguments, Path(parent, "out"), release).seconds)
            old, new = map(min, seconds.values())
            verdict(new <= 1.5 * old, f"{name:16}{new:6.1f} s for {old:5.1f} s: {new / old:.2f}x")


def main():
    jobs = {job.__name__: job for job in (promise, size, clicks, clicks_10x, real_times)}
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"cases: {', '.join(CASES)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("jobs", nargs="*", metavar="JOB")
    add("--case", action="append", choices=CASES, metavar="NAME", help="may be repeated")
    add("--seeds", type=int, metavar="N", help="runs of each case, instead of its own number")
    add("--first-seed", type=int, default=0, metavar="K")
    add("--scale", type=float, default=1, help="multiplies the rows of generated tables")
    add("--traceback", action="store_true", help="stop at the first error of a case")
    add("--mode", action="append", choices=SIZE_TARGETS, help="run size only in this mode")
    add("--on", action="append", choices=SCHEDULERS, help="run the click lake only on this")
    add("--check", action="store_true", help="train LightGBM in clicks_10x too, which is slow")
    add("--repeats", type=int, default=2, help="of each command in real_times; the first compiles")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(jobs):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")
    default = ["promise"] if options.case else ["promise", "clicks", "real_times"]
    for name in options.jobs or default:
        jobs[name](options)


if __name__ == "__main__":
    main()
