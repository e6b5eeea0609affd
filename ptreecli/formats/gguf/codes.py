"""Encodes values in ggml's block types. This is the reference for `kernels/ggml.c`.

Each group of 32 values (16 in Q6_K) gets a grid, and each value the nearest point on it. In the
simple types the grid spans the group, which gives ggml's own bytes. In the K types it is searched
for, and its step and base are small multiples of two units that 256 values share.
"""

from __future__ import annotations

from typing import NamedTuple

from ptreecli.arrays.deferred import Array, np
from ptreecli.kernels import kernel

Q4_0, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K = 2, 6, 7, 8, 12, 13, 14
_CODES = {Q8_0: (-127, 127), Q4_0: (-8, 7), Q5_0: (-16, 15), Q5_1: (0, 31)}
_CODES |= {Q4_K: (0, 15), Q5_K: (0, 31), Q6_K: (-32, 31)}


class _Grids(NamedTuple):
    """A code is `(value - origin) * inverse`, rounded, and stands for `code * step + base`."""

    origin: Array
    inverse: Array
    step: Array
    base: Array


@kernel
def encode_blocks(values: Array, number: int, out: Array, sums: Array) -> int:
    """`number` is the type's. The squares of the errors and of the values are added to `sums`."""
    (low, high), size = _CODES[number], 16 if number == Q6_K else 32
    x = np.ascontiguousarray(values.reshape(-1, size).T, np.float32)  # A column for each group.
    if number >= Q4_K:
        grids, units, whole = _Search(x + 0, low, high).run()  # The sum has no negative zero.
    else:
        grids = _spanning(x, low, high)
    at = (x - grids.origin) * grids.inverse
    if number == Q8_0:
        codes = exact = np.trunc(_clamped(at + np.copysign(np.float32(0.49999997), at), low, high))
    else:
        codes = np.trunc(_clamped(at + (0.5 - low), 0, high - low))
        exact = codes + low
    sums += [np.square(y).sum(dtype=np.float64) for y in (exact * grids.step + grids.base - x, x)]
    q = codes.T.astype(np.int8).view(np.uint8).reshape(-1, 256 if number >= Q4_K else 32)
    if number == Q6_K:
        scales = whole[0].astype(np.int8).view(np.uint8).reshape(-1, 16)
        fields = [_planes(q, 64, 4), _planes(q >> 4, 32, 2), scales, _halves(units[0][::16])]
    elif number >= Q4_K:
        first, last = np.stack(whole).astype(np.uint8).reshape(2, -1, 2, 4).transpose(2, 0, 1, 3)
        fields = [*[_halves(each[::8]) for each in units], *(first | last >> 4 << 6)]
        fields += [last[0] & 15 | last[1] << 4, *[_planes(q >> 4, 32, 1)] * (high > 15)]
        fields += [_planes(q, 32, 4)]
    else:
        fields = [_halves(grids.step), *[_halves(grids.base)] * (number == Q5_1)]
        fields += [_planes(q >> 4, 1, 1)] * (number in (Q5_0, Q5_1))
        fields += [q if number == Q8_0 else _planes(q, 16, 4)]
    out[...] = np.concatenate(fields, axis=1).reshape(out.shape)
    return 0


def _spanning(x: Array, low: int, high: int) -> _Grids:
    """With one code more below zero than above, the extreme value gets that one."""
    origin = np.zeros_like(x[0]) if low else x.min(0) + 0
    if low:
        step = np.abs(x).max(0) / high if low == -high else _extreme(x) / low
    else:
        step = (x.max(0) - origin + 0) / high
    return _Grids(origin, _inverted(step), _as_half(step), _as_half(origin))


class _Search:
    """Looks for the grids with the least squared error, in which large values weigh more."""

    step: Array
    base: Array

    def __init__(self, x: Array, low: int, high: int) -> None:
        self.x, self.low, self.high, self.is_affine = x, low, high, not low
        self.w = np.sqrt((x * x).sum(0) / len(x)) + np.abs(x)
        self.sw, self.swx = self.w.sum(0), (self.w * x).sum(0)
        self.zeros = np.zeros_like(self.sw)

    def run(self) -> tuple[_Grids, list[Array], list[Array]]:
        """Also the two units of each group's block, and the group's multiples of them."""
        self._fit()
        count = 256 // len(self.x)
        bottom, top = (0, 63) if self.is_affine else (-128, 127)
        unit = _as_half(_extreme(self.step.reshape(-1, count).T) / (bottom or top))
        drop = _as_half(np.abs(self.base).reshape(-1, count).max(1) / 63)
        unit, drop = unit.repeat(count), drop.repeat(count)
        steps = np.rint(_clamped(self.step * _inverted(unit) - 0.5, bottom, top - 1))
        drops = np.rint(_clamped(-self.base * _inverted(drop) - 0.5, 0, 62))
        self.gain, whole = self.zeros - np.inf, [steps, drops]
        for k in range(4 if self.is_affine else 2):  # Round each down or up.
            tried = steps + k % 2, drops + k // 2
            self._try(step := tried[0] * unit, base := -tried[1] * drop)
            better = self._keep_better(step, base)
            whole = [np.where(better, *pair) for pair in zip(tried, whole, strict=True)]
        step, base = whole[0] * unit, -whole[1] * drop
        return _Grids(base, _inverted(step), step, base), [unit, drop], whole

    def _fit(self) -> None:
        """Round to a dozen grids, and fit a line to each set of codes."""
        least, most, f32 = np.minimum(self.x.min(0), 0), self.x.max(0), np.float32
        span = most - least if self.is_affine else np.where(most > -least, -most, -least)
        self.gain, self.step = self.zeros - np.inf, span / (-self.low or self.high)
        self.base = least if self.is_affine else self.zeros
        for k in range(12):
            if self.is_affine:
                levels, shift = self.high - 1 + f32(0.6) * (k // 3), f32(0.3) * (k % 3 - 1)
                self._refit(
                    step := span / levels, least + step * ((levels - self.high) / 2 + shift)
                )
            else:
                self._refit(span / (-self.low - 4.5 + 0.5 * k), self.zeros)
        self._refit(self.step, self.base)

    def _refit(self, step: Array, base: Array) -> None:
        self._try(step, base)
        if self.is_affine:  # The format has no positive base.
            spread = self.sw * self.swqq - self.swq * self.swq
            base = np.fmin((self.swqq * self.swx - self.swq * self.swqx) / spread, 0)
        self._keep_better((self.swqx - base * self.swq) / self.swqq, base)

    def _try(self, step: Array, base: Array) -> None:
        q = np.rint(_clamped((self.x - base) * _inverted(step), self.low, self.high))
        wq = self.w * q
        self.swq, self.swqq, self.swqx = wq.sum(0), (wq * q).sum(0), (wq * self.x).sum(0)

    def _keep_better(self, step: Array, base: Array) -> Array:
        """The gain is the weighted squares of the values, less those of the errors."""
        gain = step * (2 * (self.swqx - base * self.swq) - step * self.swqq)
        gain += base * (2 * self.swx - base * self.sw)
        better: Array = gain > self.gain
        self.gain = np.where(better, gain, self.gain)
        self.step, self.base = np.where(better, step, self.step), np.where(better, base, self.base)
        return better


def _clamped(x: Array, low: int, high: int) -> Array:
    return np.asarray(np.fmin(np.fmax(x, low), high))


def _inverted(x: Array) -> Array:
    return np.where(np.abs(x) > 2.0**-100, 1 / x, 0)


def _extreme(x: Array) -> Array:
    return np.asarray(x[np.abs(x).argmax(0), np.arange(x.shape[1])])


def _as_half(x: Array) -> Array:
    return x.astype(np.float16).astype(np.float32)


def _halves(x: Array) -> Array:
    return x.astype("<f2").view(np.uint8).reshape(-1, 2)


def _planes(q: Array, run: int, bits: int) -> Array:
    """The low `bits` of each code, packed so that a byte has codes that lie `run` apart."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    parts = (q & (1 << bits) - 1).reshape(len(q), -1, 8 // bits, run) << shifts
    return np.asarray(np.bitwise_or.reduce(parts, axis=2)).reshape(len(q), -1)
