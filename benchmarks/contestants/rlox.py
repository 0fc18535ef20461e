"""It takes no reward function, but has the same sparse reward built in."""

import itertools

import numpy as np
import rlox

from benchmarks.contestants import Calls
from benchmarks.workloads import (
    ACTIONS,
    GOAL_RADIUS,
    RELABELLED,
    RELABELLED_SHARE,
    Workload,
    by_env,
    episode,
)


def hindsight_sample(workload: Workload, batch_size: int) -> Calls:
    steps = by_env(episode(workload))
    obs, next_obs = (np.hstack(list(leaves.values())) for leaves in (steps.obs, steps.next_obs))
    achieved_at, desired_at, width = np.cumsum([leaf.shape[1] for leaf in steps.obs.values()])
    layout = width, ACTIONS, width - desired_at, achieved_at, desired_at
    buffer = rlox.HERBuffer(workload.capacity, *layout, "future", RELABELLED, GOAL_RADIUS)
    rows = zip(obs, next_obs, steps.action, steps.reward.tolist(), steps.done.tolist())
    for row in itertools.islice(itertools.cycle(rows), workload.capacity):
        buffer.push(*row, False)
    seeds = itertools.count()
    return {"": lambda: buffer.sample(batch_size, RELABELLED_SHARE, next(seeds))}
