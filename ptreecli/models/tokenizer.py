"""A model folder's tokenizer: the row that each token has, and the files that say so."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ptreecli.formats.common.documents import parsing
from ptreecli.formats.companions import Companion
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import CONFIG, HOME, Config, read_config, sections, with_config
from ptreecli.formats.folder.loaded import kind_of

GENERATION_CONFIG = "generation_config.json"
_WHOLE, _SETTINGS, _ADDED = "tokenizer.json", "tokenizer_config.json", "added_tokens.json"
_SPECIAL = "special_tokens_map.json"
_TEMPLATE = re.compile(r"(?:additional_chat_templates/(.+)|chat_template)\.jinja$")
_DECODER = "added_tokens_decoder"
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


class Tokenizer:
    """It is false if the folder has none. Files are read only when they are asked about."""

    def __init__(self, contents: Contents, folder: str = "") -> None:
        self.contents, self._folder = contents, folder
        self.files = {
            key: file
            for key, file in contents.files.items()
            if kind_of(key) == "tokenizer"
            and posixpath.dirname(key.replace("additional_chat_templates/", "")) == folder
        }

    def __bool__(self) -> bool:
        return any("template" not in key for key in self.files)

    def __str__(self) -> str:
        return posixpath.join(*map(str, self.contents.sources[:1]), self._folder).rstrip("/")

    def _read(self, name: str) -> Config:
        return read_config(self.contents, posixpath.join(self._folder, name)) or {}

    @cached_property
    def document(self) -> Config:
        """`tokenizer.json`, or nothing."""
        return self._read(_WHOLE)

    @cached_property
    def added(self) -> dict[str, Config]:
        """The tokens that are matched as they stand, as `tokenizer.json` lists them."""
        with parsing(self, "tokenizer"):
            listed = [
                *[{"id": id, "content": text} for text, id in self._read(_ADDED).items()],
                *[{"id": int(id)} | x for id, x in self._read(_SETTINGS).get(_DECODER, {}).items()],
                *self.document.get("added_tokens", ()),
            ]
            return {each["content"]: _FLAGS | each for each in listed}

    @cached_property
    def pieces(self) -> dict[str, int]:
        """Empty if only the tokenizer's own library reads them, as with SentencePiece's file."""
        with parsing(self, "tokenizer"):
            found = self.document.get("model", {}).get("vocab") or self._read("vocab.json")
            if not found and (file := self.files.get(posixpath.join(self._folder, "vocab.txt"))):
                found = [[line.decode()] for line in file.read().splitlines()]
            if isinstance(found, list):
                return {each[0]: n for n, each in enumerate(found)}
            return found if all(type(id) is int for id in found.values()) else {}

    @cached_property
    def ids(self) -> dict[str, int]:
        ids = self.pieces | {text: each["id"] for text, each in self.added.items()}
        with parsing(self, "tokenizer"):
            if not all(type(id) is int and 0 <= id < 1 << 24 for id in ids.values()):
                raise ValueError("a token has no valid id")
        return ids

    @property
    def piece_files(self) -> dict[str, Companion]:
        """Those that know nothing of added tokens."""
        others = (_WHOLE, _SETTINGS, _ADDED, _SPECIAL)
        return {k: f for k, f in self.files.items() if not (k.endswith(others) or "template" in k)}

    @cached_property
    def templates(self) -> dict[str, str]:
        """The chat templates by name. Those in files of their own win, as in transformers."""
        with parsing(self, "chat template"):
            stated = self._read("chat_template.json") | self._read(_SETTINGS)
            listed = stated.get("chat_template") or []
            if isinstance(listed, str):
                listed = [{"name": "default", "template": listed}]
            named = {each["name"]: each["template"] for each in listed}
            for key, file in self.files.items():
                if match := _TEMPLATE.search(key):
                    named[match[1] or "default"] = file.read().decode().replace("\r\n", "\n")
            return named

    @property
    def template(self) -> str | None:
        return str(self.templates.get("default", "")).strip() or None

    def special(self, role: str) -> str | None:
        """The token that is `eos`, `bos` or `pad`."""
        token = (self._read(_SPECIAL) | self._read(_SETTINGS)).get(f"{role}_token")
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) else None

    def is_same(self, other: Tokenizer) -> bool:
        ours, theirs = self.files, other.files
        return ours.keys() == theirs.keys() and all(ours[key].is_same(theirs[key]) for key in ours)

    def has_pieces_of(self, other: Tokenizer) -> bool:
        """Whether it lacks, of the other's tokens, only some that were added."""
        if self.pieces and other.pieces:
            return other.pieces.keys() - other.added.keys() <= self.ids.keys()
        ours, theirs = self.piece_files, other.piece_files
        is_shared = any(file.is_same(theirs.get(key)) for key, file in ours.items())
        return is_shared or not (other.pieces or theirs)

    def extends(self, other: Tokenizer) -> bool:
        """Whether each token of the other is one of its own, with the same id."""
        if self.is_same(other):
            return True
        ids = (self.ids if self.pieces else other.pieces | self.ids).items()
        return self.has_pieces_of(other) and other.ids.items() <= ids

    def with_added(self, tokens: Sequence[Config]) -> Tokenizer:
        """They get the next ids, which is how loaders number them whatever the files say."""
        if not tokens:
            return self
        first, contents = max(self.ids.values()) + 1, self.contents
        tokens = [_FLAGS | each | {"id": id} for id, each in enumerate(tokens, first)]
        edited: dict[str, Any] = {}
        if self.document:
            listed = [*self.document.get("added_tokens", ()), *tokens]
            edited[_WHOLE] = self.document | {"added_tokens": listed}
        if _ADDED in self.files:
            edited[_ADDED] = self._read(_ADDED) | {each["content"]: each["id"] for each in tokens}
        if _DECODER in (settings := self._read(_SETTINGS)) or not edited:
            new = {str(x["id"]): {k: v for k, v in x.items() if k != "id"} for x in tokens}
            edited[_SETTINGS] = settings | {_DECODER: settings.get(_DECODER, {}) | new}
        files = {k: Companion.of_bytes(json.dumps(v).encode(), HOME) for k, v in edited.items()}
        return Tokenizer(contents.with_files(files))


def with_tokenizer(contents: Contents, new: Tokenizer) -> Contents:
    """Loaders mix whatever files they find, so of the old one only what agrees with it stays."""
    old, stale = Tokenizer(contents), set[str]()
    if old.is_same(new):
        return contents
    if new:
        stale = {key for key in old.files if "template" not in key}
        if old.piece_files.keys() - new.files.keys() and new.pieces == old.pieces != {}:
            stale -= old.piece_files.keys()  # transformers 5 no longer saves them; llama.cpp asks.
    if new.template:
        stale |= {key for key in old.files if "template" in key}
    return contents.with_files(new.files, stale)


def with_tokenizer_of(contents: Contents, adapter: Contents) -> Contents:
    """With the tokenizer, processor and generation config that were saved beside an adapter."""
    old, new = Tokenizer(contents), Tokenizer(adapter)
    contents = with_tokenizer(contents, new)
    brought = {
        key: file
        for key, file in adapter.files.items()
        if key == GENERATION_CONFIG or kind_of(key) == "processor"
        if not file.is_same(contents.files.get(key))
    }
    code = {key: file for key, file in adapter.files.items() if kind_of(key) == "code"}
    contents = contents.replace(files={**code, **contents.files, **brought})
    return _with_special_ids(contents, old, new) if new and not new.is_same(old) else contents


def _with_special_ids(contents: Contents, old: Tokenizer, new: Tokenizer) -> Contents:
    """PEFT saves no config, so only the tokenizer says which token now ends an answer."""
    ids = {
        f"{role}_token_id": new.ids[token]
        for role in ("bos", "eos", "pad")
        if (token := new.special(role)) in new.ids and token is not None
        if old and (token != old.special(role) or new.ids[token] != old.ids.get(token))
    }
    for name in (CONFIG, GENERATION_CONFIG) if ids else ():
        if (config := read_config(contents, name)) is None:
            continue
        for section in sections(config):
            if section is config or section is config.get("text_config"):
                before = section.get("eos_token_id")
                section.update(ids)
                if name == GENERATION_CONFIG and before is not None and "eos_token_id" in ids:
                    ends = before if isinstance(before, list) else [before]
                    end = ids["eos_token_id"]
                    section["eos_token_id"] = before if end in ends else [end, *ends]
        contents = with_config(contents, config, name)
    return contents
