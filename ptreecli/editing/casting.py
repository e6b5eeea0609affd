"""The edit that changes dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ptreecli.arrays.dtypes import ElementType, element_type
from ptreecli.arrays.scalars import float_format, integer_range
from ptreecli.editing.arithmetic.roles import counters_and_scales
from ptreecli.editing.edit import Edit, edit_array, find_arrays, no_inverse
from ptreecli.errors import UsageError
from ptreecli.lazy.leaf import cast
from ptreecli.tree.paths import Path
from ptreecli.tree.patterns import Pattern, split_assignment
from ptreecli.tree.stored import leaves, map_leaves
from ptreecli.tree.values import dtype_name, has_dtype, is_fixed

CastRule = tuple[Pattern | None, ElementType]
"""With no pattern, a rule covers the weights, but no counter or scale; with one, all arrays."""


def parse_cast(text: str) -> CastRule:
    """`DTYPE` or `PATTERN=DTYPE`."""
    assignment = split_assignment(text)
    if assignment is None:
        return None, element_type(text)
    return Pattern.parse(assignment[0]), element_type(assignment[1])


@dataclass(frozen=True)
class Cast(Edit):
    """The last rule that covers an array decides, so that it is rounded once. `before` is the
    dtype that those arrays must have."""

    rules: Sequence[CastRule]
    before: ElementType | None = None
    kept: frozenset[Path] = frozenset()  # What the model itself holds in a wider type.
    is_undoing: bool = False  # It narrows only what a cast has widened.

    def apply(self, tree: Any) -> Any:
        for pattern, _ in self.rules:
            if pattern is not None:
                find_arrays(tree, pattern)
        exempt = counters_and_scales(tree)
        return map_leaves(tree, lambda path, leaf: self._cast(path, leaf, path in exempt))

    def inverse(self) -> Edit:
        if self.before is None:
            raise no_inverse("the old dtype is not known", 'State it, as in from = "bf16".')
        after = self.rules[0][1]
        if not all(_holds(element, self.before) for _, element in self.rules):
            hint = "Use `cast` instead of this step."
            raise no_inverse(f"{after} does not hold every value of {self.before}", hint)
        return Cast([(pattern, self.before) for pattern, _ in self.rules], after, is_undoing=True)

    def spared(self, tree: Any) -> list[Path]:
        """The fixed arrays, scalars and scales that a bare rule would have changed."""
        bare = [element.name for pattern, element in self.rules if pattern is None]
        if not bare:
            return []
        exempt = counters_and_scales(tree)
        others = [(at, x) for at, x in leaves(tree) if has_dtype(x) and dtype_name(x) != bare[-1]]
        return [path for path, leaf in others if not self._target(path, leaf, path in exempt)]

    def _target(self, path: Path, array: Any, is_exempt: bool) -> ElementType | None:
        is_weight = not (is_exempt or path in self.kept or is_fixed(array))
        for pattern, element in reversed(self.rules):
            if pattern is None and is_weight:
                # Nothing tells a 0-d weight from a setting, and in bfloat16 a decay of 0.999 is 1.
                is_safe = (
                    array.shape
                    or self.is_undoing
                    or _holds(element, element_type(dtype_name(array)))
                )
                return element if is_safe else None
            if pattern is not None and pattern.covers(path):
                return element
        return None

    def _cast(self, path: Path, leaf: Any, is_exempt: bool) -> Any:
        element = self._target(path, leaf, is_exempt) if has_dtype(leaf) else None
        if element is None:
            return leaf
        if self.before is not None and dtype_name(leaf) != self.before.name:
            message = f"is {dtype_name(leaf)}, and the step expects {self.before.name}"
            raise UsageError(message, path=path)
        if dtype_name(leaf) == element.name:
            return leaf
        return edit_array(path, leaf, lambda array: cast(array, element, path.quoted()))


def _holds(wide: ElementType, narrow: ElementType) -> bool:
    """Whether `wide` is a type of the same sort that has every value of `narrow`."""
    kinds = {wide.kind, narrow.kind}
    if kinds <= {"int", "uint"}:
        outer, inner = integer_range(wide), integer_range(narrow)
        return inner[0] in outer and inner[-1] in outer
    if len(kinds) > 1 or wide.bits <= max(narrow.bits, 8):
        return wide == narrow
    return kinds == {"complex"} or float_format(narrow).largest <= float_format(wide).largest
