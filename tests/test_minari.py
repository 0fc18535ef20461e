"""Round trips through the real Minari."""

import gymnasium as gym
import numpy as np
import optree
import pytest
from gymnasium import spaces

import storages
from algos.cli import main
from storages import ReplayBuffer
from tests.helpers import count_up, make

minari = pytest.importorskip("minari")

from storages.adapters import minari as adapter  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author and more


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    monkeypatch.setattr(adapter, "_READ_CELLS", 7)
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
    adapter.fill(buffer, "in-v0")
    assert len(buffer) == original.total_steps
    spaces = {"observation_space": Nested.observation_space, "action_space": Nested.action_space}
    adapter.to_dataset(buffer, "out-v0", **spaces)
    assert contents(minari.load_dataset("out-v0")) == contents(original)


def test_only_episodes_that_are_whole_are_written():
    env = gym.make("Pendulum-v1", max_episode_steps=10)
    buffer = ReplayBuffer(27, env)
    adapter.fill(buffer, record(env, "in-v0", 4))
    obs, _ = env.reset()
    buffer.add(obs, np.zeros(1), *env.step(np.zeros(1)))
    assert [len(episode) for episode in adapter.to_dataset(buffer, "out-v0", env)] == [10, 10]
    with pytest.raises(ValueError, match="no finished episode"):
        adapter.to_dataset(count_up(make(), 5), "none-v0", env)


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
