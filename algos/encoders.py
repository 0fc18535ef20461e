"""Turning an observation of any gymnasium space into one vector of features."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

_IMAGE_FEATURES = 512
_MAX_LAST_CHANNELS = 4
_MIN_LARGE_IMAGE = 36  # the smallest side that the strided convolutions fit


class Encoder(nn.Module):
    """Maps `[..., *space.shape]` to `[..., size]`."""

    size: int


def make_encoder(space: spaces.Space[Any]) -> Encoder:
    """The encoder that suits a space."""
    if isinstance(space, spaces.Dict):
        return _Joined(dict(space.spaces))
    if isinstance(space, spaces.Tuple):
        return _Joined(dict(enumerate(space.spaces)))
    if isinstance(space, spaces.Discrete):
        return _OneHot(np.asarray(space.n), np.asarray(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return _OneHot(space.nvec, space.start)
    if isinstance(space, spaces.Box) and _is_image(space):
        return _Convolutions(space)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return _Flat(space.shape)
    raise ValueError(f"observations of {type(space).__name__} spaces are not supported")


def has_images(space: spaces.Space[Any]) -> bool:
    """Whether a space holds an image."""
    if isinstance(space, spaces.Dict):
        return any(map(has_images, space.values()))
    if isinstance(space, spaces.Tuple):
        return any(map(has_images, space))
    return isinstance(space, spaces.Box) and _is_image(space)


def _is_image(space: spaces.Box) -> bool:
    if len(space.shape) == 2:
        return space.dtype == np.uint8 and min(space.shape) >= _MIN_LARGE_IMAGE
    return len(space.shape) in (3, 4) and sorted(space.shape)[-2] > _MAX_LAST_CHANNELS


class _Flat(Encoder):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.size, self._axes = math.prod(shape), len(shape)

    def forward(self, obs: Tensor) -> Tensor:
        if self._axes != 1:
            obs = obs.reshape(*obs.shape[: obs.ndim - self._axes], self.size)
        return obs.float()


class _OneHot(Encoder):
    offsets: Tensor

    def __init__(self, counts: np.ndarray, starts: np.ndarray) -> None:
        super().__init__()
        self.size, self._axes = int(counts.sum()), counts.ndim
        offsets = np.cumsum(counts) - counts.ravel() - starts.ravel()
        self.register_buffer("offsets", torch.as_tensor(offsets.astype(np.int64)))

    def forward(self, obs: Tensor) -> Tensor:
        lead = obs.shape[: obs.ndim - self._axes]
        hot = obs.reshape(*lead, len(self.offsets)).long() + self.offsets
        hot = hot.clamp(0, self.size - 1)  # a sequence's zero padding may lie outside the space
        return torch.zeros(*lead, self.size, device=obs.device).scatter(-1, hot, 1.0)


class _Convolutions(Encoder):
    """The network of Mnih et al. (2015), or one small convolution for a grid."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.size, self._axes = _IMAGE_FEATURES, len(space.shape)
        self._channels_last = self._axes > 2 and space.shape[-1] < space.shape[-3]
        self._scale = 1 / 255 if space.dtype == np.uint8 and space.high.max() == 255 else 1.0
        example = self._as_images(torch.zeros(1, *space.shape))
        channels = example.shape[1]
        large = min(example.shape[2:]) >= _MIN_LARGE_IMAGE
        layers: list[nn.Module] = []
        for width, kernel, stride in (
            [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(32, 3, 1)]
        ):
            layers += [nn.Conv2d(channels, width, kernel, stride, int(not large)), nn.ReLU()]
            channels = width
        flat_size = nn.Sequential(*layers)(example).numel()
        self.layers = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(flat_size, self.size), nn.ReLU()
        )

    def forward(self, obs: Tensor) -> Tensor:
        features = self.layers(self._as_images(obs).float() * self._scale)
        return features.view(*obs.shape[: obs.ndim - self._axes], self.size)

    def _as_images(self, obs: Tensor) -> Tensor:
        obs = obs.reshape(-1, *obs.shape[obs.ndim - self._axes :])
        if self._channels_last:
            obs = obs.movedim(-1, -3)
        return obs.reshape(len(obs), -1, *obs.shape[-2:])


class _Joined(Encoder):
    def __init__(self, parts: dict[Any, spaces.Space[Any]]) -> None:
        super().__init__()
        encoders = [make_encoder(space) for space in parts.values()]
        self._keys, self.parts = list(parts), nn.ModuleList(encoders)
        self.size = sum(encoder.size for encoder in encoders)

    def forward(self, obs: Any) -> Tensor:
        return torch.cat([part(obs[key]) for key, part in zip(self._keys, self.parts)], -1)
