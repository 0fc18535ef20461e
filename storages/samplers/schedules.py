"""How beta and eta change as training goes on."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from storages import checks

_HISTORY = 20
_PEAK_DECAY = 0.9999
_MAX_RETURN = 1e200  # so that no slope overflows


class Rising(NamedTuple):
    """A line from `start` to 1 over `duration` added transitions. Without one it is flat."""

    start: float
    origin: int  # the transitions that were added before it began
    duration: int | None

    def at(self, num_added: int) -> float:
        """Its value once this many transitions were added."""
        start, origin, duration = self
        if duration is None:
            return start
        return min(1.0, start + (1 - start) * (num_added - origin) / duration)


@dataclass
class ReturnTrend:
    """The slope of recent returns, as a share of the steepest slope seen in that direction."""

    returns: list[float] = field(default_factory=list)
    peak_rise: float = 0.0
    peak_fall: float = 0.0
    gradient: float | None = None  # in [-1, 1], once there are enough returns

    def __post_init__(self) -> None:
        for number in *self.returns, self.peak_rise, self.peak_fall:
            checks.number("a return", number, -_MAX_RETURN, _MAX_RETURN)
        checks.number("reward_gradient", 0 if self.gradient is None else self.gradient, -1, 1)

    def add(self, episode_return: float) -> None:
        """Take in one more return."""
        checked = checks.number("episode_return", episode_return, -_MAX_RETURN, _MAX_RETURN)
        self.returns = [*self.returns, checked][-_HISTORY:]
        if len(self.returns) < _HISTORY:
            return
        slope = float(np.gradient(self.returns).mean())
        self.peak_rise = slope if slope > self.peak_rise else self.peak_rise * _PEAK_DECAY
        self.peak_fall = -slope if -slope > self.peak_fall else self.peak_fall * _PEAK_DECAY
        peak = self.peak_rise if slope > 0 else self.peak_fall
        self.gradient = max(-1.0, min(1.0, slope / peak)) if slope else 0.0
