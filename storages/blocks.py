"""Several arrays in one block of bytes, so that one kernel call or one transfer moves them all."""

import math
import sys
from collections.abc import Sequence

import numpy as np
import torch

from storages.fields import Field, wrap
from storages.lowlevel import CACHE_LINE, aligned_zeros

_KEPT_BLOCKS = 3
_MAX_KEPT_BYTES = 256 << 20


class Layout:
    """Where each field's `[*lead, ...]` array lies in a block."""

    def __init__(self, fields: Sequence[Field], leads: Sequence[tuple[int, ...]]) -> None:
        self.fields = fields
        self.shapes = [lead + field.shape for field, lead in zip(fields, leads)]
        self.spans: list[slice] = []
        self.nbytes = 0
        for field, lead in zip(fields, leads):
            stop = self.nbytes + math.prod(lead) * field.nbytes
            self.spans.append(slice(self.nbytes, stop))
            self.nbytes = stop + -stop % CACHE_LINE

    def arrays(self, data: np.ndarray) -> list[np.ndarray]:
        """The fields of a host block."""
        parts = zip(self.fields, self.spans, self.shapes)
        return [data[span].view(field.host_dtype).reshape(shape) for field, span, shape in parts]

    def tensors(self, data: torch.Tensor) -> list[torch.Tensor]:
        """The fields of a device block. `.data` gives each its own autograd version counter."""
        parts = zip(self.fields, self.spans, self.shapes)
        return [data[span].view(field.dtype).view(shape).data for field, span, shape in parts]


class Block:
    """Host bytes, and the arrays in them."""

    def __init__(self, layout: Layout, data: np.ndarray) -> None:
        self.data = data
        self.arrays = tuple(layout.arrays(data))
        self._held = (*self.arrays, data.base)  # a view of a view holds the owner of the bytes
        self._own_references = sum(map(sys.getrefcount, self._held))

    def is_idle(self) -> bool:
        """Whether no tensor uses these bytes any more. Each holds a reference to its array."""
        return sum(map(sys.getrefcount, self._held)) == self._own_references


class Outlet:
    """Lends host blocks to fill, and delivers them as tensors on the CPU.

    A block is lent again once its tensors have died, as fresh pages cost more than filling them.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._blocks: list[Block] = []
        has_raw_bytes = any(field.host_dtype.kind == "V" for field in layout.fields)
        self._wrap = wrap if has_raw_bytes else torch.from_numpy

    def lend(self) -> Block:
        """A block that nothing else reads."""
        for block in self._blocks:
            if block.is_idle():
                return block
        block = Block(self._layout, aligned_zeros((self._layout.nbytes,)))
        if self._layout.nbytes <= _MAX_KEPT_BYTES:
            self._blocks = [block, *self._blocks][:_KEPT_BLOCKS]
        return block

    def deliver(self, block: Block) -> list[torch.Tensor]:
        """The arrays of the block that was lent last, as tensors."""
        return list(map(self._wrap, block.arrays))


class DeviceOutlet(Outlet):
    """Delivers a block to a device in one transfer, which the host does not wait for on CUDA."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__(layout)
        self._device = device

    def lend(self) -> Block:
        # torch reuses pinned memory, and only after the transfer out of it has finished.
        pinned = self._device.type == "cuda"
        self._host = torch.empty(self._layout.nbytes, dtype=torch.uint8, pin_memory=pinned)
        return Block(self._layout, self._host.numpy())

    def deliver(self, block: Block) -> list[torch.Tensor]:
        pinned = self._device.type == "cuda"
        return self._layout.tensors(self._host.to(self._device, non_blocking=pinned))


def outlet(layout: Layout, device: torch.device) -> Outlet:
    """The outlet that delivers to `device`."""
    return Outlet(layout) if device.type == "cpu" else DeviceOutlet(layout, device)
