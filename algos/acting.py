"""Playing a policy: to collect steps, and to evaluate it."""

from contextlib import closing
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from algos.envs import is_atari, make_envs
from algos.networks import Policy, forget, keep_only

_EVAL_ENVS = 20
_ATARI_EVAL_EXPLORATION = 0.05  # as in Mnih et al. (2015): a game waits for FIRE after each life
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
    """The returns of `episodes` episodes, from seeds `seed`, `seed + 1`...

    The policy does not explore, but in Atari games a few actions are random.
    """
    returns: list[float] = []
    count = 1 if render_mode else min(episodes, _EVAL_ENVS)
    with closing(make_envs(env_id, count, render_mode)) as envs:
        exploration = _ATARI_EVAL_EXPLORATION if is_atari(env_id) else 0.0
        while len(returns) < episodes:
            seeds = range(seed + len(returns), seed + episodes)[:count]
            returns += _play_once(policy, envs, seeds, exploration)
    return returns


def _play_once(policy: Policy, envs: Any, seeds: range, exploration: float) -> list[float]:
    """One episode from each seed. The envs step singly, so that each stops at its own end."""
    space, generator = envs.single_observation_space, np.random.default_rng(seeds[0])
    playing = {}  # the observation of each env whose episode goes on
    for index, seed in enumerate(seeds):
        playing[index], _ = envs.envs[index].reset(seed=seed)
        envs.envs[index].action_space.seed(seed)
    returns, state = [0.0] * len(seeds), policy.initial_state(len(seeds))
    for _ in range(envs.spec.max_episode_steps or _MAX_EVAL_STEPS):
        empty: Any = create_empty_array(space, len(playing))
        actions, state = policy.act(concatenate(space, list(playing.values()), empty), state)
        goes_on = []
        for index, action in zip(list(playing), actions):
            env = envs.envs[index]
            if generator.random() < exploration:
                action = env.action_space.sample()
            playing[index], reward, terminated, truncated, _ = env.step(action)
            returns[index] += np.asarray(reward).item()
            goes_on.append(not (terminated or truncated))
            if not goes_on[-1]:
                del playing[index]
        if not playing:
            break
        state = keep_only(state, goes_on)
    return returns
