"""Keeping sampling and inserting in step."""

from dataclasses import dataclass

from storages import checks


@dataclass(frozen=True)
class RateLimit:
    """Holds back the learner or the writers, whichever runs ahead.

    Attributes:
        samples_per_insert: The items drawn for each transition that is stored.
        warmup: The first transitions, which earn no samples.
        slack: By how many transitions the writers may lead before they wait.
    """

    samples_per_insert: float
    warmup: int = 0
    slack: int = 1000

    def __post_init__(self) -> None:
        vars(self).update(
            samples_per_insert=checks.positive("samples_per_insert", self.samples_per_insert),
            warmup=checks.integer("warmup", self.warmup, low=0),
            slack=checks.integer("slack", self.slack),
        )

    def inserts_needed(self, samples: int) -> float:
        """How many transitions must have been stored before this many items are drawn."""
        return self.warmup + samples / self.samples_per_insert

    def room(self, inserted: int, samples: int) -> float:
        """How many more transitions may be stored once this many items were asked for."""
        return self.inserts_needed(samples) + self.slack - inserted
