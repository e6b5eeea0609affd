"""Paths: where a part lies in a tree, and how a path is printed and typed."""

from __future__ import annotations

import functools
import json
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias

from ptreecli.errors import UsageError

Key: TypeAlias = str | int
PathLike: TypeAlias = "Path | str | Sequence[Key | Segment]"

MAX_DEPTH = 100
ROOT_NAME = "<root>"

QUOTED = r'"(?:[^"\\]|\\.)*"'
_SPAN = r"[0-9]{1,18}(?:\.\.[0-9]{1,18})?"
RANGE = rf"\{{(?![0-9]+\}}){_SPAN}(?:,{_SPAN})*\}}"  # As in a pattern's `{0..3,7}`.
_PIECE = re.compile(rf'{QUOTED}|(?:{RANGE}|[^."])+|\.|"', re.DOTALL)
_NEEDS_QUOTES = re.compile(r'[.*{}"= ]')
_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_DIGITS = re.compile(r"([0-9]+)")


@dataclass(frozen=True, repr=False)
class Segment:
    """One key of a path."""

    key: Key

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.key!r})"


class Field(Segment):
    """The name of a part."""

    key: str


class Index(Segment):
    """The number of a part."""

    key: int


class Path:
    """An immutable sequence of keys. `Path("0")` differs from `Path(0)`; they only print alike."""

    __slots__ = ("keys",)
    keys: tuple[Key, ...]

    def __init__(self, *segments: Key | Segment) -> None:
        _set_keys(self, tuple([as_key(segment) for segment in segments]))

    @staticmethod
    def of(keys: tuple[Key, ...]) -> Path:
        """The path of keys that are known to be plain strings and integers."""
        path = object.__new__(Path)
        _set_keys(path, keys)
        return path

    @staticmethod
    def dotted(name: str) -> Path:
        """The path of a name in a flat format, in which nothing is quoted."""
        return Path.of(tuple(name.split(".")))

    @staticmethod
    def parse(path: PathLike) -> Path:
        """Read what `quoted` prints. Bare numbers become integers; a tuple is taken as it is."""
        if isinstance(path, Path):
            return path
        if not isinstance(path, str):
            return Path(*path)
        keys: list[Key] = []
        for pieces in split_segments(path):
            text = "".join([piece.text for piece in pieces])
            keys.append(text if any(piece.quoted for piece in pieces) else as_number(text))
        return Path.of(tuple(keys))

    @property
    def segments(self) -> tuple[Segment, ...]:
        return tuple([Field(key) if isinstance(key, str) else Index(key) for key in self.keys])

    @property
    def parent(self) -> Path:
        """The path one level up. The root is its own parent."""
        return Path.of(self.keys[:-1])

    def startswith(self, other: Path) -> bool:
        return self.keys[: len(other.keys)] == other.keys

    def quoted(self) -> str:
        """The path as text that is safe to print, and can be pasted back as a path or pattern."""
        return ".".join(map(quote, self.keys)) if self.keys else ROOT_NAME

    def __truediv__(self, key: Key | Segment) -> Path:
        return Path.of((*self.keys, as_key(key)))

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Key]:
        return iter(self.keys)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Path) and self.keys == other.keys

    def __hash__(self) -> int:
        return hash(self.keys)

    def __str__(self) -> str:
        try:
            return ".".join(self.keys)  # type: ignore[arg-type]
        except TypeError:
            return ".".join(map(str, self.keys))

    def __repr__(self) -> str:
        return f"Path({', '.join(map(repr, self.keys))})"

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a path cannot be changed")

    def __reduce__(self) -> tuple[Any, ...]:
        return Path, self.keys


_set_keys = vars(Path)["keys"].__set__
ROOT = Path()


def as_key(key: Any) -> Key:
    """A plain string or integer for a segment, or for a subclass such as a string enum."""
    if type(key) is str or type(key) is int:
        return key
    if isinstance(key, Segment):
        return as_key(key.key)
    if isinstance(key, str):
        return str.__str__(key)
    if hasattr(key, "__index__") and not isinstance(key, bool):
        return operator.index(key)
    raise UsageError(f"a key must be a string or an integer, not {type(key).__name__} {key!r}")


def as_number(key: Key) -> Key:
    """The integer that a key spells, if it spells one: `"7"` is 7, and `"007"` stays."""
    return int(key) if isinstance(key, str) and _NUMBER.fullmatch(key) else key


def find_key(children: Mapping[Key, Any], key: Key) -> Key | None:
    """`key` if it is there, else the key that prints like it (`"0"` for 0, or the reverse)."""
    if key in children:
        return key
    twin = str(key) if isinstance(key, int) else as_number(key)
    return twin if twin in children else None


def natural_key(path: Path) -> tuple[Any, ...]:
    """A sort key that puts `layer_2` before `layer_10`."""
    return tuple(map(_natural_parts, path.keys))


@functools.lru_cache(maxsize=4096)
def _natural_parts(key: Key) -> tuple[Any, ...]:
    parts: list[Any] = _DIGITS.split(str(key))
    # Length, then digits: numeric order, however long the number is.
    parts[1::2] = [(len(run.lstrip("0")), run.lstrip("0")) for run in parts[1::2]]
    return tuple(parts), str(key)


@functools.lru_cache(maxsize=4096)
def quote(key: Key) -> str:
    """One segment as it is typed: bare where that is safe, else as a JSON string."""
    if isinstance(key, int):
        return str(key)
    if key and key != ROOT_NAME and key.isprintable() and not _NEEDS_QUOTES.search(key):
        return key
    text = json.dumps(key, ensure_ascii=False)
    return "".join([c if c.isprintable() else json.dumps(c)[1:-1] for c in text])


class Piece(NamedTuple):
    """A run of text within a typed segment."""

    text: str
    quoted: bool


def split_segments(text: str) -> list[list[Piece]]:
    """Cut typed text at the dots outside quotes. Empty text and `<root>` have no segments."""
    if text in ("", ROOT_NAME):
        return []
    segments: list[list[Piece]] = [[]]
    for piece in _PIECE.findall(text):
        if piece == ".":
            segments.append([])
        elif not piece.startswith('"'):
            segments[-1].append(Piece(piece, False))
        else:
            try:
                segments[-1].append(Piece(json.loads(piece, strict=False), True))
            except ValueError:
                raise UsageError(
                    f"{text!r} has an unclosed quote or a bad escape",
                    hint="A quoted segment is written like a JSON string.",
                ) from None
    if not all(segments):
        raise UsageError(f"{text!r} has an empty segment", hint='Write an empty key as "".')
    return segments


def listing(paths: Iterable[Path], limit: int = 5) -> str:
    """The first few paths and a count of the rest, for a message."""
    paths = list(paths)
    shown = ", ".join([path.quoted() for path in paths[:limit]])
    return shown if len(paths) <= limit else f"{shown} and {len(paths) - limit} more"
