"""One writer's steps, in an ordinary buffer of their own, so that no other's can join them."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import storages
from storages import checks
from storages.distributed.messages import Chunk, Position
from storages.distributed.rows import arguments_of
from storages.replay import Factory, ReplayBuffer
from storages.store.envs import describe

_SHARED_OUT = ("cmin", "anneal_steps")  # counts of transitions, as the capacity is
_FIXED = ("size", "num_proc", "autoreset", "n_step", "gamma", "sequences", "frame_stack")


@dataclass(frozen=True)
class Recipe:
    """How to build each of `num_lanes` buffers that together equal a factory's one."""

    kind: type[ReplayBuffer]
    options: dict[str, Any]
    num_lanes: int

    @classmethod
    def of(cls, factory: Any, actor: Any, algorithm: Any, envs: Any, num_lanes: int) -> "Recipe":
        """The recipe for a factory from `create_factory`. It holds nothing of the trainer."""
        if not isinstance(factory, Factory):
            raise ValueError(f"factory must come from a buffer's create_factory, got {factory!r}")
        options = factory.options_for("cpu", actor, algorithm, envs) | {"device": "cpu"}
        shape = describe(options["envs"], options.get("num_proc"), options.get("autoreset"))
        recipe = cls(factory.buffer_class, options | {"envs": shape}, num_lanes)
        for name, value in {"capacity": factory.capacity, "size": options.get("size")}.items():
            recipe.options[name] = recipe.lane_value(name, value)
        settings = recipe.model().settings
        recipe.options.update(
            {n: recipe.lane_value(n, settings[n]) for n in _SHARED_OUT if n in settings}
        )
        return recipe

    def lane_value(self, name: str, value: Any) -> Any:
        """A lane's part of a setting of the whole buffer."""
        if value is None or name not in ("capacity", "size", *_SHARED_OUT):
            return value
        return -(-checks.integer(name, value) // self.num_lanes)

    def model(self) -> ReplayBuffer:
        """An empty lane in RAM, which checks and reports settings."""
        return self._buffer(storage_device="cpu", scratch_dir=None)

    def build(self, lane: int) -> ReplayBuffer:
        """The empty buffer of a lane."""
        seed = self.options.get("seed")
        return self._buffer(seed=None if seed is None else seed * self.num_lanes + lane)

    def _buffer(self, **changes: Any) -> ReplayBuffer:
        return self.kind(**self.options | changes)

    def load(self, path: Path) -> ReplayBuffer:
        """A saved lane, which must have been built from this recipe."""
        placement = {
            n: self.options[n] for n in ("storage_device", "scratch_dir") if n in self.options
        }
        buffer, model = storages.load(path, **placement), self.model()
        saved, wanted = buffer.settings, model.settings
        unlike = [name for name in _FIXED if saved[name] != wanted[name]]
        if unlike or saved.keys() != wanted.keys():
            raise ValueError(
                f"{path} was saved by a buffer of another {', '.join(unlike) or 'class'}, or with "
                "another number of writers; use a new checkpoint_dir"
            )
        return buffer


class Lane:
    """Stores each chunk once and in order, and cuts the trajectories where any is missing."""

    def __init__(self, recipe: Recipe, index: int, folder: Path | None) -> None:
        self._folder = folder and folder / f"lane-{index}"
        self._position = max(self._saved(), default=Position())
        if self._position == Position():
            self.buffer = recipe.build(index)
        else:
            self.buffer = recipe.load(self._path(self._position))
            self.buffer.cut()
        self._is_open = False  # whether the chunk after `_position` continues what is stored

    def open(self) -> Position:
        """Start a new writer's session, which ends the last one's."""
        self.buffer.cut()
        self._position = Position(self._position.session + 1, secrets.randbits(32))
        return self._position

    def write(self, chunk: Chunk) -> int:
        """Store a chunk unless it was stored before, and return the number of its transitions."""
        if chunk.position[:2] < self._position[:2]:
            raise ValueError(
                f"a newer writer {chunk.lane} has taken over; each needs its own index"
            )
        if chunk.position <= self._position:
            return 0
        if not self._is_open or chunk.position != self._position.following():
            self.buffer.rejoin(chunk.resetting)
        before = self.buffer.num_added
        try:
            self.buffer.extend(**arguments_of(chunk.rows))
        except ValueError as error:
            self.buffer.cut()
            self._is_open = False
            rows = len(chunk.rows["reward"])
            raise ValueError(f"a chunk of {rows} earlier rows was refused: {error}") from None
        self._position, self._is_open = chunk.position, True
        if chunk.then_cut:
            self.buffer.cut()
        return self.buffer.num_added - before

    def save(self) -> None:
        """The file's name holds the position, so one atomic write replaces both."""
        if self._position == Position():
            return
        path = self._path(self._position)
        self.buffer.save(path)
        for other in set(path.parent.glob("*-*-*.relive*")) - {path}:  # partial files too
            other.unlink()

    def _saved(self) -> list[Position]:
        paths = self._folder.glob("[0-9]*-[0-9]*-[0-9]*.relive") if self._folder else ()
        return [Position(*map(int, path.stem.split("-"))) for path in paths]

    def _path(self, position: Position) -> Path:
        assert self._folder
        return self._folder / f"{'-'.join(map(str, position))}.relive"
