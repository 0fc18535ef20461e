"""Reading a window around each id: n-step sums, masks, and refs to the payload.

These kernels see neither payload nor how the ids were drawn. The refs that they fill have one row
for the step's own record, and then a row for each frame of an observation, newest first.
"""

import numpy as np

from storages.copies import NOWHERE
from storages.lowlevel import address, inline, kernel, prefetch
from storages.ring import Geometry, earlier, later
from storages.threads import share
from storages.timeline import STEP, STOPS_BOOTSTRAP

_LOOK_AHEAD = 24  # items whose cells are loading while one is planned


@inline
def _goes_on(g: Geometry, cells: np.ndarray, slot: int, newest: int) -> bool:
    """Whether the trajectory in `slot` has a next step. `newest` is the newest row's first slot."""
    return not 0 <= slot - newest < g.num_proc and cells[later(g, slot)].age > 0


@inline
def _count_steps(g: Geometry, cells: np.ndarray, first: int, end: int, limit: int) -> int:
    """How many steps a trajectory has from id `first` on, up to `limit`.

    The step k rows on belongs to it exactly when its age is at least k, so bisect.
    """
    low, high = 1, min(limit, (end - 1 - first) // g.num_proc + 1)
    ahead = high - 1  # most trajectories go on past the limit
    while low < high:
        if cells[(first + ahead * g.num_proc) % g.slots].age >= ahead:
            low = ahead + 1
        else:
            high = ahead
        ahead = (low + high) // 2
    return low


@inline
def _n_step_sum(
    g: Geometry, cells: np.ndarray, slot: int, newest: int, gamma: float
) -> tuple[float, float, int, int]:
    """Return sum(gamma ** i * reward[i] for i < m), the discount, m, and the m-th step's slot."""
    total, discount, steps = float(cells[slot].reward), gamma, 1
    while not cells[slot].flags & STOPS_BOOTSTRAP:
        if steps == g.n_step or not _goes_on(g, cells, slot, newest):
            return total, discount, steps, slot
        slot = later(g, slot)
        total += discount * cells[slot].reward
        discount *= gamma
        steps += 1
    return total, 0.0, steps, slot


@inline
def _locate_obs(
    g: Geometry, cells: np.ndarray, slot: int, in_ring: int, refs: np.ndarray, row: int, i: int
) -> None:
    """Point at the observation that follows the step in `slot`, `in_ring` steps into a trajectory.

    Each step stored the newest frame of its next observation. Older frames than the trajectory's
    first step come from the first observation, which that step keeps in the side store.
    """
    for back in range(g.frames):
        if back < in_ring:
            refs[row + back, i] = slot
            slot = earlier(g, slot)
        else:
            refs[row + back, i] = ~(cells[later(g, slot)].first_obs * g.frames + back - in_ring)


@inline
def _slot_ahead(g: Geometry, cells: np.ndarray, ids: np.ndarray, refs: np.ndarray, i: int) -> None:
    """Put the slot of an id in `refs`, and start loading its first cells."""
    slot = refs[0, i] = ids[i] % g.slots
    for _ in range(min(g.n_step, 4)):
        prefetch(address(cells, slot))
        slot = later(g, slot)


@kernel
def plan_transitions(
    threads: int,
    g: Geometry,
    gamma: float,
    end: int,
    cells: np.ndarray,
    ids: np.ndarray,
    refs: np.ndarray,
    outputs: tuple[np.ndarray, ...],
) -> None:
    """Plan the n-step transition from each id. `refs` gets the step, obs, then next_obs."""
    newest = (end - g.num_proc) % g.slots
    share(threads, len(ids), _plan_transitions, (g, gamma, newest, cells, ids, refs, outputs))


@inline
def _plan_transitions(
    start: int,
    stop: int,
    g: Geometry,
    gamma: float,
    newest: int,
    cells: np.ndarray,
    ids: np.ndarray,
    refs: np.ndarray,
    outputs: tuple[np.ndarray, ...],
) -> None:
    reward, n_step, terminated, discount, _ = outputs
    for i in range(start, min(start + _LOOK_AHEAD, stop)):
        _slot_ahead(g, cells, ids, refs, i)
    for i in range(start, stop):
        if i + _LOOK_AHEAD < stop:
            _slot_ahead(g, cells, ids, refs, i + _LOOK_AHEAD)
        slot = refs[0, i]
        reward[i], discount[i], n_step[i], last = _n_step_sum(g, cells, slot, newest, gamma)
        terminated[i] = cells[last].flags & STOPS_BOOTSTRAP != 0
        if cells[slot].flags & STEP:
            _locate_obs(g, cells, earlier(g, slot), cells[slot].age, refs, 1, i)
            _locate_obs(g, cells, last, cells[last].age + 1, refs, 1 + g.frames, i)
        else:
            for r in range(len(refs)):
                refs[r, i] = NOWHERE


@kernel
def plan_steps(g: Geometry, cells: np.ndarray, ids: np.ndarray, refs: np.ndarray) -> None:
    """Plan the step at each id alone. `refs` gets the step, then obs."""
    for i in range(len(ids)):
        _slot_ahead(g, cells, ids, refs, i)
    for i in range(len(ids)):
        _locate_obs(g, cells, earlier(g, refs[0, i]), cells[refs[0, i]].age, refs, 1, i)


@kernel
def plan_sequences(
    threads: int,
    g: Geometry,
    gamma: float,
    end: int,
    cells: np.ndarray,
    ids: np.ndarray,
    refs: np.ndarray,
    state_refs: np.ndarray,
    extents: np.ndarray,
    outputs: tuple[np.ndarray, ...],
) -> None:
    """Plan the sequence whose learning part starts at each id. `refs` gets the step, then obs.

    `extents` gets each one's slot of row 0, and the first and the stop row of its steps.
    """
    num_rows = g.burn_in + g.length + g.n_step
    for s in range(len(ids)):
        extents[0, s] = (ids[s] - g.burn_in * g.num_proc) % g.slots
        for row in 0, g.burn_in, num_rows - 1:
            prefetch(address(cells, _slot_of_row(g, extents[0, s], row)))
    for s in range(len(ids)):
        extents[1, s] = g.burn_in - min(cells[ids[s] % g.slots].age, g.burn_in)
        extents[2, s] = g.burn_in + _count_steps(g, cells, ids[s], end, num_rows - g.burn_in)
        state_refs[0, s] = ~cells[_slot_of_row(g, extents[0, s], extents[1, s])].state
    newest = (end - g.num_proc) % g.slots
    share(threads, num_rows, _plan_rows, (g, gamma, newest, cells, refs, extents, outputs))


@inline
def _slot_of_row(g: Geometry, slot: int, row: int) -> int:
    """The slot that lies `row` rows on, or back, within one lap of the ring."""
    slot += row * g.num_proc
    return slot - (g.slots if slot >= g.slots else 0) + (g.slots if slot < 0 else 0)


@inline
def _plan_rows(
    start: int,
    stop: int,
    g: Geometry,
    gamma: float,
    newest: int,
    cells: np.ndarray,
    refs: np.ndarray,
    extents: np.ndarray,
    outputs: tuple[np.ndarray, ...],
) -> None:
    """Whole rows at a time, in loops simple enough for vector instructions."""
    reward, terminated, valid, mask, returns, discount, n_step, _ = outputs
    slots, first_rows, stop_rows = extents[0], extents[1], extents[2]
    count = len(slots)
    for t in range(start, stop):
        steps, is_valid = refs[0, t * count :], valid[t]
        for s in range(count):
            exists = (first_rows[s] <= t) & (t < stop_rows[s])
            steps[s] = _slot_of_row(g, slots[s], t) if exists else NOWHERE
            is_valid[s] = (first_rows[s] <= t) & (t <= stop_rows[s])  # with the final observation
        for back in range(g.frames):  # each step holds the newest frame of the next row
            frames = refs[1 + back, t * count :]
            for s in range(count):
                frames[s] = _slot_of_row(g, slots[s], t - 1 - back) if is_valid[s] else NOWHERE
        rewards, stops = reward[t], terminated[t]
        for s in range(count):
            prefetch(address(cells, max(steps[s], 0) + 2 * g.num_proc))
            cell, exists = cells[max(steps[s], 0)], steps[s] != NOWHERE
            rewards[s] = cell.reward if exists else 0.0
            stops[s] = exists & (cell.flags & STOPS_BOOTSTRAP != 0)

        step = t - g.burn_in
        if 0 <= step < g.length:
            masks, sums, discounts, taken = mask[step], returns[step], discount[step], n_step[step]
            for s in range(count):
                masks[s] = steps[s] != NOWHERE
                if masks[s]:
                    sums[s], discounts[s], taken[s], _ = _n_step_sum(
                        g, cells, steps[s], newest, gamma
                    )
                else:
                    sums[s] = discounts[s] = taken[s] = 0

    for s in range(count):  # near its start, a trajectory's frames are in the side store
        first = first_rows[s]
        for t in range(max(start, first), min(stop, first + g.frames, stop_rows[s] + 1)):
            age = cells[_slot_of_row(g, slots[s], first)].age + t - first
            _locate_obs(g, cells, _slot_of_row(g, slots[s], t - 1), age, refs, 1, t * count + s)


@kernel
def mix_errors(
    g: Geometry,
    start: int,
    end: int,
    cells: np.ndarray,
    ids: np.ndarray,
    errors: np.ndarray,
    max_share: float,
    mixed: np.ndarray,
) -> None:
    """Reduce `[length, S]` errors to `max_share * max + (1 - max_share) * mean` of their sizes.

    Only existing steps count. A dead id has none, and gets 0.
    """
    for s in range(len(ids)):
        steps = _count_steps(g, cells, ids[s], end, g.length) if start <= ids[s] < end else 0
        total = largest = 0.0
        for t in range(steps):
            total += abs(errors[t, s])
            largest = max(largest, abs(errors[t, s]))
        mixed[s] = max_share * largest + (1 - max_share) * total / max(steps, 1)


@kernel
def advantages(
    cells: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    gamma: float,
    gae_lambda: float,
    found: np.ndarray,
) -> None:
    """A[t] = r[t] + gamma * V'[t] - V[t] + gamma * lambda * A[t + 1], within each trajectory.

    The arrays are `[time, num_proc]`, and V' is 0 where a step does not bootstrap.
    """
    for t in range(len(cells) - 1, -1, -1):
        for env in range(cells.shape[1]):
            cell = cells[t, env]
            found[t, env] = cell.reward + gamma * next_values[t, env] - values[t, env]
            if t + 1 < len(cells) and cells[t + 1, env].age and not cell.flags & STOPS_BOOTSTRAP:
                found[t, env] += gamma * gae_lambda * found[t + 1, env]
