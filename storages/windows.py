"""Reading a window around each id: n-step sums, masks, and refs to the payload.

These kernels see neither payload nor how the ids were drawn. The refs that they fill have one row
for the step's own record, and then a row for each frame of an observation, newest first.
"""

from typing import Any

import numpy as np

from storages.lowlevel import address, inline, kernel, prefetch
from storages.memory import NOWHERE
from storages.ring import earlier, later
from storages.timeline import STEP, STOPS_BOOTSTRAP


@inline
def _goes_on(g: Any, cells: np.ndarray, slot: int, newest: int) -> bool:
    """Whether the trajectory in `slot` has a next step. `newest` is the newest row's first slot."""
    return not 0 <= slot - newest < g.num_proc and cells[later(g, slot)].age > 0


@inline
def _n_step_sum(
    g: Any, cells: np.ndarray, slot: int, newest: int, gamma: float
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
    g: Any, cells: np.ndarray, slot: int, in_ring: int, refs: np.ndarray, row: int, i: int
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


@kernel
def plan_transitions(
    geometry: np.ndarray,
    gamma: float,
    end: int,
    cells: np.ndarray,
    ids: np.ndarray,
    refs: np.ndarray,
    reward: np.ndarray,
    n_step: np.ndarray,
    terminated: np.ndarray,
    discount: np.ndarray,
) -> None:
    """Plan the n-step transition from each id. `refs` gets the step, obs, then next_obs."""
    g = geometry[0]
    newest = (end - g.num_proc) % g.slots
    for i in range(len(ids)):
        slot = refs[0, i] = ids[i] % g.slots
        for _ in range(min(g.n_step, 4)):
            prefetch(address(cells, slot))
            slot = later(g, slot)
    for i in range(len(ids)):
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
def plan_sequences(
    geometry: np.ndarray,
    gamma: float,
    end: int,
    cells: np.ndarray,
    ids: np.ndarray,
    refs: np.ndarray,
    state_refs: np.ndarray,
    reward: np.ndarray,
    terminated: np.ndarray,
    valid: np.ndarray,
    mask: np.ndarray,
    returns: np.ndarray,
    discount: np.ndarray,
    n_step: np.ndarray,
) -> None:
    """Plan the sequence whose learning part starts at each id. `refs` gets the step, then obs."""
    g = geometry[0]
    newest = (end - g.num_proc) % g.slots
    for s in range(len(ids)):
        burn_in = min(cells[ids[s] % g.slots].age, g.burn_in)
        slot = (ids[s] - burn_in * g.num_proc) % g.slots
        state_refs[0, s] = ~cells[slot].state
        before, age = earlier(g, slot), cells[slot].age + 0
        has_step = has_obs = False
        for t in range(len(valid)):
            if t == g.burn_in - burn_in:
                has_step = has_obs = True
            i = t * len(ids) + s
            valid[t, s] = has_obs
            refs[0, i] = slot if has_step else NOWHERE
            reward[t, s] = cells[slot].reward if has_step else 0.0
            terminated[t, s] = has_step and cells[slot].flags & STOPS_BOOTSTRAP != 0
            if has_obs:
                _locate_obs(g, cells, before, age, refs, 1, i)
            else:
                for back in range(g.frames):
                    refs[1 + back, i] = NOWHERE

            u = t - g.burn_in
            if 0 <= u < g.length:
                mask[u, s] = has_step
                sums = _n_step_sum(g, cells, slot, newest, gamma) if has_step else (0.0, 0.0, 0, 0)
                returns[u, s], discount[u, s], n_step[u, s], _ = sums

            has_obs = has_step  # the row after the last step holds the final observation
            if has_step:
                has_step = _goes_on(g, cells, slot, newest)
                before, slot, age = slot, later(g, slot), age + 1


@kernel
def mix_errors(
    geometry: np.ndarray,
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
    g = geometry[0]
    newest = (end - g.num_proc) % g.slots
    for s in range(len(ids)):
        slot, steps, total, largest = ids[s] % g.slots, 0, 0.0, 0.0
        exists = start <= ids[s] < end
        while exists and steps < g.length:
            total += abs(errors[steps, s])
            largest = max(largest, abs(errors[steps, s]))
            exists = _goes_on(g, cells, slot, newest)
            slot, steps = later(g, slot), steps + 1
        mixed[s] = max_share * largest + (1 - max_share) * total / max(steps, 1)
