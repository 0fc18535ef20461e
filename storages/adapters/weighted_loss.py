"""Importance weights for a training loop that has no hook for them.

The loop gets its rewards as a tensor subclass. Whatever it computes from them, such as its target,
stays in that subclass, which then takes over the loss that the target is passed to.
"""

from collections.abc import Callable
from typing import Any

import optree
import torch
from torch.nn import functional

_LOSSES = (
    functional.mse_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
    functional.l1_loss,
)


class UnweightedLossError(RuntimeError):
    """An algorithm's loss is not one that importance weights can be put into."""

    def __init__(self, found: str) -> None:
        super().__init__(
            f"prioritized replay cannot weight this algorithm's loss: {found}. It needs a [B, 1] "
            "target from the rewards, in a mean mse_loss or smooth_l1_loss; otherwise use alpha=0"
        )


class Weighting:
    """The `[B, 1]` weights of one batch, and the errors that its losses have seen."""

    def __init__(self, weights: torch.Tensor) -> None:
        self.weights = weights
        self.errors: list[torch.Tensor] = []  # signed, one for each critic

    def mark(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor`, such that losses against anything made from it are weighted."""
        marked = tensor.as_subclass(_Target)
        marked.weighting = self
        return marked

    def loss(self, function: Callable[..., Any], *pair: torch.Tensor, **options: Any) -> Any:
        """The weighted mean of a loss between two `[B, 1]` tensors."""
        if options["reduction"] != "mean" or {t.shape for t in pair} != {self.weights.shape}:
            shapes = [tuple(tensor.shape) for tensor in pair]
            raise UnweightedLossError(f"it takes the {options['reduction']} over {shapes}")
        self.errors.append(pair[0].data - pair[1].data)
        return (function(*pair, **options | {"reduction": "none"}) * self.weights).mean()


class _Target(torch.Tensor):
    weighting: Weighting

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        given: Any = arguments, options
        marked = [value for value in arguments if isinstance(value, cls)] or [
            leaf for leaf in optree.tree_leaves(given) if isinstance(leaf, cls)
        ]
        with torch._C.DisableTorchFunctionSubclass():
            if function in _LOSSES:
                return marked[0].weighting.loss(function, *arguments, **options)
            result = function(*arguments, **options)
            if type(result) is not torch.Tensor:
                return result
            if result.requires_grad:
                raise UnweightedLossError(f"its target goes into {function.__name__}")
            return marked[0].weighting.mark(result)
