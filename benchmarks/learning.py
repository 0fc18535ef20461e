"""Runs the learning studies, and prints their tables. Run one again to go on where it stopped."""

import json
import re
import shutil
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Literal

import tyro

from algos.comparison import paired_table
from algos.curves import Curve, Line, read_curve
from algos.plots import plot_panels
from algos.runs import Run
from benchmarks.studies import STUDIES

Name = Literal[tuple(STUDIES)]
PUBLISHED = Path(__file__).parent / "curves"
_EVERY_RUN = {"compile": True, "threads": 1, "progress": False}


def read_lines(name: str, curves: Path = PUBLISHED) -> list[Line]:
    """The arms of a study that have finished runs."""
    lines = {arm: Line(arm) for arm in STUDIES[name].arms}
    file = curves / f"{name}.jsonl"
    for run in map(json.loads, file.read_text().splitlines() if file.exists() else ()):
        lines[run["arm"]].add(run["seed"], ([*map(int, run["curve"])], [*run["curve"].values()]))
    return [line for line in lines.values() if line.curves]


def table_of(name: str, curves: Path = PUBLISHED) -> str:
    """The paired table of a study, against its first arm."""
    if not (lines := read_lines(name, curves)):
        raise SystemExit(f"{curves} holds no finished run of {name}")
    columns = {head: [cell(x, lines[0]) for x in lines] for head, cell in STUDIES[name].also}
    return paired_table(lines, lines[0], **columns)


def _train(name: str, arm: str, seed: int, folder: Path) -> Curve:
    """A run takes minutes, so one that was stopped begins anew, and stays true to its seed."""
    study, out = STUDIES[name], folder / "-".join([*re.findall(r"\w+", arm.lower()), str(seed)])
    shutil.rmtree(out, ignore_errors=True)
    study.train(_EVERY_RUN | study.common | study.arms[arm] | {"seed": seed, "out": out}, folder)
    shutil.rmtree(out / "checkpoint")  # its buffer is most of a run's size
    return read_curve(Run(out), study.metric)


def _finish(name: str, out: Path, jobs: int) -> None:
    study, folder = STUDIES[name], out / name
    folder.mkdir(parents=True, exist_ok=True)
    done = {(line.label, seed) for line in read_lines(name, out) for seed in line.seeds}
    left = [(arm, seed) for seed in study.seeds for arm in study.arms if (arm, seed) not in done]
    pool = ProcessPoolExecutor(jobs)  # whose processes compile once for all their runs
    try:
        runs = {pool.submit(_train, name, *run, folder): run for run in left}
        for finished in as_completed(runs):
            (arm, seed), (steps, values) = runs[finished], finished.result()
            curve = {int(step): round(value, 2) for step, value in zip(steps, values)}
            with open(out / f"{name}.jsonl", "a") as file:
                print(json.dumps({"arm": arm, "seed": seed, "curve": curve}), file=file)
    finally:
        pool.kill_workers()  # a run would answer SIGTERM, and its process take up the next


def main(
    studies: tyro.conf.Positional[list[Name]],
    out: Path = Path("studies"),
    jobs: int = 1,
    published: bool = False,
) -> None:
    """Run studies. Each leaves its runs in OUT/STUDY, and its curves in a JSONL file and a picture.

    Args:
        studies: Which ones.
        out: The folder for their results.
        jobs: How many runs train at once, each on one thread.
        published: Train nothing, and show the curves that the manual reports.
    """
    for name in studies:
        if not published:
            _finish(name, out, jobs)
        curves, metric = PUBLISHED if published else out, STUDIES[name].metric
        print(f"{name}: {metric}\n\n{table_of(name, curves)}\n")
        plot_panels({name: read_lines(name, curves)}, out / f"{name}.png", metric)


if __name__ == "__main__":
    tyro.cli(main)
