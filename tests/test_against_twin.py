"""Random interleavings of every call, compared with the naive twin."""

import copy
import itertools

import numpy as np
import optree
import pytest

from storages import EREBuffer, Sequences
from tests.twin import Twin
from tests.world import World


def assert_matches(found, expected):
    def check(tensor, value):
        np.testing.assert_allclose(tensor.cpu().numpy(), value, rtol=1e-6)

    optree.tree_map(check, found, expected)


def check_batch(batch, twin):
    for column, id in enumerate(batch.idxs.tolist()):
        expected = twin.sequence(id) if twin.sequences else twin.transition(id)
        for name, value in expected.items():
            time_major = twin.sequences and name != "state"
            index = (slice(None), column) if time_major else column
            found = optree.tree_map(lambda leaf, index=index: leaf[index], getattr(batch, name))
            if time_major and name in ("obs", "action", "extras"):
                zeros = optree.tree_map(np.zeros_like, next(x for x in value if x is not None))
                rows = [zeros if row is None else row for row in value]
                value = optree.tree_map(lambda *leaves: np.stack(leaves), *rows)
            assert_matches(found, value)


def check_state(buffer, twin, rng):
    items = twin.items
    assert (len(buffer), buffer.num_items) == (len(twin.places), len(items))
    everything = range(twin.end)
    expected = [twin.priorities.get(id, 0) if buffer.alpha else id in items for id in everything]
    np.testing.assert_allclose(buffer.priorities(list(everything)), expected)
    ids, offsets = rng.integers(twin.oldest - 2, twin.end + 2, 6), rng.integers(-9, 9, 6)
    assert list(zip(*(x.tolist() for x in buffer.locate(ids)))) == list(map(twin.locate, ids))
    assert buffer.shift(ids, offsets).tolist() == list(map(twin.shift, ids, offsets))
    if items:
        check_batch(buffer.get(rng.choice(items, 3)), twin)
        for batch in buffer.generate_batches(3, 4):
            assert set(batch.idxs.tolist()) <= set(items[-batch.ck :])


def play(seed, size, num_proc, n_step, sequences, calls, out_of_step=False, **placement):
    rng = np.random.default_rng(seed)
    autoreset = str(rng.choice(["next_step", "same_step", "disabled"]))
    frames, gap_rate = int(rng.choice([1, 2, 4])), rng.choice([0, 0.1])
    world = World(rng, num_proc, autoreset, frames, rng.choice([0.03, 0.2, 0.9]), gap_rate, 0.3)
    twin = Twin(size, num_proc, n_step, 0.5, sequences, frames)
    buffer = EREBuffer(
        size=size, num_proc=num_proc, autoreset=autoreset, n_step=n_step, gamma=0.5,
        sequences=sequences, frame_stack={"pixels": frames}, on_gap="cut" if gap_rate else "raise",
        missing_final_obs="drop", alpha=rng.choice([0, 0.7, 0.7]), cmin=1, seed=seed, **placement,
    )  # fmt: skip
    speeds = rng.choice([0.02, 0.5, 0.9], num_proc)  # the slowest wait for more than a lap
    names = ["add", "extend", "recorded", "cut", "update", "copy"]
    for number, call in enumerate(rng.choice(names, calls, p=[0.56, 0.1, 0.04, 0.05, 0.2, 0.05])):
        envs = None
        if out_of_step and number >= seed % 3 * 5 and rng.random() < 0.95:
            envs = rng.permutation(np.flatnonzero(rng.random(num_proc) < speeds)).tolist() or [0]
        if call == "add":
            world.feed(buffer, twin, envs=envs)
        elif call in ("extend", "recorded"):
            world.feed(buffer, twin, rng.integers(1, 2 * size + 3), envs, call == "recorded")
        elif call == "cut":
            world.reset(envs)
            buffer.cut(envs)
            twin.cut(envs)
        elif call == "copy":
            buffer = copy.deepcopy(buffer)
        elif twin.end:
            ids = rng.integers(max(0, twin.oldest - 3), twin.end, 6)
            errors = rng.normal(0, 3, (sequences.length, 6) if sequences and seed % 3 else 6)
            buffer.update_priorities(ids, errors)
            twin.update(ids.tolist(), errors.T, 1e-6)
        check_state(buffer, twin, rng)


@pytest.mark.parametrize(
    ("size", "num_proc", "n_step"), list(itertools.product([1, 2, 5, 30], [1, 3], [1, 2, 6]))
)
def test_transitions_match_the_twin(size, num_proc, n_step):
    for seed in range(3):
        play(seed + 10 * size + 1000 * n_step + num_proc, size, num_proc, n_step, None, 40)


@pytest.mark.parametrize(("length", "overlap"), [(1, 0), (2, 1), (4, 0), (4, 1), (4, 3)])
@pytest.mark.parametrize("burn_in", [0, 1, 5])
@pytest.mark.parametrize(("n_step", "num_proc", "spare"), [(1, 1, 0), (3, 3, 0), (2, 2, 7)])
def test_sequences_match_the_twin(length, overlap, burn_in, n_step, num_proc, spare):
    size = burn_in + length + n_step + spare
    for seed in range(2):
        seed += 2 * (size + 20 * overlap + 100 * burn_in)
        play(seed, size, num_proc, n_step, Sequences(length, burn_in, overlap, 0.75), 40)


@pytest.mark.parametrize("sequences", [None, Sequences(1), Sequences(3, 2, 1), Sequences(4, 1)])
@pytest.mark.parametrize(("size", "num_proc"), [(7, 2), (7, 5), (20, 3)])
def test_envs_out_of_step_match_the_twin(size, num_proc, sequences):
    for seed in range(6):
        play(seed + 6 * size * num_proc, size, num_proc, 2, sequences, 80, out_of_step=True)


@pytest.mark.parametrize("size", [1, 2])
def test_envs_out_of_step_match_the_twin_in_the_smallest_rings(size):
    for seed in range(6):
        play(seed, size, 3, 3, None, 80, out_of_step=True)


@pytest.mark.parametrize("sequences", [None, Sequences(3, 2, 1)])
def test_every_memory_matches_the_twin(placement, sequences):
    for seed in range(6):
        play(seed, 9, 2, 2, sequences, 40, out_of_step=seed > 3, **placement)


def test_many_envs_match_the_twin():
    play(1, 4, 150, 2, None, 12)
