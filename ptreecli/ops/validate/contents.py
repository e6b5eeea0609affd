"""Reads every stored byte of arrays, to find the damage that their metadata does not show."""

from __future__ import annotations

import cmath
import functools
import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ptreecli.arrays import windows
from ptreecli.arrays.bits import bytes_of, is_finite
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import ElementType
from ptreecli.arrays.windows import Window
from ptreecli.engine.executor import Executor
from ptreecli.engine.scan import scan
from ptreecli.engine.sources import Arrays
from ptreecli.engine.steps import Advance, Part
from ptreecli.engine.tasks import TASK_BYTES
from ptreecli.errors import DamageError, FormatError
from ptreecli.findings import Finding
from ptreecli.lazy.codecs import verify_chunk
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.scratch import Scratch
from ptreecli.ops.diff.distance import first_indices
from ptreecli.storage.mounted import outermost
from ptreecli.tree.paths import Path


class Verified(NamedTuple):
    findings: list[Finding]
    digests: dict[Path, str]


def verify(
    arrays: Arrays, executor: Executor, *, finite: bool, digested: Collection[Path] = ()
) -> Verified:
    """The arrays at `digested` also give their SHA-256, in the same pass, unless damaged."""
    wholes = [Part(p, leaf, windows.whole(leaf.shape)) for p, leaf in arrays if p in digested]
    hashed = scan(wholes, functools.partial(_digest, finite), executor) if wholes else []
    tallies = {p.path: tally for p, tally in zip(wholes, hashed, strict=True) if not tally.faults}
    digests = {path: tally.sha256 for path, tally in tallies.items()}
    # Hashing stops at the first bad chunk, so a damaged array is read again to find the others.
    rest = [(path, leaf) for path, leaf in arrays if path not in digests]
    parts = [Part(path, leaf, w) for path, leaf in rest for w in leaf.stored_regions(TASK_BYTES)]
    checked = scan(parts, functools.partial(_check, finite), executor)
    for part, tally in zip(parts, checked, strict=True):
        tallies.setdefault(part.path, _Tally()).add(tally)
    findings = []
    for path, leaf in arrays:
        tally = tallies.get(path) or _Tally()
        findings += [fault._replace(path=path) for fault in tally.faults]
        if finite:
            findings += _non_finite(path, leaf, tally)
    return Verified(findings, digests)


class _Tally:
    """What reading some of an array showed."""

    def __init__(self) -> None:
        self.faults: list[Finding] = []
        self.sha256 = ""
        self.seen = self.nans = self.infinities = 0
        self.first: tuple[int, ...] | None = None  # Of the elements that are not finite.

    def add(self, other: _Tally) -> None:
        self.faults += other.faults
        self.seen += other.seen
        self.nans += other.nans
        self.infinities += other.infinities
        self._met(other.first)

    def look_at(self, window: Window, block: Array, element: ElementType) -> None:
        self.seen += block.size
        if element.kind in ("float", "complex") and not is_finite(block):
            with np.errstate(invalid="ignore"):
                bad, nans = ~np.isfinite(block), int(np.count_nonzero(np.isnan(block)))
            self.nans += nans
            self.infinities += int(np.count_nonzero(bad)) - nans
            self._met(*first_indices(bad.reshape(1, -1), window))

    def _met(self, index: tuple[int, ...] | None) -> None:
        if index is not None and (self.first is None or index < self.first):
            self.first = index

    @contextmanager
    def trying(self, scratch: Scratch) -> Iterator[_Tally]:
        """What is seen inside counts only if no damage turns up; damage is noted, not raised."""
        inner = _Tally()
        try:
            yield inner
            scratch.settle()
        except DamageError as error:
            scratch.abandon()
            self.faults.append(Finding.of(error))
        else:
            self.add(inner)


def _digest(finite: bool, part: Part, scratch: Scratch, advance: Advance) -> _Tally:
    tally, digest = _Tally(), hashlib.sha256()
    with tally.trying(scratch) as seen:
        for window, block in part.leaf.blocks(part.window, scratch):
            digest.update(bytes_of(block))
            if finite:
                seen.look_at(window, block, part.leaf.element)
            advance(block.nbytes)
    tally.sha256 = digest.hexdigest()
    return tally


def _check(finite: bool, part: Part, scratch: Scratch, advance: Advance) -> _Tally:
    tally, leaf = _Tally(), part.leaf
    with suppress(DamageError):  # The long way names it.
        if not finite and leaf.is_sound(part.window, scratch):
            advance(part.size)
            return tally
    # All are located first: reading one pushes the code that locates the next out of the cache.
    located = []
    try:
        for stored in leaf.stored_parts(part.window, scratch):
            located.append(stored)
    except DamageError as error:  # The file, or its index: no other chunk can be found either.
        tally.faults.append(Finding.of(error))
    for window, chunk in located:
        try:
            # Reading the values would leave out the padding of a chunk at the array's edge.
            if chunk and (not finite or windows.extents(window) != leaf.tile):
                report = (lambda _: advance(0)) if finite else advance
                verify_chunk(chunk, scratch.reader(chunk.span.source), scratch.buffer, report)
        except DamageError as error:
            tally.faults.append(Finding.of(error))
            continue
        if finite or not chunk:
            with tally.trying(scratch) as seen:
                for slab, block in leaf.blocks(window, scratch):
                    if finite:
                        seen.look_at(slab, block, leaf.element)
                    advance(block.nbytes)
    return tally


def _non_finite(path: Path, leaf: ArrayLeaf, tally: _Tally) -> list[Finding]:
    counts = {"NaN": tally.nans, "infinite": tally.infinities}
    with suppress(FormatError):  # The quick check reports a fill value that is none.
        absent = None if tally.faults else leaf.absent_value()
        if absent is not None and not cmath.isfinite(fill := complex(absent)):
            counts["NaN" if cmath.isnan(fill) else "infinite"] += leaf.size - tally.seen
    if not leaf.shape:  # That is how a loop says that it has no best loss yet.
        del counts["infinite"]
    if not any(counts.values()):
        return []
    found = " and ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    message = f"holds {found} among {leaf.size:,} elements"
    if tally.first:
        message += f", the first at {list(tally.first)}"
    file = None if leaf.origin is None else str(outermost(leaf.origin))
    return [non_finite(message, file, path)]


def non_finite(message: str, file: str | None, path: Path) -> Finding:
    hint = "If training diverged, go back to an earlier step. If it is meant, `drop` this leaf."
    return Finding("error", "non-finite", message, file, path, hint=hint)
