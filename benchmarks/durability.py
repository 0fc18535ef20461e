"""Kills in mid-save, and a soak of collector and learner threads."""

import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import tyro

import storages
from storages import EREBuffer, PERBuffer
from storages.native import sum_tree

_ROWS, _WIDTH = 200, 20_000


class Kills(NamedTuple):
    whole: int
    in_mid_save: int
    most_leftovers: int


class Soak(NamedTuple):
    megabytes: list[float]  # of the process, after each tenth of the steps
    drift: float  # the largest difference between the tree and one built afresh


def _save_for_ever(path: Path, saved: Any) -> None:
    """Each save holds one generation's number in every observation and reward."""
    buffer = PERBuffer(_ROWS, num_proc=1, autoreset="disabled")
    for generation in range(10**9):
        obs, ends = np.full((_ROWS, 1, _WIDTH), generation, np.int32), np.ones((_ROWS, 1))
        buffer.extend(obs, obs[..., 0], obs, obs[..., 0], ends, ends)
        buffer.save(path)
        saved.send(generation)


def kill_while_saving(folder: Path, kills: int) -> Kills:
    """SIGKILL a saving child at random moments, and count the times that the file was whole."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["storages"])
    path, moments = folder / "buffer.relive", random.Random(0)
    whole = in_mid_save = most_leftovers = 0
    for _ in range(kills):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_save_for_ever, args=(path, sender))
        child.start()
        sender.close()
        receiver.recv()
        while child.is_alive() and len(list(folder.iterdir())) == 1:
            time.sleep(0.001)
        time.sleep(moments.uniform(0, 0.03))
        child.kill()
        child.join()
        leftovers = len(list(folder.iterdir())) - 1
        rows = storages.load(path).take()
        whole += all((rows[name] == rows["reward"][0]).all() for name in ("obs", "reward"))
        in_mid_save, most_leftovers = in_mid_save + bool(leftovers), max(most_leftovers, leftovers)
    return Kills(whole, in_mid_save, most_leftovers)


def soak(steps: int, capacity: int = 100_000) -> Soak:
    """Two collectors add short episodes, while a learner reports errors over 24 decades."""
    envs, rng = 32, np.random.default_rng(0)
    buffer = EREBuffer(capacity, num_proc=envs, autoreset="next_step", alpha=0.6, n_step=3, seed=0)
    obs, megabytes = np.zeros((envs, 17), np.float32), []

    def collect(seed: int) -> None:
        ends = np.random.default_rng(seed)
        for _ in range(steps // envs // 20):
            buffer.add(obs, obs, obs, obs[:, 0], ends.random(envs) < 0.05, obs[:, 0])

    with ThreadPoolExecutor(2) as pool:
        for tenth in range(10):
            collectors = [pool.submit(collect, 2 * tenth + index) for index in range(2)]
            while not all(collector.done() for collector in collectors):
                if buffer.can_sample:
                    errors = 10.0 ** rng.uniform(-12, 12, 64)
                    buffer.after_gradients(buffer.sample(64), {"errors": errors})
            for collector in collectors:
                collector.result()
            megabytes.append(round(psutil.Process().memory_info().rss / 1e6, 1))
    tree = buffer._sampler.tree
    fresh = tree.copy()
    sum_tree.rebuild(fresh)
    return Soak(megabytes, float(abs(tree - fresh).max()))


def main(kills: int = 100, steps: int = 10_000_000) -> None:
    """Print what survives `kills` kills, and the memory and drift of a soak of `steps` steps."""
    with tempfile.TemporaryDirectory() as folder:
        print(f"of {kills} kills:", kill_while_saving(Path(folder), kills))
    print(f"over {steps:,} steps:", soak(steps))


if __name__ == "__main__":
    tyro.cli(main)
