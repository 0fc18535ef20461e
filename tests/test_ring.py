import copy

import numpy as np
import pytest
import torch

import storages
from storages import Ring
from storages.inspection import summarize
from tests.helpers import assert_same, fits


def counting(size, rows, **options):
    ring = Ring(size, **options)
    for t in range(rows):
        ring.store(t=t, half=[t / 2, 0])
    return ring


@pytest.mark.parametrize("rows", [1, 4, 5, 11])
def test_rows_run_from_oldest_to_newest_like_a_list(rows, placement):
    ring, kept = counting(4, rows, **placement), list(range(rows))[-4:]
    assert len(ring) == len(kept) and ring["t"].tolist() == kept
    for key in 0, -1, slice(1, None), slice(None, None, -2), slice(9, 99):
        assert ring[key]["t"].tolist() == kept[key]
    assert ring.take([[0, -1]])["half"].tolist() == [[[kept[0] / 2, 0], [kept[-1] / 2, 0]]]
    assert ring.previous(1)["t"].tolist() == kept[-1:] and ring.previous(0)["t"].tolist() == []
    assert [row["t"].item() for row in ring] == kept
    with pytest.raises(ValueError, match="n must be at most"):
        ring.previous(5)


def test_values_have_an_env_axis_only_with_num_proc():
    ring = Ring(3, 2, {"flag": ("bool", (), True)})
    ring.store(x=torch.ones(2, 5))
    assert ring[:]["x"].shape == (1, 2, 5) and ring["flag"].tolist() == [[True, True]]
    with pytest.raises(ValueError, match="x has shape"):
        ring.store(x=torch.ones(5))


def test_a_column_that_is_left_out_never_shows_the_last_lap():
    ring = Ring(2, fields={"bonus": ("float", (), -1)})
    for t in range(2):
        ring.store(t=t, bonus=9)
    ring.store(t=2)
    assert ring["bonus"].tolist() == [9, -1]
    for row, message in (
        ({"bonus": 1}, "t is left out"),
        ({"t": 1, "u": 1}, "u is new"),
        ({"bonus": 5, "t": 0.5}, "0.5"),
    ):
        with pytest.raises(ValueError, match=message):
            ring.store(**row)
    assert (ring["t"].tolist(), ring["bonus"].tolist()) == ([1, 2], [9, -1])


def test_a_column_can_be_added_and_rewritten_later(placement):
    ring = counting(3, 4, **placement)
    ring.initialize_buffer("score", "int", 2, default=7)
    ring.set_values("score", [-1, 0, 2], [[1, 1], [2, 2], [3, 3]])
    ring.set_values("t", 1, 50)
    assert ring.get_values("score", [0, 1, 2]).tolist() == [[2, 2], [7, 7], [3, 3]]
    assert ring["t"].tolist() == [1, 50, 3]
    with pytest.raises(ValueError, match="already"):
        ring.initialize_buffer("t")
    with pytest.raises(KeyError, match="nope"):
        ring.get_values("nope", 0)


def test_samples_are_uniform_over_stored_rows():
    assert fits(counting(9, 13, seed=0).sample(5000)["t"], dict.fromkeys(range(4, 13), 1))


def test_reset_forgets_the_rows():
    ring = counting(3, 4)
    ring.reset()
    with pytest.raises(ValueError, match="empty"):
        ring.sample(1)
    ring.store(t=9, half=np.zeros(2))
    assert ring["t"].tolist() == [9]


def test_a_ring_is_saved_whole(tmp_path, placement):
    ring = counting(3, 4, seed=0, **placement)
    ring.initialize_buffer("late", default=2)
    ring.save(tmp_path / "a")
    rings = [ring, copy.deepcopy(ring), storages.load(tmp_path / "a", **placement)]
    for each in rings:
        each.store(t=4, half=[0, 0])
    first, *others = (each.sample(9) for each in rings)
    assert_same(others, [first, first])
    assert "3 of 3" in str(summarize(tmp_path / "a"))
