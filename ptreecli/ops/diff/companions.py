"""How two models differ in their configs, tokenizers and templates, and two datasets in their
attributes. Each file is compared by what it says, and not by its bytes."""

from __future__ import annotations

import difflib
import hashlib
import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ptreecli.formats.companions import Companion
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import model_files
from ptreecli.formats.folder.loaded import kind_of
from ptreecli.formats.zarr.attributes import fields_of
from ptreecli.lazy.ties import are_equal
from ptreecli.limits import MAX_HEADER_BYTES, check_limit
from ptreecli.tree.paths import Path

_TEMPLATE, _GGUF = "chat_template.jinja", "metadata"
_OF_ITS_MAKING = re.compile(  # Keys that only record a version or a path.
    r"_?_?(\w+_)?version(__)?|\w*name_or_path|\w+_file|_commit_hash|_from_model_config|is_local"
    r"|local_files_only|transformers_weights"
)
_VOCABULARIES = re.compile(r"(\w+_)?vocab(-\w+)?\.json|added_tokens\.json")
_OLDER_FORMS = re.compile(r"vocab\.|merges|added_tokens|special_tokens|normalizer|.*\.model")

Entries = dict[tuple[str, str], Any]
"""What a file says, by the kind of entry ("key", "token", "line" or "file") and its name."""


class FileChange(NamedTuple):
    """The two sides are JSON or a line of text, and None where one has nothing."""

    file: str  # For an attribute, the path of its array or group.
    kind: str
    name: str
    first: str | None
    second: str | None


def described(contents: Contents) -> dict[str, Entries]:
    """The files that decide what a model computes. A template counts alike wherever it lies."""
    found = {_GGUF: _of_gguf(contents.metadata)} if "gguf" in contents.layout else {}
    for key, file in sorted(model_files(contents).items(), reverse=True):
        if kind_of(key) in ("config", "tokenizer", "processor"):
            found[key] = _entries(key, file)
    for key, entries in list(found.items()):
        if isinstance(template := entries.get(("key", "chat_template")), str):
            del entries["key", "chat_template"]
            beside = posixpath.join(posixpath.dirname(key), _TEMPLATE)
            found.setdefault(beside, {("line", ""): template})
    return {key: entries for key, entries in found.items() if entries or kind_of(key) == "config"}


def _of_gguf(metadata: Mapping[str, Any]) -> Entries:
    """Its keys are its config and its tokenizer, but for those that only name or credit it."""
    entries: Entries = {}
    for key, value in metadata.items():
        is_long = isinstance(value, list) and len(value) > 200
        if key == "tokenizer.ggml.tokens" and isinstance(value, list):
            entries |= {("token", str(token)): n for n, token in enumerate(value)}
        elif key == "tokenizer.chat_template":
            entries["line", ""] = str(value)
        elif key == "general.architecture" or not key.startswith(("general.", "quantize.")):
            entries["key", key] = _summed(value, "values") if is_long else value
    return entries


def digests(contents: Contents) -> dict[str, str]:
    """For a lock file."""
    return {
        key: _sha256(_text(sorted(x.items())).encode()) for key, x in described(contents).items()
    }


def comparable(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """If both sides have any: all but the older forms of a `tokenizer.json` that both have, since
    transformers now saves a tokenizer without them."""
    both = first.keys() & second.keys()

    def is_spare(key: str) -> bool:
        folder, name = posixpath.split(key)
        return bool(_OLDER_FORMS.match(name)) and posixpath.join(folder, "tokenizer.json") in both

    are_alike = first and second and (_GGUF in first) == (_GGUF in second)
    keys = {*first, *second} if are_alike else ()
    return sorted(key for key in keys if key in both or not is_spare(key))


def file_changes(first: Contents, second: Contents) -> tuple[list[FileChange], list[str]]:
    """Also the files that were compared."""
    if not all(model_files(each) or "gguf" in each.layout for each in (first, second)):
        return [], []
    one, other = described(first), described(second)
    keys, changes = comparable(one, other), list[FileChange]()
    for key in keys:
        sides = [side.get(key, {}) for side in (one, other)]
        if not all(sides) and kind_of(key) != "config" and not key.endswith(".jinja"):
            sides = [{("file", "present"): True} if side else {} for side in sides]
        changes += _changes(key, *sides)
    for key in sorted(filter(_holds_weights, first.files.keys() & second.files.keys())):
        keys.append(key)
        ours, theirs = first.files[key].data, second.files[key].data
        if not are_equal(ours, theirs):
            changes.append(FileChange(key, "file", "weights", str(ours.origin), str(theirs.origin)))
    return changes, keys


def _holds_weights(key: str) -> bool:
    """Loaders read these too: an adapter beside its model, say, or a projector."""
    return kind_of(key) == "weights" or posixpath.basename(key).startswith("adapter_model.")


def attributes(contents: Contents) -> dict[str, dict[str, Any]]:
    """Those of zarr groups and arrays, with their dimension names, by path."""
    found = {Path.of(keys).quoted(): dict(each) for keys, each in contents.attributes.items()}
    for path, leaf in contents.arrays:
        if leaf.facts.attributes or leaf.facts.dimension_names:
            fields = fields_of(leaf)
            found[path.quoted()] = fields.pop("attributes", {}) | fields
            found[path.quoted()].pop("fill_value", None)
    return found


def attribute_changes(
    first: Mapping[str, Any], second: Mapping[str, Any], *trees: Contents
) -> list[FileChange]:
    """Of the nodes that all `trees` have. A format without attributes says nothing of them."""
    paths = {*first, *second} if first and second else set()
    for tree in trees if paths else ():
        paths &= {Path.of(p.keys[:n]).quoted() for p, _ in tree.leaves for n in range(len(p) + 1)}
    sides = [
        {p: {("attribute", k): x for k, x in s.get(p, {}).items()} for p in paths}
        for s in (first, second)
    ]
    return [each for path in sorted(paths) for each in _changes(path, *[s[path] for s in sides])]


def _changes(file: str, first: Entries, second: Entries) -> Iterator[FileChange]:
    for entry in first | second:
        if first.get(entry) == second.get(entry) and (entry in first) == (entry in second):
            continue
        if entry[0] == "line":
            yield from _lines(file, *[side.get(entry, "").split("\n") for side in (first, second)])
            continue
        one, other = (_text(side[entry]) if entry in side else None for side in (first, second))
        if one != other:  # NaN is not equal to itself.
            yield FileChange(file, *entry, one, other)


def _lines(file: str, first: list[str], second: list[str]) -> Iterator[FileChange]:
    first, second = ([] if lines == [""] else lines for lines in (first, second))
    for tag, a, a_end, b, b_end in difflib.SequenceMatcher(None, first, second).get_opcodes():
        for n in range(max(a_end - a, b_end - b)) if tag != "equal" else ():
            old, new = (
                x[at + n] if at + n < end else None
                for x, at, end in ((first, a, a_end), (second, b, b_end))
            )
            yield FileChange(file, "line", str((a if new is None else b) + n + 1), old, new)


def _entries(key: str, file: Companion) -> Entries:
    name = posixpath.basename(key)
    check_limit("the size of this file", file.data.size, MAX_HEADER_BYTES, file.data.origin or key)
    data = file.read()
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        if name.endswith(".jinja"):
            return {("line", ""): data.decode()}
        if name == "vocab.txt":
            return {("token", token): n for n, token in enumerate(data.decode().splitlines())}
        if _VOCABULARIES.fullmatch(name):
            return {("token", token): number for token, number in json.loads(data).items()}
        if name.endswith(".json"):
            document = json.loads(data)
            tokens = _take_tokens(document) if name == "tokenizer.json" else {}
            return dict(_keys(document, "")) | tokens
    return {("file", "SHA-256"): _sha256(data)}


def _take_tokens(tokenizer: Any) -> Entries:
    model = tokenizer.get("model", {})
    vocabulary = model.pop("vocab", {})
    if isinstance(vocabulary, list):  # Each token with its score.
        vocabulary = {token: [number, score] for number, (token, score) in enumerate(vocabulary)}
    if merges := [x if isinstance(x, str) else " ".join(x) for x in model.pop("merges", ())]:
        model["merges"] = _summed(merges, "merges")
    for token in tokenizer.pop("added_tokens", ()):
        flags = [name for name, is_set in token.items() if is_set is True]
        vocabulary[token["content"]] = [token["id"], *sorted(flags)]
    return {("token", token): number for token, number in vocabulary.items()}


def _keys(value: Any, path: str) -> Iterator[tuple[tuple[str, str], Any]]:
    if isinstance(value, list) and not path:  # As in `modules.json`.
        value = {str(n): each for n, each in enumerate(value)}
    if not isinstance(value, dict):
        yield ("key", path), value
        return
    for key, inner in value.items():
        is_setting = key == "version" and "quant" in path  # AWQ's names its packing.
        if is_setting or not _OF_ITS_MAKING.fullmatch(key):
            yield from _keys(
                inner, f"{path}.{'dtype' if key == 'torch_dtype' else key}".lstrip(".")
            )


def _text(value: Any) -> str:
    return (
        json.dumps(value, sort_keys=True, ensure_ascii=False)
        .encode(errors="backslashreplace")
        .decode()
    )


def _summed(values: list[Any], what: str) -> str:
    return f"{len(values):,} {what}, SHA-256 {_sha256(_text(values).encode())}"


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
