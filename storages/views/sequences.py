"""Padded, time-major sequences with their recurrent states."""

from typing import Any

import numpy as np
import torch

from storages.batch import SequenceBatch
from storages.memory.copies import NOWHERE
from storages.native.compiling import kernel
from storages.native.threads import threads_for
from storages.store.index import STOPS_BOOTSTRAP, Index, step_at
from storages.views.planning import Columns, n_step_sum, new_columns, plan_rows
from storages.views.reader import Draw, Gather, Reader


def read_sequences(reader: Reader, draw: Draw, burn_in: int, length: int) -> SequenceBatch:
    """The sequences whose learning parts start at these items."""
    ids, index, horizon = draw.ids, reader.store.index, (reader.n_step, reader.gamma)
    plan = reader.plan(_Plan, burn_in + length + reader.n_step, len(ids), settings=(length,))
    block, threads = plan.outlet.lend(), threads_for(plan.flags.size)
    rows = block.arrays[0], plan.flags
    plan_rows(threads, index, ids, burn_in, False, plan.columns, plan.steps.refs, rows)
    _finish(index, horizon, (plan.columns, plan.slots, plan.flags), plan.states.refs, block.arrays)
    if draw.weights is not None:
        block.arrays[-1][:] = draw.weights
    outputs = plan.outlet.deliver(block)
    if reader.store.reward_shape:
        outputs[0] = reader.vector_returns(plan.slots, (1, 0.0))
        outputs[4] = reader.vector_returns(plan.slots[burn_in : burn_in + length], horizon)
    state = plan.states.run()[0] if plan.has_states else None
    values: Any = *plan.steps.run(), state, *outputs, torch.from_numpy(ids), draw.ck
    return SequenceBatch(*values)


class _Plan:
    def __init__(self, reader: Reader, num_rows: int, count: int, length: int) -> None:
        rows, learning = (num_rows, count), (length, count)
        self.steps = Gather(reader, ("obs", "step"), rows)
        self.states = Gather(reader, ("state",), (count,))
        self.has_states = reader.payload.has_states
        self.columns, self.flags = new_columns(count), np.empty(rows, np.uint8)
        self.slots = self.steps.refs[-1].reshape(rows)
        by_row = [(dtype, rows) for dtype in (torch.float32, torch.bool, torch.bool)]
        by_step = [(of, learning) for of in (torch.bool, torch.float32, torch.float32, torch.int64)]
        self.outlet = reader.outlet(*by_row, *by_step, (torch.float32, (count,)))


@kernel
def _finish(
    index: Index,
    horizon: tuple[int, float],
    rows: tuple[Columns, np.ndarray, np.ndarray],
    state_refs: np.ndarray,
    outputs: tuple[np.ndarray, ...],
) -> None:
    """Turn planned rows into masks, point at the states, and sum the learning steps' returns."""
    columns, slots, flags = rows
    _, terminated, valid, mask, returns, discount, taken, weights = outputs
    for t in range(len(flags)):
        for s in range(flags.shape[1]):
            terminated[t, s], valid[t, s] = flags[t, s] & STOPS_BOOTSTRAP != 0, flags[t, s] != 0
    for s in range(len(weights)):
        first = slots[max(columns.first[s], 0), s]
        state_refs[0, s], weights[s] = NOWHERE if first < 0 else ~index.cells[first].state, 1
    (n_step, gamma), burn_in = horizon, len(flags) - len(mask) - horizon[0]
    for t in range(len(mask)):
        steps, masks, sums, discounts = slots[burn_in + t], mask[t], returns[t], discount[t]
        for s in range(len(steps)):
            masks[s] = steps[s] >= 0
            if steps[s] >= 0:
                sums[s], discounts[s], taken[t, s], _ = n_step_sum(index, steps[s], n_step, gamma)
            else:
                sums[s] = discounts[s] = taken[t, s] = 0


@kernel
def mix_errors(
    index: Index, ids: np.ndarray, errors: np.ndarray, max_share: float, mixed: np.ndarray
) -> None:
    """Reduce `[length, S]` errors to `max_share * max + (1 - max_share) * mean` of their sizes.

    Only existing steps count. A dead id has none, and gets 0.
    """
    for s in range(len(ids)):
        entry, age = step_at(index, ids[s])
        steps = min(len(errors), index.trajectories[entry].length - age) if entry else 0
        total = largest = 0.0
        for t in range(steps):
            total += abs(errors[t, s])
            largest = max(largest, abs(errors[t, s]))
        mixed[s] = max_share * largest + (1 - max_share) * total / max(steps, 1)
