"""A multilayer perceptron with its backward pass written out.

Autograd's bookkeeping takes longer than small layers do, and it computes gradients that nobody
asked for. `d_x` names the gradient of a loss with respect to `x`.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

_through_relu = torch.ops.aten.threshold_backward.grad_input


class MLP(nn.Module):
    """Linear layers with ReLUs between them, initialized as `nn.Linear` is.

    With `members`, that many networks run as one, on `[members, B, ...]` tensors. Each then stays
    in the cache of its own thread.
    """

    def __init__(self, sizes: Sequence[int], members: int | None = None) -> None:
        super().__init__()
        lead = (members,) if members else ()
        self._product: Any = _products if members else torch.mm
        # Looking up a module's parameter takes longer than a small layer does.
        self._layers: list[Any] = []
        for index, (fan_in, fan_out) in enumerate(pairwise(sizes)):
            weight, bias = (_uniform((*lead, rows, fan_out), fan_in**-0.5) for rows in (fan_in, 1))
            self.register_parameter(f"weight{index}", weight)
            self.register_parameter(f"bias{index}", bias)
            self._layers.append((weight, bias))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.trace(inputs)[-1]

    def trace(self, inputs: Tensor) -> list[Tensor]:
        """The input of each layer, and then the output."""
        trace = [inputs]
        for weight, bias in self._layers:
            if len(trace) > 1:
                trace[-1].relu_()
            trace.append(self._product(trace[-1], weight).add_(bias))
        return trace

    def backward(self, trace: list[Tensor], d_output: Tensor) -> list[Tensor]:
        """The deltas: the gradient with respect to each layer's output, before its ReLU."""
        deltas = [d_output]
        for (weight, _), inputs in zip(self._layers[:0:-1], trace[-2:0:-1]):
            delta = self._product(deltas[0], weight.mT)
            deltas.insert(0, _through_relu(delta, inputs, 0, grad_input=delta))
        return deltas

    def gradients(self, trace: list[Tensor], deltas: list[Tensor]) -> list[Tensor]:
        """The gradient of each parameter, in the order of `parameters()`."""
        gradients: list[Tensor] = []
        for inputs, delta in zip(trace, deltas):
            gradients += self._product(inputs.mT, delta), delta.sum(-2, keepdim=True)
        return gradients

    def d_inputs(self, deltas: list[Tensor], columns: slice = slice(None)) -> Tensor:
        """The gradient with respect to some columns of the input."""
        return self._product(deltas[0], self._layers[0][0][..., columns, :].mT)


def _products(left: Tensor, right: Tensor) -> Tensor:
    """`bmm`, which on the CPU is ten times too slow where `right` is one row or one column."""
    members, rows, columns = right.shape
    if rows == 1:
        return left * right
    if columns == 1:
        return right.flatten().view(members, 1, rows).bmm(left.mT).view(members, -1, 1)
    return left.bmm(right)


def _uniform(shape: tuple[int, ...], bound: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound), requires_grad=False)
