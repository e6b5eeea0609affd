"""`KEY=VALUE`, as users type it to edit a config."""

from __future__ import annotations

import difflib
import json
from contextlib import suppress
from typing import Any

from ptreecli.arrays.dtypes import element_type
from ptreecli.errors import UsageError
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import CONFIGS, DTYPE_KEYS, Config, read_config, with_config
from ptreecli.models.keys import Keys
from ptreecli.refusals import refuse

_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_KINDS = {bool: "true or false", int: "a number", float: "a number"}


def apply_setting(contents: Contents, text: str) -> Contents:
    """Dots lead into a component's folder and into nested objects. `KEY=` removes the key."""
    path, equals, value = (part.strip() for part in text.partition("="))
    keys = path.split(".")
    if not equals or not all(keys):
        raise UsageError(f"`config` {text} is not of the form KEY=VALUE")
    file, (*parents, key) = _file_of(contents, keys)
    config = section = read_config(contents, file) or {}
    for parent in parents:
        if section.get(parent) is None:
            _check_new(section, parent, file)
            section[parent] = {}
        if not isinstance(section := section[parent], dict):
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
    return with_config(contents, config, file)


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
    near = [] if key in known else difflib.get_close_matches(key, known, 1, 0.9)
    if near and not {key[3:], near[0][3:]} <= {"_token_id"}:
        message = f"it has no {key}, and loaders would pass that over"
        refuse("stale-config", message, hint=f"Did you mean {near[0]}?", file=file)
