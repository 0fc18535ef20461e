"""One flat view of transitions and of sequences, so that each loss is written once."""

from typing import Any

import torch
from torch import Tensor

from algos.networks import Torso
from storages import Batch, SequenceBatch


class Lesson:
    """B transitions, each to be moved toward `returns + discount * value(next features)`."""

    def __init__(self, batch: Batch) -> None:
        self._batch: Any = batch
        self.action, self.returns, self.discount = batch.action, batch.reward, batch.discount
        self.shape = batch.reward.shape  # that errors go back to the buffer in
        self._weights = batch.per_weights

    def features(self, torso: Torso) -> tuple[Tensor, Tensor]:
        """The `[B, F]` features of each step, and without gradients those to bootstrap from."""
        return torso.encoder(self._batch.obs), self.next_features(torso)

    @torch.no_grad()
    def next_features(self, torso: Torso) -> Tensor:
        """Only the features to bootstrap from."""
        return torso.encoder(self._batch.next_obs)

    def mean(self, losses: Tensor) -> Tensor:
        """The mean of `[B]` losses."""
        return losses.mean()

    def weighted_mean(self, losses: Tensor) -> Tensor:
        """The mean of `[B]` losses under their importance weights."""
        return self.mean(losses * self._weights)


class SequenceLesson(Lesson):
    """The `length * S` learning steps of sequences. Padding counts for nothing."""

    def __init__(self, batch: SequenceBatch, burn_in: int) -> None:
        self._batch, self._burn_in = batch, burn_in
        self.shape = length, _ = batch.mask.shape
        self.action = batch.action[burn_in : burn_in + length].flatten(0, 1)
        self.returns, self.discount = batch.returns.flatten(), batch.discount.flatten()
        self._weights = batch.per_weights.expand(self.shape).flatten()
        self._shares = batch.mask.flatten() / batch.mask.sum()

    def features(self, torso: Torso) -> tuple[Tensor, Tensor]:
        batch, (length, _) = self._batch, self.shape
        rows = torso.unroll(batch.obs, batch.state, batch.valid, self._burn_in)
        next_rows = batch.n_step + torch.arange(length, device=rows.device)[:, None]
        following = rows.detach().take_along_dim(next_rows[..., None], 0)
        return rows[:length].flatten(0, 1), following.flatten(0, 1)

    @torch.no_grad()
    def next_features(self, torso: Torso) -> Tensor:
        return self.features(torso)[1]

    def mean(self, losses: Tensor) -> Tensor:
        return losses @ self._shares
