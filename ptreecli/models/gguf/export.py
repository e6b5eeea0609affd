"""Makes of a transformers model the tree and the metadata that a GGUF file holds."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ptreecli.arrays.deferred import np
from ptreecli.editing import arrays as views
from ptreecli.errors import UsageError, blaming
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import (
    ADAPTER_CONFIG,
    CONFIG,
    FOLD_OR_DROP,
    QUANTIZATION_KEY,
    adapter_beside,
    model_files,
    read_config,
)
from ptreecli.formats.gguf.header import type_of
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.ties import are_equal
from ptreecli.models.gguf.architectures import EMBEDDING, HEAD
from ptreecli.models.gguf.keys import is_key, is_retyped, parsed, with_settings
from ptreecli.models.gguf.mix import in_their_types
from ptreecli.models.gguf.model import GgufModel, differs
from ptreecli.models.gguf.tokenizer import TokenizerKeys
from ptreecli.models.gguf.transforms import transformed
from ptreecli.models.refit import refit
from ptreecli.refusals import refuse
from ptreecli.tree.paths import Path, listing
from ptreecli.tree.stored import from_names

_ABSORBED = re.compile(
    r"(generation_|tokenizer_)?config\.json|(tokenizer|vocab|added_tokens|special_tokens_map)\.json"
    r"|tokenizer\.model|merges\.txt|(additional_)?chat_template.*"
)
_FUSED_EXPERTS = re.compile(r"(model\.layers\.[0-9]+)\.mlp\.(experts\.(gate_up|down)_proj)")


def as_gguf(contents: Contents, settings: Sequence[str], mix: str | None) -> Contents:
    """`settings` are `KEY=VALUE`, for the config or for GGUF's own keys."""
    others = [path.quoted() for path, x in contents.leaves if not isinstance(x, ArrayLeaf)]
    contents = contents.leaving_out(others, "GGUF holds only arrays")
    if "gguf" in contents.layout:
        contents = with_settings(contents, settings)
        if mix is None and not is_retyped(contents):
            return contents
    else:
        own = [*filter(is_key, settings)]
        contents = refit(contents, [text for text in settings if text not in own])
        contents = with_settings(_translated(contents, parsed(own, {})), own)
    return in_their_types(contents, mix)


def _translated(contents: Contents, chosen: Mapping[str, Any]) -> Contents:
    config = read_config(contents)
    if config is None:
        hint = "Name the model's folder with `config_from`. Fold an adapter into its base first."
        raise UsageError(f"GGUF describes a whole model, and there is no {CONFIG}", hint=hint)
    if config.get(QUANTIZATION_KEY):
        raise UsageError("GGUF has no such quantised weights", hint="Add `dequantize`.")
    if adapter_beside(contents):
        message = "transformers applies this adapter, and llama.cpp would get only its base"
        refuse("adapter-beside", message, file=ADAPTER_CONFIG, hint=FOLD_OR_DROP)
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
    words = TokenizerKeys(contents, known, chosen)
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
