"""How episodes are cut into overlapping sequences."""

from dataclasses import dataclass

from storages import checks
from storages.batch import SequenceBatch
from storages.store.ledger import Spacing
from storages.views.reader import Draw, Reader, View
from storages.views.sequences import read_sequences

_MAX_ROWS = 65_535


@dataclass(frozen=True)
class Sequences(View[SequenceBatch]):
    """Makes a buffer's item a sequence of steps from one episode.

    Attributes:
        length: The steps that a sequence is learned on.
        burn_in: The steps before them, which only warm up the recurrent state.
        overlap: The learning steps that a sequence shares with the next.
        priority_eta: The share of the largest error in a sequence's error; the rest is the mean.
    """

    length: int
    burn_in: int = 0
    overlap: int = 0
    priority_eta: float = 0.9

    def __post_init__(self) -> None:
        checked = {
            "length": checks.integer("length", self.length),
            "burn_in": checks.integer("burn_in", self.burn_in, 0),
            "overlap": checks.integer("overlap", self.overlap, 0),
            "priority_eta": checks.number("priority_eta", self.priority_eta, 0, 1),
        }
        vars(self).update(checked)
        if self.overlap >= self.length:
            raise ValueError(f"overlap must be below length ({self.length}), got {self.overlap}")

    @property
    def stride(self) -> int:
        """The steps from the start of one sequence to the start of the next."""
        return self.length - self.overlap

    def spacing(self, size: int, n_step: int) -> Spacing:
        """Which steps of a ring of `size` rows start a sequence."""
        rows = self.burn_in + self.length + n_step
        if size < checks.integer("burn_in + length + n_step", rows, high=_MAX_ROWS):
            raise ValueError(
                f"the ring is too short: a sequence spans burn_in + length + n_step = {rows} rows, "
                f"but size is {size} (capacity / num_proc)"
            )
        return Spacing(self.burn_in, self.stride, self.length + n_step)

    def read(self, reader: Reader, draw: Draw) -> SequenceBatch:
        return read_sequences(reader, draw, (self.burn_in, self.length, self.overlap))
