"""The schemes that ptree writes as well as reads: a code, less any zero, times its cell's scale."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ptreecli.arrays import windows
from ptreecli.arrays.bits import bits_of
from ptreecli.arrays.casting import widened
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import BY_TAG, ElementType
from ptreecli.arrays.windows import Shape, Window
from ptreecli.errors import DamageError
from ptreecli.quantization import grid
from ptreecli.quantization.scheme import Layout, Parts, Scheme

FP8, FP4, E8M0 = BY_TAG["fp8e4m3"], BY_TAG["fp4e2m1"], BY_TAG["fp8e8m0"]
I8, U8, I32, F32 = BY_TAG["i8"], BY_TAG["u8"], BY_TAG["i32"], BY_TAG["f32"]
EXPONENTS = (U8, E8M0)  # A scale of these types is the exponent of a power of two.


@dataclass(frozen=True)
class Scaled(Scheme):
    """FP8 and int8, with one code in each element. `cell` is the rows and columns that share a
    scale, where 0 stands for all of them; `scale` is the dtype in which that is stored."""

    code: ElementType
    scale: ElementType
    cell: tuple[int, int] = (1, 0)
    powers_of_two: bool = False

    @property
    def name(self) -> str:
        if self.code.kind != "float":
            return self.code.name
        return "fp8-block" if self.rows > 1 else "mxfp8" if self.scale in EXPONENTS else "fp8"

    @property
    def rows(self) -> int:
        return self.cell[0] or 1

    @property
    def is_written(self) -> bool:
        return self.code in grid.ROUNDED and (self.scale.kind == "float" or self.scale == U8)

    def layout(self, shape: Shape) -> Layout:
        scale = {"scale": (self.scale, self._cells(shape))} if self.cell[0] else {}
        return {"codes": (self.code, shape), **scale}

    def overall(self, largest: Array) -> Parts:
        return {} if self.cell[0] else {"scale": self._scale_for(largest)}

    def encode(self, values: Array, given: Parts) -> Parts:
        parts = {} if given else {"scale": self._scale_for(self._largest(values))}
        scales = self._factors({**parts, **given}["scale"], values.shape)
        codes = grid.rounded(values, self._group(values.shape), self.code, scales)
        return {"codes": codes.view(self.code.numpy), **parts}

    def decode(self, parts: Parts, band: Window) -> Array:
        codes, shape = parts["codes"], windows.extents(band)
        scales = self._factors(parts["scale"], shape)
        zeros = self._by_row(parts["zero"], shape) if "zero" in parts else None
        if self.code.bits > 8:  # PyTorch's qint32.
            return np.asarray((codes - (0 if zeros is None else zeros)) * scales, np.float32)
        table = grid.values_of(self.code)
        return grid.scaled(bits_of(codes), table, shape[-1], self._group(shape), scales, zeros)

    def _group(self, shape: Shape) -> int:
        return self.cell[1] or shape[-1]

    def _cells(self, shape: Shape) -> Shape:
        return (*shape[:-2], *windows.grid_shape(shape[-2:], (self.cell[0], self._group(shape))))

    def _largest(self, values: Array) -> Array:
        most, rows = grid.largest(values, self._group(values.shape)), self.cell[0]
        return np.maximum.reduceat(most, range(0, most.shape[-2], rows), -2) if rows > 1 else most

    def _scale_for(self, largest: Array) -> Array:
        exact = largest / np.float32(448 if self.code == FP8 else 2 ** (self.code.bits - 1) - 0.5)
        if self.powers_of_two or self.scale in EXPONENTS:
            fraction, exponent = np.frexp(exact)
            exact = np.ldexp(np.float32(1), np.maximum(exponent - (fraction == 0.5), -126))
        return self._stored(exact)

    def _stored(self, exact: Array) -> Array:
        """Rounded, and never zero: loaders may divide by it."""
        scale = np.where(exact, exact, 1).astype((E8M0 if self.scale == U8 else self.scale).numpy)
        if self.scale not in EXPONENTS:
            np.maximum(bits_of(scale), 1, out=bits_of(scale))
        return scale.view(self.scale.numpy)

    def _factors(self, scale: Array, shape: Shape) -> Array:
        return self._by_row(scale.view(E8M0.numpy) if self.scale == U8 else scale, shape)

    def _by_row(self, part: Array, shape: Shape) -> Array:
        part, rows = np.atleast_1d(widened(part, np.float32)), self.cell[0]
        return part.repeat(rows, -2)[..., : shape[-2], :] if rows > 1 else part


@dataclass(frozen=True)
class Packed(Scaled):
    """compressed-tensors' integers: each row is a stream of bits in 32-bit words, and so is each
    column of the zero points. Both count from the most negative value."""

    has_zero: bool = False

    @property
    def name(self) -> str:
        return f"int{self.code.bits}"

    @property
    def rows(self) -> int:
        return rows_in_step(self.code.bits) if self.has_zero else 1

    def layout(self, shape: Shape) -> Layout:
        (*outer, rows, groups), each = self._cells(shape), 32 // self.code.bits
        zero = {"zero": (I32, (*outer, rows // each, groups))} if self.has_zero else {}
        return super().layout(shape) | {"codes": (I32, (*outer, rows, shape[-1] // each))} | zero

    def encode(self, values: Array, given: Parts) -> Parts:
        group, half, zeros = self._group(values.shape), 2 ** (self.code.bits - 1), None
        if not self.has_zero:
            parts = {"scale": self._scale_for(self._largest(values))}
        else:
            high, low = (grid.largest(pick(values, 0), group) for pick in (np.maximum, np.minimum))
            scale = self._stored((high + low) / np.float32(2 * half - 1))
            zeros = np.rint(low / widened(scale, np.float32) - half).clip(-half, half - 1)
            columns = np.ascontiguousarray(zeros.swapaxes(-1, -2))
            words = grid.rounded(columns, columns.shape[-1], self.code, np.ones(1)).view(np.int32)
            parts = {"scale": scale, "zero": words.swapaxes(-1, -2)}
        codes = grid.rounded(values, group, self.code, parts["scale"], zeros)
        return {"codes": codes.view(np.int32), **parts}

    def decode(self, parts: Parts, band: Window) -> Array:
        shape, bits = windows.extents(band), self.code.bits
        zeros = fields_down(parts["zero"], bits, shape[-2]) if self.has_zero else None
        table = grid.counting(bits, 0 if self.has_zero else -(2 ** (bits - 1)))
        groups = in_order(parts.get("order"), self._group(shape), parts["scale"], zeros)
        return grid.scaled(parts["codes"], table, shape[-1], *groups)


@dataclass(frozen=True)
class Mxfp4(Scaled):
    """Two floats of 4 bits in each byte, and a power of two for each 32 of them."""

    code: ElementType = FP4
    scale: ElementType = U8
    cell: tuple[int, int] = (1, 32)
    byte: ElementType = U8  # What the pairs are stored as.

    @property
    def name(self) -> str:
        return "mxfp4"

    def layout(self, shape: Shape) -> Layout:
        return super().layout(shape) | {"codes": (self.byte, (*shape[:-1], shape[-1] // 2))}

    def encode(self, values: Array, given: Parts) -> Parts:
        # The exponent of the largest, rounded up from 1.75, less the 2 of the largest code.
        exponents = (self._largest(values).view(np.int32) + (1 << 21) >> 23) - 2
        scale = exponents.clip(1, 252).astype(np.uint8).view(self.scale.numpy)
        codes = grid.rounded(values, self.cell[1], FP4, self._factors(scale, values.shape))
        return {"codes": codes.view(self.byte.numpy), "scale": scale}


@dataclass(frozen=True)
class Nvfp4(Mxfp4):
    """An FP8 scale for each 16, which is itself scaled. compressed-tensors divides by that second
    scale; ModelOpt stores its reciprocal, and MLX has none."""

    scale: ElementType = FP8
    cell: tuple[int, int] = (1, 16)
    divides: bool = True

    @property
    def name(self) -> str:
        return "nvfp4"

    def overall(self, largest: Array) -> Parts:
        share = np.where(largest, np.maximum(largest, 1e-30), 1).astype(np.float32)
        return {"overall": 448 * 6 / share if self.divides else share / (448 * 6)}

    def encode(self, values: Array, given: Parts) -> Parts:
        exact, overall = self._largest(values) / np.float32(6), given["overall"]
        scale = self._stored(np.minimum(exact * overall if self.divides else exact / overall, 448))
        codes = grid.rounded(values, self.cell[1], FP4, self._both({"scale": scale, **given}))
        return {"codes": codes, "scale": scale}

    def decode(self, parts: Parts, band: Window) -> Array:
        table = grid.values_of(FP4)
        return grid.scaled(parts["codes"], table, band[-1][1], self.cell[1], self._both(parts))

    def _both(self, parts: Parts) -> Array:
        scales = widened(parts["scale"].view(FP8.numpy), np.float32)
        overall = np.asarray(parts.get("overall", 1), np.float32)
        return scales / overall if self.divides else scales * overall


def in_order(
    order: Array | None, group: int, scales: Array, zeros: Array | None
) -> tuple[int, Array, Array | None]:
    """The last arguments of `grid.scaled`, where `order` may name the group of each column."""
    if order is None or order.max() < 0 or (order == np.arange(len(order)) // group).all():
        return group, scales, zeros
    if order.min() < 0 or order.max() >= scales.shape[-1]:
        raise DamageError("its g_idx names a group that has no scale")
    wide = widened(scales, np.float32).take(order, -1)
    return 1, wide, None if zeros is None else zeros.astype(np.float32).take(order, -1)


def fields_down(words: Array, bits: int, rows: int) -> Array:
    """`grid.unpacked`, for streams that run down the columns."""
    return grid.unpacked(words.swapaxes(-1, -2), bits).swapaxes(-1, -2)[..., :rows, :]


def rows_in_step(bits: int) -> int:
    """After how many fields such a stream is at the start of a word again."""
    return 32 // math.gcd(32, bits)
