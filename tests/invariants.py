"""What holds of every sound buffer, whatever its settings and fields, by public calls alone."""

import contextlib

import numpy as np
import torch
from torch.utils import _pytree as pytree

import storages
from storages import EREBuffer, PERBuffer, ReplayBuffer, Ring, RolloutBuffer
from tests.formats.make_1 import BATCH_FIELDS, play

LONGEST_LAP = 100  # rows; a larger buffer gets only so many


def check(buffer, path):
    """The buffer agrees with itself, goes on as a fresh one would, and is saved and loaded."""
    before = consistent_contents(buffer)
    buffer.save(path)
    assert_equal(consistent_contents(storages.load(path)), before)
    if isinstance(buffer, Ring):
        go_on_ring(buffer)
    else:
        go_on(buffer)
    after = consistent_contents(buffer)
    buffer.save(path)
    assert_equal(consistent_contents(storages.load(path)), after)


def assert_equal(left, right):
    left, right = ([*map(as_array, pytree.tree_leaves(nest))] for nest in (left, right))
    assert len(left) == len(right)
    for one, other in zip(left, right):
        assert np.array_equal(one, other, equal_nan=True), f"{one} is not {other}"


def as_array(leaf):
    return np.zeros(0) if leaf is None else torch.as_tensor(leaf).double().numpy()


def consistent_contents(buffer):
    if isinstance(buffer, Ring):
        rows = buffer.take()
        assert len(buffer) <= buffer.size
        assert rows or not len(buffer)
        assert all(len(column) == len(buffer) for column in rows.values())
        assert not len(buffer) or buffer.sample(3).keys() == rows.keys()
        return rows

    assert buffer.num_rows <= buffer.size
    rows = buffer.take_ids(np.array(buffer.id_range)) if buffer.num_rows else {}
    steps = rows["idxs"][rows["valid"]] if rows else torch.zeros(0)
    assert len(buffer) == len(steps)
    if rows:
        check_neighbours(buffer, steps)
    assert not rows or rows["reward"].isfinite().all()
    if isinstance(buffer, RolloutBuffer):
        with contextlib.suppress(ValueError):  # it has no advantages yet
            drawn = [id for batch in buffer.generate_batches(16) for id in batch.idxs.tolist()]
            assert sorted(drawn) == steps.tolist()
        return rows

    ids = buffer.item_ids()
    assert buffer.num_added >= len(buffer)
    assert buffer.num_items == len(ids) and buffer.can_sample == bool(len(ids))
    assert (ids.diff() > 0).all() and np.isin(ids, steps).all()
    assert buffer.sequences or len(steps) - len(ids) <= buffer.num_proc  # which may be held back
    if not len(ids):
        return rows
    check_draws(buffer, ids)
    batch = buffer.get(ids)
    taken = batch.n_step[batch.mask] if buffer.sequences else batch.n_step
    assert ((taken >= 1) & (taken <= buffer.n_step)).all()
    assert not buffer.sequences or batch.mask[0].all()
    return rows, batch, buffer.priorities(ids) if isinstance(buffer, PERBuffer) else None


def check_neighbours(buffer, steps):
    """Each step leads to the two ends of its trajectory, which are steps of the same env."""
    here = buffer.locate(steps)
    first, last = (buffer.locate(buffer.shift(steps, far)) for far in (-(2**31), 2**31))
    assert torch.equal(first.env, here.env) and torch.equal(last.env, here.env)
    assert not first.before.any() and torch.equal(last.before, here.before + here.after)


def check_draws(buffer, ids):
    for batch in buffer.sample(64), *buffer.generate_batches(2, 8):
        assert 1 <= batch.ck <= len(ids) and np.isin(batch.idxs, ids[-batch.ck :]).all()
        assert batch.per_weights.min() >= 0 and batch.per_weights.max() == 1
    if isinstance(buffer, PERBuffer):
        priorities = buffer.priorities(ids)
        assert priorities.isfinite().all() and (priorities > 0).all()
        assert 0 <= buffer.beta <= 1
    if isinstance(buffer, EREBuffer):
        assert 0 < buffer.eta <= 1 and -1 <= buffer.reward_gradient <= 1


def like(example, numbers):
    """Values with the nesting, dtypes and shapes of `[num_proc, ...]` examples."""

    def fill(leaf):
        spread = numbers.reshape(numbers.shape + (1,) * (leaf.ndim - 1))
        return (spread % 100).to(leaf.dtype).expand(numbers.shape + leaf.shape[1:])

    return pytree.tree_map(fill, example)


def further_rows(example, count, num_proc):
    """Episodes of five steps. A leaf that could be a stack of frames stays the same in each."""

    def observe(clock):
        return pytree.tree_map(
            lambda leaf: like(leaf, clock if leaf.ndim == 1 else t // 5), example["obs"]
        )

    t = torch.arange(count)[:, None] + 5 * torch.arange(num_proc)
    rows = {name: like(example[name], t) for name in example if name != "obs"}
    rows |= {"obs": observe(t), "next_obs": observe(t + 1), "reward": t % 3}
    return rows | {"terminated": t % 10 == 4, "truncated": t % 10 == 9}


def example_step(buffer):
    """One row of the buffer's own fields, or None if public calls do not show them all."""
    if not buffer.num_rows or (buffer.sequences and not buffer.can_sample):
        return None
    row = buffer.take_ids(buffer.id_range.start + np.arange(buffer.num_proc))
    example = {name: row[name] for name in ("obs", "action", "extras")}
    if buffer.sequences and (state := buffer.get(buffer.item_ids()[:1]).state) is not None:
        example["state"] = state
    return example


def go_on(buffer):
    shape = {name: getattr(buffer, name) for name in ("num_proc", "autoreset", "gamma")}
    is_rollout, size = isinstance(buffer, RolloutBuffer), min(buffer.size, LONGEST_LAP)
    if buffer.num_proc > LONGEST_LAP:
        return
    if example_step(buffer) is None:
        buffer.cut()
        with contextlib.suppress(ValueError):  # an edit may have changed the unseen fields
            play(buffer, 0, 12)
    if (example := example_step(buffer)) is None:
        return
    rows = further_rows(example, size if is_rollout else size + 8, buffer.num_proc)
    buffer.cut()
    if is_rollout:
        fresh = RolloutBuffer(size=size, gae_lambda=buffer.gae_lambda, **shape)
        rows |= {"value": rows["reward"], "log_prob": -rows["reward"]}
        buffer.reset()
    else:
        options = {"n_step": buffer.n_step, "sequences": buffer.sequences}
        fresh = ReplayBuffer(size=buffer.size, **options, **shape)

    found = []
    for one in buffer, fresh:
        one.add(**pytree.tree_map(lambda leaf: leaf[0], rows))
        rest = pytree.tree_map(lambda leaf: leaf[1:], rows)
        one.extend(**rest, valid=torch.ones(rest["reward"].shape, dtype=torch.bool))
        found.append(rollout_batch(one) if is_rollout else one.item_ids())
    if not is_rollout:
        ids, fresh_ids = found
        assert size < buffer.size or (len(buffer), len(ids)) == (len(fresh), len(fresh_ids))
        found = buffer.get(ids[len(ids) - len(fresh_ids) :]), fresh.get(fresh_ids)
        check_draws(buffer, ids)
        with contextlib.suppress(ValueError):  # an extreme alpha takes only errors near 1
            buffer.update_priorities(ids, ids % 3)
    names = [name for name in BATCH_FIELDS if name != "idxs" and hasattr(found[0], name)]
    assert_equal(*([getattr(batch, name) for name in names] for batch in found))


def rollout_batch(buffer):
    def value(obs):
        return torch.ones(len(pytree.tree_leaves(obs)[0]))

    buffer.compute_returns_and_advantage(torch.ones(buffer.num_proc), value)
    (batch,) = buffer.generate_batches(len(buffer))
    return pytree.tree_map(lambda leaf: leaf[batch.idxs.argsort()], batch)


def go_on_ring(ring):
    if not len(ring):
        return
    size = min(ring.size, LONGEST_LAP)
    rows = like(ring.take([0]), torch.arange(size + 3))
    for t in range(size + 3):
        ring.store(**{name: column[t] for name, column in rows.items()})
    assert size < ring.size or len(ring) == size
    assert_equal(ring.previous(size), {name: column[3:] for name, column in rows.items()})
