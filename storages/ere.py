"""Emphasizing recent experience (Wang and Ross, 2019)."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from storages import checks, schedules
from storages.checkpoint import Archive
from storages.per import PERBuffer
from storages.schedules import ERE_BATCHES, ReturnTrend


class EREBuffer(PERBuffer):
    """Draws batch k of K from the `ck = max(N * eta ** (1000 * k / K), cmin)` newest items.

    Single batches walk round k = 0..999 of K = 1000, so one update a step is also emphasized.

    Args:
        alpha: Above 0, draws inside the window go by priority.
        eta: How fast the window shrinks. At 1 it never does.
        cmin: The smallest window, in transitions.
        eta_schedule: "adaptive" follows the trend of episode returns, "linear" rises to 1 over
            `anneal_steps`, and "constant" stays.
        window_base: N is the number of items ("fill"), or the "capacity".
        options: Those of `PERBuffer`.
    """

    def __init__(
        self,
        capacity: int | None = None,
        envs: Any = None,
        *,
        alpha: float = 0.0,
        eta: float = 0.996,
        cmin: int = 5000,
        eta_schedule: str = "adaptive",
        window_base: str = "fill",
        **options: Any,
    ) -> None:
        super().__init__(capacity, envs, alpha=alpha, **options)
        self._schedule = checks.choice(
            "eta_schedule", eta_schedule, ("adaptive", "linear", "constant")
        )
        self._base = checks.choice("window_base", window_base, ("fill", "capacity"))
        if eta_schedule == "linear" and self._anneal_steps is None:
            raise ValueError("eta_schedule='linear' needs anneal_steps")
        self._settings |= {"eta_schedule": eta_schedule, "window_base": window_base}
        self._trend, self._walk = ReturnTrend(), 0
        self._set_eta(eta)
        self._settings["cmin"] = checks.integer("cmin", cmin)

    @property
    def eta(self) -> float:
        """The decay of the window, as its schedule has it now."""
        if self._schedule != "linear":
            return self._eta
        elapsed = self._steps.num_added - self._eta_origin
        return schedules.rising(self._eta, elapsed, self._anneal_steps)

    @property
    def cmin(self) -> int:
        """The smallest window, in transitions."""
        return self._settings["cmin"]

    @property
    def reward_gradient(self) -> float:
        """The trend of recent returns, from -1 (their fastest fall) to 1 (their fastest rise)."""
        return self._trend.gradient or 0.0

    def update_eta(self, episode_return: float) -> None:
        """Add a return to the trend. The buffer does this itself for the episodes that it sees."""
        with self._lock:
            self._trend.add(checks.number("episode_return", episode_return))
            if self._schedule == "adaptive" and self._trend.gradient is not None:
                self._eta = schedules.adaptive_eta(self._settings["eta"], self._trend.gradient)

    def window(self, k: int, num_batches: int) -> int:
        return self._ck(self.num_items, k, num_batches)

    def _ck(self, num_items: int, k: int, num_batches: int) -> int:
        stride = self._steps.stride  # so that limits in transitions count sequences
        base = num_items if self._base == "fill" else max(1, self.capacity // stride)
        cmin = self._settings["cmin"] // stride or 1
        return schedules.window(num_items, base, self.eta, cmin, k, num_batches)

    def _next_window(self, num_items: int, k: int, num_batches: int) -> int:
        steps = self._steps
        if steps.num_ended and self._schedule == "adaptive":
            self.update_eta(steps.ended_returns / steps.num_ended)
            steps.num_ended, steps.ended_returns = 0, 0.0
        if num_batches == 1:
            k, num_batches = self._walk, ERE_BATCHES
            self._walk = (k + 1) % ERE_BATCHES
        return self._ck(num_items, k, num_batches)

    def after_gradients(self, batch: Any, info: Mapping[str, Any] | None = None) -> dict[str, Any]:
        info = super().after_gradients(batch, info) | {"eta": self.eta, "ck": batch.ck}
        if self._schedule == "adaptive":
            info["reward_gradient"] = self.reward_gradient
        return info

    def update_storage_parameter(self, name: str, value: Any) -> None:
        with self._lock:
            if name == "eta":
                self._set_eta(value)
            elif name == "cmin":
                self._settings["cmin"] = checks.integer("cmin", value)
            else:
                super().update_storage_parameter(name, value)

    def _set_eta(self, eta: Any) -> None:
        self._eta = self._settings["eta"] = checks.positive("eta", eta, high=1)
        self._eta_origin = self._steps.num_added

    def _header(self) -> dict[str, Any]:
        ere = {"eta": self._eta, "eta_origin": self._eta_origin, "walk": self._walk}
        return super()._header() | {"ere": ere | {"trend": dataclasses.asdict(self._trend)}}

    def _restore(self, archive: Archive) -> None:
        super()._restore(archive)
        ere = archive.header["ere"]
        self._eta, self._eta_origin, self._walk = ere["eta"], ere["eta_origin"], ere["walk"]
        self._trend = ReturnTrend(**ere["trend"])
