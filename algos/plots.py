"""Pictures of learning curves."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from algos.runs import Run
from storages.files.archive import FilePath
from storages.inspection import draw_chances

Rows = Sequence[Mapping[str, float]]

# Settings that tell repeats of one experiment apart, rather than experiments.
_INCIDENTAL = {"seed", "out", "resume", "device", "threads", "progress", "checkpoint_seconds"}
_MAIN = ("algorithm", "env", "buffer", "recurrent")
_WINDOW = {"num_items", "ck", "min_ck"}


def plot_run(rows: Rows, title: str, path: FilePath) -> None:
    """Draw one run's returns, above ERE's window if it has one, and its eta and beta."""
    with_window = [row for row in rows if row.keys() >= _WINDOW]
    heights = [2, 1.4, 1] if with_window else [2, 1]
    figure = Figure(figsize=(7, 1.8 * sum(heights)), layout="constrained")
    returns, *windows, betas = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    if with_window:
        _draw_window(windows[0], with_window)
    returns.plot(*_column(rows, "train_return"), alpha=0.6, label="while exploring")
    returns.plot(*_column(rows, "eval_return"), "o-", label="evaluation")
    returns.set_title(title, parse_math=False)
    returns.set_ylabel("episode return")
    returns.legend()
    betas.set_xlabel("steps")
    for axes, name, color in (betas, "beta", "C2"), (betas.twinx(), "eta", "C3"):
        steps, values = _column(rows, name)
        axes.plot(steps, values, color)
        axes.set_ylabel(name if values else f"{name} (not used)", color=color)
        axes.ticklabel_format(axis="y", useOffset=False)
    _save(figure, path)


def _draw_window(axes: Axes, rows: Rows) -> None:
    """In each round the window shrinks from all that is stored to its smallest."""
    (steps, stored), (_, smallest) = _column(rows, "num_items"), _column(rows, "min_ck")
    axes.fill_between(steps, smallest, stored, color="C4", alpha=0.15)
    axes.plot(steps, stored, "C7--", label="stored")
    axes.plot(*_column(rows, "ck"), "C4", label="mean window")
    axes.plot(steps, smallest, "C4:", label="smallest window")
    axes.set(ylabel="newest items drawn from", ylim=(0, None))
    axes.legend()


def plot_runs(runs: Sequence[FilePath], path: FilePath, metric: str = "eval_return") -> None:
    """Compare runs. Those that differ only in seed share a line, with their range shaded."""
    opened = [Run(run) for run in runs]
    settings = [vars(run.read_settings()) for run in opened]
    varying = [n for n in settings[0] if n not in _INCIDENTAL and len({s[n] for s in settings}) > 1]
    groups = defaultdict(list)
    for run, values in zip(opened, settings):
        curve = _column(run.read_metrics(), metric)
        if not curve[0]:
            raise ValueError(f"{run.folder} has no {metric} in its metrics yet")
        groups[tuple(values[name] for name in varying)].append(curve)

    # Defaults follow from the main settings, so name the others only where they must be.
    named = [index for index, name in enumerate(varying) if name in _MAIN]
    if len({tuple(key[index] for index in named) for key in groups}) < len(groups):
        named = list(range(len(varying)))
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for key, curves in groups.items():
        last = min(steps[-1] for steps, _ in curves)
        grid = sorted({step for steps, _ in curves for step in steps if step <= last})
        table = np.array([np.interp(grid, *curve) for curve in curves])
        label = [f"{varying[index]}={key[index]}" for index in named] + [f"{len(curves)} run(s)"]
        axes.plot(grid, table.mean(0), ".-", label=", ".join(label))
        axes.fill_between(grid, table.min(0), table.max(0), alpha=0.15)
    shared = [settings[0][name] for name in ("algorithm", "env") if name not in varying]
    axes.set_title(" on ".join(shared), parse_math=False)
    axes.set(xlabel="steps", ylabel=f"{metric} (mean and range over seeds)")
    for text in axes.legend().get_texts():
        text.set_parse_math(False)
    _save(figure, path)


def plot_chances(buffers: Sequence[Any], path: FilePath) -> None:
    """Draw the buffers' priorities, beside each age's chance of being drawn from its buffer."""
    drawn = [draw_chances(buffer) for buffer in buffers]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    priorities = np.concatenate([priorities for _, priorities, _ in drawn])
    edges = np.geomspace(priorities.min() / 1.1, priorities.max() * 1.1, 51)
    left.hist(priorities, edges.tolist())
    left.set(xscale="log", xlabel="priority", ylabel="items")
    for ages, _, chances in drawn:
        groups = np.array_split(np.stack([ages, chances * len(ages)], 1), min(len(ages), 200))
        right.plot(*np.array([group.mean(0) for group in groups]).T)
    right.set(xlabel="age in rows", ylabel="chance, over that of a uniform draw", ylim=(0, None))
    _save(figure, path)


def _save(figure: Figure, path: FilePath) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _column(rows: Rows, name: str) -> tuple[list[Any], list[Any]]:
    found = [row for row in rows if name in row]
    return [row["steps"] for row in found], [row[name] for row in found]
