"""The writing half of a buffer, which replay and rollout buffers share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from storages import checks, timeline
from storages.checkpoint import Archive, FilePath
from storages.copies import NOWHERE
from storages.envs import EnvShape, describe
from storages.fields import Field, as_array, as_ids, declare
from storages.frames import stack_depths
from storages.readers import TransitionReader
from storages.ring import last_occurrences
from storages.saving import Saveable
from storages.schema import NO_STATE, named_leaves, qualify
from storages.sequences import Sequences
from storages.trajectories import Listener, Trajectories

_COLUMN_FLAGS = {
    "valid": timeline.STEP,
    "terminated": timeline.TERMINATED,
    "truncated": timeline.TRUNCATED,
    "terminal": timeline.TERMINAL,
}


class StepBuffer(Saveable):
    """A `[time, num_proc]` ring of env steps. Every call is safe from several threads.

    Args:
        capacity: How many transitions to keep. Give this or `size`.
        envs: The gymnasium `VectorEnv` or `Env` that the steps come from.
        size: How many time rows to keep.
        num_proc: The number of envs. Required without `envs`.
        autoreset: "next_step", "same_step" or "disabled". Required without `envs`.
        n_step: How many rewards a return sums before it bootstraps.
        gamma: The discount.
        sequences: Makes the items sequences instead of transitions.
        frame_stack: How many frames the first axis of an observation holds, or a dict of that
            by leaf. Each frame is then stored once.
        fields: `{name: (dtype, shape, default)}` for a leaf such as "obs.image", or an extra.
        on_gap: "raise" or "cut", where `obs` is not the previous `next_obs` inside an episode.
        missing_final_obs: "raise" or "drop", for a "same_step" truncation with no `final_obs`.
        device: Where batches arrive.
        storage_device: Where the data lives.
        scratch_dir: A folder whose disk holds the data, in place of RAM.
        seed: Seeds this buffer's own random generator.
    """

    def __init__(
        self,
        capacity: int | None = None,
        envs: Any = None,
        *,
        size: int | None = None,
        num_proc: int | None = None,
        autoreset: Any = None,
        n_step: int = 1,
        gamma: float = 0.99,
        sequences: Sequences | None = None,
        frame_stack: int | Mapping[str, int] = 1,
        fields: Mapping[str, Any] | None = None,
        on_gap: str = "raise",
        missing_final_obs: str = "raise",
        device: str | torch.device = "cpu",
        storage_device: str | torch.device = "cpu",
        scratch_dir: FilePath | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed, device, storage_device, scratch_dir)
        shape = describe(envs, num_proc, autoreset)
        if (capacity is None) == (size is None):
            raise ValueError("give either capacity, in transitions, or size, in time rows")
        if size is None:
            size = -(-checks.integer("capacity", capacity) // shape.num_proc)
        size = checks.integer("size", size)
        n_step = checks.integer("n_step", n_step, high=2**31)
        _check_sequences(sequences, size, n_step)
        self._sequences = sequences
        depths, declared = stack_depths(frame_stack), qualify(declare(fields))
        self._settings = shape._asdict() | {
            "size": size,
            "n_step": n_step,
            "gamma": checks.number("gamma", gamma, 0, 1),
            "sequences": sequences and dataclasses.asdict(sequences),
            "frame_stack": depths,
            "fields": {name: declaration.to_json() for name, declaration in declared.items()},
            "on_gap": checks.choice("on_gap", on_gap, ("raise", "cut")),
            "missing_final_obs": checks.choice(
                "missing_final_obs", missing_final_obs, ("raise", "drop")
            ),
        }
        rules = (
            timeline.SKIP_RESET_ROWS * (shape.autoreset == "next_step")
            | timeline.CUT_AT_GAPS * (on_gap == "cut")
            | timeline.DROP_WITHOUT_FINAL_OBS * (missing_final_obs == "drop")
        )
        self._steps = Trajectories(
            size, shape, rules, n_step, sequences, depths, declared, self._memory
        )

    def __len__(self) -> int:
        """The number of stored transitions."""
        return self._steps.num_steps

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} of {self.capacity:,} transitions>"

    @property
    def size(self) -> int:
        """How many time rows are kept."""
        return self._steps.cursor.size

    @property
    def num_proc(self) -> int:
        """The number of envs."""
        return self._steps.envs.num_proc

    @property
    def capacity(self) -> int:
        """`size * num_proc`."""
        return self._steps.cursor.capacity

    @property
    def num_rows(self) -> int:
        """How many time rows are stored."""
        with self._lock:
            return self._steps.cursor.num_rows

    @property
    def autoreset(self) -> str:
        """When the envs reset: at the "next_step", in the "same_step", or "disabled" for never."""
        return self._steps.envs.autoreset

    @property
    def gamma(self) -> float:
        """The discount."""
        return self._settings["gamma"]

    @property
    def n_step(self) -> int:
        """How many rewards a return sums at most."""
        return self._settings["n_step"]

    @property
    def sequences(self) -> Sequences | None:
        """How episodes are cut into sequences, if they are."""
        return self._sequences

    @property
    def nbytes(self) -> int:
        """The bytes allocated for data and index."""
        steps = self._steps
        return steps.index_nbytes + (steps.payload.nbytes if steps.payload else 0)

    def add(
        self,
        obs: Any,
        action: Any,
        next_obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any] | None = None,
        *,
        terminal: Any = None,
        state: Any = None,
        extras: dict[str, Any] | None = None,
    ) -> None:
        """Copy in one time row, in O(num_proc log N). A call that raises stores nothing.

        `add(obs, action, *envs.step(action))` fits. `terminal` marks steps that stop
        bootstrapping although the episode goes on. `state` is the recurrent state before the
        step, which only a buffer of sequences keeps. `extras` holds further values of the step.
        """
        signals = [reward, terminated, truncated]
        self._write_rows(None, obs, action, next_obs, signals, (info,), terminal, state, extras)

    def extend(
        self,
        obs: Any,
        action: Any,
        next_obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Sequence[Mapping[str, Any] | None] | None = None,
        *,
        terminal: Any = None,
        state: Any = None,
        extras: dict[str, Any] | None = None,
        valid: Any = None,
    ) -> None:
        """Like a loop of `add` over a leading time axis, but all rows are stored or none.

        To check them first, it holds a copy of its inputs while it runs. `valid`, a
        `[time, num_proc]` mask such as `take` gives, is for recorded steps: it says which cells
        are transitions, `next_obs` is taken as it is, and the autoreset mode does not apply.
        """
        reward = as_array("reward", reward)
        if not reward.ndim:
            raise ValueError("reward has no time axis; use add for one row")
        num_rows = len(reward)
        if info is None:
            info = [None] * num_rows
        elif isinstance(info, Mapping) or len(info) != num_rows:
            raise ValueError(f"info must be a list with a dict for each of the {num_rows} rows")
        if valid is not None:
            valid = Field("valid", torch.bool).cast(valid, (num_rows, self.num_proc))
        signals = [reward, terminated, truncated]
        if num_rows:
            self._write_rows(
                num_rows, obs, action, next_obs, signals, info, terminal, state, extras, valid
            )
        elif any(len(leaf) for leaf in named_leaves("obs", obs).values()):
            raise ValueError("reward has no rows, but obs has")

    def cut(self) -> None:
        """End every env's trajectory as a truncation would. Call it after `envs.reset()`."""
        with self._lock:
            self._steps.cut(self._listener())

    def set_values(self, name: str, idxs: Any, values: Any) -> None:
        """Rewrite an extra of the steps `idxs`. Dead ids are ignored; the last duplicate wins."""
        ids = as_ids("idxs", idxs).reshape(-1)
        with self._lock:
            steps, payload = self._steps, self._steps.payload
            extras = (
                {field.name: field for field in payload.schema.extras.fields} if payload else {}
            )
            field = extras.get(f"extras.{name}") or extras.get(name)
            if payload is None or field is None:
                raise ValueError(f"{name!r} is not among the stored extras, {list(extras)}")
            steps.cursor.check_given_out(ids)
            chosen = steps.holds_step(ids) & last_occurrences(ids)
            slots = np.where(chosen, ids % steps.cursor.slots, NOWHERE)
            payload.rewrite(field, slots, values)

    def rewards(self, idxs: Any) -> np.ndarray:
        """The one-step reward of each id, in any shape, or 0 for an id that is no stored step."""
        ids, steps = as_ids("idxs", idxs), self._steps
        with self._lock:
            return steps.cells["reward"][ids % steps.cursor.slots] * steps.holds_step(ids)

    def take(self, indices: Any = slice(None)) -> dict[str, Any]:
        """Stored rows as `[time, num_proc, ...]` columns. Row 0 is the oldest, and -1 the newest.

        Besides what `add` took, "idxs" holds the ids, "valid" is false where a cell is no
        transition, and "first" is true where a trajectory starts.
        """
        with self._lock:
            ids = self._steps.cursor.ids(indices)
            reader = TransitionReader(self._steps, self.gamma, ids.size, self.device, n_step=1)
            batch = reader.read(ids.flatten(), 1.0, 0)
            cells = self._steps.cells[ids.ravel() % self._steps.cursor.slots]
        flags = {name: cells["flags"] & flag != 0 for name, flag in _COLUMN_FLAGS.items()}
        flags["first"] = flags["valid"] & (cells["age"] == 0)
        names = "obs", "action", "next_obs", "reward", "extras", "idxs"
        columns = {name: getattr(batch, name) for name in names}
        columns |= {name: torch.from_numpy(flag).to(self.device) for name, flag in flags.items()}
        return pytree.tree_map(lambda leaf: leaf.reshape(ids.shape + leaf.shape[1:]), columns)

    def previous(self, n: int) -> dict[str, Any]:
        """The newest `n` rows, as `take` gives them."""
        with self._lock:
            return self.take(slice(self.num_rows - checks.integer("n", n, 0, self.num_rows), None))

    def _write_rows(
        self,
        num_rows: int | None,
        obs: Any,
        action: Any,
        next_obs: Any,
        signals: list[Any],
        infos: Sequence[Any],
        terminal: Any,
        state: Any,
        extras: Any,
        valid: np.ndarray | None = None,
    ) -> None:
        if terminal is not None:
            signals.append(terminal)
        if state is None or self._sequences is None:
            state = NO_STATE
        values = obs, action, {} if extras is None else extras, state, next_obs
        with self._lock:
            self._steps.write(num_rows, values, signals, infos, self._listener(), valid)

    def _listener(self) -> Listener | None:
        """Who must hear of items that come and go."""
        return None

    @classmethod
    def _arguments(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        arguments = dict(settings)
        arguments["envs"] = EnvShape(*(arguments.pop(name) for name in EnvShape._fields))
        if arguments["sequences"]:
            arguments["sequences"] = Sequences(**arguments["sequences"])
        return arguments

    def _header(self) -> dict[str, Any]:
        return super()._header() | {"steps": self._steps.header()}

    def _arrays(self) -> dict[str, Any]:
        return self._steps.arrays()

    def _restore(self, archive: Archive) -> None:
        super()._restore(archive)
        self._steps.restore(archive.header["steps"], archive)


def _check_sequences(sequences: Any, size: int, n_step: int) -> None:
    if not isinstance(sequences, Sequences | None):
        raise ValueError(f"sequences must be a Sequences(length, ...), got {sequences!r}")
    rows = sequences.burn_in + sequences.length + n_step if sequences else 0
    checks.integer("burn_in + length + n_step", rows, 0, timeline.MAX_AGE)
    if size < rows:
        raise ValueError(
            f"the ring is too short: a sequence spans burn_in + length + n_step = {rows} rows, "
            f"but size is {size} (capacity / num_proc)"
        )
