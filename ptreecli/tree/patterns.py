"""Patterns over paths.

A pattern is matched segment by segment from the root, and takes in everything below a match.
`*` is any text within a segment, `{name}` is at least one character and is captured, and `**` is
any number of segments. `{2..5}` and `{0,3..4}` are any of those numbers. Quoted text is literal,
and so is each member of a tuple. Keys are matched as they print, so `0` finds the index and
the string.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from ptreecli.errors import UsageError
from ptreecli.tree.branches import open_node
from ptreecli.tree.paths import (
    QUOTED,
    RANGE,
    ROOT,
    ROOT_NAME,
    Key,
    Path,
    PathLike,
    Piece,
    as_number,
    listing,
    split_segments,
)

PatternLike: TypeAlias = "Pattern | PathLike"
# For each number of segments that can have been matched, what they captured.
_States: TypeAlias = dict[int, dict[str, Any]]

_WILDCARD = re.compile(rf"(\*+|{RANGE}|\{{\w+\}})")
_MOST_NUMBERS = 100_000
_BEFORE_EQUALS = re.compile(rf'((?:{QUOTED}|[^"=])*+)=(.*)', re.DOTALL)


class NoMatchError(UsageError):
    """A pattern matches nothing in a tree."""


class _Range:
    def __init__(self, hole: str, text: str) -> None:
        ends = [[*map(int, span.split(".."))] for span in text[1:-1].split(",")]
        spans = [range(span[0], span[-1] + 1) for span in ends]
        if not all(spans) or sum(map(len, spans)) > _MOST_NUMBERS:
            raise UsageError(f"the range {text} must rise, by at most {_MOST_NUMBERS:,}")
        self.hole, self.text = hole, text
        self.numbers = list(dict.fromkeys(map(str, itertools.chain(*spans))))
        self.ranks = {number: str(rank) for rank, number in enumerate(self.numbers)}


class _Glob(NamedTuple):
    """One segment: literal texts, with a named hole between each two. A range is a hole too,
    which captures the rank of a number among its own."""

    texts: tuple[str, ...]
    holes: tuple[str, ...] = ()
    quoted: bool = False
    ranges: tuple[_Range, ...] = ()

    @property
    def spans(self) -> bool:
        return bool(self.holes) and self.holes[0].startswith("**")

    def match(self, key: str) -> dict[str, str] | None:
        """Each hole but the last takes as little as it can, so nothing is tried twice."""
        if not self.holes:
            return {} if key == self.texts[0] else None
        if not key.startswith(self.texts[0]) or not key.endswith(self.texts[-1]):
            return None
        if self.ranges:
            return self._match_ranges(key)
        start, end = len(self.texts[0]), len(key) - len(self.texts[-1])
        captures = {}
        for hole, text in zip(self.holes, self.texts[1:], strict=True):
            least = start if hole.startswith("*") else start + 1
            stop = end if hole == self.holes[-1] else key.find(text, least, end)
            if stop < least:
                return None
            captures[hole], start = key[start:stop], stop + len(text)
        return captures

    def _match_ranges(self, key: str) -> dict[str, str] | None:
        found = _expression(self).fullmatch(key)
        if found is None:
            return None
        captures = dict(zip(self.holes, found.groups(), strict=True))
        return captures | {each.hole: each.ranks[captures[each.hole]] for each in self.ranges}

    def fill(self, captures: Mapping[str, object]) -> str:
        texts = {hole: str(captures[hole]) for hole in self.holes}
        for each in self.ranges:
            if int(texts[each.hole]) >= len(each.numbers):
                raise UsageError(f"the range {each.text} is shorter than the one that fills it")
            texts[each.hole] = each.numbers[int(texts[each.hole])]
        after = zip(self.holes, self.texts[1:], strict=True)
        return self.texts[0] + "".join([texts[hole] + text for hole, text in after])


@functools.lru_cache(maxsize=64)
def _expression(glob: _Glob) -> re.Pattern[str]:
    """A range takes a whole number: `*{1..2}` does not match `layer_12`."""
    ranges = {each.hole: "|".join(each.numbers) for each in glob.ranges}
    parts = [re.escape(glob.texts[0])]
    for hole, before, after in zip(glob.holes, glob.texts, glob.texts[1:], strict=False):
        if hole in ranges:
            parts.append(f"{'' if before else '(?<![0-9])'}({ranges[hole]})(?![0-9])")
        else:
            parts.append("(.*?)" if hole.startswith("*") else "(.+?)")
        parts.append(re.escape(after))
    return re.compile("".join(parts), re.DOTALL)


class Match(NamedTuple):
    """`captures` has each `{name}`, and the wildcards as `*0`, `*1`, `**0`; ranges as `*..0`."""

    path: Path
    node: Any
    captures: dict[str, str]


class Pattern:
    """A parsed pattern. It prints as it was typed."""

    __slots__ = ("_globs", "_text")

    def __init__(self, text: str, globs: list[_Glob]) -> None:
        self._text = text or ROOT_NAME
        self._globs = globs

    @staticmethod
    def parse(pattern: PatternLike) -> Pattern:
        if isinstance(pattern, Pattern):
            return pattern
        if not isinstance(pattern, str):
            path = Path.parse(pattern)
            globs = [_Glob((str(key),), quoted=isinstance(key, str)) for key in path.keys]
            return Pattern(path.quoted(), globs)
        counters = {kind: itertools.count() for kind in ("*", "**", "*..")}
        return Pattern(pattern, [_glob(pattern, p, counters) for p in split_segments(pattern)])

    @property
    def holes(self) -> tuple[str, ...]:
        """The keys of a match's captures."""
        return tuple([hole for glob in self._globs for hole in glob.holes])

    @property
    def names(self) -> tuple[str, ...]:
        """The names between braces."""
        return tuple([hole for hole in self.holes if not hole.startswith("*")])

    def covers(self, path: Path) -> bool:
        """Whether `path` is a match, or lies below one."""
        states = self._start()
        for key in path.keys:
            if not states or len(self._globs) in states:
                break
            states = self._advance(states, key)
        return len(self._globs) in states

    def matches(self, tree: Any) -> list[Match]:
        """The topmost matches in tree order; there may be none."""
        return list(self._search(ROOT, tree, self._start()))

    def fill(self, captures: Mapping[str, object]) -> Path:
        """The path that this pattern spells with another pattern's captures in its holes."""
        for hole in self.holes:
            if hole not in captures:
                shown = hole.rstrip("0123456789") if hole.startswith("*") else f"{{{hole}}}"
                shown = "the range" if shown == "*.." else shown
                raise UsageError(
                    f"nothing fills {shown} in '{self}'",
                    hint="Each capture or wildcard of a target needs one like it in the source.",
                )
        keys: list[Key] = []
        for glob in self._globs:
            if glob.spans:
                keys += Path.parse(str(captures[glob.holes[0]])).keys
                continue
            text = glob.fill(captures)
            keys.append(text if glob.quoted else as_number(text))
        return Path.of(tuple(keys))

    def _start(self) -> _States:
        if len(set(self.holes)) < len(self.holes):
            raise UsageError(f"'{self}' captures one name twice", hint="Give each its own name.")
        states: _States = {}
        self._reach(states, 0, {})
        return states

    def _reach(self, states: _States, place: int, captures: dict[str, Any]) -> None:
        """One state for each place is enough, which keeps the work linear."""
        while place not in states:
            if place == len(self._globs) or not self._globs[place].spans:
                states[place] = captures
                return
            captures = states[place] = {self._globs[place].holes[0]: (), **captures}
            place += 1

    def _advance(self, states: _States, key: Key) -> _States:
        following: _States = {}
        for place, captures in states.items():
            glob = self._globs[place]
            if glob.spans:
                [hole] = glob.holes
                self._reach(following, place, captures | {hole: (*captures[hole], key)})
            elif (found := glob.match(str(key))) is not None:
                self._reach(following, place + 1, captures | found)
        return following

    def _search(self, path: Path, node: Any, states: _States) -> Iterator[Match]:
        captures = states.get(len(self._globs))
        if captures is not None:
            texts = {
                h: c if isinstance(c, str) else Path.of(c).quoted() for h, c in captures.items()
            }
            yield Match(path, node, texts)
        elif branch := open_node(node):
            for key, child in branch.children.items():
                if following := self._advance(states, key):
                    yield from self._search(path / key, child, following)

    def suggestion(self, tree: Any) -> str | None:
        """A sentence that names the paths of `tree` which come closest to matching."""
        import difflib

        @functools.cache
        def likeness(glob: _Glob, key: str) -> float:
            if glob.match(key) is not None:
                return 1.0
            return difflib.SequenceMatcher(
                None, "".join(glob.texts).lower(), key[:200].lower()
            ).ratio()

        globs = [glob for glob in self._globs if not glob.spans]
        paths = list(_all_paths(ROOT, tree))
        near = _nearest(paths, globs, likeness) or _nearest(paths, globs[-1:], likeness)
        if near:
            return f"Did you mean {' or '.join([path.quoted() for path in near])}?"
        top = [path for path in paths if len(path) == 1]
        return f"The top level has {listing(top, 8)}." if top else None

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Pattern.parse({self._text!r})"


def find(tree: Any, pattern: PatternLike) -> list[Match]:
    """The topmost matches in tree order. A pattern that matches nothing is an error."""
    pattern = Pattern.parse(pattern)
    matches = pattern.matches(tree)
    if not matches:
        raise NoMatchError(f"nothing matches '{pattern}'", hint=pattern.suggestion(tree))
    return matches


def split_assignment(text: str) -> tuple[str, str] | None:
    """Cut `PATTERN=VALUE` at the first `=` outside quotes; None if there is no such sign."""
    found = _BEFORE_EQUALS.fullmatch(text)
    return None if found is None else (found[1], found[2])


def _glob(pattern: str, pieces: list[Piece], counters: Mapping[str, Iterator[int]]) -> _Glob:
    texts, holes, ranges = [""], [], []
    for piece in pieces:
        parts = [piece.text] if piece.quoted else _WILDCARD.split(piece.text)
        if not piece.quoted and any("{" in text or "}" in text for text in parts[::2]):
            raise UsageError(
                f"'{pattern}' has a brace that is not part of a capture or a range",
                hint="They look like {i} and {2..5}. Put a key with a brace in double quotes.",
            )
        texts[-1] += parts[0]
        for mark, text in zip(parts[1::2], parts[2::2], strict=True):
            if mark.startswith("**") and pieces != [Piece("**", False)]:
                raise UsageError(
                    f"'{pattern}' has ** within a segment",
                    hint="Use * within a segment, and ** between dots, as in '**.bias'.",
                )
            kind = "*.." if re.fullmatch(RANGE, mark) else mark
            holes.append(f"{kind}{next(counters[kind])}" if kind in counters else mark[1:-1])
            if kind == "*..":
                ranges.append(_Range(holes[-1], mark))
            texts.append(text)
    return _Glob(tuple(texts), tuple(holes), any(p.quoted for p in pieces), tuple(ranges))


def _all_paths(path: Path, node: Any) -> Iterator[Path]:
    branch = open_node(node)
    for key, child in branch.children.items() if branch else ():
        yield path / key
        yield from _all_paths(path / key, child)


def _nearest(
    paths: list[Path], globs: list[_Glob], likeness: Callable[[_Glob, str], float]
) -> list[Path]:
    """The few paths whose last segments are most like `globs`."""
    scores = {}
    for path in paths:
        if globs and len(path) >= len(globs):
            each = list(map(likeness, globs, map(str, path.keys[-len(globs) :])))
            if min(each) >= 0.6 or sum(each) >= max(len(each) - 1, 2):
                scores[path] = sum(each)
    best = max(scores.values(), default=0)
    return sorted([path for path in scores if scores[path] > best - 0.1], key=len)[:3]
