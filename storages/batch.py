"""What a buffer hands to a learner."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

ArrayT = TypeVar("ArrayT", np.ndarray, Tensor)
Class = TypeVar("Class", bound=type)


def as_pytree(cls: Class) -> Class:
    """Register a dataclass with torch. Ints and Nones are context, so leaves are tensors."""

    def flatten(batch: Any) -> tuple[list[Any], Any]:
        values = [(field.name, getattr(batch, field.name)) for field in dataclasses.fields(batch)]
        fixed = tuple((name, value) for name, value in values if isinstance(value, int | None))
        children = [(name, value) for name, value in values if not isinstance(value, int | None)]
        return [value for _, value in children], (tuple(name for name, _ in children), fixed)

    def flatten_with_keys(batch: Any) -> tuple[list[Any], Any]:
        children, context = flatten(batch)
        return list(zip(map(pytree.GetAttrKey, context[0]), children)), context

    def unflatten(children: Any, context: Any) -> Any:
        return cls(**dict(zip(context[0], children)), **dict(context[1]))

    pytree.register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)
    return cls


@as_pytree
@dataclass(eq=False)
class Batch:
    """B n-step transitions. The learning target is `reward + discount * value(next_obs)`."""

    obs: Any
    action: Any
    extras: dict[str, Any]
    next_obs: Any  # the observation to bootstrap from
    reward: Tensor  # the discounted sum over the steps taken
    n_step: Tensor  # the steps taken
    terminated: Tensor  # the last of them was terminated or terminal
    discount: Tensor  # gamma ** n_step, or 0 where terminated
    per_weights: Tensor
    idxs: Tensor  # on the CPU
    ck: int  # how many of the newest items the batch was drawn from


@as_pytree
@dataclass(eq=False)
class SequenceBatch:
    """S time-major sequences of T = burn_in + length + n_step rows, padded with zeros.

    Learning step t is row `burn_in + t`, and bootstraps from row `burn_in + t + n_step[t]`.
    """

    obs: Any  # [T, S, ...]; an episode's final observation follows its last step
    action: Any  # [T, S, ...]
    extras: dict[str, Any]  # [T, S, ...]
    state: Any  # [S, ...], from before the first valid row; None if no state was added
    reward: Tensor  # [T, S]
    terminated: Tensor  # [T, S]
    valid: Tensor  # [T, S]; the row holds an observation
    mask: Tensor  # [length, S]; the learning step exists
    returns: Tensor  # [length, S]
    discount: Tensor  # [length, S]
    n_step: Tensor  # [length, S]
    per_weights: Tensor  # [S]
    idxs: Tensor  # [S], on the CPU
    ck: int

    def flat(self) -> "SequenceBatch":
        """This batch with each `[rows, S, ...]` field as `[S * rows, ...]`, sequence-major."""
        names = vars(self).keys() - {"state", "per_weights", "idxs", "ck"}
        time_major = {name: getattr(self, name) for name in names}
        flattened = pytree.tree_map(lambda rows: dim0_reshape(rows, 0, len(rows)), time_major)
        return dataclasses.replace(self, **flattened)


@as_pytree
@dataclass(eq=False)
class RolloutBatch:
    """B steps of a rollout."""

    obs: Any
    action: Any
    extras: dict[str, Any]
    values: Tensor
    log_probs: Tensor
    advantages: Tensor  # not normalized
    returns: Tensor  # advantages + values
    idxs: Tensor  # on the CPU


def dim0_reshape(array: ArrayT, start: int, end: int) -> ArrayT:
    """Rows `start:end` of a `[time, num_proc, ...]` array, one column after another."""
    if not isinstance(array, np.ndarray | torch.Tensor) or array.ndim < 2:
        raise ValueError("dim0_reshape needs an array or tensor of shape [time, num_proc, ...]")
    if not 0 <= start <= end <= len(array):
        raise ValueError(f"rows {start}:{end} are not within the array's {len(array)} rows")
    columns = array[start:end].swapaxes(0, 1)
    return columns.reshape(array.shape[1] * (end - start), *array.shape[2:])
