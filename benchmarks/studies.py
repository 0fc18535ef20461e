"""The learning studies: what each one trains, and on which seeds."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from algos import Settings, train
from algos.curves import Line, shared_steps
from algos.defaults import WITH_HER
from benchmarks.scenarios import CHANGE_AT, train_in_changing_world, train_with_teacher

type Values = dict[str, Any]
type Column = tuple[str, Callable[[Line, Line], str]]  # its head, and an arm's cell by the baseline

_RECOVERED = -300  # a trained agent gets about -150, and a random one -1,200


def train_as_it_is(values: Values, study_folder: Path) -> None:
    train(Settings(**values))


class Study(NamedTuple):
    """The settings that all runs share, and those of each arm. The first arm is the baseline."""

    common: Values
    arms: dict[str, Values]
    seeds: range = range(100, 110)
    metric: str = "eval_return"
    train: Callable[[Values, Path], None] = train_as_it_is
    also: tuple[Column, ...] = ()


def _steps_to_final_return(line: Line, baseline: Line) -> str:
    """When the line's mean curve first reaches the baseline's last value."""
    steps = shared_steps(line, baseline)
    reached = np.flatnonzero(line.at(steps).mean(0) >= baseline.at(steps)[:, -1].mean())
    return f"{steps[reached[0]]:,}" if reached.size else "never"


def _steps_to_recover(line: Line, baseline: Line) -> str:
    """The median and range of the steps from the change until a run's return is good again."""
    waits = [
        next((t - CHANGE_AT for t, x in zip(*curve) if t > CHANGE_AT and x >= _RECOVERED), np.inf)
        for curve in line.curves
    ]
    median, low, high = (
        f"{wait:,.0f}".replace("inf", "never")
        for wait in (np.median(waits), min(waits), max(waits))
    )
    return f"{median} ({low} to {high})"


def _buffer(name: str, eta_schedule: str | None = None) -> Values:
    return {"buffer": name, "eta_schedule": eta_schedule}


def _of_hindsight(algorithm: str, env: str, seeds: range, **common: Any) -> Study:
    """Without --her, a run still gets the settings that it implies."""
    implied = {name: value for name, value in WITH_HER[algorithm].items() if name != "her_share"}
    common |= {"algorithm": algorithm, "env": env, "eval_episodes": 50}
    return Study(common, {"no HER": implied, "HER": {"her": True}}, seeds, "eval_success_rate")


def _of_memory(algorithm: str, env: str, steps: int) -> Study:
    common = {"algorithm": algorithm, "env": env, "steps": steps, "hidden": (128, 128)}
    arms: dict[str, Values] = {"feed-forward": {}, "recurrent": {"recurrent": True}}
    return Study(common | {"compile": False}, arms, range(100, 105))


# Small enough that a run takes minutes of one core.
_SMALL_SAC = {"algorithm": "sac", "hidden": (64, 64), "batch_size": 128, "learning_rate": 1e-3}
_SMALL_SAC |= {"updates_per_step": 0.5}
_MUJOCO = _SMALL_SAC | {"num_proc": 4, "learning_starts": 5000, "eval_episodes": 10}
_PLAIN = {"uniform": _buffer("uniform"), "PER": _buffer("per")}
_BOTH = {f"PER + ERE, {name}": _buffer("per-ere", name) for name in ("adaptive", "constant")}
_ERE = {f"ERE, {name}": _buffer("ere", name) for name in ("constant", "linear", "adaptive")}
_TASK_ARMS = _PLAIN | {"ERE, constant": _buffer("ere", "constant")} | _BOTH

STUDIES = {
    "halfcheetah": Study(
        _MUJOCO | {"env": "HalfCheetah-v5", "steps": 300_000, "eval_every": 15_000},
        _PLAIN
        | _ERE
        | {"PER + ERE, constant": _buffer("per-ere", "constant")}
        | {"PER + ERE, eta 0.994": _buffer("per-ere", "constant") | {"eta": 0.994}},
        also=(("steps to uniform's last return", _steps_to_final_return),),
    ),
    "hopper": Study(
        _MUJOCO | {"env": "Hopper-v5", "steps": 100_000, "eval_every": 5000}, _TASK_ARMS
    ),
    "lunarlander": Study(
        {"algorithm": "dqn", "env": "LunarLander-v3", "steps": 150_000, "hidden": (128, 128)}
        | {"num_proc": 4, "eval_every": 10_000, "eval_episodes": 10},
        _TASK_ARMS,
    ),
    "change": Study(
        _SMALL_SAC
        | {"env": "reversing-pendulum", "steps": 4 * CHANGE_AT, "capacity": 2 * CHANGE_AT}
        | {"eval_every": 1000, "eval_episodes": 10},
        {"uniform": _buffer("uniform")} | _ERE | _BOTH,
        train=train_in_changing_world,
        also=(("steps to recover: median (range)", _steps_to_recover),),
    ),
    **{
        f"bits-{bits}": _of_hindsight(
            "dqn", "BitFlipping-v0", range(100, 110), env_kwargs={"bits": bits}
        )
        for bits in (10, 20, 30, 40)
    },
    "demonstrations": Study(
        _MUJOCO
        | {"env": "HalfCheetah-v5", "steps": 50_000, "eval_every": 5000}
        | {"buffer": "uniform", "layer_norm": True, "learning_starts": 1000},
        {"neither": {}, "--prefill": {"prefill": "teacher"}, "--demos": {"demos": "teacher"}},
        train=train_with_teacher,
    ),
    "maze": _of_hindsight("sac", "gymnasium_robotics:PointMaze_UMaze-v3", range(100, 105)),
    "pendulum-memory": _of_memory("sac", "PendulumNoVelocity-v1", 20_000),
    "cartpole-memory": _of_memory("dqn", "CartPoleNoVelocity-v1", 50_000),
}
