"""The rows of a chunk: checked and gathered by a writer, and opened again by a shard."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import optree
import torch

from storages.distributed.packing import Packed, pack, unpack
from storages.fields import copy_checked, declare, wrap
from storages.frames import leaf_depths, stack_depths
from storages.staging import copy_signal
from storages.store.schema import Schema, qualify, with_defaults
from storages.timeline import SIGNALS

NO_ROWS = dict.fromkeys(("obs", "action", "next_obs", *SIGNALS), np.zeros(0))

_CHUNK_BYTES = 4 << 20  # before packing; larger chunks are no faster
_MIN_PACKED_BYTES = 4096  # a smaller observation is sent faster than it is packed


class Rows:
    """The rows of the next chunk, in arrays that are used again for each."""

    def __init__(self, options: Mapping[str, Any], values: tuple[Any, ...], most: int) -> None:
        envs = options["envs"]
        self._lead = lead = (envs.num_proc,) if envs.batched else ()
        self._needs_final_obs = envs.autoreset == "same_step"
        declared = qualify(declare(options.get("fields")))
        self._schema = Schema.infer(values[:4], lead, declared, envs.batched)
        fields = self._schema.fields
        row_bytes = envs.num_proc * sum(field.nbytes for field in fields)
        self._most = min(most, _CHUNK_BYTES // max(1, row_bytes) or 1)
        self._columns = [np.empty((self._most, *lead, *f.shape), f.host_dtype) for f in fields]
        self._inlets = [(c, c.shape[1:], c.dtype, f.name) for c, f in zip(self._columns, fields)]
        self._signals = np.zeros((len(SIGNALS), self._most, *lead))
        self._signal_rows = [[rows[r, ...] for r in range(self._most)] for rows in self._signals]
        self._num_proc, leaves = envs.num_proc, self._schema.obs.fields
        depths = leaf_depths(leaves, stack_depths(options.get("frame_stack", 1)))
        self._packed = {
            index: depth
            for index, (field, depth) in enumerate(zip(leaves, depths))
            if depth > 1 or field.nbytes >= _MIN_PACKED_BYTES
        }
        self._infos: list[Any] = []
        self.count = 0

    @property
    def is_full(self) -> bool:
        return self.count == self._most

    def append(self, values: tuple[Any, ...], signals: tuple[Any, ...], info: Any) -> None:
        schema, row, lead = self._schema, self.count, self._lead
        if schema.defaults:
            values = (*values[:2], with_defaults(schema.defaults, values[2], lead), *values[3:])
        for (column, shape, dtype, name), value in zip(self._inlets, schema.flatten(values)):
            if type(value) is np.ndarray and value.shape == shape and value.dtype == dtype:
                column[row] = value
            else:
                copy_checked(name, column[row, ...], value)
        for name, targets, value in zip(SIGNALS, self._signal_rows, signals):
            if type(value) is np.ndarray and value.shape == lead and value.dtype.kind in "biuf":
                targets[row][...] = value
            elif value is None and name == "terminal":
                targets[row].fill(0)
            else:
                copy_signal(name, targets[row], value)
        if self._needs_final_obs:
            ended = np.count_nonzero(self._signals[1:3, row])
            self._infos.append(_final_obs(info) if ended else None)
        self.count += 1

    def take(self) -> dict[str, Any]:
        """The rows so far, in part as views that the next `append` overwrites."""
        columns: list[Any] = [column[: self.count] for column in self._columns]
        for index, depth in self._packed.items():
            after = index - len(self._schema.obs.fields)
            columns[index] = pack(columns[index], columns[after], self._num_proc, depth)
            columns[after] = None
        leaves, schema = iter(columns), self._schema
        named = {nest.root: nest for nest in schema.nests} | {"next_obs": schema.obs}
        rows: dict[str, Any] = {
            n: nest.spec.unflatten([next(leaves) for _ in nest.fields]) for n, nest in named.items()
        }
        rows |= dict(zip(SIGNALS, self._signals[:, : self.count]), info=self._infos or None)
        self._infos, self.count = [], 0
        return rows


def _final_obs(info: Any) -> dict[str, Any]:
    """A copy of the part of `info` that a buffer reads."""
    if not isinstance(info, Mapping | None):
        raise ValueError(f"info must be the dict that the env returned, got {type(info).__name__}")
    kept: Any = {key: info[key] for key in ("final_obs", "_final_obs") if info and key in info}
    on_host: Any = optree.tree_map(lambda x: x.detach().cpu() if torch.is_tensor(x) else x, kept)
    return copy.deepcopy(on_host)


def arguments_of(rows: Any) -> Any:
    """The arguments of `extend`, for what `Rows.take` gave."""
    leaves, nesting = optree.tree_flatten(rows["obs"], lambda leaf: isinstance(leaf, Packed))
    following = nesting.flatten_up_to(rows["next_obs"])
    pairs = [unpack(x) if after is None else (x, after) for x, after in zip(leaves, following)]
    rows = rows | dict(zip(("obs", "next_obs"), map(nesting.unflatten, zip(*pairs))))
    return optree.tree_map(_as_input, rows)


def _as_input(leaf: Any) -> Any:
    is_bfloat16 = isinstance(leaf, np.ndarray) and leaf.dtype.kind == "V"
    return wrap(leaf.copy()) if is_bfloat16 else leaf
