"""Companions: the files that belong to a checkpoint beside its tree.

A config, a tokenizer and an Orbax item that is no tree are companions. Each file of an input is
read as part of the tree, carried along as a companion, or named as left out.
"""

from __future__ import annotations

from typing import NamedTuple

from ptreecli.arrays.deferred import np
from ptreecli.arrays.dtypes import BY_TAG
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.raw import RawArray
from ptreecli.lazy.ties import are_equal
from ptreecli.storage.store import Location
from ptreecli.tree.paths import Path
from ptreecli.units import MiB

CARRIED = "any"
"""The home of a file that the user has asked for: it lies beside the tree in any folder."""

_BYTE = BY_TAG["u8"]


class Companion(NamedTuple):
    """A file as a lazy array of bytes, which the engine checks and copies as it does any other.

    `home` is the kind of folder in which its loader looks for it, such as `orbax` or `model`.
    Writers of that kind put it back as a file, and ptree's own formats hold those of any kind.
    """

    data: ArrayLeaf
    home: str

    @classmethod
    def of_file(cls, file: Location, home: str) -> Companion:
        span = file.require()
        return cls(RawArray(file, span, _BYTE, (span.length,)), home)

    @classmethod
    def of_bytes(cls, data: bytes, home: str) -> Companion:
        return cls(as_leaf(np.frombuffer(data, np.uint8)), home)

    def read(self) -> bytes:
        return self.data.read().tobytes()

    def is_same(self, other: Companion | None) -> bool:
        """Large files are not compared, and count as different."""
        if other is None or other is self:
            return other is self
        return self.data.size <= 64 * MiB and are_equal(self.data, other.data)


def path_of(name: str) -> Path:
    """How patterns see a companion: `rng` takes in `rng/key`, and `*.pt` matches `optimizer.pt`."""
    return Path.dotted(name.replace("/", "."))
