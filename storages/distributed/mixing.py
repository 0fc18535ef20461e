"""One batch from several sources: splitting it by mass, and joining the parts that come back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch

from storages.fields import wrap

_TRAVEL_APART = ("idxs", "per_weights", "ck")


class Items(NamedTuple):
    """The fields of some drawn items as NumPy arrays, which Ray sends without pickling them."""

    nesting: Any
    leaves: list[np.ndarray]
    axes: list[int]  # of each leaf, the axis that counts the items

    @classmethod
    def of(cls, batch: Any, count: int) -> "Items":
        """The first `count` items of a batch, with no copy."""
        fields: Any = {name: x for name, x in vars(batch).items() if name not in _TRAVEL_APART}
        paths, tensors, nesting = optree.tree_flatten_with_path(fields)
        axes = [int("state" in fields and path[0] != "state") for path in paths]
        return cls(nesting, list(map(to_host, tensors)), axes).between(0, count)

    def between(self, start: int, stop: int) -> "Items":
        """A view of some of the items."""
        span = slice(start, stop)
        leaves = [x[:, span] if axis else x[span] for x, axis in zip(self.leaves, self.axes)]
        return Items(self.nesting, leaves, self.axes)

    def form(self) -> list[Any]:
        """What must be equal in items that share a batch."""
        empty = self.between(0, 0).leaves
        names = (".".join(map(str, path)) for path in self.nesting.paths())
        return [f"{name}: {leaf.dtype}{list(leaf.shape)}" for name, leaf in zip(names, empty)]


def to_host(tensor: torch.Tensor) -> np.ndarray:
    """The inverse of `wrap`."""
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy(force=True).view("V2")
    return tensor.numpy(force=True)


def split(sizes: np.ndarray, masses: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Share `sizes[b]` draws among the sources by `masses[b, source]`.

    One random offset rounds a row, so each count is within 1 of its share, and equals it on
    average. A row without mass gets no draws.
    """
    edges = masses.cumsum(1)
    totals = edges[:, -1:]
    edges = np.divide(edges, totals, out=np.zeros_like(edges), where=totals > 0) * sizes[:, None]
    ends = np.minimum(edges + generator.random(totals.shape), sizes[:, None]).astype(np.int64)
    return np.diff(ends, prepend=0)


def check_alike(parts: Sequence[Items]) -> None:
    """Refuse to mix items whose fields differ, which NumPy would silently cast."""
    first = set(parts[0].form())
    for part in parts[1:]:
        if differences := first.symmetric_difference(part.form()):
            raise ValueError(f"the writers add unlike steps: {', '.join(sorted(differences))}")


def interleave(parts: Sequence[Items], places: Sequence[np.ndarray]) -> Items:
    """All the items, where those of `parts[i]` take the places `places[i]`."""
    if len(parts) == 1:
        return parts[0]
    check_alike(parts)
    count, leaves = sum(map(len, places)), []
    for axis, *pieces in zip(parts[0].axes, *(part.leaves for part in parts)):
        shape = pieces[0].shape
        leaves.append(np.empty((*shape[:axis], count, *shape[axis + 1 :]), pieces[0].dtype))
        for piece, where in zip(pieces, places):
            leaves[-1][(slice(None),) * axis + (where,)] = piece
    return parts[0]._replace(leaves=leaves)


def as_fields(parts: Sequence[Items], device: torch.device) -> dict[str, Any]:
    """The parts one after another, copied into the tensors of a batch."""
    joined = [
        wrap(np.concatenate(pieces, axis))
        for axis, *pieces in zip(parts[0].axes, *(part.leaves for part in parts))
    ]
    if device.type != "cpu":
        joined = [tensor.to(device) for tensor in joined]
    return parts[0].nesting.unflatten(joined)
