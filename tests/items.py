"""Comparing the items of batches whose ids differ."""

import dataclasses

import optree
import torch

from storages import SequenceBatch


def key_of(batch):
    """For each item of a `World`, bytes that no other item has."""
    vectors = batch.obs["vector"]
    by_item = vectors.swapaxes(0, 1) if isinstance(batch, SequenceBatch) else vectors
    return [item.numpy().tobytes() for item in by_item]


def assert_same_items(left, right):
    """Two batches are equal to the bit, apart from what depends on how they were drawn."""
    sides = []
    for batch in left, right:
        fields = vars(dataclasses.replace(batch, idxs=None, per_weights=None, ck=None))
        sides.append(dict(zip(*optree.tree_flatten_with_path(fields)[:2])))
    assert type(left) is type(right) and sides[0].keys() == sides[1].keys()
    for path, leaf in sides[0].items():
        assert leaf.dtype == sides[1][path].dtype and torch.equal(leaf, sides[1][path]), path
