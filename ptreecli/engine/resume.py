"""Which steps of a job are done, in this run and in the one that it resumes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ptreecli.engine.fingerprint import fingerprint
from ptreecli.engine.plan import Outcome, Plan
from ptreecli.errors import ChangedError, StorageError, UsageError
from ptreecli.storage.staging import Staging
from ptreecli.storage.store import Location, Store
from ptreecli.units import format_size


class Ledger:
    """It notes steps, not tasks, so a job may be resumed with other threads or on a cluster."""

    def __init__(self, plan: Plan, staging: Staging) -> None:
        self._plan, self._staging = plan, staging
        self._identity: str | None = None
        self._has_header = False
        self._files: dict[str, int] = {}
        self.results: dict[int, Any] = {}
        """By the index of each finished step."""
        self.errors: list[Mapping[str, Sequence[float]]] = []
        """Those of each finished task."""

    @property
    def finished_bytes(self) -> int:
        return sum(self._plan.sizes[index] for index in self.results)

    def keep_journal(self, inputs: Iterable[Store]) -> None:
        linked = (step.links for _, step in self._plan.steps)
        described = (self._plan.steps, self._staging.output.identity)
        self._identity = fingerprint(described, inputs, linked)

    def resume(self, target: Location) -> None:
        """Take over what an earlier run of the same job finished, if its files are still there."""
        header, *notes = self._staging.journal.read() or [None]
        if not notes:
            return
        if header != self._identity:
            raise UsageError(
                "cannot resume: the inputs or the options are not those of the interrupted run",
                file=target,
                hint="Repeat that command exactly, or start afresh by leaving out `resume`.",
            )
        self._has_header, present = True, self._present()
        sound = [note for note in notes if _first_missing(note[2], present) is None]
        if len(sound) == len(notes):
            for indices, results, _, errors in notes:
                self.results.update(zip(indices, results, strict=True))
                self.errors.append(errors)
            return
        # The notes of lost work must go: they would look true again once its files have grown.
        self._staging.journal.discard()
        self._has_header = False
        for indices, *outcome in sound:
            self.record(indices, Outcome(*outcome))

    def record(self, indices: Sequence[int], outcome: Outcome) -> None:
        if self._identity is not None:
            if not self._has_header:
                self._staging.journal.add(self._identity, 0)
                self._has_header = True
            size = sum(self._plan.sizes[index] for index in indices)
            self._staging.journal.add([indices, *outcome], size)
        self.results.update(zip(indices, outcome.results, strict=True))
        self._files.update(outcome.files)
        self.errors.append(outcome.errors)

    def keep_whole(self) -> None:
        """A job that cannot be resumed still keeps its finished output if the commit fails."""
        if not self._has_header:
            self._staging.journal.add(None, 0)
            self._has_header = True

    def check_files(self) -> None:
        """Raise unless all that the tasks wrote can be seen from here."""
        name = _first_missing(self._files, self._present())
        if name is not None:
            raise StorageError(
                "a worker wrote this file, but it is missing or short here",
                file=str(self._staging.output) + name,
                hint="The workers and this machine must share the output's storage.",
            )

    @contextmanager
    def keeping_work(self) -> Iterator[None]:
        """After a failure that is worth resuming from, keep what is done and say so."""
        try:
            yield
        except BaseException as failure:
            self._keep_or_discard(failure)
            raise

    def _keep_or_discard(self, failure: BaseException) -> None:
        journal, finished = self._staging.journal, self.finished_bytes
        is_transient = isinstance(failure, KeyboardInterrupt | StorageError)
        if not (self._has_header and finished and is_transient) or isinstance(
            failure, ChangedError
        ):
            with suppress(StorageError):
                journal.discard()
            return
        with suppress(StorageError):
            if journal.exists():
                journal.flush()
        with suppress(StorageError):
            if not journal.exists():
                return
        advice = (
            f"{format_size(finished)} of {format_size(sum(self._plan.sizes))} are done, and kept "
            f"in {self._staging.output}. Run the same command with `resume` to go on; without, "
            "it starts afresh."
        )
        if self._identity is None:
            advice = f"The whole output is kept in {self._staging.output}."
        if isinstance(failure, StorageError):
            failure.hint = f"{failure.hint or ''} {advice}".lstrip()
        else:
            failure.add_note(advice)

    def _present(self) -> dict[str, int]:
        store, key = self._staging.output
        stamp = store.stat(key)
        if stamp is not None:
            return {"": stamp.size}
        return {f"/{name}": each.size for name, each in store.scan(key).items()}


def _first_missing(files: dict[str, int], present: dict[str, int]) -> str | None:
    return next((name for name, size in files.items() if present.get(name, -1) < size), None)
