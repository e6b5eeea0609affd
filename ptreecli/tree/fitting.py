"""Finding the leaves of a template in a stored tree, from metadata alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from ptreecli.errors import MismatchError
from ptreecli.tree.align import Pair, Row, align
from ptreecli.tree.branches import Branch, is_empty, leaf_nodes, open_node
from ptreecli.tree.cursor import Int, Length, Present
from ptreecli.tree.nodes import (
    ABSENT,
    Json,
    describe,
    is_reports_only,
    reports_of,
    unnoted,
    variant_of,
)
from ptreecli.tree.paths import Path, listing
from ptreecli.tree.values import dtype_name, has_dtype, is_prng_key, same_type, shape_of, sort_of

_BOXED = "value"  # Where flax's `nnx.Variable` and `nn.Partitioned` hold their array.

# For each type of JAX key: the name of its generator, and its width in uint32 words.
KEY_TYPES = {
    "key<fry>": ("threefry2x32", 2),
    "key<rbg>": ("rbg", 4),
    "key<urbg>": ("unsafe_rbg", 4),
}


def mismatch(
    path: Path, first: Any, second: Any, words: tuple[str, str] | None = None
) -> MismatchError:
    wanted, found = words or (str(first), str(second))
    return MismatchError(
        f"the template has {wanted}, but the checkpoint has {found}",
        path=path,
        first=first,
        second=second,
    )


def unlike(path: Path, template: Any, stored: Any) -> MismatchError:
    """The error for two nodes of different sorts."""
    return mismatch(path, template, stored, (describe(template), describe(stored)))


def check_arrays(path: Path, template: Any, stored: Any) -> None:
    """Compare shapes, then dtypes. A typed JAX key is stored as its uint32 words."""
    shape, agree = shape_of(template), same_type(template, stored)
    if is_prng_key(template) and not is_prng_key(stored):
        known = KEY_TYPES.get(dtype_name(template))
        shape += (known[1],) if known else shape_of(stored)[-1:]
        agree = dtype_name(stored) == "uint32"
    if agree and shape == shape_of(stored):
        return
    words = describe(template), describe(stored)
    if shape != shape_of(stored):
        raise mismatch(path, shape, shape_of(stored), words)
    names = dtype_name(template), dtype_name(stored)
    raise mismatch(path, *names, None if has_dtype(template) and has_dtype(stored) else words)


class Fit:
    """The leaves of `template` beside those of `stored`, and those that only one of them has.

    Cases and integers that both sides report must agree. With `strict`, so must presence, lengths
    and the kinds of containers, as far as both sides record them. Paths are the template's.
    Where `is_open` holds, the template has no say, and all that is stored there is `taken`.
    """

    def __init__(
        self,
        template: Any,
        stored: Any,
        *,
        strict: bool,
        is_open: Callable[[Row], bool] = lambda row: False,
    ) -> None:
        self.strict, self._is_open = strict, is_open
        self.pairs: list[Pair] = []
        self.missing: list[tuple[Path, Any]] = []
        self.extra: list[tuple[Path, Any]] = []
        self.taken: dict[Path, Any] = {}
        self._fit_all(align(template, stored))

    def one_sided(self, limit: int) -> list[str]:
        """For a message: `the template has a, b and 3 more`, and the same for the checkpoint."""
        sides = ("template", self.missing), ("checkpoint", self.extra)
        return [f"the {side} has {listing([at for at, _ in x], limit)}" for side, x in sides if x]

    def _fit_all(self, rows: Iterable[Row]) -> None:
        last = None  # What was taken last. The rows below it come right after it.
        for row in rows:
            if last is not None and row.path.keys[: len(last)] == last:
                continue
            if all(node is not ABSENT for node in row.nodes) and self._is_open(row):
                self.taken[row.path], last = row.nodes[1], row.path.keys
            else:
                self._fit(row)

    def _fit(self, row: Row) -> None:
        path, (template, stored), (wanted, found) = row.path, row.nodes, row.branches
        if template is ABSENT or stored is ABSENT:
            # Two dictionaries report their keys, so even a key that holds nothing counts.
            dicts = all(parent and parent.kind == "dict" for parent in row.parents)
            self._unpaired(row, every_key=self.strict and dicts)
            return
        if variant_of(template) and variant_of(stored):
            for first, second in itertools.zip_longest(variant_of(template), variant_of(stored)):
                if first != second:
                    raise mismatch(path, first, second)
            if is_reports_only(template) and is_reports_only(stored):
                return
        if isinstance(stored, Json) and not isinstance(unnoted(template), Json):
            self._fit_all(align(template, stored.value, root=path))
        elif has_dtype(box := _unboxed(wanted)) and has_dtype(unnoted(stored)):
            self.pairs.append((path / _BOXED, box, unnoted(stored)))
        elif has_dtype(box := _unboxed(found)) and sort_of(unnoted(template)):
            self.pairs.append((path, unnoted(template), box))
        elif row.is_leaves:
            leaf = template if is_reports_only(template) else unnoted(template)
            self.pairs.append((path, leaf, unnoted(stored)))
        else:
            if self.strict and wanted and found:
                _check_containers(row, wanted, found)
            elif self.strict:
                _check_presence(path, template, stored)
            if row.clashes:
                self._unpaired(row, every_key=False)

    def _unpaired(self, row: Row, every_key: bool) -> None:
        template, stored = (
            [(at, x) for at, x in leaf_nodes(row.path, node) if every_key or not is_empty(x)]
            if node is not ABSENT
            else []
            for node in row.nodes
        )
        # A template supplies the reports that a checkpoint did not record.
        self.missing += [(at, x) for at, x in template if every_key or not is_reports_only(x)]
        self.extra += stored


def _unboxed(branch: Branch | None) -> Any:
    return unnoted(branch.children[_BOXED]) if branch and [*branch.children] == [_BOXED] else None


def _check_presence(path: Path, template: Any, stored: Any) -> None:
    """Only None may meet a container: Orbax writes that for an empty state."""
    template_absent = unnoted(template) is None
    if not template_absent and unnoted(stored) is not None:
        raise unlike(path, template, stored)
    other = stored if template_absent else template
    if unnoted(other) is None:
        return
    branch = open_node(other)
    says_present = Present(True) in reports_of(other)
    if says_present or not branch or branch.children or branch.kind in ("dict", "list"):
        first, second = Present(not template_absent), Present(template_absent)
        words = f"{describe(template)} ({first})", f"{describe(stored)} ({second})"
        raise mismatch(path, first, second, words)


def _check_containers(row: Row, wanted: Branch, found: Branch) -> None:
    path, sizes = row.path, (len(wanted.children), len(found.children))
    if wanted.is_sequence and found.is_sequence and sizes[0] != sizes[1]:
        raise mismatch(path, Length(sizes[0]), Length(sizes[1]))
    if row.clashes and {wanted.kind, found.kind} == {"dict", "list"}:
        first, second = [
            (Int if side.kind == "dict" else Length)(len(side.children)) for side in (wanted, found)
        ]
        words = f"a {wanted.kind} of {sizes[0]}", f"a {found.kind} of {sizes[1]}"
        raise mismatch(path, first, second, words)
