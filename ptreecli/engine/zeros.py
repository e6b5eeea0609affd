"""Finds where a file without checksums turns to zeros, as it does when a download stops.

Arrays that are zero by design are zero from their first element or from a whole row on, whereas a
download stops anywhere.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ptreecli.engine.sources import Arrays
from ptreecli.errors import FETCH_AGAIN
from ptreecli.findings import Finding
from ptreecli.lazy.raw import RawArray
from ptreecli.storage.store import Location, Span
from ptreecli.tree.paths import Path
from ptreecli.units import KiB, MiB, format_size

_Stored = Sequence[tuple[Path, RawArray]]

_BY_DESIGN = re.compile(
    r"lora|adapter|zero|controlnet|ada_?ln|modulation|mask|bias|opt|exp_avg|moment|accum"
    r"|(^|\.)(mu|nu|m|v|trace|state\.[0-9]+)(\.|$)",
    re.IGNORECASE,
)
_SAMPLE = 64
_STRIDE = MiB  # A download in several streams leaves holes of many megabytes.
_FEWEST_CUT = 32  # Fewer zeros at the end of an array may be chance.
_LONG = 4 * KiB


def find_zeros(arrays: Arrays) -> Iterator[Finding]:
    files: dict[Location, list[tuple[Path, RawArray]]] = {}
    for path, leaf in arrays:
        if not isinstance(leaf, RawArray) or leaf.has_checksums or not leaf.size:
            continue
        if isinstance(leaf.span.source, Location):
            files.setdefault(leaf.span.source, []).append((path, leaf))
    for file, stored in files.items():
        stored.sort(key=lambda each: each[1].span.offset)
        first, last = stored[0][1].span, stored[-1][1].span
        data = Span(file, first.offset, last.offset + last.length - first.offset)
        if data.offset + data.length > (file.size() or 0):  # It is reported as cut short.
            continue
        for start, stop in _zero_runs(data, only_last=file.store.remote):
            if lost := _first_lost(stored, start, stop, is_tail=stop == last.offset + last.length):
                message = (
                    f"the file turns to zeros at byte {start:,}, for {format_size(stop - start)}, "
                    "as it does when a download or a copy stops partway"
                )
                yield Finding("error", "zeroed", message, str(file), lost, hint=FETCH_AGAIN)
                break


def _zero_runs(data: Span, *, only_last: bool) -> Iterator[tuple[int, int]]:
    """The offsets in the file of the runs that a sample hits, from the last to the first."""
    end = data.length
    while end > 0:
        sample = data.part(max(end - _SAMPLE, 0), min(end, _SAMPLE))
        start = end if any(sample.read()) else _start_of_zeros(data, end)
        if start < end:
            yield data.offset + start, data.offset + end
        end = 0 if only_last else start - _STRIDE


def _start_of_zeros(data: Span, end: int) -> int:
    length = _LONG
    while end:
        start, length = max(end - length, 0), min(2 * length, 4 * MiB)
        if kept := len(data.part(start, end - start).read().rstrip(b"\0")):
            return start + kept
        end = start
    return 0


def _first_lost(stored: _Stored, start: int, stop: int, *, is_tail: bool) -> Path | None:
    """The array where the zeros begin, unless they may be meant."""
    cut, matrices = None, []
    for path, leaf in stored:
        offset, end = leaf.span.offset, leaf.span.offset + leaf.span.length
        is_weight = leaf.element.kind == "float" or leaf.element.bits <= 8
        if end <= start or offset >= stop or not is_weight or _BY_DESIGN.search(str(path)):
            continue
        if offset < start:
            zeros = (end - start) * leaf.size // leaf.span.length
            # The last row before padding may itself end in a few zeros.
            spill = zeros % leaf.shape[-1] if leaf.shape else 0
            cut = path if zeros >= min(_FEWEST_CUT, leaf.size // 4) and spill > 1 else None
        elif end <= stop and sum(extent > 1 for extent in leaf.shape) > 1:
            matrices.append(path)
    if (cut and stop - start >= (_LONG if is_tail else _STRIDE)) or (cut and is_tail and matrices):
        return cut
    return matrices[0] if is_tail and len(matrices) > 1 else None
