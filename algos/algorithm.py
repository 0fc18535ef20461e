"""What the training loop asks of an algorithm."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from algos.adam import Adam
from algos.lessons import Lesson, SequenceLesson
from algos.networks import Policy
from storages import Batch, SequenceBatch, Sequences, checks

Module = TypeVar("Module", bound=nn.Module)
Function = TypeVar("Function", bound=Callable[..., Any])


class Algorithm(nn.Module):
    """An actor, and the update that improves it. `update` never waits for a GPU."""

    actor: Policy

    def __init__(self, settings: Any) -> None:
        super().__init__()
        self.settings, self.gamma = settings, settings.gamma
        self.sequences = None
        if settings.recurrent:
            self.sequences = Sequences(settings.sequence_length, settings.burn_in, settings.overlap)
        self.optimizers: list[Adam] = []
        self.num_updates = 0

    def update(self, batch: Batch | SequenceBatch) -> dict[str, Tensor]:
        """Take one gradient step, and return its "loss" and the "errors" for the buffer."""
        if isinstance(batch, SequenceBatch):
            lesson: Lesson = SequenceLesson(batch, self.settings.burn_in)
        else:
            lesson = Lesson(batch)
        self.num_updates += 1
        loss, errors = self.learn(lesson)
        return {"loss": loss, "errors": errors.view(lesson.shape)}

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
            optimizer.learning_rate = settings.learning_rate * share

    def get_extra_state(self) -> dict[str, Any]:
        return {"optimizers": self._optimizer_state(), "num_updates": self.num_updates}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.num_updates = checks.integer("num_updates", state["num_updates"], low=0)
        for tensor, saved in zip(self._optimizer_state(), state["optimizers"], strict=True):
            tensor.copy_(saved)
        for count, *moments in (optimizer.state for optimizer in self.optimizers):
            if count < 0 or any((squares < 0).any() for squares in moments[len(moments) // 2 :]):
                raise ValueError("an optimizer has a negative count or mean square")

    def _optimizer_state(self) -> list[Tensor]:
        return [tensor for optimizer in self.optimizers for tensor in optimizer.state]

    def _adam(self, parameters: Iterable[Tensor]) -> Adam:
        """An optimizer that is annealed and saved with the algorithm."""
        self.optimizers.append(Adam(parameters, self.settings.learning_rate))
        return self.optimizers[-1]

    def _without_autograd(self, function: Function) -> Function:
        """`function`, compiled if the settings ask for that, for gradients that it writes out."""
        if self.settings.compile:
            return torch.no_grad()(torch.compile(function))  # type: ignore[return-value]
        return torch.inference_mode()(function)


def frozen_copy(module: Module) -> Module:
    """A copy to serve as a target network."""
    return copy.deepcopy(module).requires_grad_(False)
