"""Every call is compiled, donates its state and is waited for."""

from typing import Any

import flashbax as fbx
import jax
import numpy as np

from benchmarks.contestants import Calls
from benchmarks.workloads import Workload, endless, episode, errors

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)  # faster for calls that are waited for


def _full(workload: Workload, rows: int, count: int, period: int, prioritized: bool) -> Any:
    """A trajectory buffer. Its flat buffer is one with 2 rows and a period of 1."""
    make = fbx.make_prioritised_trajectory_buffer if prioritized else fbx.make_trajectory_buffer
    buffer = make(workload.envs, count, rows, period, rows, max_length_time_axis=workload.rows)
    steps = episode(workload).map(lambda leaf: leaf.swapaxes(0, 1)).columns(with_next_obs=False)
    state = buffer.init({name: leaf[0, 0] for name, leaf in steps.items()})
    extend = jax.jit(buffer.add, donate_argnums=0)
    for _ in range(workload.num_episodes):
        for half in np.array_split(np.arange(workload.episode_length), 2):
            state = extend(state, {name: leaf[:, half] for name, leaf in steps.items()})
    return buffer, state


def _sampling(buffer: Any, state: Any, reported: Any = None) -> Calls:
    key = jax.random.PRNGKey(0)

    @jax.jit
    def draw(state: Any, key: Any) -> Any:
        key, used = jax.random.split(key)
        batch = buffer.sample(state, used)
        return key, batch

    update = reported is not None and jax.jit(buffer.set_priorities, donate_argnums=0)

    def call() -> None:
        nonlocal key, state
        key, batch = draw(state, key)
        if update:
            state = update(state, batch.indices, reported)
            state.current_index.block_until_ready()
        key.block_until_ready()

    return {"": call}


def sample(workload: Workload, batch_size: int) -> Calls:
    return _sampling(*_full(workload, 2, batch_size, 1, False))


def per_sample(workload: Workload, batch_size: int) -> Calls:
    return _sampling(*_full(workload, 2, batch_size, 1, True), jax.device_put(errors(batch_size)))


def sequence_sample(workload: Workload, count: int, rows: int) -> Calls:
    return _sampling(*_full(workload, rows, count, rows // 3, False))


def per_sequence_sample(workload: Workload, count: int, rows: int) -> Calls:
    return _sampling(*_full(workload, rows, count, rows // 3, True), jax.device_put(errors(count)))


def _adding(workload: Workload, prioritized: bool) -> Calls:
    buffer, state = _full(workload, 2, 1, 1, prioritized)
    rows = endless(workload, lambda r: r.map(lambda x: x[:, None]).columns(with_next_obs=False))
    add_row = jax.jit(buffer.add, donate_argnums=0)

    def call() -> None:
        nonlocal state
        row = next(rows)
        state = add_row(state, jax.tree.map(np.asarray, row) if workload.torch_inputs else row)
        state.current_index.block_until_ready()

    return {"": call}


def extend(workload: Workload) -> Calls:
    buffer, state = _full(workload, 2, 1, 1, False)
    steps = episode(workload).map(lambda leaf: leaf.swapaxes(0, 1).copy())
    columns, add_rows = steps.columns(with_next_obs=False), jax.jit(buffer.add, donate_argnums=0)

    def call() -> None:
        nonlocal state
        state = add_rows(state, columns)
        state.current_index.block_until_ready()

    return {"": call}


def add(workload: Workload) -> Calls:
    return _adding(workload, prioritized=False)


def per_add(workload: Workload) -> Calls:
    return _adding(workload, prioritized=True)
