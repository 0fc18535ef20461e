"""A naive replay buffer: lists of whole steps, and a search for everything."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass
class Step:
    id: int
    obs: Any
    action: Any
    next_obs: Any
    reward: float
    terminated: bool
    truncated: bool
    terminal: bool
    state: Any
    extras: Any

    @property
    def stops(self):
        return self.terminated or self.terminal


class Trajectory(list):
    closed = False


class Twin:
    def __init__(self, size, num_proc, n_step, gamma, sequences, frames=1):
        self.size, self.num_proc, self.n_step, self.gamma = size, num_proc, n_step, gamma
        self.sequences, self.frames = sequences, frames
        self.end = 0
        self.running = [None] * num_proc
        self.newest = [None] * num_proc  # each env's last step
        self.places = {}  # id: (trajectory, index)
        self.needs = {}  # id: the oldest id that holds one of its frames
        self.priorities = {}
        self.max_priority = 1.0

    def add(self, steps, gaps, envs=None):
        """`steps` has None for an env whose cell is no transition."""
        cells = zip(range(self.num_proc) if envs is None else envs, steps, gaps)
        self.end += len(steps)
        for env, step, gap in sorted(cells):
            if step is None or gap:
                self._close(env)
            if step is not None:
                self._append(env, step)
        self.places = {id: place for id, place in self.places.items() if self._is_kept(id)}
        self._follow()

    def _append(self, env, step):
        if self.running[env] is None:
            self.running[env] = Trajectory()
            self.running[env].env, self.running[env].anchor = env, 0
        trajectory = self.running[env]
        index = len(trajectory)
        trajectory.append(step)
        if self._is_overwritten(trajectory[max(trajectory.anchor, index - self.frames)].id):
            trajectory.anchor = index  # the step's own obs is stored anew
        self.needs[step.id] = trajectory[max(trajectory.anchor, index - self.frames)].id
        self.places[step.id], self.newest[env] = (trajectory, index), step
        if step.terminated or step.truncated:
            self._close(env)

    def _is_overwritten(self, id):
        return id < self.oldest - self.frames * self.num_proc

    def _is_kept(self, id):
        return id >= self.oldest and not self._is_overwritten(self.needs[id])

    def can_see_a_gap(self, env):
        """Whether the env's last observation is surely still there to compare with."""
        return self.newest[env] is None or self.newest[env].id in self.places

    def cut(self, envs=None):
        for env in range(self.num_proc) if envs is None else envs:
            self._close(env)
        self._follow()

    def _close(self, env):
        if self.running[env] is not None:
            self.running[env].closed = True
        self.running[env] = None

    def locate(self, id):
        """Its env, the stored steps before and after it, and whether its trajectory is over."""
        if id not in self.places:
            return -1, 0, 0, False
        trajectory, index = self.places[id]
        before = sum(step.id in self.places for step in trajectory[:index])
        return trajectory.env, before, len(trajectory) - 1 - index, trajectory.closed

    def shift(self, id, offset):
        if id not in self.places:
            return -1
        (trajectory, index), (_, before, after, _) = self.places[id], self.locate(id)
        return trajectory[index + np.clip(offset, -before, after)].id

    def _follow(self):
        self.priorities = {id: self.priorities.get(id, self.max_priority) for id in self.items}

    @property
    def oldest(self):
        return self.end - self.size * self.num_proc

    @property
    def items(self):
        return sorted(id for id, place in self.places.items() if self._is_item(*place))

    def _is_item(self, trajectory, index):
        sequences = self.sequences
        if sequences is None:
            return True
        complete = trajectory.closed or len(trajectory) - index >= sequences.length + self.n_step
        intact = trajectory[max(0, index - sequences.burn_in)].id in self.places
        return index % (sequences.length - sequences.overlap) == 0 and complete and intact

    def update(self, ids, errors, epsilon):
        applied = {}
        for id, error in zip(ids, errors):
            if id in self.priorities:
                if np.ndim(error):
                    trajectory, index = self.places[id]
                    sizes = np.abs(error[: len(trajectory) - index])
                    share = self.sequences.priority_eta
                    error = share * sizes.max() + (1 - share) * sizes.mean()
                applied[id] = abs(error) + epsilon
        if applied:
            self.priorities |= applied
            self.max_priority = max(*applied.values(), 0.999 * self.max_priority)

    def _window(self, trajectory, index):
        taken = []
        for step in trajectory[index : index + self.n_step]:
            taken.append(step)
            if step.stops:
                break
        total = sum(self.gamma**i * step.reward for i, step in enumerate(taken))
        return taken, total, 0.0 if taken[-1].stops else self.gamma ** len(taken)

    def transition(self, id):
        taken, total, discount = self._window(*self.places[id])
        return {
            "obs": taken[0].obs,
            "action": taken[0].action,
            "extras": taken[0].extras,
            "next_obs": taken[-1].next_obs,
            "reward": total,
            "n_step": len(taken),
            "terminated": taken[-1].stops,
            "discount": discount,
        }

    def sequence(self, id):
        """Each time-major field as a list of rows, with None for padding."""
        trajectory, start = self.places[id]
        burn_in, length = self.sequences.burn_in, self.sequences.length
        indices = range(start - burn_in, start + length + self.n_step)
        steps = [trajectory[i] if 0 <= i < len(trajectory) else None for i in indices]
        obs = [step and step.obs for step in steps]
        if len(trajectory) in indices:
            obs[indices.index(len(trajectory))] = trajectory[-1].next_obs
        windows = [
            self._window(trajectory, i) if i < len(trajectory) else ([], 0.0, 0.0)
            for i in range(start, start + length)
        ]
        return {
            "obs": obs,
            "action": [step and step.action for step in steps],
            "extras": [step and step.extras for step in steps],
            "reward": [step.reward if step else 0.0 for step in steps],
            "terminated": [bool(step and step.stops) for step in steps],
            "valid": [row is not None for row in obs],
            "mask": [bool(taken) for taken, _, _ in windows],
            "returns": [total for _, total, _ in windows],
            "discount": [discount for _, _, discount in windows],
            "n_step": [len(taken) for taken, _, _ in windows],
            "state": trajectory[max(0, start - burn_in)].state,
        }
