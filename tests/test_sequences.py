import numpy as np
import pytest
import torch

from storages import EREBuffer, PERBuffer, Sequences, dim0_reshape
from tests.helpers import count_up, make, step


def drawable(buffer):
    return buffer.sample(2000).idxs.unique().tolist()


def test_torn_and_unfinished_sequences_are_never_drawn():
    buffer = count_up(make(capacity=6, sequences=Sequences(2, overlap=1)), 8)
    assert (drawable(buffer), buffer.num_items, len(buffer)) == ([2, 3, 4, 5], 4, 6)
    with pytest.raises(ValueError, match="complete sequence"):
        buffer.get([6])


def test_every_step_of_every_episode_is_learned():
    buffer, obs = make(sequences=Sequences(4, burn_in=2)), 0
    for length in 1, 3, 9:
        for t in range(length):
            obs += 1
            step(buffer, obs, obs + 1, terminated=t == length - 1)
    batch = buffer.get(drawable(buffer))
    assert sorted(batch.obs[2:6][batch.mask].tolist()) == list(range(1, 14))


def test_a_short_episode_is_padded_on_both_sides():
    buffer = make(sequences=Sequences(3, burn_in=2), n_step=2, gamma=0.5)
    step(buffer, 10, 11, 1, state=[[7.0]])
    step(buffer, 11, 12, 2, truncated=True, state=[[8.0]])
    batch = buffer.get([0])
    assert batch.obs[:, 0].tolist() == [0, 0, 10, 11, 12, 0, 0]
    assert batch.valid[:, 0].tolist() == [0, 0, 1, 1, 1, 0, 0]
    assert batch.mask[:, 0].tolist() == [1, 1, 0]
    assert batch.returns[:, 0].tolist() == [2, 2, 0]
    assert batch.discount[:, 0].tolist() == [0.25, 0.5, 0]
    assert batch.n_step[:, 0].tolist() == [2, 1, 0]
    assert batch.state.tolist() == [[7]]


def test_updating_one_sequence_among_several_envs_changes_it_alone():
    buffer = count_up(make(PERBuffer, 60, 3, sequences=Sequences(2), epsilon=1e-12), 7)
    ids = drawable(buffer)
    buffer.update_priorities([7], [[1.0], [-3.0]])
    expected = [0.9 * 3 + 0.1 * 2 if id == 7 else 1 for id in ids]
    assert len(ids) == 9 and buffer.priorities(ids).tolist() == pytest.approx(expected)


def test_errors_on_padding_do_not_count_but_a_nan_on_a_step_raises():
    buffer = make(PERBuffer, sequences=Sequences(3), epsilon=1e-12)
    step(buffer, 0, 1, terminated=True)
    buffer.update_priorities([0], [[2.0], [1e9], [np.nan]])
    with pytest.raises(ValueError, match="NaN"):
        buffer.update_priorities([0], [[np.nan], [0], [0]])
    assert buffer.priorities([0]).item() == pytest.approx(2)


def test_ere_counts_its_limits_in_sequences():
    options = {
        "sequences": Sequences(6, overlap=2),
        "eta": 0.5,
        "cmin": 21,
        "window_base": "capacity",
    }
    buffer = count_up(make(EREBuffer, 400, **options), 1000)
    assert [batch.ck for batch in buffer.generate_batches(2, 1)] == [99, 5]


def test_overlapping_steps_and_states_are_stored_once():
    def nbytes(sequences, **state):
        buffer, obs = make(capacity=40_000, sequences=sequences), np.zeros((4000, 1, 25))
        for _ in range(12):
            buffer.extend(obs, obs, obs, *np.zeros((3, 4000, 1)), **state)
        return buffer.nbytes

    with_states = nbytes(Sequences(80, 20, 40), state=np.zeros((4000, 1, 256), np.float32))
    assert 1000 * 1024 <= with_states - nbytes(None) <= 1.15 * 1000 * 1024


def test_a_state_must_come_with_every_step_or_with_none():
    buffer = make(sequences=Sequences(2))
    step(buffer, 0, 1, state=([1.0], [2.0]))
    with pytest.raises(ValueError, match="state"):
        step(buffer, 1, 2)
    assert count_up(make(sequences=Sequences(2)), 5).sample(1).state is None


@pytest.mark.parametrize(
    "options",
    [{"length": 0}, {"overlap": 4}, {"overlap": -1}, {"burn_in": -1}, {"priority_eta": 2}],
)
def test_bad_sequences_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Sequences(**{"length": 4} | options)


def test_a_ring_must_hold_one_sequence():
    assert make(capacity=18, num_proc=2, sequences=Sequences(4, 3), n_step=2).size == 9
    with pytest.raises(ValueError, match="too short"):
        make(capacity=16, num_proc=2, sequences=Sequences(4, 3), n_step=2)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_dim0_reshape_puts_one_column_after_another(convert):
    array = convert(np.arange(16).reshape(4, 2, 2))
    assert dim0_reshape(array, 1, 3).tolist() == [[4, 5], [8, 9], [6, 7], [10, 11]]
    with pytest.raises(ValueError, match="3:5"):
        dim0_reshape(array, 3, 5)


def test_flat_is_sequence_major():
    flat = count_up(make(sequences=Sequences(2, burn_in=1)), 9).get([2, 6]).flat()
    assert flat.obs.tolist() == [1, 2, 3, 4, 5, 6, 7, 8]
    assert flat.returns.tolist() == [2, 3, 6, 7]
    assert flat.idxs.tolist() == [2, 6]
