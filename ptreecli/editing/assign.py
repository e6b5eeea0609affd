"""The edit that replaces or adds a scalar."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from ptreecli.arrays.const import Const
from ptreecli.arrays.dtypes import element_type
from ptreecli.arrays.literals import parse_literal
from ptreecli.editing.edit import Edit, no_inverse
from ptreecli.errors import UsageError, blaming
from ptreecli.frameworks.table import in_framework_of
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import HeldArray
from ptreecli.tree import surgery
from ptreecli.tree.branches import lookup
from ptreecli.tree.nodes import (
    ABSENT,
    Opaque,
    describe,
    is_reports_only,
    noted,
    reports_of,
    unnoted,
)
from ptreecli.tree.patterns import Pattern, find
from ptreecli.tree.values import dtype_name, has_dtype, is_python_scalar, shape_of

_MEANT_AS_LITERAL = re.compile(r"\s*([-+.0-9:]|(true|false|nan|inf|infinity)?\s*(:|$))", re.I)
_PYTHON_TYPES = {bool: "bool", int: "i64", float: "f64", complex: "f64"}
_QUOTE_IT = 'Write a string in double quotes, as in name="3 epochs".'


@dataclass(frozen=True)
class Typed:
    """`VALUE[:TAG]` or a string, as a user typed it. What it means depends on what it replaces."""

    text: str

    def replacing(self, old: Any) -> Any:
        text = self.text
        if text.startswith('"'):
            return _unquoted(text)
        if isinstance(old, str) or (_is_vacant(old) and not _MEANT_AS_LITERAL.match(text)):
            return text
        if ":" in text:
            return _like(old, parse_literal(text))
        if has_dtype(old):
            return _like(old, parse_literal(text, element_type(dtype_name(old))))
        tag = _PYTHON_TYPES.get(type(old))
        return parse_literal(text, None if tag is None else element_type(tag)).item()


@dataclass(frozen=True)
class Set(Edit):
    """A path is added if it is not there, but a pattern with wildcards must match."""

    pattern: Pattern
    value: Any

    def apply(self, tree: Any) -> Any:
        if self.pattern.holes:
            places = [(match.path, match.node) for match in find(tree, self.pattern)]
        else:
            path = self.pattern.fill({})
            places = [(path, lookup(tree, path)[1])]
        new = []
        for path, old in places:
            with blaming(path):
                new.append((path, self._replacement(old)))
        return surgery.graft_all(tree, new, replace=places[0][1] is not ABSENT)

    def inverse(self) -> Edit:
        raise no_inverse("the value that it replaced is gone", "Use `set` instead of this step.")

    def _replacement(self, node: Any) -> Any:
        old = unnoted(node)
        if not isinstance(self.value, Typed):
            return self.value
        is_scalar = is_python_scalar(old) or (has_dtype(old) and not shape_of(old))
        if is_reports_only(node) or not (is_scalar or _is_vacant(old)):
            hint = "To put a scalar in its place, drop it first."
            if isinstance(old, dict) and [*old] == ["value"]:  # As flax stores its variables.
                hint = "Add .value to the path."
            raise UsageError(f"holds {describe(node)}, which is not a scalar", hint=hint)
        return noted(reports_of(node) if is_scalar else (), self.value.replacing(old))


def _is_vacant(old: Any) -> bool:
    return old is None or old is ABSENT or isinstance(old, Opaque)


def _unquoted(text: str) -> str:
    try:
        return str(json.loads(text, strict=False))
    except ValueError:
        raise UsageError(f"{text} is not one quoted string", hint=_QUOTE_IT) from None


def _like(old: Any, value: Const) -> Any:
    """A 0-d array. In the place of a lazy one it is lazy, and with its dtype it has its role."""
    array = value.to_array()
    if not isinstance(old, ArrayLeaf):
        return in_framework_of(old, array)
    fixed = old.fixed if old.dtype == array.dtype else None
    return HeldArray(array).annotated(old.facts.after(["shape"], None), fixed=fixed)
