"""Steps that are held back, lack a final observation, or lie beside recorded ones."""

import copy

import gymnasium as gym
import numpy as np
import pytest

from storages import Hindsight, Mixture, PERBuffer, Sampler, Window
from tests.helpers import count_up, make, step


def goal(achieved):
    return {"achieved_goal": [[float(achieved)]], "desired_goal": [[9.0]]}


def reached(achieved, desired, info):
    return (achieved == desired).all(-1)


def without_final_obs(buffer, obs=goal):
    """5 -> 6 -> 7 -> terminated, where the env has already reset to 100; then 100 -> 101."""
    for now, then in (5, 6), (6, 7), (7, 100), (100, 101):
        buffer.add(obs(now), [0], obs(then), [now], [then == 100], [False])
    return buffer


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("terminated", [None, reached])
def test_a_reset_observation_is_never_a_goal_or_bootstrapped_from(strategy, terminated):
    buffer = copy.deepcopy(without_final_obs(make(autoreset="same_step", n_step=3)))
    batch = buffer.get([0, 1, 2] * 30, Hindsight(reached, terminated, strategy=strategy, share=1))
    relabelled, last = batch[batch.idxs < 2], batch[batch.idxs == 2]
    assert set(relabelled.obs["desired_goal"].flatten().tolist()) <= {6, 7}
    assert relabelled.next_obs["achieved_goal"].max() == 7
    assert terminated or relabelled.discount.all()
    assert (last.obs["desired_goal"] == 9).all() and (last.reward == 7).all()
    assert not last.discount.any()


@pytest.mark.parametrize(
    ("edge", "rows"), [("zeros", [6, 7, 0, 0]), ("repeat", [6, 7, 7, 7]), ("cross", [6, 7, 0, 100])]
)
def test_a_window_does_not_pass_a_reset_observation_off_as_the_final_one(edge, rows):
    buffer = without_final_obs(make(autoreset="same_step"), lambda value: [float(value)])
    batch = buffer.get([1], Window(3, edge=edge))
    assert batch.obs[:, 0].tolist() == rows
    assert batch.valid[:3, 0].tolist() == [True, True, False] and batch.last[2, 0]


@pytest.mark.parametrize("release", ["add", "cut"])
def test_a_step_that_is_held_back_keeps_its_error(release):
    def env():
        lake = gym.make("FrozenLake-v1", is_slippery=False, max_episode_steps=2)
        return gym.wrappers.FlattenObservation(lake)

    envs = gym.vector.SyncVectorEnv([env], autoreset_mode="SameStep")
    buffer, (obs, _) = PERBuffer(100, envs), envs.reset(seed=0)
    for action, error in [(2, 0.1), (0, 9), (2, 0.2)][: 3 if release == "add" else 2]:
        result = envs.step(np.array([action]))  # right, then back to the start
        buffer.add(obs, [action], *result, errors=[error])
        obs = result[0]
    buffer.cut()
    assert buffer.priorities([0, 1]).tolist() == pytest.approx([0.1, 9], rel=1e-4)


def test_cells_that_are_not_valid_may_hold_nan():
    buffer, obs = make(), np.array([[1.0], [np.nan], [3.0]])
    buffer.extend(obs, obs, obs, obs, obs * 0, obs * 0, valid=~np.isnan(obs))
    assert buffer.get(buffer.item_ids()).reward.tolist() == [1, 3]


def test_a_sampler_may_change_the_ids_that_it_is_given():
    class Newest(Sampler):
        def masses(self, store, ids):
            ids -= ids.max()
            return ids == 0

    assert count_up(make(capacity=5, sampler=Newest()), 9).sample(9).idxs.unique().tolist() == [8]


def test_each_goal_function_gets_arguments_of_its_own():
    def distance(achieved, desired, info):
        desired -= achieved
        return abs(desired).sum(-1)

    view = Hindsight(distance, lambda *rows: distance(*rows) == 0, strategy="final", share=1)
    batch = without_final_obs(make()).get([0, 2], view)
    assert (batch.reward.tolist(), batch.terminated.tolist()) == ([94, 0], [False, True])
    with pytest.raises(ValueError, match="true, false, 0 or 1"):
        without_final_obs(make()).get([0], Hindsight(distance, distance, strategy="final", share=1))


@pytest.mark.parametrize(("name", "bad"), [("reward", np.nan), ("tag", 0.5)])
def test_a_bad_value_for_one_part_of_a_mixture_changes_no_other(name, bad):
    parts = [make(), make()]
    for part in parts:
        step(part, 0, 1, reward=1, extras={"tag": [1]})
    with pytest.raises(ValueError, match=name):
        Mixture(parts, [1, 1]).set_values(name, [0, 1], [5.0, bad])
    assert (parts[0].rewards(0), parts[0].get([0]).extras["tag"]) == (1, 1)
