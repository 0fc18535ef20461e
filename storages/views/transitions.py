"""A step, and where it leads within n steps."""

from dataclasses import dataclass
from typing import Any

import torch

from storages import checks
from storages.batch import Batch
from storages.native.threads import threads_for
from storages.views.planning import plan_transitions
from storages.views.reader import Draw, Gather, Reader, View


@dataclass(frozen=True)
class Transitions(View[Batch]):
    """Reads n-step transitions. None stands for the buffer's own `n_step` or `gamma`."""

    n_step: int | None = None
    gamma: float | None = None

    def __post_init__(self) -> None:
        if self.n_step is not None:
            vars(self)["n_step"] = checks.integer("n_step", self.n_step, high=2**31)
        if self.gamma is not None:
            vars(self)["gamma"] = checks.number("gamma", self.gamma, 0, 1)

    def read(self, reader: Reader, draw: Draw, revise: Any = None) -> Batch:
        """`revise(refs, outputs)` may change the plan before it is carried out."""
        ids = draw.ids
        gather, outlet = reader.plan(_plan, len(ids))
        block = outlet.lend()
        horizon = self.n_step or reader.n_step, reader.gamma if self.gamma is None else self.gamma
        threads, index = threads_for(len(ids)), reader.store.index
        plan_transitions(threads, index, horizon, ids, gather.refs, block.arrays)
        if draw.weights is not None:
            block.arrays[-1][:] = draw.weights
        if revise:
            revise(gather.refs, block.arrays)
        obs, action, extras, next_obs = gather.run()
        sums, taken, stops, discounts, weights = outlet.deliver(block)
        if reader.store.reward_shape:
            sums = reader.vector_returns(gather.refs[index.frames], horizon)
        idxs, ck = torch.from_numpy(ids), draw.ck
        return Batch(
            obs, action, extras, next_obs, sums, taken, stops, discounts, weights, idxs, ck
        )


def _plan(reader: Reader, count: int) -> tuple[Gather, Any]:
    dtypes = torch.float32, torch.int64, torch.bool, torch.float32, torch.float32
    outlet = reader.outlet(*((dtype, (count,)) for dtype in dtypes))
    return Gather(reader, ("obs", "step", "obs"), (count,)), outlet
