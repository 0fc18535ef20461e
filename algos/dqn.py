"""Deep Q-learning with double Q-learning (van Hasselt et al., 2016) and the Huber loss."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from algos.algorithm import Algorithm, frozen_copy
from algos.lessons import Lesson
from algos.networks import Policy


class QPolicy(Policy):
    """Takes the action with the largest value."""

    def __init__(self, obs_space: Any, action_space: Any, settings: Any) -> None:
        if not isinstance(action_space, spaces.Discrete):
            hint = "; use sac" if isinstance(action_space, spaces.Box) else ""
            raise ValueError(
                f"DQN needs a Discrete action space, but the env has {action_space}{hint}"
            )
        super().__init__(obs_space, settings, int(action_space.n))
        self.first_action, self.num_actions = int(action_space.start), int(action_space.n)

    def choose(self, features: Tensor, explore: bool) -> Any:
        return self.head.forward(features).numpy(force=True).argmax(-1) + self.first_action


class DQN(Algorithm):
    """The online network picks the next action, and the target network values it."""

    actor: QPolicy

    def __init__(self, obs_space: Any, action_space: Any, settings: Any) -> None:
        super().__init__(settings)
        with torch.device("cpu"):  # so that a seed gives the same weights on any device
            self.actor = QPolicy(obs_space, action_space, settings)
        self.target = frozen_copy(self.actor)
        self.to(settings.device)
        self._optimizer = self._adam(
            [*self.actor.head.parameters(), *self.actor.torso.parameters()]
        )
        self._gradients = self._without_autograd(self.gradients)

    def learn(self, lesson: Lesson) -> tuple[Tensor, Tensor]:
        features, next_features = lesson.features(self.actor.torso)
        target_features = lesson.next_features(self.target.torso)
        loss, errors, gradients, deltas = self._gradients(
            lesson, features, next_features, target_features
        )
        if features.requires_grad:
            gradients += self.actor.torso.gradients(features, self.actor.head.d_inputs(deltas))
        self._optimizer.step(gradients)
        if self.num_updates % self.settings.target_every == 0:
            self.target.load_state_dict(self.actor.state_dict())
        return loss, errors

    def gradients(
        self, lesson: Lesson, features: Tensor, next_features: Tensor, target_features: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
        """The weighted Huber loss, the errors, and the head's gradients and deltas."""
        actor, head = self.actor, self.actor.head
        best = head.forward(next_features).argmax(1, keepdim=True)
        next_value = self.target.head.forward(target_features).gather(1, best).view(-1)
        wanted = torch.addcmul(lesson.returns, lesson.discount, next_value)

        action = lesson.action.long().view(-1, 1)
        if actor.first_action:  # a sequence's zero padding may then be no action
            action = (action - actor.first_action).clamp(0, actor.num_actions - 1)
        trace = head.trace(features)
        errors = trace[-1].gather(1, action).view(-1) - wanted
        slopes = errors.clamp(-1, 1)  # the loss is slope * (error - slope / 2)
        d_value = lesson.weights * slopes
        deltas = head.backward(
            trace, torch.zeros_like(trace[-1]).scatter_(1, action, d_value.view(-1, 1))
        )
        loss = d_value.dot(errors.sub(slopes, alpha=0.5))
        return loss, errors, head.gradients(trace, deltas), deltas

    def exploration(self, steps: int) -> float:
        settings = self.settings
        left = 1 - steps / max(1, settings.exploration_share * settings.steps)
        falling = settings.final_exploration + (1 - settings.final_exploration) * max(0, left)
        return max(super().exploration(steps), falling)
