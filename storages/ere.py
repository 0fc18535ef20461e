"""Emphasizing recent experience (Wang and Ross, 2019)."""

from collections.abc import Mapping
from typing import Any, Unpack

from storages import checks
from storages.batch import Batch
from storages.files.archive import Archive
from storages.per import PERBuffer, PEROptions
from storages.samplers.recent import ERE_BATCHES, Recent
from storages.samplers.schedules import ReturnTrend, Rising
from storages.signatures import with_options_of


class EREBuffer[Default = Batch](PERBuffer[Default]):
    """Draws batch k of K from the `ck = max(N * eta ** (1000 * k / K), cmin)` newest items.

    Single batches walk round k = 0..999 of K = 1000, so one update a step is also emphasized.

    Args:
        alpha: Above 0, draws inside the window go by priority. At 0, giving `beta` raises.
        eta: How fast the window shrinks. At 1 it never does.
        cmin: The smallest window, in transitions.
        eta_schedule: "constant" stays, "linear" rises to 1 over `anneal_steps`, and "adaptive"
            follows the trend of episode returns.
        window_base: N is the "capacity", as in the paper, or the number of items ("fill").

    `PERBuffer` and `ReplayBuffer` describe the others.
    """

    _recent: Recent

    @with_options_of(PERBuffer.__init__)
    def __init__(
        self,
        capacity: int | None = None,
        envs: Any = None,
        *,
        alpha: float = 0.0,
        eta: float = 0.996,
        cmin: int = 5000,
        eta_schedule: str = "constant",
        window_base: str = "capacity",
        **options: Unpack[PEROptions[Default]],
    ) -> None:
        super().__init__(capacity, envs, alpha=alpha, **options)
        if "beta" in options and not self.alpha:
            raise ValueError("beta has no effect at alpha=0; for priorities, give alpha=0.6 too")
        checks.choice("eta_schedule", eta_schedule, ("adaptive", "linear", "constant"))
        checks.choice("window_base", window_base, ("capacity", "fill"))
        if eta_schedule == "linear" and self._settings["anneal_steps"] is None:
            raise ValueError("eta_schedule='linear' needs anneal_steps")
        self._settings |= {"eta_schedule": eta_schedule, "window_base": window_base}
        self._recent = Recent(eta_schedule == "adaptive", window_base == "capacity")
        self._set_eta(eta)
        self._set_cmin(cmin)

    @property
    def eta(self) -> float:
        """The decay of the window, as its schedule has it now."""
        return self._recent.eta(self._store)

    @property
    def cmin(self) -> int:
        """The smallest window, in transitions."""
        return self._recent.cmin

    @property
    def reward_gradient(self) -> float:
        """The trend that an "adaptive" eta follows, from -1 (returns fall fastest) to 1."""
        return self._recent.trend.gradient or 0.0

    def update_eta(self, episode_return: float) -> None:
        """Tell an "adaptive" eta of one more return, beside those of the stored episodes."""
        with self._guard:
            self._recent.add_return(episode_return)

    def _schedules(self) -> dict[str, float]:
        trend = {"reward_gradient": self.reward_gradient} if self._recent.is_adaptive else {}
        return super()._schedules() | {"eta": self.eta} | trend

    def _set_eta(self, eta: Any) -> None:
        self._settings["eta"] = eta = checks.positive("eta", eta, high=1)
        is_linear = self._settings["eta_schedule"] == "linear"
        line = Rising(eta, self.num_added, self._settings["anneal_steps"] if is_linear else None)
        self._recent.line, self._recent.adapted_eta = line, None

    def _set_cmin(self, cmin: Any) -> None:
        self._recent.cmin = self._settings["cmin"] = checks.integer("cmin", cmin)

    @classmethod
    def _arguments(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Beta is left to `_restore`, since it may wait for an alpha above 0."""
        return {name: x for name, x in super()._arguments(settings).items() if name != "beta"}

    def _state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        (header, arrays), recent = super()._state(), self._recent
        ere = {"eta": recent.adapted_eta or recent.line.start, "eta_origin": recent.line.origin}
        return header | {"ere": ere | {"walk": recent.walk, "trend": vars(recent.trend)}}, arrays

    def _restore(self, archive: Archive) -> None:
        super()._restore(archive)
        ere, recent = archive.header["ere"], self._recent
        origin = checks.integer("eta_origin", ere["eta_origin"], 0, self.num_added)
        recent.line, recent.trend = recent.line._replace(origin=origin), ReturnTrend(**ere["trend"])
        recent.adapted_eta = checks.positive("eta", ere["eta"], 1) if recent.is_adaptive else None
        recent.walk = checks.integer("walk", ere["walk"], 0, ERE_BATCHES - 1)
