"""Gives the tensors of a GGUF file the names and the values that transformers has for them."""

from __future__ import annotations

import math

from ptreecli.editing import arrays as views
from ptreecli.errors import UsageError
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import CONFIG, read_config
from ptreecli.lazy.leaf import ArrayLeaf, ElementwiseArray
from ptreecli.models.consistency import by_name
from ptreecli.models.gguf.model import Model, differs
from ptreecli.models.gguf.transforms import transformed
from ptreecli.quantization.leaf import Quantized
from ptreecli.refusals import allowing, refuse
from ptreecli.tree.stored import from_names

# The shapes of the tensors do not show whether the config is right about these.
_COMPARED = ("attention.head_count", "attention.head_count_kv", "rope.freq_base")


def from_gguf(contents: Contents) -> Contents:
    """For weights that were in a GGUF file once, and now go with a config."""
    family, arrays = contents.metadata["general.architecture"], by_name(contents.tree)
    config = read_config(contents) or {}
    if "gguf" not in contents.layout and "blk.0.attn_norm.weight" not in arrays:
        # They were renamed in an earlier job, which may or may not have reordered them.
        if family in ("llama", "gemma2", "gemma3"):
            hint = "Convert from the GGUF file itself, in one step."
            differs("these weights may still have llama.cpp's order of rows, or its norms", hint)
        return contents
    with parsing(CONFIG, "config"):
        model = Model(config)
        _compare(model, contents)
        for name, names, shape, is_stacked, _ in model.tensors():
            # A recipe may have renamed it, and even have put its rows in order.
            leaf = arrays.pop(name, None) or (None if is_stacked else arrays.get(names[0]))
            if leaf is None:
                continue
            if leaf.facts.encoding:
                raise UsageError("is quantised", path=name, hint="Add `dequantize`.")
            if leaf.shape != (len(names),) * is_stacked + shape:
                message = f"is {leaf.signature}, and {CONFIG} calls for {list(shape)}"
                raise UsageError(message, path=name, hint="Mend the config with `config`.")
            if names[0] not in arrays or _is_unmoved(leaf):
                leaf = transformed(model, name, leaf, back=True)
            arrays |= zip(names, views.unstacked(leaf, 0) if is_stacked else [leaf], strict=True)
    tree = from_names({name: x for name, x in arrays.items() if not name.startswith("rope_f")})
    return contents.with_layout("gguf", None).replace(tree=tree, metadata={})


def _compare(model: Model, contents: Contents) -> None:
    family = contents.metadata["general.architecture"]
    if family != model.architecture.name or model.is_multimodal:
        message = f"the weights are of a {family!r} text model, and {CONFIG} is for another"
        raise UsageError(message, hint="Name the right model with `config_from`.")
    with allowing("gguf-differs"):  # Nothing will run in llama.cpp.
        keys = model.keys() | model.rope()[0]
    for key in _COMPARED:
        if not math.isclose(
            stated := contents.metadata.get(f"{family}.{key}", keys[key]), keys[key], rel_tol=1e-6
        ):
            message = f"the GGUF file's {key} is {stated}, and the config's {keys[key]}"
            refuse("stale-config", message, hint="Name the right model with `config_from`.")


def _is_unmoved(leaf: ArrayLeaf) -> bool:
    is_in_place = isinstance(leaf, ElementwiseArray | Quantized) or not leaf.inputs
    return is_in_place and all(map(_is_unmoved, leaf.inputs))
