"""Merges trees that have the same leaves, array by array."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ptreecli.arrays.bits import bytes_of
from ptreecli.arrays.deferred import np
from ptreecli.editing.arithmetic import formulas, scaling
from ptreecli.editing.arithmetic.roles import (
    is_counter,
    is_random_key,
    is_singular_vector,
    is_statistic,
    lora_factors,
)
from ptreecli.editing.quantized import check_plain, is_matrix
from ptreecli.errors import UsageError
from ptreecli.lazy.derived import StatisticArray
from ptreecli.lazy.elementwise import Formula
from ptreecli.lazy.leaf import ArrayLeaf, ElementwiseArray
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.scratch import Scratch
from ptreecli.refusals import refuse
from ptreecli.tree.align import align
from ptreecli.tree.merge import Conflict, conflict_error
from ptreecli.tree.nodes import Names, describe, unnoted
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import map_leaves
from ptreecli.tree.values import same_type, shape_of
from ptreecli.units import plural

_RANDOM = ("dare", "dare-ties")
_ON_VECTORS = ("task", "ties", *_RANDOM)
_WITH_BASE = (*_ON_VECTORS, "stock")
_RELATIVE = ("average", "ties", "slerp")
METHODS = (*_ON_VECTORS, "slerp")
DEFAULT_DENSITY = 0.5


class Input(NamedTuple):
    name: str  # For messages.
    tree: Any


class Method(NamedTuple):
    name: str  # `average`, `sum`, `stock`, or one of `METHODS`.
    weights: Sequence[float]
    densities: Sequence[float] = ()
    seed: int | None = None
    rescale: bool = False  # What is kept of a task vector makes up for what is not.
    normalize: bool = False  # The task vectors that agree in sign are averaged, and not summed,
    scale: float = 1.0  # and then multiplied by this.
    by_row: bool = False  # For `stock`.

    @staticmethod
    def checked(
        name: str,
        count: int,
        has_base: bool,
        weights: Sequence[float] | None = None,
        density: float | Sequence[float] | None = None,
        seed: int | None = None,
    ) -> Method:
        """For `count` inputs besides the base, with its defaults filled in."""
        if name not in ("average", *METHODS):
            raise UsageError(f"there is no method {name!r}", hint=f"Known: {', '.join(METHODS)}.")
        takers = {"base": _ON_VECTORS, "density": ("ties", *_RANDOM), "seed": _RANDOM}
        for option, value in {"base": has_base or None, "density": density, "seed": seed}.items():
            if value is not None and name not in takers[option]:
                hint = f"It is for {', '.join(takers[option])}."
                raise UsageError(f"the method {name} takes no `{option}`", hint=hint)
        if not count or (name == "slerp" and count != 2):
            raise UsageError(f"the method {name} cannot merge {plural(count, 'input')}")
        weights = [1.0] * count if weights is None else [*map(float, weights)]
        densities = [*map(float, np.ravel(DEFAULT_DENSITY if density is None else density))]
        densities *= count if len(densities) == 1 else 1
        for option, numbers in {"weights": weights, "density": densities}.items():
            if len(numbers) != count:
                amounts = f"{plural(len(numbers), 'number')} for {plural(count, 'input')}"
                hint = "Give one for each input, and none for the base."
                raise UsageError(f"`{option}` has {amounts}", hint=hint)
        for each in densities:
            if not 0 < each <= 1:
                raise UsageError(f"`density` must be above 0 and at most 1, not {each}")
        if not all(map(math.isfinite, weights)):
            raise UsageError("`weights` must be finite")
        if name in _RELATIVE and (min(weights) < 0 or not any(weights)):
            raise UsageError(f"for {name}, `weights` must be not negative, and not all zero")
        if name in _RANDOM:
            return Method(name, weights, densities, seed or 0, rescale=True)
        return Method(name, weights, densities if name == "ties" else (), normalize=True)

    def check_base(self, is_given: bool) -> None:
        """Not part of `checked`, since adapters are task vectors already, and need none."""
        if self.has_base and not is_given:
            hint = "Name the model that the inputs were tuned from with `base`."
            raise UsageError(f"the method {self.name} needs a base", hint=hint)

    @property
    def has_base(self) -> bool:
        return self.name in _WITH_BASE

    @property
    def density(self) -> float | Sequence[float] | None:
        """One number, if all inputs have the same."""
        return self.densities if len({*self.densities}) > 1 else min(self.densities, default=None)

    @property
    def shares(self) -> list[float]:
        """The weights, made to sum to 1 if they are relative."""
        if self.name not in _RELATIVE:
            return list(self.weights)
        relative = [weight / max(self.weights) for weight in self.weights]
        return [weight / math.fsum(relative) for weight in relative]


class Combined(NamedTuple):
    tree: Any
    method: Method
    computed: Sequence[Path]
    copied: Sequence[Path]  # From the base, or else from the last input.

    def to_json(self) -> dict[str, Any]:
        name, density, seed = self.method.name, self.method.density, self.method.seed
        report = {"method": name, "weights": self.method.shares, "density": density, "seed": seed}
        return report | {
            "averaged" if name == "average" else "computed": [[*path] for path in self.computed],
            "from_base" if self.method.has_base else "from_last": [[*path] for path in self.copied],
        }


def combine(
    inputs: Sequence[Input], method: Method, method_at: Callable[[Path], Method] | None = None
) -> Combined:
    """Of the floating weights. The base, if the method has one, is the first input. With
    `method_at`, each array has values of its own."""
    has_base = method.has_base
    for each in inputs:
        check_plain(each.tree, each.name)
    # Flat names carry no container kinds, so any other input has the better frame.
    frame = max(inputs if has_base else inputs[::-1], key=lambda i: not isinstance(i.tree, Names))
    columns = _aligned(frame, inputs, "average" if method.name == "average" else "merge")
    computed: list[Path] = []
    copied: list[Path] = []
    names = set(map(str, columns))

    def visit(path: Path, _: Any) -> Any:
        leaves = columns[path]
        if all(map(_is_weight, leaves)) and not is_counter(path, leaves[0]):
            computed.append(path)
            own = method_at(path) if method_at else method
            is_measured = own.name != "ties" and is_statistic(path)
            if own.name in _ON_VECTORS and (is_measured or is_singular_vector(path, names)):
                # Beyond the inputs' values a variance may be negative, and a unit vector is none.
                shares = [max(weight, 0) for weight in own.shares]
                own = Method("average", [max(1 - sum(shares), 0), *shares])
            return merged_array(own, path, leaves)
        _check_equal(path, leaves)
        copied.append(path)
        return leaves[0 if has_base else -1]

    tree = map_leaves(frame.tree, visit)
    if not computed:
        hint = "To copy one of them, use convert."
        raise UsageError("the inputs have no floating weights to merge", hint=hint)
    if factors := lora_factors(computed):
        message = "LoRA's A and B would be merged apart, which is not the merge of what they do"
        hint = "Give PEFT's folders of the adapters, or fold each into its base with `lora` first."
        refuse("lora-factors", message, path=factors[0], hint=hint)
    return Combined(tree, method, computed, copied)


def _check_equal(path: Path, leaves: Sequence[Any]) -> None:
    """A matrix that is only copied may hold weights in a packing that ptree does not know. Only a
    walk calls a matrix of floats fixed, and it means that."""
    first = leaves[0]
    if not (isinstance(first, ArrayLeaf) and is_matrix(first)):
        return
    if first.element.is_weight or is_random_key(path, first):
        return
    with Scratch() as scratch:
        for region in first.regions(scratch.block):
            blocks = [bytes(bytes_of(leaf.block(region, scratch))) for leaf in leaves]
            if blocks.count(blocks[0]) < len(blocks):
                message = f"differs between the inputs, and {first.signature} cannot be merged"
                hint = "If it is quantised, dequantise the inputs. Else leave it out with `drop`."
                refuse("unmerged", message, hint=hint, path=path)
                break


def merged_array(method: Method, path: Path, leaves: Sequence[ArrayLeaf]) -> ArrayLeaf:
    """An input with a weight of zero is not read, so its NaNs do no harm."""
    first, tie = leaves[0], leaves[0].facts.tie
    if any(leaf.facts.tie != tie for leaf in leaves):
        tie = None
    base = [first] if method.has_base else []
    densities = method.densities or [1.0] * len(method.weights)
    numbers = [n for n, weight in enumerate(method.weights) if weight and densities[n]]
    weights, densities = [method.weights[n] for n in numbers], [densities[n] for n in numbers]
    used = [*base, *[leaves[len(base) + n] for n in numbers]]
    is_copy = len(used) == 1 and (method.name != "sum" or weights == [1])
    if is_copy and used[0].element == first.element:
        return used[0]
    bits = max([leaf.element.bits for leaf in used or leaves])
    dtype = "float32" if bits <= 16 else "float64"
    if first.element.kind == "complex":
        dtype = "complex128"
        if method.name in ("ties", "dare-ties", "slerp", "stock"):
            raise UsageError(f"{method.name} cannot merge complex numbers", path=path)
    spread, drop = (1,) * first.ndim, None
    if method.name in _RANDOM and min(densities, default=1) < 1:
        name = Path.parse(tie) if tie else path  # Tied arrays must stay equal.
        seeds = [_seed_of(f"{method.seed} {n} {name}") for n in numbers]
        gains = [1 / density if method.rescale else 1 for density in densities]
        drop = formulas.Dropout(densities, gains, seeds, first.shape)
    formula: Formula
    if not used:
        used, formula = [first, as_leaf(np.zeros(spread))], formulas.Product()
    elif method.name == "sum":
        used.insert(0, as_leaf(np.reshape(weights, (-1, *spread)).astype(float)))
        formula = formulas.Weighted(dtype)
    elif method.name in ("task", "dare"):
        formula = formulas.TaskArithmetic(weights, dtype, drop)
    elif method.name in ("ties", "dare-ties"):
        dtype = "float32" if bits <= 32 else dtype  # Doubles would take two more passes.
        keep = [max(int(density * first.size), 1) for density in densities]
        thresholds = as_leaf(np.zeros((len(numbers), *spread)))
        if method.name == "ties" and method.rescale:
            used[1:], dtype = map(_trimmed, base * len(keep), used[1:], keep), "float64"
        elif method.name == "ties" and min(densities, default=1) < 1:
            thresholds = StatisticArray(formulas.Thresholds(keep, dtype), used, thresholds.shape)
        used.insert(0, thresholds)
        formula = formulas.Ties(weights, dtype, method.normalize, method.scale, drop)
    elif method.name == "stock":
        rows = (*first.shape[:-1], 1) if method.by_row and first.ndim else spread
        used.insert(0, StatisticArray(scaling.StockRatio(len(numbers)), used, rows))
        formula = scaling.Stock()
    elif method.name == "slerp" and len(used) == 2:
        used.insert(0, StatisticArray(formulas.Arc(method.shares[1]), used, (2, *spread)))
        formula = formulas.Weighted(dtype)
    else:
        formula = formulas.Mean(weights, dtype)
    merged = ElementwiseArray(formula, used, first, first.element, path.quoted())
    return merged.annotated(tie=tie) if tie else merged


def _trimmed(base: ArrayLeaf, tuned: ArrayLeaf, keep: int) -> ArrayLeaf:
    found = StatisticArray(scaling.Trim(keep), [base, tuned], (2, *[1] * base.ndim))
    return ElementwiseArray(scaling.Trimmed(), [found, base, tuned], base, found.element)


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
