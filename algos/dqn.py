"""Deep Q-learning with double Q-learning (van Hasselt et al., 2016) and the Huber loss."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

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
        return self.head(features).numpy(force=True).argmax(-1) + self.first_action


class DQN(Algorithm):
    """The online network picks the next action, and the target network values it."""

    actor: QPolicy

    def __init__(self, obs_space: Any, action_space: Any, settings: Any) -> None:
        super().__init__(settings)
        self.actor = QPolicy(obs_space, action_space, settings)
        self.target = frozen_copy(self.actor)
        self.to(settings.device)
        self._descend = self._descent(self.actor.parameters())
        self._loss = self._compiled(self.loss)

    def loss(self, lesson: Lesson) -> tuple[Tensor, Tensor]:
        """The weighted Huber loss, and the errors."""
        actor, target = self.actor, self.target
        features, next_features = lesson.features(actor.torso)
        with torch.no_grad():
            best = actor.head(next_features).argmax(1, keepdim=True)
            next_value = target.head(lesson.next_features(target.torso)).gather(1, best)[:, 0]
            wanted = torch.addcmul(lesson.returns, lesson.discount, next_value)
        action = lesson.action.long()
        if actor.first_action:  # a sequence's zero padding may then be no action
            action = (action - actor.first_action).clamp(0, actor.num_actions - 1)
        value = actor.head(features).gather(1, action[:, None])[:, 0]
        losses = functional.smooth_l1_loss(value, wanted, reduction="none")
        return lesson.weighted_mean(losses), wanted - value.detach()

    def learn(self, lesson: Lesson) -> tuple[Tensor, Tensor]:
        loss, errors = self._loss(lesson)
        self._descend(loss)
        if self.num_updates % self.settings.target_every == 0:
            self.target.load_state_dict(self.actor.state_dict())
        return loss, errors

    def exploration(self, steps: int) -> float:
        settings = self.settings
        left = 1 - steps / max(1, settings.exploration_share * settings.steps)
        falling = settings.final_exploration + (1 - settings.final_exploration) * max(0, left)
        return max(super().exploration(steps), falling)
