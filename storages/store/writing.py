"""All that changes a store. A call that raises changes nothing, and Ctrl-C tears none."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from storages.fields import Field
from storages.memory import budget
from storages.memory.copies import NOWHERE
from storages.store import boundaries, index, ledger
from storages.store.intake import REUSED_ARRAY, Doubt, Intake
from storages.store.payload import Payload
from storages.store.schema import Schema
from storages.store.store import Store, flat_copy

# Hears of each change of the items: `id` for each that was born, and `~id` for each that died.
Follower = Callable[[Store, np.ndarray], None]


class WritableStore(Store):
    """The side of a store that its buffer sees. `rules` are those of `boundaries.classify`."""

    def __init__(self, rules: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rules = rules
        self._changes: Any = self.ledger.changes.data
        self.doubts: Sequence[Doubt] = ()
        self.after_doubts: Callable[[], None] | None = None  # called once, when they are settled
        self._row: Intake | None = None
        self._narrowed: dict[int, Intake] = {}  # the same for `env_ids`, by their number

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
            self.doubts, after_doubts, self.after_doubts = (), self.after_doubts, None
            if after_doubts:
                after_doubts()
        return reused

    def set_aside(self, follower: Follower | None) -> Callable[[], None]:
        """Cut, for steps from elsewhere. The call that it returns lets the envs go on."""
        self.settle_doubts(follower)
        tails, returns = self.ledger.tails.copy(), self.returns
        tails["flags"] &= index.ENDED  # a reset row that is due stays so
        self.cut(None, follower)

        def resume() -> None:
            self.cut(None, follower)
            self.ledger.tails[:], self.returns = tails, returns

        return resume

    def mark_placeholders(self, ids: np.ndarray) -> None:
        """Note that these recorded steps came with no final observation."""
        self.index.cells["flags"][ids[ids >= self.span.start] % self.slots] |= index.PLACEHOLDER

    def rewrite(self, name: str, ids: np.ndarray, values: Any) -> None:
        """Change the reward or an extra of the ids that are stored steps."""
        if self.payload is None:
            raise ValueError(f"{name!r} is not among the stored extras: nothing is stored yet")
        slots = flat_copy(ids)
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
