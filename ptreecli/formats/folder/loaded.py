"""The files that loaders read beside a model's weights. Only these come along with a model: its
folder may also hold tokens, keys and training data, and outputs get uploaded."""

from __future__ import annotations

import functools
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ptreecli.errors import DamageError, FormatError
from ptreecli.formats.common.documents import read_json
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.folder.config import ADAPTER_CONFIG, MODULES, PIPELINE_INDEXES
from ptreecli.formats.folder.names import ADAPTER, weights_among
from ptreecli.storage.store import Location
from ptreecli.units import MiB

_NAMES = {
    "config": r"""
        (config(\.[0-9.]+|_sentence_transformers)? | params | modules | (modular_)?model_index
        | (generation|adapter|scheduler|guider|modular|open_clip|router|lstm|cnn|wordembedding
           |decision|sentence_[a-z-]+|hf_quant|quant|quantize|quantization)_config
        | idf | quanto_qmap | speaker_embeddings_path)\.json""",
    "weights": r"(spk_dict|sparse_linear|colbert_linear)\.pt | mm_projector\.bin",
    "tokenizer": r"""
        (tokenizer(\.[0-9.]+)? | (whitespace|phrase)?tokenizer_config | special_tokens_map
        | added_tokens | (entity_|target_)?vocab(-src|-tgt)? | tekken | normalizer | emoji
        | byte_maps | word_shape | word_pronunciation | chat_template)\.json
        | (vocab|merges|dict)\.txt | (chat|decision)_template\.jinja | bpe\.codes
        | (tokenizer|tiktoken|spiece|spm|spm_char|sentencepiece(\.bpe)?)\.model(\.v[0-9m]+)?
        | (source|target)\.spm | prophetnet\.tokenizer""",
    "processor": r"""
        ((video_)?preprocessor_config | (processor|audio_tokenizer|mel)_config | alphabet)\.json""",
    "card": r"""
        \.gitattributes | (?i:(readme | notice | copying | use_policy
        | (model_)?licen[cs]e([-_](model|code|apache|mit))?)(\.md|\.txt)?)""",
}
_PATHS = {
    "tokenizer": r"additional_chat_templates/[^/]+\.jinja",
    "processor": r"""
        language_model/(attrs\.json | unigrams\.txt | [^/]+\.(arpa|binary|bin))
        | speaker_embeddings/.+_prompt\.npy""",
    "code": r".+\.py",
}
_KINDS = [
    *[(kind, re.compile(rf"(.*/)?({names})", re.X)) for kind, names in _NAMES.items()],
    *[(kind, re.compile(rf"(.*/)?({paths})", re.X)) for kind, paths in _PATHS.items()],
]
_OWN_FOLDER = re.compile(  # Where a processor keeps a second tokenizer, and the like.
    r"[a-z_]+_(tokenizer|processor|extractor)|additional_chat_templates|language_model"
    r"|speaker_embeddings(/.*)?"
)
_NAMING_CODE = ("config", "tokenizer", "processor")
_IMPORT = re.compile(r"^\s*(?:from\s+\.([\w.]+)|from\s+\.\s+import\s+\(?([\w,\s]+))", re.M)
_VOCABULARY = re.compile(r"""["'](?:vocab|merges|spm|tokenizer)_file["']\s*:\s*["']([\w.-]+)["']""")


def kind_of(key: str) -> str | None:
    """What a companion is: "config", "tokenizer", "processor", "weights", "code" or "card"."""
    return next((kind for kind, pattern in _KINDS if pattern.fullmatch(key)), None)


class Loaded:
    """Tells whether a loader of this folder reads a file. Configs are read only if need be."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def __contains__(self, key: str) -> bool:
        folder, name = posixpath.split(key)
        if kind_of(key) not in (None, "code"):
            return not folder or bool(_OWN_FOLDER.fullmatch(folder)) or self._is_part(folder)
        for weights in weights_among([name]):
            is_adapter = weights.stem == ADAPTER and self._probe.holds(ADAPTER_CONFIG)
            return weights.is_standard and (self._is_part(folder) if folder else is_adapter)
        return key in self._code

    def _is_part(self, folder: str) -> bool:
        """A component of a pipeline, a module of sentence-transformers, or a further adapter."""
        if folder in self._parts or posixpath.dirname(folder) in self._parts:
            return True
        is_adapter = self._probe.holds(ADAPTER_CONFIG) and "/" not in folder
        return is_adapter and bool((self._probe.location / folder / ADAPTER_CONFIG).span())

    @functools.cached_property
    def _parts(self) -> set[str]:
        found = set[str]()
        for name in self._probe.files & {MODULES, *PIPELINE_INDEXES}:
            listed = _json(self._probe.location / name)
            if isinstance(listed, dict):
                found.update(key for key, value in listed.items() if isinstance(value, list))
            elif isinstance(listed, list):
                found.update(str(each.get("path")) for each in listed if isinstance(each, dict))
        for name in {"router_config.json"} & self._probe.files:
            found.update(_texts(_json(self._probe.location / name)))
        return found & self._probe.folders

    @functools.cached_property
    def _code(self) -> set[str]:
        """The modules that the configs name, those that they import, and their vocabularies.
        They are read as text, and never run."""
        root, pending = self._probe.location, ["custom_generate/generate.py", "pipeline.py"]
        if not (
            self._probe.files_named(".py")
            or self._parts
            or "custom_generate" in self._probe.folders
        ):
            return set()
        for name in self._probe.files:
            if name.endswith(".json") and kind_of(name) in _NAMING_CODE and "vocab" not in name:
                listed = None if name == "tokenizer.json" else _json(root / name)
                pending += _modules_named(listed, is_list=name in (MODULES, *PIPELINE_INDEXES))
        found = set[str]()
        while pending:
            key = pending.pop()
            if key in found or not re.fullmatch(r"\w[\w-]*(/\w[\w-]*)*\.[\w.]+", key):
                continue
            if span := (root / key).span():
                found.add(key)
                text = span.read().decode(errors="replace") if span.length < 4 * MiB else ""
                beside = _used_by(text) if key.endswith(".py") else ()
                pending += [posixpath.join(posixpath.dirname(key), name) for name in beside]
        return found


def _modules_named(config: Any, *, is_list: bool) -> Iterator[str]:
    """`auto_map` has `module.Class`, and a pipeline's index `[module, Class]`."""
    if is_list and isinstance(config, dict):
        pairs = [(k, v[0]) for k, v in config.items() if isinstance(v, list) and v]
        yield from (f"{module}.py" if k[:1] == "_" else f"{k}/{module}.py" for k, module in pairs)
    elif isinstance(config, dict):
        for key, value in config.items():
            if key in ("auto_map", "custom_pipelines"):
                yield from _modules_named(_texts(value), is_list=True)
            elif isinstance(value, dict):
                yield from _modules_named(value, is_list=False)
    elif is_list:
        yield from (text.rpartition(".")[0].replace(".", "/") + ".py" for text in _texts(config))


def _used_by(source: str) -> Iterator[str]:
    for module, several in _IMPORT.findall(source):
        names = [module] if module else several.replace(",", " ").split()
        yield from (
            f"{name.replace('.', '/')}{end}.py" for name in names for end in ("", "/__init__")
        )
    yield from _VOCABULARY.findall(source)


def _texts(value: Any) -> list[str]:
    members = value.values() if isinstance(value, dict) else value if type(value) is list else ()
    return [value] if isinstance(value, str) else [t for each in members for t in _texts(each)]


def _json(file: Location) -> Any:
    with suppress(DamageError, FormatError):  # `validate` reports it.
        return read_json(file)
