"""Where the arrays of a tree go in a model folder, so that its loader finds them."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple

from ptreecli.errors import DamageError, FormatError, UsageError, warn
from ptreecli.formats.checkpoint import Extras
from ptreecli.formats.common import flat
from ptreecli.formats.models import names
from ptreecli.formats.models.config import (
    ADAPTER_CONFIG,
    CONFIG,
    HOME,
    MODULES,
    PIPELINE_INDEXES,
    WEIGHTS_KEY,
    read_config,
)
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.ties import update_ties
from ptreecli.tree.paths import Path, natural_key

Named = Mapping[str, tuple[Path, ArrayLeaf]]


class Model(NamedTuple):
    """A tree that one loader reads: all of a model, or one component of a pipeline."""

    folder: str  # Empty for the root.
    name: str  # Of its weights, as `Weights.name`.
    tree: Any

    def key(self, file: str) -> str:
        return posixpath.join(self.folder, file)


class Files(NamedTuple):
    """The weight files of one model, by their keys in the output."""

    shards: dict[str, Named]
    index_file: str | None = None


def recorded_names(extras: Extras) -> dict[str, str]:
    """What the weights in each folder are called. It may come from a file, so it is checked."""
    pairs = extras.layout.get(HOME, {}).items()
    return {folder: name for folder, name in pairs if isinstance(name, str) and "/" not in name}


def with_names(extras: Extras, by_folder: Mapping[str, str]) -> Extras:
    return extras._replace(layout={**extras.layout, HOME: dict(by_folder)})


def models_in(tree: Any, extras: Extras) -> list[Model]:
    recorded = recorded_names(extras)
    folders = {key.partition("/")[0] for key in extras.files if "/" in key} | recorded.keys()
    is_listed = extras.files.keys() & {MODULES, *PIPELINE_INDEXES}
    has_components = "" not in recorded and (recorded or is_listed)
    trees = {"": tree}
    if has_components and isinstance(tree, dict) and tree and tree.keys() <= folders:
        trees = {folder: update_ties(tree, part) for folder, part in tree.items()}
    return [Model(f, recorded.get(f) or _usual_name(f, extras), t) for f, t in trees.items()]


def _usual_name(folder: str, extras: Extras) -> str:
    try:
        config = read_config(extras, posixpath.join(folder, CONFIG))
    except (DamageError, FormatError):  # It is copied as it is.
        config = {}
    if config is None:
        is_adapter = posixpath.join(folder, ADAPTER_CONFIG) in extras.files
        return names.ADAPTER if is_adapter else names.MODEL
    for weights in names.weights_among([posixpath.basename(str(config.get(WEIGHTS_KEY)))]):
        return weights.name
    return names.DIFFUSERS if "_diffusers_version" in config else names.MODEL


def component(extras: Extras, folder: str) -> Extras:
    """A pipeline's extras, cut down to one component as a model folder by itself."""
    inner = f"{folder}/"
    files = {key[len(inner) :]: file for key, file in extras.files.items() if key.startswith(inner)}
    return with_names(extras._replace(files=files), {"": recorded_names(extras)[folder]})


def plan_files(model: Model, extras: Extras, suffix: str, max_shard_size: int | None) -> Files:
    if not model.folder and "" not in recorded_names(extras):
        for index in extras.files.keys() & PIPELINE_INDEXES:
            message = "a pipeline keeps each array in a component, and this tree has other names"
            hint = f"Write a single file, or leave out {index} with `drop`."
            raise UsageError(message, hint=hint)
    named = flat.flat_names(model.tree, "a model folder")
    shards = split(named, max_shard_size)
    if shards[1:] and not _loads_shards(model, extras):
        message = f"{model.key(model.name)} is written as one file: its loader reads no shards"
        warn(message)
        shards = [named]
    files, index_name = names.file_names(model.name, suffix, len(shards))
    keys = map(model.key, files)
    return Files(dict(zip(keys, shards, strict=True)), index_name and model.key(index_name))


def _loads_shards(model: Model, extras: Extras) -> bool:
    """Whether its loader reads shards. PEFT and sentence-transformers' own modules do not."""
    if model.folder and MODULES in extras.files:
        return "model_type" in (read_config(extras, model.key(CONFIG)) or ())
    return names.split_variant(model.name)[0] != names.ADAPTER


def packed_size(leaf: ArrayLeaf) -> int:
    return leaf.size * leaf.element.bits // 8


def split(named: Named, most: int | None) -> list[Named]:
    """Shards of at most `most` bytes. A larger array gets a shard to itself."""
    if most is None:
        return [named]
    shards: list[dict[str, tuple[Path, ArrayLeaf]]] = [{}]
    size = 0
    for name, (path, leaf) in sorted(named.items(), key=lambda item: natural_key(item[1][0])):
        if shards[-1] and size + packed_size(leaf) > most:
            shards.append({})
            size = 0
        shards[-1][name] = path, leaf
        size += packed_size(leaf)
    return [*shards]
