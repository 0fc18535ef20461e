"""The tables of `memory`, as tensors on a device. The refs are still planned on the host."""

from typing import Any

import numpy as np
import torch

from storages.blocks import Layout
from storages.copies import NOWHERE
from storages.memory import Gather, HostMemory, require, require_ram


class TensorMemory(HostMemory):
    """Tables on a GPU. Only `compare` waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def check_fit(self, nbytes: int, index_nbytes: int) -> None:
        require_ram(index_nbytes)
        if self._device.type == "cuda":
            device = self._device
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            remedy = "lower its capacity, or keep it in RAM with storage_device='cpu'"
            require(nbytes, torch.cuda.mem_get_info(device)[0] + cached, f"on {device}", remedy)

    def allocate(self, rows: int, width: int) -> torch.Tensor:
        with torch.inference_mode(False):  # or only code in inference mode could write to it
            return torch.zeros((rows, width), dtype=torch.uint8, device=self._device)

    def new_block(self, layout: Layout) -> tuple[torch.Tensor, list[torch.Tensor]]:
        with torch.inference_mode(False):
            data = self.allocate(1, layout.nbytes)[0]
            return data, layout.tensors(data)

    def compare(
        self, block: Any, earlier: Any, matches: np.ndarray, lag: int, marks: np.ndarray
    ) -> None:
        count = len(marks)
        found = torch.zeros(count, dtype=torch.uint8, device=self._device)
        for mark, left, right, first, nbytes, stride in matches.tolist():
            other = _runs(block, right, count, nbytes, stride)
            if first >= 0:
                other = torch.cat([_runs(earlier, first, lag, nbytes, stride), other[:-lag]])
            found |= (_runs(block, left, count, nbytes, stride) != other).any(1).byte() * mark
        marks[:] = found.cpu().numpy()

    def scatter(
        self,
        block: Any,
        table: Any,
        side: Any,
        refs: np.ndarray,
        moves: np.ndarray,
        start: int,
        stop: int,
    ) -> None:
        refs = refs[:, start:stop]
        for r in np.unique(moves[:, 0]):
            for target, chosen in (table, refs[r] >= 0), (side, refs[r] < NOWHERE):
                if not chosen.any():
                    continue
                items, rows = self._locate(refs[r], chosen)
                for _, in_record, nbytes, in_block, stride in moves[moves[:, 0] == r].tolist():
                    runs = _runs(block, in_block + start * stride, stop - start, nbytes, stride)
                    target[rows, in_record : in_record + nbytes] = runs[items]

    def gatherer(self, layout: Layout, moves: np.ndarray, device: torch.device) -> Gather:
        def gather(table: Any, side: Any, refs: np.ndarray) -> list[torch.Tensor]:
            count, flat = refs.shape[1], refs.ravel()
            records = table.index_select(0, self._upload(flat.clip(min=0)))
            if (flat < 0).any():  # side row 0, where NOWHERE points, holds zeros
                items, rows = self._locate(flat, flat < 0)
                padding = (0, table.shape[1] - side.shape[1])
                records[items] = torch.nn.functional.pad(side[rows], padding)
            block = torch.empty(layout.nbytes, dtype=torch.uint8, device=self._device)
            for r, in_record, nbytes, in_block, stride in moves.tolist():
                runs = records[r * count : (r + 1) * count, in_record : in_record + nbytes]
                _runs(block, in_block, count, nbytes, stride).copy_(runs)
            return layout.tensors(block.to(device))

        return gather

    def _locate(self, refs: np.ndarray, chosen: np.ndarray) -> torch.Tensor:
        """The positions of the chosen refs, and the table rows that they point to."""
        return self._upload(np.stack([np.flatnonzero(chosen), np.maximum(refs, ~refs)[chosen]]))

    def _upload(self, index: np.ndarray) -> torch.Tensor:
        if self._device.type == "cuda":
            return torch.from_numpy(index).pin_memory().to(self._device, non_blocking=True)
        return torch.from_numpy(index).to(self._device)


def _runs(block: torch.Tensor, start: int, count: int, nbytes: int, stride: int) -> torch.Tensor:
    return block.as_strided((count, nbytes), (stride, 1), start)
