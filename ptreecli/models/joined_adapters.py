"""One LoRA adapter that does the weighted sum of several, by joining their ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ptreecli.arrays.dtypes import BY_TAG
from ptreecli.editing import arrays as views
from ptreecli.editing.arithmetic.methods import Method, merged_array
from ptreecli.editing.contents import joined
from ptreecli.editing.resizing import Pad
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import ADAPTER_CONFIG, CONFIG, read_config, with_config
from ptreecli.lazy.leaf import ArrayLeaf, cast
from ptreecli.lazy.ties import are_equal
from ptreecli.models.adapter import PREFIX, Adapter, LowRank, read_adapter
from ptreecli.models.vocabulary import differ
from ptreecli.refusals import refuse
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import from_names

_FOLD = "Fold each into its base with `lora`, and merge those models."
_NOT_SUMS = ("use_dora", "lora_bias", "target_parameters", "trainable_token_indices")
_ELEMENTWISE = ("IA3", "LN_TUNING", "PROMPT_TUNING", "PREFIX_TUNING")  # They merge as models do.
_RESET = ("layers_to_transform", "layers_pattern", "exclude_modules")


def is_lora(contents: Contents) -> bool:
    """Or another of PEFT's adapters whose change is a product."""
    config = None if CONFIG in contents.files else read_config(contents, ADAPTER_CONFIG)
    return config is not None and config.get("peft_type") not in _ELEMENTWISE


def join_adapters(inputs: Sequence[Checkpoint], method: Method) -> Contents | None:
    """None if they cannot be joined, and that is allowed. A base adapter is the first input."""
    shares = method.shares
    if len(inputs) > len(shares):
        shares = [1 - math.fsum(shares), *shares]
    used = [(each, share) for each, share in zip(inputs, shares, strict=True) if share]
    for reason, file in _obstacles(inputs, method):
        refuse("lora-factors", reason, file=file, hint=_FOLD)
        return None
    inputs, shares = [each for each, _ in used or [(inputs[0], 0)]], [x for _, x in used] or [0]
    adapters = [*map(read_adapter, inputs, shares)]
    changes: dict[str, list[LowRank]] = {}
    for name, change in (pair for each in adapters for pair in each.low_rank.items()):
        changes.setdefault(name.removesuffix(".weight"), []).append(change)
    # Some loaders know only one rank and one alpha, so the smaller ranks are filled with zeros.
    rank = max(sum(change.a.shape[0] for change in each) for each in changes.values())
    arrays: dict[str, ArrayLeaf | None] = {}
    for module, each in changes.items():
        names = ("embedding_A", "embedding_B") if each[0].is_embedding else ("A.weight", "B.weight")
        for name, leaf in zip(names, _factors(each, rank, module), strict=True):
            arrays[f"{module}.lora_{name}"] = leaf
    for name in dict.fromkeys(name for each in adapters for name in each.whole):
        module, _, last = name.rpartition(".")
        stored = f"{module}.base_layer.{last}" if module in changes else name
        arrays[stored] = _whole(name, adapters, shares)
    whole = {PREFIX + name: leaf for name, leaf in arrays.items() if leaf is not None}
    if len(whole) < len(arrays):
        lacking = next(name for name, leaf in arrays.items() if leaf is None)
        message = "does not fit the other adapters', or needs the base's to be merged"
        refuse("lora-factors", message, path=Path.dotted(lacking), hint=_FOLD)
        return None
    configs = [read_config(each.contents, ADAPTER_CONFIG) or {} for each in inputs]
    config = configs[0] | dict.fromkeys(configs[0].keys() & _RESET)
    config |= {"r": rank, "lora_alpha": rank, "rank_pattern": {}, "alpha_pattern": {}}
    config |= {"use_rslora": False, "target_modules": sorted(changes)}
    config["fan_in_fan_out"] = any(each.get("fan_in_fan_out") for each in configs)
    given = [with_config(each.contents, config, ADAPTER_CONFIG) for each in inputs]
    return joined(from_names(whole), given).replace(original=None)


def _obstacles(inputs: Sequence[Checkpoint], method: Method) -> Iterator[tuple[str, object]]:
    if method.name not in ("average", "task"):
        yield f"adapters merge as adapters by `average` or task, and not by {method.name}", None
    configs = [read_config(each.contents, ADAPTER_CONFIG) or {} for each in inputs]
    for each, config in zip(inputs, configs, strict=True):
        for key in filter(config.get, _NOT_SUMS):
            yield f"an adapter with {key} cannot be joined with another", each.location
        if config.get("peft_type") != "LORA":
            yield (
                f"an adapter of the type {config.get('peft_type')} cannot be joined",
                each.location,
            )
    if len({bool(config.get("ensure_weight_tying")) for config in configs}) > 1:
        yield "the adapters differ in ensure_weight_tying", None
    if differ([each.contents for each in inputs]):
        yield "the adapters have different tokenizers", None


def _factors(changes: Sequence[LowRank], rank: int, name: str) -> Sequence[ArrayLeaf | None]:
    """In float32, so that B takes its scale with no loss."""
    if len({(each.a.shape[1:], each.b.shape[0], each.is_embedding) for each in changes}) > 1:
        return None, None
    flats = [cast(each.a, BY_TAG["f32"]) for each in changes]
    talls = [
        merged_array(Method("sum", [each.scale]), Path(name), [cast(each.b, BY_TAG["f32"])])
        for each in changes
    ]
    a, b = views.concatenated(flats, 0, None), views.concatenated(talls, 1, None)
    return Pad([], [rank]).padded(a), Pad([], [None, rank]).padded(b)


def _whole(name: str, adapters: Sequence[Adapter], shares: Sequence[float]) -> ArrayLeaf | None:
    """A tensor that was trained has the mean of all; a frozen one must be the same in each."""
    found = [each.whole[name] for each in adapters if name in each.whole]
    leaves = [each.leaf for each in found]
    if not (name.endswith("bias") or any(each.is_copy for each in found)):
        return leaves[0] if all(are_equal(leaves[0], each) for each in leaves[1:]) else None
    fits = len(leaves) == len(adapters) and len({leaf.shape for leaf in leaves}) == 1
    if not fits or not math.isclose(math.fsum(shares), 1):
        return None
    is_weight = leaves[0].element.is_weight
    return merged_array(Method("sum", shares), Path(name), leaves) if is_weight else leaves[-1]
