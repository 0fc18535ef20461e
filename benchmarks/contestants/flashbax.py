"""Every call is compiled, donates its state and is waited for."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import flashbax as fbx
import jax
import jax.numpy as jnp
import numpy as np
from flashbax.buffers.mixer import make_mixer

from benchmarks.contestants import Calls
from benchmarks.workloads import LATENT, Workload, endless, episode, errors, latents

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


def _drawing(buffer: Any) -> Any:
    @jax.jit
    def draw(state: Any, key: Any) -> Any:
        key, used = jax.random.split(key)
        batch = buffer.sample(state, used)
        return key, batch

    return draw


def _sampling(buffer: Any, state: Any, reported: Any = None) -> Calls:
    key, draw = jax.random.PRNGKey(0), _drawing(buffer)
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


def window_sample(workload: Workload, count: int, length: int) -> Calls:
    """Its windows run on across episodes, whatever was asked: it knows of no ends."""
    return _sampling(*_full(workload, length + 1, count, 1, False))


cross_sample = window_sample


def chunk_sample(workload: Workload, count: int, length: int) -> Calls:
    buffer, state = _full(workload, length + 1, count, 1, False)

    def with_two_obs(state: Any, key: Any) -> Any:
        rows = buffer.sample(state, key).experience
        return rows | {"obs": rows["obs"][:, ::length]}

    return {
        "every obs": _sampling(buffer, state)[""],
        "two obs": _sampling(SimpleNamespace(sample=with_two_obs), state)[""],
    }


def write_back_sample(workload: Workload, count: int, length: int) -> Calls:
    """A uniform batch has no indices, so each step also stores its own place."""
    buffer, state = _full(workload, length + 1, count, 1, False)
    lead = workload.envs, workload.rows
    extras = {
        "latent": jnp.zeros((*lead, LATENT)),
        "place": jnp.arange(np.prod(lead)).reshape(lead),
    }
    state = state.replace(experience=state.experience | extras)
    key, values = jax.random.PRNGKey(0), jax.device_put(latents(count, length + 1))
    draw = _drawing(buffer)

    @partial(jax.jit, donate_argnums=0)
    def write(stored: Any, places: Any, values: Any) -> Any:
        return stored.at[jnp.divmod(places, workload.rows)].set(values)

    def call() -> None:
        nonlocal key
        key, batch = draw(state, key)
        stored = write(state.experience["latent"], batch.experience["place"], values)
        state.experience["latent"] = stored.block_until_ready()

    return {"": call}


def mixture_sample(workload: Workload, batch_size: int) -> Calls:
    buffers, states = zip(*(_full(workload, 2, batch_size // 2, 1, False) for _ in range(2)))
    return _sampling(make_mixer(list(buffers), batch_size, [1, 1]), list(states))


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
