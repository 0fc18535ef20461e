"""Every setting of a training run. The docstrings here are the command's `--help`."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from tyro.conf import Positional

from storages import checks


@dataclass(frozen=True)
class Settings:
    """Train SAC or DQN on a gymnasium env.

    A setting left at None gets the default that its help names.
    """

    algorithm: Positional[Literal["sac", "dqn"]]
    """SAC for continuous actions, DQN for discrete ones."""
    env: Positional[str]
    """A gymnasium id, such as Pendulum-v1, ALE/Pong-v5 or my_module:MyEnv-v0."""
    buffer: Literal["uniform", "per", "ere", "per-ere"] = "per-ere"
    """How steps are replayed: uniformly, by priority, emphasizing recent ones, or both."""
    steps: int | None = None
    """Env steps to train for, over all envs. SAC: 15,000. DQN: 100,000."""
    num_proc: int = 1
    """Envs that step together."""
    seed: int = 0
    """Seeds the envs, the networks and the buffer."""
    device: str | None = None
    """Where the networks run, such as cuda. Default: cpu."""
    out: str | None = None
    """The run's folder, which must be new or empty. Default: a new folder under runs/."""
    resume: bool = False
    """Go on with the run in --out from its last checkpoint, with its saved settings."""

    gamma: float = 0.99
    """The discount."""
    n_step: int | None = None
    """Rewards summed before bootstrapping. SAC: 1. DQN: 3."""
    learning_rate: float | None = None
    """Adam's step size. SAC: 3e-4. DQN: 1e-3, or 1e-4 on images."""
    final_learning_rate: float | None = None
    """The share of the step size that is left at the end, reached linearly. SAC: 1. DQN: 0.01."""
    batch_size: int | None = None
    """Transitions in a batch. SAC: 256. DQN: 128, or 32 on images. Recurrent: 16 sequences."""
    updates_per_step: float | None = None
    """Gradient updates for each env step. SAC: 1. DQN: 0.25."""
    learning_starts: int | None = None
    """Steps of random actions before the first update. 1,000, or 5,000 on images."""
    hidden: tuple[int, ...] = (256, 256)
    """Widths of the hidden layers."""
    tau: float = 0.005
    """SAC: how far the target critics move toward the critics in each update."""
    temperature: float = 1.0
    """SAC: the first weight of the entropy bonus, which is then learned."""
    target_every: int | None = None
    """DQN: updates between copies into the target network. 100, or 1,000 on images."""
    exploration_share: float = 0.15
    """DQN: the share of the steps over which the chance of a random action falls from 1."""
    final_exploration: float = 0.02
    """DQN: the chance of a random action after that."""

    capacity: int | None = None
    """Transitions that the buffer keeps. 1,000,000, or 100,000 on images."""
    alpha: float = 0.6
    """PER: the exponent of the priorities."""
    beta: float = 0.4
    """PER: the exponent of the importance weights. It rises to 1 over the run."""
    eta: float = 0.996
    """ERE: how fast the window of recent steps shrinks."""
    cmin: int = 5000
    """ERE: the smallest window."""
    eta_schedule: Literal["adaptive", "linear", "constant"] = "adaptive"
    """ERE: eta follows the trend of returns, rises to 1 over the run, or stays."""
    storage_device: str | None = None
    """Where the buffer's data lives. Default: cpu."""
    scratch_dir: str | None = None
    """Keep the buffer's data on the disk of this folder, in place of RAM."""
    prefill: str | None = None
    """A Minari dataset, by id or folder, to start from. Learning then starts at once."""

    actors: int = 0
    """Collect in this many Ray processes, each with --num-proc envs. It needs the 'ray' extra."""
    shards: int | None = None
    """With --actors: the processes that hold the buffer. Default: one for each 16 actors."""
    ray_address: str | None = None
    """With --actors: HOST:PORT of a Ray cluster, or auto. Default: start a private Ray here."""

    recurrent: bool = False
    """Give the networks an LSTM, and replay sequences."""
    memory_size: int = 64
    """Recurrent: the width of the LSTM."""
    sequence_length: int = 16
    """Recurrent: the steps that a sequence is learned on."""
    burn_in: int = 4
    """Recurrent: the steps before them that only warm up the LSTM."""
    overlap: int | None = None
    """Recurrent: the steps that a sequence shares with the next. Default: half its length."""

    eval_every: int | None = None
    """Steps between evaluations. Default: a tenth of the run."""
    eval_episodes: int | None = None
    """Episodes in an evaluation, played without exploration. Default: 20."""
    checkpoint_seconds: float | None = None
    """Seconds between checkpoints, besides those at the end and on a signal. Default: 300."""
    threads: int | None = None
    """CPU threads for torch. Default: torch's own, or 1 for DQN on vectors."""
    compile: bool = False
    """Compile the gradients with torch.compile. It is meant for a GPU."""
    progress: bool = True
    """Show a progress bar."""

    def __post_init__(self) -> None:
        checks.choice("algorithm", self.algorithm, _DEFAULTS)
        checks.choice("buffer", self.buffer, ("uniform", "per", "ere", "per-ere"))
        if not isinstance(self.hidden, tuple | list):
            raise ValueError(f"hidden must be a tuple of widths, got {self.hidden!r}")
        hidden = tuple(checks.integer("hidden", width) for width in self.hidden)
        vars(self)["hidden"] = hidden
        for name, (check, *limits) in _CHECKS.items():
            if getattr(self, name) is not None:
                vars(self)[name] = check(name, getattr(self, name), *limits)
        vars(self).update({n: str(vars(self)[n]) for n in _AS_TEXT if vars(self)[n] is not None})

    def with_defaults(self, has_images: bool) -> Any:
        """These settings, with each None replaced by the default for the algorithm and env."""
        defaults = _DEFAULTS[self.algorithm] | {"overlap": self.sequence_length // 2}
        if has_images:
            defaults |= _IMAGE_DEFAULTS[self.algorithm]
        if self.prefill:
            defaults["learning_starts"] = 0
        if self.recurrent:
            defaults["batch_size"] = 16
        if self.actors:
            defaults["shards"] = -(-self.actors // 16)
        defaults["eval_every"] = max(1, (self.steps or int(defaults["steps"])) // 10)
        unset: Any = {
            name: value for name, value in defaults.items() if getattr(self, name) is None
        }
        return dataclasses.replace(self, **unset)

    def check_actors(self) -> None:
        """Refuse settings that do not go with the number of actors."""
        if not self.actors and (self.shards or self.ray_address):
            raise ValueError("--shards and --ray-address need --actors")
        if self.actors and self.prefill:
            raise ValueError("--prefill cannot be combined with --actors")
        if (self.shards or 0) > self.actors:
            raise ValueError(
                f"--shards must be at most --actors ({self.actors}), got {self.shards}"
            )

    def continuing(self, saved: "Settings") -> "Settings":
        """`saved`, with the changes that these settings ask for. Most cannot change in mid-run."""
        asked = {
            field.name: value
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name))
            not in (field.default, getattr(saved, field.name))
        }
        for name in asked.keys() - _FREE_ON_RESUME:
            raise ValueError(
                f"cannot resume with {name}={asked[name]}: the run has {getattr(saved, name)}"
            )
        # These always come from the caller: the address of an old cluster must not be used
        # unasked, and a switch that is off cannot be told from one that was left out.
        asked |= {name: getattr(self, name) for name in ("ray_address", "compile", "progress")}
        return dataclasses.replace(saved, **asked)


_COMMON: dict[str, Any] = {"capacity": 1_000_000, "learning_starts": 1000, "eval_episodes": 20}
_COMMON |= {"device": "cpu", "storage_device": "cpu", "checkpoint_seconds": 300.0}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sac": _COMMON
    | {"steps": 15_000, "n_step": 1, "batch_size": 256, "updates_per_step": 1.0}
    | {"learning_rate": 3e-4, "final_learning_rate": 1.0},
    "dqn": _COMMON
    | {"steps": 100_000, "n_step": 3, "batch_size": 128, "updates_per_step": 0.25}
    | {"learning_rate": 1e-3, "final_learning_rate": 0.01, "target_every": 100, "threads": 1},
}
_IMAGES: dict[str, Any] = {"capacity": 100_000, "learning_starts": 5000, "threads": None}
_IMAGE_DEFAULTS = {
    "sac": _IMAGES,
    "dqn": _IMAGES | {"learning_rate": 1e-4, "batch_size": 32, "target_every": 1000},
}
_COUNTS = (
    "steps num_proc n_step batch_size target_every capacity cmin memory_size sequence_length "
    "eval_every eval_episodes threads shards"
)
_SHARES = "gamma final_learning_rate exploration_share final_exploration beta"
_CHECKS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_COUNTS.split(), (checks.integer,)),
    **dict.fromkeys(
        ("seed", "learning_starts", "burn_in", "overlap", "actors"), (checks.integer, 0)
    ),
    **dict.fromkeys(_SHARES.split(), (checks.number, 0, 1)),
    **dict.fromkeys(("learning_rate", "updates_per_step", "temperature"), (checks.positive,)),
    **dict.fromkeys(("tau", "eta"), (checks.positive, 1)),
    **dict.fromkeys(("alpha", "checkpoint_seconds"), (checks.number, 0)),
}
# Callers in Python may pass these as a Path or a torch.device.
_AS_TEXT = ("out", "scratch_dir", "prefill", "device", "storage_device")
_FREE_ON_RESUME = {
    *("steps", "out", "resume", "device", "storage_device", "scratch_dir", "threads", "compile"),
    *("eval_every", "eval_episodes", "checkpoint_seconds", "progress", "shards", "ray_address"),
}
