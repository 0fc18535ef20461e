"""torch's default device changes nothing. "meta" stands for a GPU."""

import copy

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from storages import PERBuffer, Ring, RolloutBuffer, Sequences
from tests.helpers import assert_same, make
from tests.world import World

FIELDS = {"bonus": ("bfloat16", (2,), 1.5), "count": ("int16", (), 3)}


def use_replay(sequences=None, **placement):
    options = {"frame_stack": {"pixels": 2}, "fields": FIELDS, "sequences": sequences}
    buffer = make(PERBuffer, 40, 2, "same_step", n_step=2, **options, **placement)
    world = World(np.random.default_rng(0), 2, "same_step", 2, 0.3)
    world.feed(buffer, rows=25)
    buffer = copy.deepcopy(buffer)
    world.feed(buffer)
    ids = buffer.item_ids()
    buffer.set_values("count", ids[:2], [4, 5])
    buffer.update_priorities(ids, ids % 3)
    return [buffer.sample(5), buffer.get(ids), buffer.take()], [ids, buffer.priorities(ids)]


def use_sequences(**placement):
    return use_replay(Sequences(3, 1), **placement)


def use_rollout(**placement):
    buffer = make(RolloutBuffer, 4, fields=FIELDS, **placement)
    for t in range(4):
        buffer.add([t], [0], [t + 1], [1], [False], [t == 1], value=[t], log_prob=[0])
    buffer.compute_returns_and_advantage([0], lambda obs: np.ones(len(obs)))
    return list(copy.deepcopy(buffer).generate_batches(3)), []


def use_ring(**placement):
    ring = Ring(3, fields=FIELDS, seed=0, **placement)
    for t in range(5):
        ring.store(t=t, place=[t / 2, 0])
    ring.initialize_buffer("score", default=-1)
    ring.set_values("score", [0], [2])
    return [ring.sample(4), copy.deepcopy(ring).take()], []


every_use = pytest.mark.parametrize("use", [use_replay, use_sequences, use_rollout, use_ring])


@every_use
def test_a_buffer_stays_where_it_was_put(use, placement):
    expected = use(**placement)
    with torch.device("meta"):
        found = use(**placement)
    assert_same(found, expected)


@every_use
def test_batches_reach_the_default_device_through_the_host(use):
    def forms(results):
        return [(leaf.device, leaf.shape, leaf.dtype) for leaf in pytree.tree_leaves(results)]

    expected = use(device="meta")
    with torch.device("meta"):
        found = use(device="meta")
    assert forms(found) == forms(expected)
    assert pytree.tree_leaves(found)[0].is_meta
    assert_same(found[1], use()[1])
