"""A naive replay buffer: lists of whole steps, and a search for everything."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np


@dataclass
class Step:
    id: int
    obs: Any
    action: Any
    next_obs: Any
    reward: Any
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
    following = None  # the same env's next one


class Twin:
    def __init__(self, size, num_proc, n_step, gamma, sequences, frames=1, min_priority=0):
        self.size, self.num_proc, self.n_step, self.gamma = size, num_proc, n_step, gamma
        self.sequences, self.frames = sequences, frames
        self.end = self.cleared_at = 0
        self.running, self.latest = [None] * num_proc, [None] * num_proc  # trajectories
        self.newest = [None] * num_proc  # each env's last step
        self.places = {}  # id: (trajectory, index)
        self.needs = {}  # id: the oldest id that holds one of its frames
        self.priorities = {}  # as of the last look at `items`
        self.min_priority, self.max_priority = min_priority, max(1.0, min_priority)

    def add(self, steps, gaps, envs=None):
        """`steps` has None for an env whose cell is no transition."""
        cells = zip(range(self.num_proc) if envs is None else envs, steps, gaps)
        self.end += len(steps)
        for env, step, gap in sorted(cells):
            if step is None or gap:
                self._close(env)
            if step is not None:
                self._append(env, step)
        self._forget()

    def _append(self, env, step):
        if self.running[env] is None:
            self.running[env] = Trajectory()
            self.running[env].env, self.running[env].anchor = env, 0
            if self.latest[env]:
                self.latest[env].following = self.running[env]
        trajectory = self.latest[env] = self.running[env]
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

    def can_see_a_gap(self, env):
        """Whether the env's last observation is surely still there to compare with."""
        return self.newest[env] is None or self.newest[env].id in self.places

    def cut(self, envs=None):
        for env in range(self.num_proc) if envs is None else envs:
            self._close(env)
        self._forget()

    def clear(self):
        self.cleared_at = self.end
        self.cut()

    def set_values(self, name, ids, values):
        for id, value in zip(ids, values):
            if id in self.places:
                trajectory, index = self.places[id]
                step = trajectory[index]
                (vars(step) if name == "reward" else step.extras)[name] = value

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
        return trajectory[index + max(-before, min(offset, after))].id

    def _forget(self):
        oldest, first_frame = self.oldest, self.oldest - self.frames * self.num_proc
        for id in [id for id in self.places if id < oldest or self.needs[id] < first_frame]:
            del self.places[id]
        vars(self).pop("items", None)

    @cached_property
    def items(self):
        items = sorted(id for id, place in self.places.items() if self._is_item(*place))
        self.priorities = {id: self.priorities.get(id, self.max_priority) for id in items}
        return items

    @property
    def oldest(self):
        return max(self.cleared_at, self.end - self.size * self.num_proc)

    def _is_item(self, trajectory, index):
        sequences = self.sequences
        if sequences is None:
            return True
        complete = trajectory.closed or len(trajectory) - index >= sequences.length + self.n_step
        intact = trajectory[max(0, index - sequences.burn_in)].id in self.places
        return index % (sequences.length - sequences.overlap) == 0 and complete and intact

    def update(self, ids, errors, epsilon):
        applied, items = {}, set(self.items)
        for id, error in zip(ids, errors):
            if id in items:
                if np.ndim(error):
                    trajectory, index = self.places[id]
                    sizes = np.abs(error[: len(trajectory) - index])
                    share = self.sequences.priority_eta
                    error = share * sizes.max() + (1 - share) * sizes.mean()
                applied[id] = max(abs(error) + epsilon, self.min_priority)
        if applied:
            self.priorities |= applied
            self.max_priority = max(*applied.values(), 0.999 * self.max_priority)

    def _horizon(self, steps, gamma=None):
        """The steps up to the first that stops, their return, and the discount after them."""
        gamma, taken = self.gamma if gamma is None else gamma, []
        for step in steps:
            taken.append(step)
            if step.stops:
                break
        total = sum(gamma**i * step.reward for i, step in enumerate(taken))
        return taken, total, 0.0 if taken[-1].stops else gamma ** len(taken)

    def _ahead(self, id, count):
        trajectory, index = self.places[id]
        return trajectory[index : index + (count or self.n_step)]

    def transition(self, id, n_step=None, gamma=None):
        return self._transition(self._ahead(id, n_step), gamma)

    def _transition(self, steps, gamma=None):
        taken, total, discount = self._horizon(steps, gamma)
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

    def goals(self, id, strategy):
        """The goals that hindsight may give a step, each as likely as the others."""
        trajectory, index = self.places[id]
        steps = {"future": trajectory[index:], "final": trajectory[-1:], "episode": trajectory}
        return [
            step.next_obs["achieved_goal"] for step in steps[strategy] if step.id in self.places
        ]

    def relabelled(self, id, goal, view):
        """The transition as if the env had had this goal all along."""

        def relabel(step):
            arguments = step.next_obs["achieved_goal"], goal, step.extras
            return replace(
                step,
                obs=step.obs | {"desired_goal": goal},
                next_obs=step.next_obs | {"desired_goal": goal},
                reward=view.reward(*arguments),
                terminated=view.terminated(*arguments) if view.terminated else step.terminated,
            )

        return self._transition(map(relabel, self._ahead(id, view.n_step)))

    def _rows(self, id, view):
        """A window's rows as (trajectory, index), or None where no observation is stored."""
        (trajectory, index), rows = self.places[id], []
        index -= view.before
        while len(rows) < view.before + view.length + 1:
            if view.edge == "cross" and index > len(trajectory) and trajectory.following:
                trajectory, index = trajectory.following, 0
            is_step = 0 <= index < len(trajectory) and trajectory[index].id in self.places
            rows.append((trajectory, index) if is_step or index == len(trajectory) else None)
            index += 1
        return rows

    def accepted(self, view):
        """The items that a view draws from."""
        if getattr(view, "edge", None) not in ("skip", "cross"):
            return self.items
        return [id for id in self.items if all(self._rows(id, view))]

    def window(self, id, view):
        """Each time-major field as a list of rows, with None for zeros."""
        rows = self._rows(id, view)
        steps = [row[0][row[1]] if row and row[1] < len(row[0]) else None for row in rows]
        obs = [step.obs if step else row and row[0][-1].next_obs for row, step in zip(rows, steps)]
        obs, shown = (_repeated(x) if view.edge == "repeat" else x for x in (obs, steps))
        taken, total, discount = self._horizon(self._ahead(id, view.length))
        return {
            "obs": [obs[view.before + offset] for offset in view.obs_at] if view.obs_at else obs,
            "action": [step and step.action for step in shown],
            "extras": [step and step.extras for step in shown],
            "reward": [step and step.reward for step in steps],
            "terminated": [step and step.stops for step in steps],
            "truncated": [step and step.truncated for step in steps],
            "valid": [row is not None for row in rows],
            "mask": [step is not None for step in steps],
            "first": [row and row[1] == 0 for row in rows],
            "last": [row and row[1] == len(row[0]) and row[0].closed for row in rows],
            "step_ids": [step.id if step else -1 for step in steps],
            "returns": total,
            "discount": discount,
            "n_step": len(taken),
        }

    def sequence(self, id):
        """Each time-major field as a list of rows, with None for zeros."""
        trajectory, start = self.places[id]
        burn_in, length = self.sequences.burn_in, self.sequences.length
        indices = range(start - burn_in, start + length + self.n_step)
        steps = [trajectory[i] if 0 <= i < len(trajectory) else None for i in indices]
        obs = [step and step.obs for step in steps]
        if len(trajectory) in indices:
            obs[indices.index(len(trajectory))] = trajectory[-1].next_obs
        windows = [
            self._horizon(trajectory[i : i + self.n_step])
            if i < len(trajectory)
            else ([], None, 0.0)
            for i in range(start, start + length)
        ]
        return {
            "obs": obs,
            "action": [step and step.action for step in steps],
            "extras": [step and step.extras for step in steps],
            "reward": [step and step.reward for step in steps],
            "terminated": [bool(step and step.stops) for step in steps],
            "valid": [row is not None for row in obs],
            "mask": [bool(taken) for taken, _, _ in windows],
            "returns": [total for _, total, _ in windows],
            "discount": [discount for _, _, discount in windows],
            "n_step": [len(taken) for taken, _, _ in windows],
            "state": trajectory[max(0, start - burn_in)].state,
        }


def _repeated(rows):
    """Each None replaced by the nearest row that is something."""
    filled = [i for i, row in enumerate(rows) if row is not None]
    return [rows[min(filled, key=lambda i, t=t: abs(i - t))] for t in range(len(rows))]
