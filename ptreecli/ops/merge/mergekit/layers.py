"""Merges the models of a recipe layer by layer, each tensor with the values that it gets."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.arrays.dtypes import BY_NAME
from ptreecli.editing.arithmetic.methods import Input, Method, combine
from ptreecli.errors import UsageError
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import read_config
from ptreecli.lazy.leaf import ArrayLeaf, Named, by_name, cast
from ptreecli.models.layers import Layers, stacks
from ptreecli.ops.merge.mergekit.recipe import (
    METHODS,
    PER_MODEL,
    Ingredient,
    ModelName,
    Recipe,
    Stretch,
)
from ptreecli.tree.stored import from_names
from ptreecli.units import plural

_BEFORE_LAYERS = re.compile(r"emb(?!ed_out)|\b(wte|wpe|shared|project_in)\b")
_COUNTS = {"slerp": (2, 2), "model_stock": (3, math.inf), "passthrough": (1, 1)}
_NAMES = {"task_arithmetic": "task", "dare_linear": "dare", "dare_ties": "dare-ties"}

Values = dict[str, Any]  # By parameter: a number, or one for each model but the base.


class MergedLayer(NamedTuple):
    """A layer of the result, or its tensors before or after the layers."""

    name: str
    slice: Stretch
    depth: float  # From 0 to 1, within its slice. Outside the layers it is 0, even after them.
    prefix: str  # Of its tensors' names,
    prefixes: Sequence[str]  # and of theirs in each source.
    values: dict[str, Values]  # By the rest of a tensor's name.

    def to_json(self) -> dict[str, Any]:
        pairs = zip(self.slice.sources, self.prefixes, strict=True)
        sources = [{"model": str(each.model), "layer": at[:-1] or None} for each, at in pairs]
        values = {self.prefix + name: each for name, each in self.values.items()}
        return {"name": self.name, "sources": sources, "values": values}


def merged_layers(
    recipe: Recipe, models: Mapping[ModelName, Contents], seed: int
) -> tuple[dict[str, ArrayLeaf], list[MergedLayer]]:
    arrays, parts = dict[str, ArrayLeaf](), []
    for part, given in _parts(recipe, models):
        merged = _merged(recipe, part, given, seed) if any(given) else {}
        for name, leaf in merged.items():
            if arrays.setdefault(part.prefix + name, leaf) is not leaf:
                hint = "Leave it out with `drop`."
                raise UsageError(
                    f"{name} lies beyond its model's layers, and among the new ones", hint=hint
                )
        parts += [part] if merged else []
    return arrays, parts


def layer_stacks(contents: Contents) -> dict[str, Layers]:
    found = stacks(read_config(contents) or {}, contents.named)
    return {each.name: {n: each.layers.get(n, []) for n in range(each.depth)} for each in found}


def _parts(
    recipe: Recipe, inputs: Mapping[ModelName, Contents]
) -> Iterator[tuple[MergedLayer, list[Named]]]:
    """Each with its tensors in each source. The first slice gives those before the layers."""
    slices = [_ordered(each, recipe.method) for each in recipe.slices]
    models = {model: each.named for model, each in inputs.items()}
    stacks = {model: layer_stacks(each) for model, each in inputs.items()}

    def outside(name: str, piece: Stretch, *, is_before: bool) -> tuple[MergedLayer, list[Named]]:
        given: list[Named] = []
        for model in (each.model for each in piece.sources):
            inside = {
                n for stack in stacks[model].values() for each in stack.values() for n in each
            }
            names = [n for n in models[model] if bool(_BEFORE_LAYERS.search(n)) == is_before]
            given.append({n: models[model][n] for n in names if n not in inside})
        return MergedLayer(name, piece, 0, "", [""] * len(given), {}), given

    yield outside("before the layers", slices[0], is_before=True)
    names = [*dict.fromkeys(name for each in stacks.values() for name in each)]
    if slices[0].sources[0].layers is not None and len(names) != 1:
        message = (
            f"slices need one list of layers, and the models have {', '.join(names) or 'none'}"
        )
        raise UsageError(message, file=slices[0].where, hint="List the whole models under models.")
    for stack in names:
        count = 0
        for piece in slices:
            own = [stacks[each.model].get(stack, {}) for each in piece.sources]
            spans = [*map(_span, piece.sources, map(len, own))]
            if len({*map(len, spans)}) > 1:
                lengths = " and ".join(str(len(span)) for span in spans)
                raise UsageError(f"the models give {lengths} layers of {stack}", file=piece.where)
            for index, numbers in enumerate(zip(*spans, strict=True)):
                prefixes = [f"{stack}.{number}." for number in numbers]
                given = [
                    {name.removeprefix(prefix): models[each.model][name] for name in layers[number]}
                    for each, layers, number, prefix in zip(
                        piece.sources, own, numbers, prefixes, strict=True
                    )
                ]
                depth = index / (len(spans[0]) - 1) if spans[0][1:] else 1
                yield (
                    MergedLayer(
                        f"{stack}.{count}", piece, depth, f"{stack}.{count}.", prefixes, {}
                    ),
                    [*given],
                )
                count += 1
    yield outside("after the layers", slices[-1], is_before=False)


def _span(source: Ingredient, count: int) -> range:
    if source.layers is not None and source.layers.stop > count:
        message = f"layer_range ends at {source.layers.stop}, but {source.model} has {count} layers"
        raise UsageError(message, file=source.where)
    return range(count) if source.layers is None else source.layers


def _ordered(piece: Stretch, method: str) -> Stretch:
    """With the base first, or with none if the method has no use for it."""
    models = [each.model for each in piece.sources]
    least, most = _COUNTS.get(method, (1, math.inf))
    if not least <= len(models) <= most:
        wanted = f"{'exactly' if least == most else 'at least'} {plural(least, 'model')}"
        message = f"{method} takes {wanted}, with the base, and here are {len(models)}"
        raise UsageError(message, file=piece.where)
    for source in [each for n, each in enumerate(piece.sources) if each.model in models[:n]]:
        raise UsageError(f"{source.model} is listed twice", file=source.where)
    if method in ("linear", "passthrough"):
        return piece._replace(base=None)
    if piece.base not in models:
        raise UsageError(f"{method} needs a base_model that is among these", file=piece.where)
    return piece._replace(sources=sorted(piece.sources, key=lambda each: each.model != piece.base))


def _merged(recipe: Recipe, part: MergedLayer, given: Sequence[Named], seed: int) -> Named:
    sources, methods = part.slice.sources, {}
    for name in given[0]:
        part.values[name] = _values(recipe, part, name)
        methods[part.prefix + name] = _method(recipe.method, part.values[name], part.slice, seed)
    if all(each.get("scale") == [1] for each in part.values.values()) and given[0]:
        return given[0]  # It may be quantised.
    first = {name: _widened(name, given) for name in given[0]}
    trees = [
        from_names({part.prefix + n: x for n, x in each.items()}) for each in [first, *given[1:]]
    ]
    inputs = [Input(str(each.model), tree) for each, tree in zip(sources, trees, strict=True)]
    some = next(iter(methods.values()), Method("sum", []))
    tree = combine(inputs, some, lambda path: methods[str(path)]).tree
    return {name.removeprefix(part.prefix): leaf for name, leaf in by_name(tree).items()}


def _widened(name: str, given: Sequence[Named]) -> ArrayLeaf:
    """The first source's, whose dtype the result gets. Unlike dtypes meet in one that holds all."""
    leaf, elements = given[0][name], {each[name].element for each in given if name in each}
    if len(elements) == 1 or not all(each.is_weight for each in elements):
        return leaf
    return cast(leaf, BY_NAME[f"float{max(32, *[each.bits for each in elements])}"])


def _values(recipe: Recipe, part: MergedLayer, name: str) -> Values:
    def value(key: str, tensor: str, source: Ingredient | None = None) -> float:
        for level in (
            source.parameters if source else {},
            part.slice.parameters,
            recipe.parameters,
        ):
            for rule in level.get(key, ()):
                if rule.filter in tensor:
                    return rule.at(part.depth)
        if (default := METHODS[recipe.method][key]) is None:
            whose = f" of {source.model}" if source else ""
            hint = "Give it under parameters, with a last value that has no filter."
            where = (source or part.slice).where
            raise UsageError(f"{tensor}{whose} gets no {key}", file=where, hint=hint)
        return default

    tuned = [*zip(part.slice.sources, part.prefixes, strict=True)][bool(part.slice.base) :]
    return {
        key: [value(key, prefix + name, source) for source, prefix in tuned]
        if key in PER_MODEL
        else value(key, part.prefix + name)
        for key in METHODS[recipe.method]
    }


def _method(name: str, values: Values, piece: Stretch, seed: int) -> Method:
    if name == "slerp":
        return Method(name, [1 - values["t"], values["t"]])
    if name == "model_stock":
        return Method("stock", [1] * len(piece.sources[1:]), by_row=values["filter_wise"])
    if name == "passthrough":
        return Method("sum", values["scale"])
    weights, normalize, scale = values["weight"], values["normalize"], values.get("lambda", 1)
    total = math.fsum(weights) if normalize else 1
    if name == "linear" and abs(total) < 1e-8:
        raise UsageError("the weights sum to zero, and cannot be normalized", file=piece.where)
    if name == "linear" and normalize and min(weights) >= 0:
        return Method("average", weights)
    if not name.endswith("ties"):
        weights = [each * scale / (total if abs(total) >= 1e-8 else 1) for each in weights]
    densities = [min(max(each, 0), 1) for each in values.get("density", ())]
    options = densities, seed, values.get("rescale", False), normalize, scale
    return Method("sum" if name == "linear" else _NAMES.get(name, name), weights, *options)
