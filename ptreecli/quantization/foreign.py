"""The schemes that ptree only reads. Each rounds as its own library does."""

from __future__ import annotations

from dataclasses import dataclass

from ptreecli.arrays import windows
from ptreecli.arrays.casting import cast_into
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import Window
from ptreecli.quantization import grid
from ptreecli.quantization.scaled import fields_down, in_order, rows_in_step
from ptreecli.quantization.scheme import Parts, Scheme


@dataclass(frozen=True)
class Gptq(Scheme):
    """With its parts transposed, it is like `Packed`. Its first format stores each zero less 1."""

    bits: int
    group: int
    shift: int = 0

    @property
    def name(self) -> str:
        return f"gptq-int{self.bits}"

    @property
    def rows(self) -> int:
        return rows_in_step(self.bits)

    def decode(self, parts: Parts, band: Window) -> Array:
        rows, count = windows.extents(band)
        zeros = fields_down(parts["zero"], self.bits, rows) + self.shift & 2**self.bits - 1
        groups = in_order(parts.get("order"), self.group, parts["scale"], zeros)
        return grid.scaled(parts["codes"], grid.counting(self.bits), count, *groups)


@dataclass(frozen=True)
class Awq(Scheme):
    """Transposed, a word holds one column of eight rows: first the even ones, then the odd."""

    group: int
    name = "awq-int4"
    rows = 8

    def decode(self, parts: Parts, band: Window) -> Array:
        codes, zeros = self._rows(parts["codes"]), self._rows(parts["zero"])
        return grid.scaled(codes, grid.counting(8), band[1][1], self.group, parts["scale"], zeros)

    def _rows(self, words: Array) -> Array:
        out = np.empty((len(words), 8, words.shape[1]), np.uint8)
        for field, row in enumerate((0, 2, 4, 6, 1, 3, 5, 7)):
            np.right_shift(words, 4 * field, out=out[:, row], casting="unsafe")
        return np.bitwise_and(out, 15, out=out).reshape(-1, words.shape[1])


@dataclass(frozen=True)
class MlxAffine(Scheme):
    """A code times its group's scale, plus its group's bias. The product is rounded first."""

    bits: int
    group: int

    @property
    def name(self) -> str:
        return f"mlx-int{self.bits}"

    def decode(self, parts: Parts, band: Window) -> Array:
        table, biases = grid.counting(self.bits), parts["bias"].astype(np.float32)
        values = grid.scaled(parts["codes"], table, band[-1][1], self.group, parts["scale"])
        cast_into(values, product := np.empty(values.shape, parts["scale"].dtype))
        cast_into(product, values)
        values.reshape(*biases.shape, -1)[...] += biases[..., None]
        return values


@dataclass(frozen=True)
class Bnb4(Scheme):
    """bitsandbytes' codes into a stored table, the high half of a byte first. A row is one of its
    blocks. If the scales are `nested`, they are such codes too, in blocks of that many."""

    kind: str
    nested: int = 1
    offset: float = 0

    @property
    def name(self) -> str:
        return f"bnb-{self.kind}"

    @property
    def rows(self) -> int:
        return self.nested

    def decode(self, parts: Parts, band: Window) -> Array:
        pairs, scales, count = parts["codes"].view(np.uint8), parts["scale"], band[1][1]
        if "nested_table" in parts:
            outer = parts["nested_scale"].repeat(self.nested, 0)[: len(scales)]
            scales = parts["nested_table"].take(scales) * outer + np.float32(self.offset)
        return grid.scaled(pairs * 16 | pairs >> 4, parts["table"], count, count, scales)


@dataclass(frozen=True)
class Bnb8(Scheme):
    """LLM.int8(): the scale of a row is its largest magnitude."""

    name = "bnb-int8"

    def decode(self, parts: Parts, band: Window) -> Array:
        values = np.multiply(parts["codes"], parts["scale"], dtype=np.float32)
        return np.multiply(values, np.float32(1 / 127), out=values)
