"""What a gymnasium env says about its batch axis and its resets."""

from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from storages import checks

MODES = ("next_step", "same_step", "disabled")


class EnvShape(NamedTuple):
    """How steps arrive. Without `batched`, the inputs of the one env have no env axis."""

    num_proc: int
    autoreset: str
    batched: bool


def describe(envs: Any, num_proc: Any, autoreset: Any) -> EnvShape:
    """Read the shape of `envs`. An explicit `num_proc` or `autoreset` wins."""
    if isinstance(envs, EnvShape):
        found: tuple[Any, Any, bool] = envs
    elif isinstance(envs, gym.vector.VectorEnv):
        # ale-py shares `metadata` between instances, so the attribute is the safer source.
        mode = getattr(envs.unwrapped, "autoreset_mode", envs.metadata.get("autoreset_mode"))
        found = envs.num_envs, mode, True
    elif isinstance(envs, gym.Env):
        found = 1, "next_step" if _resets_itself(envs) else "disabled", False
    elif envs is None:
        found = None, None, True
    else:
        raise ValueError(f"envs must be a gymnasium Env or VectorEnv, got {type(envs).__name__}")

    num_proc = found[0] if num_proc is None else num_proc
    autoreset = found[1] if autoreset is None else autoreset
    if num_proc is None or autoreset is None:
        raise ValueError(
            f"give envs, or both num_proc and autoreset (one of {', '.join(MODES)}): "
            "a guess would store false transitions"
        )
    if isinstance(autoreset, AutoresetMode):
        autoreset = autoreset.name.lower()
    num_proc = checks.integer("num_proc", num_proc)
    return EnvShape(
        num_proc, checks.choice("autoreset", autoreset, MODES), found[2] or num_proc > 1
    )


def _resets_itself(env: gym.Env[Any, Any]) -> bool:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            return True
        env = env.env
    return False
