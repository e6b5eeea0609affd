"""Reads a recipe: a TOML file with one `[[step]]` table for each edit."""

from __future__ import annotations

import difflib
import os
import tomllib
from collections.abc import Callable, Collection
from typing import Any

from ptreecli.arrays.dtypes import ElementType, element_type
from ptreecli.editing.assign import Set, Typed
from ptreecli.editing.casting import Cast
from ptreecli.editing.edit import Edit
from ptreecli.editing.joining import Concat, Split, Stack, Unstack
from ptreecli.editing.naming import Drop, Rename, Select
from ptreecli.editing.recipe import RecipeStep, backwards, forwards
from ptreecli.editing.resizing import Pad, PickLayers, Slice
from ptreecli.editing.shaping import Reshape, Transpose
from ptreecli.errors import UsageError, naming, reporting
from ptreecli.tree.patterns import Pattern
from ptreecli.units import MiB

_MOST_BYTES = MiB
_MOVING = ("rename", "split", "concat", "stack", "unstack")  # Their `to` is a pattern.
_EXAMPLE = 'Each step is a [[step]] table, with lines such as rename = "model" and to = "params".'


class _Table:
    """One step's keys, read by type."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def get(self, key: str, what: str, *types: type) -> Any:
        if key not in self.values:
            raise UsageError(f"needs the key '{key}', with {what}")
        if type(self.values[key]) not in types:
            raise UsageError(f"'{key}' must be {what}, not {self.values[key]!r:.60}")
        return self.values[key]

    def list_of(self, key: str, what: str, member: type) -> list[Any]:
        found: list[Any] = self.get(key, what, list)
        if not all(type(each) is member for each in found):
            raise UsageError(f"'{key}' must be {what}, not {found!r:.60}")
        return found

    def pattern(self, key: str) -> Pattern:
        return Pattern.parse(self.get(key, "a pattern", str))

    def patterns(self, key: str) -> list[Pattern]:
        if isinstance(self.values.get(key), str):
            return [self.pattern(key)]
        if not self.list_of(key, "a list of patterns", str):
            raise UsageError(f"'{key}' needs at least one pattern")
        return [Pattern.parse(text) for text in self.values[key]]

    def integer(self, key: str) -> int:
        return int(self.get(key, "an integer", int)) if key in self.values else 0

    def integers(self, key: str) -> list[int]:
        return self.list_of(key, "a list of integers", int)

    def integers_if_given(self, key: str) -> list[int] | None:
        return self.integers(key) if key in self.values else None

    def dtype(self, key: str) -> ElementType:
        return element_type(self.get(key, "a dtype", str))


def _cast(table: _Table) -> Edit:
    before = table.dtype("from") if "from" in table.values else None
    if "to" not in table.values:
        return Cast([(None, table.dtype("cast"))], before)
    return Cast([(pattern, table.dtype("to")) for pattern in table.patterns("cast")], before)


def _set(table: _Table) -> Edit:
    value = table.get("to", "a number, a boolean or a string", str, bool, int, float)
    return Set(table.pattern("set"), Typed(str(value)))


def _layers(table: _Table) -> Edit:
    what = 'a list of numbers, or ranges such as "0..3,2..5"'
    if isinstance(table.get("to", what, str, list), str):
        return PickLayers.parse(table.pattern("layers"), table.values["to"])
    return PickLayers(table.pattern("layers"), table.list_of("to", what, int))


# For each edit: the keys that it takes besides its own name, and how to make it.
_EDITS: dict[str, tuple[tuple[str, ...], Callable[[_Table], Edit]]] = {
    "select": ((), lambda t: Select(t.patterns("select"))),
    "drop": ((), lambda t: Drop(t.patterns("drop"))),
    "rename": (("to",), lambda t: Rename(t.pattern("rename"), t.pattern("to"))),
    "cast": (("to", "from"), _cast),
    "set": (("to",), _set),
    "transpose": (
        ("axes",),
        lambda t: Transpose(t.patterns("transpose"), t.integers_if_given("axes")),
    ),
    "reshape": (
        ("to", "from"),
        lambda t: Reshape(t.patterns("reshape"), t.integers("to"), t.integers_if_given("from")),
    ),
    "slice": (
        ("to",),
        lambda t: Slice(t.patterns("slice"), t.get("to", 'a slice such as ":100"', str)),
    ),
    "pad": (
        ("to",),
        lambda t: Pad.parse(t.patterns("pad"), t.get("to", 'a shape such as "50304,-:mean"', str)),
    ),
    "layers": (("to",), _layers),
    "split": (
        ("to", "axis", "sizes"),
        lambda t: Split(
            t.patterns("to"), t.pattern("split"), t.integer("axis"), t.integers_if_given("sizes")
        ),
    ),
    "concat": (
        ("to", "axis", "sizes"),
        lambda t: Concat(
            t.patterns("concat"), t.pattern("to"), t.integer("axis"), t.integers_if_given("sizes")
        ),
    ),
    "stack": (
        ("to", "axis", "start"),
        lambda t: Stack(t.pattern("stack"), t.pattern("to"), t.integer("axis"), t.integer("start")),
    ),
    "unstack": (
        ("to", "axis", "start"),
        lambda t: Unstack(
            t.pattern("to"), t.pattern("unstack"), t.integer("axis"), t.integer("start")
        ),
    ),
}


def read_recipe(path: str | os.PathLike[str], *, reverse: bool = False) -> list[RecipeStep]:
    file = os.fspath(path)
    with naming(file):
        document = _document(file)
        _refuse_unknown(document, ["step"], _EXAMPLE)
        tables = document.get("step")
        if not (tables and isinstance(tables, list) and all(isinstance(t, dict) for t in tables)):
            raise UsageError("has no list of steps", hint=_EXAMPLE)
    steps = [_step(f"{file}, step {number}", table) for number, table in enumerate(tables, 1)]
    return backwards(steps) if reverse else forwards(steps)


def _document(file: str) -> dict[str, Any]:
    with reporting("read", file), open(file, "rb") as stream:
        data = stream.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise UsageError("is too large to be a recipe", hint="`recipe` takes a TOML file.")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"line {line} is not UTF-8 text", hint="Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"is not valid TOML ({error})", hint=_EXAMPLE) from None


def _step(label: str, values: dict[str, Any]) -> RecipeStep:
    verbs = [key for key in values if key in _EDITS]
    with naming(label):
        if len(verbs) > 1:
            hint = "Put a [[step]] line before each."
            raise UsageError(f"has several edits: {', '.join(verbs)}", hint=hint)
        if not verbs:
            hint = f"The edits are {', '.join(_EDITS)}."
            settings = [key for keys, _ in _EDITS.values() for key in keys]
            _refuse_unknown(values, [*_EDITS, *settings, "optional"], hint)
            raise UsageError("names no edit", hint=hint)
    label, (keys, make) = f"{label} ({verbs[0]})", _EDITS[verbs[0]]
    with naming(label):
        keys = (*keys, "optional")
        _refuse_unknown(values, [*verbs, *keys], f"It takes {', '.join(keys)}.")
        step = RecipeStep(label, make(table := _Table(values)))
        if "optional" not in values or not table.get("optional", "true or false", bool):
            return step
        gives = table.patterns("to" if verbs[0] in _MOVING else verbs[0])
        return step._replace(takes=table.patterns(verbs[0]), gives=gives)


def _refuse_unknown(table: dict[str, Any], known: Collection[str], hint: str) -> None:
    for key in table:
        if key not in known:
            near = difflib.get_close_matches(key.lower(), known, 1)
            guess = f"Did you mean '{near[0]}'? " if near else ""
            raise UsageError(f"has the unknown key {key!r}", hint=guess + hint)
