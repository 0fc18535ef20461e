"""Filling a buffer from a Minari dataset, and writing its episodes out as one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

import minari
import numpy as np
import optree
from minari.data_collector import EpisodeBuffer

from storages.checkpoint import FilePath
from storages.fields import as_numpy
from storages.steps import StepBuffer

Rows = dict[str, Any]
Item = TypeVar("Item")

_GROUP_BYTES = 128 << 20  # of episodes that are held at once
_READ_CELLS = 4096


@runtime_checkable
class Adapter(Protocol):
    """A buffer that keeps steps in another library's form, as `SB3Buffer` does."""

    @property
    def buffer(self) -> StepBuffer:
        """The relive buffer inside."""

    def extend_recorded(self, **rows: Any) -> None:
        """Its `extend`, for steps as the envs saw them."""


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
    buffer: StepBuffer | Adapter,
    source: minari.MinariDataset | FilePath,
    edit: Callable[[Rows], Rows] | None = None,
) -> int:
    """Add every episode of a dataset, and return the number of steps. Beta and eta stay put.

    Raises, and changes nothing, if they cannot all be kept. `edit` may change or add to the
    `[time, num_proc, ...]` arguments of each `extend`.
    """
    extend: Callable[..., None]
    if isinstance(buffer, StepBuffer):
        extend = buffer.extend
    elif isinstance(buffer, Adapter):
        extend, buffer = buffer.extend_recorded, buffer.buffer
    else:
        raise ValueError(f"fill needs a relive buffer or an SB3Buffer, got {type(buffer)}")
    dataset = open_dataset(source)
    with _schedules_held(buffer):
        for rows, valid in _laid_out(dataset, buffer):
            rows = edit(rows) if edit else rows
            _refuse_text(rows)
            if not buffer.settings["batched"]:
                rows = _only_env(rows)
            buffer.cut()
            extend(**rows, valid=valid)
            buffer.cut()
    return dataset.total_steps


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
    for group in _groups(episodes, _obs_nbytes, at_least=1):
        dataset.update_dataset_from_buffer(group)
    return dataset


@contextmanager
def _schedules_held(buffer: Any) -> Iterator[None]:
    """Schedules count added steps, but recorded ones are no progress of the learner's."""
    names = ["beta", "eta"] if getattr(buffer, "alpha", 0) else ["eta"]
    before = {name: getattr(buffer, name) for name in names if hasattr(buffer, name)}
    try:
        yield
    finally:
        for name, value in before.items():
            if getattr(buffer, name) != value:
                buffer.update_storage_parameter(name, value)


def _only_env(rows: Any) -> Any:
    return optree.tree_map(lambda leaf: leaf[:, 0], rows)


def _refuse_text(rows: Any) -> None:
    paths, leaves, _ = optree.tree_flatten_with_path(rows)
    for (root, *keys), leaf in zip(paths, leaves):
        if root != "next_obs" and isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SU":
            place = "".join(f"[{key!r}]" for key in keys)
            roots = ["obs", "next_obs"] if root == "obs" else [root]
            raise ValueError(
                f"{'.'.join(map(str, [root, *keys]))} is text, but a buffer holds only numbers. "
                "Give fill an edit= function that drops or encodes "
                + " and ".join(f"rows[{name!r}]{place}" for name in roots)
            )


def _groups(
    items: Iterable[Item], nbytes_of: Callable[[Item], int], at_least: int
) -> Iterator[list[Item]]:
    group, nbytes = [], 0
    for item in items:
        group.append(item)
        nbytes += nbytes_of(item)
        if nbytes >= _GROUP_BYTES and len(group) >= at_least:
            yield group
            group, nbytes = [], 0
    if group:
        yield group


def _obs_nbytes(episode: Any) -> int:
    return sum(leaf.nbytes for leaf in optree.tree_leaves(_as_arrays(episode.observations)))


def _as_arrays(nest: Any) -> Any:
    """Minari gives text as a list, which would count as a nest."""
    return optree.tree_map(np.asarray, nest, is_leaf=lambda value: isinstance(value, list))


def _steps(episode: Any) -> Any:
    observations = _as_arrays(episode.observations)
    truncated = np.array(episode.truncations, bool)
    truncated[-1:] |= ~np.array(episode.terminations[-1:], bool)  # a recording that just stops
    return {
        "obs": optree.tree_map(lambda leaf: leaf[:-1], observations),
        "action": _as_arrays(episode.actions),
        "next_obs": optree.tree_map(lambda leaf: leaf[1:], observations),
        "reward": episode.rewards,
        "terminated": episode.terminations,
        "truncated": truncated,
    }


def _laid_out(
    dataset: minari.MinariDataset, buffer: StepBuffer
) -> Iterator[tuple[Any, np.ndarray]]:
    """Blocks of rows in which each episode lies whole in one column, and their valid cells."""
    if not len(dataset):
        return
    about = dataset.storage.get_episode_metadata(dataset.episode_indices)
    lengths = [int(episode["total_steps"]) for episode in about]
    step_nbytes = _obs_nbytes(dataset[0]) // (lengths[0] + 1)
    groups = _groups(lengths, lambda length: length * step_nbytes, at_least=buffer.num_proc)
    blocks = [_Block(group, buffer.num_proc) for group in groups]
    if (num_rows := sum(block.num_rows for block in blocks)) > buffer.size:
        raise ValueError(
            f"the dataset's {dataset.total_steps:,} steps need a capacity of "
            f"{num_rows * buffer.num_proc:,} with num_proc={buffer.num_proc}, but the buffer has "
            f"{buffer.capacity:,}; raise it, or choose fewer with dataset.filter_episodes"
        )
    episodes = map(_steps, dataset.iterate_episodes())
    for block in blocks:
        steps = [next(episodes) for _ in block.places]
        valid = block.pack(*(np.ones(len(episode["reward"]), bool) for episode in steps))
        yield optree.tree_map(block.pack, *steps), valid


class _Block:
    """Episodes of these lengths side by side, each under the shortest column so far."""

    def __init__(self, lengths: list[int], num_proc: int) -> None:
        heights = np.zeros(num_proc, int)
        self.places = []
        for length in lengths:
            env = heights.argmin()
            self.places.append((slice(heights[env], heights[env] + length), env))
            heights[env] += length
        self.num_rows, self._num_proc = int(heights.max()), num_proc

    def pack(self, *leaves: np.ndarray) -> np.ndarray:
        """One leaf of each episode, as `[time, num_proc, ...]`. The rest is zeros."""
        shape = self.num_rows, self._num_proc, *leaves[0].shape[1:]
        packed = np.zeros(shape, np.result_type(*leaves))
        for place, leaf in zip(self.places, leaves):
            packed[place] = leaf
        return packed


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
