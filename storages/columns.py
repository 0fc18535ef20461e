"""A ring of named columns that knows nothing of episodes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from storages import checks
from storages.blocks import Layout
from storages.checkpoint import Archive, FilePath
from storages.copies import NOWHERE, Move, as_table
from storages.fields import Declaration, Field, copy_checked, declare
from storages.memory import Gather, HostMemory
from storages.ring import Cursor, last_occurrences
from storages.saving import Saveable
from storages.schema import with_defaults


class _Column:
    """One field, whose shape includes the env axis, in a table of its own."""

    def __init__(self, field: Field, size: int, memory: HostMemory) -> None:
        self.field, self._memory = field, memory
        self.table = memory.allocate(size, field.nbytes)
        self._moves = as_table([Move(0, 0, field.nbytes, 0, field.nbytes)])
        self._row = self._new_block(())
        self._kept_size = 0
        self._kept: Gather

    def _new_block(self, lead: tuple[int, ...]) -> tuple[Any, list[Any]]:
        return self._memory.new_block(Layout([self.field], [lead]))

    def stage(self, values: Any, lead: tuple[int, ...] = ()) -> Any:
        block, (target,) = self._new_block(lead) if lead else self._row
        copy_checked(self.field.name, target, values)
        return block

    def write(self, block: Any, slots: np.ndarray) -> None:
        """Copy a staged block to `[1, n]` slots."""
        self._memory.scatter(block, self.table, self.table, slots, self._moves, 0, slots.size)

    def _gatherer(self, lead: tuple[int, ...], device: torch.device) -> Gather:
        return self._memory.gatherer(Layout([self.field], [lead]), self._moves, device)

    def read(self, slots: np.ndarray, device: torch.device) -> torch.Tensor:
        return self._gatherer(slots.shape, device)(self.table, self.table, slots.reshape(1, -1))[0]

    def read_reusing(self, slots: np.ndarray, device: torch.device) -> torch.Tensor:
        """`read` for `[1, n]` slots, into the memory of an earlier result that is out of use."""
        if self._kept_size != slots.size:
            self._kept, self._kept_size = self._gatherer((slots.size,), device), slots.size
        return self._kept(self.table, self.table, slots)[0]


class Ring(Saveable):
    """The newest `size` rows of named columns. Row 0 is the oldest, and row -1 the newest.

    Reads give tensors, as copies. Every call is safe from several threads.

    Args:
        size: How many rows to keep.
        num_proc: The length of the env axis that each value starts with, if it has one.
        fields: `{name: (dtype, shape, default)}`. The first `store` adds any other column.
        device, storage_device, scratch_dir, seed: As for `ReplayBuffer`.
    """

    def __init__(
        self,
        size: int,
        num_proc: int | None = None,
        fields: Mapping[str, Any] | None = None,
        *,
        device: str | torch.device = "cpu",
        storage_device: str | torch.device = "cpu",
        scratch_dir: FilePath | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(seed, device, storage_device, scratch_dir)
        self.size = checks.integer("size", size)
        self.num_proc = None if num_proc is None else checks.integer("num_proc", num_proc)
        self._lead = () if self.num_proc is None else (self.num_proc,)
        self._cursor = Cursor(self.size, 1)
        self._columns: dict[str, _Column] = {}
        self._settings = {"size": self.size, "num_proc": self.num_proc}
        self._declare(declare(fields))

    def __len__(self) -> int:
        """The number of stored rows."""
        with self._lock:
            return self._cursor.num_rows

    def store(self, /, **columns: Any) -> None:
        """Add one row, or raise and store nothing. A column left out gets its default."""
        with self._lock:
            row, stored = with_defaults(self._defaults, columns, self._lead), self._columns
            if not row or row.keys() != stored.keys():
                stored = self._columns_for(row)
            blocks = [column.stage(row[name]) for name, column in stored.items()]
            slot = np.array([[self._cursor.end % self.size]])
            for column, block in zip(stored.values(), blocks):
                column.write(block, slot)
            self._columns = stored
            self._cursor.advance(1)

    def initialize_buffer(
        self, name: str, dtype: Any = "float32", shape: Any = (), default: Any = None
    ) -> None:
        """Add a column. The rows that are already stored hold its default, or else zeros."""
        declared = declare({name: dtype if isinstance(dtype, tuple) else (dtype, shape, default)})
        with self._lock:
            if name in self._columns or name in self._declared:
                raise ValueError(f"there already is a column {name!r}")
            if self._columns:
                found, sizes, filling = declared[name]
                added = self._new_columns([Field(name, found or torch.float32, sizes or ())])
                if filling is not None:
                    block = added[name].stage(filling.expand(added[name].field.shape))
                    for slot in np.arange(self._cursor.used_slots).reshape(-1, 1, 1):
                        added[name].write(block, slot)
                self._columns |= added
            self._declare(self._declared | declared)

    def take(self, indices: Any = slice(None)) -> dict[str, torch.Tensor]:
        """Every column at an int, a slice or an array of rows."""
        with self._lock:
            slots = self._slots(indices)
            return {name: column.read(slots, self.device) for name, column in self._columns.items()}

    def __getitem__(self, key: Any) -> Any:
        """`take(key)`, or for a name that whole column."""
        return self.get_values(key) if isinstance(key, str) else self.take(key)

    def previous(self, n: int) -> dict[str, torch.Tensor]:
        """The newest `n` rows, oldest first."""
        with self._lock:
            return self.take(slice(len(self) - checks.integer("n", n, 0, len(self)), None))

    def sample(self, n: int) -> dict[str, torch.Tensor]:
        """`n` rows, drawn uniformly with replacement."""
        with self._lock:
            if not len(self):
                raise ValueError("the ring is empty")
            rows = self._generator.integers(len(self), size=(1, checks.integer("n", n)))
            slots, device = (self._cursor.start + rows) % self.size, self.device
            return {
                name: column.read_reusing(slots, device) for name, column in self._columns.items()
            }

    def get_values(self, name: str, indices: Any = slice(None)) -> torch.Tensor:
        """One column at these rows."""
        with self._lock:
            return self._column(name).read(self._slots(indices), self.device)

    def set_values(self, name: str, indices: Any, values: Any) -> None:
        """Rewrite one column at these rows. Of duplicate rows the last wins."""
        with self._lock:
            column, slots = self._column(name), self._slots(indices)
            block, flat = column.stage(values, slots.shape), slots.ravel()
            column.write(block, np.where(last_occurrences(flat), flat, NOWHERE)[None])

    def reset(self) -> None:
        """Forget every row, and keep the columns."""
        with self._lock:
            self._cursor.seek(0)

    def _slots(self, indices: Any) -> np.ndarray:
        return (self._cursor.ids(indices) % self.size)[..., 0]

    def _column(self, name: str) -> _Column:
        if name not in self._columns:
            raise KeyError(f"{name!r} is not among the stored columns, {list(self._columns)}")
        return self._columns[name]

    def _declare(self, declared: dict[str, Declaration]) -> None:
        self._declared = declared
        self._defaults = {n: d.default for n, d in declared.items() if d.default is not None}
        self._settings["fields"] = {name: d.to_json() for name, d in declared.items()}

    def _columns_for(self, row: dict[str, Any]) -> dict[str, _Column]:
        """The columns of the first row. A later row that gets here has the wrong names."""
        names = (self._columns or row).keys() | self._declared.keys()
        faults = [f"{name} is left out, and has no default" for name in names - row.keys()]
        faults += [f"{name} is new; see initialize_buffer" for name in row.keys() - names]
        if faults or not row:
            raise ValueError(f"cannot store this row: {'; '.join(faults) or 'it is empty'}")
        return self._new_columns(
            [Field.infer(n, value, self._lead, self._declared.get(n)) for n, value in row.items()]
        )

    def _new_columns(self, fields: list[Field]) -> dict[str, _Column]:
        rows = [Field(field.name, field.dtype, self._lead + field.shape) for field in fields]
        self._memory.check_fit(self.size * sum(row.nbytes for row in rows), 0)
        return {row.name: _Column(row, self.size, self._memory) for row in rows}

    def _header(self) -> dict[str, Any]:
        rows = [column.field for column in self._columns.values()]
        fields = [Field(f.name, f.dtype, f.shape[len(self._lead) :]).to_json() for f in rows]
        return super()._header() | {"end": self._cursor.end, "columns": fields}

    def _arrays(self) -> dict[str, Any]:
        used = self._cursor.used_slots
        return {f"column{i}": c.table[:used] for i, c in enumerate(self._columns.values())}

    def _restore(self, archive: Archive) -> None:
        super()._restore(archive)
        self._cursor.seek(archive.header["end"])
        self._columns = self._new_columns([Field.from_json(*f) for f in archive.header["columns"]])
        for name, array in self._arrays().items():
            archive.read_into(name, array)
