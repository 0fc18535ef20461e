"""What a buffer hands to a learner."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import optree
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

ArrayT = TypeVar("ArrayT", np.ndarray, Tensor)
Class = TypeVar("Class", bound=type)


class _Remark:
    """The `ck` in a tree's context. It is no part of the structure, so all are equal."""

    def __init__(self, ck: int) -> None:
        self.ck = ck

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Remark)

    def __hash__(self) -> int:
        return 0


def as_pytree(cls: Class) -> Class:
    """Register a batch with torch. Nones and `ck` are context, so that leaves are tensors."""
    names = [field.name for field in dataclasses.fields(cls) if field.name != "ck"]

    def flatten(batch: Any) -> tuple[list[Any], Any]:
        present = tuple(name for name in names if getattr(batch, name) is not None)
        # Compiled code that looked at ck would be compiled again for each value of it.
        remark = _Remark(0 if torch.compiler.is_compiling() else getattr(batch, "ck", 0))
        return [getattr(batch, name) for name in present], (present, remark)

    def flatten_with_keys(batch: Any) -> tuple[list[Any], Any]:
        children, context = flatten(batch)
        return list(zip(map(pytree.GetAttrKey, context[0]), children)), context

    def unflatten(children: Any, context: Any) -> Any:
        ck = {"ck": context[1].ck} if "ck" in cls.__annotations__ else {}
        return cls(**dict.fromkeys(names) | dict(zip(context[0], children)) | ck)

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
        time_major: Any = {name: getattr(self, name) for name in names}
        flattened: Any = optree.tree_map(lambda rows: dim0_reshape(rows, 0, len(rows)), time_major)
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
