"""The processes of one save, which talk through small files beside its target.

That needs no framework, and cannot get in the way of the collectives of a training step. Process 0
leads. It writes in `out`, the others in `in`, and every name starts with a token that is new for
each attempt, so that nothing an earlier one left is ever believed:

    TOKEN.RANK.beat    its heartbeat, rewritten while the process lives
    TOKEN.RANK.N       its message in round N
    TOKEN.RANK.left    it writes no more; this holds its error, if it has one
"""

from __future__ import annotations

import itertools
import json
import operator
import os
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from ptreecli import errors
from ptreecli.errors import ChangedError, DamageError, PtreeError, StorageError, UsageError
from ptreecli.frameworks.pieces import Process
from ptreecli.storage.locate import locate, stage
from ptreecli.storage.parallel import ask_each
from ptreecli.storage.store import Location, Span, Stamp
from ptreecli.tree.paths import Path

PEERS = ".peers"
TIMEOUT = 600.0
_THIS_PROGRAM = uuid.uuid4().hex
_LONGEST_BEAT = 10.0
_LONGEST_PAUSE, _LONGEST_REMOTE_PAUSE = 0.02, 1.0


class Membership(NamedTuple):
    """A process's place in its job."""

    process: Process | None  # None until the arrays or the framework tell.
    timeout: float
    leaders: set[str]  # The leader of its last save, if that succeeded.

    @staticmethod
    def of(process: Any, timeout: float) -> Membership:
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise UsageError(f"`timeout` is a positive number of seconds, not {timeout!r}")
        if process is None:
            return Membership(None, timeout, set())
        with suppress(TypeError, ValueError):
            rank, count = map(operator.index, process)
            if 0 <= rank < count:
                return Membership(Process(rank, count), timeout, set())
        raise UsageError(f"`process` is (rank, count) with 0 <= rank < count, not {process!r}")


class Group:
    """All processes `join`, and then call `agree` equally often. Whatever goes wrong in one of them
    is raised in all, as is a silence of `timeout` seconds."""

    def __init__(self, target: Location, membership: Membership) -> None:
        process, self._timeout, self._leaders = membership
        assert process is not None
        (self.rank, self.count), self._target = process, target
        # An output that is never committed, for its lock and for clearing up.
        self._staging = stage(locate(f"{target.store.absolute(target.key)}{PEERS}"))
        self.folder = self._staging.output
        names = ("out", "in") if self.leads else ("in", "out")
        self._outbox, self._inbox = (self.folder / name for name in names)
        self._pause = _LONGEST_REMOTE_PAUSE if target.store.remote else _LONGEST_PAUSE
        self._peers = set(range(1, self.count) if self.leads else [0])
        self.token, self._round, self._has_left = "", 0, False
        self._files: dict[str, Stamp] = {}
        self._heard: dict[int, tuple[Stamp | None, float]] = {}
        self._looked, self._looking = 0.0, threading.Lock()
        self._beating = ExitStack()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def _leader(self) -> str:
        return self.token.rpartition("-")[0]

    @contextmanager
    def joined(self) -> Iterator[None]:
        leaders = self._leaders.copy()
        self._leaders.clear()
        try:
            if self.leads:
                self._open_save()
            else:
                self._find_leader(leaders)
            with self.leaving():
                nonce = uuid.uuid4().hex
                if nonce not in self.agree([nonce, self.count], self._check_counts):
                    message = f"another process has taken part as process {self.rank}"
                    raise UsageError(message, file=self._target)
                yield
            self._leave(None)
            self._leaders.add(self._leader)
        finally:
            self._beating.close()
            self._staging.release()

    @contextmanager
    def leaving(self) -> Iterator[None]:
        """After a failure inside, the leader waits until the others have stopped writing."""
        try:
            yield
        except BaseException as error:
            self._leave(error)
            raise

    def agree(self, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """What the leader's `decide` makes of everybody's values. All of them are JSON."""
        return self.tell(decide(values) if (values := self.gather(value)) else None)

    def gather(self, value: Any) -> list[Any]:
        """For the leader, everybody's values by rank. For the others, nothing."""
        self._round += 1
        if self.leads:
            found = self._await(str(self._round))
            return [json.loads(json.dumps(value)), *(found[rank] for rank in sorted(found))]
        self._post(str(self._round), value)
        return []

    def tell(self, value: Any) -> Any:
        """The leader's value, which ends the round."""
        if not self.leads:
            return self._await(str(self._round))[0]
        return json.loads(self._post(str(self._round), value))[0]

    def check(self) -> None:
        """Raise if the save has failed. Cheap enough to call for every chunk, from any thread."""
        with self._looking:
            if time.monotonic() - self._looked > self._pause:
                self._look()
                self._raise_if_failed(self._peers)

    def _open_save(self) -> None:
        self._staging.claim()
        for name in self._outbox.store.scan(self._outbox.key):  # Cancels a dead leader's save.
            self._outbox.store.delete((self._outbox / name).key)
        self.token = f"{_THIS_PROGRAM}-{os.getpid()}-{uuid.uuid4().hex}"
        self._start_heartbeat()

    def _find_leader(self, leaders: set[str]) -> None:
        """Wait for an open save. If its leader is dead, another will open a new one."""
        deadline = time.monotonic() + self._timeout
        for _ in self._polls():
            self._look()
            token, _, rest = next(iter(self._files), "").partition(".")
            if len(self._files) == 1 and rest == "0.beat":
                # Only a beat that goes on proves that it is no leftover.
                if token == self.token and self._heard[0][0] != self._stamp(0, "beat"):
                    if leaders - {self._leader}:  # Its shards must not get into a new job's save.
                        raise StorageError("process 0 has been restarted", file=self._target)
                    self._start_heartbeat()
                    return
                self.token = token
                self._heard[0] = self._stamp(0, "beat"), time.monotonic()
            if time.monotonic() > deadline:
                raise self._silence([0], "has not come")

    def _check_counts(self, answers: list[Any]) -> list[str]:
        for rank, (_, count) in enumerate(answers):
            if count != self.count:
                message = f"process 0 counts {self.count} processes, and process {rank} {count}"
                raise UsageError(message, file=self._target)
        return [nonce for nonce, _ in answers]

    def _start_heartbeat(self) -> None:
        done, interval = threading.Event(), min(self._timeout / 4, _LONGEST_BEAT)

        def beat() -> None:
            for number in itertools.count(1):
                # Those who are still to come wait for the leader's next beat.
                pause = (
                    self._pause
                    if self.leads and len(self._heard_from()) < len(self._peers)
                    else interval
                )
                if done.wait(max(pause, self.folder.store.rewrite_seconds)):
                    return
                with suppress(StorageError):
                    self._post("beat", number)

        self._post("beat", 0)
        thread = threading.Thread(target=beat, name="ptree-beat", daemon=True)
        thread.start()
        self._beating.callback(thread.join)
        self._beating.callback(done.set)

    def _heard_from(self) -> set[int]:
        return {rank for rank in self._peers if self._stamp(rank, "beat")}

    def _leave(self, error: BaseException | None) -> None:
        if self._has_left:
            return
        self._has_left = True
        with suppress(StorageError):
            if not self.leads:
                self._beating.close()
                self._look()
                if self._heard_from():  # Or else the folder is no longer ours to write in.
                    self._post("left", _to_json(error))
                return
            if error:
                self._post("left", _to_json(error))
            for _ in self._polls():
                self._look()
                staying = {rank for rank in self._heard_from() if not self._stamp(rank, "left")}
                if not staying - set(self._silent(staying)):
                    return

    def _await(self, name: str) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for _ in self._polls():
            self._look()
            found |= self._read(self._peers - found.keys(), name)
            if not (waiting := self._peers - found.keys()):
                break
            self._raise_if_failed(waiting)
        return found

    def _raise_if_failed(self, ranks: Collection[int]) -> None:
        for rank, error in self._read(self._peers, "left").items():
            raise _from_json(error, rank)
        if not self.leads and not self._heard_from():
            raise StorageError("process 0 has given up this save", file=self._target)
        if silent := self._silent(ranks):
            has_come = self._stamp(silent[0], "beat")
            raise self._silence(silent, "has given no sign of life" if has_come else "has not come")

    def _silent(self, ranks: Collection[int]) -> list[int]:
        """By this process's own clock, so that no two clocks need agree."""
        now = time.monotonic()
        for rank in ranks:
            if rank not in self._heard or self._heard[rank][0] != self._stamp(rank, "beat"):
                self._heard[rank] = self._stamp(rank, "beat"), now
        return sorted(rank for rank in ranks if now - self._heard[rank][1] > self._timeout)

    def _silence(self, ranks: list[int], what: str) -> StorageError:
        others = f" (nor have {len(ranks) - 1} more)" if len(ranks) > 1 else ""
        return StorageError(
            f"process {ranks[0]} of {self.count} {what} within {self._timeout:g} s{others}",
            file=self._target,
            hint="Every process must save, to storage that all of them share. "
            "If one is only slow, raise `timeout`; to save alone, pass `process=(0, 1)`.",
        )

    def _polls(self) -> Iterator[None]:
        pause = self._pause / 32
        while True:
            yield
            time.sleep(pause := min(1.5 * pause, self._pause))

    def _look(self) -> None:
        self._files, self._looked = self._inbox.store.scan(self._inbox.key), time.monotonic()

    def _stamp(self, rank: int, name: str) -> Stamp | None:
        return self._files.get(f"{self.token}.{rank}.{name}")

    def _post(self, name: str, value: Any) -> bytes:
        # In a list, so that no part of it parses by itself.
        data = json.dumps([value]).encode()
        (self._outbox / f"{self.token}.{self.rank}.{name}").write(data)
        return data

    def _read(self, ranks: Collection[int], name: str) -> dict[int, Any]:
        """Those of these messages that are whole by now."""

        def read(rank: int) -> list[Any]:
            file = self._inbox / f"{self.token}.{rank}.{name}"
            file.store.seen[file.key] = stamp = self._files[file.name]
            with suppress(ChangedError, DamageError, ValueError):
                return list(json.loads(Span(file, 0, stamp.size).read()))
            return []

        present = [rank for rank in sorted(ranks) if self._stamp(rank, name)]
        messages = zip(present, ask_each(self._inbox, read, present), strict=True)
        return {rank: message[0] for rank, message in messages if message}


def _to_json(error: BaseException | None) -> Any:
    if not isinstance(error, PtreeError):
        return error and {"kind": "PtreeError", "message": repr(error)}
    kind = next(cls.__name__ for cls in type(error).__mro__ if cls.__name__ in errors.__all__)
    where = {"file": error.file, "hint": error.hint, "path": error.path and error.path.keys}
    return {"kind": kind, "message": error.message, **where}


def _from_json(error: Any, rank: int) -> PtreeError:
    error = error or {"kind": "PtreeError", "message": "it left early"}
    kind: type[PtreeError] = (
        getattr(errors, error["kind"]) if error["kind"] in errors.__all__ else PtreeError
    )
    path = Path(*error["path"]) if error.get("path") else None
    message = error["message"]
    if "(says process " not in message:  # The leader passes on what others have said.
        message += f" (says process {rank})"
    return kind(message, file=error.get("file"), path=path, hint=error.get("hint"))
