"""Learning studies. Run one again to go on where it stopped; a finished one prints its table."""

import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import tyro

from algos.plots import plot_runs

FILL = "--window-base fill"  # the rule that the published results were measured with
BUFFERS = {name: f"--buffer {name}" for name in ("uniform", "per")}
BUFFERS |= {name: f"--buffer {name} {FILL}" for name in ("ere", "per-ere")}
AGENTS = {"feed-forward": FILL, "recurrent": f"--recurrent {FILL}"}
SCHEDULES = {
    f"ere-{name}": f"{BUFFERS['ere']} --eta-schedule {name}" for name in ("linear", "constant")
}
NARROW = "--hidden 128 128"
CHEETAH = f"sac HalfCheetah-v5 --steps 100000 --eval-episodes 10 {NARROW}"

# For each study: the arguments of `relive train`, those of each variant, and the number of seeds.
STUDIES = {
    "pendulum": ("sac Pendulum-v1", BUFFERS, 5),
    "cartpole": ("dqn CartPole-v1", BUFFERS, 5),
    "pendulum-memory": (f"sac PendulumNoVelocity-v1 --steps 20000 {NARROW}", AGENTS, 3),
    "cartpole-memory": (f"dqn CartPoleNoVelocity-v1 --steps 50000 {NARROW}", AGENTS, 3),
    "halfcheetah": (CHEETAH, BUFFERS | SCHEDULES, 3),
}
Study = Literal["pendulum", "cartpole", "pendulum-memory", "cartpole-memory", "halfcheetah"]


def finish(run: Path, arguments: str) -> float:
    """Train until the run is done, and return its final evaluation."""
    if not (run / "result.json").exists():
        command = [sys.executable, "-m", "algos", "train", *arguments.split(), "--out", str(run)]
        command += ["--threads", "1", "--no-progress"]
        subprocess.run(command + ["--resume"] * (run / "settings.json").exists(), check=True)
    return json.loads((run / "result.json").read_text())["eval_return"]


def main(study: tyro.conf.Positional[Study], out: Path = Path("runs"), jobs: int = 1) -> None:
    """Run a study, print each variant's final returns, and draw OUT/STUDY.png.

    Args:
        study: Which one.
        out: The folder for its runs.
        jobs: How many runs train at once, each on one thread.
    """
    common, variants, seeds = STUDIES[study]
    runs = {
        (name, seed): out / study / f"{name}-{seed}" for seed in range(seeds) for name in variants
    }
    with ThreadPoolExecutor(jobs) as pool:
        returns = {
            (name, seed): pool.submit(finish, run, f"{common} {variants[name]} --seed {seed}")
            for (name, seed), run in runs.items()
        }
    print(f"relive train {common}\n\n| variant | mean | each seed |\n| --- | ---: | --- |")
    for name in variants:
        finals = [returns[name, seed].result() for seed in range(seeds)]
        each = ", ".join(f"{value:.0f}" for value in finals)
        print(f"| {name} | {statistics.fmean(finals):.0f} | {each} |")
    plot_runs(list(runs.values()), out / f"{study}.png")


if __name__ == "__main__":
    tyro.cli(main)
