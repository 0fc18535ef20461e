"""Any part of a batch is a fair sample, and no process repeats another's draws."""

import copy
import pickle

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader, IterableDataset

import storages
from storages import EREBuffer, PERBuffer, ReplayBuffer, Ring, RolloutBuffer, Sequences
from tests.children import in_child
from tests.helpers import count_up, fits, make

PRIORITIZED = {
    "per": (PERBuffer, {}),
    "ere": (EREBuffer, {"eta": 0.999, "cmin": 1, "eta_schedule": "constant"}),
    "sequences": (PERBuffer, {"sequences": Sequences(2, 1, 1)}),
}


def prioritized(name, capacity):
    """A wrapped buffer, and the priority of each id."""
    kind, options = PRIORITIZED[name]
    buffer = count_up(make(kind, capacity, alpha=1, beta=1, **options), capacity * 4 // 3)
    ids = buffer.item_ids()
    buffer.update_priorities(ids, 1 + ids % 3 + 4 * ids / capacity)
    return buffer, buffer.priorities(range(int(ids[-1]) + 1)).numpy()


@pytest.mark.parametrize(
    "part", [slice(256), slice(2000, 2256), slice(-256, None), slice(3, None, 20)]
)
@pytest.mark.parametrize("name", PRIORITIZED)
def test_a_slice_of_a_prioritized_batch_is_a_fair_sample(name, part):
    buffer, priorities = prioritized(name, 3000)
    for batch in buffer.generate_batches(3, 5120):
        window = buffer.item_ids().numpy()[-batch.ck :]
        expected, edges = np.histogram(window, 8, weights=priorities[window])
        counts, _ = np.histogram(batch.idxs[part], edges)
        assert stats.chisquare(counts, 256 * expected / expected.sum()).pvalue > 1e-5


@pytest.mark.parametrize("place", [0, 1, 4])
def test_each_place_in_a_small_batch_is_a_fair_draw(place):
    buffer, priorities = prioritized("per", 12)
    drawn = [buffer.sample(5).idxs[place].item() for _ in range(3000)]
    assert fits(drawn, {id: priorities[id] for id in buffer.item_ids().tolist()})


@pytest.mark.parametrize("size", [7, 5120])
def test_weights_and_data_stay_with_their_ids(size):
    buffer, priorities = prioritized("per", 3000)
    batch = buffer.sample(size)
    drawn = priorities[batch.idxs]
    np.testing.assert_allclose(batch.per_weights, drawn.min() / drawn, rtol=1e-5)
    assert torch.equal(batch.obs, batch.idxs.float())


class Draws(IterableDataset):
    """Each worker gives one batch of ids from each kind of buffer."""

    def __init__(self, seed):
        self.replays = [
            count_up(make(kind, 1000, seed=seed), 1000) for kind in (ReplayBuffer, PERBuffer)
        ]
        self.ring, self.rollout = Ring(100, seed=seed), make(RolloutBuffer, seed=seed)
        for t in range(100):
            self.ring.store(t=t)
            self.rollout.add([t], [0], [t + 1], [0], [0], [0], value=[0], log_prob=[0])
        self.rollout.compute_returns_and_advantage([0])

    def draw(self):
        ids = [buffer.sample(16).idxs for buffer in self.replays]
        ids += [self.ring.sample(16)["t"], next(self.rollout.generate_batches(16)).idxs]
        return [str(some.tolist()) for some in ids]

    def __iter__(self):
        yield self.draw()


def epochs(draws, start_method, count=2, workers=2):
    torch.manual_seed(0)
    loader = DataLoader(draws, None, num_workers=workers, multiprocessing_context=start_method)
    return [drawn for _ in range(count) for drawn in loader]


def assert_all_differ(results):
    for of_one_buffer in zip(*results):
        assert len(set(of_one_buffer)) == len(results)


@pytest.mark.parametrize("seed", [None, 0])
def test_forked_workers_and_their_epochs_differ(seed):
    assert_all_differ(epochs(Draws(seed), "fork"))


def test_a_run_with_forked_workers_repeats_from_its_seeds():
    first = epochs(Draws(0), "fork")
    assert epochs(Draws(0), "fork") == first
    assert_all_differ([first[0], epochs(Draws(1), "fork")[0]])


def test_spawned_workers_and_their_epochs_differ_and_repeat_from_their_seeds():
    def run(**options):
        draws = Draws(0)
        draws.replays.insert(0, count_up(make(seed=None), 100))
        return epochs(draws, "spawn", **options)

    first, (again,) = run(), run(count=1, workers=1)
    assert_all_differ(first)
    assert again[1:] == first[0][1:]


def test_forked_children_differ_from_each_other_and_from_their_parent():
    draws = Draws(None)
    assert_all_differ([in_child(draws.draw), in_child(draws.draw), draws.draw()])


def test_a_file_and_a_pickle_go_on_exactly_in_another_process(tmp_path):
    def draw(buffer):
        return buffer.sample(16).idxs.tolist()

    buffer = count_up(make(seed=None), 100)
    buffer.save(tmp_path / "a")
    pickled = pickle.dumps(buffer)
    found = in_child(lambda: [draw(storages.load(tmp_path / "a")), draw(pickle.loads(pickled))])
    assert found == [draw(buffer)] * 2


def test_a_copy_and_a_file_go_on_exactly_inside_a_worker(tmp_path):
    class Copies(Draws):
        def __iter__(self):
            twin, buffer = copy.deepcopy(self), self.replays[0]
            buffer.save(tmp_path / "a")
            loaded = str(storages.load(tmp_path / "a").sample(16).idxs.tolist())
            yield self.draw(), twin.draw(), loaded

    ((own, twins, loaded),) = epochs(Copies(None), "fork", count=1, workers=1)
    assert own == twins and own[0] == loaded
