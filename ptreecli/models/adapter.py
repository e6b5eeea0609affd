"""Reads a PEFT adapter: which weight each of its tensors changes, and by how much."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.arrays.windows import Shape
from ptreecli.editing import arrays as views
from ptreecli.editing.arithmetic.roles import lora_factors
from ptreecli.errors import UsageError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import parsing, read_object
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import ADAPTER_CONFIG, read_config
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.tree.branches import open_node
from ptreecli.tree.paths import Path

PREFIX = "base_model.model."
_PART = re.compile(
    r"(?P<module>.+)\.lora_(?:(?P<part>A|B|magnitude_vector)(?:\.weight)?"
    r"|embedding_(?P<table>A|B)|B\.(?P<bias>bias))"
)
# PEFT's wrappers. Their names get into the file when it saves all biases or a grown embedding.
_WRAPPER = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.)")
_SPARE = re.compile(r"\.(original_module|trainable_tokens_original)\b")
_ROWS = ".trainable_tokens_delta"
# The other ways to initialise also change the base, as they do again when the adapter is loaded.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_TASK_HEADS = ("classifier", "score", "qa_outputs")  # Older configs do not list these as saved.
_VARIANTS = re.compile(
    r"(?!eva_|loftq_|megatron_|runtime_).*_config|use_(?!dora|rslora).*|alora_invocation_tokens"
    r"|layer_replication"
)

Parts = dict[str, ArrayLeaf]  # Of one module: A, B and so on.
ShapeOf = Callable[[str], Shape | None]


class LowRank(NamedTuple):
    """A weight changes by `scale` times B times A."""

    a: ArrayLeaf
    b: ArrayLeaf
    scale: float
    is_embedding: bool
    magnitude: ArrayLeaf | None  # DoRA's.
    bias: ArrayLeaf | None
    is_stack: bool = False  # A and B have one more axis in front, that of the experts.


class Whole(NamedTuple):
    """A tensor that takes the place of the base's."""

    leaf: ArrayLeaf
    is_copy: bool  # PEFT trained a copy of its module, which is tied to nothing.


class Rows(NamedTuple):
    """Those of some tokens, which take the place of the base's."""

    tokens: Sequence[int]
    leaf: ArrayLeaf


class Adapter(NamedTuple):
    """Its tensors, by the names of the weights that they change."""

    file: str
    config: Mapping[str, Any]
    low_rank: Mapping[str, LowRank]
    whole: Mapping[str, Whole] = {}
    rows: Mapping[str, Rows] = {}

    @property
    def names(self) -> list[str]:
        return [*self.low_rank, *self.whole, *self.rows]

    def renamed(self, rename: Callable[[str], str]) -> Adapter:
        return self._replace(
            low_rank={rename(name): each for name, each in self.low_rank.items()},
            whole={rename(name): each for name, each in self.whole.items()},
            rows={rename(name): each for name, each in self.rows.items()},
        )


def is_adapter(contents: Contents) -> bool:
    """As PEFT saves one. Other libraries keep the factors in the model's own tree."""
    top = open_node(contents.tree)
    if not top or not any(str(key).startswith("base_model") for key in top.children):
        return False
    return bool(lora_factors(path for path, _ in contents.arrays))


def read_adapter(
    checkpoint: Checkpoint, scale: float = 1.0, shape_of: ShapeOf | None = None
) -> Adapter:
    """`shape_of` knows the base's parameters, without which `target_parameters` cannot be read."""
    file, config = str(checkpoint.location), config_of(checkpoint)
    if config is None:
        hint = "Give the folder that PEFT's save_pretrained wrote."
        raise UsageError(
            f"has no {ADAPTER_CONFIG}, which says how strong it is", file=file, hint=hint
        )
    with parsing(file, ADAPTER_CONFIG):
        check_kind(config, file)
        parts: dict[str, Parts] = {}
        whole, rows = dict[str, Whole](), dict[str, Rows]()
        saved = [*(config.get("modules_to_save") or ()), *_TASK_HEADS]
        for path, leaf in sorted(checkpoint.leaves(), key=lambda x: "modules_to_save" in str(x[0])):
            name = str(path).removeprefix(PREFIX)
            found, plain = _PART.fullmatch(name), _WRAPPER.sub("", name)
            if not isinstance(leaf, ArrayLeaf) or (not found and ".lora_" in name):
                raise unknown_part(file, path)
            if found:
                part = found["part"] or found["bias"] or f"embedding_{found['table']}"
                parts.setdefault(found["module"], {})[part] = leaf
            elif plain.endswith(_ROWS):
                rows |= _rows(plain.removesuffix(_ROWS), leaf, config)
            elif not _SPARE.search(name):
                whole[plain] = Whole(leaf, any(f"{module}." in plain for module in saved))
        if not parts:
            raise UsageError("the adapter holds no lora_A or lora_B", file=file)
        changes = {}
        if config.get("target_parameters"):
            if shape_of is None:
                raise UsageError("an adapter with target_parameters needs its base", file=file)
            for name, each in _on_parameters(parts, config["target_parameters"], shape_of):
                changes[name] = low_rank(name, each, config, scale, file, shape_of(name) or ())
        changes |= {f"{m}.weight": low_rank(m, x, config, scale, file) for m, x in parts.items()}
    return Adapter(file, config, changes, whole, rows)


def unknown_part(file: str, path: Path) -> UsageError:
    return UsageError("ptree does not know this part of an adapter", file=file, path=path)


def _rows(module: str, leaf: ArrayLeaf, config: Mapping[str, Any]) -> dict[str, Rows]:
    """Nothing for a head that only repeats the rows of its embedding."""
    listed = config["trainable_token_indices"]
    by_module = listed if isinstance(listed, dict) else {"": listed}
    return {
        f"{module}.weight": Rows([*map(operator.index, tokens)], leaf)
        for end, tokens in by_module.items()
        if module.endswith(end)
    }


def _on_parameters(
    parts: dict[str, Parts], targets: Sequence[str], shape_of: ShapeOf
) -> Iterator[tuple[str, Parts]]:
    """Takes out of `parts` those that wrap a parameter. The file has only the name of its module,
    which is wrapped once for each, in the order in which it declares them."""
    for module in [name for name in parts if not name.endswith(".base_layer")]:
        names = {f"{module}.{target.rpartition('.')[2]}": 0 for target in sorted(targets)}
        names = {n: 0 for n in names if any(f".{n}".endswith(f".{each}") for each in targets)}
        ordered = sorted(filter(shape_of, names), key=lambda name: "down" in name[len(module) :])
        wrappers = [module + ".base_layer" * depth for depth in reversed(range(len(ordered)))]
        factors = [parts.pop(each, {}) for each in wrappers]
        sides = [
            {*x["A"].shape[1:], *x["B"].shape[:1]} if {"A", "B"} <= {*x} else {0} for x in factors
        ]
        for each, extents in zip(factors, sides, strict=True):
            fitting = [name for name in ordered if {*(shape_of(name) or ())[-2:]} == extents]
            ordered.remove(name := (fitting or ordered)[0])
            yield name, each


def config_of(checkpoint: Checkpoint) -> Mapping[str, Any] | None:
    """From the adapter's folder, from beside its file, or from a native copy of that folder."""
    location = checkpoint.location
    if config := read_config(checkpoint.contents, ADAPTER_CONFIG):
        return config
    file = (location.parent if location.entries() is None else location) / ADAPTER_CONFIG
    return None if file.size() is None else read_object(file)


def check_kind(config: Mapping[str, Any], file: str) -> None:
    hint = "Fold it with PEFT's merge_and_unload."
    unknown = {name: value for name, value in config.items() if value and _VARIANTS.fullmatch(name)}
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unknown = {"init_lora_weights": config["init_lora_weights"]}
    if config.get("peft_type") != "LORA":
        unknown = {"peft_type": config.get("peft_type")}
    if unknown:
        name, value = next(iter(unknown.items()))
        raise UsageError(
            f"cannot fold an adapter with {name} = {value!r:.60}", file=file, hint=hint
        )


def low_rank(
    name: str, parts: Parts, config: Mapping[str, Any], scale: float, file: str, shape: Shape = ()
) -> LowRank:
    """`shape` is that of a parameter that is wrapped by itself, such as a stack of experts."""

    def refusal(reason: str) -> UsageError:
        return UsageError(reason, file=file, path=Path.dotted(name))

    table = "embedding_" if any(part.startswith("embedding_") for part in parts) else ""
    needed = {f"{table}A", f"{table}B"}
    if config.get("use_dora"):
        needed.add("magnitude_vector")
    if wrong := needed ^ (parts.keys() - {"bias"}):
        part = min(wrong)
        raise refusal(f"lora_{part} is {'missing' if part in needed else 'not expected here'}")
    a, b = parts[f"{table}A"], parts[f"{table}B"]
    rank, count = _setting(config, "r", "rank_pattern", name), math.prod(shape[:-2])
    if (
        a.shape[:1] != (rank * count,)
        or b.shape[1:] != (rank * count, *[1] * (a.ndim - 2))
        or a.ndim < 2
        or not rank
    ):
        raise refusal(
            f"A is {a.signature} and B is {b.signature}, but its config has rank {rank!r}"
        )
    for part in parts.keys() & {"magnitude_vector", "bias"}:
        if parts[part].size != b.shape[0]:
            raise refusal(f"its {part} is {parts[part].signature}, but B is {b.signature}")
    alpha = _setting(config, "lora_alpha", "alpha_pattern", name)
    scale *= alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    if not math.isfinite(scale):
        raise refusal(f"its scale is {scale}")
    if shape[2:]:  # A lists expert after expert, and B rank after rank.
        a = views.reshaped(a, (count, rank, -1))
        b = views.transposed(views.reshaped(b, (-1, rank, count)), (2, 0, 1))
    extras = parts.get("magnitude_vector"), parts.get("bias")
    return LowRank(a, b, scale, bool(table), *extras, is_stack=bool(shape[2:]))


def is_targeted(module: str, config: Mapping[str, Any]) -> bool:
    """Whether PEFT adapts this module. Where only the base could tell, it is taken to."""

    def is_among(names: str | Sequence[str]) -> bool:
        if isinstance(names, str):
            return _matches(names, module)
        return any(f".{module}".endswith(f".{name}") for name in names)

    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if is_among(config.get("exclude_modules") or ()):
        return False
    if not targets or targets == "all-linear" or config.get("target_parameters"):
        return True
    if layers in (None, []) or isinstance(targets, str) or module in targets:
        return is_among(targets)
    numbers = map(str, layers if isinstance(layers, list) else [layers])
    return is_among(targets) and next(filter(str.isdigit, module.split(".")), "") in numbers


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, module))
    except re.error as error:
        raise ValueError(f"{pattern!r} is no regular expression ({error})") from None


def _setting(config: Mapping[str, Any], key: str, exceptions: str, module: str) -> Any:
    """The first regular expression that matches the end of the module's name decides."""
    for pattern, value in (config.get(exceptions) or {}).items():
        if _matches(rf"(.*\.)?({pattern})", module):
            return value
    return config[key]
