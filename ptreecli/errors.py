"""Every error that ptree raises on purpose. Each says what went wrong, where, and what to do."""

from __future__ import annotations

import errno
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

__all__ = [
    "DamageError",
    "FormatError",
    "MergeError",
    "MismatchError",
    "MissingExtraError",
    "NotFoundError",
    "PtreeError",
    "PtreeWarning",
    "RefusalError",
    "StorageError",
    "UsageError",
]

FETCH_AGAIN = "Copy or download the checkpoint again."
_HINTS = {
    errno.ENOSPC: "Free some space, or write to another disk.",
    errno.EDQUOT: "Free some of your quota, or write to another disk.",
    errno.EACCES: "Check its permissions.",
    errno.EROFS: "Write somewhere else.",
}


class PtreeError(Exception):
    """Base class. `file` and `path` (a leaf's `Path`) say where; `hint` says what to do."""

    exit_code = 2

    def __init__(
        self, message: str, *, file: object = None, path: Any = None, hint: str | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.file = None if file is None else str(file)
        self.path = path
        self.hint = hint

    @property
    def summary(self) -> str:
        """Where and what, without the hint."""
        leaf = None if self.path is None else self.path.quoted()
        return ": ".join(part for part in (self.file, leaf, self.message) if part)

    def __str__(self) -> str:
        return f"{self.summary}. {self.hint}" if self.hint else self.summary


class UsageError(PtreeError, ValueError):
    """The request itself is wrong, or asks for what the destination cannot hold."""


class RefusalError(UsageError):
    """The result would be wrong, so nothing was written. Allowing `code` goes on all the same."""

    def __init__(self, message: str, *, code: str = "", **where: Any) -> None:
        super().__init__(message, **where)
        self.code = code

    def __str__(self) -> str:
        return f"{super().__str__()} [{self.code}]"


class StorageError(PtreeError):
    """A file or a bucket could not be read or written."""


class NotFoundError(StorageError):
    """There is nothing at the given location."""


class ChangedError(StorageError):
    """An input is not what it was when the job began."""


class FormatError(PtreeError):
    """The input is of an unknown or unsupported kind, too new, or past a limit."""


class DamageError(PtreeError):
    """Stored data is missing, cut short, altered or unfinished. `code` is the finding's code."""

    def __init__(
        self, message: str, *, code: str = "damaged", chunk: str | None = None, **where: Any
    ) -> None:
        super().__init__(message, **where)
        self.code = code
        self.chunk = chunk


class MismatchError(PtreeError, ValueError):
    """Two trees that must agree differ at `path`; `first` and `second` are the two sides."""

    def __init__(self, message: str, *, first: Any = None, second: Any = None, **where: Any):
        super().__init__(message, **where)
        self.first = first
        self.second = second


class MergeError(PtreeError, ValueError):
    """Trees cannot be merged; `conflicts` lists every reason."""

    exit_code = 1

    def __init__(self, message: str, *, conflicts: tuple[Any, ...] = (), **where: Any) -> None:
        super().__init__(message, **where)
        self.conflicts = conflicts


class MissingExtraError(PtreeError, ImportError):
    """A feature needs an optional dependency."""

    @classmethod
    def of(cls, extra: str, feature: str) -> MissingExtraError:
        return cls(
            f"{feature} needs the '{extra}' extra",
            hint=f"Install it from the ptree checkout: pip install '.[{extra}]'",
        )


class PtreeWarning(UserWarning):
    """The job goes on, but the user should know this."""


def warn(message: str) -> None:
    warnings.warn(message, PtreeWarning, stacklevel=2)


class blaming:  # A class, which is several times as quick as a generator: every leaf passes here.
    """Errors raised inside name the leaf at `path`, unless they name one already."""

    def __init__(self, path: Any) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, PtreeError) and error.path is None:
            error.path = self._path


def damaged(code: str, message: str, file: object, path: Any = None) -> DamageError:
    """Damage that only another copy can mend."""
    return DamageError(message, code=code, file=file, path=path, hint=FETCH_AGAIN)


def missing(file: object) -> DamageError:
    return damaged("missing-file", "the file is missing", file)


def truncated(file: object, size: int, needed: int) -> DamageError:
    message = f"the file is cut short: it has {size:,} bytes, and needs at least {needed:,}"
    return damaged("truncated", message, file)


def trailing(file: object, count: int) -> DamageError:
    return damaged("trailing-bytes", f"{count:,} trailing bytes follow the data", file)


def changed(file: object) -> ChangedError:
    hint = "Wait until whatever writes it has finished, and try again."
    return ChangedError("the file changed while it was being read", file=file, hint=hint)


def os_failure(error: OSError, action: str, file: object) -> StorageError:
    reason = (error.strerror or str(error)).lower()
    return StorageError(f"cannot {action}: {reason}", file=file, hint=_HINTS.get(error.errno or 0))


@contextmanager
def reporting(action: str, file: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise os_failure(error, action, file) from error


@contextmanager
def naming(file: object) -> Iterator[None]:
    """Errors raised inside that name no file get this one, or the option or step that it spells."""
    try:
        yield
    except PtreeError as error:
        error.file = error.file or (None if file is None else str(file))
        raise
