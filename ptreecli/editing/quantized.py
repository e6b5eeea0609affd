"""Quantised weights in a tree: their plain values, and edits that keep their arrays together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ptreecli.arrays.dtypes import ElementType
from ptreecli.editing.tracing import Placed, trace
from ptreecli.errors import UsageError
from ptreecli.formats.gguf.scheme import quantized as blocks
from ptreecli.lazy.leaf import ArrayLeaf, arrays_of, uncast
from ptreecli.quantization.layers import Layer, find_layers, is_of_activations, may_be_quantized
from ptreecli.quantization.settings import Settings
from ptreecli.refusals import refuse
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import leaves, map_leaves

Arrays = Sequence[tuple[Path, ArrayLeaf]]

DEQUANTIZE = "Add `dequantize=True`."
_ELSEWHERE = "Dequantise it with the library that quantised it, or leave it out with `drop`."


def layers_of(arrays: Arrays, settings: Settings | None = None) -> list[Layer]:
    if not any(may_be_quantized(leaf) for _, leaf in arrays):
        return []
    return find_layers({str(path): leaf for path, leaf in arrays}, settings or Settings(), blocks)


def check_understood(arrays: Arrays, layers: Sequence[Layer], settings: Settings) -> None:
    """Going on leaves what cannot be read as it is, and passes over unknown settings."""
    faults: list[tuple[str, Path | None]] = [(what, None) for what in settings.unknown()]
    paths = {str(path): path for path, _ in arrays}
    faults += [(layer.fault, paths[layer.codes]) for layer in layers if layer.fault]
    known = {name for layer in layers for name in layer.stored}
    scales = [
        n for n in paths if n.endswith(("weight_scale", "weight_scale_inv")) and n not in known
    ]
    faults += [("a scale that has no codes", paths[name]) for name in scales if settings.sections]
    floats = {str(path.parent) for path, leaf in arrays if leaf.element.is_weight and path}
    for path, leaf in () if layers else arrays:
        is_packed = leaf.element.kind in ("int", "uint") and leaf.element.bits < 64
        if is_packed and is_matrix(leaf) and path and str(path.parent) in floats - {""}:
            faults.append((f"{leaf.signature}, which looks like packed codes", path))
    for what, at in faults:
        refuse("unknown-quantization", f"cannot dequantise {what}", hint=_ELSEWHERE, path=at)


def check_plain(tree: Any, file: str | None = None) -> None:
    """Before arithmetic."""
    for layer in layers_of(arrays_of(tree)) if arrays_of(tree, may_be_quantized) else ():
        raise meaningless(Path.dotted(layer.codes), file)


def meaningless(path: Path, file: str | None = None) -> UsageError:
    message = "is quantised, so arithmetic on its stored values would mean nothing"
    return UsageError(message, path=path, file=file, hint=DEQUANTIZE)


def is_matrix(leaf: ArrayLeaf) -> bool:
    return leaf.ndim > 1 and min(leaf.shape[:2]) > 1


def dequantize(tree: Any, layers: Sequence[Layer], settings: Settings, element: ElementType) -> Any:
    """Scales go: also those of activations and of the attention cache."""
    if not (layers := [layer for layer in layers if layer.weight or not layer.fault]):
        return tree
    named = {str(path): (path, leaf) for path, leaf in arrays_of(tree)}
    plain = {x.codes: x.plain(named[x.codes][1], element) for x in layers}
    moved = [layer for layer in layers if layer.name != layer.codes]
    gone = {name for layer in layers for name in layer.stored if name != layer.codes}
    has_cache = settings.get("kv_cache_scheme", "kv_cache_quant_algo")
    # Anything larger that has such a name is a learned parameter.
    gone |= {
        n for n, (_, x) in named.items() if is_of_activations(n) and (has_cache or x.size == 1)
    }
    tree = map_leaves(tree, lambda at, leaf: plain.get(str(at), leaf))
    tree = surgery.remove(tree, [named[name][0] for name in gone | {x.codes for x in moved}])
    grafts = [(_beside(named[x.codes][0], x.codes, x.name), plain[x.codes]) for x in moved]
    return surgery.graft_all(tree, grafts)


def together(before: Arrays, tree: Any, *, is_part: bool = False) -> Any:
    """`tree` is made of `before`. Scales that the edits have left behind go where their codes went.
    A part that was selected keeps the scales of its codes, and may be only scales."""
    # An image in bytes may have a `scale` beside it, too.
    layers = [x for x in layers_of(before) if x.stored[1:] and (x.weight or "weight" in x.name)]
    if not layers:
        return tree
    old = {str(path): Placed(path, leaf) for path, leaf in before}
    fates: dict[str, list[Placed]] = {}
    for sources, result in trace(before, leaves(tree)):
        for source in sources:
            fates.setdefault(str(source.path), []).extend([result] if result else [])
    removed, added = list[Path](), list[tuple[Path, Any]]()
    for layer in layers:
        now = {name: fates.get(name, [old[name]]) for name in layer.stored}
        codes, others = now.pop(layer.codes), [name for name in now if name != layer.codes]
        is_edited = any(each.leaf is not old[layer.codes].leaf for each in codes)
        is_cast = any(uncast(each.leaf) is not each.leaf for each in codes)
        is_moved = all(str(each.path) != layer.codes for each in codes)
        for name in others:
            path, leaf = old[name]
            stays, is_lost = name not in fates, not now[name] and name in layer.parts.values()
            if not codes:
                removed += [path] * (stays and not is_part)
            elif is_edited and (is_cast or (stays and leaf.size > 1)):
                _refuse_apart(f"is edited apart from {name}", old[layer.codes].path)
            elif (is_moved and stays) or (is_part and not now[name]):
                removed += [path] * stays
                added += [(_beside(each.path, layer.codes, name), leaf) for each in codes]
            elif is_lost:
                _refuse_apart(f"means nothing without {name}", old[layer.codes].path)
    return surgery.graft_all(surgery.remove(tree, removed), added) if removed or added else tree


def _refuse_apart(what: str, path: Path) -> None:
    refuse("quantized", f"is quantised, and {what}", hint=DEQUANTIZE, path=path)


def _beside(path: Path, codes: str, name: str) -> Path:
    """The place of the array `name`, if that of `codes` is `path`."""
    last = str(path.keys[-1]) if path else ""
    if name.startswith(codes):
        return path.parent / (last + name.removeprefix(codes))
    if last == "blocks" and codes == f"{name}.blocks":
        return path.parent
    return path.parent / (last[: last.rfind(".") + 1] + name[codes.rfind(".") + 1 :])
