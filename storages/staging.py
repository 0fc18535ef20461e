"""Incoming rows, copied and checked in a block of their own before anything is stored."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from storages import timeline
from storages.blocks import Layout
from storages.copies import Match, as_table
from storages.fields import as_array, as_numpy, copy_checked
from storages.frames import Payload
from storages.schema import with_defaults
from storages.timeline import GAP, NO_FINAL_OBS, NOT_STACKED, SIGNALS

_NDARRAY = np.ndarray
_PLAIN_SIGNALS = {np.dtype(name) for name in ("bool", "int32", "int64", "float32", "float64")}

FAULTS = {
    GAP: (
        "obs is not the previous next_obs {where}, although the episode has not ended. Usual "
        "causes: the env was reset (call cut() after reset()); the env reuses its arrays "
        "(copy=False); observations are normalized before add; autoreset is not the env's mode. "
        "on_gap='cut' keeps both observations and cuts the trajectory there"
    ),
    NOT_STACKED: (
        "next_obs is not obs moved on by one frame {where}. frame_stack needs the frames on the "
        "first axis, oldest first, and unchanged once stacked"
    ),
    NO_FINAL_OBS: (
        "an episode was truncated {where}, but info has no 'final_obs' to bootstrap from. Pass "
        "the env's info to add, or leave such steps out with missing_final_obs='drop'"
    ),
    timeline.BAD_REWARD: "reward must be finite in float32, but is {reward} {where}",
    timeline.BAD_FLAG: "{flag} must be true, false, 0 or 1 {where}",
}


class Staging:
    """Room for rows whose leaves start with the axes `lead`."""

    def __init__(
        self,
        payload: Payload,
        lead: tuple[int, ...],
        num_proc: int,
        one_row: "Staging | None" = None,
    ) -> None:
        schema = self._schema = payload.schema
        self._memory, self._lead, self._num_proc = payload.memory, lead, num_proc
        count = math.prod(lead)
        layout = Layout(schema.fields, [lead] * len(schema.fields))
        self.block, arrays = payload.memory.new_block(layout)

        spans = iter(layout.spans)
        obs, action, extras, state = (list(islice(spans, len(n.fields))) for n in schema.nests)
        self._next_spans = list(spans)
        self.next_obs_bytes = self.block[self._next_spans[0].start :]
        self.next_obs = [
            array.reshape(count, *field.shape)
            for array, field in zip(arrays[-len(obs) :], schema.obs.fields)
        ]
        self.moves = as_table(
            payload.obs_moves(self._next_spans, 0, newest_only=True)
            + payload.step_moves(action + extras)
            + payload.obs_moves(obs, 2)
        )
        self.state_moves = as_table(payload.state_moves(state, 1))

        matches = []
        spans_by_leaf = zip(obs, self._next_spans, (one_row or self)._next_spans)
        for field, depth, (now, after, last) in zip(
            schema.obs.fields, payload.depths, spans_by_leaf
        ):
            size, frame = field.nbytes, field.nbytes // depth
            matches.append(Match(GAP, now.start, after.start, last.start, size, size))
            if depth > 1:
                matches.append(
                    Match(NOT_STACKED, now.start + frame, after.start, -1, size - frame, size)
                )
        self._matches = as_table(matches)

        self.signals = np.zeros((len(SIGNALS), count))
        self._has_terminal = False
        self._inlets: list[Any] = [
            (array, array.shape, {array.dtype}, copy_checked, field.name)
            for field, array in zip(schema.fields, arrays)
        ] + [
            (row.reshape(lead), lead, _PLAIN_SIGNALS, copy_signal, name)
            for name, row in zip(SIGNALS, self.signals)
        ]
        self.marks = np.zeros(count, np.uint8)
        self.roles = np.zeros((count, 2), np.int64)
        self.refs = np.zeros((2 + payload.num_frames, count), np.int64)

    def fill(
        self,
        values: tuple[Any, ...],
        signals: list[Any],
        infos: Sequence[Any] | None,
        latest: "Staging",
    ) -> None:
        """Copy in `(obs, action, extras, state, next_obs)` and the signals, and mark each cell.

        The last signal may be left out. `infos` has a dict for each row where final observations
        come apart from `next_obs`. `latest` holds the row before.
        """
        schema = self._schema
        if schema.defaults:
            extras = with_defaults(schema.defaults, values[2], self._lead)
            values = (*values[:2], extras, *values[3:])
        if self._has_terminal:
            self.signals[-1] = 0
        self._has_terminal = len(signals) == len(SIGNALS)
        inputs = schema.flatten(values) + signals
        for (target, shape, plain_dtypes, copy, name), value in zip(self._inlets, inputs):
            if type(value) is _NDARRAY and value.shape == shape and value.dtype in plain_dtypes:
                target[...] = value  # the usual case, spared a call
            else:
                copy(name, target, value)

        lacking = self._use_final_obs(infos) if infos is not None else None
        self._memory.compare(self.block, latest.block, self._matches, self._num_proc, self.marks)
        if lacking:
            self.marks[lacking] |= NO_FINAL_OBS

    def _use_final_obs(self, infos: Sequence[Any]) -> list[int]:
        """Put final observations in `next_obs`, and return the ended cells that have none."""
        ends = self.signals[1:3]
        if not np.count_nonzero(ends):
            return []
        lacking = []
        for cell in np.flatnonzero(ends.any(axis=0)).tolist():
            row, env = divmod(cell, self._num_proc)
            leaves = self._final_obs(infos[row], env)
            if leaves is None:
                lacking.append(cell)
                continue
            for field, target, leaf in zip(self._schema.obs.fields, self.next_obs, leaves):
                copy_checked(f"final_{field.name}", target[cell, ...], leaf)
        return lacking

    def _final_obs(self, info: Any, env: int) -> list[Any] | None:
        if not isinstance(info, Mapping | None):
            raise ValueError(
                f"info must be the dict that the env returned, got {type(info).__name__}"
            )
        if info is None or (final := info.get("final_obs")) is None:
            return None
        nest = self._schema.obs
        if not self._schema.batched:
            return nest.flatten(final, "final_obs")
        if "_final_obs" in info and not info["_final_obs"][env]:
            return None
        if isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            one = self._of_env(final, env)
            return None if one is None else nest.flatten(one, "final_obs")
        return [
            self._of_env(as_array("final_obs", x), env) for x in nest.flatten(final, "final_obs")
        ]

    def _of_env(self, batch: Any, env: int) -> Any:
        if getattr(batch, "ndim", 1) == 0 or len(batch) != self._num_proc:
            raise ValueError(f"final_obs must have an entry for each of the {self._num_proc} envs")
        return batch[env]

    def error(self, fault: int, cell: int) -> ValueError:
        """The error for a fault that `timeline.classify` found."""
        row, env = divmod(cell, self._num_proc)
        where = f"in env {env}" + (f" at row {row}" if len(self.marks) > self._num_proc else "")
        reward, *flags = self.signals[:, cell]
        bad_flags = (name for name, flag in zip(SIGNALS[1:], flags) if flag not in (0, 1))
        return ValueError(
            FAULTS[fault].format(where=where, reward=reward, flag=next(bad_flags, ""))
        )


def copy_signal(name: str, target: np.ndarray, value: Any) -> None:
    """Copy one number for each cell, which may come with a last axis of 1."""
    shape = target.shape
    if not shape and type(value) in (bool, float, np.bool_, np.float64):
        target[...] = value
        return
    signal = as_numpy(name, value)
    if signal.shape != shape:
        if signal.shape != (*shape, 1):
            raise ValueError(f"{name} has shape {signal.shape}, expected {shape}")
        signal = signal[..., 0]
    target[...] = signal
