"""The protocol by which an output appears whole or not at all."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from ptreecli.storage.store import Location

SUFFIX = ".ptree-tmp"


class Staging(ABC):
    """Where an output is built. The order of calls is `claim`, `begin`, `commit`, `release`."""

    output: Location
    """The file or folder to write. Final once `begin` has returned."""

    spill_folder: str | None = None
    """A local folder for temporary files; None for the system's."""

    @abstractmethod
    def claim(self) -> None:
        """Shut out other writers of this target, and finish a commit that was cut off."""

    @abstractmethod
    def begin(self) -> None:
        """Clear what an earlier run left."""

    @abstractmethod
    def commit(self, replaces: Callable[[str], bool] | None) -> None:
        """Make the output durable and put it at the target.

        `replaces` tells, by relative key, which files at the target belong to the checkpoint that
        is replaced; all others are kept. With None, the target must be absent or an empty folder.
        """

    @abstractmethod
    def release(self) -> None:
        """Remove the leftovers and give up the claim."""

    def free_space(self) -> int | None:
        """Bytes that can be written, if that is known. Needs no claim."""
        return None
