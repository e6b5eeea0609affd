"""The edits that only choose and move leaves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ptreecli.editing.edit import Edit, check_reversible, no_inverse
from ptreecli.tree import surgery
from ptreecli.tree.patterns import Pattern


@dataclass(frozen=True)
class Select(Edit):
    patterns: Sequence[Pattern]

    def apply(self, tree: Any) -> Any:
        return surgery.select(tree, self.patterns)

    def inverse(self) -> Edit:
        raise no_inverse("what it left out is gone", "Use `select` instead of this step.")


@dataclass(frozen=True)
class Drop(Edit):
    patterns: Sequence[Pattern]

    def apply(self, tree: Any) -> Any:
        return surgery.drop(tree, self.patterns)

    def inverse(self) -> Edit:
        raise no_inverse("what it dropped is gone", "Use `drop` instead of this step.")


@dataclass(frozen=True)
class Rename(Edit):
    source: Pattern
    target: Pattern

    def apply(self, tree: Any) -> Any:
        return surgery.rename(tree, self.source, self.target)

    def inverse(self) -> Edit:
        check_reversible(self.source, self.target)
        return Rename(self.target, self.source)
