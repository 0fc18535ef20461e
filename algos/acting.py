"""Playing a policy: with exploration to collect steps, and without to evaluate it."""

from contextlib import closing
from typing import Any

import numpy as np

from algos.envs import is_atari, make_envs
from algos.networks import Policy, forget

_EVAL_ENVS = 20
_MAX_EVAL_STEPS = 27_000  # Atari's 30 minutes; it ends a policy that loops in an env with no limit


class Collector:
    """Steps envs with a policy, and adds each row to a buffer."""

    def __init__(self, envs: Any, env_id: str, policy: Policy, buffer: Any, seed: int) -> None:
        self._envs, self._policy, self._buffer = envs, policy, buffer
        self._clips_rewards = is_atari(env_id)
        self._generator = np.random.default_rng(seed)
        envs.action_space.seed(seed + 1)
        self._obs, _ = envs.reset(seed=seed + 2)
        buffer.cut()
        self._state = policy.initial_state(envs.num_envs)
        self._returns = np.zeros(envs.num_envs)

    def collect(self, exploration: float) -> tuple[int, list[float]]:
        """Add one row. Return the steps taken, and the returns of the episodes that they ended."""
        envs, obs, state = self._envs, self._obs, self._state
        if exploration == 1 and state is None:
            action = envs.action_space.sample()
        else:
            action, self._state = self._policy.act(obs, state, explore=True)
            random = self._generator.random(envs.num_envs) < exploration
            if np.count_nonzero(random):
                action[random] = envs.action_space.sample()[random]

        self._obs, reward, terminated, truncated, info = envs.step(action)
        self._returns += reward
        if self._clips_rewards:
            reward = np.sign(reward)
        self._buffer.add(obs, action, self._obs, reward, terminated, truncated, info, state=state)

        ended = terminated | truncated
        if not np.count_nonzero(ended):
            return envs.num_envs, []
        returns = self._returns[ended].tolist()
        self._returns[ended] = 0
        self._state = forget(self._state, ended)
        return envs.num_envs, returns


def play(
    policy: Policy, env_id: str, episodes: int, seed: int, render_mode: str | None = None
) -> list[float]:
    """The returns of `episodes` episodes without exploration, from seeds `seed`, `seed + 1`..."""
    returns: list[float] = []
    with closing(
        make_envs(env_id, 1 if render_mode else min(episodes, _EVAL_ENVS), render_mode)
    ) as envs:
        while len(returns) < episodes:
            returns += _play_once(policy, envs, seed + len(returns))
    return returns[:episodes]


def _play_once(policy: Policy, envs: Any, seed: int) -> list[float]:
    """Only each env's first episode counts, or short episodes would weigh more than long ones."""
    obs, _ = envs.reset(seed=seed)
    state = policy.initial_state(envs.num_envs)
    returns, playing = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    for _ in range(envs.spec.max_episode_steps or _MAX_EVAL_STEPS):
        action, state = policy.act(obs, state)
        obs, reward, terminated, truncated, _ = envs.step(action)
        returns += reward * playing
        playing &= ~(terminated | truncated)
        if not playing.any():
            break
    return returns.tolist()
