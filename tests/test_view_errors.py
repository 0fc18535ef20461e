"""What a view cannot do gets a clear error, and leaves the buffer as it was."""

import numpy as np
import pytest
import torch

import storages
from storages import (
    Hindsight,
    NothingToDraw,
    PERBuffer,
    ReplayBuffer,
    RolloutBuffer,
    Sequences,
    Transitions,
    Window,
)
from tests.goal_steps import add_episodes, at_goal, observe
from tests.helpers import assert_same, count_up, make, step


def contents(buffer):
    return buffer.get(ids := buffer.item_ids()), buffer.priorities(ids)


@pytest.fixture
def buffer():
    """It must come out of each test as it went in, down to its later draws."""
    buffer, untouched = (make(PERBuffer, 20, n_step=2) for _ in range(2))
    for one in buffer, untouched:
        add_episodes(one, [6, 5, 4, 6, 3], errors=lambda t: t)
    yield buffer
    assert_same(contents(buffer), contents(untouched))
    buffer.reseed(1), untouched.reseed(1)
    for view in Hindsight(at_goal, at_goal), Window(3, edge="skip"):
        assert_same(buffer.sample(8, view), untouched.sample(8, view))


@pytest.mark.parametrize("name", ["reward", "terminated"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, d, _: a == d, r"must return shape \(\d+,\) for \d+ goals, got \(\d+, 1\)"),
        (lambda a, d, _: False, r"got \(\); Hindsight.of"),
        (lambda a, d, _: a[1:, 0], "must return shape"),
        (lambda a, d, _: np.where(np.arange(len(a)) == 2, np.nan, 0), "NaN"),
        (lambda a, d, _: a[:, 0] - np.inf, "infinite"),
        (lambda a, d, _: None, ""),
        (lambda a, d, _: ["near"] * len(a), ""),
    ],
)
def test_a_bad_result_of_a_goal_function_names_it(buffer, name, function, message):
    view = Hindsight(**{"reward": at_goal, name: function}, share=1)
    with pytest.raises(ValueError, match=f"Hindsight's {name}.*{message}"):
        buffer.sample(8, view)


def test_a_goal_function_may_spoil_its_arguments_or_raise(buffer):
    def spoil(achieved, desired, info):
        achieved -= desired
        desired[:] = np.nan
        return achieved[:, 0] == 0

    batches = []
    for function in at_goal, spoil:
        buffer.reseed(0)
        batches.append(buffer.sample(40, Hindsight(function, function)))
    assert_same(*batches)
    with pytest.raises(KeyError, match="force"):
        buffer.sample(8, Hindsight(lambda a, d, info: info["force"]))


@pytest.mark.parametrize("key", ["achieved", "desired"])
def test_a_missing_goal_key_is_named(buffer, key):
    with pytest.raises(ValueError, match=r"needs obs\['aim'\].*achieved_goal"):
        buffer.sample(8, Hindsight(at_goal, **{key: "aim"}))
    with pytest.raises(ValueError, match="one dtype and shape"):
        buffer.sample(8, Hindsight(at_goal, **{key: "time"}))
    with pytest.raises(ValueError, match=r"needs obs\['achieved_goal'\]"):
        count_up(make(), 3).sample(8, Hindsight(at_goal))


@pytest.mark.parametrize("edge", ["zeros", "repeat", "skip", "cross"])
@pytest.mark.parametrize("length", [21, 2**40])
def test_a_window_longer_than_the_ring_is_refused(buffer, edge, length):
    view = Window(length, edge=edge)
    for read in buffer.sample, lambda _, v: buffer.get([9], v), lambda *a: list(buffer.epoch(*a)):
        with pytest.raises(ValueError, match="longer than the ring"):
            read(8, view)


def test_no_window_can_be_drawn(buffer):
    with pytest.raises(NothingToDraw, match="long enough"):
        buffer.sample(8, Window(7, edge="skip"))
    assert not list(buffer.epoch(8, Window(7, edge="skip")))


@pytest.mark.parametrize("kind", [ReplayBuffer, PERBuffer])
def test_a_million_steps_without_a_window_are_looked_at_about_once(kind):
    class Counting:
        window, num_ids, num_calls = Window(11, edge="skip"), 0, 0
        read = window.read

        def accepts(self, reader, ids):
            self.num_ids, self.num_calls = self.num_ids + len(ids), self.num_calls + 1
            return self.window.accepts(reader, ids)

    buffer, view = make(kind, 10**6, 100), Counting()
    zeros, ends = np.zeros((1000, 100), np.float32), np.zeros((1000, 100), bool)
    ends[9::10] = True
    for _ in range(10):
        buffer.extend(zeros, zeros, zeros, zeros, ends, ends)
    with pytest.raises(NothingToDraw):
        buffer.sample(256, view)
    assert len(buffer) == 10**6 and view.num_ids < 1.1e6 and view.num_calls < 300


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Window(0), "length"),
        (lambda: Window(2, -1), "before"),
        (lambda: Window(2, edge="wrap"), "edge"),
        (lambda: Window(2, 1, "cross"), "before must be 0"),
        (lambda: Window(2, 1, obs_at=(-2,)), "obs_at"),
        (lambda: Window(2, 1, obs_at=(3,)), "obs_at"),
        (lambda: Window(2, obs_at=()), "obs_at"),
        (lambda: Window(2, obs_at=0), "obs_at"),
        (lambda: Transitions(0), "n_step"),
        (lambda: Transitions(gamma=1.5), "gamma"),
        (lambda: Hindsight(None), "reward"),
        (lambda: Hindsight(at_goal, strategy="past"), "strategy"),
        (lambda: Hindsight(at_goal, share=4), "share"),
        (lambda: Hindsight(at_goal, n_step=0), "n_step"),
        (lambda: Hindsight.of(object()), "no compute_reward"),
        (lambda: make(PERBuffer, min_priority=-1), "min_priority"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("view", [Transitions(2), Window(2), Hindsight(at_goal)])
def test_views_of_steps_are_refused_with_sequences(view):
    message = f"{type(view).__name__} .* sequences="
    with pytest.raises(ValueError, match=message):
        count_up(make(sequences=Sequences(2)), 9).sample(2, view)
    with pytest.raises(ValueError, match=message):
        make(sequences=Sequences(2), view=view)


def test_first_errors_are_refused_where_steps_have_no_priorities():
    of_sequences, rollout = make(PERBuffer, sequences=Sequences(2)), make(RolloutBuffer)
    for buffer, more in (of_sequences, {}), (rollout, {"value": [0], "log_prob": [0]}):
        with pytest.raises(ValueError, match="errors="):
            step(buffer, 0, 1, errors=[1.0], **more)
        assert len(buffer) == 0


@pytest.mark.parametrize("errors", [[np.nan], [np.inf], [1.0, 2.0], [1e300], ["large"]])
def test_bad_first_errors_store_nothing(buffer, errors):
    with pytest.raises(ValueError, match="errors"):
        buffer.add(observe([24]), [0], observe([25]), [0], [False], [False], errors=errors)


@pytest.mark.parametrize(
    ("ids", "values"),
    [([9, 10], [1, np.nan]), ([9, 24], [1, 1]), ([9, -2], [1, 1]), ([[9, 10]], [1] * 3)],
)
def test_bad_rewards_rewrite_nothing(buffer, ids, values):
    with pytest.raises(ValueError, match=r"reward|idxs"):
        buffer.set_values("reward", ids, values)


def test_vector_rewards_must_be_declared_and_have_no_hindsight():
    row = observe([0]), [0], observe([1]), [[1.0, 2.0]], [False], [False]
    with pytest.raises(ValueError, match="reward"):
        make().add(*row)
    (buffer := make(fields={"reward": ("float32", (2,))})).add(*row)
    with pytest.raises(ValueError, match=r"Hindsight .* vectors"):
        buffer.sample(2, Hindsight(at_goal))


def test_a_buffer_saved_with_a_view_needs_one_to_sample(tmp_path):
    add_episodes(saved := make(view=(view := Hindsight(at_goal))), [4, 5])
    saved.save(tmp_path / "saved")
    loaded = storages.load(tmp_path / "saved")
    for read in loaded.sample, lambda id: loaded.get([id]), lambda size: next(loaded.epoch(size)):
        with pytest.raises(ValueError, match="load it with view="):
            read(3)
    assert torch.equal(loaded.get([2], Transitions()).action, torch.tensor([2]))
    assert_same(storages.load(tmp_path / "saved", view=view).sample(30), saved.sample(30))
