"""Taking the reward and termination functions of a goal env, which may not be vectorized."""

from contextlib import suppress
from operator import itemgetter
from typing import Any

import gymnasium as gym
import numpy as np
import optree


def goal_env(env: Any) -> tuple[Any, Any]:
    """The `compute_reward` of an env or a vector env, and its `compute_terminated` or None."""
    inner = getattr(env, "unwrapped", env)
    if isinstance(inner, gym.vector.AsyncVectorEnv):
        env = inner.env_fns[0]()  # the others are in other processes, and perhaps in mid-step
    elif not hasattr(env, "compute_reward") and not isinstance(env, gym.Env):
        env = inner.envs[0] if hasattr(inner, "envs") else inner
    reward, terminated = (_method(env, f"compute_{name}") for name in ("reward", "terminated"))
    if reward is None:
        raise ValueError(f"{env} has no compute_reward; give Hindsight a reward function instead")
    return reward, terminated


def _method(env: Any, name: str) -> Any:
    while isinstance(env, gym.Wrapper) and not hasattr(env, name):
        env = env.env
    return getattr(env, name, None)


class RowByRow:
    """Calls a function for each row, until one call for all has shown that it gives the same."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._is_vectorized: bool | None = None

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        count = len(achieved)
        if self._is_vectorized and count > 1:  # one row may be taken for a goal without that axis
            return self._function(achieved, desired, info)
        infos: Any = (optree.tree_map(itemgetter(i), info) if info else {} for i in range(count))
        try:
            results = np.array([*map(self._function, achieved.copy(), desired.copy(), infos)])
        except IndexError:  # it needs the axis of rows, as that of a batched env may
            return self._function(achieved, desired, info)
        results = results.reshape(count) if results.size == count else results
        # Equal results, or a square of goals, could agree by chance.
        if (
            self._is_vectorized is None
            and count not in achieved.shape[1:]
            and np.ptp(results * 1.0)
        ):
            self._is_vectorized = False
            with suppress(Exception):  # a function of one goal may fail in any way on many
                at_once = np.asarray(self._function(achieved, desired, info))
                self._is_vectorized = at_once.shape == results.shape and np.allclose(
                    at_once, results
                )
        return results
