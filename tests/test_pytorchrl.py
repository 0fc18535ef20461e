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
    storage = build(size=10, alpha=1, eta=0.1, cmin=4)
    collect(storage, 0, 14)
    whole, recent = storage.generate_batches(2, 64)
    assert (whole["ck"], set(recent[OBS].flatten().tolist())) == (20, {12, 13})
    info = storage.after_gradients(whole, {ALGORITHM: {"errors": whole[OBS], "loss": 1}})
    assert info[ALGORITHM].keys() == {"loss", "beta", "eta", "ck", "RewardGradient"}
    np.testing.assert_allclose(storage.buffer.priorities(whole["idxs"]), whole[OBS][:, 0], 1e-5)
    with pytest.raises(ValueError, match="errors"):
        storage.after_gradients(whole, {ALGORITHM: {}})


@pytest.mark.parametrize(("num_mini_batch", "num_epochs"), [(1, 1), (2, 1), (4, 3)])
def test_eres_windows_do_not_depend_on_the_length_of_a_round(num_mini_batch, num_epochs):
    storage = build(size=20, eta=0.9, cmin=1)
    collect(storage, 0, 20)
    rounds = (storage.generate_batches(num_mini_batch, 4, num_epochs) for _ in range(12))
    windows = [batch["ck"] for batches in rounds for batch in batches]
    assert windows[:12] == [int(40 * 0.9**k) for k in range(12)]


@pytest.mark.parametrize("kind", [adapter.PERBuffer, adapter.EREBuffer])
def test_any_option_of_per_turns_priorities_on(kind):
    given = {"beta": 1.0}, {"epsilon": 0.0}, {"default_error": None}, {}, {"alpha": 0, "beta": 0.5}
    assert [build(kind, **options).buffer.alpha for options in given] == [0.6, 0.6, 0.6, 0, 0]


def test_beta_waits_for_alpha():
    storage = build(alpha=0, beta=0.5)
    storage.update_storage_parameter("beta", 0.7)
    collect(storage, 0, 3)
    assert storage.size == 3
    storage.update_storage_parameter("alpha", 1)
    assert (storage.buffer.alpha, storage.buffer.beta) == (1, 0.7)


@pytest.mark.parametrize("recurrent", [False, True])
def test_priorities_stay_flat_under_an_algorithm_that_reports_no_errors(recurrent):
    storage = build(recurrent=recurrent, alpha=0.6, default_error=2)
    collect(storage, 0, 10)
    (batch,) = storage.generate_batches(1, 8)
    seen = dict(batch) if recurrent else batch
    del seen["per_weights"], seen["n_step"]  # as TD3 and DDPG do
    assert storage.after_gradients(batch, {ALGORITHM: {}})[ALGORITHM]["beta"] == 1
    np.testing.assert_allclose(storage.buffer.priorities(storage.buffer.item_ids()), 2, 1e-5)


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_default_device_changes_nothing(recurrent):
    plain, other = (build(recurrent=recurrent, alpha=1) for _ in range(2))
    for storage in plain, other:
        collect(storage, 0, 10)
    with torch.device("meta"):
        (found,) = other.generate_batches(1, 8)
    (expected,) = plain.generate_batches(1, 8)
    for key in expected.keys() - {"idxs", "ck"}:
        assert_same(found[key], expected[key])


def test_text_is_refused_by_name():
    with pytest.raises(ValueError, match=r"Observation\.mission"):
        build().insert_transition({OBS: {"mission": ["go"]}})


def test_recurrent_batches_are_flat_and_sequence_major():
    storage = build(adapter.PERBuffer, recurrent=True, alpha=1, beta=0)
    collect(storage, 5, 10)
    (batch,) = storage.generate_batches(1, 20)  # 6 sequences, stratified over the 6 there are
    order = batch["idxs"].argsort()
    names = OBS, OBS2, DONE, DONE2, "per_weights"
    rows = {key: batch[key].view(6, 4)[order][::2].tolist() for key in names}
    assert rows[OBS] == [[0, 0, 5, 6], [5, 6, 7, 8], [7, 8, 9, 9]]
    assert rows[OBS2] == [[0, 5, 6, 7], [6, 7, 8, 9], [8, 9, 10, 10]]
    assert rows[DONE] == [[1, 1, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0]]
    assert rows[DONE2] == [[1, 1, 0, 0], [0, 0, 0, 0], [0, 0, 1, 1]]
    assert rows["per_weights"][2] == [1, 1, 1, 0]
    assert batch[RHS]["h"][order][::2, 0].tolist() == [5, 5, 7]
    assert batch[RHS2]["h"][order][2::2, 0].tolist() == [6, 8]

    errors = torch.arange(12.0).view(6, 2)[order.argsort()].view(12, 1)
    storage.after_gradients(batch, {ALGORITHM: {"errors": errors}})
    assert storage.buffer.priorities([0, 8]).tolist() == pytest.approx([0.95, 8], abs=1e-4)


def test_faults_show_before_the_generator_starts():
    with pytest.raises(ValueError, match="start_steps"):
        build().generate_batches(1, 4)
    with pytest.raises(ValueError, match="eta"):
        build(eta=2)
