"""Gives the tensors of a GGUF file the names and the values that transformers has for them."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence

from ptreecli.editing import arrays as views
from ptreecli.errors import UsageError
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import CONFIG, read_config
from ptreecli.lazy.leaf import ArrayLeaf, ElementwiseArray
from ptreecli.lazy.raw import RawArray
from ptreecli.models.gguf.architectures import ARCHITECTURES, EMBEDDING
from ptreecli.models.gguf.model import GgufModel, differs
from ptreecli.models.gguf.transforms import transformed
from ptreecli.models.settings import apply_setting
from ptreecli.models.tokenizer import Tokenizer
from ptreecli.quantization.leaf import Quantized
from ptreecli.refusals import allowing, refuse
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import from_names

# The shapes of the tensors do not show whether the config is right about these.
_COMPARED = (
    *("block_count", "expert_used_count", "rope.freq_base", "rope.scaling.factor"),
    *("attention.head_count", "attention.head_count_kv", "attention.layer_norm_rms_epsilon"),
)
_ROPE_FACTORS = "rope_f"  # The names of these tensors start so. A config states them.
_PADDING = re.compile(r"\[PAD[0-9]+\]|<dummy[0-9]+>")
_HINT = "Name the model that the file was made from with `config_from`, or correct its `config`."


def from_gguf(contents: Contents, settings: Sequence[str]) -> Contents:
    """For weights that were in a GGUF file once, and now go with a config."""
    had_config = "general.architecture" in contents.unedited.metadata
    if had_config and "gguf" not in contents.layout:
        return contents
    family, arrays = contents.metadata["general.architecture"], dict(contents.named)
    config = read_config(functools.reduce(apply_setting, settings, contents)) or {}
    known = ARCHITECTURES.get(str(config.get("model_type")))
    if known is None or known.name != family:
        message = f"ptree has no way from GGUF's {family!r} to {config.get('model_type')!r}"
        differs(message, _HINT, file=CONFIG)
        return contents
    is_rearranged = known.pairs_rows or known.norm_offset
    if is_rearranged and EMBEDDING in arrays and not _is_from_file(contents, arrays[EMBEDDING]):
        message = "these weights were renamed, and may still have llama.cpp's rows or norms"
        differs(message, "Convert from the GGUF file itself, in one step.")
        return contents
    with parsing(CONFIG, "config"):
        model = GgufModel(config)
        for name, names, shape, is_stacked, _ in model.tensors():
            # A recipe may have renamed it, and even have put its rows in order.
            leaf = arrays.pop(name, None) or (None if is_stacked else arrays.get(names[0]))
            if leaf is None:
                continue
            if leaf.facts.encoding:
                raise UsageError("is quantised", path=Path.dotted(name), hint="Add `dequantize`.")
            if leaf.shape != (len(names),) * is_stacked + shape:
                message = f"is {leaf.signature}, and {CONFIG} calls for {list(shape)}"
                raise UsageError(message, path=Path.dotted(name), hint=_HINT)
            if names[0] not in arrays or _is_unmoved(leaf):
                leaf = transformed(model, name, leaf, back=True)
            arrays |= zip(names, views.unstacked(leaf, 0) if is_stacked else [leaf], strict=True)
        _compare(model, contents)
        _compare_tokens(contents)
    tree = from_names({name: x for name, x in arrays.items() if not name.startswith(_ROPE_FACTORS)})
    return contents.with_layout("gguf", None).replace(tree=tree, metadata={})


def _compare(model: GgufModel, contents: Contents) -> None:
    with allowing("gguf-differs"):  # Nothing will run in llama.cpp.
        rope, factors = model.rope()
        keys = {"rope.scaling.factor": 1} | model.keys() | rope
    for key in filter(keys.__contains__, _COMPARED):
        unsaid = 1 if key == "rope.scaling.factor" else keys[key]
        stated = contents.metadata.get(f"{model.family.name}.{key}", unsaid) or unsaid
        if not math.isclose(stated, keys[key], rel_tol=1e-6):
            message = f"the GGUF file's {key} is {stated}, and the config's {keys[key]}"
            refuse("stale-config", message, hint=_HINT)
    for name in sorted(contents.named.keys() - factors.keys()):
        if name.startswith(_ROPE_FACTORS):
            refuse("stale-config", f"the config's rope is not scaled by {name}", hint=_HINT)


def _compare_tokens(contents: Contents) -> None:
    """llama.cpp's converter makes up names for spare rows, and spells some tokens with spaces."""
    tokenizer = Tokenizer(contents)
    texts = {id: text for text, id in tokenizer.ids.items()}
    for id, token in enumerate(contents.metadata.get("tokenizer.ggml.tokens", ())):
        if id in texts:
            is_same = token.replace("▁", " ") == texts[id].replace("▁", " ")
        else:
            is_same = not tokenizer.pieces or bool(_PADDING.fullmatch(token))
        if not is_same:
            message = (
                f"the GGUF file's token {id} is {token!r}, and the tokenizer's {texts.get(id)!r}"
            )
            hint = "Name a folder that has the file's own tokenizer with `config_from`."
            refuse("other-tokenizer", message, hint=hint, file=contents.sources[0])


def _is_from_file(contents: Contents, leaf: ArrayLeaf) -> bool:
    """Whether it is read from a GGUF file, so that all that was done to it is known."""
    return "gguf" in contents.layout and all(isinstance(x, RawArray) for x in leaf.sources())


def _is_unmoved(leaf: ArrayLeaf) -> bool:
    is_in_place = isinstance(leaf, ElementwiseArray | Quantized) or not leaf.inputs
    return is_in_place and all(map(_is_unmoved, leaf.inputs))
