"""Adam as one call of torch's fused kernel, which `torch.optim` wraps in far slower Python."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
_OPTIONS |= {"weight_decay": 0.0, "amsgrad": False, "maximize": False}


class Adam:
    """`torch.optim.Adam` with its defaults, for parameters that are already on their device."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float) -> None:
        self.learning_rate = learning_rate
        self._parameters = [parameter.detach() for parameter in parameters]
        self._means = list(map(torch.zeros_like, self._parameters))
        self._squares = list(map(torch.zeros_like, self._parameters))
        self._count = self._parameters[0].new_zeros(())
        self.state = [self._count, *self._means, *self._squares]

    def step(self, gradients: list[Tensor]) -> None:
        """Descend. The kernel reads each gradient in storage order, so it must be contiguous."""
        counts = [self._count.add_(1)] * len(gradients)
        tensors: Any = self._parameters, gradients, self._means, self._squares, [], counts
        torch._fused_adam_(*tensors, lr=self.learning_rate, **_OPTIONS)
