"""Draw the manual's pictures: speed from its tables, and learning from the studies' curves."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from algos.comparison import Estimate
from algos.curves import shared_steps
from benchmarks.contest import OURS_WITH_OUT
from benchmarks.learning import read_lines
from benchmarks.studies import STUDIES

DOCS = Path(__file__).parent.parent / "docs"
_PANELS = {
    "Prioritized, 256 vectors": ("vector, 1,000,000 steps, 1 env(s)", "per_sample 256"),
    "Uniform, 256 vectors": ("vector, 1,000,000 steps, 1 env(s)", "sample 256"),
    "Prioritized, 32 Atari stacks": ("pixels, 20,000 steps, 1 env(s)", "per_sample 32"),
    "Prioritized, 64 sequences of 120": (
        "vector, 1,000,000 steps, 8 env(s)",
        "per_sequence_sample 64 x 120",
    ),
}
_NAMES = {"relive": "relive", "cpprb": "cpprb", "tianshou": "Tianshou", "flashbax": "Flashbax"}
_NAMES |= {"stable_baselines3": "Stable-Baselines3", "torchrl": "TorchRL", "rlox": "rlox"}
_NAMES[OURS_WITH_OUT] = "relive, with out="
_STYLES = {
    _NAMES["relive"]: {"color": "C0"},
    _NAMES[OURS_WITH_OUT]: {"color": "white", "edgecolor": "C0", "hatch": "////"},
}
_TASKS = {
    "halfcheetah": "SAC on HalfCheetah",
    "demonstrations": "SAC on HalfCheetah, with ten episodes of a teacher",
    "hopper": "SAC on Hopper",
    "lunarlander": "DQN on LunarLander",
    "change": "SAC on a pendulum whose motor reverses",
    "cartpole-memory": "DQN on CartPole, without velocities",
    "pendulum-memory": "SAC on Pendulum, without velocities",
}
_COLORS = {"uniform": "0.45", "PER + ERE, constant": "C0", "PER": "C1"}
_COLORS |= {"PER + ERE, adaptive": "C9", "ERE, constant": "C2", "ERE, linear": "C4"}
_COLORS |= {"ERE, adaptive": "C3", "neither": "0.45", "--prefill": "C1", "--demos": "C0"}
_COLORS |= {"PER + ERE, eta 0.994": "C9", "feed-forward": "0.45", "recurrent": "C0"}
_HEADLINE = {"uniform": "uniform replay", "PER + ERE, constant": "relive's PER + ERE"}


def _times(workload: str, operation: str) -> dict[str, float]:
    """Each library's microseconds in one row."""
    head: list[str] = []
    for line in (DOCS / "benchmarks.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if cells[:1] == ["workload"]:
            head = cells
        if cells[:2] == [workload, operation]:
            row = {_NAMES[name]: cell for name, cell in zip(head, cells) if name in _NAMES and cell}
            return {name: float(cell.replace(",", "")) for name, cell in row.items()}
    raise LookupError(f"docs/benchmarks.md has no row for {operation} on {workload}")


def _draw_speed() -> None:
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    for axes, (title, row) in zip(figure.subplots(2, 2).flat, _PANELS.items()):
        times = _times(*row)
        for name in sorted(times, key=times.__getitem__, reverse=True):
            bar = axes.barh(name, times[name], **_STYLES.get(name, {"color": "0.7"}))
            axes.bar_label(bar, fmt="{:,.0f}", padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.15 * max(times.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("microseconds a batch, with any update of priorities; shorter is better")
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)


def _draw_learning(file: str, studies: list[str], arms: dict[str, str] | None = None) -> None:
    """A panel for each study, with the `arms` under these labels, or with all."""
    figure = Figure(figsize=(5.5 * len(studies), 3.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(studies), squeeze=False)[0], studies):
        for line in (x for x in read_lines(name) if not arms or x.label in arms):
            steps, color = shared_steps(line), _COLORS[line.label]
            mean, margin = np.array([Estimate.of(values) for values in line.at(steps).T]).T
            axes.plot(steps, mean, color=color, label=arms[line.label] if arms else line.label)
            axes.fill_between(steps, mean - margin, mean + margin, color=color, alpha=0.12, lw=0)
        axes.set_title(_TASKS[name], fontsize="medium")
        axes.set(xlabel="steps", ylabel=STUDIES[name].metric.removeprefix("eval_"))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    handles, columns = axes.get_legend_handles_labels()[0], len(studies) + 2
    figure.legend(handles=handles, frameon=False, loc="outside lower center", ncols=columns)
    figure.savefig(DOCS / "images" / file, dpi=100)


def main() -> None:
    _draw_speed()
    _draw_learning("learning.png", ["halfcheetah"], _HEADLINE)
    _draw_learning("tasks.png", ["hopper", "lunarlander"])
    _draw_learning("memory.png", ["cartpole-memory", "pendulum-memory"])
    for name in "halfcheetah", "change", "demonstrations":
        _draw_learning(f"{name}.png", [name])


if __name__ == "__main__":
    main()
