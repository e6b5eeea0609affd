"""ggml's quantised types. Each packs a run of elements along the last axis into a block."""

from __future__ import annotations

from typing import NamedTuple

from ptreecli.arrays.windows import Shape
from ptreecli.lazy.leaf import ArrayLeaf


class BlockType(NamedTuple):
    """`name` is that of `gguf.GGMLQuantizationType`. `elements` elements take `size` bytes."""

    name: str
    elements: int
    size: int

    def stored_shape(self, shape: Shape) -> Shape:
        if not shape or shape[-1] % self.elements:
            raise ValueError(f"the rows of a tensor are not whole blocks of {self.name}")
        return (*shape[:-1], shape[-1] // self.elements * self.size)

    def logical_shape(self, stored: Shape) -> Shape:
        return (*stored[:-1], stored[-1] // self.size * self.elements)

    def encoding(self, stored: Shape) -> str:
        """The note on a leaf of these blocks, such as `Q4_K[4096, 1024]`."""
        return f"{self.name}{list(self.logical_shape(stored))}"


PLAIN_TYPES = {0: "f32", 1: "f16", 24: "i8", 25: "i16", 26: "i32", 27: "i64", 28: "f64", 30: "bf16"}
BLOCK_TYPES = {
    2: BlockType("Q4_0", 32, 18),
    3: BlockType("Q4_1", 32, 20),
    6: BlockType("Q5_0", 32, 22),
    7: BlockType("Q5_1", 32, 24),
    8: BlockType("Q8_0", 32, 34),
    10: BlockType("Q2_K", 256, 84),
    11: BlockType("Q3_K", 256, 110),
    12: BlockType("Q4_K", 256, 144),
    13: BlockType("Q5_K", 256, 176),
    14: BlockType("Q6_K", 256, 210),
    15: BlockType("Q8_K", 256, 292),
    16: BlockType("IQ2_XXS", 256, 66),
    17: BlockType("IQ2_XS", 256, 74),
    18: BlockType("IQ3_XXS", 256, 98),
    19: BlockType("IQ1_S", 256, 50),
    20: BlockType("IQ4_NL", 32, 18),
    21: BlockType("IQ3_S", 256, 110),
    22: BlockType("IQ2_S", 256, 82),
    23: BlockType("IQ4_XS", 256, 136),
    29: BlockType("IQ1_M", 256, 56),
    34: BlockType("TQ1_0", 256, 54),
    35: BlockType("TQ2_0", 256, 66),
    39: BlockType("MXFP4", 32, 17),
    40: BlockType("NVFP4", 64, 36),
    41: BlockType("Q1_0", 128, 18),
}
BY_NAME = {each.name: each for each in BLOCK_TYPES.values()}
NUMBERS = {kind: number for number, kind in [*PLAIN_TYPES.items(), *BLOCK_TYPES.items()]}


def block_type(leaf: ArrayLeaf) -> BlockType | None:
    """The type of the blocks that `leaf` holds, also after a stay in another format."""
    note = leaf.facts.encoding or ""
    found = BY_NAME.get(note.partition("[")[0])
    if not (found and leaf.element.name == "uint8" and leaf.shape):
        return None
    return found if not leaf.shape[-1] % found.size and note == found.encoding(leaf.shape) else None
