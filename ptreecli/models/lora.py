"""Folds LoRA (Hu et al., 2021) and DoRA (Liu et al., 2024) adapters into their base's weights."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ptreecli.arrays.dtypes import BY_NAME
from ptreecli.editing import arrays as views
from ptreecli.editing.arithmetic import formulas
from ptreecli.editing.arithmetic.roles import quantized
from ptreecli.errors import UsageError, warn
from ptreecli.lazy.derived import ProductArray, StatisticArray
from ptreecli.lazy.leaf import ArrayLeaf, ElementwiseArray, arrays_of, cast
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.ties import update_ties
from ptreecli.models.adapter import Adapter, LowRank
from ptreecli.models.consistency import HEAD, by_name, embeddings
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path

_HEAD = re.compile(
    r"(.*\.)?(lm_head|embed_out|proj_out|(lm_head|predictions)\.decoder)\.(weight|bias)"
)
_WITH_LM_HEAD = ("CausalLM", "LMHeadModel")
_OTHER_MODEL = "Is this the model that the adapter was trained on?"
_OTHER_NAMES = f"{_OTHER_MODEL} If its loader renames weights, give them those names first."


class Folded(NamedTuple):
    tree: Any
    folded: Sequence[Path]  # A low-rank change was added to these.
    replaced: Sequence[Path]  # An adapter holds these whole.

    def to_json(self) -> dict[str, Any]:
        folded, replaced = ([[*path] for path in paths] for paths in (self.folded, self.replaced))
        return {"folded": folded, "from_adapters": replaced}


@dataclass(eq=False)
class _Weight:
    """Tied names share one."""

    leaf: ArrayLeaf
    folded: bool = False
    replaced_by: str | None = None


def fold(tree: Any, adapters: Sequence[Adapter], config: Mapping[str, Any]) -> Folded:
    """`config` is the base's, if it has one."""
    model = _Model(tree, config)
    adapters = [model.adopt(adapter) for adapter in adapters]
    # Whole tensors go first, or one adapter's copy of the embedding would undo another's change.
    for adapter in adapters:
        for name in adapter.whole:
            model.replace(name, adapter)
    for adapter in adapters:
        model.add(adapter)
    return model.finished()


class _Model:
    def __init__(self, tree: Any, config: Mapping[str, Any]) -> None:
        self._tree, self._config = tree, config
        self._stored = {str(path): (path, leaf) for path, leaf in arrays_of(tree)}
        self._weights = {name: _Weight(leaf) for name, (_, leaf) in self._stored.items()}
        self._embedding = next(iter(embeddings(by_name(tree))), "")
        self._tied_heads: list[str] = []
        for name, (_, leaf) in self._stored.items():
            if (partner := str(Path.parse(leaf.facts.tie or ""))) in self._stored:
                self._weights[name] = self._weights[partner]
        if any(str(each).endswith(_WITH_LM_HEAD) for each in config.get("architectures") or ()):
            self._tie_head(next(filter(_HEAD.fullmatch, self._stored), HEAD))

    def _tie_head(self, name: str) -> None:
        """transformers does not store a head that is tied to the embedding."""
        is_tied = self._config.get("tie_word_embeddings", name not in self._stored)
        is_head = _HEAD.fullmatch(name) and name.endswith("weight")
        if is_tied and is_head and self._embedding and name not in self._tied_heads:
            self._tied_heads.append(name)
            self._weights[name] = self._weights[self._embedding]

    def adopt(self, adapter: Adapter) -> Adapter:
        """With the base's names. A model with a head has its body below a name such as `model`,
        and a bare one has not."""
        wanted = [name for name in adapter.low_rank if not _HEAD.fullmatch(name)]
        ways = [("", ""), *[(name.partition(".")[0] + ".", "") for name in wanted[:1]]]
        ways += [("", top) for top in {name.partition(".")[0] + "." for name in self._stored}]
        fitting = [
            (a, b) for a, b in ways if all(b + n.removeprefix(a) in self._stored for n in wanted)
        ]
        old, new = fitting[0] if len(fitting) == 1 else ways[0]

        def in_base(name: str) -> str:
            moved = new + name.removeprefix(old)
            return moved if moved in self._stored else name

        adapter = adapter.renamed(in_base)
        for name in [*adapter.whole, *adapter.low_rank]:
            self._tie_head(name)
        return adapter

    def replace(self, name: str, adapter: Adapter) -> None:
        leaf, is_copy = adapter.whole[name]
        # Another class has another head, and the same layers.
        if name not in self._weights and is_copy and not self._is_in_a_layer(name):
            warn(f"{name} is new: load the result with the class that the adapter was made for")
            self._weights[name] = _Weight(leaf)
        weight = self._weight(name, adapter, as_float=leaf.element.is_weight)
        # An adapter that was trained with more tokens holds the whole embedding.
        fixed_from = 1 if name == self._embedding or _HEAD.fullmatch(name) else 0
        if leaf.shape[fixed_from:] != weight.leaf.shape[fixed_from:]:
            raise self._misfit(name, adapter, f"it is {leaf.signature}")
        if weight.replaced_by not in (None, adapter.file) and (is_copy or name.endswith("bias")):
            warn(f"{name}: that of {adapter.file} wins over that of {weight.replaced_by}")
        if is_copy and not adapter.keeps_ties:
            weight = self._weights[name] = _Weight(weight.leaf)
        element, weight.replaced_by = weight.leaf.element, adapter.file
        weight.leaf = leaf if leaf.element == element else cast(leaf, element, name)

    def _is_in_a_layer(self, name: str) -> bool:
        layer = re.match(r".*?\.[0-9]+\.", name)
        return bool(layer and any(each.startswith(layer[0]) for each in self._stored))

    def add(self, adapter: Adapter) -> None:
        done: set[_Weight] = set()
        for name, change in adapter.low_rank.items():
            weight = self._weight(name, adapter)
            if weight in done and adapter.keeps_ties:
                continue  # It is the same change, stored under each of the tied names.
            done.add(weight)
            if not adapter.keeps_ties and weight in [self._weights[h] for h in self._tied_heads]:
                warn(
                    f"{name} is tied, so its change reaches both the embedding and the head. As "
                    "with PEFT's merge, the outputs will differ from those of the unmerged adapter."
                )
            transposed = self._is_transposed(name, adapter)
            weight.leaf, weight.folded = _plus_product(weight.leaf, change, transposed, name), True
            if change.magnitude:
                weight.leaf = _with_magnitude(weight.leaf, change.magnitude, transposed, name)
            if change.bias:
                bias = self._weight(name.removesuffix("weight") + "bias", adapter)
                bias.leaf, bias.folded = _plus_scaled(bias.leaf, change.bias, change.scale), True

    def _is_transposed(self, name: str, adapter: Adapter) -> bool:
        """Whether the weight is B times A transposed, as embeddings and GPT-2's matrices are."""
        change, shape = adapter.low_rank[name], self._weights[name].leaf.shape
        a, b = change.a, change.b
        product = (b.shape[0], *a.shape[1:])
        as_is = shape == product and not change.is_embedding
        turned = len(shape) == 2 and shape == product[::-1]
        if not (as_is or turned):
            raise self._misfit(name, adapter, f"A is {a.signature} and B is {b.signature}")
        # Of a square matrix the shape says nothing, and the flag is only that of the last module.
        is_stated = adapter.transposes or self._config.get("model_type") == "gpt2"
        return turned and (not as_is or (is_stated and not _HEAD.fullmatch(name)))

    def _weight(self, name: str, adapter: Adapter, *, as_float: bool = True) -> _Weight:
        if name not in self._weights:
            message = "the adapter changes this weight, which the base does not have"
            raise UsageError(message, file=adapter.file, path=self._path(name), hint=_OTHER_NAMES)
        weight = self._weights[name]
        if as_float and not weight.leaf.element.is_weight:
            raise quantized(self._path(name))
        return weight

    def _misfit(self, name: str, adapter: Adapter, what: str) -> UsageError:
        message = f"is {self._weights[name].leaf.signature} in the base, but in the adapter {what}"
        return UsageError(message, file=adapter.file, path=self._path(name), hint=_OTHER_MODEL)

    def _path(self, name: str) -> Path:
        if name in self._stored:
            return self._stored[name][0]
        is_flat = any("." in str(key) for path, _ in self._stored.values() for key in path)
        return Path(name) if is_flat else Path(*name.split("."))

    def finished(self) -> Folded:
        weights = self._weights
        changed = {name: w for name, w in weights.items() if w.folded or w.replaced_by}
        for name in self._tied_heads:
            if weights[name] is not weights[self._embedding]:
                changed[name] = weights[name]  # It is no longer tied, so it must be stored.
            elif name not in self._stored:
                changed.pop(name, None)
        grafts = [(self._path(name), weight.leaf) for name, weight in changed.items()]
        tree = update_ties(self._tree, surgery.graft_all(self._tree, grafts, replace=True))
        ties = [
            (path, changed[name].leaf.annotated(tie=tie))
            for name, (path, leaf) in self._stored.items()
            if (tie := leaf.facts.tie) and changed.get(str(Path.parse(tie))) is weights[name]
        ]
        return Folded(
            surgery.graft_all(tree, ties, replace=True),
            [self._path(name) for name, weight in changed.items() if weight.folded],
            [self._path(name) for name, weight in changed.items() if weight.replaced_by],
        )


def _plus_product(weight: ArrayLeaf, change: LowRank, transposed: bool, name: str) -> ArrayLeaf:
    tall = views.reshaped(change.b, change.b.shape[:2])
    flat = views.reshaped(change.a, (change.a.shape[0], -1))
    if transposed:
        tall, flat = views.transposed(flat, None), views.transposed(tall, None)
    dtype = "float64" if weight.element.bits == 64 else "float32"
    product = views.reshaped(ProductArray(tall, flat, change.scale, BY_NAME[dtype]), weight.shape)
    return ElementwiseArray(formulas.Sum(dtype), [weight, product], weight, weight.element, name)


def _plus_scaled(bias: ArrayLeaf, change: ArrayLeaf, scale: float) -> ArrayLeaf:
    terms = [as_leaf([[1.0], [scale]]), bias, views.reshaped(change, bias.shape)]
    return ElementwiseArray(formulas.Weighted("float64"), terms, bias, bias.element)


def _with_magnitude(
    weight: ArrayLeaf, magnitude: ArrayLeaf, transposed: bool, name: str
) -> ArrayLeaf:
    """DoRA gives the weights of each output the length that it has learnt."""
    shape = (1, magnitude.size) if transposed else (magnitude.size, *[1] * (weight.ndim - 1))
    norms = StatisticArray(formulas.Norms(), [weight], shape)
    lengths = views.reshaped(magnitude, shape)
    factors = ElementwiseArray(formulas.Ratio(), [lengths, norms], norms, norms.element)
    return ElementwiseArray(formulas.Scaled(), [weight, factors], weight, weight.element, name)
