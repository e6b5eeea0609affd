"""The type of each tensor in a GGUF file, chosen as `llama-quantize` chooses it."""

from __future__ import annotations

import collections
import re

from ptreecli.arrays.dtypes import BY_TAG
from ptreecli.errors import UsageError
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.contents import Contents
from ptreecli.formats.gguf.blocks import BY_NAME, BlockType, block_type
from ptreecli.formats.gguf.scheme import Blocks, gguf_package
from ptreecli.lazy.leaf import ArrayLeaf, cast, uncast
from ptreecli.models.gguf.architectures import FAMILIES
from ptreecli.models.gguf.model import differs
from ptreecli.quantization.leaf import quantize
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import from_names

MIXES = {"q8_0": "Q8_0", "q4_0": "Q4_0", "q4_k_m": "Q4_K", "q5_k_m": "Q5_K", "q6_k": "Q6_K"}
_FOR_SHORT_ROWS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_WEIGHT = re.compile(r"(?:blk\.([0-9]{1,9})\.)?(.*)\.weight")


def in_their_types(contents: Contents, mix: str | None) -> Contents:
    """Without a `mix`, matrices keep their types. llama.cpp needs all else in float32."""
    arrays, metadata = dict(contents.named), dict(contents.metadata)
    if mix is not None and mix not in MIXES:
        raise UsageError(f"GGUF has no type {mix!r}", hint=f"Use one of {', '.join(MIXES)}.")
    family = metadata.get("general.architecture")
    if str(family) not in FAMILIES:
        message = f"ptree does not know which tensors of {family!r} must stay in float32"
        differs(message, "Use `llama-quantize` for this model.")
    typed, sizes = {}, collections.Counter[str]()
    for name, leaf in arrays.items():
        if leaf.facts.encoding:
            if mix:
                raise UsageError(
                    "is quantised already", path=Path.dotted(name), hint="Add `dequantize`."
                )
        elif leaf.ndim < 2 or name.endswith("ffn_gate_inp.weight"):
            leaf = _as(uncast(leaf), "f32", name)
        elif mix and (match := _WEIGHT.fullmatch(name)):
            with parsing("the GGUF file"):
                kind = _chosen(int(match[1] or 0), match[2], leaf.shape[-1], MIXES[mix], contents)
            if kind:
                codes = quantize(leaf, Blocks(kind), name).parts["codes"]
                leaf = codes.annotated(encoding=kind.encoding(codes.shape))
            else:
                leaf = _as(leaf, "f16", name)
        elif leaf.element.tag == "f64":
            leaf = _as(leaf, "f32", name)
        typed[name] = leaf
        sizes[leaf.element.tag.upper()] += leaf.size
    if mix or not any(map(block_type, typed.values())):
        most = mix.upper() if mix else max(sizes, key=sizes.__getitem__, default="")
        kinds = gguf_package().LlamaFileType
        metadata["general.file_type"] = getattr(kinds, f"MOSTLY_{most}", kinds.ALL_F32).value
    if mix:
        metadata["general.quantization_version"] = gguf_package().GGML_QUANT_VERSION
    return contents.replace(tree=from_names(typed), metadata=metadata)


def _as(leaf: ArrayLeaf, tag: str, name: str) -> ArrayLeaf:
    return leaf if leaf.element.tag == tag else cast(leaf, BY_TAG[tag], name)


def _chosen(n: int, role: str, columns: int, usual: str, contents: Contents) -> BlockType | None:
    """For a tensor of layer `n`. Those to which a model is most sensitive get more bits."""
    family = contents.metadata["general.architecture"]
    keys = "block_count", "expert_count", "attention.head_count", "attention.head_count_kv"
    depth, experts, heads, shared = (contents.metadata.get(f"{family}.{key}", 0) for key in keys)
    kind, is_medium = usual, usual in ("Q4_K", "Q5_K")
    is_favoured = not depth // 8 <= n < 7 * depth // 8 or (n - depth // 8) % 3 == 2
    if role == "output" or (role == "token_embd" and "output" not in contents.tree):
        kind = "Q8_0" if usual == "Q8_0" or columns % BY_NAME[usual].elements else "Q6_K"
    elif experts == 8 and role in ("attn_k", "attn_v"):
        kind = "Q8_0"
    elif is_medium and is_favoured and role in ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps"):
        kind = "Q6_K"
    elif usual == "Q4_K":
        is_70b = depth == 80 and heads != shared and family in ("llama", "qwen2")
        if (role == "attn_v" and is_70b) or (role == "attn_output" and experts == 8):
            kind = "Q5_K"
    choices = BY_NAME[kind], BY_NAME[_FOR_SHORT_ROWS.get(kind, kind)]
    return next((each for each in choices if not columns % each.elements), None)
