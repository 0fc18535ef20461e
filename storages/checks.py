"""Checks of arguments, with messages that name the argument."""

import math
import operator
from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any

import torch


def integer(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """Return `value` as an int in [low, high]. A whole float such as 1e6 counts."""
    if type(value) is not int:
        whole = int(value) if isinstance(value, float) and value.is_integer() else value
        if isinstance(whole, bool) or not hasattr(whole, "__index__"):
            raise ValueError(f"{name} must be an integer, got {value!r}")
        value = operator.index(whole)
    if not low <= value <= high:
        limit = f"at least {low}" if value < low else f"at most {high}"
        raise ValueError(f"{name} must be {limit}, got {value}")
    return value


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` as a finite float in [low, high]."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be in [{low:g}, {high:g}], got {value}")
    return float(value)


def positive(name: str, value: Any, high: float = math.inf) -> float:
    """Return `value` as a finite float in (0, high]."""
    if number(name, value) <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return number(name, value, 0, high)


def flag(name: str, value: Any) -> bool:
    """Return `value`, which must be True or False."""
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return value


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value`, which must be one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def has_method(name: str, value: Any, *methods: str) -> Any:
    """Return `value`, which must be an instance with these methods."""
    if isinstance(value, type) or not all(hasattr(value, method) for method in methods):
        raise ValueError(f"{name} must be an instance of a {name.title()} subclass, got {value!r}")
    return value


def alike(fault: str, descriptions: Sequence[Sequence[str]]) -> None:
    """Raise unless all descriptions have the same lines, and name those that differ."""
    first = descriptions[0]
    for other in descriptions[1:]:
        if other != first:
            own = [line for line in first if line not in other]
            others = [line for line in other if line not in first]
            own, others = (own, others) if own or others else (list(first), list(other))
            raise ValueError(f"{fault}: one has {own}, and another {others}")


def device(name: str, value: Any) -> torch.device:
    """Return `value` as a torch device that this machine has."""
    try:
        return torch.empty(0, device=torch.device(value)).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{name}={value!r} is not a usable torch device: {reason}") from None
