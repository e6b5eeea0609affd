"""Histograms that add up exactly, so that their range need not be known in advance."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

MOST_BINS = 16


class Histogram(NamedTuple):
    """Bin `i` counts the values from `i * 2**exponent` up to the next bin; the first is `first`.

    Any bin of one histogram therefore lies within one bin of any coarser one.
    """

    exponent: int = 0
    first: int = 0
    counts: tuple[int, ...] = ()
    sampled: bool = False  # Some counts are estimates, though their total is exact.

    def merge(self, other: Histogram) -> Histogram:
        if not (self.counts and other.counts):
            return self if self.counts else other
        exponent = max(self.exponent, other.exponent)
        while True:
            bins: Counter[int] = Counter()
            for each in (self, other):
                for index, count in enumerate(each.counts, each.first):
                    bins[index >> (exponent - each.exponent)] += count
            first, last = min(bins), max(bins)
            if last - first < MOST_BINS:
                counts = tuple([bins[index] for index in range(first, last + 1)])
                return Histogram(exponent, first, counts, self.sampled or other.sampled)
            exponent += max(((last - first) // MOST_BINS).bit_length() - 1, 1)

    def edges(self, kind: type[int] | type[float]) -> list[float]:
        width = kind(2) ** self.exponent
        count = len(self.counts) + bool(self.counts)
        return [index * width for index in range(self.first, self.first + count)]


def bin_of(value: float, exponent: int) -> int:
    numerator, denominator = value.as_integer_ratio()
    return (numerator << max(-exponent, 0)) // (denominator << max(exponent, 0))


def finest_exponent(low: float, high: float, least: int) -> int:
    """The least exponent, from `least` up, at which `MOST_BINS` bins reach from `low` to `high`."""
    if isinstance(low, int):
        exponent = int(high - low).bit_length() - MOST_BINS.bit_length()
    else:
        # Halved, so that the span cannot overflow. No bin is narrower than a double can tell.
        span, size = high / 2 - low / 2, max(-low, high)
        exponent = max(_log2(span) + 1 - MOST_BINS.bit_length(), _log2(size) - 53)
    exponent = max(exponent, least)
    while bin_of(high, exponent) - bin_of(low, exponent) >= MOST_BINS:
        exponent += 1
    return exponent


def _log2(value: float) -> int:
    return math.frexp(value or math.ulp(0))[1]
