"""Whether the configs of a merge's inputs make their models compute in the same way."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from typing import Any

from ptreecli.errors import DamageError, FormatError
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.beside import is_of_the_step, kind_of
from ptreecli.formats.folder.config import (
    CONFIG,
    CONFIGS,
    MODULES,
    Config,
    config_if_sound,
    read_config,
)
from ptreecli.formats.folder.layout import models_in
from ptreecli.models.keys import Keys, flattened
from ptreecli.models.tokenizer import GENERATION_CONFIG
from ptreecli.refusals import refuse

# About training, generating, storing and tokens, or settled by the merge itself.
_INERT = re.compile(
    r"(^|\.)(_|output_|auto_map|task_specific|quantiz|id2label|label2id|architectures$|num_labels)"
    r"|drop|init_|initializer|dtype|version|cache|token_id|vocab_size|tie_word|loss_coef|jitter"
    r"|pretraining_tp|name_or_path|problem_type|gradient_checkpointing|\.\d+$"
)
_OF_SAVING = re.compile(
    r"_(?!class_name).*|output_(attentions|hidden_states)|transformers_version|use_cache"
    r"|is_local|local_files_only|name_or_path"
)
_SAVED_ANEW = (*CONFIGS, GENERATION_CONFIG, "tokenizer_config.json")
_PLACE = re.compile(r"^(feature_extractor|image_processor)\.|\.(shortest_edge|height)$")
OF_THE_DEPTH = ("num_hidden_layers", "layer_types")  # Where only some layers are taken from each.
_OF_THE_OUTPUT = {  # Beside the weights' own configs, these say what their output means.
    r"[0-9]+_Pooling/config\.json": ("pooling_mode", "mean"),
    r"scheduler/scheduler_config\.json": ("prediction_type", "epsilon"),
}
_FAMILY = "general.architecture"
_ROPE = re.compile(r"rope_(scaling|parameters)\.")


def check_alike(inputs: Sequence[Contents], settings: Sequence[str]) -> None:
    """The user may choose a value with one of `settings`."""
    chosen = {_plain(text.partition("=")[0].strip() + ".") for text in settings}
    _check_gguf_keys(inputs, chosen)
    _check_meaning(inputs, chosen)
    for model in models_in(inputs[0]):
        key = model.key(CONFIG)
        configs = [(each, config) for each in inputs if (config := read_config(each, key))]
        folder = f"{model.folder}." if model.folder else ""
        for other, config in configs[1:]:
            for path, ours, theirs in differences(configs[0][1], config):
                plain = _plain(folder + path + ".")
                if not any(plain.startswith(each) or _is_rope(each, plain) for each in chosen):
                    values = f"{json.dumps(ours)} in {configs[0][0].sources[0]}"
                    message = f"{path} is {values}, and {json.dumps(theirs)} in {other.sources[0]}"
                    hint = f"Choose with `config_from` FOLDER, or `config` {folder}{path}=VALUE."
                    refuse("stale-config", message, hint=hint, file=key)


def without_repeats(inputs: Sequence[Contents]) -> list[Contents]:
    """The inputs of an arithmetic merge, less the files whose loss is no loss: the configs that say
    what the first one's do. A trainer's state goes too, and is named."""
    result: list[Contents] = []
    for each in inputs:
        same = [key for key in each.files if result and _says_the_same(inputs[0], each, key)]
        each = each.with_files({}, same)
        state = filter(is_of_the_step, each.files)
        result.append(each.without_files(state, "training cannot resume from merged weights"))
    return result


def _says_the_same(first: Contents, other: Contents, key: str) -> bool:
    name = key.rpartition("/")[2]
    is_module = MODULES in first.files and re.match(r"[1-9]|modules|.*sentence_", key)
    if name in _SAVED_ANEW and key in first.files and not is_module:
        with suppress(DamageError, FormatError):
            ours, theirs = (read_config(each, key) or {} for each in (first, other))
            keys = [k for k in ours | theirs if not _OF_SAVING.fullmatch(k)]
            changed = [k for k in keys if ours.get(k) != theirs.get(k)]
            if name == CONFIG and "model_type" in ours and "model_type" in theirs:
                is_named = any(k in ours and re.search("id2label|token_id", k) for k in changed)
                return not (is_named or any(differences(ours, theirs)))
            return not changed
    elif kind_of(key) == "processor" or (is_module and kind_of(key) == "config"):
        # Their libraries spell out more defaults with each release, and rename classes.
        ours, theirs = _settings(first, key), _settings(other, key)
        stated = [k for k in theirs if k in ours or (theirs[k] and "prompts." in k)]
        return bool(ours or is_module) and all(ours.get(k) == theirs[k] for k in stated)
    return False


def _settings(contents: Contents, key: str) -> Config:
    """Those of a processor, in any of its files, or of a module of sentence-transformers."""
    if key == MODULES:
        return {"paths": re.findall(rb'"path": *"([^"]*)"', contents.files[key].read())}
    found: Config = {}
    for each in [
        x for x in contents.files if x == key or kind_of(x) == kind_of(key) == "processor"
    ]:
        for path, value in flattened(config_if_sound(contents, each) or {}).items():
            if mode := re.fullmatch(r"pooling_mode_(\w+)_tokens?", path):
                found |= {"pooling_mode": mode[1]} if value else {}
            elif not re.search("(?<!prediction)_type$|_class$|version", path):
                found[_PLACE.sub("", path)] = value
    return found


def _check_meaning(inputs: Sequence[Contents], chosen: Container[str]) -> None:
    for pattern, (name, default) in _OF_THE_OUTPUT.items():
        for key in [key for key in inputs[0].files if re.fullmatch(pattern, key)]:
            values = {
                str(_settings(x, key).get(name, default)): x for x in inputs if key in x.files
            }
            if len(values) > 1 and f"{key.partition('/')[0]}.{name}." not in chosen:
                found = ", and ".join(f"{value} in {x.sources[0]}" for value, x in values.items())
                hint = "Choose with `config_from` FOLDER."
                refuse("stale-config", f"{name} is {found}", hint=hint, file=key)


def _check_gguf_keys(inputs: Sequence[Contents], chosen: Container[str]) -> None:
    """A GGUF file's config is its keys that start with the name of its architecture."""
    for first, other in itertools.pairwise(x for x in inputs if _FAMILY in x.metadata):
        start = f"{first.metadata[_FAMILY]}."
        keys = sorted(key for key in {*first.metadata, *other.metadata} if key.startswith(start))
        for key in [_FAMILY, *keys]:
            ours, theirs = first.metadata.get(key), other.metadata.get(key)
            is_idle = key in (f"{start}context_length", f"{start}vocab_size")
            if ours != theirs and not is_idle and _plain(f"{key}.") not in chosen:
                message = (
                    f"{key} is {ours} in {first.sources[0]}, and {theirs} in {other.sources[0]}"
                )
                refuse("stale-config", message, hint=f"Choose with `config` {key}=VALUE.")


def _is_rope(chosen: str, path: str) -> bool:
    return chosen.endswith("rope.") and path.startswith(chosen[:-1])


def _plain(path: str) -> str:
    """Releases of transformers differ in where they keep the settings of the rotation."""
    path = _ROPE.sub("rope.", path).replace("rope.rope_theta", "rope_theta")
    return re.sub(
        r"rope\.type\b", "rope.rope_type", path.replace("rope.partial_rot", "partial_rot")
    )


def differences(first: Config, second: Config) -> Iterator[tuple[str, Any, Any]]:
    """The path as `first` spells it, and both values. A key that one lacks has its default."""
    views = [Keys(first), Keys(second)]
    if not all(each.keys() & {"model_type", "_class_name"} for each in (first, second)):
        return
    spelled = {_plain(path): path for each in (second, first) for path in flattened(each)}
    ours, theirs = ({_plain(p): x for p, x in flattened(each).items()} for each in (first, second))
    known = {views[0].spelled(_plain(p)): x for p, x in flattened(views[0].defaults).items()}
    for path in sorted(spelled, key=lambda path: (path != "model_type", path)):
        above, _, key = path.rpartition(".")
        above += "." * bool(above)
        default = "default" if key == "rope_type" else known.get(path)
        pair = ours.get(path, default), theirs.get(path, default)
        # With no default, or a size that the loader works out, silence is no other value.
        is_stated = (path in ours and path in theirs) or not (default is None or _is_derived(key))
        is_read = not known or path in known or bool(re.search("rope|model_type", path))
        is_scaled = any(each.get(f"{above}rope.rope_type") == "dynamic" for each in (ours, theirs))
        is_sliding = any(each.get(f"{above}use_sliding_window", True) for each in (ours, theirs))
        is_idle = ("window" in key and not is_sliding) or ("max_position" in key and not is_scaled)
        if pair[0] != pair[1] and is_stated and is_read and not (is_idle or _INERT.search(path)):
            yield spelled[path], *pair


def _is_derived(key: str) -> bool:
    return key.endswith(("_dim", "_heads", "_layers", "_size"))
