"""Merges trees that have the same leaves, array by array."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.editing.arithmetic import formulas
from ptreecli.editing.arithmetic.roles import is_counter, lora_factors, refuse_quantized
from ptreecli.errors import UsageError, warn
from ptreecli.lazy.derived import StatisticArray
from ptreecli.lazy.elementwise import Formula
from ptreecli.lazy.leaf import ArrayLeaf, ElementwiseArray
from ptreecli.tree.align import align
from ptreecli.tree.merge import Conflict, conflict_error
from ptreecli.tree.nodes import Names, describe, unnoted
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import map_leaves
from ptreecli.tree.values import same_type, shape_of
from ptreecli.units import plural

_WITH_BASE = ("task", "ties", "dare")
METHODS = (*_WITH_BASE, "slerp")
DEFAULT_DENSITY = 0.5


class Input(NamedTuple):
    name: str  # For messages.
    tree: Any


class Method(NamedTuple):
    name: str  # `average`, or one of `METHODS`.
    weights: Sequence[float]
    density: float | None = None
    seed: int | None = None

    @staticmethod
    def checked(
        name: str,
        count: int,
        has_base: bool,
        weights: Sequence[float] | None = None,
        density: float | None = None,
        seed: int | None = None,
    ) -> Method:
        """For `count` inputs besides the base, with its defaults filled in."""
        if name not in ("average", *METHODS):
            raise UsageError(f"there is no method {name!r}", hint=f"Known: {', '.join(METHODS)}.")
        if name in _WITH_BASE and not has_base:
            hint = "Name the model that the inputs were tuned from with `base`."
            raise UsageError(f"the method {name} needs a base", hint=hint)
        takers = {"base": _WITH_BASE, "density": ("ties", "dare"), "seed": ("dare",)}
        for option, value in {"base": has_base or None, "density": density, "seed": seed}.items():
            if value is not None and name not in takers[option]:
                hint = f"It is for {', '.join(takers[option])}."
                raise UsageError(f"the method {name} takes no `{option}`", hint=hint)
        if not count or (name == "slerp" and count != 2):
            raise UsageError(f"the method {name} cannot merge {plural(count, 'input')}")
        if density is not None and not 0 < density <= 1:
            raise UsageError(f"`density` must be above 0 and at most 1, not {density}")
        weights = [1.0] * count if weights is None else [*map(float, weights)]
        if len(weights) != count:
            hint = "Give one for each input, and none for the base."
            message = f"`weights` has {plural(len(weights), 'number')} for {plural(count, 'input')}"
            raise UsageError(message, hint=hint)
        if not all(map(math.isfinite, weights)):
            raise UsageError("`weights` must be finite")
        if name not in ("task", "dare") and (min(weights) < 0 or not any(weights)):
            raise UsageError(f"for {name}, `weights` must be not negative, and not all zero")
        if name in takers["density"]:
            density = density or DEFAULT_DENSITY
        return Method(name, weights, density, (seed or 0) if name == "dare" else None)

    @property
    def shares(self) -> list[float]:
        """The weights, made to sum to 1 if they are relative."""
        if self.name in ("task", "dare"):
            return list(self.weights)
        relative = [weight / max(self.weights) for weight in self.weights]
        return [weight / math.fsum(relative) for weight in relative]


class Combined(NamedTuple):
    tree: Any
    method: Method
    computed: Sequence[Path]
    copied: Sequence[Path]  # From the base, or else from the last input.

    @property
    def has_base(self) -> bool:
        return self.method.name in _WITH_BASE

    def to_json(self) -> dict[str, Any]:
        name, _, density, seed = self.method
        report = {"method": name, "weights": self.method.shares, "density": density, "seed": seed}
        return report | {
            "averaged" if name == "average" else "computed": [[*path] for path in self.computed],
            "from_base" if self.has_base else "from_last": [[*path] for path in self.copied],
        }


def combine(inputs: Sequence[Input], method: Method) -> Combined:
    """Of the floating weights. The base, if the method has one, is the first input."""
    has_base = method.name in _WITH_BASE
    for each in inputs:
        refuse_quantized(each.tree, each.name)
    # Flat names carry no container kinds, so any other input has the better frame.
    frame = max(inputs if has_base else inputs[::-1], key=lambda i: not isinstance(i.tree, Names))
    columns = _aligned(frame, inputs, "average" if method.name == "average" else "merge")
    computed: list[Path] = []
    copied: list[Path] = []

    def visit(path: Path, _: Any) -> Any:
        leaves = columns[path]
        if all(map(_is_weight, leaves)) and not is_counter(path, leaves[0]):
            computed.append(path)
            return merged_array(method, path, leaves)
        copied.append(path)
        return leaves[0 if has_base else -1]

    tree = map_leaves(frame.tree, visit)
    if not computed:
        source = "base" if has_base else "last input"
        message = f"{method.name} found no floating weights, so the output is the {source}"
        warn(message)
    if factors := lora_factors(computed):
        message = (
            f"{factors[0].quoted()}: LoRA's A and B are merged apart, which is not the same as "
            "merging what the adapters do. For that, fold them into their base with `lora`"
        )
        warn(message)
    return Combined(tree, method, computed, copied)


def merged_array(method: Method, path: Path, leaves: Sequence[ArrayLeaf]) -> ArrayLeaf:
    """An input with a weight of zero is not read, so its NaNs do no harm."""
    first, tie = leaves[0], leaves[0].facts.tie
    if any(leaf.facts.tie != tie for leaf in leaves):
        tie = None
    base = [first] if method.name in _WITH_BASE else []
    numbers = [n for n, weight in enumerate(method.weights) if weight]
    weights = [method.weights[n] for n in numbers]
    used = [*base, *[leaves[len(base) + n] for n in numbers]]
    if len(used) == 1 and used[0].element == first.element:
        return used[0]
    bits = max(leaf.element.bits for leaf in used)
    dtype = "float32" if bits <= 16 else "float64"
    if first.element.kind == "complex":
        dtype = "complex128"
        if method.name in ("ties", "slerp"):
            raise UsageError(f"{method.name} cannot merge complex numbers", path=path)
    density, spread = method.density or 1, (1,) * first.ndim
    formula: Formula
    if method.name == "task":
        formula = formulas.TaskArithmetic(weights, dtype)
    elif method.name == "dare":
        name = Path.parse(tie) if tie else path  # Tied arrays must stay equal.
        seeds = [_seed_of(f"{method.seed} {n} {name}") for n in numbers]
        formula = formulas.Dare(
            weights,
            dtype,
            formulas.Drop([density] * len(seeds), [1 / density] * len(seeds), seeds, first.shape),
        )
    elif method.name == "ties":
        dtype = "float32" if bits <= 32 else dtype  # Doubles would take two more passes.
        thresholds = formulas.Thresholds([max(int(density * first.size), 1)] * len(numbers), dtype)
        used.insert(0, StatisticArray(thresholds, used, (len(numbers), *spread)))
        formula = formulas.Ties(weights, dtype)
    elif method.name == "slerp" and len(used) == 2:
        used.insert(0, StatisticArray(formulas.Arc(method.shares[1]), used, (2, *spread)))
        formula = formulas.Weighted(dtype)
    else:
        # One addition of 16-bit numbers is as good as exact in float32. Anything more is not.
        if dtype == "float32" and method.shares != [0.5, 0.5]:
            dtype = "float64"
        formula = formulas.Mean(weights if dtype != "float32" else [1, 1], dtype)
    merged = ElementwiseArray(formula, used, first, first.element, path.quoted())
    return merged.annotated(tie=tie) if tie else merged


def _seed_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8], "little")


def _is_weight(leaf: Any) -> bool:
    floating = isinstance(leaf, ArrayLeaf) and leaf.element.kind in ("float", "complex")
    return floating and not leaf.fixed


def _alike(first: Any, second: Any) -> bool:
    if not isinstance(first, ArrayLeaf) and not isinstance(second, ArrayLeaf):
        return True
    if (
        isinstance(first, ArrayLeaf)
        and isinstance(second, ArrayLeaf)
        and first.element == second.element
    ):
        return first.shape == second.shape
    mixable = _is_weight(first) and _is_weight(second) and first.element.kind == second.element.kind
    return shape_of(first) == shape_of(second) and (mixable or same_type(first, second))


def _aligned(frame: Input, inputs: Sequence[Input], verb: str) -> dict[Path, list[Any]]:
    """Each input's leaf at each of the paths of `frame`."""
    columns: dict[Path, list[Any]] = {}
    reasons: dict[Path, str] = {}

    def differ(path: Path, ours: Any, theirs: Any, other: Input) -> None:
        reasons.setdefault(path, f"{theirs} in {other.name}, but {ours} in {frame.name}")

    for row in align(frame.tree, *[each.tree for each in inputs]):
        if row.is_leaves:
            ours, *column = map(unnoted, row.nodes)
            columns[row.path] = column
            for theirs, other in zip(column, inputs, strict=True):
                if theirs is not ours and not _alike(ours, theirs):
                    differ(row.path, describe(ours), describe(theirs), other)
            continue
        for n, other in enumerate(inputs, 1):
            for path, change, ours, theirs in row.differences(n):
                first = "nothing" if change == "added" else describe(ours)
                differ(path, first, "nothing" if change == "removed" else describe(theirs), other)
    if reasons:
        raise conflict_error(
            f"cannot {verb} trees that differ at {plural(len(reasons), 'path')}",
            [Conflict(path, reason, False) for path, reason in reasons.items()],
            "Leave those parts out with `drop`, or convert the inputs to match.",
        )
    return columns
