"""PER, ERE and n-step returns for Stable-Baselines3's off-policy algorithms, unmodified."""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from torch.utils import _pytree as pytree

from storages.adapters.weighted_loss import UnweightedLossError, Weighting
from storages.batch import Batch
from storages.ere import EREBuffer
from storages.per import PERBuffer
from storages.replay import ReplayBuffer

_ERE_OPTIONS = {"eta", "cmin", "eta_schedule", "window_base"}
_PER_OPTIONS = {"alpha", "beta", "epsilon", "default_error", "anneal_steps"}
_MAX_CALL_DEPTH = 6


class SB3Buffer(buffers.ReplayBuffer):
    """A `replay_buffer_class`, whose `replay_buffer_kwargs` are the options of relive's buffers.

    Any option of ERE makes it an `EREBuffer`, and otherwise any of PER a `PERBuffer`. `gamma` is
    the model's, and another one is an error. `n_steps` is SB3's spelling of `n_step`.
    """

    _pending: tuple[Batch, Weighting, bool] | None

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        **options: Any,
    ) -> None:
        # The parent would allocate arrays of its own. It is one only because loading demands it.
        buffers.BaseBuffer.__init__(
            self, buffer_size, observation_space, action_space, device, n_envs
        )
        if optimize_memory_usage:
            raise ValueError("leave optimize_memory_usage off: observations are stored once anyway")
        if options.get("sequences"):
            raise ValueError("Stable-Baselines3's off-policy algorithms take no sequences")
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        if "n_steps" in options:
            options["n_step"] = options.pop("n_steps")
        if model := _calling_model().get("self"):
            options.setdefault("gamma", model.gamma)
        if "seed" not in options:  # a model's seed reaches its buffer only through NumPy's
            options["seed"] = int(np.random.randint(2**31))
        # A second learn() resets the envs without a word, which shows as a gap.
        self._options: Any = {
            "num_proc": n_envs,
            "autoreset": "disabled",
            "on_gap": "cut",
        } | options
        self._capacity = buffer_size
        self.reset()
        self._check_discount(model)

    @property
    def buffer(self) -> Any:
        """The relive buffer inside, with the errors of the last batch applied."""
        if self._pending:
            (batch, weighting, is_training), self._pending = self._pending, None
            if weighting.errors:
                errors = weighting.errors
                mean = errors[0] if len(errors) == 1 else torch.stack(errors).abs().mean(0)
                self._buffer.update_priorities(batch.idxs, mean)
            elif is_training:
                raise UnweightedLossError("the rewards of its last batch reached no loss")
        return self._buffer

    def reset(self) -> None:
        """Forget everything."""
        super().reset()
        given = self._options.keys()
        kind = PERBuffer if given & _PER_OPTIONS else ReplayBuffer
        kind = EREBuffer if given & _ERE_OPTIONS else kind
        self._buffer = kind(self._capacity, **self._options)
        self.buffer_size = self._buffer.size
        self._pending = None
        self._round: Iterator[Batch] = iter(())
        self._drawn = self._drawn_last_round = self._batch_size = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_buffer": self.buffer, "_pending": None, "_round": iter(())}

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one step of each env. SB3 has already put final observations in `next_obs`."""
        terminated = truncated = done
        if np.count_nonzero(done):
            timed_out = np.array([info.get("TimeLimit.truncated", False) for info in infos])
            truncated = np.logical_and(done, timed_out) & self.handle_timeout_termination
            terminated = np.logical_and(done, ~truncated)
        action = np.asarray(action).reshape(self.n_envs, self.action_dim)
        self.buffer.add(obs, action, next_obs, reward, terminated, truncated)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0
        if self._drawn:
            self._round, self._drawn_last_round, self._drawn = iter(()), self._drawn, 0

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """The next batch of this round of gradient steps, normalized by a `VecNormalize`."""
        buffer = self.buffer
        batch = next(self._round, None) if batch_size == self._batch_size else None
        if batch is None:
            batch = self._start_round(batch_size)
        self._drawn += 1

        if env is not None:
            batch.reward = self._normalized_rewards(batch, env)
            batch.obs = _normalized(batch.obs, env)
            batch.next_obs = _normalized(batch.next_obs, env)
        if self.device != buffer.device:  # loading assigns the device
            batch = dataclasses.replace(pytree.tree_map(self._on_device, batch), idxs=batch.idxs)
        rewards, dones = batch.reward.unsqueeze_(1), batch.terminated.float().unsqueeze_(1)
        if getattr(buffer, "alpha", 0):
            weighting = Weighting(batch.per_weights.unsqueeze_(1))
            rewards, self._pending = weighting.mark(rewards), (batch, weighting, self._is_training)
        kind: Any = DictReplayBufferSamples if isinstance(batch.obs, dict) else ReplayBufferSamples
        obs, next_obs = _as_columns(batch.obs), _as_columns(batch.next_obs)
        return kind(obs, batch.action, next_obs, dones, rewards, batch.discount.unsqueeze_(1))

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def _start_round(self, batch_size: int) -> Batch:
        """ERE needs the round's length, which `train` knows. Other callers repeat their last."""
        caller = _calling_model()
        self._check_discount(caller.get("self"))
        self._is_training, self._batch_size = "gradient_steps" in caller, batch_size
        count = caller.get("gradient_steps") or self._drawn_last_round or 1
        self._round = self._buffer.generate_batches(count, batch_size)
        return next(self._round)

    def _check_discount(self, model: Any) -> None:
        if model is not None and abs(model.gamma - self._buffer.gamma) > 1e-9:
            raise ValueError(
                f"the replay buffer has gamma={self._buffer.gamma}, but the model has {model.gamma}"
            )

    def _normalized_rewards(self, batch: Batch, env: Any) -> torch.Tensor:
        """Each reward is scaled and clipped before the n-step sum."""
        ahead = np.arange(self._buffer.n_step)
        rewards = self._buffer.rewards(batch.idxs.numpy()[:, None] + ahead * self.n_envs)
        discounts = self._buffer.gamma**ahead * (ahead < batch.n_step.numpy(force=True)[:, None])
        return torch.from_numpy((env.normalize_reward(rewards) * discounts).sum(1, np.float32))


def _normalized(obs: Any, env: Any) -> Any:
    arrays = pytree.tree_map(torch.Tensor.numpy, obs)
    return pytree.tree_map(torch.from_numpy, env.normalize_obs(arrays))


def _as_columns(obs: Any) -> Any:
    """SB3 keeps a Discrete observation as `[B, 1]`."""
    if isinstance(obs, dict):
        return {key: _as_columns(leaf) for key, leaf in obs.items()}
    return obs if obs.ndim > 1 else obs.unsqueeze_(1)


def _calling_model() -> Any:
    """The locals of the model's method that led to this call, or nothing.

    SB3 tells a custom buffer neither its discount nor its number of gradient steps.
    """
    frame = inspect.currentframe()
    for _ in range(_MAX_CALL_DEPTH):
        frame = frame and frame.f_back
        is_ours = frame and frame.f_code.co_name in ("train", "_setup_model")
        if frame and is_ours and isinstance(frame.f_locals.get("self"), OffPolicyAlgorithm):
            return frame.f_locals
    return {}
