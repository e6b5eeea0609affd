"""Tells the arrays that are no weights by their names, since no format marks them."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterable
from typing import Any

from ptreecli.arrays.dtypes import BY_NAME
from ptreecli.editing.quantized import layers_of
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import as_leaf
from ptreecli.quantization.layers import is_of_activations
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import leaves
from ptreecli.tree.values import dtype_name, has_dtype

_COUNTER = re.compile(r"(.*[._])?(step|count|counter|epoch|iter|iteration|updates|averaged)s?")
_SETTINGS = {"hyperparams", "param_groups"}  # Of optax's optimisers, and of PyTorch's.
_STATISTIC = re.compile(
    r"(^|\.)((running|moving)_)?(mean|var|variance)(\.value)?$|opt.*\.nu(\.|$)|\.exp_avg_sq$"
)
_RANDOM = re.compile(r"rng|key|seed")
_LORA = re.compile(r"(^|\.)lora_(embedding_)?[AB](\.|$)", re.IGNORECASE)


def is_counter(path: Path, array: Any) -> bool:
    """PyTorch's optimisers count their steps in floats."""
    return math.prod(array.shape) == 1 and _COUNTER.fullmatch(str(path).lower()) is not None


def is_statistic(path: Path) -> bool:
    """Those of a batch norm, and Adam's mean squares. They were measured, and not trained."""
    return _STATISTIC.search(str(path)) is not None


def is_singular_vector(path: Path, names: Container[str]) -> bool:
    """Of a spectral norm, which divides by what they give. A weight norm has a `weight_v` too."""
    name = str(path)
    return name.endswith(("._u", "._v")) or (
        name[-2:] in ("_u", "_v") and f"{name[:-1]}orig" in names
    )


def _is_setting(path: Path, array: Any) -> bool:
    """In bfloat16 Adam's 0.999 is 1, and its next step divides by zero."""
    return math.prod(array.shape) == 1 and not _SETTINGS.isdisjoint(str(path).split("."))


def is_random_key(path: Path, leaf: ArrayLeaf) -> bool:
    is_named = leaf.shape[-1] in (2, 4) and _RANDOM.search(str(path).lower())
    return bool(leaf.facts.prng_impl or (leaf.element.tag == "u32" and is_named))


def counters_and_scales(tree: Any) -> set[Path]:
    arrays = [(path, leaf) for path, leaf in leaves(tree) if has_dtype(leaf)]
    found = {path for path, array in arrays if is_counter(path, array) or _is_setting(path, array)}
    if all(
        x.is_weight
        for x in filter(None, [BY_NAME.get(dtype_name(x)) for _, x in arrays if x.shape])
    ):
        return found
    lazy = [
        (p, as_leaf(x)) for p, x in arrays if dtype_name(x) in BY_NAME and hasattr(x, "__array__")
    ]
    names = {name for layer in layers_of(lazy) for name in layer.stored}
    return found | {p for p, _ in lazy if names and (str(p) in names or is_of_activations(str(p)))}


def lora_factors(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if "lora_" in (name := str(path).lower()) and _LORA.search(name)]
