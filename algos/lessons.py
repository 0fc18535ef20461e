"""One flat view of transitions and of sequences, so that each loss is written once."""

from typing import Any

import torch
from torch import Tensor

from algos.networks import Torso
from storages import Batch, SequenceBatch


class Lesson:
    """B transitions, each to be moved toward `returns + discount * value(next features)`.

    `losses @ shares` is the mean of `[B]` losses, and `losses @ weights` is their mean under the
    importance weights.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch: Any = batch
        self.action, self.returns, self.discount = batch.action, batch.reward, batch.discount
        self.shape = batch.reward.shape  # that errors go back to the buffer in
        self.shares = torch.full_like(batch.reward, 1 / self.shape[0])
        self.weights = self.shares * batch.per_weights

    def features(self, torso: Torso) -> tuple[Tensor, Tensor]:
        """The `[B, F]` features of each step, and without gradients those to bootstrap from."""
        return torso.encode(self._batch.obs), self.next_features(torso)

    def next_features(self, torso: Torso) -> Tensor:
        """Only the features to bootstrap from."""
        return torso.encode(self._batch.next_obs).detach()


class SequenceLesson(Lesson):
    """The `length * S` learning steps of sequences. Padding has a share of 0."""

    def __init__(self, batch: SequenceBatch, burn_in: int) -> None:
        self._batch, self._burn_in = batch, burn_in
        self.shape = length, _ = batch.mask.shape
        self.action = batch.action[burn_in : burn_in + length].flatten(0, 1)
        self.returns, self.discount = batch.returns.flatten(), batch.discount.flatten()
        shares = batch.mask / batch.mask.sum()
        self.shares, self.weights = shares.flatten(), (shares * batch.per_weights).flatten()

    def features(self, torso: Torso) -> tuple[Tensor, Tensor]:
        batch, (length, _) = self._batch, self.shape
        rows = torso.unroll(batch.obs, batch.state, batch.valid, self._burn_in)
        next_rows = batch.n_step + torch.arange(length, device=rows.device)[:, None]
        following = rows.detach().take_along_dim(next_rows[..., None], 0)
        return rows[:length].flatten(0, 1), following.flatten(0, 1)

    def next_features(self, torso: Torso) -> Tensor:
        with torch.no_grad():
            return self.features(torso)[1]
