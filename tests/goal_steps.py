"""Episodes of given lengths, whose observations name their steps."""

import numpy as np


def add_episodes(target, lengths, start=0, errors=None):
    """Steps t = start, start + 1, ... of one env, each episode truncated. Returns their ranges.

    Step t sees "time" t, achieves the goal t, and desires -1. Its error is `errors(t)`.
    """
    episodes = []
    for length in lengths:
        episodes.append(episode := range(start, start := start + length))
        for t in episode:
            rated = {"errors": [errors(t)]} if errors else {}
            ends = [False], [t == episode[-1]]
            target.add(observe([t]), [t], observe([t + 1]), [-2.0], *ends, **rated)
    return episodes


def observe(times):
    times = np.asarray(times, np.float32)[..., None]
    return {"time": times[..., 0], "achieved_goal": times - 1, "desired_goal": 0 * times - 1}


def at_goal(achieved, desired, info):
    return (achieved == desired).all(-1)


def whole_starts(episodes, length, before=0):
    """The steps that a window with edge="skip" can be drawn at."""
    return [t for steps in episodes for t in range(steps.start + before, steps.stop - length + 1)]


def goal_chances(episodes, strategy, share):
    """The chance of each step and goal, by the code that `steps_and_goals` gives them."""
    chances = {}
    for steps in episodes:
        for i, t in enumerate(steps):
            goals = {"future": steps[i:], "final": steps[-1:], "episode": steps}[strategy]
            chances |= {1000 * t + 1 + goal: share / len(goals) for goal in goals}
            chances |= {1000 * t: 1 - share} if share < 1 else {}
    return chances


def steps_and_goals(batch):
    return (1000 * batch.obs["time"] + 1 + batch.obs["desired_goal"][:, 0]).long().numpy()
