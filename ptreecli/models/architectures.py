"""What a model folder does not say about its tensors, for each `model_type` of transformers.

`scripts/architectures` makes the table by observing tiny models. It has one line for each type, in
which a name has `#` for a number, the path of a config key begins with `$`, and a tensor's entry
is the words that `_tensor` reads."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

_TABLE = os.path.join(os.path.dirname(__file__), "architectures.jsonl")
NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")
_IN_LAYER = re.compile(rf"\.{NUMBER.pattern}\.")
TIE = "tie_word_embeddings"
_KINDS = ("linear", "conv1d", "embedding", "conv", "experts")
_ROLES = ("tokens", "head", "router")
_LAYOUT = ("as", "expert", "part", "holds", "transposed", "opaque")


class Share(NamedTuple):
    """One of `of` equal parts along an axis, which is counted from the end."""

    number: int
    of: int
    axis: int


class Size(NamedTuple):
    """An axis of a parameter: `factor` times the values of these config keys. With no factor, it
    depends on them in some other way."""

    axis: int
    factor: int | None
    keys: tuple[str, ...]


class Tensor(NamedTuple):
    """A stored tensor, and the parameter that the loader makes of it.

    To find it in that parameter: take `[expert]`, then `part`, then swap the last two axes if it
    is `transposed`. With `holds`, the parameter is instead that share of the (swapped) tensor."""

    stored: str
    loaded: str
    kind: str | None
    """Of the parameter: the weight of a `linear` [out, in], `conv1d` [in, out], `embedding` or
    `conv` module, or the 3-D matrices of all `experts`."""
    role: str | None
    """The table of `tokens`, the `head` that gives their logits, or a `router` of experts."""
    vocabulary_axis: int | None
    tied_to: str | None
    """The loaded name whose value it takes if the config ties the embeddings."""
    stays_float32: tuple[str, ...]
    """In a model of these dtypes."""
    is_optional: bool = False
    """The loader does without it."""
    expert: int | None = None
    part: Share | None = None
    holds: Share | None = None
    transposed: bool = False
    is_opaque: bool = False
    """The loader rearranges it in some other way."""
    varies: bool = False
    """Only some layers or some configs have it."""
    switches: tuple[str, ...] = ()
    """The flags of the config that decide whether it exists, or its shape."""
    sizes: tuple[Size, ...] = ()


class Architecture:
    """One model class of one `model_type`. `others` are the sub-models of another type than usual,
    as pairs such as ("text_config", "qwen3")."""

    def __init__(self, model_type: str, name: str, others: tuple[tuple[str, str], ...]) -> None:
        self.model_type, self.name, self._others = model_type, name, others
        self.row = row = _row(model_type)
        self.tasks: Mapping[str, str] = row["tasks"]
        """The class for `base`, `causal_lm`, `sequence_classification` and so on."""
        self.prefix: str = row["classes"][name]["prefix"]
        """Where a class with a head keeps the base model."""
        self.entries = entries_of(model_type, name)
        self.layers: list[Mapping[str, Any]] = row["layers"]
        self.switches: list[str] = row["switches"]
        """Other keys than flags and sizes that the class reads as it makes its parameters."""
        self.defaults: dict[str, Any] = dict(row["defaults"])
        for key, kind in (row["parts"] | dict(others)).items():
            inner = _row(kind).get("defaults", {})
            self.defaults |= {f"{key}.{path}": value for path, value in inner.items()}
        for key, kind in others:
            self._mount(key, kind)
        self._by_loaded: dict[str, str] = {}
        for stored, entry in self.entries.items():
            for words in map(str.split, entry.split(";")):
                own = [word for word in words if word.partition("=")[0] not in _LAYOUT]
                self._by_loaded[_values(words).get("as", stored)] = " ".join(own)

    def _mount(self, key: str, kind: str) -> None:
        """Put this type's base model where the usual sub-model is."""
        root, row = self.row["classes"][self.name].get("parts", {}).get(key), _row(kind)
        if root is None:
            return
        old = [each for each in self.tensors() if each.loaded.startswith(f"{root}.")]
        ends = [(each.stored, each.loaded.removeprefix(root)) for each in old]
        places = {stored.removesuffix(end) for stored, end in ends if stored.endswith(end)}
        for each in old:
            self.entries.pop(each.stored, None)
        base = row.get("tasks", {}).get("base") or next(iter(row.get("classes", ())), None)
        for name, entry in entries_of(kind, base).items() if base else ():
            entry = under(root, entry if "as=" in entry else f"{entry} as={name}")
            for place in places or [root]:
                self.entries[f"{place}.{name}"] = entry.replace("$", f"${key}.")
        replaced = [each for each in self.layers if each["depth"][0].startswith(f"${key}.")]
        outer = {k: v for each in replaced for k, v in each["rules"].items() if v["kind"] == "tap"}
        mounted = json.loads(json.dumps(row.get("layers", [])).replace('"$', f'"${key}.'))
        for each in mounted:
            inner = root.removeprefix(f"{self.prefix}.")
            each.update(
                stacks=[f"{inner}.{n}" for n in each["stacks"]], rules=outer | each["rules"]
            )
        self.layers = [*mounted, *(each for each in self.layers if each not in replaced)]
        self.layers.sort(key=lambda each: "vision" in each["depth"][0])
        self.switches = [*self.switches, *(f"{key}.{k}" for k in row.get("switches", ()))]

    def as_class(self, name: str) -> Architecture | None:
        is_known = name in self.row["classes"]
        return _architecture(self.model_type, name, self._others) if is_known else None

    def is_tied(self, config: Mapping[str, Any]) -> bool:
        """Older configs of several models say it only of the one that writes text."""
        text = config.get("text_config") or config.get("decoder")
        inner = text.get(TIE) if isinstance(text, dict) else None
        return bool(config.get(TIE, self.defaults.get(TIE) if inner is None else inner))

    def read(self, stored: str) -> list[Tensor]:
        """What the loader makes of this name: mostly one parameter, and none if it is unknown.
        Like the loader, this also takes loaded names, and names with or without the prefix."""
        for name in (stored, f"{self.prefix}.{stored}", stored.removeprefix(f"{self.prefix}.")):
            numbers = NUMBER.findall(name)
            for known in (self.entries, self._by_loaded):
                for count in range(len(numbers), -1, -1):
                    entry = known.get(NUMBER.sub("#", name, count) if count else name)
                    if entry is not None:
                        return [_tensor(stored, name, each, numbers) for each in entry.split(";")]
        return []

    def tensor(self, stored: str) -> Tensor | None:
        return next(iter(self.read(stored)), None)

    def loaded(self, stored: Iterable[str]) -> dict[str, list[Tensor]]:
        """The stored tensors of each loaded name. Unknown names are left out."""
        found: dict[str, list[Tensor]] = {}
        for tensor in (tensor for name in stored for tensor in self.read(name)):
            found.setdefault(tensor.loaded, []).append(tensor)
        return found

    def tensors(self) -> list[Tensor]:
        """All that a model of this class may store, with `#` for the numbers of layers."""
        pairs = ((name, each) for name, entry in self.entries.items() for each in entry.split(";"))
        return [_tensor(name, name, entry, []) for name, entry in pairs]


def is_in_layer(name: str) -> bool:
    return bool(_IN_LAYER.search(name))


def architecture(config: Mapping[str, Any] | None) -> Architecture | None:
    """The class that the config names, else its type's usual one. None if the table does not have
    the type, or if the class is the model's own code."""
    model_type = (config or {}).get("model_type")
    if not (config and isinstance(model_type, str) and model_type and _row(model_type)):
        return None
    classes, named = _row(model_type)["classes"], config.get("architectures")
    name = str(named[0]) if isinstance(named, list) and named else None
    if name not in classes and "auto_map" in config:
        return None
    parts = {
        key: config[key] for key in _row(model_type)["parts"] if isinstance(config.get(key), dict)
    }
    kinds = {key: str(part["model_type"]) for key, part in parts.items() if "model_type" in part}
    others = tuple(sorted(kinds.items() - _row(model_type)["parts"].items()))
    return _architecture(model_type, name if name in classes else next(iter(classes)), others)


_architecture = functools.lru_cache(64)(Architecture)


@functools.lru_cache(64)
def _row(model_type: str) -> dict[str, Any]:
    start = f"[{json.dumps(model_type)},".encode()
    with open(_TABLE, "rb") as file:
        return next((json.loads(line)[1] for line in file if line.startswith(start)), {})


def entries_of(model_type: str, name: str) -> dict[str, str]:
    """A class is written as its difference from another, which may lie under a prefix."""
    written = _row(model_type)["classes"][name]
    *other, prefix = written.get("like", [""])
    entries = entries_of(*other) if other else {}
    if prefix:
        entries = {f"{prefix}.{stored}": under(prefix, entry) for stored, entry in entries.items()}
    merged = {**entries, **dict(_flat(written["tensors"], ""))}
    return {stored: entry for stored, entry in merged.items() if entry is not None}


def under(prefix: str, entry: str) -> str:
    return entry.replace("as=", f"as={prefix}.").replace("tie=", f"tie={prefix}.")


def _flat(tree: Mapping[str, Any], above: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{above}{key}.")
        else:
            yield (above + key).rstrip("."), value


def _values(words: list[str]) -> dict[str, str]:
    return {key: value for key, _, value in (word.partition("=") for word in words)}


def _tensor(stored: str, spelling: str, entry: str, numbers: list[str]) -> Tensor:
    said = _values(entry.split())

    def filled(name: str) -> str:
        return functools.reduce(lambda text, n: text.replace("#", n, 1), numbers, name)

    def share(word: str) -> Share | None:
        return Share(*map(int, said[word].split("/"))) if word in said else None

    def size(axis: str) -> Size:
        factor, *keys = said[axis].split("$")
        return Size(int(axis), None if factor == "?" else int(factor or 1), tuple(keys))

    halves = ("float16", "bfloat16") if "f32" in said else ("float16",) * ("f32-in-f16" in said)
    return Tensor(
        stored=stored,
        loaded=filled(said.get("as", spelling)),
        kind=next((kind for kind in _KINDS if kind in said), None),
        role=next((role for role in _ROLES if role in said), None),
        vocabulary_axis=int(said["vocab"]) if "vocab" in said else None,
        tied_to=filled(said["tie"]) if "tie" in said else None,
        stays_float32=halves,
        is_optional="optional" in said,
        varies="varies" in said,
        switches=tuple(said.get("if", "").split("$")[1:]),
        sizes=tuple(size(axis) for axis in said if axis.startswith("-")),
        expert=int(numbers[-1]) if "expert" in said and numbers else None,
        part=share("part"),
        holds=share("holds"),
        transposed="transposed" in said,
        is_opaque="opaque" in said,
    )
