"""The protocol by which an output appears whole or not at all."""

from __future__ import annotations

import itertools
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ptreecli.errors import StorageError
from ptreecli.storage.store import Location, Stamp

SUFFIX = ".ptree-tmp"
FLUSH_SECONDS = 30
MOVE_IT = "Move it away, or choose another output."


class Journal(ABC):
    """Notes of finished work, kept beside an output until its commit."""

    @abstractmethod
    def read(self) -> list[Any]:
        """The notes of earlier runs whose work cannot have been lost since, in order."""

    @abstractmethod
    def add(self, note: Any, size: int) -> None:
        """Note, as a JSON value, that `size` bytes of work are done."""

    @abstractmethod
    def flush(self) -> None:
        """Make all notes, and the work that they tell of, survive a power cut."""

    @abstractmethod
    def discard(self) -> None: ...

    @abstractmethod
    def exists(self) -> bool: ...


class Staging(ABC):
    """Where an output is built. The order of calls is `claim`, `prepare`, `begin`, `commit`,
    `release`. A dry run calls only `prepare` and the checks."""

    output: Location
    """The file or folder to write. Final once `prepare` has returned."""

    journal: Journal
    """While it holds notes, a half-built output is kept."""

    spill_folder: str | None = None
    """A local folder for temporary files; None for the system's."""

    def __init__(self, target: Location) -> None:
        self._shown, self._is_same, self._is_folder = str(target), target.store.is_same, True
        self._is_replacing = False
        self._replaced: dict[str, Stamp] = {}  # The only files that the commit may remove.
        self._others: list[str] = []

    @abstractmethod
    def claim(self) -> None:
        """Shut out other writers of this target, and finish a commit that was cut off."""

    def holds_leftovers(self) -> bool:
        """Whether what lies at the target is only an unfinished output. Needs no claim."""
        return False

    def prepare(self, owns: Callable[[str], bool] | None, *, is_folder: bool) -> None:
        """Settle `output`, and raise if it could not be committed.

        `owns` tells, by relative key, which files at the target belong to the checkpoint that is
        replaced; all others are kept. With None, the target must be absent or an empty folder.
        """
        self._is_replacing, self._is_folder = owns is not None, is_folder
        if owns:
            found = self._look()
            self._replaced = {key: stamp for key, stamp in found.items() if not key or owns(key)}
            self._others = [key for key in found if key not in self._replaced]

    def check_names(self, keys: Iterable[str]) -> None:
        """Raise if writing one of these files would cost a file that is not to be replaced."""
        if self._others:
            written = set(keys)
            taken = written | parents(written)
            for key in self._others:
                if key in taken or not written.isdisjoint(parents([key])):
                    message = f"holds {key}, which is no part of the checkpoint and cannot be kept"
                    raise StorageError(message, file=self._shown, hint=MOVE_IT)

    def check_inputs(self, files: Iterable[Location]) -> None:  # noqa: B027
        """Raise if one of these, by another name, is a file that the commit removes."""

    def keep_private(self, inputs: Collection[Location]) -> None:  # noqa: B027
        """Let nobody read the output who cannot read these files and folders."""

    @abstractmethod
    def begin(self, *, resuming: bool) -> None:
        """Clear what an earlier run left, unless this one goes on with it."""

    @abstractmethod
    def commit(self, last: Sequence[str]) -> None:
        """Make the output durable, put it at the target and discard the journal. If the target is
        left as it was, so are the output and the journal, unless a write has failed.

        `last` has the keys of the files that make the output open, in the order they were written.
        """

    @abstractmethod
    def release(self) -> None:
        """Give up the claim, and remove the leftovers unless there is a journal."""

    def free_space(self) -> int | None:
        """Bytes that can be written, if that is known. Needs no claim."""
        return None

    @abstractmethod
    def _look(self) -> dict[str, Stamp]:
        """The files at the target, by relative key. That is empty if the target is a file."""

    def _check_target(self, found: Mapping[str, Stamp], new: Callable[[], Iterable[str]]) -> None:
        """Raise unless the files `found` now, after the work, can still give way to the `new`."""
        self._others = [key for key in found if key not in self._replaced]
        kept = found.keys() & self._replaced.keys()
        is_same = all(self._is_same(self._replaced[key], found[key]) for key in kept)
        is_new_kind = "" in self._others or ("" in self._replaced and "" not in found)
        if not is_same or (self._others and (is_new_kind or not self._is_replacing)):
            message = "something else has taken this name while the output was being written"
            raise StorageError(message, file=self._shown, hint=MOVE_IT)
        if self._others:
            self.check_names(new())


@contextmanager
def advising(advice: str) -> Iterator[None]:
    """For the part of a commit that cannot be undone: a failure says how to finish it."""
    try:
        yield
    except StorageError as error:
        error.hint = advice
        raise
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(advice)
        raise


def parents(keys: Iterable[str]) -> set[str]:
    """All the folders that these keys lie in. The root's key is empty."""
    found: set[str] = set()
    for key in keys:
        while key and (key := posixpath.dirname(key)) not in found:
            found.add(key)
    return found


def metadata_first(names: Iterable[str]) -> list[list[str]]:
    """In groups, from the top down. At each depth come last the chunks, named by numbers."""

    def rank(name: str) -> tuple[int, bool]:
        return name.count("/"), name.rpartition("/")[2][:1].isdigit()

    return [list(group) for _, group in itertools.groupby(sorted(names, key=rank), rank)]
