"""Starting, resuming and evaluating a run."""

import dataclasses
import importlib.util
import shlex
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import torch

from algos.acting import play
from algos.encoders import has_images
from algos.envs import ATARI_FRAMES, is_atari, make_envs
from algos.networks import Policy
from algos.prefill import prefill
from algos.runs import Run
from algos.settings import OF_BUFFER, Settings
from algos.signals import Signals
from algos.state import load_weights
from algos.trainer import Trainer, make_algorithm
from storages import EREBuffer, PERBuffer, ReplayBuffer, checks
from storages.files.archive import FilePath
from storages.replay import Factory


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, and a checkpoint holds it as it was."""

    def __init__(self, run: Run, settings: Settings, signal_number: int) -> None:
        command = ["relive", "train", "--resume", "--out", str(run.folder)]
        if settings.ray_address:
            command += ["--ray-address", settings.ray_address]
        if settings.compile:
            command += ["--compile"]
        super().__init__(f"stopped; go on with: {shlex.join(command)}")
        self.signal_number = signal_number


def train(settings: Settings, storage_factory: Callable[..., Any] | None = None) -> dict[str, Any]:
    """Train an agent, write its run's folder, and return the contents of `result.json`.

    `storage_factory`, from a buffer's `create_factory`, replaces the buffer that the settings
    describe. On Ctrl-C or SIGTERM the run writes a checkpoint and raises `Interrupted`.
    """
    with ExitStack() as cleanup:
        run = learner = None
        if settings.resume:
            run, settings, learner = _reopen(settings, cleanup)
        settings.check(has_factory=bool(storage_factory) and not run)
        envs = cleanup.enter_context(closing(make_envs(str(settings.env), settings.num_proc or 1)))
        filled = settings.with_defaults(has_images(envs.single_observation_space))
        if not learner and filled.learning_starts >= filled.steps:
            raise ValueError(
                f"the run would learn nothing: --learning-starts ({filled.learning_starts:,}) "
                f"must be below --steps ({filled.steps:,})"
            )
        checks.device("device", filled.device)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(filled.threads or torch.get_num_threads())
        kind = _fleet_trainer() if filled.actors else Trainer
        factory = _seeded(storage_factory or make_factory(filled), filled.seed)
        signals = Signals()
        trainer = kind(filled, envs, factory, cleanup, signals)

        if run and learner:
            # A checkpoint with settings has vouched for all but a factory of the caller's.
            trainer.restore(run, learner, bool(storage_factory) or not learner["settings"])
        elif filled.prefill:
            prefill(trainer.buffer, filled, envs, trainer.algorithm.actor)
        if not run:
            run = Run.create(filled)
            cleanup.enter_context(run.locked())
            run.write_settings(filled)

        cleanup.enter_context(signals.deferred())
        if result := trainer.train(run):
            return result
        raise Interrupted(run, filled, signals.received[0])


def _reopen(asked: Settings, cleanup: ExitStack) -> tuple[Run, Settings, dict[str, Any] | None]:
    """The run to resume, the settings that it goes on with, and its learner's state if saved."""
    if asked.out is None:
        raise ValueError("--resume needs --out, the folder of the run")
    run = Run(asked.out)
    saved = run.read_settings()
    cleanup.enter_context(run.locked())
    learner = run.read_checkpoint()
    if run.has_policy:
        run.read_policy()
        if not learner:
            raise ValueError(f"{run.folder} cannot be resumed: its checkpoint folder is gone")
    trained = (learner and learner["settings"]) or saved
    for name in saved.fixed_differences(trained, among=vars(saved)):
        raise ValueError(
            f"{run.folder / 'settings.json'} has {name}={getattr(saved, name)}, "
            f"but the run was trained with {getattr(trained, name)}; change it back"
        )
    settings = asked.continuing(saved)
    with run.blaming_checkpoint():
        taken = checks.integer("steps", learner["progress"]["steps"], low=0) if learner else 0
    # A finished run may be past its own steps, since envs step together.
    if settings.steps != trained.steps and (settings.steps or 0) < taken:
        raise ValueError(f"cannot resume with steps={settings.steps}: the run has taken {taken}")
    return run, settings, learner


def make_factory(settings: Any) -> Callable[..., Any]:
    """The factory of the buffer that the settings describe."""
    names = *OF_BUFFER, "storage_device", "scratch_dir"
    options = {name: value for name in names if (value := getattr(settings, name)) is not None}
    options["frame_stack"] = ATARI_FRAMES if is_atari(settings.env) else 1
    if "beta" in options or settings.eta_schedule == "linear":
        options["anneal_steps"] = settings.steps
    kind = {"uniform": ReplayBuffer, "per": PERBuffer}.get(options.pop("buffer"), EREBuffer)
    return kind.create_factory(**options)


def load_policy(run: FilePath, device: str = "cpu") -> Policy:
    """The policy that a run saved. `policy.act(obs, state)` gives actions for a batch."""
    checks.device("device", device)
    settings = dataclasses.replace(Run(run).read_settings(), device=device, compile=False)
    with closing(make_envs(settings.env, 1)) as envs, torch.random.fork_rng(devices=[]):
        policy = make_algorithm(settings, envs).actor
    weights = Run(run).read_policy()
    try:
        load_weights(policy, weights)
    except (RuntimeError, ValueError) as error:
        raise ValueError(
            f"the policy in {run} is damaged, or does not fit its settings.json: {error}"
        ) from None
    return policy


def evaluate(
    run: FilePath, episodes: int = 20, seed: int = 0, device: str = "cpu", render: bool = False
) -> list[float]:
    """The returns of a run's saved policy, played as in its evaluations."""
    episodes, seed = checks.integer("episodes", episodes), checks.integer("seed", seed, low=0)
    env_id = Run(run).read_settings().env
    return play(load_policy(run, device), env_id, episodes, seed, "human" if render else None)


def _seeded(factory: Callable[..., Any], seed: int) -> Callable[..., Any]:
    if not isinstance(factory, Factory):
        return factory
    return dataclasses.replace(factory, options={"seed": seed, **factory.options})


def _fleet_trainer() -> type[Trainer]:
    if not importlib.util.find_spec("ray"):
        raise ValueError("--actors needs the 'ray' extra: pip install '.[ray]'")
    return importlib.import_module("algos.distributed").FleetTrainer
