"""Starting a run from demonstrations."""

from typing import Any

import numpy as np
import optree

from algos.envs import is_atari
from algos.networks import Policy


def prefill(buffer: Any, settings: Any, envs: Any, actor: Policy) -> None:
    """Add the Minari dataset that the settings name, as the collector would have added it."""
    try:
        import storages.adapters.minari as minari
    except ImportError as error:
        raise ValueError(f"--prefill needs the 'minari' extra ({error})") from None
    dataset = minari.open_dataset(settings.prefill)
    for name in "observation", "action":
        ours, theirs = getattr(envs, f"single_{name}_space"), getattr(dataset, f"{name}_space")
        if ours != theirs:
            raise ValueError(f"{settings.prefill} has the {name}s {theirs}, but the env has {ours}")

    def as_collected(rows: dict[str, Any]) -> dict[str, Any]:
        if is_atari(settings.env):
            rows["reward"] = np.sign(rows["reward"])
        # No state was recorded, so the burn-in starts from a blank one.
        state: Any = actor.initial_state(1)
        if state is not None:
            count = len(rows["reward"])
            rows["state"] = optree.tree_map(lambda part: part.expand(count, -1, -1), state)
        return rows

    minari.fill(buffer, dataset, as_collected)
