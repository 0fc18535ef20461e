"""Several arrays in one block of bytes, so that one kernel call or one transfer moves them all."""

import math
import sys
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from storages.fields import Field, wrap
from storages.native.intrinsics import CACHE_LINE, aligned

_MAX_KEPT_BLOCKS, _MAX_KEPT_BYTES = 3, 256 << 20  # for each layout, and for each buffer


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
    The outlets in `group` share one bound on the bytes that they keep.
    """

    def __init__(self, layout: Layout, group: "weakref.WeakSet[Outlet]") -> None:
        self._layout, self._group = layout, group
        self._blocks: list[Block] = []
        has_raw_bytes = any(field.host_dtype.kind == "V" for field in layout.fields)
        self._wrap = wrap if has_raw_bytes else torch.from_numpy
        group.add(self)

    @property
    def nbytes(self) -> int:
        """The bytes of the blocks that are kept."""
        return len(self._blocks) * self._layout.nbytes

    def lend(self) -> Block:
        """A block that nothing else reads."""
        for block in self._blocks:
            if block.is_idle():
                return block
        nbytes = self._layout.nbytes
        block = Block(self._layout, aligned((nbytes,), new=np.empty))
        most = min(_MAX_KEPT_BLOCKS, _MAX_KEPT_BYTES // (nbytes or 1))
        self._blocks = [block, *self._blocks][:most]
        if sum(outlet.nbytes for outlet in self._group) > _MAX_KEPT_BYTES:
            for other in self._group:
                other._blocks = other._blocks if other is self else []
        return block

    def deliver(self, block: Block) -> list[torch.Tensor]:
        """The arrays of the block that was lent last, as tensors."""
        return list(map(self._wrap, block.arrays))


class DeviceOutlet:
    """Delivers a block to a device in one transfer, which the host does not wait for on CUDA."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._device, self._pins = layout, device, device.type == "cuda"

    def lend(self) -> Block:
        """torch reuses pinned memory, and only after the transfer out of it has finished."""
        nbytes = self._layout.nbytes
        self._host = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=self._pins)
        return Block(self._layout, self._host.numpy())

    def deliver(self, block: Block) -> list[torch.Tensor]:
        """The arrays of the block that was lent last, as tensors."""
        sent = self._host.to(self._device, non_blocking=self._pins)
        del self._host
        return self._layout.tensors(sent)
