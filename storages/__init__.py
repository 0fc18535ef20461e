"""Experience replay for PyTorch and gymnasium."""

from storages.batch import Batch, RolloutBatch, SequenceBatch, dim0_reshape
from storages.checkpoint import CheckpointError
from storages.columns import Ring
from storages.episodes import EpisodeBuffer
from storages.ere import EREBuffer
from storages.per import PERBuffer
from storages.replay import ReplayBuffer
from storages.rollouts import RolloutBuffer
from storages.saving import load
from storages.sequences import Sequences

__all__ = [
    "Batch",
    "CheckpointError",
    "EREBuffer",
    "EpisodeBuffer",
    "PERBuffer",
    "ReplayBuffer",
    "Ring",
    "RolloutBatch",
    "RolloutBuffer",
    "SequenceBatch",
    "Sequences",
    "dim0_reshape",
    "load",
]
