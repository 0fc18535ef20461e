"""The sum tree against naive sums. Masses are whole numbers, so that every sum is exact."""

import itertools

import numpy as np
import pytest

from storages.native import sum_tree
from storages.native.compiling import kernel
from storages.native.sum_tree import MAX_COVER, ROOT, leaves, new_tree, rebuild

SIZES = [1, 2, 15, 16, 100, *(8**power + off for power in range(1, 5) for off in (-1, 0, 1))]


@kernel
def refresh(tree, nodes):
    sum_tree.refresh(tree, nodes, len(nodes))


@kernel
def cover(tree, start, stop, nodes, count):
    return sum_tree.cover(tree, start, stop, nodes, count)


@kernel
def descend(tree, nodes, masses):
    sum_tree.descend(tree, nodes, masses)


@kernel
def mass_before(tree, node):
    return sum_tree.mass_before(tree, node)


def tree_of(masses):
    tree = new_tree(len(masses))
    leaves(tree)[: len(masses)] = masses
    rebuild(tree)
    return tree


def first_leaf(tree):
    return len(tree) - len(leaves(tree))


def leaves_under(tree, nodes):
    """The leaf that each unit of mass under these nodes leads to, in order."""
    units = [(node, unit) for node in nodes for unit in range(int(tree[node]))]
    found = np.array([node for node, _ in units], np.int64)
    descend(tree, found, np.array([unit for _, unit in units], np.float64))
    return found - first_leaf(tree)


@pytest.fixture(params=SIZES)
def masses(request):
    """A quarter are zero, and so is one long run."""
    masses = np.random.default_rng(request.param).integers(4, size=request.param)
    masses[len(masses) // 3 : len(masses) // 2] = 0
    return masses


def test_the_root_holds_the_total(masses):
    tree = tree_of(masses)
    assert tree[ROOT] == masses.sum()
    assert len(masses) <= len(leaves(tree)) < len(masses) + 8


def test_refreshing_some_leaves_equals_a_rebuild(masses):
    tree, rng = tree_of(masses), np.random.default_rng(0)
    for count in 0, 1, 2, 9, 300:
        changed = rng.integers(len(masses), size=count)  # unsorted, and with repeats
        masses[changed] = rng.integers(99, size=count)
        leaves(tree)[changed] = masses[changed]
        refresh(tree, changed + first_leaf(tree))
        assert np.array_equal(tree, tree_of(masses))


def test_each_leaf_is_found_for_as_much_mass_as_it_has(masses):
    found = leaves_under(tree_of(masses), [ROOT])
    assert np.array_equal(np.bincount(found, minlength=len(masses)), masses)


def test_mass_before_is_where_a_search_first_finds_a_leaf(masses):
    tree = tree_of(masses)
    for leaf, first in zip(*np.unique(leaves_under(tree, [ROOT]), return_index=True)):
        assert mass_before(tree, leaf + first_leaf(tree)) == first


def test_a_cover_holds_the_leaves_of_its_range_in_order(masses):
    tree, size, nodes = tree_of(masses), len(masses), np.zeros(MAX_COVER, np.int64)
    edges = {min(edge, size) for edge in (0, 1, 7, 8, 9, 64, size // 2, size - 1, size)}
    for start, stop in itertools.combinations_with_replacement(sorted(edges), 2):
        nodes[:2] = -1  # what an earlier range has left
        count = cover(tree, start, stop, nodes, 2)
        assert nodes[:2].tolist() == [-1, -1] and tree[nodes[2:count]].all()
        assert count - 2 <= 14 * (1 + np.log2(size) / 3)
        expected = np.arange(start, stop).repeat(masses[start:stop])
        assert np.array_equal(leaves_under(tree, nodes[2:count]), expected)


def test_a_cover_keeps_small_masses_beside_a_huge_one():
    tree, nodes = tree_of([1e300] + [1] * 99), np.zeros(MAX_COVER, np.int64)
    count = cover(tree, 1, 100, nodes, 0)
    assert leaves_under(tree, nodes[:count]).tolist() == list(range(1, 100))


@pytest.mark.parametrize("size", [5, 64, 513])
def test_a_search_past_the_total_ends_on_a_leaf_with_mass(size):
    tree = tree_of([0, 0, 0.3] + [0] * (size - 3))
    descend(tree, nodes := np.full(2, ROOT), tree[ROOT] * np.array([1, 1 + 1e-9]))
    assert (nodes - first_leaf(tree)).tolist() == [2, 2]
