"""Runs that need more than settings: a world that changes, and a teacher's demonstrations."""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from filelock import FileLock

from algos import Settings, load_policy, train
from storages import ReplayBuffer

CHANGE_AT = 10_000
# The first uniform run of the halfcheetah study.
_TEACHER = {"seed": 100, "steps": 300_000, "eval_every": 15_000, "learning_starts": 5000}
_TEACHER |= {"layer_norm": False, "prefill": None, "demos": None}
_LESSONS = 10  # episodes
_DATASET = "teacher-v0"


def train_in_changing_world(values: dict[str, Any], study_folder: Path) -> None:
    """Pendulum, whose motor turns the other way after `CHANGE_AT` steps, in evaluations too."""
    direction = 1

    def make_env() -> gym.Env[Any, Any]:
        env = gym.make("Pendulum-v1")
        return gym.wrappers.TransformAction(env, lambda torque: direction * torque, None)

    def reverse_when_due(row: dict[str, float], trainer: Any) -> None:
        nonlocal direction
        direction = -1 if row["steps"] >= CHANGE_AT else 1

    train(Settings(**values), env_factory=make_env, callback=reverse_when_due)


def train_with_teacher(values: dict[str, Any], study_folder: Path) -> None:
    """Where a setting says "teacher", give it the episodes of an agent that trained for longer."""
    dataset = study_folder.resolve() / _DATASET
    with FileLock(study_folder / "teacher.lock"):
        if not dataset.exists():
            _record_teacher(values | _TEACHER, dataset)
    train(Settings(**{name: dataset if x == "teacher" else x for name, x in values.items()}))


def _record_teacher(values: dict[str, Any], dataset: Path) -> None:
    from storages.adapters import minari  # an extra that the other studies do without

    run = dataset.with_name("teacher")
    if not (run / "result.json").exists():
        train(Settings(**values | {"out": run, "resume": run.exists()}))
    policy, envs = load_policy(run), gym.make_vec(values["env"], _LESSONS)
    played = ReplayBuffer(_LESSONS * 2000, envs)
    obs, earned = envs.reset(seed=0)[0], 0.0
    torch.manual_seed(0)
    for _ in range(gym.spec(values["env"]).max_episode_steps):
        action, _ = policy.act(obs, explore=True)
        step = envs.step(action)
        played.add(obs, action, *step)
        obs, earned = step[0], earned + step[1].mean()
    print(f"the demonstrations' mean return is {earned:.0f}", flush=True)
    os.environ["MINARI_DATASETS_PATH"] = str(dataset.parent)
    minari.to_dataset(played, dataset.name, values["env"])
