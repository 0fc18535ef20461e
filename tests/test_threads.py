import copy
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import storages
from benchmarks.durability import soak
from storages import EREBuffer, Sequences
from storages.native.compiling import inline, kernel
from storages.native.threads import share
from tests.helpers import assert_same, make
from tests.world import World


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def add_constant(buffer, k, width=2000):
    wide = np.full((1, width), k, np.float32)
    buffer.add(wide, wide, wide, [k], [True], [False], extras={"k": [k]})


def assert_one_k_a_row(batch):
    k = batch.reward[:, None]
    assert all((field == k).all() for field in (batch.obs, batch.action, batch.next_obs))
    assert torch.equal(batch.extras["k"].float(), batch.reward)


def test_a_learner_never_sees_a_half_written_row(eager_switching, placement, tmp_path):
    buffer = make(EREBuffer, 3, alpha=0.6, **placement)
    add_constant(buffer, 0)

    def collect(first):
        for k in range(first, 600, 2):
            add_constant(buffer, k)

    with ThreadPoolExecutor() as pool:
        collectors = [pool.submit(collect, first) for first in (0, 1)]
        buffer.save(tmp_path / "a")
        assert_one_k_a_row(storages.load(tmp_path / "a").sample(8))
        while not all(collector.done() for collector in collectors):
            batch = buffer.sample(16)
            assert_one_k_a_row(batch)
            buffer.after_gradients(batch, {"errors": batch.reward})
    assert [collector.result() for collector in collectors] == [None, None]
    assert buffer.item_ids().tolist() == [598, 599, 600]


@pytest.mark.parametrize("alpha", [0, 0.6])
@pytest.mark.parametrize("sequences", [None, Sequences(5, 3, 2)])
def test_a_large_batch_is_the_same_on_any_number_of_threads(sequences, alpha, set_threads):
    rng = np.random.default_rng(0)
    options = {"n_step": 3, "frame_stack": {"pixels": 3}, "sequences": sequences, "alpha": alpha}
    buffer = make(EREBuffer, 300, 3, "next_step", **options)
    World(rng, 3, "next_step", frames=3, end_rate=0.1).feed(buffer, rows=170)
    buffer.update_priorities(buffer.item_ids(), rng.exponential(size=buffer.num_items))

    batches = []
    for threads in 1, 2, 3, 4:
        set_threads(threads)
        batches.append(copy.deepcopy(buffer).sample(1531))
        assert_same(batches[0], batches[-1])


@pytest.mark.parametrize(
    ("batch_size", "width", "helpers"), [(32, 1, 0), (2000, 1, 2), (32, 20_000, 2)]
)
def test_only_a_large_batch_is_shared_among_threads(batch_size, width, helpers, set_threads):
    """OpenMP starts a team for each thread that first shares work, so a new one shows its own."""

    def count_helpers():
        before = {thread.id for thread in psutil.Process().threads()}
        buffer.sample(batch_size)
        return len({thread.id for thread in psutil.Process().threads()} - before)

    buffer = make()
    add_constant(buffer, 7, width)
    buffer.sample(1)
    set_threads(3)
    with ThreadPoolExecutor(1) as new_thread:
        assert new_thread.submit(count_helpers).result() == helpers


@inline
def mark_part(start, stop, marks):
    marks[start:stop] = start


@kernel
def mark_parts(threads, marks):
    share(threads, len(marks), mark_part, (marks,))


@pytest.mark.parametrize(
    ("threads", "starts"), [(1, [0] * 7), (2, [0, 0, 0, 3, 3, 3, 3]), (3, [0, 0, 2, 2, 4, 4, 4])]
)
def test_each_thread_gets_an_even_part(threads, starts):
    mark_parts(threads, marks := np.full(7, -1))
    assert marks.tolist() == starts


def test_a_forked_child_samples_large_batches(set_threads):
    def sample():
        batch = buffer.sample(2000)
        sys.exit(0 if (batch.obs.numpy() == 7).all() else 1)

    buffer = make(EREBuffer, alpha=0.6)
    add_constant(buffer, 7)
    set_threads(2)
    buffer.sample(2000)  # starts the parent's threads
    child = multiprocessing.get_context("fork").Process(target=sample, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_a_short_soak_leaves_the_tree_exact():
    assert soak(100_000, capacity=2000).drift == 0
