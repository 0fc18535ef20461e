"""Episode ends, n-step sums, resets and gaps."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from storages import ReplayBuffer
from tests.helpers import count_up, make, step


def short_episode(autoreset, **end):
    """10 -> 11 -> 12 -> 13 -> 14 pays 1, 2, 4, 8; then 20 -> 21 pays 100."""
    buffer = make(autoreset=autoreset, n_step=3, gamma=0.5)
    for t in range(3):
        step(buffer, 10 + t, 11 + t, 2**t)
    if autoreset == "same_step":
        step(buffer, 13, 20, 8, info={"final_obs": np.array([14.0])}, **end)
    else:
        step(buffer, 13, 14, 8, **end)
    if autoreset == "next_step":
        step(buffer, 14, 20)
    step(buffer, 20, 21, 100)
    assert len(buffer) == 5
    return buffer.get([0, 1, 2, 3])


@pytest.mark.parametrize("autoreset", ["next_step", "same_step", "disabled"])
class TestAtAnEpisodesEnd:
    @pytest.mark.parametrize("truncated", [False, True])
    def test_termination_ends_the_sum_and_the_bootstrap(self, autoreset, truncated):
        batch = short_episode(autoreset, terminated=True, truncated=truncated)
        assert batch.reward.tolist() == [3, 6, 8, 8]
        assert batch.discount.tolist() == [0.125, 0, 0, 0]
        assert batch.terminated.tolist() == [False, True, True, True]

    def test_truncation_bootstraps_from_the_final_observation(self, autoreset):
        batch = short_episode(autoreset, truncated=True)
        assert batch.reward.tolist() == [3, 6, 8, 8]
        assert batch.next_obs.tolist() == [13, 14, 14, 14]
        assert batch.discount.tolist() == [0.125, 0.125, 0.25, 0.5]
        assert batch.n_step.tolist() == [3, 3, 2, 1]
        assert not batch.terminated.any()


def test_a_sum_stops_at_the_write_head():
    batch = count_up(make(capacity=4, n_step=3, gamma=0.5), 6).get([4, 3])
    assert batch.reward.tolist() == [6.5, 6.25]
    assert batch.discount.tolist() == [0.25, 0.125]


def test_a_lost_life_stops_the_bootstrap_but_not_the_episode():
    buffer = make(autoreset="next_step", n_step=3, gamma=0.5)
    for t in range(4):
        step(buffer, t, t + 1, 1, terminal=[t == 1])
    batch = buffer.get([0, 1, 2])
    assert batch.reward.tolist() == [1.5, 1, 1.5]
    assert batch.discount.tolist() == [0, 0, 0.25]


def test_one_step_episodes_keep_every_final_observation():
    buffer = make(capacity=50, autoreset="same_step")
    for t in range(200):
        step(buffer, t, t + 1, truncated=True, info={"final_obs": np.array([t + 0.5])})
    batch = buffer.get(range(150, 200))
    assert batch.obs.tolist() == list(range(150, 200))
    assert torch.equal(batch.next_obs, batch.obs + 0.5)


def test_cut_keeps_episodes_apart():
    buffer = count_up(make(n_step=3, gamma=0.5), 3, start=10)
    buffer.cut()
    step(buffer, 20, 21)
    batch = buffer.get([2])
    assert (batch.next_obs.item(), batch.discount.item()) == (13, 0.5)


def test_cut_forgets_a_pending_reset():
    buffer = make(autoreset="next_step")
    step(buffer, 0, 1, terminated=True)
    buffer.cut()
    step(buffer, 5, 6)
    assert buffer.get([1]).obs.item() == 5


def test_a_gap_raises_and_names_its_usual_causes():
    buffer = count_up(make(), 2)
    with pytest.raises(ValueError, match=r"reset.*copy=False.*normalized"):
        step(buffer, 7, 8)
    step(buffer, 2, 3)
    assert buffer.take()["obs"].flatten().tolist() == [0, 1, 2]


def test_a_gap_can_cut_and_keep_both_observations():
    buffer = count_up(make(on_gap="cut", n_step=2), 2)
    step(buffer, 7, 8)
    batch = buffer.get([1, 2])
    assert (batch.obs.tolist(), batch.next_obs.tolist()) == ([1, 7], [2, 8])


def test_nan_observations_are_no_gap():
    buffer = make()
    step(buffer, 0, np.nan)
    step(buffer, np.nan, 1)
    assert buffer.get([1]).obs.isnan().all()


def test_a_truncation_without_its_final_observation_raises_or_is_dropped():
    strict = count_up(make(autoreset="same_step"), 1)
    with pytest.raises(ValueError, match="final_obs"):
        step(strict, 1, 20, truncated=True)
    step(strict, 1, 20, terminated=True)  # nothing is bootstrapped, so nothing is missing
    assert len(strict) == 2

    lenient = count_up(make(autoreset="same_step", missing_final_obs="drop", n_step=3), 1)
    step(lenient, 1, 20, truncated=True)
    step(lenient, 20, 21)
    assert len(lenient) == 2
    assert lenient.get([0, 2]).next_obs.tolist() == [1, 21]


def test_junk_in_a_dense_final_observation_is_not_read():
    buffer = make(num_proc=2, autoreset="same_step", fields={"obs": "uint8"})
    info = {"final_obs": np.array([np.nan, 9.0])}
    buffer.add([1, 1], [0, 0], [2, 0], [0, 0], [0, 0], [0, 1], info)
    assert buffer.get([0, 1]).next_obs.tolist() == [2, 9]


class Counting(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 99, ()), gym.spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32(0), {}

    def step(self, action):
        self.t += 1
        return np.float32(self.t), 1.0, False, self.t == self.length, {}


def run(envs, rows):
    buffer = ReplayBuffer(100, envs, seed=0)
    obs, _ = envs.reset()
    for _ in range(rows):
        action = envs.action_space.sample()
        result = envs.step(action)
        buffer.add(obs, action, *result)
        obs = result[0]
    return buffer


@pytest.mark.parametrize(
    ("mode", "stored"), [(AutoresetMode.NEXT_STEP, 17), (AutoresetMode.SAME_STEP, 24)]
)
def test_no_transition_leads_from_a_final_to_a_first_observation(mode, stored):
    envs = gym.vector.SyncVectorEnv([lambda: Counting(2), lambda: Counting(3)], autoreset_mode=mode)
    envs.metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # as if another instance had set it
    buffer = run(envs, 12)
    batch = buffer.sample(500)
    assert len(buffer) == len(batch.idxs.unique()) == stored
    assert torch.equal(batch.next_obs, batch.obs + 1)


def test_a_single_env_needs_no_batch_axis():
    assert run(Counting(9), 5).get([4]).next_obs.tolist() == [5]
    resetting = run(gym.wrappers.Autoreset(Counting(2)), 6)
    assert resetting.take()["valid"].flatten().tolist() == [True, True, False] * 2


def test_a_native_vector_env_gives_its_mode():
    buffer = run(gym.make_vec("CartPole-v1", 3), 100)
    assert buffer.autoreset == "next_step"
    assert len(buffer) < buffer.capacity == 102


def test_an_env_that_reuses_its_array_is_caught():
    envs = gym.vector.SyncVectorEnv([lambda: Counting(9)], copy=False)
    with pytest.raises(ValueError, match="copy=False"):
        run(envs, 3)
