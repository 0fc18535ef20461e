"""Episodes that are being stored step by step, and stay in RAM until they end."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

Values = dict[str, np.ndarray]


@dataclass
class Draft:
    """`count` open episodes, side by side. Every value has them as its first axis."""

    count: int
    in_block: bool = False
    steps: list[Values] = field(default_factory=list)
    meta: Values = field(default_factory=dict)

    def episodes(self, defaults: Mapping[str, np.ndarray]) -> list[Values]:
        """Each episode's `[time, ...]` fields and meta fields. Without a step there is none."""
        names = {name for step in self.steps for name in step}
        blank = {name: np.stack([defaults[name]] * self.count) for name in names}
        timed = {n: np.stack([step.get(n, blank[n]) for step in self.steps], 1) for n in names}
        return [
            {name: value[index] for name, value in (timed | self.meta).items()}
            for index in range(self.count if self.steps else 0)
        ]
