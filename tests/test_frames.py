"""Frame stacks and the places where a buffer's data can live."""

import errno
import os
from contextlib import closing

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

from storages import PERBuffer, ReplayBuffer, Sequences
from storages.memory import budget
from tests.helpers import assert_same, count_up, make, step

ale_py = pytest.importorskip("ale_py")


def assert_stacking_changes_only_memory(envs, rows, frame_stack, **options):
    plain, stacked = (
        PERBuffer(200, envs, n_step=3, seed=0, frame_stack=k, **options) for k in (1, frame_stack)
    )
    with closing(envs):
        envs.action_space.seed(0)
        obs, _ = envs.reset(seed=0)
        for _ in range(rows):
            action = envs.action_space.sample()
            result = envs.step(action)
            for buffer in plain, stacked:
                buffer.add(obs, action, *result)
            last_obs, obs = obs, result[0]
    assert stacked.nbytes < 0.6 * plain.nbytes
    columns = stacked.take()
    assert columns["first"].sum() >= 2
    assert_same(columns, plain.take())
    assert_same(stacked.sample(64), plain.sample(64))
    valid = columns["valid"][-1].cpu()
    torch.utils._pytree.tree_map(
        lambda kept, given: np.testing.assert_array_equal(
            kept[-1].cpu()[valid], given[valid.numpy()]
        ),
        columns["obs"],
        last_obs,
    )


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("ending", [{"max_num_frames_per_episode": 130}, {"episodic_life": True}])
def test_ale_pys_zero_padded_frames_come_back_bit_for_bit(mode, ending):
    envs = gym.make_vec("ALE/Breakout-v5", 2, autoreset_mode=mode, noop_max=3, **ending)
    assert_stacking_changes_only_memory(envs, 130, 4)


@pytest.mark.parametrize("padding", ["reset", "zero"])
@pytest.mark.parametrize("sequences", [None, Sequences(4, 2, 1)])
def test_gymnasiums_frame_stacks_come_back_bit_for_bit(padding, sequences):
    def make_env():
        env = gym.wrappers.AtariPreprocessing(gym.make("PongNoFrameskip-v4"), noop_max=1)
        env = gym.wrappers.TimeLimit(env, 23)
        return gym.wrappers.FrameStackObservation(env, 4, padding_type=padding)

    envs = gym.vector.SyncVectorEnv([make_env], autoreset_mode="SameStep")
    assert_stacking_changes_only_memory(envs, 230, 4, sequences=sequences)


class Camera(gym.Env):
    """Three RGB frames on one axis, beside a vector."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict(
        pixels=gym.spaces.Box(0, 255, (9, 84, 84), np.uint8), joints=gym.spaces.Box(0, 1, (5,))
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.observation_space.sample()
        return self.obs, {}

    def step(self, action):
        fresh = self.observation_space.sample()
        self.obs = fresh | {"pixels": np.concatenate([self.obs["pixels"][3:], fresh["pixels"][:3]])}
        return self.obs, 0, False, self.np_random.random() < 0.05, {}


def test_one_leaf_of_a_dict_can_be_a_stack(placement):
    envs = gym.vector.SyncVectorEnv([Camera] * 2)
    assert_stacking_changes_only_memory(envs, 110, {"pixels": 3}, **placement)


def test_frames_on_the_wrong_axis_are_refused(placement):
    rng, buffer = np.random.default_rng(0), make(frame_stack=4, **placement)
    frames = rng.integers(0, 255, (1, 84, 84, 5), np.uint8)
    with pytest.raises(ValueError, match="first axis"):
        buffer.add(frames[..., :4], [0], frames[..., 1:], [0], [0], [0])
    with pytest.raises(ValueError, match="first axis of obs"):
        step(buffer, 0, 1)


def test_the_side_store_does_not_grow_once_the_ring_is_full():
    buffer, sizes = make(capacity=500), []
    for _ in range(5):
        for t in range(510):
            step(buffer, t, t + 1, terminated=t % 3 == 2)
        sizes.append(buffer.nbytes)
    assert len(set(sizes[1:])) == 1


def test_a_scratch_file_touches_no_other_and_goes_with_the_buffer(tmp_path):
    def mapped():
        return [area for area in psutil.Process().memory_maps() if str(tmp_path) in area.path]

    (tmp_path / "notes.txt").write_text("mine")
    buffer = count_up(make(PERBuffer, scratch_dir=tmp_path), 50)
    batch = buffer.sample(4)
    assert mapped()
    del buffer
    assert not mapped() and torch.equal(batch.next_obs, batch.obs + 1)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "mine")]


def test_a_buffer_larger_than_the_disk_is_refused(tmp_path):
    obs = np.zeros((1, 10**8), np.uint8)
    with pytest.raises(MemoryError, match="of disk"):
        make(capacity=10**7, scratch_dir=tmp_path).add(obs, [0], obs, [0], [0], [0])


def test_a_disk_that_fills_up_raises_in_add_and_loses_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    buffer = make(ReplayBuffer, scratch_dir=tmp_path)
    step(buffer, 0, 1, terminated=True)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "posix_fallocate", full, raising=False)
        for t in range(1, 99):
            step(buffer, t, t + 1, terminated=True)
    step(buffer, len(buffer), len(buffer) + 1)
    assert buffer.take()["obs"].flatten().tolist() == list(range(len(buffer)))


def test_scratch_dir_and_a_storage_device_exclude_each_other(tmp_path):
    with pytest.raises(ValueError, match="scratch_dir cannot"):
        make(scratch_dir=tmp_path, storage_device="meta")


def test_tensors_are_taken_on_the_storage_device(placement):
    buffer = make(**placement)
    one = torch.ones(1, 3, device=placement.get("storage_device", "cpu"))
    buffer.add(one, one, 2 * one, one[:, 0], one[:, 0] < 0, one[:, 0] < 0)
    with pytest.raises(ValueError, match="previous next_obs"):
        buffer.add(one, one, one, [0], [0], [0])
    batch = buffer.sample(1)
    assert batch.next_obs.tolist() == [[2, 2, 2]] and batch.obs.device == buffer.device


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/jobs/7", "jobs/memory.max"),
        ("4:memory:/jobs/7", "memory/jobs/7/memory.limit_in_bytes"),
    ],
)
def test_a_containers_memory_limit_counts(tmp_path, monkeypatch, line, file):
    for path, text in ("proc/self/cgroup", line), (f"sys/fs/cgroup/{file}", "1000000\n"):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    limit = budget._cgroup_limit(tmp_path)
    monkeypatch.setattr(budget, "_cgroup_limit", lambda: limit)
    assert make(capacity=1000).capacity == 1000
    with pytest.raises(MemoryError):
        make(capacity=10**6)
