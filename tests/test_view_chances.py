"""Chi-square tests of what the views draw. Each has a wrong distribution that fails it."""

import numpy as np
import pytest
import torch

from storages import EREBuffer, Hindsight, Mixture, NothingToDraw, PERBuffer, ReplayBuffer, Window
from tests.goal_steps import (
    add_episodes,
    at_goal,
    goal_chances,
    observe,
    steps_and_goals,
    whole_starts,
)
from tests.helpers import fits, make

SAMPLERS = ["uniform", "per", "ere", "both"]


def error_of(t):
    return 1 + t % 4


def filled(sampler, lengths, capacity, ck):
    """A ring that has wrapped, and the mass of each id in the window of batch 1 of 2."""
    options = {"alpha": 1, "beta": 1} if sampler in ("per", "both") else {}
    if sampler in ("ere", "both"):
        buffer = make(EREBuffer, capacity, eta=0.5, cmin=ck, eta_schedule="constant", **options)
    else:
        buffer, ck = make(PERBuffer if options else ReplayBuffer, capacity, **options), capacity
    t = np.arange(sum(lengths))[:, None]
    ends = np.isin(t + 1, np.cumsum(lengths))
    buffer.extend(observe(t), t, observe(t + 1), t, ends & False, ends, errors=error_of(t))
    return buffer, {id: error_of(id) if options else 1 for id in range(len(t) - ck, len(t))}


def later_draws(buffer, view, batches, size):
    return list(buffer.generate_batches(2, size, batches, view))[1::2]


def check_chances(buffer, view, masses, accepted):
    masses = {id: masses[id] for id in accepted if id in masses}
    batches = later_draws(buffer, view, 40, 300)
    for part in slice(100), slice(None):  # redrawn items must not gather at one end
        drawn = torch.cat([batch.idxs[part] for batch in batches])
        assert fits(drawn, masses)
    # As if a refused draw moved to the nearest start, or a redraw forgot the priorities.
    assert not fits(drawn, {id: mass * (1 + (id + 1 not in masses)) for id, mass in masses.items()})
    assert len(set(masses.values())) == 1 or not fits(drawn, dict.fromkeys(masses, 1))
    assert batches[0].valid.all()
    inverse = torch.tensor([1 / masses[id] for id in batches[0].idxs.tolist()])
    torch.testing.assert_close(batches[0].per_weights, inverse / inverse.max(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    ("lengths", "capacity", "ck"),
    [([30, 2, 17, 25, 9, 21], 90, 50), (([2] * 400 + [7, 3, 9]) * 7, 5000, 2500)],
    ids=["most", "few"],
)
def test_skip_keeps_the_relative_chances(sampler, lengths, capacity, ck):
    buffer, masses = filled(sampler, lengths, capacity, ck)
    stops, oldest = np.cumsum(lengths).tolist(), sum(lengths) - capacity
    episodes = [range(max(oldest, stop - length), stop) for stop, length in zip(stops, lengths)]
    check_chances(buffer, Window(3, 1, "skip"), masses, whole_starts(episodes, 3, 1))


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    ("capacity", "length", "ck"), [(60, 6, 40), (600, 590, 585)], ids=["most", "few"]
)
def test_cross_keeps_the_relative_chances(sampler, capacity, length, ck):
    lengths = [40, 3, 25] * 11
    buffer, masses = filled(sampler, lengths, capacity, ck)
    stops = np.cumsum(lengths)  # each adds the row of a final observation
    accepted = [id for id in masses if stops[-1] - id + (stops > id).sum() > length]
    check_chances(buffer, Window(length, edge="cross", obs_at=(0,)), masses, accepted)


@pytest.mark.parametrize("sampler", ["ere", "both"])
def test_a_window_of_ere_that_has_no_whole_start_is_widened(sampler):
    buffer, _ = filled(sampler, [20, 20, *[2] * 12], 64, 10)
    batches = later_draws(buffer, Window(4, edge="skip"), 20, 200)
    (ck,), drawn = {batch.ck for batch in batches}, torch.cat([batch.idxs for batch in batches])
    starts = whole_starts([range(20), range(20, 40)], 4)
    masses = {id: error_of(id) if sampler == "both" else 1 for id in starts}
    assert fits(drawn, {id: mass for id, mass in masses.items() if id >= 64 - ck})
    assert not fits(drawn, masses)


@pytest.mark.parametrize("share", [0.3, 0.8, 1])
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_goals_follow_the_strategy_and_the_share(strategy, share):
    buffer = make(capacity=15)
    first, *others = add_episodes(buffer, [9, 1, 6, 3])
    episodes = [first[4:], *others]  # the rest is overwritten
    drawn = steps_and_goals(
        buffer.sample(30_000, Hindsight(at_goal, strategy=strategy, share=share))
    )
    chances = goal_chances(episodes, strategy, share)
    assert fits(drawn, chances)
    assert not fits(drawn, goal_chances(episodes, strategy, share - 0.03))
    own_goal = {code: chance * (1.2 if code % 1001 == 1 else 1) for code, chance in chances.items()}
    assert not fits(drawn, own_goal)


def test_goals_leave_the_priorities_their_effect():
    buffer = make(PERBuffer, alpha=1)
    chances = goal_chances(add_episodes(buffer, [5, 4], errors=error_of), "future", 0.8)
    drawn = steps_and_goals(buffer.sample(20_000, Hindsight(at_goal)))
    assert fits(drawn, {code: chance * error_of(code // 1000) for code, chance in chances.items()})
    assert not fits(drawn, chances)


@pytest.fixture
def parts():
    """A uniform and a prioritized buffer with their episodes. Times from 100 are the second's."""
    demos, online = make(), make(PERBuffer, alpha=1, seed=1)
    episodes = add_episodes(demos, [2, 2, 6, 2]), add_episodes(online, [9, 5], 100, error_of)
    return [demos, online], episodes


def in_shares(parts, shares):
    return {
        key: share * mass / sum(part.values())
        for part, share in zip(parts, shares)
        for key, mass in part.items()
    }


def test_a_mixture_keeps_its_shares_however_many_windows_each_part_refuses(parts):
    buffers, episodes = parts
    mixture, view = Mixture(buffers, [0.3, 0.7], seed=0), Window(3, edge="skip")
    batches = list(mixture.generate_batches(300, 25, view=view))
    batch = batches[0].cat(batches)
    demos, online = (whole_starts(own, 3) for own in episodes)
    masses = dict.fromkeys(demos, 1), {t: error_of(t) for t in online}
    assert fits(drawn := batch.obs["time"][0].long(), in_shares(masses, [0.3, 0.7]))
    assert not fits(drawn, in_shares(masses, [0.3 * 4 / 12, 0.7 * 10 / 14]))
    assert torch.equal(batch.obs["time"], drawn + torch.arange(4.0)[:, None])
    steps = torch.where(batch.mask, batch.action % 100 * 2 + batch.action // 100, -1)
    assert torch.equal(batch.step_ids, steps) and (steps == -1).any()


def test_a_part_of_a_mixture_without_a_whole_window_counts_as_empty(parts):
    mixture = Mixture(parts[0], [0.9, 0.1], seed=0)
    drawn = mixture.sample(3000, Window(7, edge="skip")).obs["time"][0].long()
    assert len(drawn) == 3000 and fits(drawn, {t: error_of(t) for t in (100, 101, 102)})
    assert not fits(drawn, dict.fromkeys((100, 101, 102), 1))
    with pytest.raises(NothingToDraw, match="long enough"):
        mixture.sample(5, Window(10, edge="skip"))


def test_a_mixture_relabels_each_item_within_its_own_episode(parts):
    buffers, episodes = parts
    batch = Mixture(buffers, [0.3, 0.7], seed=0).sample(30_000, Hindsight(at_goal))
    demos, online = (goal_chances(own, "future", 0.8) for own in episodes)
    online = {code: chance * error_of(code // 1000) for code, chance in online.items()}
    assert fits(steps_and_goals(batch), in_shares([demos, online], [0.3, 0.7]))
    assert not fits(steps_and_goals(batch), in_shares([demos, online], [0.35, 0.65]))
    goal = batch.obs["desired_goal"][:, 0]
    assert torch.equal(batch.reward, torch.where(goal < 0, -2.0, goal == batch.obs["time"]))
