"""`KEY=VALUE`, as users type it to edit a config."""

from __future__ import annotations

import difflib
import json
import posixpath
import re
from contextlib import suppress
from typing import Any

from ptreecli.arrays.dtypes import element_type
from ptreecli.errors import UsageError
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import (
    CONFIGS,
    DTYPE_KEYS,
    Config,
    config_if_sound,
    read_config,
    sections,
    with_config,
)
from ptreecli.formats.folder.loaded import kind_of
from ptreecli.models.keys import Keys
from ptreecli.models.tokenizer import GENERATION_CONFIG
from ptreecli.refusals import refuse

_ROPE = {"rope_parameters", "rope_scaling", "rope_theta"}
_TWINS = ("rope_theta", "partial_rotary_factor")  # Releases read these in or beside the rope's.
_OF_ANY_MODEL = re.compile("token_id|dtype|tie_word|architectures|label|use_cache")
_OF_GENERATING = re.compile(
    r"(bos|eos|pad|decoder_start)_token_id|do_sample|temperature|top_[kp]|min_p|num_beams"
    r"|(repetition|length)_penalty|(max|min)_(length|new_tokens)|no_repeat_ngram_size"
    r"|(begin_)?suppress_tokens|bad_words_ids|stop_strings|typical_p|early_stopping"
)
_OF_THE_TOKENIZER = re.compile(r"chat_template|(padding|truncation)_side|(bos|eos|pad|unk)_token")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_KINDS = {bool: "true or false", int: "a number", float: "a number"}


def apply_setting(contents: Contents, text: str) -> Contents:
    """Dots lead into a component's folder and into nested objects. `KEY=` removes the key."""
    path, equals, value = (part.strip() for part in text.partition("="))
    keys = path.split(".")
    if not equals or not all(keys):
        raise UsageError(f"`config` {text} is not of the form KEY=VALUE")
    file, keys = _file_of(contents, keys)
    if value:
        _check_home(contents, file, keys[0])
    for each in _files_with(contents, file, keys[0], is_removed=not value):
        contents = _set(contents, each, keys, value, text)
    return contents


def _check_home(contents: Contents, file: str, key: str) -> None:
    """A tokenizer and a processor read only their own files."""
    config, folder = read_config(contents, file) or {}, posixpath.dirname(file)
    if key in config or key in Keys(config).defaults or _OF_ANY_MODEL.search(key):
        return
    for other in sorted(contents.files):
        is_beside = posixpath.dirname(other) == folder and other.endswith("_config.json")
        if is_beside and (kind := kind_of(other)) in ("tokenizer", "processor"):
            is_its = kind == "tokenizer" and _OF_THE_TOKENIZER.fullmatch(key)
            if is_its or key in (config_if_sound(contents, other) or ()):
                message = f"{key} is a setting of the {kind}, which does not read this file"
                hint = f"Set it on the loaded {kind}, and save that with save_pretrained()."
                refuse("stale-config", message, hint=hint, file=file)


def _files_with(contents: Contents, file: str, key: str, *, is_removed: bool) -> list[str]:
    """`generate` reads its settings from a file of their own, if there is one."""
    other = posixpath.join(posixpath.dirname(file), GENERATION_CONFIG)
    if not (_OF_GENERATING.fullmatch(key) and other in contents.files):
        return [file]
    having = [each for each in (file, other) if key in (read_config(contents, each) or ())]
    if is_removed:
        return having or [file]
    return [file, other] if file in having or key.endswith("token_id") else [other]


def _set(contents: Contents, file: str, keys: list[str], value: str, text: str) -> Contents:
    *parents, key = keys
    config = section = read_config(contents, file) or {}
    ropes = [(each, _ROPE & each.keys()) for each in sections(config)]
    outer = None
    for parent in parents:
        if section.get(parent) is None:
            _check_new(section, parent, file)
            section[parent] = {}
        outer, section = section, section[parent]
        if not isinstance(section, dict):
            raise UsageError(f"`config` {text}: {parent} holds no keys", file=file)
    if not value and key not in section:
        raise UsageError(f"`config` {text}: there is no {key} to remove", file=file)
    synonyms = section.keys() & DTYPE_KEYS if key in DTYPE_KEYS else ()
    for each in {key, *synonyms}:
        if not value:
            del section[each]
            continue
        _check_new(section, each, file)
        section[each] = _parsed(value, each, section.get(each), file)
    twin = outer if parents[-1:] == ["rope_parameters"] else section.get("rope_parameters")
    if value and key in _TWINS and isinstance(twin, dict) and key in twin:
        twin[key] = section[key]
    for each, had in ropes:
        _keep_rope_spelling(each, had, file)
        if value and _ROPE & {*keys} and each.get("rope_scaling") and each.get("rope_parameters"):
            message = "it has rope_scaling and rope_parameters, and loaders read only one"
            hint = "Remove the first before this setting, with `config` rope_scaling=."
            refuse("stale-config", message, hint=hint, file=file)
    return with_config(contents, config, file)


def _keep_rope_spelling(section: Config, had: set[str], file: str) -> None:
    """transformers 5 has `rope_parameters` where 4 has the other two keys. Of a config with both
    it reads only some, so a setting in the other spelling is moved."""
    if "rope_parameters" not in had:
        if had and isinstance(given := section.pop("rope_parameters", None), dict):
            if "rope_theta" in given:
                section["rope_theta"] = given.pop("rope_theta")
            if given:
                section["rope_scaling"] = (section.get("rope_scaling") or {}) | given
        return
    for key in sorted(_ROPE & section.keys() - had):
        rope, value = section.get("rope_parameters"), section.pop(key)
        if not (isinstance(rope, dict) and "rope_theta" in rope):
            message = f"it has rope_parameters for each kind of layer, and no {key}"
            raise UsageError(message, file=file, hint="Set a key below rope_parameters.")
        if key == "rope_theta":
            rope[key] = value
        elif isinstance(value, dict):
            rope |= {"rope_type" if name == "type" else name: x for name, x in value.items()}
        else:
            rope["rope_type"] = "default"


def _file_of(contents: Contents, keys: list[str]) -> tuple[str, list[str]]:
    folders = [(f"{keys[0]}/", keys[1:]), ("", keys)] if keys[1:] else [("", keys)]
    for folder, rest in folders:
        present = [folder + name for name in CONFIGS if folder + name in contents.files]
        knowing = (file for file in present if rest[0] in (read_config(contents, file) or ()))
        if present:
            return next(knowing, present[0]), rest
    hint = "Supply one with `config_from`."
    raise UsageError("`config` has nothing to edit: the input has no config", hint=hint)


def _parsed(text: str, key: str, old: Any, file: str) -> Any:
    value = _PYTHON_WORDS.get(text, text)
    with suppress(ValueError):
        value = json.loads(text)
    if value is None:
        return None
    if key in DTYPE_KEYS:
        return element_type(value).name
    if isinstance(old, str) and isinstance(value, int | float):
        return text
    if isinstance(value, str) and not isinstance(old, str | None):
        kind = _KINDS.get(type(old), "JSON")
        raise UsageError(f"`config`: {key} takes {kind}, not {text!r}", file=file)
    return value


def _check_new(section: Config, key: str, file: str) -> None:
    """Loaders ignore a key that they do not know, so a typo would pass in silence."""
    known = section.keys() | Keys(section).defaults
    known |= _ROPE if _ROPE & known else set()
    near = [] if key in known else difflib.get_close_matches(key, known, 1, 0.9)
    inner = section.get("text_config")
    if key not in known and isinstance(inner, dict) and not _OF_ANY_MODEL.search(key):
        is_of_text = key in inner or f"text_config.{key}" in known or key in _ROPE
        near = [f"text_config.{key}"] if is_of_text else near
    if near and not {key[3:], near[0][3:]} <= {"_token_id"}:
        message = f"it has no {key}, and loaders would pass that over"
        refuse("stale-config", message, hint=f"Did you mean {near[0]}?", file=file)
