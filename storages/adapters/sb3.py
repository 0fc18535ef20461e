"""PER, ERE and n-step returns for Stable-Baselines3's off-policy algorithms, unmodified."""

import inspect
import warnings
from typing import Any

import numpy as np
import optree
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from storages.adapters.options import build, kind_for, rules_of
from storages.adapters.sb3_spaces import channels_first, scaled, stored_action, stored_obs
from storages.adapters.weighted_loss import UnweightedLossError, Weighting
from storages.batch import Batch

_CPU = torch.device("cpu")

_map: Any = optree.tree_map

# SB3 says this of every custom buffer, but ours does read the model's n_steps.
warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored because .*\(`SB3Buffer`\)")


class SB3Buffer(buffers.ReplayBuffer):
    """A `replay_buffer_class`, whose `replay_buffer_kwargs` are the options of relive's buffers.

    Any option of ERE makes it an `EREBuffer`, and any of PER turns priorities on. `gamma`,
    `n_steps` (SB3's spelling of `n_step`) and the device are the model's.
    """

    _pending: tuple[torch.Tensor, Weighting] | None  # the ids of a batch whose errors are due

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
        if model := _calling_model("_setup_model"):
            options = {"gamma": model.gamma, "n_step": model.n_steps} | options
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
        return self._buffer_for(self.device)

    def size(self) -> int:
        """The number of stored steps for each env, rounded up."""
        return -(-len(self._buffer) // self.n_envs)

    def reset(self) -> None:
        """Forget everything."""
        super().reset()
        placement = {"capacity": self._capacity, "device": self.device}
        self._buffer = build(kind_for(self._options), self._options | placement)
        self.buffer_size = self._buffer.size
        self._pending = None

    def __getstate__(self) -> dict[str, Any]:
        self._buffer_for(_CPU)  # so that the file opens on a machine without the model's device
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._options = rules_of(self._buffer) | self._options

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Any,
        reward: Any,
        done: Any,
        infos: list[dict[str, Any]],
    ) -> None:
        """Store one step of each env. A single env may leave out the env axis.

        As in SB3's own buffer, `action` is already scaled, and `next_obs` has final observations.
        """
        lead = (self.n_envs,)
        terminated = truncated = done = np.atleast_1d(done)
        if np.count_nonzero(done):
            timed_out = np.array([info.get("TimeLimit.truncated", False) for info in infos])
            truncated = np.logical_and(done, timed_out) & self.handle_timeout_termination
            terminated = np.logical_and(done, ~truncated)
        obs = stored_obs("obs", obs, self.observation_space, lead)
        next_obs = stored_obs("next_obs", next_obs, self.observation_space, lead)
        action = stored_action(action, self.action_space, lead)
        self._apply_errors()
        self._buffer.add(obs, action, next_obs, np.atleast_1d(reward), terminated, truncated)
        self._update_position()

    def extend_recorded(self, **rows: Any) -> None:
        """The inner buffer's `extend`, for `[time, n_envs, ...]` steps as the envs saw them."""
        lead, space = np.shape(rows["reward"]), self.observation_space
        for name in "obs", "next_obs":
            rows[name] = stored_obs(name, channels_first(rows[name], space), space, lead)
        action = stored_action(rows["action"], self.action_space, lead)
        rows["action"] = scaled(action, self.action_space)
        if not self.handle_timeout_termination:
            rows["terminated"] = np.logical_or(rows["terminated"], rows["truncated"])
        self.buffer.extend(**rows)
        self._update_position()

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """A batch, normalized by a `VecNormalize`. Only a loss in `train` is weighted."""
        if model := _calling_model("train"):
            self._check_discount(model)
            self._check_n_steps(model)
        if env is None:
            batch = self.buffer.sample(batch_size)
        else:
            batch = self._normalized_batch(batch_size, env)
        rewards, dones = batch.reward.unsqueeze_(1), batch.terminated.float().unsqueeze_(1)
        if model is not None and getattr(self._buffer, "alpha", 0) > 0:
            weighting = Weighting(batch.per_weights.unsqueeze_(1))
            rewards, self._pending = weighting.mark(rewards), (batch.idxs, weighting)
        kind: Any = DictReplayBufferSamples if isinstance(batch.obs, dict) else ReplayBufferSamples
        obs, next_obs = _map(_as_column, (batch.obs, batch.next_obs))
        return kind(obs, batch.action, next_obs, dones, rewards, batch.discount.unsqueeze_(1))

    def _buffer_for(self, device: torch.device) -> Any:
        """The up-to-date buffer, delivering to `device`. Loading may have changed the model's."""
        self._apply_errors()
        self._buffer.device = device
        return self._buffer

    def _apply_errors(self) -> None:
        if self._pending:
            (idxs, weighting), self._pending = self._pending, None
            if not (errors := weighting.errors):
                raise UnweightedLossError("the rewards of its last batch reached no loss")
            mean = errors[0] if len(errors) == 1 else torch.stack(errors).abs().mean(0)
            self._buffer.update_priorities(idxs, mean)

    def _update_position(self) -> None:
        laps, self.pos = divmod(-(-self._buffer.num_added // self.n_envs), self.buffer_size)
        self.full = laps > 0

    def _check_discount(self, model: Any) -> None:
        if model is not None and abs(model.gamma - self._buffer.gamma) > 1e-9:
            raise ValueError(
                f"the replay buffer has gamma={self._buffer.gamma}, but the model has {model.gamma}"
            )

    def _check_n_steps(self, model: OffPolicyAlgorithm) -> None:
        if model.n_steps not in (1, self._buffer.n_step):  # 1 is SB3's default, and no choice
            raise ValueError(
                f"the replay buffer has n_step={self._buffer.n_step}, but the model has "
                f"n_steps={model.n_steps}; set model.n_steps to the buffer's"
            )

    def _normalized_batch(self, batch_size: int, env: Any) -> Batch:
        """`VecNormalize` works on arrays, so this batch stops on the host."""
        batch = self._buffer_for(_CPU).sample(batch_size)
        batch.reward = self._normalized_rewards(batch, env)
        batch.obs, batch.next_obs = _normalized(batch.obs, env), _normalized(batch.next_obs, env)
        return batch if self.device == _CPU else batch.to(self.device)

    def _normalized_rewards(self, batch: Batch, env: Any) -> torch.Tensor:
        """Each reward is scaled and clipped before the n-step sum."""
        ahead = np.arange(self._buffer.n_step)
        rewards = self._buffer.rewards(self._buffer.shift(batch.idxs[:, None], ahead))
        discounts = self._buffer.gamma**ahead * (ahead < batch.n_step.numpy()[:, None])
        return torch.from_numpy((env.normalize_reward(rewards) * discounts).sum(1, np.float32))


def _normalized(obs: Any, env: Any) -> Any:
    return _map(torch.from_numpy, env.normalize_obs(_map(torch.Tensor.numpy, obs)))


def _as_column(obs: torch.Tensor) -> torch.Tensor:
    """SB3 keeps a Discrete observation as `[B, 1]`."""
    return obs if obs.ndim > 1 else obs.unsqueeze_(1)


def _calling_model(method: str) -> OffPolicyAlgorithm | None:
    """The model whose `method` led to this call, if any.

    SB3 tells a custom buffer neither the model's settings nor whom a batch is for.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == method:
            model = frame.f_locals.get("self")
            if isinstance(model, OffPolicyAlgorithm):
                return model
    return None
