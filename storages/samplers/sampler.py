"""What a sampler must do, and the importance weights that follow from it."""

from typing import Protocol

import numpy as np

from storages.native.compiling import inline, kernel
from storages.native.intrinsics import Random
from storages.native.threads import share, threads_for
from storages.store.store import Store


class Sampler(Protocol):
    """Decides which ids are drawn. A subclass needs only `masses`; the rest then takes O(ck).

    The buffer is locked during each call, so a sampler reads `store`, and never calls the buffer.
    """

    def masses(self, store: Store, ids: np.ndarray) -> np.ndarray:
        """For each of these items, a number that its chance is proportional to."""

    def mass(self, store: Store, ck: int) -> float:
        """The summed masses of the `ck` newest items."""
        return float(np.sum(self.masses(store, store.item_ids(ck))))

    def draw(
        self, store: Store, ck: int, count: int, random: Random
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """`count` of the `ck` newest items in random order, and their masses unless all are 1."""
        return draw_among(self, store, store.item_ids(ck), count, random)

    def beta(self, store: Store) -> float:
        """The exponent of the importance weights."""
        return 0.0

    def follow(self, store: Store, changes: np.ndarray) -> None:
        """Hear, in order, `id` for each item that was born and `~id` for each that died.

        After Ctrl-C the same changes may come twice. The array is reused.
        """
        return None

    def update(self, store: Store, ids: np.ndarray, errors: np.ndarray) -> None:
        """Hear a finite error for each id. Some of the ids may have died."""
        return None


def draw_among(
    sampler: Sampler, store: Store, ids: np.ndarray, count: int, random: Random
) -> tuple[np.ndarray, np.ndarray]:
    """Draw from these items by their masses, in O(len(ids))."""
    masses = np.asarray(sampler.masses(store, ids), np.float64)
    if masses.shape != ids.shape or not (masses.min() >= 0 and 0 < masses.sum() < np.inf):
        raise ValueError("masses must give each id a finite number from 0 up, and not all 0")
    chosen = random.choice(len(ids), count, p=masses / masses.sum())
    return ids[chosen], masses[chosen]


def check_errors(store: Store, ids: np.ndarray, errors: np.ndarray) -> None:
    """Raise for an id that was never given out, or an error that is not finite."""
    store.check_given_out(ids)
    if len(bad := ids[~np.isfinite(errors)]):
        raise ValueError(f"errors must be finite, but that of id {bad[0]} is NaN or infinite")


def importance_weights(masses: np.ndarray, beta: float) -> np.ndarray:
    """Turn float64 masses, in place, into `P(i) ** -beta` over the largest in the batch."""
    _weigh(threads_for(len(masses)), masses, float(beta))
    return masses


@inline
def _weigh_part(start: int, stop: int, masses: np.ndarray, least: float, beta: float) -> None:
    for i in range(start, stop):
        masses[i] = (least / masses[i]) ** beta


@kernel
def _weigh(threads: int, masses: np.ndarray, beta: float) -> None:
    least = np.inf
    for mass in masses:
        least = min(least, mass)
    share(threads, len(masses), _weigh_part, (masses, least, beta))
