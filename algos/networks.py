"""The parts that SAC and DQN are built from."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import optree
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from algos.encoders import make_encoder

State = tuple[Tensor, Tensor] | None


class MLP(nn.Module):
    """Linear layers with ReLUs between them."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        # Calling a module, or looking up its parameters, takes longer than a small layer does.
        self._weights: list[Any] = [(layer.weight, layer.bias) for layer in self.layers]

    def forward(self, x: Tensor) -> Tensor:
        for weight, bias in self._weights[:-1]:
            x = functional.linear(x, weight, bias).relu_()
        return functional.linear(x, *self._weights[-1])


class Torso(nn.Module):
    """Features of an observation, joined by an LSTM's memory of earlier ones if there is one."""

    def __init__(self, space: spaces.Space[Any], memory_size: int | None) -> None:
        super().__init__()
        self.encoder = make_encoder(space)
        self.size = self.encoder.size + (memory_size or 0)
        self.memory_size = memory_size
        if memory_size:
            self.embedding = nn.Sequential(nn.Linear(self.encoder.size, memory_size), nn.ReLU())
            self.lstm = nn.LSTM(memory_size, memory_size)

    def step(self, obs: Any, state: State) -> tuple[Tensor, State]:
        """The features of one `[B, ...]` observation, and the state after it."""
        features = self.encoder(obs)
        if state is None:
            return features, None
        state = self._advance(self.embedding(features), state)
        return torch.cat([features, state[0]], -1), state

    def unroll(self, obs: Any, state: tuple[Tensor, Tensor], valid: Tensor, burn_in: int) -> Tensor:
        """The features of the rows of `[T, S, ...]` sequences that follow the burn-in."""
        if burn_in:
            with torch.no_grad():
                inputs = self.embedding(self.encoder(optree.tree_map(lambda x: x[:burn_in], obs)))
                for row, exists in zip(inputs, valid[:burn_in, :, None]):
                    hidden, cell = self._advance(row, state)  # padding leaves the state as it is
                    state = hidden.where(exists, state[0]), cell.where(exists, state[1])
        features = self.encoder(optree.tree_map(lambda x: x[burn_in:], obs))
        memory, _ = self.lstm(self.embedding(features), (state[0][None], state[1][None]))
        return torch.cat([features, memory], -1)

    def _advance(self, inputs: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        weights: Any = self.lstm.all_weights[0]
        return torch.lstm_cell(inputs, state, *weights)


class Policy(nn.Module):
    """A torso and a head that choose actions."""

    def __init__(self, space: spaces.Space[Any], settings: Any, head_size: int) -> None:
        super().__init__()
        self.is_recurrent = settings.recurrent
        self.device = torch.device(settings.device)
        self.torso = Torso(space, settings.memory_size if settings.recurrent else None)
        self.head = MLP([self.torso.size, *settings.hidden, head_size])

    def initial_state(self, num_envs: int) -> State:
        """The recurrent state at the start of an episode."""
        if not self.torso.memory_size:
            return None
        hidden, cell = torch.zeros(2, num_envs, self.torso.memory_size, device=self.device)
        return hidden, cell

    @torch.no_grad()
    def act(self, obs: Any, state: State = None, explore: bool = False) -> tuple[Any, State]:
        """NumPy actions for a batch of observations, and the next recurrent state."""
        obs = optree.tree_map(self._as_tensor, obs, is_leaf=lambda part: isinstance(part, list))
        if state is None and self.is_recurrent:
            state = self.initial_state(len(optree.tree_leaves(obs)[0]))
        features, state = self.torso.step(obs, state)
        return self.choose(features, explore), state

    def _as_tensor(self, leaf: Any) -> Tensor:
        return torch.as_tensor(leaf, device=self.device)

    def choose(self, features: Tensor, explore: bool) -> Any:
        """NumPy actions for a batch of features."""
        raise NotImplementedError


def forget(state: State, ended: Any) -> State:
    """`state`, back at its start for the envs whose episode has ended."""
    if state is None or not ended.any():
        return state
    keep = torch.as_tensor(~ended, device=state[0].device)[:, None]
    return state[0] * keep, state[1] * keep
