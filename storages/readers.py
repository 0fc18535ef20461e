"""Turning ids into a batch: plan a window around each, then gather what the plan points at."""

from typing import Any

import numpy as np
import optree
import torch

from storages import windows
from storages.batch import Batch, RolloutBatch, SequenceBatch
from storages.blocks import Layout, outlet
from storages.copies import as_table
from storages.fields import Field
from storages.threads import threads_for
from storages.trajectories import Trajectories

_REWARD, _DISCOUNT = Field("reward", torch.float32), Field("discount", torch.float32)
_N_STEP, _WEIGHTS = Field("n_step", torch.int64), Field("per_weights", torch.float32)
_FLAG = Field("flag", torch.bool)


class Reader:
    """Gathers `[*lead, ...]` steps. It keeps its scratch arrays, so it serves one batch size."""

    def __init__(
        self,
        steps: Trajectories,
        gamma: float,
        lead: tuple[int, ...],
        device: torch.device,
        with_next_obs: bool,
    ) -> None:
        if steps.payload is None:
            raise ValueError("the buffer is empty: add a step first")
        self._steps, self._gamma = steps, gamma
        payload = self._payload = steps.payload
        schema = payload.schema
        nests = [schema.obs, schema.action, schema.extras] + [schema.obs] * with_next_obs
        self._nesting = optree.treespec_tuple([nest.spec for nest in nests], none_is_leaf=True)

        fields = [field for nest in nests for field in nest.fields]
        layout = Layout(fields, [lead] * len(fields))
        num_obs = len(schema.obs.fields)
        moves = payload.obs_moves(layout.spans, 1) + payload.step_moves(layout.spans[num_obs:])
        if with_next_obs:
            moves += payload.obs_moves(layout.spans[-num_obs:], 1 + payload.num_frames)
        self._gather = payload.memory.gatherer(layout, as_table(moves), device)
        num_refs = 1 + payload.num_frames * (1 + with_next_obs)
        self._refs = np.empty((num_refs, np.prod(lead)), np.int64)

    def read(self, ids: np.ndarray, weights: np.ndarray | float, ck: int) -> Any:
        """The batch of `ids`, which it takes over."""
        raise NotImplementedError

    def _gather_steps(self) -> Any:
        payload = self._payload
        leaves = self._gather(payload.records, payload.first_obs.table, self._refs)
        return self._nesting.unflatten(leaves)


class TransitionReader(Reader):
    """Reads n-step transitions. A hole reads as zeros."""

    def __init__(
        self, steps: Trajectories, gamma: float, count: int, device: torch.device, n_step: int
    ) -> None:
        super().__init__(steps, gamma, (count,), device, with_next_obs=True)
        self._geometry = steps.geometry._replace(n_step=n_step)
        fields = [_REWARD, _N_STEP, _FLAG, _DISCOUNT, _WEIGHTS]
        self._plans = outlet(Layout(fields, [(count,)] * len(fields)), device)

    def read(self, ids: np.ndarray, weights: np.ndarray | float, ck: int) -> Batch:
        steps, plan = self._steps, self._plans.lend()
        plan.arrays[-1][...] = weights
        windows.plan_transitions(
            threads_for(len(ids)), self._geometry, self._gamma, steps.cursor.end, steps.cells, ids,
            self._refs, plan.arrays,
        )  # fmt: skip
        obs, action, extras, next_obs = self._gather_steps()
        sums, steps_taken, stops, discounts, importance = self._plans.deliver(plan)
        idxs = torch.from_numpy(ids)
        return Batch(
            obs, action, extras, next_obs, sums, steps_taken, stops, discounts, importance, idxs, ck
        )


class RolloutReader(Reader):
    """Reads single steps, beside the four estimates that a rollout keeps of each."""

    def __init__(self, steps: Trajectories, count: int, device: torch.device) -> None:
        super().__init__(steps, 0.0, (count,), device, with_next_obs=False)
        self._estimates = outlet(
            Layout([Field("estimate", torch.float32)] * 4, [(count,)] * 4), device
        )

    def read_with(self, ids: np.ndarray, estimates: np.ndarray) -> RolloutBatch:
        """The batch of `ids`, whose `[B, 4]` estimates are in the order of its fields."""
        block = self._estimates.lend()
        for target, column in zip(block.arrays, estimates.T):
            target[...] = column
        windows.plan_steps(self._steps.geometry, self._steps.cells, ids, self._refs)
        values: Any = *self._gather_steps(), *self._estimates.deliver(block), torch.from_numpy(ids)
        return RolloutBatch(*values)


class SequenceReader(Reader):
    """Reads padded, time-major sequences with their recurrent states."""

    def __init__(self, steps: Trajectories, gamma: float, count: int, device: torch.device) -> None:
        g = steps.geometry
        rows, learning = (g.burn_in + g.length + g.n_step, count), (g.length, count)
        super().__init__(steps, gamma, rows, device, with_next_obs=False)
        fields = [_REWARD, _FLAG, _FLAG, _FLAG, _REWARD, _DISCOUNT, _N_STEP, _WEIGHTS]
        self._plans = outlet(Layout(fields, [*[rows] * 3, *[learning] * 4, (count,)]), device)

        payload, state = self._payload, self._payload.schema.state
        layout = Layout(state.fields, [(count,)] * len(state.fields))
        moves = as_table(payload.state_moves(layout.spans, 0))
        self._gather_state = payload.memory.gatherer(layout, moves, device)
        self._extents = np.empty((3, count), np.int64)
        self._state_refs = np.empty((1, count), np.int64)

    def read(self, ids: np.ndarray, weights: np.ndarray | float, ck: int) -> SequenceBatch:
        steps, payload, plan = self._steps, self._payload, self._plans.lend()
        plan.arrays[-1][...] = weights
        windows.plan_sequences(
            threads_for(self._refs.shape[1]), steps.geometry, self._gamma, steps.cursor.end,
            steps.cells, ids, self._refs, self._state_refs, self._extents, plan.arrays,
        )  # fmt: skip
        state = None
        if payload.has_states:
            table = payload.states.table
            leaves = self._gather_state(table, table, self._state_refs)
            state = payload.schema.state.spec.unflatten(leaves)
        idxs = torch.from_numpy(ids)
        values: Any = *self._gather_steps(), state, *self._plans.deliver(plan), idxs, ck
        return SequenceBatch(*values)
