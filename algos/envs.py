"""Vector envs from an id, with the usual preprocessing for Atari games."""

import copy
import importlib
import importlib.util
import os
import sys
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

ATARI_FRAMES = 4

_FIRE = 1


class _KeepFinalObs(gym.Wrapper[Any, Any, Any, Any]):
    """Copies a final observation, which the reset right after it might overwrite."""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs = copy.deepcopy(obs)
        return obs, reward, terminated, truncated, info


class _FireOnReset(gym.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE, which games such as Breakout wait for."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.env.reset(seed=seed, options=options)
        obs, _, terminated, truncated, info = self.env.step(_FIRE)
        return self.env.reset(options=options) if terminated or truncated else (obs, info)


def _without(env_id: str, hidden: list[int], **options: Any) -> gym.Env[Any, Any]:
    env = gym.make(env_id, **options).unwrapped
    space: Any = env.observation_space
    visible = gym.spaces.Box(np.delete(space.low, hidden), np.delete(space.high, hidden))
    return gym.wrappers.TransformObservation(env, lambda obs: np.delete(obs, hidden), visible)


# Tasks that need memory: the velocities can only be told from several observations.
for _name, _hidden in ("CartPole", [1, 3]), ("Pendulum", [2]):
    gym.register(
        f"{_name}NoVelocity-v1",
        f"{__name__}:_without",
        max_episode_steps=gym.spec(f"{_name}-v1").max_episode_steps,
        kwargs={"env_id": f"{_name}-v1", "hidden": _hidden},
    )


def make_envs(env_id: str, count: int, render_mode: str | None = None) -> VectorEnv[Any, Any, Any]:
    """`count` envs that reset in the step that ends an episode, so that every row is a step."""
    if ":" in env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # which Python leaves out for an installed command
    if env_id not in gym.registry and importlib.util.find_spec("ale_py"):
        ale_py = importlib.import_module("ale_py")  # registers its games
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    options: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    options["wrappers"] = [_KeepFinalObs]
    if is_atari(env_id):
        options |= {"wrappers": [_preprocess_atari], "frameskip": 1}
    try:
        return gym.make_vec(
            env_id,
            count,
            vectorization_mode="sync",
            vector_kwargs={"autoreset_mode": AutoresetMode.SAME_STEP},
            **options,
        )
    except (gym.error.Error, ImportError) as error:
        lacks_atari = env_id.startswith("ALE/") and not importlib.util.find_spec("ale_py")
        reason = "it needs the 'atari' extra: pip install '.[atari]'" if lacks_atari else error
        raise ValueError(f"cannot make the env {env_id}: {reason}") from error


def is_atari(env_id: str) -> bool:
    """Whether a registered env is one of ale-py's."""
    spec = gym.registry.get(env_id.rpartition(":")[2])
    return spec is not None and str(spec.entry_point).startswith("ale_py")


def _preprocess_atari(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """Up to 30 no-ops and FIRE at a reset, 4 frames a step, 84 x 84 in grey, and a stack of 4."""
    game: Any = env.unwrapped
    env = gym.wrappers.AtariPreprocessing(env)
    if game.get_action_meanings()[_FIRE] == "FIRE":
        env = _FireOnReset(env)
    return gym.wrappers.FrameStackObservation(env, ATARI_FRAMES)
