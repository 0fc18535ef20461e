"""Sending each frame of a chunk once. It is lossless, whatever the observations are."""

from typing import Any, NamedTuple

import numpy as np


class Packed(NamedTuple):
    """One leaf of `obs` and `next_obs`, without the bytes that the row before predicts."""

    form: tuple[tuple[int, ...], Any]  # the shape and dtype of both
    is_first: np.ndarray  # [rows, envs]; obs is not the previous next_obs
    first_obs: np.ndarray  # of those cells
    is_unstacked: np.ndarray  # [rows, envs]; next_obs is not obs moved on by one frame
    older_frames: np.ndarray  # of next_obs, in those cells
    newest_frames: np.ndarray  # of next_obs, in every cell


def pack(obs: np.ndarray, next_obs: np.ndarray, num_proc: int, depth: int) -> Packed:
    """Pack contiguous `[rows, ...]` columns, in which an observation has `depth` frames."""
    now, after = (x.reshape(len(x), num_proc, -1).view(np.uint8) for x in (obs, next_obs))
    frame = now.shape[2] // depth
    older = after[..., : now.shape[2] - frame]
    is_first = np.ones(now.shape[:2], bool)
    is_first[1:] = _differ(now[1:], after[:-1])
    is_unstacked = _differ(now[..., frame:], older)
    newest = np.ascontiguousarray(after[..., older.shape[2] :])
    form = obs.shape, obs.dtype
    return Packed(form, is_first, now[is_first], is_unstacked, older[is_unstacked], newest)


def unpack(packed: Packed) -> tuple[np.ndarray, np.ndarray]:
    """The `obs` and `next_obs` that were packed."""
    (shape, dtype), is_first, first_obs, is_unstacked, older_frames, newest = packed
    now, after = np.empty((2, *is_first.shape, first_obs.shape[1]), np.uint8)
    frame, older = newest.shape[2], after[..., : older_frames.shape[1]]
    now[is_first], older[is_unstacked] = first_obs, older_frames
    after[..., older.shape[2] :] = newest
    for row in range(len(now)):
        _copy_unless(is_first[row], now[row], after[row - 1])
        _copy_unless(is_unstacked[row], older[row], now[row, :, frame:])
    return now.view(dtype).reshape(shape), after.view(dtype).reshape(shape)


def _differ(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    word = np.uint8 if left.shape[2] % 8 else np.uint64
    return np.any(left.view(word) != right.view(word), 2)


def _copy_unless(kept: np.ndarray, target: np.ndarray, source: np.ndarray) -> None:
    chosen = ~kept if np.count_nonzero(kept) else slice(None)  # a slice spares a second copy
    target[chosen] = source[chosen]
