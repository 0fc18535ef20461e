"""How the recency window, eta and beta change as training goes on."""

from dataclasses import dataclass, field

import numpy as np

ERE_BATCHES = 1000  # eta is the window's decay for each batch, in a round of this many
_HISTORY = 20
_PEAK_DECAY = 0.9999


def window(num_items: int, base: int, eta: float, cmin: int, k: int, num_batches: int) -> int:
    """ck = max(base * eta ** (1000 k / K), cmin), within the items there are."""
    return min(num_items, max(int(base * eta ** (ERE_BATCHES * k / num_batches)), cmin))


def rising(start: float, elapsed: int, duration: int | None) -> float:
    """A line from `start` to 1 over `duration`. Without a duration it stays at `start`."""
    if duration is None:
        return start
    return 1.0 if elapsed >= duration else start + (1 - start) * elapsed / duration


def adaptive_eta(initial: float, reward_gradient: float) -> float:
    """`initial` while returns rise fastest (+1), and 1, which is uniform, as they fall (-1)."""
    return 1 - (1 - initial) * (reward_gradient + 1) / 2


@dataclass
class ReturnTrend:
    """The slope of recent returns, as a share of the steepest slope seen in that direction."""

    returns: list[float] = field(default_factory=list)
    peak_rise: float = 0.0
    peak_fall: float = 0.0
    gradient: float | None = None  # in [-1, 1], once there are enough returns

    def add(self, episode_return: float) -> None:
        """Take in one more return."""
        self.returns = [*self.returns, episode_return][-_HISTORY:]
        if len(self.returns) < _HISTORY:
            return
        slope = float(np.gradient(self.returns).mean())
        self.peak_rise = slope if slope > self.peak_rise else self.peak_rise * _PEAK_DECAY
        self.peak_fall = -slope if -slope > self.peak_fall else self.peak_fall * _PEAK_DECAY
        peak = self.peak_rise if slope > 0 else self.peak_fall
        self.gradient = max(-1.0, min(1.0, slope / peak)) if slope else 0.0
