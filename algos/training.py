"""The training loop that SAC and DQN share."""

import dataclasses
import importlib.util
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

from algos.acting import Collector, play
from algos.algorithm import Algorithm
from algos.dqn import DQN
from algos.encoders import has_images
from algos.envs import ATARI_FRAMES, is_atari, make_envs
from algos.networks import Policy
from algos.plots import plot_run
from algos.prefill import prefill
from algos.runs import METRICS, Run
from algos.sac import SAC
from algos.settings import Settings
from storages import EREBuffer, PERBuffer, ReplayBuffer, checks
from storages.checkpoint import FilePath
from storages.replay import Factory

ALGORITHMS: dict[str, Callable[..., Algorithm]] = {"sac": SAC, "dqn": DQN}

_ROWS_PER_EVALUATION = 10
_RECENT_EPISODES = 10


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, and a checkpoint holds it as it was."""

    def __init__(self, run: Run, signal_number: int) -> None:
        super().__init__(f"stopped; go on with --resume --out {run.folder}")
        self.signal_number = signal_number


@dataclass
class _Progress:
    steps: int = 0
    seconds: float = 0.0
    updates_owed: float = 0.0
    recent_returns: list[float] = field(default_factory=list)
    metrics: list[dict[str, float]] = field(default_factory=list)


def train(settings: Settings, storage_factory: Callable[..., Any] | None = None) -> dict[str, Any]:
    """Train an agent, write its run's folder, and return the contents of `result.json`.

    `storage_factory`, from a buffer's `create_factory`, replaces the buffer that the settings
    describe. On Ctrl-C or SIGTERM the run writes a checkpoint and raises `Interrupted`.
    """
    run = None
    if settings.resume:
        if settings.out is None:
            raise ValueError("--resume needs --out, the folder of the run")
        run = Run(settings.out)
        settings = settings.continuing(run.read_settings())
        if run.has_policy and not run.has_checkpoint:
            raise ValueError(f"{run.folder} cannot be resumed: its checkpoint folder is gone")
    settings.check_actors()
    with ExitStack() as cleanup:
        envs = cleanup.enter_context(closing(make_envs(settings.env, settings.num_proc)))
        filled = settings.with_defaults(has_images(envs.single_observation_space))
        checks.device("device", filled.device)
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(filled.threads or torch.get_num_threads())
        kind = _fleet_trainer() if filled.actors else Trainer
        factory = _seeded(storage_factory or make_factory(filled), filled.seed)
        trainer = kind(filled, envs, factory, cleanup)

        if filled.prefill and not (run and run.has_checkpoint):
            prefill(trainer.buffer, filled, envs, trainer.algorithm.actor)

        run = run or Run.create(filled)
        try:
            cleanup.enter_context(FileLock(run.folder / ".lock", timeout=0))
        except Timeout:
            raise ValueError(f"another process is training in {run.folder}") from None
        return trainer.train(run, cleanup.enter_context(_deferred_signals()))


def make_factory(settings: Any) -> Callable[..., Any]:
    """The factory of the buffer that the settings describe."""
    names = ["n_step", "storage_device", "scratch_dir"]
    options: dict[str, Any] = {"frame_stack": ATARI_FRAMES if is_atari(settings.env) else 1}
    if settings.buffer != "uniform":
        options["anneal_steps"] = settings.steps
    if "per" in settings.buffer:
        names += ["alpha", "beta"]
    if "ere" in settings.buffer:
        names += ["eta", "cmin", "eta_schedule"]
    kind = {"uniform": ReplayBuffer, "per": PERBuffer}.get(settings.buffer, EREBuffer)
    options |= {name: getattr(settings, name) for name in names}
    return kind.create_factory(settings.capacity, **options)


def load_policy(run: FilePath, device: str = "cpu") -> Policy:
    """The policy that a run saved. `policy.act(obs, state)` gives actions for a batch."""
    checks.device("device", device)
    settings = dataclasses.replace(Run(run).read_settings(), device=device, compile=False)
    with closing(make_envs(settings.env, 1)) as envs, torch.random.fork_rng(devices=[]):
        policy = make_algorithm(settings, envs).actor
    try:
        policy.load_state_dict(Run(run).read_policy())
    except RuntimeError:
        raise ValueError(f"the policy in {run} does not fit its settings.json") from None
    return policy


def evaluate(
    run: FilePath, episodes: int = 20, seed: int = 0, device: str = "cpu", render: bool = False
) -> list[float]:
    """The returns of a run's saved policy, played without exploration."""
    episodes, seed = checks.integer("episodes", episodes), checks.integer("seed", seed, low=0)
    env_id = Run(run).read_settings().env
    return play(load_policy(run, device), env_id, episodes, seed, "human" if render else None)


def make_algorithm(settings: Any, envs: Any) -> Algorithm:
    """The untrained algorithm that the settings describe."""
    spaces = envs.single_observation_space, envs.single_action_space
    return ALGORITHMS[settings.algorithm](*spaces, settings)


def _seeded(factory: Callable[..., Any], seed: int) -> Callable[..., Any]:
    if not isinstance(factory, Factory):
        return factory
    return dataclasses.replace(factory, options={"seed": seed, **factory.options})


def _fleet_trainer() -> type["Trainer"]:
    if not importlib.util.find_spec("ray"):
        raise ValueError("--actors needs the 'ray' extra: pip install '.[ray]'")
    return importlib.import_module("algos.distributed").FleetTrainer


class Trainer:
    """The loop. A subclass can move its collecting and its buffer to other processes."""

    def __init__(
        self, settings: Any, envs: Any, factory: Callable[..., Any], cleanup: ExitStack
    ) -> None:
        self.settings, self.envs, self.factory, self.cleanup = settings, envs, factory, cleanup
        torch.manual_seed(settings.seed)
        self.algorithm = make_algorithm(settings, envs)
        self.buffer = self.make_buffer()
        self.progress = _Progress()
        self.report: dict[str, Any] = {}  # of the last update

    def make_buffer(self) -> Any:
        """The empty buffer."""
        return self.factory(self.settings.device, self.algorithm.actor, self.algorithm, self.envs)

    def start(self, run: Run, learner: dict[str, Any] | None, seed: int) -> Any:
        """Bring back the buffer that was saved with `learner`, and return what collects for it."""
        if learner:
            self.buffer = run.read_buffer(learner, self.settings)
        return Collector(self.envs, self.settings.env, self.algorithm.actor, self.buffer, seed)

    def write_checkpoint(self, run: Run, learner: dict[str, Any]) -> None:
        """Save the buffer with the learner's state."""
        run.write_checkpoint(self.buffer, learner)

    def train(self, run: Run, signals: list[int]) -> dict[str, Any]:
        """Train to the last step, or until `signals` has an entry."""
        if learner := run.read_checkpoint():
            self._restore(run, learner)
        settings, algorithm, progress = self.settings, self.algorithm, self.progress
        run.write_settings(dataclasses.replace(settings, out=str(run.folder)))
        run.write_metrics(progress.metrics)
        (run.folder / "result.json").unlink(missing_ok=True)
        seed = self._seed(progress.steps + 1)  # a resumed run must not replay the first episodes
        collector = self.start(run, learner, seed)

        saved_at = time.monotonic()
        started_at = saved_at - progress.seconds
        bar = tqdm(total=settings.steps, initial=progress.steps, disable=not settings.progress)
        with bar:
            while progress.steps < settings.steps and not signals:
                steps, returns = collector.collect(algorithm.exploration(progress.steps))
                progress.steps += steps
                if progress.steps > settings.learning_starts and self.buffer.can_sample:
                    self.update(steps)

                now = time.monotonic()
                progress.seconds = now - started_at
                self._log(run, bar, steps, returns)
                if now - saved_at >= settings.checkpoint_seconds:
                    self._save(run)
                    saved_at = time.monotonic()
        self._save(run)
        if progress.steps < settings.steps:
            raise Interrupted(run, signals[0])
        return self._finish(run)

    def update(self, new_steps: int) -> None:
        """Make the updates that these steps have earned."""
        settings, progress = self.settings, self.progress
        owed = progress.updates_owed + new_steps * settings.updates_per_step
        count, progress.updates_owed = int(owed), owed % 1
        if count:
            self.algorithm.anneal(progress.steps)
            for batch in self.buffer.generate_batches(count, settings.batch_size):
                report = self.algorithm.update(batch)
                try:
                    self.report = self.buffer.after_gradients(batch, report)
                except ValueError as error:
                    if report["errors"].isfinite().all():
                        raise
                    raise ValueError(
                        f"training diverged at step {progress.steps:,}; lower --learning-rate, "
                        "or look for NaN or very large values from the env"
                    ) from error

    def _log(self, run: Run, bar: tqdm, new_steps: int, returns: list[float]) -> None:
        settings, progress = self.settings, self.progress
        if returns:
            progress.recent_returns = (progress.recent_returns + returns)[-_RECENT_EPISODES:]
            recent = statistics.fmean(progress.recent_returns)
            bar.set_postfix_str(f"return {recent:.1f}", refresh=False)
        bar.update(new_steps)

        evaluates = (
            progress.steps % settings.eval_every < new_steps or progress.steps >= settings.steps
        )
        if (
            evaluates
            or progress.steps % -(-settings.eval_every // _ROWS_PER_EVALUATION) < new_steps
        ):
            row = {name: float(value) for name, value in self.report.items() if name in METRICS}
            row |= {"steps": progress.steps, "updates": self.algorithm.num_updates}
            row["seconds"] = round(progress.seconds, 3)
            if progress.recent_returns:
                row["train_return"] = statistics.fmean(progress.recent_returns)
            if evaluates:
                row["eval_return"] = self._evaluate()
            progress.metrics.append(row)
            run.append_metrics(row)

    def _evaluate(self) -> float:
        actor, settings = self.algorithm.actor, self.settings
        return statistics.fmean(play(actor, settings.env, settings.eval_episodes, self._seed(0)))

    def _seed(self, purpose: int) -> int:
        """Seeds far apart, so that no two runs or purposes share an env's episodes."""
        return int(np.random.default_rng([self.settings.seed, purpose]).integers(2**30))

    def _finish(self, run: Run) -> dict[str, Any]:
        progress, last = self.progress, self.progress.metrics[-1:]
        evaluated = last and last[0]["steps"] == progress.steps and "eval_return" in last[0]
        result = {
            "steps": progress.steps,
            "updates": self.algorithm.num_updates,
            "seconds": round(progress.seconds, 3),
            "eval_return": last[0]["eval_return"] if evaluated else self._evaluate(),
            "run": str(run.folder),
        }
        run.write_json("result", result)
        return result

    def _save(self, run: Run) -> None:
        settings = self.settings
        learner = {
            "algorithm": self.algorithm.state_dict(),
            "progress": vars(self.progress),
            "generator": torch.get_rng_state(),
        }
        self.write_checkpoint(run, learner)
        run.write_policy(self.algorithm.actor.state_dict())
        title = f"{settings.algorithm.upper()} on {settings.env}, {type(self.buffer).__name__}"
        plot_run(self.progress.metrics, title, run.folder / "curve.png")

    def _restore(self, run: Run, learner: dict[str, Any]) -> None:
        try:
            self.algorithm.load_state_dict(learner["algorithm"])
        except (RuntimeError, ValueError):
            raise ValueError(
                f"the checkpoint in {run.folder} does not fit its settings.json and env"
            ) from None
        self.progress = _Progress(**learner["progress"])
        torch.set_rng_state(learner["generator"])


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM, to stop between two steps. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                restore.callback(signal.signal, number, signal.signal(number, note))
        yield received
