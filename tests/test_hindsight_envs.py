"""Hindsight with real goal envs, and beside Stable-Baselines3's."""

import functools

import gymnasium as gym
import numpy as np
import optree
import pytest
import torch
from scipy import stats

from storages import Hindsight, ReplayBuffer
from tests.goal_steps import add_episodes, at_goal
from tests.helpers import assert_same, make


def play(envs, steps, **options):
    buffer = ReplayBuffer(1000, envs, gamma=0.5, seed=0, **options)
    envs.action_space.seed(0)
    obs, _ = envs.reset(seed=0)
    for _ in range(steps):
        step = envs.step(action := envs.action_space.sample())
        buffer.add(obs, action, *step)
        obs = envs.reset()[0] if isinstance(envs, gym.Env) and any(step[2:4]) else step[0]
    return buffer


def check_against(env, buffer, view, n_step):
    """Ask the env about one step at a time. Returns the share of the items that terminate."""
    for size in 2, 1, 3, 40, 2, 1, 64:  # a goal has 2 or 3 numbers
        batch = buffer.sample(size, view)
        after = buffer.locate(batch.idxs).after.tolist()
        steps = buffer.take_ids(buffer.shift(batch.idxs[:, None], torch.arange(n_step)))
        for i, goal in enumerate(batch.obs["desired_goal"].numpy()):
            total = 0
            for k, achieved in enumerate(steps["next_obs"]["achieved_goal"][i, : after[i] + 1]):
                total += 0.5**k * env.compute_reward(achieved.numpy(), goal, {})
                if has_ended := env.compute_terminated(achieved.numpy(), goal, {}):
                    break
            assert batch.reward[i].item() == pytest.approx(total, rel=1e-5)
            assert (batch.n_step[i], batch.terminated[i]) == (k + 1, has_ended)
            assert batch.discount[i] == (0 if has_ended else 0.5 ** (k + 1))
            assert torch.equal(batch.next_obs["achieved_goal"][i], achieved)
    return batch.terminated.float().mean()


def robotics(name, **options):
    gym.register_envs(pytest.importorskip("gymnasium_robotics"))
    return gym.make(name, **options)


@pytest.mark.parametrize("vector", [None, gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_point_maze_whose_termination_takes_one_norm_over_a_batch(vector):
    maze = functools.partial(robotics, "PointMaze_UMazeDense-v3", continuing_task=False)
    env = maze(max_episode_steps=120)
    envs = vector([functools.partial(maze, max_episode_steps=120)] * 2) if vector else env
    try:
        buffer = play(envs, 260)
        view = Hindsight.of(envs, share=1, n_step=3, strategy="episode")
        assert 0.1 < check_against(env.unwrapped, buffer, view, 3) < 0.9
    finally:
        envs.close()


class Reach(gym.Env):
    """Like the Fetch arms, it has a vectorized reward, and one False for any number of goals."""

    goal_space = gym.spaces.Box(-99, 99, (3,))
    observation_space = gym.spaces.Dict(achieved_goal=goal_space, desired_goal=goal_space)
    action_space = gym.spaces.Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.random((2, 3), np.float32)
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place = self.place + action
        obs = {"achieved_goal": self.place, "desired_goal": self.goal}
        return obs, float(self.compute_reward(self.place, self.goal, {})), False, False, {}

    def compute_reward(self, achieved, desired, info):
        return -(np.linalg.norm(achieved - desired, axis=-1) > 1.2).astype(np.float32)

    def compute_terminated(self, achieved, desired, info):
        return False


def reach():
    return gym.wrappers.TimeLimit(Reach(), 6)


def test_an_env_that_returns_one_false():
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv([reach] * 3))
    assert check_against(Reach(), play(envs, 40), Hindsight.of(envs, share=1, n_step=2), 2) == 0


class ManyGoalsOnly:
    def compute_reward(self, achieved, desired, info):
        return achieved[:, 0] == desired[:, 0]


class OneGoalOnly:
    def compute_reward(self, achieved, desired, info):
        return 1.0 if achieved[0] == desired[0] else 0.0


@pytest.mark.parametrize("env", [ManyGoalsOnly(), OneGoalOnly()])
def test_a_function_may_take_only_many_goals_or_only_one(env):
    add_episodes(buffer := make(), [4, 3, 5])
    views = Hindsight.of(env, share=1), Hindsight(at_goal, share=1)
    for size in 1, 30, 1, 2, 30:
        assert_same(*(buffer.reseed(size) or buffer.sample(size, view) for view in views))


def test_a_function_of_one_goal_gets_the_extras_of_its_step():
    class Costly:
        def compute_reward(self, achieved, desired, info):
            return -float(info["effort"]["arm"].sum())

    buffer, goals = make(), {"achieved_goal": [0.0], "desired_goal": [1.0]}
    goals = {key: np.array(goal) for key, goal in goals.items()}
    for t in range(5):
        extras = {"effort": {"arm": np.full((1, 2), t)}}
        buffer.add(goals, [t], goals, [9], [False], [False], extras=extras)
    for _ in range(2):
        batch = buffer.sample(20, Hindsight.of(Costly(), share=1))
        assert torch.equal(batch.reward, -2.0 * batch.action)


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_it_draws_the_same_transitions_as_stable_baselines3_as_often(strategy):
    """Their rules agree for one step, stored flags, and episodes that are over and whole."""
    sb3 = pytest.importorskip("stable_baselines3")
    np.random.seed(0)
    envs, rng = sb3.common.vec_env.DummyVecEnv([reach] * 2), np.random.default_rng(0)
    spaces = envs.observation_space, envs.action_space
    theirs = sb3.HerReplayBuffer(100, *spaces, envs, "cpu", 2, goal_selection_strategy=strategy)
    ours = make(num_proc=2)
    envs.seed(0)
    obs = envs.reset()
    for t in range(18):
        action = rng.uniform(-1, 1, (2, 3)).astype(np.float32)
        following, reward, done, infos = envs.step(action)
        finals = [info.get("terminal_observation") for info in infos]
        next_obs = optree.tree_map(lambda *x: np.stack(x), *finals) if done.all() else following
        terminated = done & (t == 11)
        infos = [{"TimeLimit.truncated": timed_out} for timed_out in done & ~terminated]
        theirs.add(obs, next_obs, action, reward, done, infos)
        ours.add(obs, action, next_obs, reward, terminated, done & ~terminated)
        obs = following

    a = theirs.sample(8000)
    b = ours.sample(8000, Hindsight.of(envs, strategy=strategy, terminated=None))
    rows = [
        np.column_stack(optree.tree_leaves(fields))
        for fields in (
            (dict(a.observations), a.actions, dict(a.next_observations), a.rewards, a.dones),
            (b.obs, b.action, b.next_obs, b.reward, b.terminated),
        )
    ]
    kinds = np.unique(np.concatenate(rows), axis=0, return_inverse=True)[1].reshape(2, -1)
    assert set(kinds[0]) == set(kinds[1])
    assert stats.chi2_contingency([np.bincount(own) for own in kinds]).pvalue > 1e-3
