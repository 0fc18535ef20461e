"""Whole episodes in a lasting, memory-mapped folder."""

from storages.episodes.buffer import EpisodeBuffer

__all__ = ["EpisodeBuffer"]
