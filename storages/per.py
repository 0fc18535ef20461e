"""Prioritized experience replay (Schaul et al., 2015), the proportional variant."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from storages import checks, schedules
from storages.checkpoint import Archive
from storages.priorities import MAX_MASS, Priorities
from storages.replay import ReplayBuffer
from storages.trajectories import Listener

_MAX_PRIORITY_DECAY = 0.999  # for each update, so that one outlier does not rule new items for ever


class PERBuffer(ReplayBuffer):
    """Draws item i with a probability P(i) proportional to `(|error| + epsilon) ** alpha`.

    Its importance weight is `P(i) ** -beta`, divided by the largest in the batch.

    Args:
        alpha: How much priorities count. At 0 the draws are uniform, and none are kept.
        beta: How much of the bias the weights correct.
        epsilon: Keeps an item with no error drawable.
        default_error: The error of a new item. Without it, a new item gets the running maximum.
        anneal_steps: Beta rises to 1 over this many added transitions.
        options: Those of `ReplayBuffer`.
    """

    def __init__(
        self,
        capacity: int | None = None,
        envs: Any = None,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        epsilon: float = 1e-6,
        default_error: float | None = None,
        anneal_steps: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(capacity, envs, **options)
        self._epsilon = checks.positive("epsilon", epsilon)
        if default_error is not None:
            default_error = abs(checks.number("default_error", default_error))
        if anneal_steps is not None:
            anneal_steps = checks.integer("anneal_steps", anneal_steps)
        self._default_error, self._anneal_steps = default_error, anneal_steps
        self._settings |= {
            "epsilon": self._epsilon,
            "default_error": default_error,
            "anneal_steps": anneal_steps,
        }
        self._alpha, self._max_priority = 0.0, 1.0
        self._priorities: Priorities | None = None
        self._set_alpha(alpha)
        self._set_beta(beta)

    @property
    def alpha(self) -> float:
        """The exponent of the priorities."""
        return self._alpha

    @property
    def beta(self) -> float:
        """The exponent of the importance weights, as annealed so far."""
        elapsed = self._steps.num_added - self._beta_origin
        return schedules.rising(self._settings["beta"], elapsed, self._anneal_steps)

    @property
    def nbytes(self) -> int:
        return super().nbytes + (self._priorities.tree.nbytes if self._priorities else 0)

    def priorities(self, idxs: Any) -> torch.Tensor:
        """`|error| + epsilon` for each id, or 0 for a dead one. At `alpha=0` every item has 1."""
        ids = self._ids(idxs)
        with self._lock:
            cursor = self._steps.cursor
            cursor.check_given_out(ids)
            found = self._steps.items.contains(ids).astype(np.float64)
            if self._priorities:
                found *= self._priorities.masses[ids % cursor.slots] ** (1 / self._alpha)
        return torch.from_numpy(found)

    def after_gradients(self, batch: Any, info: Mapping[str, Any] | None = None) -> dict[str, Any]:
        if not self._priorities:
            return super().after_gradients(batch, info)
        if info is None or info.get("errors") is None:
            raise ValueError("after_gradients needs info['errors'], or priorities never change")
        return super().after_gradients(batch, info) | {"beta": self.beta}

    def update_storage_parameter(self, name: str, value: Any) -> None:
        with self._lock:
            if name == "alpha":
                self._set_alpha(value)
            elif name == "beta":
                self._set_beta(value)
            else:
                super().update_storage_parameter(name, value)

    def fade_max_priority(self, updates: int) -> None:
        """Let the running maximum decay as over this many updates, which come merged into one."""
        with self._lock:
            self._max_priority *= _MAX_PRIORITY_DECAY ** checks.integer("updates", updates, low=0)

    def mass(self, ck: int) -> float:
        with self._lock:
            if not super().mass(ck) or not self._priorities:
                return float(ck)
            return self._priorities.mass(self._steps.items.window_start(ck))

    def _masses(self, ids: np.ndarray) -> np.ndarray:
        if not self._priorities:
            return super()._masses(ids)
        return self._priorities.masses[ids % self._steps.cursor.slots]

    def _draw(self, ck: int, ids: np.ndarray) -> np.ndarray | float:
        if not self._priorities:
            return super()._draw(ck, ids)
        start = self._steps.items.window_start(ck)
        return self._priorities.draw(start, self.beta, self._random_source, ids)

    def _prioritize(self, ids: np.ndarray, errors: np.ndarray) -> None:
        if not self._priorities:
            return super()._prioritize(ids, errors)
        largest = self._priorities.update(ids, errors, self._epsilon, self._alpha)
        if math.isnan(largest):
            super()._prioritize(ids, errors)  # names the usual causes
            raise ValueError(
                f"errors as large as {abs(errors).max()} overflow at alpha={self._alpha}"
            )
        if largest:
            self._max_priority = max(largest, _MAX_PRIORITY_DECAY * self._max_priority)

    def _listener(self) -> Listener | None:
        return self._follow_items if self._priorities else None

    def _follow_items(self, changes: np.ndarray, count: int) -> None:
        if self._priorities:
            self._priorities.follow(changes, count, self._new_priority() ** self._alpha)

    def _new_priority(self) -> float:
        if self._default_error is None:
            return self._max_priority
        return self._default_error + self._epsilon

    def _set_beta(self, beta: Any) -> None:
        self._settings["beta"] = checks.number("beta", beta, 0, 1)
        self._beta_origin = self._steps.num_added

    def _set_alpha(self, alpha: Any) -> None:
        """Change the exponent of every mass, in O(N)."""
        alpha = checks.number("alpha", alpha, low=0)
        cursor = self._steps.cursor
        if self._priorities:
            priorities = self._priorities.masses[: cursor.used_slots] ** (1 / self._alpha)
        else:
            priorities = self._steps.items.by_slot()[: cursor.used_slots] * self._new_priority()
        extremes = self._epsilon, self._new_priority(), priorities.max(initial=1.0)
        if any(abs(alpha * math.log(priority)) > math.log(MAX_MASS) for priority in extremes):
            raise ValueError(f"alpha={alpha} takes priorities out of the range of a float")
        if alpha:
            self._priorities = self._priorities or Priorities(cursor)
            if len(priorities):
                self._priorities.assign(priorities**alpha)
        else:
            self._priorities = None
        self._alpha = self._settings["alpha"] = alpha

    def _header(self) -> dict[str, Any]:
        per = {"max_priority": self._max_priority, "beta_origin": self._beta_origin}
        return super()._header() | {"per": per}

    def _arrays(self) -> dict[str, Any]:
        used = self._steps.cursor.used_slots
        masses = {"masses": self._priorities.masses[:used]} if self._priorities else {}
        return super()._arrays() | masses

    def _restore(self, archive: Archive) -> None:
        super()._restore(archive)
        self._max_priority = checks.positive("max_priority", archive.header["per"]["max_priority"])
        self._beta_origin = archive.header["per"]["beta_origin"]
        if self._priorities:
            archive.read_into("masses", self._priorities.masses[: self._steps.cursor.used_slots])
            self._priorities.rebuild(self._steps.items.by_slot())
