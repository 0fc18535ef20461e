"""A sampler of the user's, behind checks."""

from typing import Any

import numpy as np

from storages import checks
from storages.fields import as_ids
from storages.native.intrinsics import Random
from storages.samplers.sampler import Sampler, check_errors
from storages.store.store import Store


class Given:
    """Passes each call on. Only ids of items come out, and only finite errors go in."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = checks.has_method("sampler", sampler, "masses", "follow")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def draw(self, store: Store, ck: int, count: int, random: Random) -> tuple[Any, Any]:
        ids, masses = self._sampler.draw(store, ck, count, random)
        store.check_items(ids := as_ids("a sampler's ids", ids).copy())
        masses = np.ones(count) if masses is None else np.array(masses, np.float64)
        if (
            ids.shape != (count,)
            or masses.shape != (count,)
            or not np.isfinite(np.log(masses)).all()
        ):
            raise ValueError(f"a sampler must draw {count} ids, with masses above 0 and finite")
        return ids, masses

    def update(self, store: Store, ids: np.ndarray, errors: np.ndarray) -> None:
        check_errors(store, ids, errors)
        self._sampler.update(store, ids, errors)
