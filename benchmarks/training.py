"""Steps a second of whole training runs, beside Stable-Baselines3 with the same settings."""

import functools
import tempfile
import time
from dataclasses import replace

import stable_baselines3
import torch
import tyro
from stable_baselines3.common.logger import Logger

from algos import Settings, train
from benchmarks.turns import print_head, print_row, take_turns

# Few steps come before the first update, so that nearly all of a short run is learning.
_SAC = Settings("sac", "HalfCheetah-v5", steps=600, learning_starts=10, buffer="per-ere")
_DQN = Settings("dqn", "CartPole-v1", steps=6000, learning_starts=10, buffer="per-ere")
RUNS = [
    _SAC,  # the defaults of both libraries
    replace(_DQN, hidden=(64, 64), batch_size=32),  # those of Stable-Baselines3
    _DQN,  # ours
]


def our_seconds(settings: Settings) -> float:
    """The time of the training loop, without the evaluation and the checkpoint at its end."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = replace(settings, out=folder, eval_episodes=1, progress=False)
        return train(replace(quiet, eval_every=settings.steps))["seconds"]


def their_seconds(settings: Settings) -> float:
    """The time of `learn`, with uniform one-step replay and no logging."""
    options = {
        "learning_starts": settings.learning_starts,
        "learning_rate": settings.learning_rate,
        "batch_size": settings.batch_size,
        "train_freq": round(1 / settings.updates_per_step),
        "policy_kwargs": {"net_arch": list(settings.hidden)},
    }
    if settings.algorithm == "dqn":
        options["exploration_fraction"] = settings.exploration_share
        options["exploration_final_eps"] = settings.final_exploration
        options["target_update_interval"] = settings.target_every * options["train_freq"]
    torch.set_num_threads(settings.threads)
    kind = getattr(stable_baselines3, settings.algorithm.upper())
    model = kind("MlpPolicy", settings.env, device=settings.device, seed=0, **options)
    model.set_logger(Logger(None, []))
    start = time.perf_counter()
    model.learn(settings.steps)
    return time.perf_counter() - start


def main(threads: tuple[int, ...] = (1, 2), rounds: int = 5, only: str = "") -> None:
    """Print steps a second. We replay with PER and ERE, and Stable-Baselines3 uniformly.

    Args:
        threads: The numbers of torch threads to compare at.
        rounds: The runs of each contestant, after one that warms up.
        only: Measure only the rows whose first cell holds this text.
    """
    print_head("run", "threads", "relive", "Stable-Baselines3", "ratio")
    for run in RUNS:
        run = run.with_defaults(has_images=False)
        layers = " x ".join(map(str, run.hidden))
        label = f"{run.algorithm.upper()}, {run.env}, {layers}, batch {run.batch_size}"
        for count in threads if only in label else ():
            settings = replace(run, threads=count)
            timers = {t: functools.partial(t, settings) for t in (our_seconds, their_seconds)}
            ours, theirs = (run.steps / seconds for seconds in take_turns(timers, rounds).values())
            print_row(label, count, f"{ours:,.0f}", f"{theirs:,.0f}", f"**{ours / theirs:.1f}x**")


if __name__ == "__main__":
    tyro.cli(main)
