"""The priority of each item, as mass in a sum tree. It knows ids, and nothing of data or ERE."""

import math

import numpy as np

from storages import sum_tree
from storages.items import id_in_slot
from storages.lowlevel import RandomSource, address, inline, kernel, next_random, prefetch
from storages.ring import Cursor
from storages.sum_tree import cover, descend, first_leaf, refresh
from storages.threads import share, threads_for

MAX_MASS = 1e290  # so that no sum of masses overflows
_TILE = 256  # draws that descend together, few enough that their nodes stay in the cache


class Priorities:
    """Masses `priority ** alpha`. A slot has mass exactly when it holds an item."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self.tree = sum_tree.new_tree(cursor.slots)
        self.masses = sum_tree.leaves(self.tree)[: cursor.slots]
        self._cover = np.empty(sum_tree.MAX_COVER, np.int64)
        self._nodes, self._masses = np.empty(0, np.int64), np.empty(0)  # scratch for `update`

    def assign(self, masses: np.ndarray) -> None:
        """Replace the masses of the first slots, in O(N)."""
        self.masses[: len(masses)] = masses
        sum_tree.rebuild(self.tree)

    def rebuild(self, has_item: np.ndarray) -> None:
        """Rebuild the tree after `masses` was loaded."""
        in_range = self.masses.min() >= 0 and self.masses.max() <= MAX_MASS
        if not in_range or not np.array_equal(self.masses > 0, has_item):
            raise ValueError("its priorities do not match its items")
        sum_tree.rebuild(self.tree)

    def follow(self, changes: np.ndarray, count: int, mass: float) -> None:
        """Give new items `mass`, and clear those gone. The second half of `changes` is scratch."""
        _follow(self.tree, changes, count, mass)

    def update(self, ids: np.ndarray, errors: np.ndarray, epsilon: float, alpha: float) -> float:
        """Set the priorities of the live ids, and return the largest one set, or 0.

        Returns NaN, and changes nothing, if an id was not given out or an error is too large.
        """
        cursor = self._cursor
        if len(self._nodes) < len(ids):
            self._nodes, self._masses = np.empty(len(ids), np.int64), np.empty(len(ids))
        return _update(
            self.tree, cursor.slots, cursor.start, cursor.end, ids, errors, epsilon, alpha,
            self._nodes, self._masses,
        )  # fmt: skip

    def mass(self, start: int) -> float:
        """The mass of the items at or after id `start`."""
        return _mass(self.tree, self._cover, self._cursor.slots, start, self._cursor.end)

    def draw(self, start: int, beta: float, source: RandomSource, ids: np.ndarray) -> np.ndarray:
        """Fill `ids` by priority from the items at or after id `start`; return their weights."""
        cursor, weights = self._cursor, np.empty(len(ids))
        _draw(
            threads_for(len(ids)), self.tree, self._cover, cursor.slots, start, cursor.end, beta,
            source, ids, weights,
        )  # fmt: skip
        return weights


@kernel
def _follow(tree: np.ndarray, changes: np.ndarray, count: int, mass: float) -> None:
    nodes = changes[len(changes) // 2 :]
    for i in range(count):
        nodes[i] = first_leaf(tree) + max(changes[i], ~changes[i])
        tree[nodes[i]] = mass if changes[i] >= 0 else 0.0
    refresh(tree, nodes, count)


@kernel
def _update(
    tree: np.ndarray,
    slots: int,
    start: int,
    end: int,
    ids: np.ndarray,
    errors: np.ndarray,
    epsilon: float,
    alpha: float,
    nodes: np.ndarray,
    masses: np.ndarray,
) -> float:
    for i in range(len(ids)):
        nodes[i] = first_leaf(tree) + ids[i] % slots
        prefetch(address(tree, nodes[i]))
        priority = abs(errors[i]) + epsilon
        masses[i] = priority**alpha
        if not (priority <= MAX_MASS and masses[i] <= MAX_MASS and 0 <= ids[i] < end):
            return math.nan
    count = 0
    for i in range(len(ids)):
        if ids[i] >= start and tree[nodes[i]] > 0:
            tree[nodes[i]] = masses[i]
            nodes[count] = nodes[i]
            count += 1
    largest = 0.0
    for i in range(count):  # read back, so that only the last of duplicate ids counts
        largest = max(largest, tree[nodes[i]])
    refresh(tree, nodes, count)
    return largest ** (1 / alpha)


@inline
def _cover_ids(
    tree: np.ndarray, roots: np.ndarray, slots: int, head: int, width: int
) -> tuple[int, float]:
    """Fill `roots` with the nodes over the `width` slots before `head`; return count and mass."""
    tail = head - width
    count = cover(tree, tail + slots, slots, roots, 0)  # what lies before the wrap, if anything
    count = cover(tree, max(tail, 0), head, roots, count)
    total = 0.0
    for i in range(count):
        total += tree[roots[i]]
    return count, total


@kernel
def _mass(tree: np.ndarray, roots: np.ndarray, slots: int, start: int, end: int) -> float:
    return _cover_ids(tree, roots, slots, end % slots, end - start)[1]


@kernel
def _draw(
    threads: int,
    tree: np.ndarray,
    roots: np.ndarray,
    slots: int,
    start: int,
    end: int,
    beta: float,
    source: RandomSource,
    ids: np.ndarray,
    weights: np.ndarray,
) -> None:
    head = end % slots
    count, total = _cover_ids(tree, roots, slots, head, end - start)

    # One draw from each of len(ids) equal strata. They rise, so one pass places them all.
    nodes, masses = ids, weights  # `_land` turns the one pair into the other, in place
    part, passed, stratum = 0, 0.0, total / len(ids)
    for i in range(len(ids)):
        target = (i + next_random(source)) * stratum
        while part < count - 1 and passed + tree[roots[part]] <= target:
            passed += tree[roots[part]]
            part += 1
        nodes[i], masses[i] = roots[part], target - passed
    share(threads, len(ids), _land, (tree, slots, end, beta, nodes, masses))
    largest = 0.0
    for weight in weights:
        largest = max(largest, weight)
    for i in range(len(weights)):
        weights[i] /= largest


@inline
def _land(
    first_draw: int,
    stop_draw: int,
    tree: np.ndarray,
    slots: int,
    end: int,
    beta: float,
    nodes: np.ndarray,
    masses: np.ndarray,
) -> None:
    """Replace nodes, and masses into them, by the ids that they lead to and `mass ** -beta`."""
    head = end % slots
    for first in range(first_draw, stop_draw, _TILE):
        last = min(first + _TILE, stop_draw)
        descend(tree, nodes[first:last], masses[first:last])
        for i in range(first, last):
            masses[i] = tree[nodes[i]] ** -beta
            nodes[i] = id_in_slot(nodes[i] - first_leaf(tree), slots, end, head)
