"""Finding the leaves of a template in a stored tree, from metadata alone."""

from __future__ import annotations

import itertools
from typing import Any

from ptreecli.errors import MismatchError
from ptreecli.tree.branches import Branch, is_hollow, match_keys, open_node, tips
from ptreecli.tree.cursor import Int, Length, Present
from ptreecli.tree.nodes import Json, describe, is_reports_only, reports_of, unnoted, variant_of
from ptreecli.tree.paths import ROOT, Path
from ptreecli.tree.values import dtype_name, has_dtype, is_prng_key, same_type, shape_of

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
    """

    def __init__(self, template: Any, stored: Any, *, strict: bool) -> None:
        self.strict = strict
        self.pairs: list[tuple[Path, Any, Any]] = []
        self.missing: list[tuple[Path, Any]] = []
        self.extra: list[tuple[Path, Any]] = []
        self._fit(ROOT, template, stored)

    def _fit(self, path: Path, template: Any, stored: Any) -> None:
        if variant_of(template) and variant_of(stored):
            for first, second in itertools.zip_longest(variant_of(template), variant_of(stored)):
                if first != second:
                    raise mismatch(path, first, second)
            if is_reports_only(template) and is_reports_only(stored):
                return
        if isinstance(stored, Json) and not isinstance(unnoted(template), Json):
            stored = stored.value
        wanted, found = open_node(template), open_node(stored)
        if wanted and found:
            self._fit_children(path, wanted, found)
        elif unnoted(template) is None or unnoted(stored) is None:
            if self.strict:
                _check_presence(path, template, stored)
            self._leave(path, template, stored)
        elif not wanted and not found:
            leaf = template if is_reports_only(template) else unnoted(template)
            self.pairs.append((path, leaf, unnoted(stored)))
        elif self.strict:
            raise unlike(path, template, stored)
        else:
            self._leave(path, template, stored)

    def _fit_children(self, path: Path, wanted: Branch, found: Branch) -> None:
        if self.strict:
            _check_containers(path, wanted, found)
        # Two dictionaries report their keys, so even a key that holds nothing counts.
        every_key = self.strict and wanted.kind == found.kind == "dict"
        matched = match_keys(wanted.children, found.children)
        for key, child in wanted.children.items():
            if key in matched:
                self._fit(path / key, child, found.children[matched[key]])
            else:
                self.missing += _wanted_tips(path / key, child, every_key)
        claimed = set(matched.values())
        for key, child in found.children.items():
            if key not in claimed:
                self.extra += _found_tips(path / key, child, every_key)

    def _leave(self, path: Path, template: Any, stored: Any) -> None:
        self.missing += _wanted_tips(path, template, False)
        self.extra += _found_tips(path, stored, False)


def _found_tips(path: Path, node: Any, hollow_too: bool) -> list[tuple[Path, Any]]:
    return [(at, tip) for at, tip in tips(path, node) if hollow_too or not is_hollow(tip)]


def _wanted_tips(path: Path, node: Any, hollow_too: bool) -> list[tuple[Path, Any]]:
    """A template supplies the reports that a checkpoint did not record."""
    found = _found_tips(path, node, hollow_too)
    return [(at, tip) for at, tip in found if hollow_too or not is_reports_only(tip)]


def _check_presence(path: Path, template: Any, stored: Any) -> None:
    """One side is None. Orbax writes that for an empty state, so it may meet one."""
    template_absent = unnoted(template) is None
    other = stored if template_absent else template
    if unnoted(other) is None:
        return
    branch = open_node(other)
    says_present = Present(True) in reports_of(other)
    if says_present or not branch or branch.children or branch.kind in ("dict", "list"):
        first, second = Present(not template_absent), Present(template_absent)
        words = f"{describe(template)} ({first})", f"{describe(stored)} ({second})"
        raise mismatch(path, first, second, words)


def _check_containers(path: Path, wanted: Branch, found: Branch) -> None:
    sizes = len(wanted.children), len(found.children)
    if wanted.is_sequence and found.is_sequence and sizes[0] != sizes[1]:
        raise mismatch(path, Length(sizes[0]), Length(sizes[1]))
    if {wanted.kind, found.kind} == {"dict", "list"}:
        first, second = [
            (Int if side.kind == "dict" else Length)(len(side.children)) for side in (wanted, found)
        ]
        words = f"a {wanted.kind} of {sizes[0]}", f"a {found.kind} of {sizes[1]}"
        raise mismatch(path, first, second, words)
