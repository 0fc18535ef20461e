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
from storages.store.payload import Payload
from storages.store.store import Store
from storages.views.planning import sum_vectors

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

    The buffer is locked meanwhile, so a view uses `reader`, and never calls the buffer. One that
    cannot read every item also has `accepts(reader, ids)`, which gives a bool for each.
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

    @property
    def payload(self) -> Payload:
        """The store's tables."""
        if self.store.payload is None:
            raise ValueError("the buffer is empty: add a step first")
        return self.store.payload

    def vector_returns(self, slots: np.ndarray, horizon: tuple[int, float]) -> torch.Tensor:
        """Where rewards are vectors, their `(n_step, gamma)` sums from slots of any shape."""
        sums = np.zeros((slots.size, *self.store.reward_shape), np.float32)
        sum_vectors(self.store.index, slots.ravel(), horizon, sums)
        return torch.from_numpy(sums.reshape(slots.shape + sums.shape[1:])).to(self.device)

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

    `parts` are of "step", which gives an action and extras, "obs", the number of one of its
    leaves, and "state". Each in turn has a row of `refs`, or one for each frame, newest first.
    """

    def __init__(
        self, reader: Reader, parts: Sequence[Any], lead: tuple[int, ...], device: Any = None
    ) -> None:
        payload, frames = reader.payload, reader.store.index.frames
        specs, fields_by_part, movers = zip(*(_describe(payload, part) for part in parts))
        fields = [field for own in fields_by_part for field in own]
        layout = Layout(fields, [lead] * len(fields))
        spans, moves, num_refs = iter(layout.spans), [], 0
        for part, own, moves_of in zip(parts, fields_by_part, movers):
            moves += moves_of([next(spans) for _ in own], num_refs)
            num_refs += 1 if part in ("step", "state") else frames
        self.refs = np.empty((num_refs, math.prod(lead)), np.int64)
        self._source = payload.states if "state" in parts else payload.first_obs
        self._gather = payload.memory.gatherer(layout, as_table(moves), device or reader.device)
        flat_specs = [spec for own in specs for spec in own]
        self._unflatten = optree.treespec_tuple(flat_specs, none_is_leaf=True).unflatten
        # Usually nothing is nested, and optree would only put in the empty extras.
        nested = [i for i, spec in enumerate(flat_specs) if not spec.is_leaf()]
        is_flat = (
            "step" in parts and len(nested) == 1 and not payload.schema.extras.spec.num_children
        )
        self._extras_at = nested[0] if is_flat else None

    def run(self) -> Any:
        """The values of each part, nested as they went in."""
        leaves: list[Any] = self._gather(self._source.tables, self.refs)
        if self._extras_at is None:
            return self._unflatten(leaves)
        leaves.insert(self._extras_at, {})
        return leaves


def _describe(payload: Payload, part: Any) -> tuple[list[Any], list[Field], Any]:
    """A part's nestings, its fields, and the function that gives its moves."""
    schema = payload.schema
    if isinstance(part, int):
        leaf, field = optree.treespec_leaf(none_is_leaf=True), schema.obs.fields[part]
        return [leaf], [field], lambda spans, ref: payload.leaf_moves(part, spans[0], ref)
    nests, moves_of = {
        "step": ([schema.action, schema.extras], payload.step_moves),
        "obs": ([schema.obs], payload.obs_moves),
        "state": ([schema.state], payload.state_moves),
    }[part]
    return [nest.spec for nest in nests], [f for nest in nests for f in nest.fields], moves_of
