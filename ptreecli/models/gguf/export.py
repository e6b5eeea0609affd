"""Makes of a transformers model the tree and the metadata that a GGUF file holds."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ptreecli.arrays.deferred import np
from ptreecli.editing import arrays as views
from ptreecli.errors import UsageError, blaming
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import CONFIG, QUANTIZATION_KEY, model_files, read_config
from ptreecli.formats.gguf.blocks import block_type
from ptreecli.formats.gguf.header import type_of
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.ties import are_equal
from ptreecli.models.gguf import tokenizer
from ptreecli.models.gguf.architectures import EMBEDDING, HEAD
from ptreecli.models.gguf.mix import in_their_types
from ptreecli.models.gguf.model import GgufModel, differs
from ptreecli.models.gguf.transforms import transformed
from ptreecli.models.refit import refit
from ptreecli.refusals import refuse
from ptreecli.tree.paths import Path, listing
from ptreecli.tree.stored import from_names

_ABSORBED = re.compile(
    r"(generation_|tokenizer_)?config\.json|(tokenizer|vocab|added_tokens|special_tokens_map)\.json"
    r"|tokenizer\.model|merges\.txt|(additional_)?chat_template.*"
)
_DESCRIPTIVE = ("general.", "tokenizer.chat_template")  # Keys that say nothing of the tensors.
_FUSED_EXPERTS = re.compile(r"(model\.layers\.[0-9]+)\.mlp\.(experts\.(gate_up|down)_proj)")


def as_gguf(contents: Contents, settings: Sequence[str], mix: str | None) -> Contents:
    """`settings` are `KEY=VALUE`, for the config or for GGUF's own keys."""
    others = [path.quoted() for path, x in contents.leaves if not isinstance(x, ArrayLeaf)]
    contents = contents.leaving_out(others, "GGUF holds only arrays")
    if "gguf" in contents.layout:
        is_restated = any(not text.startswith(_DESCRIPTIVE) for text in settings)
        if _shapes(contents) != _shapes(contents.unedited) and not is_restated:
            message = "the tensors are no longer those that the file's keys describe"
            refuse("stale-config", message, hint="Set the keys that change, with `config`.")
        contents = _with_keys(contents, _parsed(settings, contents.metadata))
        if mix is None and not any(leaf.inputs for _, leaf in contents.arrays):
            return contents
    else:
        own = [text for text in settings if text.startswith(("general.", "tokenizer."))]
        contents = refit(contents, [text for text in settings if text not in own])
        chosen = _parsed(own, {})
        contents = _with_keys(_translated(contents, chosen), chosen)
    return in_their_types(contents, mix)


def _shapes(contents: Contents) -> dict[str, object]:
    kinds = [(str(path), leaf.shape, block_type(leaf)) for path, leaf in contents.arrays]
    return {name: kind.logical_shape(shape) if kind else shape for name, shape, kind in kinds}


def _parsed(settings: Sequence[str], present: Mapping[str, Any]) -> dict[str, Any]:
    chosen = {}
    for key, equals, text in (each.partition("=") for each in settings):
        if not equals or "." not in key:
            raise UsageError(f"`config` {key} is not a GGUF key and its value, as general.name=x")
        is_text = isinstance(present.get(key), str) or key.endswith(("name", "version", "template"))
        chosen[key] = None if not text else text if is_text else _literal(text)
    return chosen


def _literal(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _with_keys(contents: Contents, chosen: Mapping[str, Any]) -> Contents:
    """A key keeps its type, and None removes it."""
    for key, value in chosen.items():
        if isinstance(contents.metadata.get(key), bool) and not isinstance(value, bool | None):
            raise UsageError(f"`config`: {key} takes true or false, not {value!r}")
    merged = {**contents.metadata, **chosen}
    return contents.replace(metadata={k: v for k, v in merged.items() if v is not None})


def _translated(contents: Contents, chosen: Mapping[str, Any]) -> Contents:
    config = read_config(contents)
    if config is None:
        hint = "Name the model's folder with `config_from`. Fold an adapter into its base first."
        raise UsageError(f"GGUF describes a whole model, and there is no {CONFIG}", hint=hint)
    if config.get(QUANTIZATION_KEY):
        raise UsageError("GGUF has no such quantised weights", hint="Add `dequantize`.")
    with parsing(CONFIG, "config"):
        model = GgufModel(config)
        model.check()
        name, arrays = model.family.name, _stored_names(model, contents.named)
        tensors, (rope, factors) = _tensors(model, arrays), model.rope()
        keys = {f"{name}.{key}": value for key, value in (model.keys() | rope).items()}
        tensors |= {key: as_leaf(np.array(each, np.float32)) for key, each in factors.items()}
    if model.is_multimodal:
        seeing = [n for n in arrays if re.match(r"(model\.)?(vision_tower|multi_modal_proj)", n)]
        contents = contents.leaving_out(
            ["the vision tower"][: len(seeing)], "GGUF gets the text model"
        )
        arrays = {n: leaf for n, leaf in arrays.items() if n not in seeing}
    if unknown := [Path.dotted(n) for n in arrays if not n.endswith("rotary_emb.inv_freq")]:
        differs(f"llama.cpp's {name} has no {listing(unknown, 3)}", "Leave them out with `drop`.")
    known = model.config | {key: value for key, value in config.items() if key.endswith("token_id")}
    words = tokenizer.Tokenizer(contents, known, chosen)
    keys |= words.keys()
    # llama.cpp goes by the name: if that says Phi-3, added tokens swallow the spaces after them.
    title = contents.sources[0].name if contents.sources else name
    title = re.sub(r"(?i)(phi)-?3", r"\1 3", title) + " (Phi-3)" * words.strips_like_phi3
    general = {"general.architecture": name, "general.type": "model", "general.name": title}
    metadata = general | {"general.file_type": 0, "general.quantization_version": 2} | keys
    lost = [*contents.attachments, *["the metadata"] * bool(contents.metadata.keys() - {"format"})]
    contents = contents.leaving_out(lost, "no room in this output")
    contents = contents.leaving_out(words.beyond, "the model has no row for this token")
    absorbed = {key for key in model_files(contents) if _ABSORBED.fullmatch(key)}
    return contents.replace(
        tree=from_names(tensors),
        metadata=metadata,
        files={key: file for key, file in contents.files.items() if key not in absorbed},
        layout={"gguf": {"types": {key: type_of(value) for key, value in metadata.items()}}},
        original=None,
    )


def _stored_names(model: GgufModel, arrays: Mapping[str, ArrayLeaf]) -> dict[str, ArrayLeaf]:
    """As `save_pretrained` names a text model's arrays, which it does not do in memory."""
    prefix = r"^(model\.(?=language_model))?language_model\.(model\.|(?=lm_head))?"
    stored = {}
    for name, leaf in arrays.items():
        if (bare := re.sub(prefix, "", name)) != name:
            name = bare if bare == HEAD else f"model.{bare}"
        stored[name] = leaf
    experts = [pattern for pattern in model.family.tensors if "{e}" in pattern]
    for match in [*filter(None, map(_FUSED_EXPERTS.fullmatch, stored))] if experts else ():
        n, fused = match[1].rpartition(".")[2], stored.pop(match.string)
        patterns = experts[:2] if match[3] == "gate_up" else experts[2:]
        for pattern, part in zip(patterns, views.split(fused, len(patterns), 1, None), strict=True):
            stored |= {pattern.format(n=n, e=e): x for e, x in enumerate(views.unstacked(part, 0))}
        if router := stored.pop(f"{match[1]}.mlp.gate.weight", None):
            stored[experts[0].format(n=n, e=0).partition("experts")[0] + "gate.weight"] = router
    return stored


def _tensors(model: GgufModel, arrays: dict[str, ArrayLeaf]) -> dict[str, ArrayLeaf]:
    """Those that it finds are taken out of `arrays`."""
    is_tied, tensors = model.config["tie_word_embeddings"], {}
    if (
        is_tied
        and HEAD in arrays
        and are_equal(arrays.setdefault(EMBEDDING, arrays[HEAD]), arrays[HEAD])
    ):
        del arrays[HEAD]
    for name, names, shape, is_stacked, is_optional in model.tensors():
        if names[0] not in arrays and (is_optional or (is_tied and names == [HEAD])):
            continue
        for each in names:
            _check(each, arrays.get(each), shape)
        parts = [arrays.pop(each) for each in names]
        with blaming(Path.dotted(names[0])):
            leaf = views.stacked(parts, 0) if is_stacked else parts[0]
        tensors[name] = transformed(model, name, leaf, back=False)
    return tensors


def _check(name: str, leaf: ArrayLeaf | None, shape: tuple[int, ...]) -> None:
    if leaf is None or leaf.shape != shape:
        found = "missing" if leaf is None else leaf.signature
        hint = "Mend the names with `rename`, or the config with `config`."
        raise UsageError(
            f"is {found}, and {CONFIG} calls for {list(shape)}", path=Path.dotted(name), hint=hint
        )
    if leaf.element.tag not in ("f64", "f32", "f16", "bf16"):
        raise UsageError(
            f"is {leaf.element}, not plain floats", path=Path.dotted(name), hint="Add `dequantize`."
        )
