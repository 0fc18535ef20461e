"""What the training loop asks of an algorithm."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from algos.lessons import Lesson, SequenceLesson
from algos.networks import Policy
from storages import Batch, SequenceBatch, Sequences

Module = TypeVar("Module", bound=nn.Module)
Function = TypeVar("Function", bound=Callable[..., Any])


class Algorithm(nn.Module):
    """An actor, and the update that improves it. No update waits for a GPU."""

    actor: Policy

    def __init__(self, settings: Any) -> None:
        super().__init__()
        self.settings, self.gamma = settings, settings.gamma
        self.sequences = None
        if settings.recurrent:
            self.sequences = Sequences(settings.sequence_length, settings.burn_in, settings.overlap)
        self.optimizers: list[torch.optim.Optimizer] = []
        self.num_updates = 0

    def update(self, batch: Batch | SequenceBatch) -> dict[str, Tensor]:
        """Take one gradient step, and return its "loss" and the "errors" for the buffer."""
        if isinstance(batch, SequenceBatch):
            lesson: Lesson = SequenceLesson(batch, self.settings.burn_in)
        else:
            lesson = Lesson(batch)
        self.num_updates += 1
        loss, errors = self.learn(lesson)
        return {"loss": loss.detach(), "errors": errors.view(lesson.shape)}

    def learn(self, lesson: Lesson) -> tuple[Tensor, Tensor]:
        """Take one gradient step, and return the critic's loss and its `[B]` errors."""
        raise NotImplementedError

    def exploration(self, steps: int) -> float:
        """The chance that a random action replaces the actor's, after this many steps."""
        return float(steps < self.settings.learning_starts)

    def anneal(self, steps: int) -> None:
        """Set the step size for this point of the run."""
        settings = self.settings
        share = 1 + (settings.final_learning_rate - 1) * min(1, steps / settings.steps)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = settings.learning_rate * share

    def get_extra_state(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"optimizers": optimizers, "num_updates": self.num_updates}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.num_updates = state["num_updates"]
        for optimizer, saved in zip(self.optimizers, state["optimizers"]):
            optimizer.load_state_dict(saved)

    def _descent(self, parameters: Iterable[nn.Parameter]) -> Callable[[Tensor], None]:
        """A function that takes one Adam step on these parameters, and on no others."""
        chosen = list(parameters)
        optimizer = torch.optim.Adam(chosen, self.settings.learning_rate, fused=True)
        self.optimizers.append(optimizer)

        def descend(loss: Tensor) -> None:
            for parameter, gradient in zip(chosen, torch.autograd.grad(loss, chosen)):
                parameter.grad = gradient.contiguous()  # fused Adam reads it in storage order
            optimizer.step()

        return descend

    def _compiled(self, function: Function) -> Function:
        compiled: Any = torch.compile(function) if self.settings.compile else function
        return compiled


def frozen_copy(module: Module) -> Module:
    """A copy to serve as a target network."""
    return copy.deepcopy(module).requires_grad_(False)
