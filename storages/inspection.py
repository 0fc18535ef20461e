"""What a saved buffer holds, without loading its payload."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from storages import checkpoint, saving
from storages.checkpoint import FilePath
from storages.per import PERBuffer
from storages.replay import ReplayBuffer
from storages.schedules import ERE_BATCHES


@dataclass
class Summary:
    """Facts under their headings. `buffer` has the saved index and priorities, but no payload."""

    sections: dict[str, dict[str, Any]]
    buffer: Any = None

    def __str__(self) -> str:
        lines = []
        for heading, facts in self.sections.items():
            width = max(map(len, facts), default=0)
            lines += [heading, *(f"  {name:{width}}  {value}" for name, value in facts.items())]
        # Names come from the file, and must not reach a terminal as control codes.
        return "\n".join(line if line.isprintable() else ascii(line)[1:-1] for line in lines)


def summarize(path: FilePath) -> Summary:
    """Verify a saved buffer, and describe it."""
    with Path(path).expanduser().open("rb") as file, checkpoint.reading(file, path) as archive:
        sizes, header = archive.verify(), archive.header
        steps = header["steps"]
        fields = [field for _, nest in steps["schema"].values() for field in nest]
        steps["schema"] = {}
        buffer = saving.rebuild(archive, saving.check_placement("cpu", "cpu", None))
        fill = {"transitions": f"{len(buffer):,} of {buffer.capacity:,}"}
        fill["rows"] = f"{buffer.num_rows:,} of {buffer.size:,}"
        if isinstance(buffer, ReplayBuffer):
            fill["items to draw"] = f"{buffer.num_items:,}"
        memory = {name.removesuffix(".npy"): size for name, size in sizes.items()}
        sections = {
            f"{header['class']}, format version {header['version']}": header["settings"],
            "fields": {name: f"{dtype} {tuple(shape)}" for name, dtype, shape in fields},
            "fill": fill,
            "memory in use": _with_total(memory),
        }
    return Summary(sections, buffer)


def _with_total(sizes: dict[str, int]) -> dict[str, str]:
    return {name: f"{n:,} bytes" for name, n in (sizes | {"total": sum(sizes.values())}).items()}


def draw_chances(buffer: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each item's age in rows, priority, and chance in one draw over a round of ERE's windows."""
    if not isinstance(buffer, ReplayBuffer) or not buffer.can_sample:
        raise ValueError("only a replay buffer with items to draw has chances to plot")
    ids = buffer.item_ids().numpy()[::-1].copy()
    priorities = masses = np.ones(len(ids))
    if isinstance(buffer, PERBuffer):
        priorities = buffer.priorities(ids).numpy()
        masses = priorities**buffer.alpha
    oldest_drawn = np.array([buffer.window(k, ERE_BATCHES) for k in range(ERE_BATCHES)]) - 1
    per_mass = np.bincount(oldest_drawn, 1 / masses.cumsum()[oldest_drawn], len(ids))
    chances = masses * per_mass[::-1].cumsum()[::-1] / ERE_BATCHES
    rows = ids // buffer.num_proc
    return rows[0] - rows, priorities, chances
