"""Each view, and first errors, on two shards of a private Ray."""

import numpy as np
import pytest
import torch

pytest.importorskip("ray")

from storages import EREBuffer, Hindsight, Mixture, NothingToDraw, Transitions, Window
from storages.distributed import ShardedBuffer, connect
from tests.goal_steps import add_episodes, at_goal, goal_chances, steps_and_goals, whole_starts
from tests.helpers import fits, make
from tests.items import assert_same_items

LENGTHS = {0: [2, 2, 2, 5, 2, 2, 2], 100: [12, 9, 2, 2, 2]}  # by each writer's first step
OPTIONS = {"num_proc": 1, "autoreset": "disabled", "gamma": 0.5, "seed": 0, "alpha": 1, "beta": 1}
OPTIONS |= {"min_priority": 2, "eta": 1, "eta_schedule": "constant", "cmin": 8}


def error_of(t):
    return 1 + t % 4


def priority_of(t):
    return max(2, error_of(t))


@pytest.fixture(scope="module")
def shards():
    """The sharded buffer, a local one with the same steps for each writer, and the episodes."""
    factory, episodes = EREBuffer.create_factory(80, **OPTIONS), []
    local = [EREBuffer(40, **OPTIONS) for _ in LENGTHS]
    with connect(), ShardedBuffer(factory, writers=2, shards=2, patience=300) as buffer:
        for index, (start, lengths) in enumerate(LENGTHS.items()):
            with buffer.writer(index) as writer:
                episodes += add_episodes(writer, lengths, start, error_of)
            add_episodes(local[index], lengths, start, error_of)
        buffer.sync()
        yield buffer, local, episodes


def many(source, view, batches=60, size=200):
    drawn = list(source.generate_batches(batches, size, view=view))
    return drawn[0].cat(drawn)


def test_a_writers_errors_are_the_first_priorities(shards):
    buffer, _, episodes = shards
    drawn, steps = many(buffer, None).action, whole_starts(episodes, 1)
    assert fits(drawn, {t: priority_of(t) for t in steps})
    assert not fits(drawn, {t: error_of(t) for t in steps})


@pytest.mark.parametrize(
    "view",
    [
        Transitions(3, 0.25),
        Window(3, 2),
        Window(3, 2, "repeat", (-2, 0)),
        Window(2, 1, "skip"),
        Window(6, edge="cross"),
        Hindsight(at_goal, at_goal, strategy="final", share=1, n_step=3),
    ],
)
def test_each_item_is_that_of_a_local_buffer(shards, view):
    buffer, local, _ = shards
    batch = buffer.sample(300, view)
    times = batch.action[view.before] if isinstance(view, Window) else batch.action
    for index, own in enumerate(local):
        places = times // 100 == index
        found, expected = batch[places], own.get(times[places] % 100, view)
        if isinstance(view, Window):
            own_ids = found.idxs + (expected.step_ids - expected.idxs) * buffer._fetcher.id_base
            assert torch.equal(found.step_ids, torch.where(expected.mask, own_ids, -1))
            found.step_ids = expected.step_ids
        assert_same_items(found, expected)


def test_skip_keeps_the_relative_chances_across_shards_that_accept_unequal_shares(shards):
    buffer, _, episodes = shards
    view, masses = Window(3, edge="skip"), {t: priority_of(t) for t in whole_starts(episodes, 3)}
    assert fits(drawn := many(buffer, view).action[0], masses)
    by_all_items = {t: mass * (17 / 3 if t < 100 else 27 / 17) for t, mass in masses.items()}
    assert not fits(drawn, by_all_items)
    batch = buffer.sample(200, view)
    inverse = torch.tensor([1 / masses[t] for t in batch.action[0].tolist()])
    torch.testing.assert_close(batch.per_weights, inverse / inverse.max(), rtol=1e-5, atol=0)
    assert set(buffer.sample(300, Window(9, edge="skip")).action[0].tolist()) == {
        *range(100, 104), 112,
    }  # fmt: skip


def test_a_window_of_ere_widens_as_in_a_local_buffer(shards):
    buffer, local, _ = shards
    view = Window(6, edge="skip")  # only the second shard has one, and none among its 4 newest
    for one in buffer, local[1]:
        one.update_storage_parameter("eta", 0.5)
    local[1].update_storage_parameter("cmin", 4)
    try:
        found, expected = (
            [*one.generate_batches(2, 300, view=view)][1] for one in (buffer, local[1])
        )
    finally:
        buffer.update_storage_parameter("eta", 1)
    assert set(found.action[0].tolist()) == set(expected.action[0].tolist())


def test_goals_follow_the_strategy(shards):
    buffer, _, episodes = shards
    drawn = steps_and_goals(many(buffer, Hindsight(at_goal), 30, 1000))
    for share, is_right in (0.8, True), (0.75, False):
        chances = goal_chances(episodes, "future", share)
        weights = {code: chance * priority_of(code // 1000) for code, chance in chances.items()}
        assert fits(drawn, weights) == is_right


def test_a_view_is_unpickled_once_in_a_shard_however_often_it_is_used(shards, tmp_path):
    """`Hindsight.of` holds an env, which may build a whole simulator when it is unpickled."""

    class Env:
        def __setstate__(self, state):
            with open(state["log"], "a") as file:
                file.write("built\n")

        def compute_reward(self, achieved, desired, info):
            return achieved[..., 0] - desired[..., 0]

    (env := Env()).log = tmp_path / "log"
    batch = many(shards[0], Hindsight.of(env, share=1), 100, 4)
    assert torch.equal(batch.reward, batch.action - batch.obs["desired_goal"][:, 0])
    assert env.log.read_text().split() == ["built"] * 2


@pytest.mark.parametrize(
    ("view", "kind", "message"),
    [
        (Window(13, edge="skip"), NothingToDraw, "long enough"),
        (Window(41), ValueError, "longer than the ring"),
        (Window(41, edge="cross"), ValueError, "longer than the ring"),
        (Hindsight(at_goal, desired="aim"), ValueError, "aim"),
        (Hindsight(lambda a, d, _: a[:, 0] * np.nan), ValueError, "NaN"),
    ],
)
def test_the_learner_hears_what_a_view_cannot_do_and_goes_on(shards, view, kind, message):
    buffer = shards[0]
    with pytest.raises(kind, match=message):
        buffer.sample(50, view)
    assert len(buffer.sample(50)) == 50 and len(buffer) == 44


def test_in_a_mixture_shards_without_a_whole_window_count_as_empty(shards):
    add_episodes(demos := make(), [14], 500)
    mixture = Mixture([demos, shards[0]], [0.25, 0.75], seed=0)
    for length, from_demos in (3, 10), (13, 40):
        batch = mixture.sample(40, Window(length, edge="skip"))
        assert batch.valid.all() and (batch.action[0] >= 500).sum() == from_demos
