"""Experience replay for PyTorch and gymnasium."""

from storages.batch import Batch, SequenceBatch, dim0_reshape
from storages.checkpoint import CheckpointError
from storages.ere import EREBuffer
from storages.per import PERBuffer
from storages.replay import ReplayBuffer
from storages.saving import load
from storages.sequences import Sequences

__all__ = [
    "Batch",
    "CheckpointError",
    "EREBuffer",
    "PERBuffer",
    "ReplayBuffer",
    "SequenceBatch",
    "Sequences",
    "dim0_reshape",
    "load",
]
