"""Reads a PEFT adapter: which weight each of its tensors changes, and by how much."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ptreecli.errors import UsageError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import parsing, read_object
from ptreecli.formats.folder.config import ADAPTER_CONFIG, read_config
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import leaves

PREFIX = "base_model.model."
_PART = re.compile(
    r"(?P<module>.+)\.lora_(?:(?P<part>A|B|magnitude_vector)(?:\.weight)?"
    r"|embedding_(?P<table>A|B)|B\.(?P<bias>bias))"
)
# The other ways to initialise also change the base, as they do again when the adapter is loaded.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_TASK_HEADS = ("classifier", "score", "qa_outputs")  # Older configs do not list these as saved.
_VARIANTS = re.compile(
    r"(?!eva_|loftq_|megatron_|runtime_).*_config|use_(?!dora|rslora).*|alora_invocation_tokens"
    r"|layer_replication|target_parameters|trainable_token_indices"
)


class LowRank(NamedTuple):
    """A module's weight changes by `scale` times B times A."""

    a: ArrayLeaf
    b: ArrayLeaf
    scale: float
    is_embedding: bool
    magnitude: ArrayLeaf | None  # DoRA's.
    bias: ArrayLeaf | None


class Whole(NamedTuple):
    """A tensor that takes the place of the base's."""

    leaf: ArrayLeaf
    is_copy: bool  # PEFT trained a copy of its module, which is tied to nothing.


class Adapter(NamedTuple):
    """Its tensors, by the names of the weights that they change."""

    file: str
    low_rank: Mapping[str, LowRank]
    whole: Mapping[str, Whole]
    transposes: bool  # `fan_in_fan_out`
    keeps_ties: bool  # `ensure_weight_tying`

    def renamed(self, rename: Callable[[str], str]) -> Adapter:
        return self._replace(
            low_rank={rename(name): each for name, each in self.low_rank.items()},
            whole={rename(name): each for name, each in self.whole.items()},
        )


def read_adapter(checkpoint: Checkpoint, scale: float = 1.0) -> Adapter:
    file = str(checkpoint.location)
    config = _config_of(checkpoint)
    with parsing(file, ADAPTER_CONFIG):
        _check_kind(config, file)
        parts: dict[str, dict[str, ArrayLeaf]] = {}
        whole, saved = {}, [*(config.get("modules_to_save") or ()), *_TASK_HEADS]
        for path, leaf in leaves(checkpoint.tree):
            name = str(path).removeprefix(PREFIX)
            found = _PART.fullmatch(name)
            if not isinstance(leaf, ArrayLeaf) or (not found and ".lora_" in name):
                raise UsageError(
                    "ptree does not know this part of an adapter", file=file, path=path
                )
            if found:
                part = found["part"] or found["bias"] or f"embedding_{found['table']}"
                parts.setdefault(found["module"], {})[part] = leaf
            else:
                is_copy = any(f"{module}." in name for module in saved)
                whole[name.replace(".base_layer.", ".")] = Whole(leaf, is_copy)
        if not parts:
            raise UsageError("the adapter holds no lora_A or lora_B", file=file)
        changes = {
            f"{m}.weight": _low_rank(m, each, config, scale, file) for m, each in parts.items()
        }
    flags = [bool(config.get(key)) for key in ("fan_in_fan_out", "ensure_weight_tying")]
    return Adapter(file, changes, whole, *flags)


def _config_of(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """From the adapter's folder, from beside its file, or from a native copy of that folder."""
    location = checkpoint.location
    if config := read_config(checkpoint.contents, ADAPTER_CONFIG):
        return config
    file = (location.parent if location.entries() is None else location) / ADAPTER_CONFIG
    if file.size() is None:
        hint = "Give the folder that PEFT's save_pretrained wrote."
        raise UsageError(
            f"has no {ADAPTER_CONFIG}, which says how strong it is", file=location, hint=hint
        )
    return read_object(file)


def _check_kind(config: Mapping[str, Any], file: str) -> None:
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


def _low_rank(
    name: str, parts: Mapping[str, ArrayLeaf], config: Mapping[str, Any], scale: float, file: str
) -> LowRank:
    def refusal(reason: str) -> UsageError:
        return UsageError(reason, file=file, path=Path(*(PREFIX + name).split(".")))

    table = "embedding_" if any(part.startswith("embedding_") for part in parts) else ""
    needed = {f"{table}A", f"{table}B"}
    if config.get("use_dora"):
        needed.add("magnitude_vector")
    if wrong := needed ^ (parts.keys() - {"bias"}):
        part = min(wrong)
        raise refusal(f"lora_{part} is {'missing' if part in needed else 'not expected here'}")
    a, b = parts[f"{table}A"], parts[f"{table}B"]
    rank = _setting(config, "r", "rank_pattern", name)
    if (
        a.shape[:1] != (rank,)
        or b.shape[1:] != (rank, *[1] * (a.ndim - 2))
        or a.ndim < 2
        or not rank
    ):
        raise refusal(
            f"A is {a.signature} and B is {b.signature}, but {ADAPTER_CONFIG} has rank {rank!r}"
        )
    for part in parts.keys() & {"magnitude_vector", "bias"}:
        if parts[part].size != b.shape[0]:
            raise refusal(f"its {part} is {parts[part].signature}, but B is {b.signature}")
    alpha = _setting(config, "lora_alpha", "alpha_pattern", name)
    scale *= alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    if not math.isfinite(scale):
        raise refusal(f"its scale is {scale}")
    return LowRank(a, b, scale, bool(table), parts.get("magnitude_vector"), parts.get("bias"))


def _setting(config: Mapping[str, Any], key: str, exceptions: str, module: str) -> Any:
    """The first regular expression that matches the end of the module's name decides."""
    for pattern, value in (config.get(exceptions) or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        except re.error as error:
            raise ValueError(f"{exceptions} has the key {pattern!r} ({error})") from None
    return config[key]
