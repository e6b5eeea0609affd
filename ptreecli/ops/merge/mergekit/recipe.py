"""What a file asks for."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ptreecli.arrays.dtypes import element_type
from ptreecli.errors import naming
from ptreecli.ops.merge.mergekit.document import Value, read_document

_SUMMED = {"weight": None, "normalize": False, "lambda": 1.0}
_SPARSE = _SUMMED | {"density": 1.0, "rescale": True}
METHODS: Mapping[str, Mapping[str, float | None]] = {
    "linear": {"weight": None, "normalize": True},
    "slerp": {"t": None},
    "task_arithmetic": _SUMMED,
    "ties": _SPARSE | {"normalize": True, "rescale": False},
    "dare_linear": _SPARSE,
    "dare_ties": _SPARSE,
    "model_stock": {"filter_wise": False},
    "passthrough": {"scale": 1.0},
}
"""The parameters of each, with their defaults."""
PER_MODEL = ("weight", "density", "scale")
_IDLE = ("int8_mask", "embed_slerp", "epsilon", "gamma")  # None of these methods reads them.
_PARAMETERS = (*dict.fromkeys(name for each in METHODS.values() for name in each), *_IDLE)
_KEYS = ("merge_method", "models", "slices", "modules", "base_model", "dtype", "out_dtype", "name")
_TOKENIZER_KEYS = ("tokenizer", "tokenizer_source", "chat_template")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(@\S+)?")


class ModelName(NamedTuple):
    """By where it lies, and the adapter that is folded into it."""

    place: str
    adapter: str | None = None

    def __str__(self) -> str:
        return "+".join(filter(None, self))


class Gradient(NamedTuple):
    """For the tensors whose names contain `filter`. The values are spread over the layers."""

    filter: str
    values: Sequence[float]

    def at(self, depth: float) -> float:
        index, beyond = divmod(depth * (len(self.values) - 1), 1)
        first = self.values[int(index)]
        if not beyond or isinstance(first, bool):
            return first
        return first + beyond * (self.values[int(index) + 1] - first)


Parameters = Mapping[str, Sequence[Gradient]]


class Ingredient(NamedTuple):
    model: ModelName
    layers: range | None  # None for all.
    parameters: Parameters
    where: str


class Stretch(NamedTuple):
    """One of a file's `slices`: the layers of the result that are made in one way."""

    sources: Sequence[Ingredient]
    base: ModelName | None
    parameters: Parameters
    where: str


class Token(NamedTuple):
    """Where its rows come from: `token` of `model`, or zeros. `force` is for all models, and not
    only those that lack it."""

    model: ModelName | None
    token: str | int
    force: bool
    where: str


class Tokens(NamedTuple):
    source: ModelName | str = "base"  # Or `union`.
    chosen: Mapping[str, Token | None] = {}
    multiple: int = 1


class Recipe(NamedTuple):
    method: str
    slices: Sequence[Stretch]
    base: ModelName | None
    parameters: Parameters
    dtype: str | None
    out_dtype: str | None
    tokens: Tokens
    template: Value | None


def read_recipe(file: str) -> Recipe:
    root = read_document(file)
    named = root.members(None, "merge_method")["merge_method"]
    if (method := named.text()) not in METHODS:
        raise named.error(f"{method} is not one that ptree has", f"It has {', '.join(METHODS)}.")
    top, parameters = _with_parameters(root, method, (*_KEYS, *_TOKENIZER_KEYS))
    if "modules" in top:  # So mergekit writes a model of one module into its cards.
        if top.keys() & {"models", "slices"}:
            raise top["modules"].error("cannot stand beside models or slices")
        top |= (
            top["modules"].members(["default"], "default")["default"].members(["models", "slices"])
        )
    for one, other in (("models", "slices"), ("tokenizer", "tokenizer_source")):
        if one in top and other in top:
            raise top[other].error(f"cannot stand beside {one}")
    base = _model(top["base_model"]) if "base_model" in top else None
    if "slices" in top:
        slices = [_slice(each, method, base) for each in top["slices"].items()]
    elif "models" in top:
        sources = [_source(each, method) for each in top["models"].items()]
        if base and base not in [each.model for each in sources]:
            sources.append(Ingredient(base, None, {}, top["base_model"].where))
        slices = [Stretch(sources, base, {}, top["models"].where)]
    else:
        raise root.error("has neither models nor slices")
    dtypes = _dtype(top.get("dtype")), _dtype(top.get("out_dtype"))
    return Recipe(method, slices, base, parameters, *dtypes, _tokens(top), top.get("chat_template"))


def _with_parameters(
    value: Value, method: str, keys: Sequence[str], *needed: str
) -> tuple[dict[str, Value], Parameters]:
    """A parameter that the method does not take can change nothing, wherever it stands."""
    members = value.members((*keys, "parameters"), *needed, strays=_PARAMETERS)
    taken = METHODS[method]
    for name in filter(members.__contains__, taken):
        members[name].refuse("has no effect here", "Move it under parameters, or remove it.")
    given = (
        members["parameters"].members(taken, strays=_PARAMETERS) if "parameters" in members else {}
    )
    parameters = {}
    for name in filter(given.__contains__, taken):
        if "model" in keys and name not in PER_MODEL:
            hint = "Move it to the parameters of the file or of a slice, or remove it."
            given[name].refuse("has no effect for one model", hint)
        else:
            parameters[name] = _rules(given[name], is_flag=isinstance(taken[name], bool))
    return members, parameters


def _rules(value: Value, *, is_flag: bool) -> list[Gradient]:
    def rule(members: Mapping[str, Value]) -> Gradient:
        text = members["filter"].text() if "filter" in members else "*"
        items = [each._replace(key=value.key) for each in members["value"].items()]
        return Gradient(
            "" if text == "*" else text, [x.flag() if is_flag else x.number() for x in items]
        )

    if not value.items()[0].is_mapping:
        return [rule({"value": value})]
    return [rule(each.members(("filter", "value"), "value")) for each in value.items()]


def _slice(value: Value, method: str, base: ModelName | None) -> Stretch:
    members, parameters = _with_parameters(value, method, ("sources", "base_model"), "sources")
    sources = [_source(each, method, "layer_range") for each in members["sources"].items()]
    base = _model(members["base_model"]) if "base_model" in members else base
    return Stretch(sources, base, parameters, value.where)


def _source(value: Value, method: str, *keys: str) -> Ingredient:
    members, parameters = _with_parameters(value, method, ("model", *keys), "model", *keys)
    layers = None
    if span := members.get("layer_range"):
        ends = [each.whole() for each in span.items()]
        if len(ends) != 2 or ends[0] > ends[1]:
            raise span.error("needs its first layer and the one after its last, as in [0, 32]")
        layers = range(*ends)
    return Ingredient(_model(members["model"]), layers, parameters, value.where)


def _model(value: Value) -> ModelName:
    if value.is_mapping:
        members = value.members(("model", "lora"), "model")
        return ModelName(*[_place(members[key]) for key in ("model", "lora") if key in members])
    text = value.text()
    parts = [text] if os.path.exists(text) else text.split("+", 1)
    return ModelName(*[_place(value, part) for part in parts])


def _place(value: Value, text: str | None = None) -> str:
    if text is None and value.is_mapping:
        members = value.members(("path", "revision"), "path")
        text = "@".join(members[key].text() for key in ("path", "revision") if key in members)
    text = value.text() if text is None else text
    for path in (text, os.path.join(os.path.dirname(value.file), text)):
        if text and os.path.exists(path):
            return os.path.normpath(path)
    if not _HUB_NAME.fullmatch(text):
        raise value.error(f"{text!r} is neither a path that exists nor ORG/MODEL on the Hub")
    return f"hf://{text}"


def _dtype(value: Value | None) -> str | None:
    if value is None:
        return None
    text = value.text()
    with naming(value.where):
        element = element_type({"half": "float16", "float": "float32"}.get(text, text))
    if element.kind != "float" or element.bits < 16:
        raise value.error(f"{text} cannot hold merged weights", "For fewer bits, use `quantize`.")
    return element.name


def _tokens(top: Mapping[str, Value]) -> Tokens:
    keys = ("source", "tokens", "pad_to_multiple_of")
    members = top["tokenizer"].members(keys) if "tokenizer" in top else {}
    source: ModelName | str = "union" if "tokenizer" in top else "base"
    if named := members.get("source") or top.get("tokenizer_source"):
        is_word = not named.is_mapping and named.text() in ("base", "union")
        source = named.text() if is_word else _model(named)
    chosen = members["tokens"].members(None) if "tokens" in members else {}
    multiple = members["pad_to_multiple_of"].whole() if "pad_to_multiple_of" in members else 1
    return Tokens(source, {text: _token(each) for text, each in chosen.items()}, multiple or 1)


def _token(value: Value) -> Token | None:
    members = value.members(("source", "force"))
    source, force = members.get("source"), "force" in members and members["force"].flag()
    if source is None:
        if force:
            raise value.error("is forced, but has no source")
        return None
    if not source.is_mapping or "kind" not in source.members(None):
        return Token(_model(source), value.key, force, value.where)
    members = source.members(("kind", "model", "token", "token_id"))
    if (kind := members["kind"].text()) == "zero":
        return Token(None, 0, force, value.where)
    if kind != "model_token" or "model" not in members or len(members) != 3:
        raise source.error(
            "needs the kind zero, or model_token with a model and a token or token_id"
        )
    token = members["token"].text() if "token" in members else members["token_id"].whole()
    return Token(_model(members["model"]), token, force, value.where)
