"""Folds LoRA (Hu et al., 2021) and DoRA (Liu et al., 2024) adapters into their base's weights."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import BY_NAME
from ptreecli.arrays.windows import Shape
from ptreecli.editing import arrays as views
from ptreecli.editing.arithmetic import formulas
from ptreecli.editing.resizing import Pad
from ptreecli.errors import UsageError
from ptreecli.lazy.derived import ProductArray, StatisticArray
from ptreecli.lazy.gathered import GatheredArray
from ptreecli.lazy.leaf import ArrayLeaf, ElementwiseArray, cast
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.ties import are_equal
from ptreecli.models.adapter import Adapter, LowRank
from ptreecli.models.architectures import is_in_layer
from ptreecli.models.parameters import Parameters
from ptreecli.refusals import refuse

_OTHER_MODEL = "Is this the model that the adapter was trained on?"
_OTHER_NAMES = f"{_OTHER_MODEL} If its loader renames weights, give them those names first."


class Folding:
    """Changes `model`, and keeps the stored names that it has `folded` into and `replaced`."""

    def __init__(self, model: Parameters, adapters: Sequence[Adapter], tokens: int) -> None:
        """It needs rows for at least so many `tokens`."""
        self._model, self.folded, self.replaced = model, list[str](), list[str]()
        self._supplied: dict[object, tuple[Adapter, ArrayLeaf]] = {}
        # Whole tensors go first, or one adapter's copy of the embedding would undo another's
        # change. Of those, what was only saved along goes before what was trained.
        wholes = [(name, adapter) for adapter in adapters for name in adapter.whole]
        for name, adapter in sorted(wholes, key=lambda each: each[1].whole[each[0]].is_copy):
            self._replace(name, adapter)
        picked = [n for each in adapters for rows in each.rows.values() for n in rows.tokens]
        if wholes or picked or tokens:
            self._resize(max(tokens, max(picked, default=-1) + 1))
        for adapter in adapters:
            self._set_rows(adapter)
        for adapter in adapters:
            self._add(adapter)

    def _replace(self, name: str, adapter: Adapter) -> None:
        model, (leaf, is_copy) = self._model, adapter.whole[name]
        if not model.tensors(name) and is_copy and self._may_be_new(name, adapter):
            matrices = (each for _, each in model.stored.values() if each.ndim > 1)
            like = next((each for each in matrices if each.element.is_weight), leaf)
            model.add(name, leaf.astype(like.element.name) if leaf.element.is_weight else leaf)
        shape = self._shape(name, adapter)
        # With more tokens, or other labels, an embedding or a head has other rows.
        has_rows = model.vocabulary_axis(name) == 0 or (is_copy and not is_in_layer(name))
        if leaf.shape[has_rows:] != shape[has_rows:]:
            raise self._misfit(name, adapter, f"it is {leaf.signature}")
        owner = model.owner(name)
        if is_copy and not adapter.config.get("ensure_weight_tying"):
            model.untie(owner := name)
        self._claim((owner, is_copy), name, adapter, leaf)

        def replaced(old: ArrayLeaf, expert: int | None, transposed: bool) -> ArrayLeaf:
            new = leaf if expert is None else _expert(leaf, expert)
            new = _swapped(new) if transposed else new
            return new if new.element == old.element else cast(new, old.element, name)

        self.replaced += model.update(name, replaced, as_float=leaf.element.is_weight)

    def _may_be_new(self, name: str, adapter: Adapter) -> bool:
        """Another class has another head, and the same layers."""
        model, layer = self._model, re.match(r".*?\.[0-9]+\.", name)
        if layer and any(each.startswith(layer[0]) for each in model.loaded):
            return False
        if model.config and not (model.architecture and model.architecture.read(name)):
            message = "the base's class has no such weight, and ptree knows none that has"
            hint = "Load the base with the class that was trained, save it, and fold into that."
            refuse("stale-config", message, file=adapter.file, path=model.path(name), hint=hint)
        return True

    def _claim(self, what: object, name: str, adapter: Adapter, leaf: ArrayLeaf) -> None:
        other, theirs = self._supplied.setdefault(what, (adapter, leaf))
        if other is not adapter and not are_equal(leaf, theirs):
            message = f"this adapter and {other.file} each bring their own, and only one can stay"
            hint = "Fold each into a model of its own, and merge those with `average` or `method`."
            path = self._model.path(name)
            refuse("adapters-overlap", message, file=adapter.file, path=path, hint=hint)

    def _resize(self, least: int) -> None:
        """PEFT does not save every table that grew before training. Their new rows are the mean
        of the old, which is about where transformers starts them."""
        model, axes = self._model, self._model.vocabulary_axes()
        sizes = {
            name: (model.stored[name][1].shape[axis], (model.shape(name) or ())[axis])
            for name, axis in axes.items()
        }
        old, new = max(sizes.values(), key=lambda x: (x[0] != x[1], x[0]), default=(0, 0))
        if (new := max(new, least)) > 2 * old > 0 and new == least:
            raise UsageError(
                f"the adapter has {new:,} tokens, and the base {old:,}", hint=_OTHER_MODEL
            )
        for name, axis in axes.items() if new != old else ():
            if sizes[name][0] == old:
                model.update(name, functools.partial(_resized, axis, new))

    def _set_rows(self, adapter: Adapter) -> None:
        model = self._model
        for name, (tokens, leaf) in adapter.rows.items():
            count, *rest = self._shape(name, adapter)
            if leaf.shape != (len(tokens), *rest) or not all(0 <= n < count for n in tokens):
                raise self._misfit(name, adapter, f"the rows {tokens!r:.40} are {leaf.signature}")
            # PEFT gives a tied head the embedding's rows, unless it was told of other ones.
            is_alike = all(each.tokens == tokens for each in adapter.rows.values())
            kinds = {each.kind for x in adapter.rows for each in model.tensors(x)}
            if not is_alike or kinds == {"linear"}:
                model.untie(name)
            for row, token in enumerate(tokens):
                self._claim((model.owner(name), "row", token), name, adapter, _expert(leaf, row))
            picks = np.arange(count)
            picks[tokens] = count + np.arange(len(tokens))
            self.replaced += model.update(name, functools.partial(_with_rows, leaf, picks))

    def _add(self, adapter: Adapter) -> None:
        model, done = self._model, set[str]()
        for name, change in adapter.low_rank.items():
            is_turned, owner = self._is_turned(name, adapter), model.owner(name)
            if not adapter.config.get("ensure_weight_tying"):
                model.untie(name)  # In training, the change reached only this one of its names.
            elif owner in done:
                continue  # It is the same change, stored under each of the tied names.
            done.add(owner)
            self.folded += model.update(name, functools.partial(_plus, change, is_turned, name))
            if change.bias:
                self._shape(bias := name.removesuffix("weight") + "bias", adapter)
                self.folded += model.update(bias, functools.partial(_plus_bias, change))

    def _is_turned(self, name: str, adapter: Adapter) -> bool:
        """Whether the weight is B times A transposed, as embeddings and GPT-2's matrices are."""
        model, change = self._model, adapter.low_rank[name]
        ways = _ways(change, self._shape(name, adapter))
        if not ways:
            what = f"A is {change.a.signature} and B is {change.b.signature}"
            raise self._misfit(name, adapter, what)
        if len(ways) == 1:
            return ways[0]
        # Of a square matrix the shape says nothing.
        if change.is_stack:
            stacks = {x: each for x, each in adapter.low_rank.items() if each.is_stack}
            others = {tuple(_ways(each, self._shape(x, adapter))) for x, each in stacks.items()}
            if others - {(False, True)} or model.config.get("model_type") == "gpt_oss":
                return (False,) not in others
            message = "its experts are square, and the adapter does not say which way they lie"
            hint = "Fold it with PEFT's merge_and_unload."
            raise UsageError(message, file=adapter.file, path=model.path(name), hint=hint)
        if model.architecture and (tensor := model.architecture.tensor(name)):
            return tensor.kind == "conv1d"
        # This flag is only that of the last module that PEFT wrapped.
        return bool(adapter.config.get("fan_in_fan_out")) and model.vocabulary_axis(name) is None

    def _shape(self, name: str, adapter: Adapter) -> Shape:
        if (shape := self._model.shape(name)) is None:
            message = "the adapter changes this weight, which the base does not have"
            path = self._model.path(name)
            raise UsageError(message, file=adapter.file, path=path, hint=_OTHER_NAMES)
        return shape

    def _misfit(self, name: str, adapter: Adapter, what: str) -> UsageError:
        message = f"is {list(self._shape(name, adapter))} in the base, but in the adapter {what}"
        path = self._model.path(self._model.tensors(name)[0].stored)
        return UsageError(message, file=adapter.file, path=path, hint=_OTHER_MODEL)


def _ways(change: LowRank, shape: Shape) -> list[bool]:
    """Whether B times A fits `shape` as it is (False), and transposed (True)."""
    a, b = change.a.shape, change.b.shape
    product = (*b[:2], a[2]) if change.is_stack else (b[0], *a[1:])
    is_matrix = len(product) == 2 or change.is_stack
    as_is = _squeezed(shape) == _squeezed(product) and not change.is_embedding
    turned = is_matrix and shape == (*product[:-2], *product[:-3:-1])
    return [False] * as_is + [True] * turned


def _squeezed(shape: Shape) -> Shape:
    """One UNet has a linear layer where another has a convolution of one pixel."""
    return shape[:2] if shape[2:] == (1, 1) else shape


def _expert(stack: ArrayLeaf, number: int) -> ArrayLeaf:
    return views.sliced(stack, [number, *map(range, stack.shape[1:])])


def _swapped(leaf: ArrayLeaf) -> ArrayLeaf:
    return views.transposed(leaf, [*range(leaf.ndim - 2), -1, -2])


def _resized(axis: int, count: int, table: ArrayLeaf, *_: object) -> ArrayLeaf:
    if count < table.shape[axis]:
        return views.split(table, 2, axis, [count, -1])[0]
    return Pad([], [*[None] * axis, count], "mean").padded(table)


def _with_rows(rows: ArrayLeaf, picks: Array, table: ArrayLeaf, *_: object) -> ArrayLeaf:
    return GatheredArray(
        views.concatenated([table, rows.astype(table.element.name)], 0, None), picks
    )


def _plus(
    change: LowRank, turned: bool, name: str, weight: ArrayLeaf, expert: int | None, swapped: bool
) -> ArrayLeaf:
    dtype, transposed = "float64" if weight.element.bits == 64 else "float32", turned != swapped

    def product(b: ArrayLeaf, a: ArrayLeaf) -> ArrayLeaf:
        tall, flat = views.reshaped(b, b.shape[:2]), views.reshaped(a, (a.shape[0], -1))
        if transposed:
            tall, flat = _swapped(flat), _swapped(tall)
        return ProductArray(tall, flat, change.scale, BY_NAME[dtype])

    if change.is_stack:
        experts = range(weight.shape[0]) if expert is None else [expert]
        each = [product(_expert(change.b, n), _expert(change.a, n)) for n in experts]
        delta = each[0] if expert is not None else views.stacked(each, 0)
    else:
        delta = views.reshaped(product(change.b, change.a), weight.shape)
    total = ElementwiseArray(formulas.Sum(dtype), [weight, delta], weight, weight.element, name)
    return _with_magnitude(total, change.magnitude, transposed, name) if change.magnitude else total


def _plus_bias(change: LowRank, bias: ArrayLeaf, *_: object) -> ArrayLeaf:
    assert change.bias
    terms = [as_leaf([[1.0], [change.scale]]), bias, views.reshaped(change.bias, bias.shape)]
    return ElementwiseArray(formulas.Weighted("float64"), terms, bias, bias.element)


def _with_magnitude(
    weight: ArrayLeaf, magnitude: ArrayLeaf, transposed: bool, name: str
) -> ArrayLeaf:
    """DoRA gives the weights of each output the length that it has learnt."""
    shape = (1, magnitude.size) if transposed else (magnitude.size, *[1] * (weight.ndim - 1))
    norms = StatisticArray(formulas.Norms(), [weight], shape)
    lengths = views.reshaped(magnitude, shape)
    factors = ElementwiseArray(formulas.Ratio(), [lengths, norms], norms, norms.element)
    return ElementwiseArray(formulas.Product(), [weight, factors], weight, weight.element, name)
