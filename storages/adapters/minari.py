"""Filling a buffer from a Minari dataset, and writing its episodes out as one."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import minari
import numpy as np
import optree
from minari.data_collector import EpisodeBuffer

from storages.checkpoint import FilePath
from storages.fields import as_numpy
from storages.steps import StepBuffer

Rows = dict[str, Any]

_GROUP_BYTES = 128 << 20  # of episodes that are held at once
_READ_CELLS = 4096


def open_dataset(source: Any) -> minari.MinariDataset:
    """A dataset, from itself, its folder or the id of a local one. Nothing is downloaded."""
    if isinstance(source, minari.MinariDataset):
        return source
    folder = Path(source).expanduser()
    for data in folder / "data", folder:
        if (data / "metadata.json").is_file():
            return minari.MinariDataset(data)
    try:
        return minari.load_dataset(str(source))
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{source} is neither a Minari dataset's folder nor the id of a local one; "
            "`minari download ID` fetches one"
        ) from None


def fill(
    buffer: StepBuffer,
    source: minari.MinariDataset | FilePath,
    edit: Callable[[Rows], Rows] | None = None,
) -> None:
    """Add every episode of a dataset, each whole in one env's column.

    `edit` may change or add to the `[time, num_proc, ...]` arguments of each `extend`.
    """
    buffer.cut()
    for group in _groups(open_dataset(source).iterate_episodes(), buffer.num_proc):
        rows = _side_by_side([_steps(episode) for episode in group], buffer.num_proc)
        valid = rows.pop("valid")
        if edit:
            rows = edit(rows)
        if not buffer.settings["batched"]:
            rows = optree.tree_map(lambda leaf: leaf[:, 0], rows)
        buffer.extend(**rows, valid=valid)
        buffer.cut()


def to_dataset(buffer: StepBuffer, dataset_id: str, env: Any = None, **about: Any) -> Any:
    """Make a local dataset of the episodes that the buffer holds from start to end.

    Give a single `env`, or `observation_space` and `action_space`. Other arguments go to
    `minari.create_dataset_from_buffers`. Add nothing to the buffer meanwhile.
    """
    episodes = _finished_episodes(buffer) if buffer.num_rows else iter(())
    if (first := next(episodes, None)) is None:
        raise ValueError("the buffer holds no finished episode")
    about.setdefault("jpeg_encoding", False)  # Minari's default would blur images
    dataset = minari.create_dataset_from_buffers(dataset_id, [first], env, **about)
    for group in _groups(episodes, 1):
        dataset.update_dataset_from_buffer(group)
    return dataset


def _groups(episodes: Iterable[Any], at_least: int) -> Iterator[list[Any]]:
    group, nbytes = [], 0
    for episode in episodes:
        group.append(episode)
        nbytes += sum(np.asarray(leaf).nbytes for leaf in optree.tree_leaves(episode.observations))
        if nbytes >= _GROUP_BYTES and len(group) >= at_least:
            yield group
            group, nbytes = [], 0
    if group:
        yield group


def _steps(episode: Any) -> Any:
    truncated = np.array(episode.truncations, bool)
    truncated[-1:] |= ~np.array(episode.terminations[-1:], bool)  # a recording that just stops
    return {
        "obs": optree.tree_map(lambda leaf: leaf[:-1], episode.observations),
        "action": episode.actions,
        "next_obs": optree.tree_map(lambda leaf: leaf[1:], episode.observations),
        "reward": episode.rewards,
        "terminated": episode.terminations,
        "truncated": truncated,
        "valid": np.ones(len(truncated), bool),
    }


def _side_by_side(episodes: list[Any], num_proc: int) -> Any:
    """Put each episode under the shortest column so far. The rest is zeros, and not valid."""
    heights, places = np.zeros(num_proc, int), []
    for episode in episodes:
        env = heights.argmin()
        places.append((slice(heights[env], heights[env] + len(episode["reward"])), env))
        heights[env] += len(episode["reward"])

    def pack(*leaves: np.ndarray) -> np.ndarray:
        packed = np.zeros((heights.max(), num_proc, *leaves[0].shape[1:]), np.result_type(*leaves))
        for place, leaf in zip(places, leaves):
            packed[place] = leaf
        return packed

    return optree.tree_map(pack, *episodes)


def _finished_episodes(buffer: StepBuffer) -> Iterator[EpisodeBuffer]:
    running: dict[int, list[Any]] = {}  # by env: the pieces of an episode whose start was seen
    step = max(1, _READ_CELLS // buffer.num_proc)
    for first_row in range(0, buffer.num_rows, step):
        taken: Any = buffer.take(slice(first_row, first_row + step))
        rows: Any = optree.tree_map(lambda leaf: as_numpy("a column", leaf), taken)
        ended = rows["terminated"] | rows["truncated"]
        for env in range(buffer.num_proc):
            edges = {0, len(ended), *np.flatnonzero(rows["first"][:, env] | ~rows["valid"][:, env])}
            for start, stop in pairwise(sorted(edges)):
                piece = _column_piece(rows, slice(start, stop), env)
                if piece["first"][0]:
                    running[env] = []
                if env in running and piece["valid"][0]:
                    running[env].append(piece)
                    if ended[stop - 1, env]:
                        yield _episode(running.pop(env))


def _column_piece(rows: Any, span: slice, env: int) -> Any:
    return optree.tree_map(lambda leaf: leaf[span, env].copy(), rows)


def _episode(pieces: list[Any]) -> EpisodeBuffer:
    steps: Any = optree.tree_map(lambda *leaves: np.concatenate(leaves), *pieces)
    observations: Any = optree.tree_map(
        lambda obs, following: np.concatenate([obs, following[-1:]]),
        steps["obs"],
        steps["next_obs"],
    )
    return EpisodeBuffer(
        observations=observations,
        actions=steps["action"],
        rewards=steps["reward"],
        terminations=steps["terminated"],
        truncations=steps["truncated"],
    )
