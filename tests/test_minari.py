"""Round trips through the real Minari."""

import pickle

import gymnasium as gym
import numpy as np
import optree
import pytest
from gymnasium import spaces

import storages
from algos.cli import main
from storages import EREBuffer, ReplayBuffer
from tests.helpers import assert_same, count_up, make

minari = pytest.importorskip("minari")

from storages.adapters import minari as adapter  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author and more


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    monkeypatch.setattr(adapter, "_GROUP_BYTES", 40_000)


class Nested(gym.Env):
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))])
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (40, 40, 3), np.uint8),
        parts=spaces.Tuple([spaces.Discrete(5), spaces.Box(0, 1, (2,))]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        ends = (self.np_random.random(2) < 0.35).tolist()
        return self.observation_space.sample(), float(self.np_random.integers(9)), *ends, {}


def record(env, name, episodes=20):
    env = minari.DataCollector(env, jpeg_encoding=False)
    for seed in range(episodes):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    return env.create_dataset(name)


def contents(dataset):
    names = "observations", "actions", "rewards", "terminations", "truncations"
    episodes = [[getattr(episode, name) for name in names] for episode in dataset]
    return sorted(
        repr(optree.tree_map(lambda leaf: leaf.tolist(), episode)) for episode in episodes
    )


@pytest.mark.parametrize(
    ("num_proc", "autoreset"), [(1, "disabled"), (3, "next_step"), (2, "same_step")]
)
def test_a_round_trip_keeps_nested_spaces_and_both_flags(num_proc, autoreset):
    original, buffer = (
        record(Nested(), "in-v0"),
        make(capacity=900, num_proc=num_proc, autoreset=autoreset),
    )
    assert any(episode.terminations[-1] and episode.truncations[-1] for episode in original)
    assert adapter.fill(buffer, "in-v0") == len(buffer) == original.total_steps
    spaces = {"observation_space": Nested.observation_space, "action_space": Nested.action_space}
    adapter.to_dataset(buffer, "out-v0", **spaces)
    assert contents(minari.load_dataset("out-v0")) == contents(original)


def test_only_episodes_that_are_whole_are_written():
    env = gym.make("Pendulum-v1", max_episode_steps=10)
    buffer = ReplayBuffer(27, env)
    dataset = record(env, "in-v0", 2)
    adapter.fill(buffer, dataset)
    adapter.fill(buffer, dataset)
    obs, _ = env.reset()
    buffer.add(obs, np.zeros(1), *env.step(np.zeros(1)))
    assert [len(episode) for episode in adapter.to_dataset(buffer, "out-v0", env)] == [10, 10]
    with pytest.raises(ValueError, match="no finished episode"):
        adapter.to_dataset(count_up(make(), 5), "none-v0", env)


def pendulum(episodes=5):
    return record(gym.make("Pendulum-v1", max_episode_steps=10), "pendulum-v0", episodes)


@pytest.mark.parametrize(("num_proc", "needed"), [(1, 50), (2, 50), (64, 50)])
def test_demonstrations_are_all_kept_or_none_is_added(num_proc, needed):
    dataset, fitting = pendulum(), make(capacity=needed, num_proc=num_proc)
    assert adapter.fill(fitting, dataset) == len(fitting) == 50
    assert adapter.fill(fitting, dataset.filter_episodes(lambda episode: episode.id < 2)) == 20
    small = count_up(make(capacity=48, num_proc=min(num_proc, 16)), 1)
    untouched = pickle.loads(pickle.dumps(small))
    with pytest.raises(ValueError, match=r"50 steps do not fit a capacity of \d+"):
        adapter.fill(small, dataset)
    assert_same(count_up(small, 1, 1).take(), count_up(untouched, 1, 1).take())


def test_demonstrations_do_not_use_up_the_schedules():
    options = {"alpha": 0.6, "beta": 0.4, "eta": 0.9, "eta_schedule": "linear", "anneal_steps": 20}
    buffer, dataset = make(EREBuffer, **options), pendulum()
    adapter.fill(buffer, dataset)
    assert (buffer.beta, buffer.eta) == (0.4, 0.9)
    for t in range(10):
        buffer.add([[t, 0, 0]], [[0]], [[t + 1, 0, 0]], [0], [False], [False])
    assert (buffer.beta, buffer.eta) == pytest.approx((0.7, 0.95))
    adapter.fill(buffer, dataset)
    assert (buffer.beta, buffer.eta) == pytest.approx((0.7, 0.95))


def test_text_is_refused_by_name_and_can_be_dropped():
    def without_mission(rows):
        del rows["obs"]["mission"], rows["next_obs"]["mission"]
        return rows

    env = gym.make("CartPole-v1")
    space = spaces.Dict(state=env.observation_space, mission=spaces.Text(9))
    env = gym.wrappers.TransformObservation(env, lambda s: {"state": s, "mission": "stand"}, space)
    dataset, buffer = record(env, "text-v0", 2), make(capacity=900, num_proc=2)
    with pytest.raises(ValueError, match=r"obs\.mission is text.*edit=.*drops"):
        adapter.fill(buffer, dataset)
    assert adapter.fill(buffer, dataset, without_mission) == len(buffer) == dataset.total_steps
    assert buffer.sample(1).obs.keys() == {"state"}


def sb3_model(env, num_envs, policy="MlpPolicy"):
    sb3 = pytest.importorskip("stable_baselines3")
    from storages.adapters.sb3 import SB3Buffer

    envs = sb3.common.vec_env.DummyVecEnv([env] * num_envs)
    small = {"buffer_size": 200, "batch_size": 4, "policy_kwargs": {"net_arch": [8]}}
    return sb3.SAC(policy, envs, replay_buffer_class=SB3Buffer, learning_starts=0, **small)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("num_envs", [1, 2])
def test_an_sb3_model_is_preloaded_with_scaled_actions(num_envs):
    dataset, model = pendulum(), sb3_model(lambda: gym.make("Pendulum-v1"), num_envs)
    assert adapter.fill(model.replay_buffer, dataset) == 50
    assert model.replay_buffer.size() == model.replay_buffer.pos == 50 // num_envs
    buffer = model.replay_buffer.buffer
    expected = model.policy.scale_action(np.concatenate([episode.actions for episode in dataset]))
    stored = buffer.get(buffer.item_ids()).action.numpy()
    np.testing.assert_allclose(np.sort(stored, 0), np.sort(expected, 0), atol=1e-6)
    assert model.learn(4).replay_buffer.size() == 54 // num_envs


@pytest.mark.usefixtures("one_thread")
def test_an_sb3_model_is_preloaded_with_its_channels_first():
    class Camera(Nested):
        action_space = spaces.Box(0, 1, (2,))
        observation_space = spaces.Dict(
            image=Nested.observation_space["image"], level=spaces.Discrete(3)
        )

    dataset, model = record(Camera(), "camera-v0", 1), sb3_model(Camera, 1, "MultiInputPolicy")
    steps = adapter.fill(model.replay_buffer, dataset)
    stored = model.replay_buffer.buffer.get([0]).obs["image"][0]
    np.testing.assert_array_equal(stored, dataset[0].observations["image"][0].transpose(2, 0, 1))
    assert model.learn(2).replay_buffer.size() == steps + 2


def test_a_buffer_of_another_library_is_refused():
    with pytest.raises(ValueError, match="SB3Buffer"):
        adapter.fill([], "any-v0")


@pytest.mark.parametrize("options", [[], ["--recurrent", "--num-proc", "2"]])
def test_a_run_starts_from_demonstrations(tmp_path, options):
    steps = record(gym.make("CartPole-v1"), "cartpole-v0", 5).total_steps
    command = f"train dqn CartPole-v1 --prefill cartpole-v0 --hidden 8 --out {tmp_path}/run".split()
    command += ["--eval-episodes", "1", *options]
    assert main([*command, "--steps", "20"]) == main([*command, "--steps", "40", "--resume"]) == 0
    assert len(storages.load(next(tmp_path.glob("run/checkpoint/*.relive")))) == steps + 40
    assert '"updates": 10' in (tmp_path / "run" / "result.json").read_text()


def test_a_missing_or_unfitting_dataset_gets_one_line(capsys, tmp_path):
    record(gym.make("CartPole-v1"), "cartpole-v0", 1)
    for dataset, message in (
        ("nothing-v0", "minari download"),
        (tmp_path / "datasets/cartpole-v0", "the env has"),
    ):
        assert main(["train", "sac", "Pendulum-v1", "--prefill", str(dataset)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line


@pytest.mark.parametrize("num_proc", [1, 3])
def test_a_reset_row_that_is_due_is_still_skipped_after_a_fill(num_proc):
    def add(buffer, now, then, ended):
        obs, next_obs = (np.full((num_proc, 3), value, np.float32) for value in (now, then))
        buffer.add(obs, obs[:, :1], next_obs, obs[:, 0], ended, [False] * num_proc)

    buffer, first_ends = make(num_proc=num_proc, autoreset="next_step"), np.arange(num_proc) == 0
    add(buffer, 1, 2, first_ends)
    before = adapter.fill(buffer, pendulum()) + num_proc
    add(buffer, 2, 3, [False] * num_proc)
    assert len(buffer) == before + num_proc - 1
