"""How episodes are cut into overlapping sequences."""

from dataclasses import dataclass

from storages import checks


@dataclass(frozen=True)
class Sequences:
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
