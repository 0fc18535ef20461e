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
    def __init__(self, size, num_proc, n_step, gamma, sequences):
        self.size, self.num_proc, self.n_step, self.gamma = size, num_proc, n_step, gamma
        self.sequences = sequences
        self.rows = 0
        self.running = [None] * num_proc
        self.places = {}  # id: (trajectory, index)
        self.priorities = {}
        self.max_priority = 1.0

    def add(self, steps, gaps):
        """`steps` has None for an env whose cell is no transition."""
        for env, step in enumerate(steps):
            if step is None or gaps[env]:
                self._close(env)
            if step is None:
                continue
            if self.running[env] is None:
                self.running[env] = Trajectory()
            self.places[step.id] = self.running[env], len(self.running[env])
            self.running[env].append(step)
            if step.terminated or step.truncated:
                self._close(env)
        self.rows += 1
        self.places = {id: place for id, place in self.places.items() if id >= self.oldest}
        self._follow()

    def cut(self):
        for env in range(self.num_proc):
            self._close(env)
        self._follow()

    def _close(self, env):
        if self.running[env] is not None:
            self.running[env].closed = True
        self.running[env] = None

    def _follow(self):
        self.priorities = {id: self.priorities.get(id, self.max_priority) for id in self.items}

    @property
    def oldest(self):
        return (self.rows - self.size) * self.num_proc

    @property
    def items(self):
        return sorted(id for id, place in self.places.items() if self._is_item(*place))

    def _is_item(self, trajectory, index):
        sequences = self.sequences
        if sequences is None:
            return True
        complete = trajectory.closed or len(trajectory) - index >= sequences.length + self.n_step
        intact = trajectory[max(0, index - sequences.burn_in)].id >= self.oldest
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
