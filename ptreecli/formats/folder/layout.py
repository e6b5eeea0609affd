"""Where the arrays of a tree go in a model folder, so that its loader finds them."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.errors import UsageError
from ptreecli.formats.common import flat
from ptreecli.formats.companions import CARRIED
from ptreecli.formats.contents import Contents, Follower, passed_over
from ptreecli.formats.folder import names
from ptreecli.formats.folder.config import (
    ADAPTER_CONFIG,
    CONFIG,
    HOME,
    MODULES,
    PIPELINE_INDEXES,
    UNFIT,
    WEIGHTS_KEY,
    config_if_sound,
    model_files,
    read_config,
    with_config,
)
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.ties import update_ties
from ptreecli.tree.nodes import Names
from ptreecli.tree.paths import Path, natural_key

Shard = Mapping[str, tuple[Path, ArrayLeaf]]


class Model(NamedTuple):
    """A tree that one loader reads: all of a model, or one component of a pipeline."""

    folder: str  # Empty for the root.
    name: str  # Of its weights, as `Weights.name`.
    tree: Any

    def key(self, file: str) -> str:
        return posixpath.join(self.folder, file)


class Files(NamedTuple):
    """The weight files of one model, by their keys in the output."""

    shards: dict[str, Shard]
    index_file: str | None = None


def recorded_names(contents: Contents) -> dict[str, str]:
    """What the weights in each folder are called. It may come from a file, so it is checked."""
    pairs = contents.layout.get(HOME, {}).items()
    return {folder: name for folder, name in pairs if isinstance(name, str) and "/" not in name}


def with_names(contents: Contents, by_folder: Mapping[str, str]) -> Contents:
    return contents.with_layout(HOME, dict(by_folder))


def models_in(contents: Contents) -> list[Model]:
    tree, recorded = contents.tree, recorded_names(contents)
    folders = {key.partition("/")[0] for key in contents.files if "/" in key} | recorded.keys()
    is_listed = contents.files.keys() & {MODULES, *PIPELINE_INDEXES}
    has_components = "" not in recorded and (recorded or is_listed)
    trees = {"": tree}
    if has_components and isinstance(tree, dict) and tree and tree.keys() <= folders:
        trees = {folder: update_ties(tree, part) for folder, part in tree.items()}
    elif "" in recorded and isinstance(tree, dict) and (modules := sorted(tree.keys() & recorded)):
        rest = {key: part for key, part in tree.items() if key not in modules}
        trees = {"": Names(rest)} if rest else {}
        trees |= {folder: update_ties(tree, tree[folder]) for folder in modules}
    return [Model(f, recorded.get(f) or _usual_name(f, contents), t) for f, t in trees.items()]


def _usual_name(folder: str, contents: Contents) -> str:
    config = config_if_sound(contents, posixpath.join(folder, CONFIG))
    if config is None:
        is_adapter = posixpath.join(folder, ADAPTER_CONFIG) in contents.files
        return names.ADAPTER if is_adapter else names.MODEL
    for weights in names.weights_among([posixpath.basename(str(config.get(WEIGHTS_KEY)))]):
        return weights.name
    return names.DIFFUSERS if "_diffusers_version" in config else names.MODEL


class ModelFiles(Follower):
    def below(self, contents: Contents, root: Path) -> Contents:
        """A component of a pipeline is a model folder by itself."""
        folder = str(root.keys[0]) if root else None
        if not folder or folder not in recorded_names(contents) or not contents.original:
            return contents
        outside = [key for key in contents.files if not key.startswith(f"{folder}/")]
        part = contents.without_files(outside, "outside the subtree")
        files = {key.removeprefix(f"{folder}/"): file for key, file in part.files.items()}
        part = with_names(part.replace(files=files), {"": recorded_names(contents)[folder]})
        why = contents.layout.get(UNFIT, {}).get(f"{folder}/{CONFIG}")
        part = part.with_layout(UNFIT, why and {CONFIG: why})
        whole = part.replace(tree=contents.original.tree[folder], original=None)
        return part.replace(original=whole, is_part=len(root) > 1)

    def joined(self, contents: Contents, inputs: Sequence[Contents]) -> Contents:
        reason = f"the merge takes such files from {inputs[0].sources[0]} alone"
        left_out = list(contents.left_out)
        asked = {k: f for each in inputs[::-1] for k, f in each.files.items() if f.home == CARRIED}
        for each in inputs[1:]:
            lost = [k for k, f in model_files(each).items() if not f.is_same(contents.files.get(k))]
            left_out += passed_over(each, lost, reason)
        return contents.replace(files={**asked, **contents.files}, left_out=left_out)


def naming_its_weights(contents: Contents, suffix: str, max_shard_size: int | None) -> Contents:
    """A config that names its file of weights must name the one that is written."""
    for model in models_in(contents):
        config = config_if_sound(contents, key := model.key(CONFIG))
        if not config or WEIGHTS_KEY not in config:
            continue
        if suffix == names.SAFETENSORS:
            files = plan_files(model, contents, suffix, max_shard_size)
            config[WEIGHTS_KEY] = posixpath.basename(files.index_file or next(iter(files.shards)))
        else:
            del config[WEIGHTS_KEY]  # It can name only safetensors.
            contents = with_names(contents, recorded_names(contents) | {model.folder: names.MODEL})
        contents = with_config(contents, config, key)
    return contents


def plan_files(model: Model, contents: Contents, suffix: str, max_shard_size: int | None) -> Files:
    if not model.folder and "" not in recorded_names(contents):
        for index in contents.files.keys() & PIPELINE_INDEXES:
            message = "a pipeline keeps each array in a component, and this tree has other names"
            hint = f"Write a single file, or leave out {index} with `drop`."
            raise UsageError(message, hint=hint)
    named = flat.flat_names(contents.with_tree(model.tree), "a model folder")
    shards = split(named, max_shard_size)
    if shards[1:] and not _loads_shards(model, contents):
        shards = [named]
    files, index_name = names.file_names(model.name, suffix, len(shards))
    keys = map(model.key, files)
    return Files(dict(zip(keys, shards, strict=True)), index_name and model.key(index_name))


def _loads_shards(model: Model, contents: Contents) -> bool:
    """Whether its loader reads shards. PEFT and sentence-transformers' own modules do not."""
    if model.folder and MODULES in contents.files:
        return "model_type" in (read_config(contents, model.key(CONFIG)) or ())
    return names.split_variant(model.name)[0] != names.ADAPTER


def packed_size(leaf: ArrayLeaf) -> int:
    return leaf.size * leaf.element.bits // 8


def split(named: Shard, most: int | None) -> list[Shard]:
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
