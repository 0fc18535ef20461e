"""The adapter, inside the real Stable-Baselines3."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.nn import functional

sb3 = pytest.importorskip("stable_baselines3")

from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize  # noqa: E402

from storages import EREBuffer  # noqa: E402
from storages.adapters.sb3 import SB3Buffer  # noqa: E402
from storages.adapters.weighted_loss import UnweightedLossError  # noqa: E402
from tests.helpers import assert_same  # noqa: E402

pytestmark = pytest.mark.usefixtures("one_thread")

ALGORITHMS = [sb3.DQN, sb3.SAC, sb3.TD3, sb3.DDPG]
PER_ERE = {"alpha": 0.6, "eta": 0.996, "n_step": 3, "cmin": 5}


def model_of(kind, options=PER_ERE, env=None, buffer_class=SB3Buffer, policy="MlpPolicy", **more):
    env = env or make_vec_env("CartPole-v1" if issubclass(kind, sb3.DQN) else "Pendulum-v1", 2)
    settings = {
        "learning_starts": 20,
        "batch_size": 16,
        "buffer_size": 500,
        "seed": 0,
        "train_freq": 2,
    }
    settings |= {"policy_kwargs": {"net_arch": [8]}, "device": "cpu"} | more
    return kind(
        policy, env, replay_buffer_class=buffer_class, replay_buffer_kwargs=options, **settings
    )


class HandWeighted(SB3Buffer):
    """Gives plain rewards. The test weights the loss itself."""

    def sample(self, batch_size, env=None):
        samples = super().sample(batch_size, env)
        self.weighting = self._pending[1]
        with torch._C.DisableTorchFunctionSubclass():
            return samples._replace(rewards=samples.rewards.clone())


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_parameters_equal_those_from_a_hand_weighted_loss(kind, monkeypatch):
    ours = model_of(kind).learn(100)
    by_hand = model_of(kind, buffer_class=HandWeighted)

    def weighted(elementwise):
        def loss(value, target):
            weighting = by_hand.replay_buffer.weighting
            weighting.errors.append((value - target).detach().abs())
            assert len(weighting.errors) > 2 or weighting.weights.shape == value.shape
            return (elementwise(value, target, reduction="none") * weighting.weights).mean()

        return loss

    for name in "mse_loss", "smooth_l1_loss":
        monkeypatch.setattr(functional, name, weighted(getattr(functional, name)))
    by_hand.learn(100)
    assert_same(dict(ours.policy.state_dict()), dict(by_hand.policy.state_dict()))
    buffer = ours.replay_buffer.buffer
    assert type(buffer) is EREBuffer and len(buffer.priorities(buffer.item_ids()).unique()) > 20
    assert by_hand.replay_buffer.weighting.weights.min() < 0.95


@pytest.mark.parametrize(
    "loss",
    [lambda q, y: (q - y).square().mean(), lambda q, y: (q - torch.tensor(y.tolist())).sum()],
)
def test_a_loss_that_cannot_be_weighted_raises(loss, monkeypatch):
    monkeypatch.setattr(functional, "smooth_l1_loss", loss)
    with pytest.raises(UnweightedLossError, match="alpha=0"):
        model_of(sb3.DQN).learn(60)
    assert model_of(sb3.DQN, {"eta": 0.99}).learn(60).replay_buffer.size() == 30


def test_the_discount_is_the_models_or_an_error(tmp_path):
    model = model_of(sb3.DQN, gamma=0.9).learn(40)
    assert model.replay_buffer.buffer.gamma == 0.9
    with pytest.raises(ValueError, match="gamma"):
        model_of(sb3.DQN, {"gamma": 0.99}, gamma=0.9)
    model.save_replay_buffer(tmp_path / "buffer")
    other = model_of(sb3.DQN, gamma=0.5)
    other.load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="gamma"):
        other.learn(40)


def test_ere_follows_the_gradient_steps_of_a_round(monkeypatch):
    model, windows, draw = (
        model_of(sb3.DQN, gradient_steps=4, learning_starts=100),
        [],
        EREBuffer._draw,
    )
    monkeypatch.setattr(
        EREBuffer, "_draw", lambda self, ck, ids: windows.append(ck) or draw(self, ck, ids)
    )
    model.learn(108)
    assert windows == [104, 38, 14, 5, 108, 39, 14, 5]


@pytest.mark.parametrize("n_step", [1, 3])
def test_normalized_stacked_samples_equal_the_stock_buffers(n_step):
    def trained(**buffer):
        envs = make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 7})
        env = VecNormalize(VecFrameStack(envs, 2), clip_reward=0.8)
        return model_of(sb3.SAC, env=env, learning_starts=999, **buffer).learn(56), env

    (ours, env), (stock, _) = (
        trained(options={"n_step": n_step}),
        trained(options=None, buffer_class=None, n_steps=n_step),
    )
    found, known = ours.replay_buffer.sample(64, env), stock.replay_buffer.sample(2000, env)
    rows = torch.cdist(found.actions, known.actions, p=1).argmin(1)
    for name in "observations", "next_observations", "rewards", "dones":
        torch.testing.assert_close(getattr(found, name), getattr(known, name)[rows])
    torch.testing.assert_close(
        found.discounts, known.discounts[rows] if n_step > 1 else torch.full((64, 1), 0.99)
    )


def test_dict_observations_with_images_and_discrete_parts():
    class Mixed(gym.Env):
        action_space = gym.spaces.Discrete(2)
        observation_space = gym.spaces.Dict(
            image=gym.spaces.Box(0, 255, (36, 36, 1), np.uint8), level=gym.spaces.Discrete(3)
        )

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), 1, action == 1, False, {}

    model = model_of(sb3.DQN, env=make_vec_env(Mixed, 2), policy="MultiInputPolicy").learn(40)
    samples = model.replay_buffer.sample(5)
    assert samples.observations["image"].shape == (5, 1, 36, 36)
    assert samples.observations["level"].shape == samples.actions.shape == (5, 1)


def test_a_second_learn_starts_new_trajectories():
    model = model_of(sb3.SAC).learn(28).learn(28)
    assert model.replay_buffer.buffer.take()["first"][:, 0].nonzero().flatten().tolist() == [0, 14]


def test_model_and_buffer_are_saved_and_loaded(tmp_path):
    model = model_of(sb3.SAC).learn(60)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = sb3.SAC.load(tmp_path / "model", make_vec_env("Pendulum-v1", 2), device="cpu")
    assert loaded.replay_buffer.size() == 0
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert_same(loaded.replay_buffer.buffer.sample(9), model.replay_buffer.buffer.sample(9))
    assert len(loaded.learn(20, reset_num_timesteps=False).replay_buffer.buffer) == 80


def test_the_models_seed_decides_the_draws():
    first, same, other = (model_of(sb3.DQN, {}, seed=seed).learn(20) for seed in (1, 1, 2))
    ids = [model.replay_buffer.buffer.sample(30).idxs.tolist() for model in (first, same, other)]
    assert ids[0] == ids[1] != ids[2]
