"""What a view must do, and what it reads with."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import optree
import torch

from storages.fields import Field
from storages.memory.blocks import Layout
from storages.memory.copies import as_table
from storages.native.intrinsics import Random
from storages.store.store import Store

Read = TypeVar("Read", covariant=True)
Kept = TypeVar("Kept")

_INT64 = np.dtype(np.int64)
_MAX_KEPT_PLANS = 8
_MAX_KEPT_ROWS = 1 << 18  # a plan's scratch memory grows with its rows


class Draw:
    """The items of one batch: their ids, which the batch may take over, weights, and window.

    Without weights, each is 1.
    """

    __slots__ = "ck", "ids", "weights"

    def __init__(self, ids: Any, weights: np.ndarray | None = None, ck: int = 0) -> None:
        self.ids, self.weights, self.ck = np.asarray(ids, _INT64).ravel(), weights, ck


class View(Protocol[Read]):
    """Decides what is read around each id.

    The buffer is locked meanwhile, so a view uses `reader`, and never calls the buffer.
    """

    def read(self, reader: "Reader", draw: Draw) -> Read:
        """The batch of these items. For `after_gradients` it needs `idxs` and `ck`."""


class Reader:
    """A buffer as its views see it."""

    def __init__(
        self, store: Store, n_step: int, gamma: float, device: torch.device, random: Random
    ) -> None:
        self.store, self.n_step, self.gamma, self.device = store, n_step, gamma, device
        self.random = random
        self._plans: dict[Any, Any] = {}

    def plan(self, build: Callable[..., Kept], *lead: int, settings: tuple[Any, ...] = ()) -> Kept:
        """`build(self, *lead, *settings)`, kept with its scratch memory for later batches."""
        if (plan := self._plans.get(key := (build, lead, settings))) is None:
            plan = build(self, *lead, *settings)
            if math.prod(lead) <= _MAX_KEPT_ROWS:
                self._plans = dict([*self._plans.items(), (key, plan)][-_MAX_KEPT_PLANS:])
        return plan

    def outlet(self, *arrays: tuple[torch.dtype, tuple[int, ...]]) -> Any:
        """What lends arrays of these dtypes and shapes to a kernel, and delivers them."""
        layout = Layout([Field("", dtype) for dtype, _ in arrays], [shape for _, shape in arrays])
        return self.store.memory.outlet(layout, self.device)


class Gather:
    """Copies `[*lead, ...]` values from the records that `refs` point at.

    `parts` are of "step", which gives an action and extras, "obs" and "state". Each in turn has
    a row of `refs`, and an observation has one for each frame, newest first.
    """

    def __init__(self, reader: Reader, parts: Sequence[str], lead: tuple[int, ...]) -> None:
        if (payload := reader.store.payload) is None:
            raise ValueError("the buffer is empty: add a step first")
        schema = payload.schema
        kinds: dict[str, Any] = {
            "step": ([schema.action, schema.extras], payload.step_moves, 1),
            "obs": ([schema.obs], payload.obs_moves, reader.store.index.frames),
            "state": ([schema.state], payload.state_moves, 1),
        }
        nests = [nest for part in parts for nest in kinds[part][0]]
        fields = [field for nest in nests for field in nest.fields]
        layout = Layout(fields, [lead] * len(fields))
        spans, moves, num_refs = iter(layout.spans), [], 0
        for its_nests, moves_of, its_refs in map(kinds.__getitem__, parts):
            moves += moves_of([next(spans) for nest in its_nests for _ in nest.fields], num_refs)
            num_refs += its_refs
        self.refs = np.empty((num_refs, math.prod(lead)), np.int64)
        self._source = payload.states if "state" in parts else payload.first_obs
        self._gather = payload.memory.gatherer(layout, as_table(moves), reader.device)
        self._unflatten = optree.treespec_tuple(
            [n.spec for n in nests], none_is_leaf=True
        ).unflatten

    def run(self) -> Any:
        """The values of each part, nested as they went in."""
        return self._unflatten(self._gather(self._source.tables, self.refs))
