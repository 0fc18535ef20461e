"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al., 2018).

The actor and the critics share one torso, which only the critics' loss trains.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from algos.algorithm import Algorithm, frozen_copy
from algos.lessons import Lesson
from algos.mlp import MLP
from algos.networks import Policy

_LOG_STD_RANGE = -20.0, 2.0
_LOG_DENSITY_OFFSET = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)


class SquashedDraw:
    """`action = tanh(mean + std * noise)`, from a head's `[B, 2 * actions]` means and log stds."""

    def __init__(self, output: Tensor) -> None:
        mean, self._asked_log_std = output.chunk(2, 1)
        self._log_std = self._asked_log_std.clamp(*_LOG_STD_RANGE)
        self._noise = torch.randn_like(self._log_std)
        self._offset = self._log_std.exp() * self._noise
        self._raw = mean + self._offset
        self.action = self._raw.tanh()

    def log_density(self) -> Tensor:
        """`[B]`. It uses -log(1 - tanh(x) ** 2) = 2 log(e ** x + e ** -x) - 2 log 2."""
        stretch = torch.logaddexp(self._raw, -self._raw)
        terms = self._log_std.sub(stretch, alpha=2).addcmul_(self._noise, self._noise, value=0.5)
        return -_LOG_DENSITY_OFFSET * terms.shape[1] - terms.sum(1)

    def backward(self, d_action: Tensor, d_log_density: Tensor) -> Tensor:
        """The gradient with respect to the head's output, for a `[B, 1]` `d_log_density`."""
        action = self.action
        d_mean = d_action + action * (2 * d_log_density - d_action * action)
        d_log_std = d_mean * self._offset - d_log_density
        return torch.cat([d_mean, d_log_std * (self._log_std == self._asked_log_std)], 1)


class GaussianPolicy(Policy):
    """A Gaussian squashed by tanh, and scaled from [-1, 1] to the env's bounds."""

    center: Tensor
    radius: Tensor

    def __init__(self, obs_space: Any, action_space: Any, settings: Any) -> None:
        if not isinstance(action_space, spaces.Box) or action_space.dtype.kind != "f":
            hint = "; use dqn" if isinstance(action_space, spaces.Discrete) else ""
            raise ValueError(
                f"SAC needs a continuous action space, but the env has {action_space}{hint}"
            )
        if not action_space.is_bounded():
            raise ValueError(f"SAC needs bounded actions, but the env has {action_space}")
        self.num_actions, self._space = math.prod(action_space.shape), action_space
        super().__init__(obs_space, settings, 2 * self.num_actions)
        low, high = (
            torch.tensor(np.stack([action_space.low, action_space.high])).float().view(2, -1)
        )
        self.register_buffer("center", (high + low) / 2)
        self.register_buffer("radius", ((high - low) / 2).clamp(min=1e-12))

    def choose(self, features: Tensor, explore: bool) -> Any:
        output = self.head.forward(features)
        unit = SquashedDraw(output).action if explore else output[:, : self.num_actions].tanh()
        space = self._space
        action = torch.addcmul(self.center, self.radius, unit).numpy(force=True)
        return action.reshape(-1, *space.shape).astype(space.dtype).clip(space.low, space.high)


class SAC(Algorithm):
    """Maximizes return plus entropy, with the entropy held near minus the number of actions."""

    actor: GaussianPolicy

    def __init__(self, obs_space: Any, action_space: Any, settings: Any) -> None:
        super().__init__(settings)
        with torch.device("cpu"):  # so that a seed gives the same weights on any device
            actor = self.actor = GaussianPolicy(obs_space, action_space, settings)
            sizes = [actor.torso.size + actor.num_actions, *settings.hidden, 1]
            self.critics = MLP(sizes, members=2)
            self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.temperature)), False)
        self.target_torso, self.target_critics = frozen_copy(actor.torso), frozen_copy(self.critics)
        self.to(settings.device)

        self._online: list[Any] = [*self.critics.parameters(), *actor.torso.parameters()]
        self._targets: list[Any] = [
            *self.target_critics.parameters(),
            *self.target_torso.parameters(),
        ]
        self._critic_optimizer = self._adam(self._online)
        self._actor_optimizer = self._adam([*actor.head.parameters(), self.log_temperature])
        self._critic_gradients = self._without_autograd(self.critic_gradients)
        self._actor_gradients = self._without_autograd(self.actor_gradients)

    def learn(self, lesson: Lesson) -> tuple[Tensor, Tensor]:
        torso = self.actor.torso
        features, next_features = lesson.features(torso)
        target_features = lesson.next_features(self.target_torso)
        loss, errors, gradients, deltas = self._critic_gradients(
            lesson, features, next_features, target_features
        )
        if features.requires_grad:
            d_features = self.critics.d_inputs(deltas, slice(torso.size)).sum(0)
            gradients += torso.gradients(features, d_features)
        self._critic_optimizer.step(gradients)
        self._actor_optimizer.step(self._actor_gradients(lesson, features))
        with torch.no_grad():
            torch._foreach_lerp_(self._targets, self._online, self.settings.tau)
        return loss, errors

    def critic_gradients(
        self, lesson: Lesson, features: Tensor, next_features: Tensor, target_features: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
        """The critics' weighted squared error, mean absolute errors, gradients and deltas."""
        actor, critics = self.actor, self.critics
        draw = SquashedDraw(actor.head.forward(next_features))
        next_values = self.target_critics.forward(_for_both(target_features, draw.action))
        soft_value = next_values.amin((0, 2)) - self.log_temperature.exp() * draw.log_density()
        wanted = torch.addcmul(lesson.returns, lesson.discount, soft_value)

        action = (lesson.action.reshape(len(wanted), -1).float() - actor.center) / actor.radius
        trace = critics.trace(_for_both(features, action))
        errors = trace[-1].view(2, -1) - wanted
        d_values = lesson.weights * errors
        deltas = critics.backward(trace, d_values.view(2, -1, 1))
        loss = (d_values * errors).sum() / 2
        return loss, errors.abs().mean(0), critics.gradients(trace, deltas), deltas

    def actor_gradients(self, lesson: Lesson, features: Tensor) -> list[Tensor]:
        """The gradients of the head and the log temperature, for the mean of two losses.

        They are `temperature * log density - the lower critic's value`, and
        `log temperature * (entropy - its target)`.
        """
        actor, critics, shares = self.actor, self.critics, lesson.shares.view(-1, 1)
        trace = actor.head.trace(features)
        draw = SquashedDraw(trace[-1])
        judged = critics.trace(_for_both(features, draw.action))
        first_is_lower = torch.le(*judged[-1])
        d_values = torch.stack([first_is_lower, ~first_is_lower]) * -shares
        action_columns = slice(actor.torso.size, None)
        d_action = critics.d_inputs(critics.backward(judged, d_values), action_columns).sum(0)
        d_output = draw.backward(d_action, self.log_temperature.exp() * shares)
        d_log_temperature = lesson.shares.dot(actor.num_actions - draw.log_density())
        return [
            *actor.head.gradients(trace, actor.head.backward(trace, d_output)),
            d_log_temperature,
        ]


def _for_both(features: Tensor, action: Tensor) -> Tensor:
    """The `[2, B, ...]` input of the twin critics."""
    return torch.cat([features, action], 1).expand(2, -1, -1)
