"""PyTorchRL's order of calls, replayed. `test_pytorchrl_real` drives the library itself."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from storages.adapters import pytorchrl as adapter
from storages.adapters.pytorchrl import ACT, ALGORITHM, DONE, DONE2, OBS, OBS2, REW, RHS, RHS2
from tests.helpers import assert_same


def build(kind=adapter.EREBuffer, recurrent=False, size=100, **options):
    actor = SimpleNamespace(is_recurrent=recurrent, sequence_overlap=0.5)
    factory = pickle.loads(pickle.dumps(kind.create_factory(size, seed=0, **options)))
    return factory("cpu", actor, SimpleNamespace(gamma=0.5, update_every=4), None)


def collect(storage, start, stop):
    """Episodes of 5 steps. At step t the observation and the state are t, and the reward is 1."""
    for t in range(start, stop):
        full = {OBS: t, ACT: 0, REW: 1, OBS2: t + 1, DONE: t % 5 == 0, DONE2: t % 5 == 4}
        row = {key: torch.full((2, 1), float(value)) for key, value in full.items()}
        storage.insert_transition(
            row | {RHS: {"h": row[OBS]}, RHS2: {"h": row[OBS2]}, "Info": [{}]}
        )


def hand_over(collector, learner):
    data = collector.get_all_buffer_data()
    collector.reset()
    learner.insert_data_slice(pickle.loads(pickle.dumps(data)))
    learner.before_gradients()


@pytest.mark.parametrize("recurrent", [False, True])
def test_shared_separate_and_copied_storages_end_up_the_same(recurrent):
    direct, shared, collector, separate = (
        build(recurrent=recurrent, size=12, n_step=2) for _ in range(4)
    )
    collect(direct, 0, 21)
    for storage in shared, collector:
        collect(storage, 0, 3)
    source, copied = copy.deepcopy(collector), copy.deepcopy(shared)
    assert shared.size == copied.size == 3
    for start in range(3, 21, 3):
        for sender, receiver in (shared, shared), (collector, separate):
            collect(sender, start, start + 3)
            hand_over(sender, receiver)
    expected = direct.buffer.get(direct.buffer.item_ids())
    for storage in shared, separate:
        assert_same(storage.buffer.get(storage.buffer.item_ids()), expected)

    learner = copy.deepcopy(source)  # as the asynchronous scheme makes it
    assert learner.size == 3
    source.update_storage_parameter("max_size", 8)
    collect(source, 3, 6)
    hand_over(source, learner)
    assert learner.buffer.take()["obs"][:, 0, 0].tolist() == list(range(6))


def test_two_collectors_steps_are_never_joined():
    learner, first, second = (build(adapter.NStepReplayBuffer, n_step=3) for _ in range(3))
    collect(first, 0, 2)
    collect(second, 2, 4)  # its first observation happens to be the other's last
    for collector in first, second:
        hand_over(collector, learner)
    assert learner.buffer.get([0, 2, 4]).n_step.tolist() == [2, 1, 2]


def test_n_step_batches_stop_at_episode_ends():
    storage = build(adapter.NStepReplayBuffer, n_step=3)
    collect(storage, 0, 10)
    (batch,) = storage.generate_batches(1, 200)
    taken = (5 - batch[OBS] % 5).clamp(max=3)
    assert torch.equal(batch["n_step"], taken) and torch.equal(batch[REW], 2 - 2 * 0.5**taken)
    assert torch.equal(batch[OBS2], batch[OBS] + taken)
    assert torch.equal(batch[DONE2], (batch[OBS] % 5 >= 2).float())
    assert batch[RHS]["h"].shape == (1, 1) and "per_weights" not in batch


def test_errors_become_priorities_and_the_window_is_recent():
    storage = build(size=10, alpha=1, eta=0.5, cmin=4)
    collect(storage, 0, 14)
    whole, recent = storage.generate_batches(2, 64)
    assert (whole["ck"], set(recent[OBS].flatten().tolist())) == (20, {12, 13})
    info = storage.after_gradients(whole, {ALGORITHM: {"errors": whole[OBS], "loss": 1}})
    assert info[ALGORITHM].keys() == {"loss", "beta", "eta", "ck", "RewardGradient"}
    np.testing.assert_allclose(storage.buffer.priorities(whole["idxs"]), whole[OBS][:, 0], 1e-5)
    with pytest.raises(ValueError, match="errors"):
        storage.after_gradients(whole, {ALGORITHM: {}})


def test_recurrent_batches_are_flat_and_sequence_major():
    storage = build(adapter.PERBuffer, recurrent=True, alpha=1, beta=0)
    collect(storage, 5, 10)
    (batch,) = storage.generate_batches(1, 20)  # 6 sequences, stratified over the 6 there are
    rows = {
        key: batch[key].view(6, 4)[::2].tolist() for key in (OBS, OBS2, DONE, DONE2, "per_weights")
    }
    assert rows[OBS] == [[0, 0, 5, 6], [5, 6, 7, 8], [7, 8, 9, 9]]
    assert rows[OBS2] == [[0, 5, 6, 7], [6, 7, 8, 9], [8, 9, 10, 10]]
    assert rows[DONE] == [[1, 1, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]]
    assert rows[DONE2] == [[1, 1, 0, 0], [0, 0, 0, 0], [0, 0, 1, 1]]
    assert rows["per_weights"][2] == [1, 1, 1, 0]
    assert batch[RHS]["h"][::2, 0].tolist() == [5, 5, 7]
    assert batch[RHS2]["h"][2::2, 0].tolist() == [6, 8]

    storage.after_gradients(batch, {ALGORITHM: {"errors": torch.arange(12.0)[:, None]}})
    assert storage.buffer.priorities([0, 8]).tolist() == pytest.approx([0.95, 8], abs=1e-4)


def test_faults_show_before_the_generator_starts():
    with pytest.raises(ValueError, match="start_steps"):
        build().generate_batches(1, 4)
    with pytest.raises(ValueError, match="eta"):
        build(eta=2)
