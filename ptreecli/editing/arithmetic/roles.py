"""Tells counters, quantised weights and their scales by their names, since no format marks them."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ptreecli.arrays.dtypes import BY_NAME
from ptreecli.errors import UsageError
from ptreecli.lazy.leaf import arrays_of
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import leaves
from ptreecli.tree.values import dtype_name, has_dtype, is_fixed

Arrays = Sequence[tuple[Path, Any]]

_COUNTER = re.compile(r"(.*[._])?(step|count|counter|epoch|iter|iteration|updates|averaged)s?")
_SETTINGS = {"hyperparams", "param_groups"}  # Of optax's optimisers, and of PyTorch's.
_SCALE = re.compile(r"(^|_)(scales?|absmax|amax|zero_points?|quant_map|SCB)(_|$)")
_OF_ACTIVATIONS = re.compile(
    r"(^|_)(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)(_ub)?$"
)
_PACKED = re.compile(r"(^|_)(qweight|packed)$")  # Several weights in each integer.
_LORA = re.compile(r"(^|\.)lora_(embedding_)?[AB](\.|$)", re.IGNORECASE)


def is_counter(path: Path, array: Any) -> bool:
    """PyTorch's optimisers count their steps in floats."""
    return math.prod(array.shape) == 1 and _COUNTER.fullmatch(str(path).lower()) is not None


def _is_setting(path: Path, array: Any) -> bool:
    """In bfloat16 Adam's 0.999 is 1, and its next step divides by zero."""
    return math.prod(array.shape) == 1 and not _SETTINGS.isdisjoint(str(path).split("."))


def is_narrow(path: Path, array: Any) -> bool:
    """Whether it can hold quantised weights."""
    element = BY_NAME.get(dtype_name(array))
    if element is None or element.kind == "bool" or array.ndim < 2:
        return False
    return element.bits <= 8 or (element.kind != "float" and bool(_PACKED.search(_last(path))))


def scales_of(arrays: Arrays) -> dict[Path, Path]:
    """Each scale, with its quantised array: `weight_scale`, `weight.absmax` or a plain `scale`."""
    beside: dict[str, list[Path]] = {}
    for path, _ in arrays:
        if _is_scale(_last(path)):
            beside.setdefault(_parent(path), []).append(path)
    return {
        scale: path
        for path, array in (arrays if beside else ())
        if is_narrow(path, array) and not _is_scale(_last(path))
        for scale in (*beside.get(_parent(path), ()), *beside.get(str(path), ()))
        if _last(path) in _last(scale) or _SCALE.match(_last(scale))
    }


def activation_scales(arrays: Arrays) -> list[Path]:
    """In a quantised model, these say how to quantise activations and the attention cache."""
    return [path for path, _ in arrays if _OF_ACTIVATIONS.search(_last(path))]


def beside_none(paths: Iterable[Path], others: Iterable[Path]) -> list[Path]:
    """Those of `paths` that share their layer with none of `others`."""
    layers = set(map(_parent, others))
    return [path for path in paths if _parent(path) not in layers]


def counters_and_scales(tree: Any) -> set[Path]:
    arrays = [(path, leaf) for path, leaf in leaves(tree) if has_dtype(leaf)]
    found = {path for path, array in arrays if is_counter(path, array) or _is_setting(path, array)}
    scales = scales_of(arrays)
    return found.union(scales, activation_scales(arrays) if scales else ())


def is_small_float(path: Path, array: Any) -> bool:
    """Unless a walk calls them weights, matrices of 8-bit floats count as quantised."""
    return is_narrow(path, array) and "float" in dtype_name(array) and is_fixed(array)


def refuse_quantized(tree: Any, file: str) -> None:
    if not arrays_of(
        tree, lambda x: x.element.bits <= 8 or x.element.kind != "float" or x.facts.notes
    ):
        return
    arrays = arrays_of(tree)
    scaled = set(scales_of(arrays).values())
    for path, leaf in arrays:
        if leaf.facts.encoding or path in scaled or is_small_float(path, leaf):
            raise quantized(path, file)


def quantized(path: Path, file: str | None = None) -> UsageError:
    message = "is quantised, so arithmetic on its stored values would mean nothing"
    return UsageError(message, path=path, file=file, hint="Add `dequantize=True`.")


def lora_factors(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if "lora_" in (name := str(path).lower()) and _LORA.search(name)]


@functools.lru_cache(maxsize=1024)
def _is_scale(name: str) -> bool:
    return bool(_SCALE.search(name))


def _parent(path: Path) -> str:
    return str(path).rpartition(".")[0]


def _last(path: Path) -> str:
    return str(path.keys[-1]).rpartition(".")[2] if path.keys else ""
