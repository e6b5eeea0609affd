"""Finds layers that were dropped, repeated or swapped under names that no loader reads."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ptreecli.lazy.leaf import Named

_NUMBER = re.compile(r"[0-9]{1,9}")


def picks(before: Named, after: Named) -> list[tuple[int, list[int]]]:
    """For each numbered stack, how many layers it had, and the old place of each that it has now.
    Only their order counts, since another program may number them from 1."""
    places = {
        source: (kind, len(names), place)
        for kind, names in _series(before).items()
        for place, name in enumerate(names)
        for source in before[name].sources()
    }
    found: dict[str, tuple[int, list[int]]] = {}
    for (stack, _), names in _series(after).items():
        olds = [next(filter(None, map(places.get, after[n].sources())), None) for n in names]
        if len(kinds := {old[:2] for old in olds if old}) == 1:
            count = min(kinds)[1]
            # A layer from another input is taken to be where it belongs.
            pick = count, [old[2] if old else n % count for n, old in enumerate(olds)]
            found[stack] = max(found.get(stack, pick), pick, key=lambda x: (x[0], len(x[1])))
    return [*found.values()]


def _series(names: Iterable[str]) -> dict[tuple[str, str], list[str]]:
    """The names in order, by what stands before and after the first number that varies."""
    cuts = [(name[: m.start()], m) for name in names for m in _NUMBER.finditer(name)]
    numbers: dict[str, set[str]] = {}
    for start, match in cuts:
        numbers.setdefault(start, set()).add(match[0])
    firsts = {
        match.string: (start, match) for start, match in cuts[::-1] if len(numbers[start]) > 1
    }
    series: dict[tuple[str, str], list[str]] = {}
    for name, (start, match) in sorted(firsts.items(), key=lambda item: int(item[1][1][0])):
        series.setdefault((start, name[match.end() :]), []).append(name)
    return series
