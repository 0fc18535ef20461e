"""On-policy rollouts, with generalized advantage estimation (Schulman et al., 2016)."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from storages import checks, windows
from storages.batch import RolloutBatch
from storages.checkpoint import Archive
from storages.fields import as_array
from storages.readers import RolloutReader, TransitionReader
from storages.staging import copy_signal
from storages.steps import StepBuffer
from storages.timeline import ENDED, STEP, STOPS_BOOTSTRAP

_VALUE, _LOG_PROB, _ADVANTAGE, _RETURN = range(4)


class RolloutBuffer(StepBuffer):
    """Holds one rollout of `size` rows, and gives each transition once an epoch.

    Args:
        gae_lambda: From 0, for one-step errors, to 1, for whole returns.
        options: Those of `ReplayBuffer`, but for `n_step` and `sequences`.
    """

    def __init__(
        self,
        capacity: int | None = None,
        envs: Any = None,
        *,
        gae_lambda: float = 0.95,
        **options: Any,
    ) -> None:
        super().__init__(capacity, envs, **options)
        if self.n_step != 1 or self.sequences:
            raise ValueError(
                "a rollout has no n_step and no sequences; gae_lambda sets its horizon"
            )
        self._settings["gae_lambda"] = checks.number("gae_lambda", gae_lambda, 0, 1)
        self._estimates = np.zeros((self.size, self.num_proc, 4), np.float32)
        self._values = self._per_env(self._estimates[..., _VALUE])
        self._log_probs = self._per_env(self._estimates[..., _LOG_PROB])
        self._added_before, self._has_advantages = 0, False
        self._readers: dict[int, RolloutReader] = {}

    def __len__(self) -> int:
        """The number of transitions in this rollout."""
        return self._steps.num_added - self._added_before

    @property
    def gae_lambda(self) -> float:
        """How far advantages look ahead."""
        return self._settings["gae_lambda"]

    @property
    def full(self) -> bool:
        """Whether the rollout has all its rows."""
        return self.num_rows == self.size

    def add(self, *step: Any, value: Any, log_prob: Any, **options: Any) -> None:  # type: ignore[override]
        """As `ReplayBuffer.add`, with the value of `obs` and the action's log probability."""
        with self._lock:
            self._stage_estimates(None, value, log_prob)
            super().add(*step, **options)
            self._has_advantages = False

    def extend(self, *steps: Any, value: Any, log_prob: Any, **options: Any) -> None:  # type: ignore[override]
        """As `add`, with a leading time axis."""
        with self._lock:
            self._stage_estimates(len(as_array("value", value)), value, log_prob)
            reward = options["reward"] if "reward" in options else steps[3]
            if len(reward) != len(value):
                raise ValueError(f"value has {len(value)} rows, but reward has {len(reward)}")
            super().extend(*steps, **options)
            self._has_advantages = False

    def compute_returns_and_advantage(
        self, last_values: Any, value_fn: Callable[[Any], Any] | None = None
    ) -> None:
        """Estimate advantages and returns. `last_values` are those of the envs' current `obs`.

        A trajectory that was truncated or cut bootstraps from the value of its last observation.
        Under "next_step" the reset row holds that. Elsewhere `value_fn` gets those observations,
        as one batch of tensors on `device`, and returns their values.
        """
        with self._lock:
            ids, estimates = self._steps.cursor.ids(slice(None)), self._estimates[: self.num_rows]
            if not ids.size:
                raise ValueError("the rollout is empty")
            cells = self._steps.cells.take(ids % self._steps.cursor.slots)
            next_values = np.roll(estimates[..., _VALUE], -1, 0)
            copy_signal("last_values", self._per_env(next_values[-1]), last_values)
            unknown = self._lacks_next_value(cells)
            if unknown.any():
                next_values[unknown] = self._final_values(ids[unknown], value_fn)
            next_values[cells["flags"] & (STEP | STOPS_BOOTSTRAP) != STEP] = 0
            if not np.isfinite(next_values + estimates[..., _VALUE]).all():
                raise ValueError("a value, or one of last_values, is NaN or infinite")
            advantages = np.empty(ids.shape, np.float32)
            values = estimates[..., _VALUE].copy()
            windows.advantages(cells, values, next_values, self.gamma, self.gae_lambda, advantages)
            estimates[..., _ADVANTAGE], estimates[..., _RETURN] = advantages, advantages + values
            self._has_advantages = True

    def generate_batches(self, mini_batch_size: int, num_epochs: int = 1) -> Iterator[RolloutBatch]:
        """Yield each transition once an epoch, shuffled. An epoch's last batch may be smaller."""
        size = checks.integer("mini_batch_size", mini_batch_size)
        epochs = checks.integer("num_epochs", num_epochs, low=0)
        with self._lock:
            if not self._has_advantages:
                raise ValueError("call compute_returns_and_advantage after the last add")
            return self._batches(self._steps.items.ids(), size, epochs, self._steps.cursor.end)

    def reset(self) -> None:
        """Start a new rollout. An env that is about to reset still gets its reset row skipped."""
        with self._lock:
            steps = self._steps
            steps.cursor.start = steps.cursor.end
            steps.tails["flags"][steps.tails["flags"] & ENDED == 0] = 0
            self._added_before, self._has_advantages = steps.num_added, False

    def _batches(self, ids: np.ndarray, size: int, epochs: int, end: int) -> Iterator[RolloutBatch]:
        for _ in range(epochs):
            with self._lock:
                shuffled = self._generator.permutation(ids)
            for start in range(0, len(ids), size):
                yield self._batch(shuffled[start : start + size], end)

    def _batch(self, ids: np.ndarray, end: int) -> RolloutBatch:
        with self._lock:
            cursor = self._steps.cursor
            if not self._has_advantages or cursor.end != end:
                raise ValueError("the rollout changed while its batches were being read")
            if len(ids) not in self._readers:
                newest = list(self._readers.items())[-2:]
                reader = RolloutReader(self._steps, len(ids), self.device)
                self._readers = dict([*newest, (len(ids), reader)])
            estimates = self._estimates.reshape(-1, 4).take(ids - cursor.start, axis=0)
            return self._readers[len(ids)].read_with(ids, estimates)

    def _per_env(self, array: np.ndarray) -> np.ndarray:
        return array if self._steps.envs.batched else array[..., 0]

    def _stage_estimates(self, num_rows: int | None, value: Any, log_prob: Any) -> None:
        """Write past the stored rows, where nothing counts until the step is stored too."""
        row = self._steps.cursor.num_rows
        if row + (1 if num_rows is None else num_rows) > self.size:
            raise ValueError(f"the rollout is full at {self.size} rows; call reset() first")
        rows = (row if num_rows is None else slice(row, row + num_rows), ...)
        copy_signal("value", self._values[rows], value)
        copy_signal("log_prob", self._log_probs[rows], log_prob)

    def _lacks_next_value(self, cells: np.ndarray) -> np.ndarray:
        """The steps that bootstrap from another observation than the next row's."""
        tails = self._steps.tails["flags"]
        continues = np.vstack([cells["age"][1:] > 0, tails & (STEP | ENDED) == STEP])
        if self.autoreset == "next_step":
            continues |= np.vstack([cells["flags"][1:] == 0, tails & ENDED != 0])
        return (cells["flags"] & (STEP | STOPS_BOOTSTRAP) == STEP) & ~continues

    def _final_values(self, ids: np.ndarray, value_fn: Callable[[Any], Any] | None) -> np.ndarray:
        if value_fn is None:
            raise ValueError(
                f"{len(ids)} trajectories were truncated or cut, and no stored value is that of "
                "their final observation; pass value_fn"
            )
        reader = TransitionReader(self._steps, self.gamma, len(ids), self.device, n_step=1)
        values = np.empty(len(ids), np.float32)
        with torch.no_grad():
            copy_signal("value_fn's result", values, value_fn(reader.read(ids, 1.0, 0).next_obs))
        return values

    def _header(self) -> dict[str, Any]:
        rollout = [self.num_rows, self._added_before, self._has_advantages]
        return super()._header() | {"rollout": rollout}

    def _arrays(self) -> dict[str, Any]:
        return super()._arrays() | {"estimates": self._estimates[: self.num_rows]}

    def _restore(self, archive: Archive) -> None:
        super()._restore(archive)
        rows, self._added_before, self._has_advantages = archive.header["rollout"]
        cursor = self._steps.cursor
        cursor.start = cursor.end - checks.integer("rows", rows, 0, cursor.num_rows) * self.num_proc
        archive.read_into("estimates", self._estimates[:rows])
