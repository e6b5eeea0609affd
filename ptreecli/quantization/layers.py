"""Finds the quantised weights among stored arrays, by the names that each library gives them."""

from __future__ import annotations

import bisect
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ptreecli.arrays import windows
from ptreecli.arrays.dtypes import ElementType
from ptreecli.arrays.windows import Shape
from ptreecli.lazy.leaf import ArrayLeaf, Named, cast
from ptreecli.lazy.transposed import TransposedArray
from ptreecli.lazy.views import ReshapedArray
from ptreecli.quantization import foreign
from ptreecli.quantization.leaf import Quantized
from ptreecli.quantization.scaled import EXPONENTS, FP8, I8, U8, Mxfp4, Nvfp4, Packed, Scaled
from ptreecli.quantization.scheme import Scheme
from ptreecli.quantization.settings import Settings, unknown_in

Decoder = Callable[[ArrayLeaf], Quantized | None]
"""For the blocks of a format that marks them itself."""

_OF_ACTIVATIONS = re.compile(
    r"(^|[._])((input|output|activation|q|k|v|kv|prob)_((global_)?scale(_ub)?|zero_point)"
    r"|qscale_act|[kv]_proj\.[kv]_bias)$"
)
_SCALE = re.compile(r"(^|[._])(q?scales?|absmax|amax|zero_points?|quant_map|SCB)([._]|$)")
_CODES = re.compile(r"(^|_)(q?weight|packed)$")
_TORCH = ("qint8", "quint8", "qint32")
_LONGEST_NOTE = 4096
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Layer(NamedTuple):
    """One quantised weight, and all the arrays that belong to it."""

    name: str  # Of the plain weight.
    codes: str
    parts: Mapping[str, str]  # The stored name of each part of `weight`.
    others: list[str]  # Its other arrays, such as the scale of its input.
    weight: Quantized | None  # None for 8-bit floats without a scale, and if there is a `fault`.
    shape: Shape  # Of the plain weight.
    is_turned: bool = False  # The plain weight has its last two axes the other way round.
    fault: str | None = None  # Why it cannot be read.

    @property
    def encoding(self) -> str:
        """For example `int4[4096, 1024]`."""
        return f"{self.weight.scheme.name}{list(self.shape)}" if self.weight else "unknown scheme"

    @property
    def stored(self) -> list[str]:
        return [*self.parts.values(), *self.others]

    def plain(self, codes: ArrayLeaf, element: ElementType) -> ArrayLeaf:
        if not (weight := self.weight):
            return cast(codes, element, self.name).annotated(fixed=False)
        plain = Quantized(weight.scheme, weight.parts, weight.shape, element, self.name)
        return TransposedArray(plain, (0, 2, 1)) if self.is_turned else reshaped(plain, self.shape)


def may_be_quantized(leaf: ArrayLeaf) -> bool:
    """bitsandbytes can label its codes as floats, but has a note in bytes beside them."""
    is_whole = leaf.element.kind != "float" and leaf.ndim > 1
    return leaf.element.bits <= 8 or is_whole or bool(leaf.facts.encoding)


def find_layers(arrays: Named, settings: Settings, decoder: Decoder) -> list[Layer]:
    candidates = [name for name, leaf in arrays.items() if may_be_quantized(leaf)]
    names = sorted(arrays) if candidates else []
    candidates = [name.partition(".quant_state.bitsandbytes__")[0] for name in candidates]
    found = [
        _Search(name, arrays, names, settings).run(decoder)
        for name in {*candidates} & arrays.keys()
    ]
    # Narrow scales and packed zero points look like codes themselves.
    parts = {n for each in found if each and each.weight for n in each.stored if n != each.codes}
    return sorted(each for each in found if each and each.codes not in parts)


def is_of_activations(name: str) -> bool:
    return bool(_OF_ACTIVATIONS.search(name))


def reshaped(leaf: ArrayLeaf, shape: Shape) -> ArrayLeaf:
    return leaf if leaf.shape == shape else ReshapedArray(leaf, shape)


class _UnknownError(Exception):
    """Its text is what ptree cannot dequantise."""


class _Search:
    """For the arrays that belong to one that may hold codes. Each library's layout is a method."""

    def __init__(self, name: str, arrays: Named, names: list[str], settings: Settings) -> None:
        self.codes, self.leaf, self.arrays, self.settings = name, arrays[name], arrays, settings
        self.last, self.name, self.shape = name.rpartition(".")[2], name, self.leaf.shape
        self.prefix, self.is_turned = name.removesuffix(self.last), False
        self.is_module = self.last in ("weight", "qweight", "weight_packed")
        start = self.prefix if self.is_module and self.prefix else name.removesuffix("blocks")
        near = names[bisect.bisect_left(names, start) : bisect.bisect(names, f"{start}\U0010ffff")]
        self.beside = [each.removeprefix(self.prefix) for each in near if each != name]
        self.beside += [
            n for n in ("scale", "scales") if start == name and self.prefix + n in arrays
        ]
        self.parts, self.others = {"codes": name}, list[str]()

    def run(self, decoder: Decoder) -> Layer | None:
        weight, fault = None, None
        try:
            weight = self._weight(decoder)
            if not (weight or self._is_unscaled()):
                return None
            self._account()
        except _UnknownError as error:
            fault = str(error)
        except _MALFORMED:
            fault = "codes whose shapes or settings make no sense"
        if fault:
            own = [self.prefix + each for each in self.beside if self._belongs(each)]
            self.others = [name for name in own if name not in self.parts.values()]
        found = self.parts, self.others, weight, self.shape, self.is_turned, fault
        return Layer(self.name, self.codes, *found)

    def _weight(self, decoder: Decoder) -> Quantized | None:
        encoding, tag = self.leaf.facts.encoding, self.leaf.element.tag
        if encoding and encoding not in _TORCH:
            if not (weight := decoder(self.leaf)):
                raise _UnknownError(encoding)
            self.shape = weight.shape
            return weight
        if self.last in ("qweight", "weight_packed"):
            self.name = f"{self.prefix}weight"
        if state := next((n for n in self.beside if ".quant_state.bitsandbytes__" in n), None):
            return self._bitsandbytes(state)
        if self.last == "qweight":
            return self._gptq_or_awq()
        if self.leaf.ndim < (1 if encoding else 2) or _SCALE.search(self.last):
            return None
        if self.last == "weight_packed" and tag == "i32":
            return self._packed()
        if self.last == "weight" and tag == "u32" and "scales" in self.beside:
            return self._mlx()
        if self.last == "weight" and tag == "i8" and "SCB" in self.beside:
            if "weight_format" in self.beside and self._note("weight_format").read().any():
                raise _UnknownError("bitsandbytes' tiled layouts")
            scale = self._part("scale", "SCB", (self.shape[0], 1))
            return self._made(foreign.Bnb8(), self.shape, codes=self.leaf, scale=scale)
        if re.search(r"[._]blocks$", self.codes) and f"{self.last[:-6]}scales" in self.beside:
            return self._gpt_oss()
        stem = "weight" if self.is_module else self.last
        names = [f"{stem}_scale_inv", f"{stem}_scale", *["scale", "qscale_weight"] * self.is_module]
        scale_name = next(filter(self.beside.__contains__, names), None)
        return self._scaled(stem, scale_name) if scale_name else None

    def _is_unscaled(self) -> bool:
        """Matrices of 8-bit floats count as quantised, unless a walk calls them weights."""
        element = self.leaf.element
        if self.leaf.ndim < 2 or _SCALE.search(self.last) or element.kind in ("bool", "complex"):
            return False
        is_float, scale = element.kind == "float", next(filter(_SCALE.search, self.beside), None)
        if scale and (element.bits <= 8 or _CODES.search(self.last)):
            raise _UnknownError(f"{self.leaf.signature} with {scale}")
        if self.settings.sections and (self.leaf.fixed if is_float else _CODES.search(self.last)):
            raise _UnknownError("codes whose scale is missing")
        return is_float and self.leaf.fixed

    def _account(self) -> None:
        """Any array of the layer that is not understood might change what the codes stand for."""
        is_torch = self.leaf.facts.encoding in _TORCH
        for each in self.beside:
            name = self.prefix + each
            if name in self.parts.values() or name in self.others:
                continue
            if each == "comfy_quant":
                for what in unknown_in(self._json(each)):
                    raise _UnknownError(what)
            elif is_of_activations(name) or (is_torch and each in ("scale", "zero_point")):
                self.others.append(name)
            elif self._belongs(each) and self.leaf.facts.encoding is None:
                raise _UnknownError(f"a layer that also has {each}")

    def _belongs(self, name: str) -> bool:
        return not name.endswith("bias") and bool(self.is_module or _SCALE.search(name))

    def _scaled(self, stem: str, scale_name: str) -> Quantized:
        """FP8, int8 and pairs of FP4, of compressed-tensors, ModelOpt and transformers."""
        code, (*outer, columns) = self.leaf.element, self.shape
        scale, pairs = self._part("scale", scale_name), (*outer, 2 * columns)
        if code in (U8, I8) and not self.leaf.facts.encoding:
            for overall in {f"{stem}_global_scale", f"{stem}_scale_2"} & {*self.beside}:
                self._expect(scale.element == FP8)
                scheme = Nvfp4(divides=overall.endswith("global_scale"))
                return self._grouped(scheme, pairs, overall=self._part("overall", overall, (1,)))
            if scale.element in EXPONENTS:
                return self._grouped(Mxfp4(scale=scale.element, byte=code), pairs)
        is_int8 = code == I8 and "fp8" not in self.settings.methods
        if not (self.leaf.facts.encoding or is_int8 or (code.kind, code.bits) == ("float", 8)):
            raise _UnknownError(f"weights that are packed into {code}")
        grid, cell = self._grid(scale)
        parts = {"codes": self.leaf, "scale": reshaped(scale, grid)}
        if f"{stem}_zero_point" in self.beside:
            parts["zero"] = self._part("zero", f"{stem}_zero_point", grid)
        is_rounded = self.settings.get("scale_fmt") == "ue8m0"
        return self._made(Scaled(code, scale.element, cell, is_rounded), self.shape, **parts)

    def _grid(self, scale: ArrayLeaf) -> tuple[Shape, tuple[int, int]]:
        """The shape in which the scales lie over the weight, and the cell that each covers."""
        shape, given = self.shape, () if scale.size == 1 else scale.shape
        if (len(shape), given[1::2]) == (2, (1, 1)):  # ModelOpt's blocks.
            given = given[::2]
        grid = given + (1,) * (len(shape) - len(given))
        if len(shape) == 3 and grid[1] > 1 == grid[2] and "fbgemm_fp8" in self.settings.methods:
            grid = (grid[0], 1, grid[1])  # Its experts have their inputs first; these scales not.
        elif len(shape) == 3 and grid[1] > 1 == grid[2] and not self.is_module:
            if not self.settings.weights and shape[2] == grid[1]:
                raise _UnknownError("experts whose scales may lie along either axis")
            self._expect(grid[1] == shape[1])
        if self.last == "kernel" and len(given) == 1:
            raise _UnknownError("a kernel whose scales do not say along which axis they lie")
        self._expect(all(n in (1, full) for n, full in zip(grid[:-2], shape[:-2], strict=True)))
        matrix, counts = (1, *shape)[-2:], (1, *grid)[-2:]
        cells = [cell for cell in self.settings.cells if windows.grid_shape(matrix, cell) == counts]
        if cells and len(set(cells)) == 1:
            return grid, cells[0]
        # The last in a row may be cut short, so two scales for 192 rows may cover 96 or 128 each.
        options = [_steps(n, count) for n, count in zip(matrix, counts, strict=True)]
        fitting = [*itertools.product(*options)]
        if len(fitting) != 1 or (self.settings.cells and max(fitting[0]) > 1):
            what = f"{self.leaf.signature} with scales of {scale.signature}"
            raise _UnknownError(f"{what}, unless a config has the size of their blocks")
        return grid, (fitting[0][0], fitting[0][1])

    def _packed(self) -> Quantized:
        (*outer, rows, words), scale = self.shape, self._part("scale", "weight_scale")
        groups, stated = scale.shape[-1], self._note("weight_shape")
        kinds = {(w["num_bits"], max(w.get("group_size") or 0, 0)) for w in self.settings.weights}
        fitting = {(bits, group) for bits, group in kinds if groups * group * bits == words * 32}
        is_far = stated.origin is not None and stated.origin.store.remote
        if is_far and len(fitting) == len(kinds) == 1:  # This spares a request for each layer.
            bits, group = fitting.pop()
            columns = groups * group
        else:
            self._expect(stated.size <= 3)
            columns = int(stated.read()[-1])
            (bits,) = [n for n in (2, 4, 8) if -(-columns * n // 32) == words]
            steps = {group for _, group in kinds if group and -(-columns // group) == groups}
            (group,) = steps or _steps(columns, groups)
        self._expect(bits in (2, 4, 8))
        has_zero, parts = "weight_zero_point" in self.beside, self._order("weight_g_idx", columns)
        if has_zero:
            shape = (*outer, -(-rows * bits // 32), groups)
            parts["zero"] = self._part("zero", "weight_zero_point", shape, "i32")
        code = ElementType(f"uint{bits}", f"u{bits}", "uint", bits, bits == 8)
        scheme = Packed(code, scale.element, (1, group), has_zero=has_zero)
        return self._grouped(scheme, (*outer, rows, columns), **parts)

    def _gptq_or_awq(self) -> Quantized:
        if len(methods := self.settings.methods & {"gptq", "awq"}) != 1:
            raise _UnknownError("GPTQ or AWQ without its config, which tells them apart")
        scale, zero = self._part("scale", "scales"), self._part("zero", "qzeros", tag="i32")
        (groups, rows), (height, width) = scale.shape, self.shape
        bits = zero.shape[1] * 32 // rows
        columns = height if "awq" in methods else height * 32 // bits
        group = self.settings.get("group_size", "q_group_size") or 0
        (group,) = (
            [group] if group > 0 and -(-columns // group) == groups else _steps(columns, groups)
        )
        self._expect(zero.shape == (groups, rows * bits / 32) and self.leaf.element.tag == "i32")
        stored = {"codes": self.leaf, "scale": scale, "zero": zero}
        parts: dict[str, ArrayLeaf] = {n: TransposedArray(x, (1, 0)) for n, x in stored.items()}
        if "awq" in methods:
            self._expect(bits == 4 and width * 8 == rows)
            return self._made(foreign.Awq(group or columns), (rows, columns), **parts)
        self._expect(bits in (2, 3, 4, 8) and width == rows)
        shift = int(self.settings.get("checkpoint_format", "format") != "gptq_v2")
        parts |= self._order("g_idx", columns)
        return self._made(foreign.Gptq(bits, group or columns, shift), (rows, columns), **parts)

    def _mlx(self) -> Quantized:
        own = self.settings.get(self.prefix[:-1])
        own = own if isinstance(own, dict) else {}
        mode = own.get("mode") or (None if own else self.settings.get("mode")) or "affine"
        bits, group = (own.get(key) or self.settings.get(key) for key in ("bits", "group_size"))
        if not (bits and group):
            raise _UnknownError("MLX's codes without its config, which has their width")
        shape = (*self.shape[:-1], self.shape[-1] * 32 // bits)
        scale = self._part("scale", "scales")
        grid = (*shape[:-1], shape[-1] // group)
        self._expect(scale.shape == grid and grid[-1] * group * bits == self.shape[-1] * 32)
        if mode == "affine":
            self._expect(bits in range(1, 9) and scale.element.is_weight)
            parts = {"codes": self.leaf, "scale": scale, "bias": self._part("bias", "biases", grid)}
            return self._made(foreign.MlxAffine(bits, group), shape, **parts)
        scheme = {"mxfp4": Mxfp4(), "nvfp4": Nvfp4(), "mxfp8": Scaled(FP8, U8, (1, 32))}[mode]
        self._expect(scale.element == U8 and bits == scheme.code.bits)
        return self._grouped(scheme, shape)

    def _bitsandbytes(self, note: str) -> Quantized:
        state, own = self._json(note), self.last
        self.shape, block = tuple(map(int, state["shape"])), int(state["blocksize"])
        count, odd = divmod(math.prod(self.shape), block)
        width, rest = divmod(block, 2 * self.leaf.element.size)
        nested = int(state.get("nested_blocksize", 0))
        self._expect(
            count * width == self.leaf.size and min(nested, *self.shape) >= 0 == odd + rest
        )
        parts = {
            "codes": reshaped(self.leaf, (count, width)),
            "scale": self._part("scale", f"{own}.absmax", (count, 1), "u8" if nested else "f32"),
            "table": self._part("table", f"{own}.quant_map", (16,), "f32"),
        }
        if nested:
            outer = (-(-count // nested), 1)
            parts["nested_scale"] = self._part("nested_scale", f"{own}.nested_absmax", outer, "f32")
            parts["nested_table"] = self._part("nested_table", f"{own}.nested_quant_map", (256,))
        kind = "nf4" if note.endswith("nf4") else "fp4"
        scheme = foreign.Bnb4(kind, nested or 1, float(state.get("nested_offset", 0)))
        return Quantized(scheme, parts, (count, block))

    def _gpt_oss(self) -> Quantized:
        """32 floats of four bits in each 16 bytes. transformers, whose names end in `_blocks`,
        keeps plain experts with their inputs first."""
        *outer, groups, width = self.shape
        self._expect(width == 16 and self.leaf.element == U8)
        self._part("scale", f"{self.last[:-6]}scales", tag="u8")
        self.name, self.leaf = self.codes[:-7], reshaped(self.leaf, (*outer, groups * 16))
        weight = self._grouped(Mxfp4(), (*outer, groups * 32))
        if self.codes.endswith("_blocks") and weight.ndim == 3:
            self.is_turned, self.shape = True, (outer[0], groups * 32, outer[1])
        return weight

    def _grouped(self, scheme: Scaled, shape: Shape, **parts: ArrayLeaf) -> Quantized:
        scale = self.arrays[self.parts["scale"]]
        self._expect(scale.shape == scheme.layout(shape)["scale"][1])
        return self._made(scheme, shape, codes=self.leaf, scale=scale, **parts)

    def _order(self, name: str, count: int) -> dict[str, ArrayLeaf]:
        """The group of each column, if they were quantised in the order of their activations."""
        return {"order": self._part("order", name, (count,), "i32")} if name in self.beside else {}

    def _made(self, scheme: Scheme, shape: Shape, **parts: ArrayLeaf) -> Quantized:
        self.shape = shape
        return Quantized(scheme, parts, shape)

    def _part(self, role: str, name: str, shape: Shape | None = None, tag: str = "") -> ArrayLeaf:
        if name not in self.beside:
            raise _UnknownError(f"codes whose {name} is missing")
        self.parts[role], leaf = self.prefix + name, self.arrays[self.prefix + name]
        self._expect(tag in ("", leaf.element.tag) and leaf.element.kind != "complex")
        self._expect(shape is None or leaf.size == math.prod(shape))
        return leaf if shape is None else reshaped(leaf, shape)

    def _note(self, name: str) -> ArrayLeaf:
        self.others.append(self.prefix + name)
        self._expect((leaf := self.arrays[self.prefix + name]).nbytes <= _LONGEST_NOTE)
        return leaf

    def _json(self, name: str) -> Any:
        return json.loads(self._note(name).read().tobytes())

    def _expect(self, holds: bool) -> None:
        if not holds:
            given = ", ".join(self.arrays[name].signature for name in self.parts.values())
            raise _UnknownError(f"codes and scales that do not fit each other ({given})")


def _steps(extent: int, count: int) -> Iterator[int]:
    """The usual sizes of which `count` cells cover `extent`; 0 stands for all of it."""
    least = -(-extent // count)
    sizes = {0} if count == 1 else {1 << (least - 1).bit_length(), *[least] * (not extent % count)}
    return (size for size in sizes if not size or -(-extent // size) == count)
