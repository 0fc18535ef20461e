"""Experiments set against a baseline, seed by seed."""

import re
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit
from tabulate import tabulate

from algos.curves import Line

_CONFIDENCE = 0.95


class Estimate(NamedTuple):
    """A mean, and half the width of its 95% interval by Student's t. One value gives no width."""

    mean: float
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> Estimate:
        mean, count = float(np.mean(values)), len(values)
        if count == 1:
            return cls(mean, None)
        quantile = stdtrit(count - 1, (1 + _CONFIDENCE) / 2)
        return cls(mean, float(quantile * np.std(values, ddof=1) / count**0.5))


def paired_table(lines: Sequence[Line], baseline: Line, **columns: Sequence[str]) -> str:
    """A Markdown table of each line's score, its last value and its gain, then any `columns`."""
    steps = _compared_steps(lines)
    scores = [statistics.fmean(_scores(line, steps).values()) for line in lines]
    finals = [statistics.fmean(_scores(line, steps[-1:]).values()) for line in lines]
    decimals = _decimals([*scores, *finals], digits=3)
    table = {
        "": [" ".join(line.label.replace("|", r"\|").split()) for line in lines],
        "seeds": [len({*line.seeds}) for line in lines],
        "mean of the curve": [f"{score:,.{decimals}f}" for score in scores],
        f"at {steps[-1]:,.0f} steps": [f"{final:,.{decimals}f}" for final in finals],
        "paired gain in the mean (95% interval)": [
            "baseline" if x is baseline else _gain(x, baseline, steps, decimals) for x in lines
        ],
    }
    return tabulate(table | columns, "keys", "github", disable_numparse=True)


def _compared_steps(lines: Sequence[Line]) -> list[float]:
    """Those of the run with the fewest, within the span of every run.

    A curve rises, so its mean would be higher for a run that is only evaluated later.
    """
    runs = [(line.label, steps) for line in lines for steps, _ in line.curves]
    first, latest = max((steps[0], label) for label, steps in runs)
    last, shortest = min((steps[-1], label) for label, steps in runs)
    if first > last:
        raise ValueError(
            f"a run of {shortest} ends at step {last:,.0f}, "
            f"before one of {latest} has its first value at {first:,.0f}"
        )
    grids = (sorted({min(max(step, first), last) for step in steps}) for _, steps in runs)
    return min(grids, key=len)


def _scores(line: Line, steps: Sequence[float]) -> dict[int, float]:
    """Each seed's mean at these steps. Runs that repeat a seed are dependent, so count once."""
    means = line.at(steps).mean(1)
    return {seed: means[np.equal(line.seeds, seed)].mean() for seed in line.seeds}


def _gain(line: Line, baseline: Line, steps: Sequence[float], least_decimals: int) -> str:
    ours, theirs = _scores(line, steps), _scores(baseline, steps)
    if not (gains := [score - theirs[seed] for seed, score in ours.items() if seed in theirs]):
        return "no seed in common"
    mean, margin = Estimate.of(gains)
    form = f"+,.{max(least_decimals, _decimals([mean, margin or 0], digits=2))}f"
    if margin is None:
        return f"{mean:{form}} (one seed)"
    fewer = "" if ours.keys() == theirs.keys() else f", from {len(gains)} seeds"
    return f"{mean:{form}} ({mean - margin:{form}} to {mean + margin:{form}}){fewer}"


def _decimals(values: Sequence[float], digits: int) -> int:
    """As many as show these digits of the largest value."""
    largest = max((abs(value) for value in values if np.isfinite(value)), default=0)
    return max(0, digits - 1 - int(np.floor(np.log10(largest)))) if largest else 0


def find_baseline(lines: Sequence[Line], words: str | None = None) -> Line:
    """The line whose label has all `words`; without any, uniform replay or else the first."""
    wanted = (words or "buffer=uniform").replace(", ", ",").split()
    patterns = [rf"(?<![\w.-]){re.escape(word)}(?![\w.-])" for word in wanted]
    labels = [re.sub(r",\s", ",", line.label) for line in lines]
    found = {x: line for x, line in zip(labels, lines) if all(re.search(p, x) for p in patterns)}
    if not (found or words):
        return lines[0]
    for label, line in found.items():  # of several, one may be what all the others add to
        if all({*label.split(",")} <= {*other.split(",")} for other in found):
            return line
    raise ValueError(
        f"{len(found) or 'no'} lines have {' '.join(wanted)} in their labels; give --baseline the "
        f"words of one of these: {'; '.join(line.label for line in found.values() or lines)}"
    )
