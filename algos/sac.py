"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al., 2018).

The actor and the critics share one torso, which only the critics' loss trains.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from algos.algorithm import Algorithm, frozen_copy
from algos.lessons import Lesson
from algos.networks import MLP, Policy

_LOG_STD_RANGE = -20.0, 2.0
_LOG_DENSITY_OFFSET = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)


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

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Actions in [-1, 1], and their log densities."""
        mean, log_std = self.head(features).chunk(2, -1)
        log_std = log_std.clamp(*_LOG_STD_RANGE)
        noise = torch.randn_like(mean)
        raw = torch.addcmul(mean, log_std.exp(), noise)
        # log(1 - tanh(x) ** 2) = 2 * (log 2 - x - softplus(-2 x)), which stays finite
        stretch = raw + functional.softplus(-2 * raw)
        log_density = 2 * stretch - log_std - (0.5 * noise.square() + _LOG_DENSITY_OFFSET)
        return raw.tanh(), log_density.sum(-1)

    def choose(self, features: Tensor, explore: bool) -> Any:
        unit = self.sample(features)[0] if explore else self.head(features).chunk(2, -1)[0].tanh()
        space = self._space
        action = torch.addcmul(self.center, self.radius, unit).numpy(force=True)
        return action.reshape(-1, *space.shape).astype(space.dtype).clip(space.low, space.high)


class SAC(Algorithm):
    """Maximizes return plus entropy, with the entropy held near minus the number of actions."""

    actor: GaussianPolicy

    def __init__(self, obs_space: Any, action_space: Any, settings: Any) -> None:
        super().__init__(settings)
        actor = self.actor = GaussianPolicy(obs_space, action_space, settings)
        sizes = [actor.torso.size + actor.num_actions, *settings.hidden, 1]
        self.critics = nn.ModuleList([MLP(sizes), MLP(sizes)])
        self.target_torso, self.target_critics = frozen_copy(actor.torso), frozen_copy(self.critics)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.temperature)))
        self.to(settings.device)

        self._online: list[Any] = [*actor.torso.parameters(), *self.critics.parameters()]
        self._targets: list[Any] = [
            *self.target_torso.parameters(),
            *self.target_critics.parameters(),
        ]
        self._descend_critics = self._descent(self._online)
        self._descend_actor = self._descent([*actor.head.parameters(), self.log_temperature])
        self._critic_loss = self._compiled(self.critic_loss)
        self._actor_loss = self._compiled(self.actor_loss)

    def critic_loss(self, lesson: Lesson) -> tuple[Tensor, Tensor, Tensor]:
        """The critics' weighted squared error, their mean absolute errors, and the features."""
        actor = self.actor
        features, next_features = lesson.features(actor.torso)
        with torch.no_grad():
            next_action, log_density = actor.sample(next_features)
            target_features = lesson.next_features(self.target_torso)
            next_value = _values(self.target_critics, target_features, next_action).amin(0)
            next_value -= self.log_temperature.exp() * log_density
            wanted = torch.addcmul(lesson.returns, lesson.discount, next_value)
        action = (lesson.action.reshape(len(wanted), -1).float() - actor.center) / actor.radius
        errors = _values(self.critics, features, action) - wanted
        loss = lesson.weighted_mean(errors.square().mean(0))
        return loss, errors.detach().abs().mean(0), features.detach()

    def actor_loss(self, lesson: Lesson, features: Tensor) -> Tensor:
        """The sum of the actor's loss and the temperature's, which share no parameter."""
        action, log_density = self.actor.sample(features)
        value = _values(self.critics, features, action).min(0).values
        policy_losses = self.log_temperature.detach().exp() * log_density - value
        excess_entropy = self.actor.num_actions - log_density.detach()
        return lesson.mean(policy_losses + self.log_temperature * excess_entropy)

    def learn(self, lesson: Lesson) -> tuple[Tensor, Tensor]:
        loss, errors, features = self._critic_loss(lesson)
        self._descend_critics(loss)
        self._descend_actor(self._actor_loss(lesson, features))
        with torch.no_grad():
            torch._foreach_lerp_(self._targets, self._online, self.settings.tau)
        return loss, errors


def _values(critics: nn.ModuleList, features: Tensor, action: Tensor) -> Tensor:
    """`[2, B]`: each critic's value of each action."""
    inputs = torch.cat([features, action], -1)
    return torch.stack([critic(inputs).squeeze(1) for critic in critics])
