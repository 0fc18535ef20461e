"""A sum tree in one float64 array, whose 8 children of a node share a cache line.

The root is node 7, so the children of every node start at a multiple of 8. The leaves fill the
end of the array. A parent is always recomputed from its children, so sums never drift.
"""

import numpy as np

from storages.native.compiling import inline, kernel
from storages.native.intrinsics import address, aligned, prefetch_item, search_eight

FANOUT = 8
ROOT = FANOUT - 1
MAX_COVER = 2 * 2 * FANOUT * 12  # two ranges, two edges each, in a tree of up to 8 ** 12 leaves


def new_tree(num_leaves: int) -> np.ndarray:
    """Return a tree with at least `num_leaves` leaves, all zero."""
    num_parents = max(1, -(-(num_leaves - 1) // (FANOUT - 1)))
    return aligned((FANOUT * (num_parents + 1),), np.float64)


def leaves(tree: np.ndarray) -> np.ndarray:
    """A view of the leaves. Call `rebuild` after writing to it."""
    return tree[len(tree) // FANOUT + ROOT - 1 :]


@inline
def _parent(node: int) -> int:
    return (node >> 3) + ROOT - 1


@inline
def _first_child(node: int) -> int:
    return (node - ROOT + 1) << 3


@inline
def first_leaf(tree: np.ndarray) -> int:
    """The node of leaf 0."""
    return _parent(len(tree))


@inline
def _recompute(tree: np.ndarray, node: int) -> None:
    child = tree[_first_child(node) :]
    left = (child[0] + child[1]) + (child[2] + child[3])
    tree[node] = left + ((child[4] + child[5]) + (child[6] + child[7]))


@inline
def _recompute_up_from(tree: np.ndarray, last: int) -> None:
    for node in range(last, ROOT - 1, -1):
        _recompute(tree, node)


@kernel
def rebuild(tree: np.ndarray) -> None:
    """Recompute every parent."""
    _recompute_up_from(tree, first_leaf(tree) - 1)


@inline
def refresh(tree: np.ndarray, nodes: np.ndarray, count: int) -> None:
    """Recompute the ancestors of `nodes[:count]`, level by level. Uses `nodes` as scratch."""
    while count:
        kept, previous, last = 0, 0, 0
        for i in range(count):
            node = _parent(nodes[i])
            if node >= ROOT and node != previous:
                _recompute(tree, node)
                nodes[kept] = previous = node
                kept, last = kept + 1, max(last, node)
        count = kept
        if _parent(last) - ROOT < count:  # nodes in no order would recompute the top many times
            _recompute_up_from(tree, _parent(last))
            return


@inline
def cover(tree: np.ndarray, start: int, stop: int, nodes: np.ndarray, count: int) -> int:
    """Append the O(log N) nodes that make up leaves [start, stop) in order; return the count.

    Searching these nodes stays exact when the rest of the tree holds far more mass than the
    range does. An offset into the total would round the range away.
    """
    low, high = first_leaf(tree) + start, first_leaf(tree) + stop
    right_edge = len(nodes)  # its nodes come right to left, so they wait at the end
    while low < high:
        if low % FANOUT:
            nodes[count] = low
            count += tree[low] > 0
            low += 1
        elif high % FANOUT:
            high -= 1
            nodes[right_edge - 1] = high
            right_edge -= tree[high] > 0
        else:
            low, high = _parent(low), _parent(high)
    for node in nodes[right_edge:]:
        nodes[count] = node
        count += 1
    return count


@inline
def step_down(tree: np.ndarray, node: int, mass: float) -> tuple[int, float]:
    """Return the child of `node` that `mass` falls in, and how far into that child it falls."""
    sibling, before = search_eight(address(tree, _first_child(node)), mass)
    child = _first_child(node) + sibling
    while tree[child] == 0:  # rounding can overshoot the last child that has mass
        child -= 1
    return child, mass - before


@inline
def descend(tree: np.ndarray, nodes: np.ndarray, masses: np.ndarray) -> None:
    """Move each node down to the leaf that lies `masses[i]` into it.

    The whole batch moves one level at a time, so that its cache misses overlap.
    """
    moving = True
    while moving:
        moving = False
        for i in range(len(nodes)):
            if nodes[i] < first_leaf(tree):
                nodes[i], masses[i] = step_down(tree, nodes[i], masses[i])
                if nodes[i] < first_leaf(tree):
                    prefetch_item(tree, _first_child(nodes[i]))
                    moving = True


@inline
def mass_before(tree: np.ndarray, node: int) -> float:
    """The mass that a search from the root passes before it reaches `node`."""
    mass = 0.0
    while node > ROOT:
        for sibling in range(node - node % FANOUT, node):
            mass += tree[sibling]
        node = _parent(node)
    return mass
