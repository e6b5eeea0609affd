"""When a checkpoint was written, as far as the times of its files tell."""

from __future__ import annotations

from typing import NamedTuple

from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.units import MiB

_SLOWEST_COPY = 10 * MiB  # In a second.
_LONGEST_STALL = 2


class WriteTime(NamedTuple):
    time: float
    size: int

    @staticmethod
    def of(checkpoint: Checkpoint) -> WriteTime | None:
        """Files that others have put beside it do not count."""
        store, key = place = checkpoint.location
        times = [t for name, t in store.times(key).items() if not name or checkpoint.owns(name)]
        size = place.size() or sum(stamp.size for stamp in place.files().values())
        return WriteTime(max(times), size) if times else None

    def is_after(self, other: WriteTime) -> bool:
        """By more than copying the two, one after the other, would explain."""
        pause = _LONGEST_STALL + (self.size + other.size) / _SLOWEST_COPY
        return self.time > other.time + pause
