"""Turns quantised weights and their scales back into plain floats."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.arrays import windows
from ptreecli.arrays.dtypes import BY_TAG, ElementType
from ptreecli.arrays.windows import Shape
from ptreecli.editing import arrays as views
from ptreecli.editing.arithmetic import formulas
from ptreecli.editing.arithmetic.roles import (
    activation_scales,
    beside_none,
    is_narrow,
    is_small_float,
    scales_of,
)
from ptreecli.errors import UsageError, blaming, warn
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.gguf.scheme import quantized
from ptreecli.formats.torch.quantized import QUANTIZED_DTYPES
from ptreecli.formats.torch.tensors import Float4Pairs
from ptreecli.lazy.derived import RepeatedArray
from ptreecli.lazy.leaf import ArrayLeaf, ElementwiseArray, arrays_of, cast
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path, listing
from ptreecli.tree.stored import map_leaves

_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4")
_PLAIN_FORMATS = ("float-quantized", "int-quantized", "naive-quantized")  # Of compressed-tensors.
_MX_BYTES = 16
_SIGNS = {  # The names by which other schemes are known without a config.
    "qweight": "GPTQ or AWQ",
    "weight_packed": "packed compressed-tensors",
    "weight_g_idx": "grouping by activation order",
    "weight_scale_2": "NVFP4",
    "weight_global_scale": "NVFP4",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
}


class Plain(NamedTuple):
    leaf: ArrayLeaf
    name: str
    used: Sequence[str] = ()  # The scales and zero points that went into it.


def dequantize(tree: Any, element: ElementType, configs: Sequence[Mapping[str, Any]]) -> Any:
    """`configs` has each `quantization_config` that there is. The scales go."""
    with parsing("config.json", "quantization_config"):
        methods = [*map(_checked_method, configs)]
        blocks = [block for settings in configs for block in _stated_blocks(settings)]
    arrays = arrays_of(tree)
    paths = {str(path): path for path, _ in arrays}
    named = {str(path): leaf for path, leaf in arrays}
    found: dict[str, Plain] = {}
    for name, path in paths.items():
        with blaming(path):
            if scheme := _SIGNS.get(name.rpartition(".")[2]):
                raise _unknown(scheme)
            if plain := _plain(name, named, element, blocks, methods):
                found[name] = plain
    used = {name for plain in found.values() for name in plain.used}
    of_activations = activation_scales(arrays)
    used.update(map(str, of_activations))
    for scale in scales_of(arrays):
        if str(scale) not in used:
            raise _unknown("a scheme with such a scale", scale)
    rest = [
        (path, leaf) for path, leaf in arrays if str(path) not in found and str(path) not in used
    ]
    for path, leaf in rest if methods else ():
        if is_small_float(path, leaf) or (is_narrow(path, leaf) and str(path).endswith("weight")):
            raise UsageError("is quantised, but its scale is missing", path=path)
    if unscaled := {path: leaf for path, leaf in rest if is_small_float(path, leaf)}:
        message = f"found no scale for {listing(unscaled, 3)}, so the values are taken as they are"
        warn(message)
    for path, leaf in unscaled.items():
        found[str(path)] = Plain(cast(leaf, element).annotated(fixed=False), str(path))
    if not found:
        return tree
    # With no quantised weight beside it, a `q_scale` or its like may be a learned parameter.
    if doubtful := beside_none(of_activations, [paths[name] for name in found]):
        warn(f"left out {listing(doubtful, 3)}: taken for scales of quantised activations")
    moved = {name: plain for name, plain in found.items() if plain.name != name}
    tree = map_leaves(tree, lambda at, leaf: found[str(at)].leaf if str(at) in found else leaf)
    tree = surgery.remove(tree, [paths[name] for name in [*used, *moved]])
    return surgery.graft_all(tree, [(_shortened(paths[n]), each.leaf) for n, each in moved.items()])


def _unknown(scheme: str, path: Path | None = None) -> UsageError:
    hint = "ptree dequantises FP8, int8, MXFP4 and GGUF. Use the library that quantised it."
    return UsageError(f"cannot dequantise {scheme}", path=path, hint=hint)


def _checked_method(settings: Mapping[str, Any]) -> str:
    method = settings.get("quant_method")
    if method not in _METHODS:
        raise _unknown(f"the quant_method {method!r}")
    if method == "compressed-tensors":
        groups = (settings.get("config_groups") or {}).values()
        for name in [each.get("format") or settings.get("format") for each in groups]:
            if name not in _PLAIN_FORMATS:
                raise _unknown(f"the compressed-tensors format {name!r}")
        if settings.get("transform_config"):
            raise _unknown("weights that a transform_config has rotated")
    return str(method)


def _stated_blocks(settings: Mapping[str, Any]) -> list[Shape]:
    """The shapes that the config gives to the part of a matrix that shares a scale."""
    stated = [settings.get("weight_block_size")]
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        stated += [
            weights.get("block_structure"),
            weights.get("group_size") and (1, weights["group_size"]),
        ]
    return [tuple(map(int, block)) for block in stated if block and min(block) > 0]


def _plain(
    name: str,
    named: Mapping[str, ArrayLeaf],
    element: ElementType,
    blocks: Sequence[Shape],
    methods: Sequence[str],
) -> Plain | None:
    leaf = named[name]
    if decoded := quantized(leaf):
        return Plain(decoded if element == decoded.element else cast(decoded, element, name), name)
    encoding = leaf.facts.encoding
    if encoding and encoding not in QUANTIZED_DTYPES:
        raise _unknown(encoding)
    stem = name.removesuffix("blocks")
    if stem.endswith((".", "_")) and leaf.element.tag == "u8" and f"{stem}scales" in named:
        scales = f"{stem}scales"
        return Plain(_mxfp4(leaf, named[scales], element, stem), stem[:-1], [scales])
    scale = next((n for n in (f"{name}_scale_inv", f"{name}_scale") if n in named), None)
    if scale is None or not (encoding or leaf.element.bits <= 8):
        return None
    # Under the method fp8, an int8 holds two floats of four bits.
    is_int8 = leaf.element.tag == "i8" and "fp8" not in methods
    if not (encoding or is_int8 or (leaf.element.kind, leaf.element.bits) == ("float", 8)):
        raise _unknown(f"weights that are packed into {leaf.element}")
    if name.endswith("kernel") and named[scale].ndim == 1 < named[scale].size:
        raise _unknown("a kernel whose scales do not say along which axis they lie")
    used = [scale, *filter(named.__contains__, [f"{name}_zero_point"])]
    factors = [_as_float(named[scale]), *[named[each] for each in used[1:]]]
    terms = [leaf, *[_spread(each, leaf.shape, blocks) for each in factors]]
    return Plain(_scaled(terms, element, name), name, used)


def _scaled(terms: Sequence[ArrayLeaf], element: ElementType, name: str) -> ArrayLeaf:
    scaled = ElementwiseArray(formulas.Scaled(), terms, terms[0], element, name)
    return scaled.annotated(fixed=False)


def _as_float(scales: ArrayLeaf) -> ArrayLeaf:
    if scales.element.tag != "u8":
        return scales
    return ElementwiseArray(formulas.PowerOfTwo(), [scales], scales, BY_TAG["f32"])


def _mxfp4(blocks: ArrayLeaf, scales: ArrayLeaf, element: ElementType, stem: str) -> ArrayLeaf:
    """As in gpt-oss: 32 floats of four bits in 16 bytes, and a power of two for all of them."""
    if blocks.shape != (*scales.shape, _MX_BYTES) or not scales.ndim:
        raise _unknown(f"blocks of {blocks.signature} with scales of {scales.signature}")
    values = Float4Pairs(views.reshaped(blocks, (*scales.shape[:-1], scales.shape[-1] * _MX_BYTES)))
    factors = _spread(_as_float(scales), values.shape, [(1, 2 * _MX_BYTES)])
    plain = _scaled([values, factors], element, stem[:-1])
    # transformers, whose names these are, keeps plain experts with their inputs first.
    return views.transposed(plain, (0, 2, 1)) if stem.endswith("_") and plain.ndim == 3 else plain


def _spread(scales: ArrayLeaf, shape: Shape, blocks: Sequence[Shape]) -> ArrayLeaf:
    """`scales`, so that they broadcast to `shape`. Axes that they lack are the last ones."""
    given = () if scales.size == 1 else scales.shape
    grid = given + (1,) * (len(shape) - len(given))
    if len(grid) == len(shape):
        if all(count in (1, extent) for count, extent in zip(grid, shape, strict=True)):
            return views.reshaped(scales, grid)
        if cell := _cell(shape, grid, blocks):
            return RepeatedArray(views.reshaped(scales, grid), cell, shape)
    hint = "Convert the whole model folder, whose config.json has the size of the blocks."
    raise UsageError(f"cannot tell how scales of {scales.signature} cover {list(shape)}", hint=hint)


def _cell(shape: Shape, grid: Shape, blocks: Sequence[Shape]) -> Shape | None:
    """The one block that gives this grid. The last in a row may be cut short, so two scales for
    192 rows may each cover 96 or 128, and then only the config can tell."""
    cells = [((1,) * len(shape) + block)[-len(shape) :] for block in blocks]
    if not cells and all(grid):
        axes = [(n, count, -(-n // count)) for n, count in zip(shape, grid, strict=True)]
        options = [
            {least} if count == 1 else {1 << (least - 1).bit_length(), *[least] * (not n % count)}
            for n, count, least in axes
        ]
        cells = [*itertools.product(*options)]
    fitting = {cell for cell in cells if windows.grid_shape(shape, cell) == grid}
    return fitting.pop() if len(fitting) == 1 else None


def _shortened(path: Path) -> Path:
    """Without its `_blocks` or `.blocks`."""
    last = str(path.keys[-1])
    return path.parent if last == "blocks" else path.parent / last[: -len("_blocks")]
