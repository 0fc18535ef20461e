"""The stored steps of one buffer: their index, their payload, and the writes that join the two."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from storages.fields import Declaration, Field, as_ids
from storages.memory import budget
from storages.memory.copies import NOWHERE
from storages.memory.host import HostMemory
from storages.native import sum_tree
from storages.native.intrinsics import aligned
from storages.store import boundaries, index, items, ledger
from storages.store.envs import EnvShape
from storages.store.intake import REUSED_ARRAY, Doubt, Intake
from storages.store.ledger import Ledger, Spacing
from storages.store.payload import Payload
from storages.store.schema import Schema, reward_shape

# Hears of each change of the items: `id` for each that was born, and `~id` for each that died.
Follower = Callable[["Store", np.ndarray], None]

MAX_SLOTS = 2**31 - 2  # side entries are int32
_INDEX_BYTES_PER_SLOT = 30  # with the item bits and a priority tree
_CHUNK_CELLS = 1 << 16
_START, _END, _, _, _NUM_STEPS, _NUM_ADDED, _NUM_ENDED, _ = range(8)  # in a HEAD


class Location(NamedTuple):
    """Where steps lie in their trajectories. What is no stored step has an `env` of -1."""

    env: Any
    before: Any  # the stored steps of its trajectory before it
    after: Any
    ended: Any  # its trajectory is over


class Store:
    """A ring of steps that knows its episodes. It draws nothing, and is not thread-safe.

    Samplers and views may use its properties and the calls under "Reading". Ids are int64 arrays.
    """

    def __init__(
        self,
        size: int,
        envs: EnvShape,
        rules: int,
        spacing: Spacing,
        depths: Mapping[str, int],
        declared: Mapping[str, Declaration],
        memory: HostMemory,
    ) -> None:
        self.envs, self.declared, self.memory = envs, declared, memory
        self._rules, self._depths, self.stride = rules, depths, spacing.stride
        num_proc, frames = envs.num_proc, max(depths.values(), default=1)
        self.capacity, self.slots = size * num_proc, (size + frames) * num_proc
        self.reward_shape = reward_shape(declared)
        self._index_nbytes = self.slots * (_INDEX_BYTES_PER_SLOT + 4 * sum(self.reward_shape))
        budget.require_ram(self._index_nbytes)
        if self.slots > MAX_SLOTS:
            raise ValueError(f"capacity must be below {MAX_SLOTS:,}, got {self.capacity:,}")

        head, no_table = np.zeros(1, index.HEAD), np.zeros(0, np.int32)
        self.head = head[0]
        self.head["slots"] = self.slots
        cells = aligned((self.slots,), index.CELL)
        rewards = np.zeros((self.slots, *(self.reward_shape or [0])), np.float32)
        trajectories = np.zeros(1, index.TRAJECTORY)
        self.index = index.Index(
            num_proc, frames, head, cells, rewards, trajectories, *[no_table] * 2
        )
        bits = np.zeros(self.slots // 64 + 1, np.int64)
        self.items = items.Items(head, bits, sum_tree.new_tree(len(bits)))

        # A chunk never laps the ring, so its cells go to distinct places.
        self._chunk = min(self.capacity, max(num_proc, _CHUNK_CELLS))
        most_changes = 2 * self._chunk + (spacing.wait + spacing.burn_in + frames + 1) * num_proc
        tails, current = np.zeros(num_proc, boundaries.TAIL), np.zeros(num_proc, np.uint32)
        latest = np.full((frames, num_proc), NOWHERE)
        changes, scratch = np.empty((2, most_changes + 1), np.int64)
        self.ledger = Ledger(
            self.capacity, spacing, self.items, tails, current, latest, changes, scratch
        )
        self.payload: Payload | None = None  # the first row decides its fields
        self.doubts: Sequence[Doubt] = ()
        self._row: Intake | None = None
        self._narrowed: dict[int, Intake] = {}  # the same for `env_ids`, by their number
        # Python reads a number from a memoryview in a fifth of the time that an array takes.
        self._counters: Any = head.view(np.int64).data
        self._item_counts: Any = self.items.counts.data
        self._changes: Any = changes.data
        budget.track(self, Store._claim)

    @property
    def num_items(self) -> int:
        """How many transitions, or sequences, can be drawn."""
        return int(self._item_counts[sum_tree.ROOT])

    @property
    def num_steps(self) -> int:
        """How many transitions are stored."""
        return self._counters[_NUM_STEPS]

    @property
    def num_added(self) -> int:
        """How many transitions were ever added."""
        return self._counters[_NUM_ADDED]

    @property
    def span(self) -> range:
        """The ids that may be stored. All ids before its stop have been given out."""
        return range(self._counters[_START], self._counters[_END])

    @property
    def used_slots(self) -> int:
        """How many slots, from slot 0, were ever written."""
        return min(self.span.stop, self.slots)

    @property
    def is_in_step(self) -> bool:
        """Whether every row so far had all envs, so that an id is `row * num_proc + env`."""
        return not len(self.index.buckets)

    @property
    def nbytes(self) -> int:
        """The bytes of index and payload."""
        arrays = *self.index[2:], *self.items[1:]
        return sum(array.nbytes for array in arrays) + (self.payload.nbytes if self.payload else 0)

    def _claim(self) -> tuple[int, float]:
        """The RAM that it will take, and the share of it that it has."""
        payload = self.payload.nbytes if self.payload and self.memory.is_ram else 0
        return self._index_nbytes + payload, self.used_slots / self.slots

    # Reading

    def item_ids(self, ck: int | None = None) -> np.ndarray:
        """The ids of all items, or of the `ck` newest, oldest first."""
        ids = np.empty(self.num_items if ck is None else min(ck, self.num_items), np.int64)
        items.list_newest(self.items, ids)
        return ids

    def slots_with_items(self) -> np.ndarray:
        """Whether each slot that was ever written holds an item."""
        as_bytes = self.items.bits.view(np.uint8)
        return np.unpackbits(as_bytes, count=self.used_slots, bitorder="little").view(bool)

    def are_items(self, ids: np.ndarray) -> np.ndarray:
        """Whether each id can be drawn."""
        found = np.empty(np.shape(ids), bool)
        items.contains(self.items, _flat(ids), found.reshape(-1))
        return found

    def locate(self, ids: np.ndarray) -> Location:
        """Where each id lies in its trajectory."""
        found = np.zeros((len(Location._fields), *np.shape(ids)), np.int64)
        found[0] = -1
        index.locate(self.index, _flat(ids), found.reshape(len(found), np.size(ids)))
        return Location(found[0], found[1], found[2], found[3] != 0)

    def shift(self, ids: np.ndarray, offsets: Any) -> np.ndarray:
        """The ids that many steps on, within the stored trajectory, or -1 for what is no step."""
        ids, offsets = np.broadcast_arrays(ids, as_ids("offsets", offsets))
        index.shift(self.index, shifted := _flat(ids), _flat(offsets))
        return shifted.reshape(ids.shape)

    def rewards(self, ids: np.ndarray) -> np.ndarray:
        """The one-step reward of each id, or 0 for one that is no stored step."""
        rewards = self.index.rewards if self.reward_shape else self.index.cells["reward"]
        found = np.array(rewards[ids % self.slots])
        found[self.locate(ids).env < 0] = 0
        return found

    def check_items(self, ids: np.ndarray) -> None:
        """Raise for an id that cannot be drawn."""
        if len(absent := ids[~self.are_items(ids)]):
            raise ValueError(
                f"id {absent[0]} cannot be drawn: it is overwritten, not added yet, "
                "a reset row, or not the start of a complete sequence"
            )

    def check_given_out(self, ids: np.ndarray) -> None:
        """Raise for an id that no cell ever had."""
        end = self.span.stop
        if len(unknown := ids[(ids < 0) | (ids >= end)]):
            raise ValueError(f"idxs holds {unknown[0]}, but the ids so far are in [0, {end})")

    # Writing. A call that raises changes nothing, and one that is interrupted is finished first.

    def write(
        self,
        follower: Follower | None,
        num_rows: int | None,
        values: tuple[Any, ...],
        signals: list[Any],
        infos: Sequence[Any],
        env_ids: Any,
        valid: np.ndarray | None,
    ) -> None:
        """Store rows. With `num_rows=None` there is no time axis.

        `valid` says which cells are steps, in place of the autoreset mode.
        """
        if self.doubts and (reused := self.settle_doubts(follower)):
            raise ValueError(
                f"env {reused[0]} reuses its observation array, so its reset overwrote the "
                "final_obs of the last add. Let the env return a copy of its observation"
            )
        intake, rules = self._row, self._rules
        if intake is None or num_rows is not None or env_ids is not None:
            if not len(envs := self.envs.subset(env_ids)):
                return
            intake = self._intake(num_rows, envs, values, is_usual=env_ids is None)
        has_final_obs = self.envs.autoreset == "same_step" and valid is None
        doubts, rows = intake.fill(values, signals, infos if has_final_obs else None), intake.rows
        if valid is not None:
            rows.marks[~valid.ravel()] = boundaries.ABSENT
            rules &= ~boundaries.SKIP_RESET_ROWS
        strict = rules & ~boundaries.CUT_AT_GAPS
        fault, cell, num_begun = self._classify(rows, strict)
        if fault == boundaries.GAP:
            marks = intake.marks_without_reused(values)
            if marks is not None and self._classify(rows._replace(marks=marks), strict)[0] != fault:
                raise intake.error(REUSED_ARRAY, cell)
            fault, cell, num_begun = self._classify(rows, rules)
        if fault:
            raise intake.error(fault, cell)

        payload, width, count = intake.payload, len(rows.envs), len(rows.marks)
        self.memory.before_writing()
        is_out_of_step = width < self.envs.num_proc or len(self.index.buckets)
        if num_begun or is_out_of_step:
            self.reserve_trajectories(payload, num_begun + (width if is_out_of_step else 0))
        if payload.has_states:
            payload.states.reserve(2 * num_begun + count // self.stride + width)
        if is_out_of_step and self.is_in_step:
            self.fall_out_of_step()
        self.payload, self.doubts = payload, doubts
        free, chunk = (payload.first_obs.free, payload.states.free), self._chunk // width * width
        for start in range(0, count, chunk):
            span = start, min(start + chunk, count)
            self._change(ledger.commit, (rows, free, span), follower, intake)

    def cut(self, env_ids: Any, follower: Follower | None) -> None:
        """End the trajectories of envs that were reset."""
        envs = self.envs.subset(env_ids)
        self.settle_doubts(follower)
        self._change(ledger.cut, (envs, True), follower)

    def clear(self, follower: Follower | None) -> None:
        """Forget every step. The envs may go on, or be reset inside their episodes."""
        self.settle_doubts(follower)
        self._change(ledger.cut, (self.envs.subset(None), False), follower)
        while self.span:
            self._change(ledger.forget, (self._chunk,), follower)

    def settle_doubts(self, follower: Follower | None) -> list[int]:
        """Admit the steps that are held, and return the envs whose steps proved false."""
        reused = [int(doubt.env) for doubt in self.doubts if doubt.has_changed()]
        if self.doubts:
            self._change(ledger.cut, (np.array(reused, np.int64), True), follower)
            self._change(ledger.admit_held, (), follower)
            self.doubts = ()
        return reused

    def rewrite(self, name: str, ids: np.ndarray, values: Any) -> None:
        """Change the reward or an extra of the ids that are stored steps."""
        if self.payload is None:
            raise ValueError(f"{name!r} is not among the stored extras: nothing is stored yet")
        slots = _flat(ids)
        if not index.to_slots(self.index, slots):
            self.check_given_out(ids[ids != -1])
        if name != "reward" or self.payload.extra(name):
            return self.payload.rewrite(name, slots.reshape(ids.shape), values)
        rewards = Field(name, torch.float64, self.reward_shape).cast(values, ids.shape)
        rewards = rewards.reshape(-1, *self.reward_shape or [1])[slots != NOWHERE]
        if not (abs(rewards).sum(1) <= boundaries.MAX_REWARD).all():
            raise ValueError("reward must be finite in float32")
        index.set_rewards(self.index, slots[slots != NOWHERE], rewards)

    @property
    def returns(self) -> np.ndarray:
        """The number of episodes that ended since `collect_returns`, and their summed returns."""
        return np.array([self.head["num_ended"], self.head["ended_returns"]])

    @returns.setter
    def returns(self, count_and_sum: np.ndarray) -> None:
        self.head["num_ended"], self.head["ended_returns"] = count_and_sum

    def collect_returns(self) -> float | None:
        """The mean return of the episodes that ended since the last call, if any did."""
        if not (count := self._counters[_NUM_ENDED]):
            return None
        mean = self.head["ended_returns"] / count
        self.head["num_ended"] = self.head["ended_returns"] = 0
        return float(mean)

    def new_payload(self, schema: Schema) -> Payload:
        """Empty tables for steps of this schema."""
        return Payload(schema, self._depths, self.memory, self.slots, self.stride)

    def reserve_trajectories(self, payload: Payload, count: int) -> None:
        """Make sure that `count` more trajectories can begin."""
        payload.first_obs.reserve(count)
        if (missing := len(payload.first_obs.free) - len(self.index.trajectories)) > 0:
            grown = np.append(self.index.trajectories, np.zeros(missing, index.TRAJECTORY))
            self.index = self.index._replace(trajectories=grown)

    def fall_out_of_step(self) -> None:
        """Start the hash table that finds steps whose ids are not evenly spaced, in O(N)."""
        sizes = 1 << (self.slots - 1).bit_length(), self.slots
        budget.require_ram(4 * sum(sizes))
        buckets, chains = (np.zeros(size, np.int32) for size in sizes)
        index.register_all(hashed := self.index._replace(buckets=buckets, chains=chains))
        self.index = hashed

    def _intake(
        self, num_rows: int | None, envs: np.ndarray, values: Any, is_usual: bool
    ) -> Intake:
        width, batched = len(envs), self.envs.batched
        if num_rows is None and self.payload:
            self._row = row = self._row or Intake(self.payload, self.ledger.latest, self.envs)
            if is_usual or not batched:
                return row
            intake = self._narrowed.get(width) or self._narrowed.setdefault(
                width, row.narrowed(width)
            )
        else:
            shape = self.envs._replace(num_proc=width)
            lead, declared = shape.lead(num_rows), self.declared
            payload = self.payload or self.new_payload(Schema.infer(values, lead, declared))
            intake = Intake(payload, self.ledger.latest, shape, num_rows)
        intake.rows.envs[:], intake.rows.order[:] = envs, envs.argsort()
        return intake

    def _classify(self, rows: boundaries.Rows, rules: int) -> tuple[int, int, int]:
        return boundaries.classify(self.index, self.ledger.tails, self.ledger.current, rows, rules)

    def _change(
        self, kernel: Any, arguments: Any, follower: Follower | None, intake: Intake | None = None
    ) -> None:
        """Run a kernel of the ledger. Once it has run, not even Ctrl-C keeps the rest from it."""
        self._changes[0] = -1
        try:
            kernel(self.index, self.ledger, *arguments)
            self._finish(arguments, follower, intake)
        except BaseException:
            if self._changes[0] >= 0:
                self._finish(arguments, follower, intake)  # twice does no harm
            raise

    def _finish(self, arguments: Any, follower: Follower | None, intake: Intake | None) -> None:
        if intake:
            intake.scatter(*arguments[-1])
        if follower and (count := self._changes[0]):
            follower(self, self.ledger.changes[1 : count + 1])


def _flat(ids: Any) -> np.ndarray:
    """A copy that a kernel can take."""
    return as_ids("ids", ids).flatten()
