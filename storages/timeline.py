"""Episode boundaries: what each cell is, and when it becomes an item that can be drawn.

A trajectory is a run of consecutive steps of one env. It ends with its episode, or at a cut. Each
step records its age in its trajectory, so a step goes on in the next row exactly when that row's
age is above 0. This one rule bounds n-step sums, frame stacks and sequences.
"""

import numpy as np

from storages.copies import NOWHERE
from storages.items import apply_changes
from storages.lowlevel import inline, kernel
from storages.ring import Geometry

# The flags of a cell. One without STEP is a hole: a reset row, or a dropped step.
STEP, TERMINATED, TRUNCATED, TERMINAL = 1, 2, 4, 8
ENDED = TERMINATED | TRUNCATED
STOPS_BOOTSTRAP = TERMINATED | TERMINAL

# What is wrong with a cell. The first three are also the marks that a cell comes with.
GAP, NOT_STACKED, NO_FINAL_OBS, BAD_REWARD, BAD_FLAG = 1, 2, 4, 8, 16
ABSENT = 32  # the mark of a cell that the caller says is a hole

# The rules that `classify` follows.
SKIP_RESET_ROWS, CUT_AT_GAPS, DROP_WITHOUT_FINAL_OBS = 1, 2, 4

SIGNALS = ("reward", "terminated", "truncated", "terminal")
MAX_AGE = 65_535  # stored ages stop here; no frame stack or sequence is longer
_MAX_REWARD = float(np.finfo(np.float32).max)

# `first_obs` and `state` are entries of the side stores, or 0.
CELL = np.dtype(
    [("reward", "<f4"), ("first_obs", "<i4"), ("state", "<i4"), ("age", "<u2"), ("flags", "<u2")]
)
# The newest cell of an env, and the return of its episode so far.
TAIL = np.dtype([("flags", "<i8"), ("age", "<i8"), ("episode_return", "<f8")])


@inline
def is_open(flags: int) -> bool:
    """Whether the next step may continue this cell's trajectory."""
    return flags & (STEP | ENDED) == STEP


@inline
def _opens_window(g: Geometry, age: int) -> bool:
    """Whether a step of this age can be the first row that an item reads."""
    return age == 0 or g.stride == 1 or (age + g.burn_in) % g.stride == 0


@kernel
def classify(
    g: Geometry,
    rules: int,
    tails: np.ndarray,
    signals: np.ndarray,
    marks: np.ndarray,
    roles: np.ndarray,
) -> tuple[int, int, int, int]:
    """Work out the flags and age of new cells into `roles`, and change nothing else.

    Returns a fault (or 0) with its cell, and how many first observations and states they bring.
    """
    first_observations = states = 0
    for i in range(len(marks)):
        if not abs(signals[0, i]) <= _MAX_REWARD:
            return BAD_REWARD, i, 0, 0
        flags = STEP
        for signal in range(1, len(SIGNALS)):
            if signals[signal, i] == 1:
                flags |= 1 << signal
            elif signals[signal, i] != 0:
                return BAD_FLAG, i, 0, 0

        if i < g.num_proc:
            previous_flags, age = tails[i].flags, tails[i].age + 1
        else:
            previous_flags, age = roles[i - g.num_proc, 0], roles[i - g.num_proc, 1] + 1
        if not is_open(previous_flags) or marks[i] & ABSENT:
            age = 0
        elif marks[i] & GAP:
            if not rules & CUT_AT_GAPS:
                return GAP, i, 0, 0
            age = 0

        lacks_final_obs = marks[i] & NO_FINAL_OBS and flags & ENDED
        if marks[i] & ABSENT or (rules & SKIP_RESET_ROWS and previous_flags & ENDED):
            flags = 0
        elif lacks_final_obs and not flags & TERMINATED:
            if not rules & DROP_WITHOUT_FINAL_OBS:
                return NO_FINAL_OBS, i, 0, 0
            flags, age = TRUNCATED, 0
        elif marks[i] & NOT_STACKED and not lacks_final_obs:
            return NOT_STACKED, i, 0, 0
        else:
            first_observations += age == 0
            states += _opens_window(g, age)
        roles[i, 0], roles[i, 1] = flags, age
    return 0, 0, first_observations, states


@inline
def _take(free: np.ndarray) -> int:
    """Pop an entry of a side store. `free[0]` counts the free entries that follow it."""
    free[0] -= 1
    return free[free[0] + 1]


@inline
def _release(free: np.ndarray, entry: int) -> None:
    if entry:
        free[0] += 1
        free[free[0]] = entry


@inline
def _close(g: Geometry, last: int, age: int, changes: np.ndarray, count: int) -> int:
    """Admit the items that were waiting for more steps of a trajectory that ends at id `last`."""
    for back in range(age % g.stride, min(age + 1, g.wait - 1), g.stride):
        changes[count] = (last - back * g.num_proc) % g.slots
        count += 1
    return count


@inline
def _retire(g: Geometry, cells: np.ndarray, slot: int, changes: np.ndarray, count: int) -> int:
    """Remove the items whose first row is the step in `slot`."""
    age = cells[slot].age
    for ahead in range(g.burn_in if age else 0, g.burn_in + 1, g.stride):
        item = (slot + ahead * g.num_proc) % g.slots if ahead else slot
        if min(cells[item].age, g.burn_in) == ahead:
            changes[count] = ~item
            count += 1
    return count


@kernel
def commit(
    g: Geometry,
    end: int,
    cells: np.ndarray,
    tails: np.ndarray,
    bits: np.ndarray,
    counts: np.ndarray,
    free_first_obs: np.ndarray,
    free_states: np.ndarray,
    signals: np.ndarray,
    roles: np.ndarray,
    start: int,
    stop: int,
    refs: np.ndarray,
    changes: np.ndarray,
) -> tuple[int, int, int, int, float]:
    """Store the classified cells [start, stop) from id `end` on, and update the items.

    `refs` gets where each cell's payload goes: its slot, its state, then its first observation,
    newest frame first. The first half of `changes` gets the changes to the items. Returns their
    number, the steps added and evicted, and the count and summed return of ended episodes.
    """
    count = added = evicted = episodes = 0
    returns = 0.0
    for first in range(start, stop, g.num_proc):
        row_id = end + first - start
        if row_id >= g.capacity:
            dying = (row_id - g.capacity) % g.slots
            for slot in range(dying, dying + g.num_proc):
                if cells[slot].flags & STEP:
                    evicted += 1
                    count = _retire(g, cells, slot, changes, count)

        row_slot = row_id % g.slots
        for env in range(g.num_proc):
            i, cell, tail = first + env, cells[row_slot + env], tails[env]
            flags, age = roles[i, 0], roles[i, 1]
            if is_open(tail.flags) and age == 0:
                count = _close(g, row_id + env - g.num_proc, tail.age, changes, count)
                if flags & STEP:
                    tail.episode_return = 0.0
            tail.flags, tail.age = flags, age
            tail.episode_return += signals[0, i] if flags else 0.0
            if flags & ENDED:
                episodes += 1
                returns += tail.episode_return
                tail.episode_return = 0.0

            _release(free_first_obs, cell.first_obs)
            _release(free_states, cell.state)
            cell.reward = cell.first_obs = cell.state = cell.age = cell.flags = 0
            for r in range(len(refs)):
                refs[r, i] = NOWHERE
            if not flags & STEP:
                continue

            added += 1
            cell.reward, cell.age, cell.flags = signals[0, i], min(age, MAX_AGE), flags
            refs[0, i] = row_slot + env
            if len(free_states) and _opens_window(g, age):
                cell.state = _take(free_states)
                refs[1, i] = ~cell.state
            if age == 0:
                cell.first_obs = _take(free_first_obs)
                for back in range(g.frames):
                    refs[2 + back, i] = ~(cell.first_obs * g.frames + back)

            ripe_age = age + 1 - g.wait
            if ripe_age >= 0 and (g.stride == 1 or ripe_age % g.stride == 0):
                item = row_slot + env - (g.wait - 1) * g.num_proc
                changes[count] = item + g.slots if item < 0 else item
                count += 1
            if flags & ENDED:
                count = _close(g, row_id + env, age, changes, count)
    apply_changes(bits, counts, changes[:count], changes[len(changes) // 2 :])
    return count, added, evicted, episodes, returns


@kernel
def cut(
    g: Geometry,
    end: int,
    tails: np.ndarray,
    bits: np.ndarray,
    counts: np.ndarray,
    changes: np.ndarray,
) -> int:
    """End every open trajectory, and return the number of changes to the items."""
    count = 0
    for env in range(g.num_proc):
        tail = tails[env]
        if is_open(tail.flags):
            count = _close(g, end - g.num_proc + env, tail.age, changes, count)
        tail.flags = tail.age = tail.episode_return = 0
    apply_changes(bits, counts, changes[:count], changes[len(changes) // 2 :])
    return count
