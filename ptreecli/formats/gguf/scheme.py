"""ggml's block types as schemes. The `gguf` package decodes them, and ptree encodes a few."""

from __future__ import annotations

import importlib
import math
from dataclasses import dataclass
from typing import Any

from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import BY_TAG
from ptreecli.arrays.windows import Shape, Window
from ptreecli.errors import MissingExtraError, UsageError
from ptreecli.formats.gguf.blocks import NUMBERS, BlockType, block_type
from ptreecli.formats.gguf.codes import encode_blocks
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.quantization.leaf import Quantized
from ptreecli.quantization.scheme import Layout, Parts, Scheme


def gguf_package() -> Any:
    try:
        return importlib.import_module("gguf")
    except ImportError:
        raise MissingExtraError.of("gguf", "converting to or from GGUF") from None


@dataclass(frozen=True)
class Blocks(Scheme):
    kind: BlockType

    @property
    def name(self) -> str:
        return self.kind.name

    def layout(self, shape: Shape) -> Layout:
        return {"codes": (BY_TAG["u8"], self.kind.stored_shape(shape))}

    def encode_measured(self, block: Array, given: Parts) -> tuple[Parts, float, float]:
        codes, sums = np.empty(self.kind.stored_shape(block.shape), np.uint8), np.zeros(2)
        encode_blocks(block, NUMBERS[self.kind], codes, sums)
        error, norm = sums.tolist()
        if math.isfinite(norm) and not math.isfinite(error):
            raise UsageError(f"has values too large for the float16 scales of {self.name}")
        return {"codes": codes}, error, norm

    def decode(self, parts: Parts, band: Window) -> Array:
        gguf, codes = gguf_package(), parts["codes"]
        try:
            # The package's own `dequantize` goes through an array sixteen rows at a time.
            rows = codes.reshape(1, -1)
            values: Array = gguf.quants.dequantize(rows, gguf.GGMLQuantizationType[self.name])
        except (KeyError, NotImplementedError):
            raise UsageError(f"the gguf package cannot dequantise {self.name}") from None
        return values.reshape(*codes.shape[:-1], -1)


def quantized(leaf: ArrayLeaf) -> Quantized | None:
    """The weight that `leaf` stands for, if it holds blocks."""
    if not (kind := block_type(leaf)):
        return None
    scheme = Blocks(kind)
    scheme.decode({"codes": np.zeros((1, kind.size), np.uint8)}, ())  # Fails before any write.
    return Quantized(scheme, {"codes": leaf}, kind.logical_shape(leaf.shape))
