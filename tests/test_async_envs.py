"""Real envs out of step, against a list of steps for each env."""

from collections import defaultdict, namedtuple

import numpy as np
import pytest

from storages import PERBuffer, ReplayBuffer
from tests.helpers import make

N_STEP, GAMMA = 3, 0.5

Step = namedtuple("Step", "obs action next_obs reward terminated truncated")


class Record:
    """Keeps whole copies of what it adds to a buffer, where an extra says which step each is."""

    def __init__(self, buffer):
        self.buffer, self.steps = buffer, defaultdict(list)

    def add(self, envs, *parts):
        numbers = np.array([len(self.steps[env]) for env in envs], np.int64)
        self.buffer.add(*parts, extras={"env": np.array(envs), "number": numbers}, env_ids=envs)
        for env, *values in zip(envs, *parts):
            self.steps[env].append(Step(*map(np.copy, values)))

    def is_reset_row(self, env, number):
        follows_an_end = number > 0 and any(self.steps[env][number - 1][-2:])
        return follows_an_end and self.buffer.autoreset == "next_step"

    def transition(self, env, number):
        steps = self.steps[env][number : number + N_STEP]
        count = next((i + 1 for i, step in enumerate(steps) if any(step[-2:])), len(steps))
        first, last = steps[0], steps[count - 1]
        return {
            "obs": first.obs,
            "action": first.action,
            "next_obs": last.next_obs,
            "reward": sum(GAMMA**i * steps[i].reward for i in range(count)),
            "n_step": count,
            "terminated": last.terminated,
            "discount": 0 if last.terminated else GAMMA**count,
        }

    def check(self):
        """Each env's newest transitions are stored, and are right. Returns how many are gone."""
        batch, stored = self.buffer.get(self.buffer.item_ids()), defaultdict(list)
        keys = zip(batch.extras["env"].tolist(), batch.extras["number"].tolist())
        for row, (env, number) in enumerate(keys):
            stored[env].append(number)
            for name, expected in self.transition(env, number).items():
                found = getattr(batch, name)[row].numpy()
                assert np.array_equal(found, np.asarray(expected, found.dtype)), (name, env, number)
        assert self.buffer.locate(batch.idxs).env.tolist() == batch.extras["env"].tolist()
        gone = 0
        for env, steps in self.steps.items():
            numbers = [n for n in range(len(steps)) if not self.is_reset_row(env, n)]
            assert stored[env] == numbers[len(numbers) - len(stored[env]) :]
            gone += len(numbers) - len(stored[env])
        return gone


def recorded_buffers(**options):
    """One that holds all that is added, and one that wraps."""
    options |= {"n_step": N_STEP, "gamma": GAMMA}
    return Record(ReplayBuffer(2000, **options)), Record(PERBuffer(200, **options))


def assert_right(whole, wrapped):
    assert whole.check() == 0
    assert wrapped.check() > 0 and len(wrapped.buffer) > wrapped.buffer.capacity / 2
    steps = [step for steps in whole.steps.values() for step in steps]
    assert any(step.terminated for step in steps) and any(step.reward for step in steps)
    with pytest.raises(ValueError, match="out of step"):
        whole.buffer.take()


def test_an_async_atari_env_is_stored_as_it_was_played():
    vector_env = pytest.importorskip("ale_py.vector_env")
    envs = vector_env.AtariVectorEnv(
        "breakout", 5, batch_size=2, episodic_life=True, max_num_frames_per_episode=600
    )
    records, sent, rng = recorded_buffers(envs=envs, frame_stack=4), {}, np.random.default_rng(0)
    obs, info = envs.reset(seed=0)
    for _ in range(500):
        action = rng.integers(4, size=2)
        sent |= dict(zip(info["env_id"].tolist(), zip(obs.copy(), action)))
        obs, *outcome, info = envs.step(action)
        has_acted = np.isin(info["env_id"], list(sent))
        if ids := info["env_id"][has_acted].tolist():
            before = [np.array(part) for part in zip(*map(sent.get, ids))]
            for record in records:
                record.add(ids, *before, *(part[has_acted] for part in (obs, *outcome)))
    envs.close()
    assert_right(*records)


def test_agents_that_die_early_are_stored_as_they_played(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    game = pytest.importorskip("pettingzoo.butterfly.knights_archers_zombies_v11")
    env, rng, widths = game.parallel_env(spawn_delay=2), np.random.default_rng(0), set()
    agents = env.possible_agents
    records = recorded_buffers(num_proc=len(agents), autoreset="disabled", frame_stack=3)
    for seed in range(3):
        obs = {agent: np.stack([frame] * 3) for agent, frame in env.reset(seed=seed)[0].items()}
        while alive := list(env.agents):
            action = {agent: rng.integers(6) for agent in alive}
            frames, *outcome, _ = env.step(action)
            next_obs = {agent: np.stack([*obs[agent][1:], frames[agent]]) for agent in alive}
            step = obs, action, next_obs, *outcome
            parts = [np.array([part[agent] for agent in alive]) for part in step]
            for record in records:
                record.add([agents.index(agent) for agent in alive], *parts)
            obs, widths = next_obs, widths | {len(alive)}
    env.close()
    assert len(widths) > 1
    assert_right(*records)


@pytest.mark.parametrize("frames", [1, 4])
@pytest.mark.parametrize(("num_proc", "width", "size"), [(64, 16, 16), (8, 1, 16), (4, 3, 50)])
def test_a_full_buffer_of_equally_fast_envs_holds_nine_tenths(num_proc, width, size, frames):
    buffer = make(capacity=size * num_proc, num_proc=num_proc, frame_stack=frames)
    rng, clocks, never = np.random.default_rng(0), np.zeros(num_proc), np.zeros(width, bool)
    fills = []
    for _ in range(6 * buffer.capacity // width):
        envs = rng.permutation(num_proc)[:width]
        obs = clocks[envs, None] + np.arange(frames)
        buffer.add(obs, envs, obs + 1, never, never, never, env_ids=envs)
        clocks[envs] += 1
        fills.append(len(buffer) / buffer.capacity)
    full = fills[buffer.capacity // width :]
    assert min(full) >= 0.9 and max(full) <= 1
