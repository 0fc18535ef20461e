"""Replay on Ray: many writers, a buffer in shards, and one learner. It needs the `ray` extra."""

from storages.distributed.buffer import ShardedBuffer
from storages.distributed.cluster import connect
from storages.distributed.limits import RateLimit
from storages.distributed.writer import Writer
from storages.samplers.sampler import NothingToDraw

__all__ = ["NothingToDraw", "RateLimit", "ShardedBuffer", "Writer", "connect"]
