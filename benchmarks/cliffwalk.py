"""The Blind Cliffwalk of Schaul et al. (2015): how many updates replay needs to learn a chain.

In each of n states one action leads on, and the other ends the episode. Only the step out of the
last state pays. The buffer holds the episodes of all 2 ** n sequences of actions, so one of its
2 ** (n + 1) - 2 transitions has a reward.
"""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from matplotlib.figure import Figure

from benchmarks.turns import print_head, print_row
from storages import PERBuffer
from storages.files.archive import replacing

MODELS = ("tabular", "linear")  # the linear one adds a bias that all values share
ALPHAS = {"uniform": 0.0, "prioritized": 1.0}
_STEP_SIZE, _TOLERANCE = 0.25, 1e-3


def filled_buffer(n: int, alpha: float, rng: np.random.Generator) -> PERBuffer:
    """Every episode, in random order. The action that leads on alternates from state to state."""
    steps = []
    for actions in rng.permutation(2**n).tolist():
        for state in range(n):
            action = actions >> state & 1
            falls, is_last = action != state % 2, state == n - 1
            ends = falls or is_last
            steps.append((state, action, 0 if ends else state + 1, ends and not falls, ends, False))
            if ends:
                break
    options: dict[str, Any] = {"alpha": alpha, "gamma": 1 - 1 / n, "seed": rng.integers(2**30)}
    buffer = PERBuffer(len(steps), num_proc=1, autoreset="disabled", **options)
    buffer.extend(*np.array(steps).T[..., None])
    return buffer


def updates_to_converge(n: int, model: str, alpha: float, seed: int) -> int:
    """Q-learning on one transition at a time, until the mean squared error is small."""
    rng, states = np.random.default_rng([n, seed]), np.arange(n)
    buffer, has_bias = filled_buffer(n, alpha, rng), model == "linear"
    truth = np.zeros((n, 2))
    truth[states, states % 2] = buffer.gamma ** states[::-1]
    values = rng.normal(0, 0.1, (n, 2)) + has_bias * rng.normal(0, 0.1)
    updates = 0
    while True:
        batch = buffer.sample(1 if alpha else 256)  # uniform draws need not wait for an error
        columns = batch.obs, batch.action, batch.reward, batch.discount, batch.next_obs
        for state, action, reward, discount, following in zip(*(c.tolist() for c in columns)):
            error = reward + discount * max(values[following].tolist()) - values[state, action]
            values[state, action] += _STEP_SIZE * error
            if has_bias:
                values += _STEP_SIZE * error
            updates, misses = updates + 1, values - truth
            if np.vdot(misses, misses) < _TOLERANCE * misses.size:
                return updates
        if alpha:
            buffer.update_priorities(batch.idxs, np.array([error]))


def _results(path: Path, n: int, model: str, alpha: float, seeds: int) -> list[int]:
    """The updates of each seed. Those that are not in the file yet are measured and added."""
    found = json.loads(path.read_bytes()) if path.exists() else []
    for seed in range(len(found), seeds):
        found.append(updates_to_converge(n, model, alpha, seed))
        with replacing(path) as file:
            file.write(json.dumps(found).encode())
    return found[:seeds]


def main(
    sizes: tuple[int, ...] = (2, 4, 6, 8, 10, 12, 14), seeds: int = 10, out: Path = Path("runs")
) -> None:
    """Print the median updates and draw OUT/cliffwalk.png. Run it again to go on where it stopped.

    Args:
        sizes: The numbers of states.
        seeds: The runs of each size, model and buffer.
        out: The folder for the results.
    """
    updates: dict[tuple[str, str], list[list[int]]] = {}
    for n, model, (name, alpha) in itertools.product(sizes, MODELS, ALPHAS.items()):
        path = out / "cliffwalk" / f"{model}-{name}-{n}.json"
        updates.setdefault((model, name), []).append(_results(path, n, model, alpha, seeds))

    transitions = [2 ** (n + 1) - 2 for n in sizes]
    medians = {key: np.median(table, 1) for key, table in updates.items()}
    print_head("states", "transitions", *(", ".join(key) for key in medians))
    for row in zip(sizes, transitions, *medians.values()):
        print_row(*(f"{cell:,.0f}" for cell in row))

    figure = Figure(figsize=(8, 3.8), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(MODELS), sharey=True), MODELS):
        for name in ALPHAS:
            table = np.array(updates[model, name])
            axes.loglog(transitions, medians[model, name], "o-", label=name)
            axes.fill_between(transitions, table.min(1), table.max(1), alpha=0.15)
        axes.set(title=f"Blind Cliffwalk, {model}", xlabel="transitions in the buffer")
        axes.legend()
    figure.axes[0].set_ylabel(f"updates to converge (median and range of {seeds})")
    figure.savefig(out / "cliffwalk.png", dpi=110)


if __name__ == "__main__":
    tyro.cli(main)
