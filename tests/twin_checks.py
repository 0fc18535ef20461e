"""Comparing a batch of any view with the twin, to the bit.

That needs sums which are exact in float32: small rewards in halves, and gamma a power of two.
"""

import numpy as np
import optree

from storages import Hindsight, Transitions, Window


def goal_reward(achieved, desired, info):
    """Each of its arguments counts, in its own way. It takes one goal or many."""
    return np.floor(8 * achieved[..., -1]) - np.floor(8 * desired[..., 0]) / 2 + info["note"] % 4


def goal_reached(achieved, desired, info):
    return (achieved == desired).all(-1) ^ (info["note"] % 5 == 0)


def check_batch(batch, twin, view=None):
    ids = batch.idxs.tolist()
    if twin.sequences:
        items = list(map(twin.sequence, ids))
    elif isinstance(view, Window):
        items = [twin.window(id, view) for id in ids]
    elif isinstance(view, Hindsight):
        goals = batch.obs["desired_goal"].cpu().numpy()
        items = [_in_hindsight(twin, id, goal, view) for id, goal in zip(ids, goals)]
    else:
        view = view or Transitions()
        items = [twin.transition(id, view.n_step, view.gamma) for id in ids]
    for name in items[0]:
        values, lead = [item[name] for item in items], (len(ids),)
        if name in batch.time_major:
            lead, values = (len(values[0]), *lead), [x for row in zip(*values) for x in row]
        _check_field(name, getattr(batch, name), lead, values)


def _in_hindsight(twin, id, goal, view):
    """The goal is a random choice, so it is taken from the batch if the twin allows it."""
    plain = twin.transition(id, view.n_step)
    if view.share < 1 and (goal == plain["obs"]["desired_goal"]).all():
        return plain
    assert view.share > 0 and (goal == twin.goals(id, view.strategy)).all(1).any()
    return twin.relabelled(id, goal, view)


def _check_field(name, found, lead, values):
    """`values` has a nest for each place in the leading axes, or None for zeros."""
    tensors, nesting = optree.tree_flatten(found)
    places = [i for i, value in enumerate(values) if value is not None]
    leaves = [nesting.flatten_up_to(values[i]) for i in places]
    for number, tensor in enumerate(tensors):
        given = np.array([own[number] for own in leaves])
        expected = np.zeros(
            (len(values), *(given.shape[1:] if places else tensor.shape[len(lead) :]))
        )
        if places:
            expected[places] = given
        assert tensor.tolist() == expected.reshape(lead + expected.shape[1:]).tolist(), name
