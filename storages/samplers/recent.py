"""Emphasizing recent experience (Wang and Ross, 2019): how far back another sampler may draw."""

from dataclasses import dataclass, field

from storages.samplers.schedules import ReturnTrend, Rising
from storages.store.store import Store

ERE_BATCHES = 1000  # eta is the window's decay for each batch, in a round of this many


@dataclass
class Recent:
    """Narrows batch k of K to the `ck = max(N * eta ** (1000 k / K), cmin)` newest items."""

    is_adaptive: bool
    counts_capacity: bool  # N is the capacity, and otherwise the number of items
    line: Rising = field(init=False)  # of eta, until an adaptive one takes over
    cmin: int = field(init=False)
    trend: ReturnTrend = field(default_factory=ReturnTrend)
    adapted_eta: float | None = None
    walk: int = 0

    def eta(self, store: Store) -> float:
        """The decay of the window, as its schedule has it now."""
        return self.adapted_eta or self.line.at(store.num_added)

    def ck(self, store: Store, k: int, num_batches: int) -> int:
        """The window of batch k of `num_batches`."""
        num_items, stride = store.num_items, store.stride  # limits in transitions count sequences
        base = max(num_items, store.capacity // stride) if self.counts_capacity else num_items
        narrowed = int(base * self.eta(store) ** (ERE_BATCHES * k / num_batches))
        return min(num_items, max(narrowed, self.cmin // stride, 1))

    def next_ck(self, store: Store, k: int, num_batches: int) -> int:
        """`ck` for a batch that is about to be drawn, once the schedule has moved on."""
        if self.is_adaptive and (mean_return := store.collect_returns()) is not None:
            self.add_return(mean_return)
        return self.ck(store, *self.place(k, num_batches))

    def place(self, k: int, num_batches: int) -> tuple[int, int]:
        """A batch's k and K. Single batches walk round k = 0..999 of K = 1000."""
        if num_batches != 1:
            return k, num_batches
        k, self.walk = self.walk, (self.walk + 1) % ERE_BATCHES
        return k, ERE_BATCHES

    def add_return(self, episode_return: float) -> None:
        """Eta is its start while returns rise fastest, and 1, which is uniform, as they fall."""
        self.trend.add(episode_return)
        if self.is_adaptive and self.trend.gradient is not None:
            self.adapted_eta = 1 - (1 - self.line.start) * (self.trend.gradient + 1) / 2
