"""The manual's sampler and view, and samplers that break the rules."""

import copy
import pickle
import sys
import types

import numpy as np
import pytest
import torch

import storages
from storages import EREBuffer, PERBuffer, ReplayBuffer, Sampler, Transitions
from tests.helpers import count_up, draw_many, fits, make, step
from tests.test_docs import ROOT, code_of


@pytest.fixture
def manual(monkeypatch):
    """The classes of docs/extending.md, in a module where pickle finds them."""
    monkeypatch.setitem(sys.modules, "manual", module := types.ModuleType("manual"))
    for code in code_of(ROOT / "docs/extending.md"):
        if "\nclass " in code:
            exec(code, vars(module))
    return module


def replayed(manual, kind=ReplayBuffer, **options):
    """A wrapped buffer of the ids 10 to 29, in which id i was replayed `i % 4` times."""
    buffer = count_up(make(kind, 20, sampler=manual.LeastReplayed(), **options), 15)
    buffer.update_priorities(np.arange(10), np.ones(10))
    ids = count_up(buffer, 15, start=15).item_ids().numpy()
    buffer.update_priorities(ids.repeat(ids % 4), np.ones(sum(ids % 4)))
    return buffer


def masses(ids):
    return {id: 1 / (1 + id % 4) for id in ids}


def test_draws_follow_the_samplers_masses(manual):
    buffer = replayed(manual)
    drawn = draw_many(buffer, 40, 500)
    assert fits(drawn, masses(range(10, 30))) and not fits(drawn, dict.fromkeys(range(10, 30), 1))
    assert buffer.mass(5) == pytest.approx(sum(masses(range(25, 30)).values()))
    assert (buffer.sample(9).per_weights == 1).all()


def test_under_ere_draws_follow_them_inside_each_window(manual):
    buffer = replayed(manual, EREBuffer, eta=0.998, cmin=3, eta_schedule="constant")
    batches = list(buffer.generate_batches(4, 10_000))
    assert [batch.ck for batch in batches] == [20, 12, 7, 4]
    assert all(fits(batch.idxs, masses(range(30 - batch.ck, 30))) for batch in batches)


def test_a_sampler_hears_of_each_death(manual):
    buffer = count_up(make(capacity=20, sampler=(sampler := manual.LeastReplayed())), 15)
    buffer.update_priorities(np.arange(15), np.ones(15))
    count_up(buffer, 15, start=15).update_priorities([0, 29], [1, 1])
    assert sorted(sampler.replays) == [10, 11, 12, 13, 14, 29]


@pytest.mark.parametrize("kind", [ReplayBuffer, PERBuffer, EREBuffer])
def test_the_view_reads_a_later_observation_of_the_same_episode(manual, kind):
    buffer = make(kind, 60, 2, view=manual.WithFuture())
    for t in range(45):
        step(buffer, t, t + 1, terminated=t == 29)
    pairs = buffer.sample(20_000)
    assert torch.equal(pairs.obs.long(), pairs.idxs // 2)
    assert (pairs.future[pairs.obs < 30] <= 30).all() and pairs.future.max() == 45
    ahead = (pairs.future - pairs.obs)[pairs.obs <= 20].long()
    assert fits(ahead, dict.fromkeys(range(1, 11), 1))
    buffer.after_gradients(pairs[:5], {"errors": torch.ones(5)})
    assert buffer.get([40], Transitions(2)).next_obs.tolist() == [22]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_a_sampler_and_a_view_of_its_own(manual, clone):
    buffer = replayed(manual, view=manual.WithFuture())
    twin = clone(buffer)
    assert torch.equal(twin.sample(99).future, buffer.sample(99).future)
    twin.update_priorities([28], [1])
    assert twin.mass(2) == 1 and buffer.mass(2) == 1.5


@pytest.mark.parametrize("kind", [ReplayBuffer, EREBuffer])
def test_a_saved_buffer_goes_on_once_it_has_its_code_again(manual, kind, tmp_path):
    code = {"sampler": manual.LeastReplayed(), "view": manual.WithFuture()}
    buffer = count_up(make(kind, 20, **code), 30)
    buffer.save(tmp_path / "a")
    for missing in code:
        loaded = storages.load(tmp_path / "a", **code | {missing: None})
        assert len(count_up(loaded, 1, start=30)) == 20
        with pytest.raises(ValueError, match=f"load it with {missing}="):
            loaded.sample(1)
    loaded = storages.load(tmp_path / "a", **code)
    assert torch.equal(loaded.sample(99).future, buffer.sample(99).future)


class ById(Sampler):
    def masses(self, store, ids):
        return ids + 1

    def beta(self, store):
        return 0.5


def test_weights_follow_a_samplers_beta():
    batch = count_up(make(sampler=ById()), 9).sample(500)
    torch.testing.assert_close(batch.per_weights, (batch.idxs + 1) ** -0.5)


def test_a_sampler_excludes_priorities():
    with pytest.raises(ValueError, match="alpha must be 0"):
        make(PERBuffer, sampler=ById())
    with pytest.raises(ValueError, match="alpha must be 0"):
        make(EREBuffer, sampler=ById()).update_storage_parameter("alpha", 0.5)


def assert_refused(method, replacement, message, error=ValueError):
    """The buffer refuses what the method returns, and goes on when it is mended."""
    buffer = count_up(make(capacity=4, sampler=(sampler := ById())), 6)
    setattr(sampler, method, lambda *_: replacement(buffer))
    with pytest.raises(error, match=message):
        buffer.sample(2)
    delattr(sampler, method)
    assert set(buffer.sample(200).idxs.tolist()) == {2, 3, 4, 5}


@pytest.mark.parametrize(
    "ids", [[2, 1], [2, 6], [2, -1], [2, 2**62], [2], [2, 3, 4], [[2, 3]], [2.5, 3], None]
)
def test_bad_ids_are_refused(ids):
    assert_refused("draw", lambda _: (ids, None), r"\bids?\b")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("drawn", [[1, 0], [1, -1], [1, np.nan], [1, np.inf], [1], [[1, 1]], 1])
def test_bad_masses_of_drawn_ids_are_refused(drawn):
    assert_refused("draw", lambda _: ([2, 3], drawn), "masses")


@pytest.mark.parametrize(
    "given", [[0] * 4, [1, 1, 1, -1], [1, 1, 1, np.nan], [1, 1, 1, np.inf], [1] * 3, 1, None]
)
def test_bad_masses_are_refused(given):
    assert_refused("masses", lambda _: given, "masses")


def test_a_bad_beta_and_a_draw_without_masses_are_refused():
    assert_refused("beta", lambda _: np.nan, "beta")
    assert_refused("draw", lambda _: np.array([2, 3]), "ids, and their masses")


def test_an_id_from_before_the_window_is_refused():
    buffer = count_up(make(EREBuffer, 9, cmin=2, sampler=(sampler := ById())), 9)
    sampler.draw = lambda *_: ([8, 6], None)
    with pytest.raises(ValueError, match="id 6, which is not among the 2 newest"):
        buffer.draw(2, 2)


def test_a_sampler_that_calls_its_buffer_is_told_so():
    assert_refused("masses", ReplayBuffer.item_ids, "cannot call it", RuntimeError)
