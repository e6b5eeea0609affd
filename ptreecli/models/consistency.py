"""What a transformers config says about its weights, held against their names and shapes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ptreecli.formats.folder.config import Config
from ptreecli.lazy.leaf import ArrayLeaf, arrays_of
from ptreecli.units import plural

Named = Mapping[str, ArrayLeaf]
Stack = dict[int, list[str]]  # The names of the arrays in each numbered layer.

HEAD = "lm_head.weight"
_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|word_embeddings|wte|shared|tok_embeddings|embed_in|token_embedding)"
    r"\.(weight|embedding)"
)
_NUMBERED = re.compile(r"(.*?)\.([0-9]{1,9})\.")
_STACKS = ("layers", "layer", "h", "blocks", "block")
_DEPTHS = {  # Each with a word that the name of its stack must have.
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers"), ""),
    **dict.fromkeys(("decoder_layers", "num_decoder_layers"), "decoder"),
    "encoder_layers": "encoder",
}
# These share their layers or group them in stages, so that a depth counts something else.
_OTHER_DEPTHS = ("num_hidden_groups", "block_sizes", "depths", "hybrid_layer_ids")
_SPARE_ROWS = ("mllama", "mllama_text_model", "moshi")  # They embed tokens beyond the vocabulary.


def by_name(tree: Any) -> dict[str, ArrayLeaf]:
    return {str(path): leaf for path, leaf in arrays_of(tree)}


def embeddings(arrays: Named) -> dict[str, ArrayLeaf]:
    """The tables of token embeddings."""
    return {n: leaf for n, leaf in arrays.items() if leaf.ndim == 2 and _EMBEDDING.fullmatch(n)}


def is_in_layer(name: str) -> bool:
    return bool(_NUMBERED.match(name))


def stacks_of(arrays: Named) -> dict[str, Stack]:
    stacks: dict[str, Stack] = {}
    for match in filter(None, map(_NUMBERED.match, arrays)):
        stacks.setdefault(match[1], {}).setdefault(int(match[2]), []).append(match.string)
    return stacks


def stated_depths(config: Config, arrays: Named) -> Iterator[tuple[str, int, dict[str, Stack]]]:
    """Each key that counts layers, with its value and the stacks that it may speak of."""
    stacks = stacks_of(arrays)
    for key, word in () if config.keys() & _OTHER_DEPTHS else _DEPTHS.items():
        if type(depth := config.get(key)) is int:
            yield key, depth, {name: stack for name, stack in stacks.items() if word in name}


def contradictions(config: Config, arrays: Named) -> Iterator[str]:
    """Only where the names leave no doubt about what the config speaks of."""
    if "model_type" not in config:
        return
    text = config.get("text_config")
    parts = [config, text] if isinstance(text, dict) else [config]
    for part in parts:
        yield from _missing_layers(part, arrays)
    sizes = [part["vocab_size"] for part in parts if type(part.get("vocab_size")) is int]
    tables = embeddings(arrays)
    fits = any(table.shape[0] in sizes for table in tables.values())
    if sizes and tables and not fits and config["model_type"] not in _SPARE_ROWS:
        name, table = next(iter(tables.items()))
        yield f"vocab_size is {sizes[-1]}, but {name} has {plural(table.shape[0], 'row')}"


def _missing_layers(config: Config, arrays: Named) -> Iterator[str]:
    for key, depth, stacks in stated_depths(config, arrays):
        counts = {name: sum(n < depth for n in layers) for name, layers in stacks.items()}
        known = [name for name in counts if name.rpartition(".")[2] in _STACKS]
        if known and max(counts.values()) < depth:
            name = max(known, key=counts.__getitem__)
            yield f"{key} is {depth}, but {name} has only {counts[name]} of those layers"
    kinds, count = config.get("layer_types"), config.get("num_hidden_layers")
    if isinstance(kinds, list) and type(count) is int and len(kinds) != count:
        yield f"num_hidden_layers is {count}, but layer_types lists {len(kinds)}"
