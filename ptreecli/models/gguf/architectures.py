"""What llama.cpp computes for each `model_type`. To add one, declare it here and in the tests."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

Tensors = Mapping[str, tuple[str, ...]]
"""Shapes, as the names of sizes, by transformers' name. `{n}` counts layers and `{e}` experts. A
name that ends in `?` may be absent. The `gguf` package knows what llama.cpp calls each."""

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TOP = {EMBEDDING: ("vocab", "width"), "model.norm.weight": ("width",), HEAD: ("vocab", "width")}
_BLOCK = {
    "input_layernorm.weight": ("width",),
    "post_attention_layernorm.weight": ("width",),
    "self_attn.o_proj.weight": ("width", "q"),
}
_QKV = {f"self_attn.{x}_proj.weight": (x, "width") for x in "qkv"}
_QKV_BIASES = {f"self_attn.{x}_proj.bias?": (x,) for x in "qkv"}
_OUTPUT_BIAS = {"self_attn.o_proj.bias?": ("width",)}
_QK_NORMS = {f"self_attn.{x}_norm.weight": ("head",) for x in "qk"}
_MLP_NORMS = {f"{x}_feedforward_layernorm.weight": ("width",) for x in ("pre", "post")}
_MLP_BIASES = {f"mlp.{x}_proj.bias?": ("ffn",) for x in ("gate", "up")}
_MLP_BIASES["mlp.down_proj.bias?"] = ("width",)
_FUSED = {
    "self_attn.qkv_proj.weight": ("qkv", "width"),
    "mlp.gate_up_proj.weight": ("gate_up", "width"),
    "mlp.down_proj.weight": ("width", "ffn"),
}


def _mlp(at: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Tensors:
    shapes = {gate: ("ffn", "width"), up: ("ffn", "width"), down: ("width", "ffn")}
    return {f"{at}.{name}.weight": shape for name, shape in shapes.items()}


def _experts(at: str, *names: str) -> Tensors:
    return {f"{at}.gate.weight": ("experts", "width"), **_mlp(at + ".experts.{e}", *names)}


def _tensors(*parts: Tensors) -> Tensors:
    layer = {name: shape for part in (_BLOCK, *parts) for name, shape in part.items()}
    return _TOP | {"model.layers.{n}." + name: shape for name, shape in layer.items()}


class Family(NamedTuple):
    name: str  # llama.cpp's
    tensors: Tensors
    defaults: Mapping[str, Any]  # Those of transformers, for what a config leaves unsaid.
    fixed: Mapping[str, Any] = {"hidden_act": "silu"}  # Settings that llama.cpp has no key for.
    keys: Mapping[str, str] = {}  # More of its keys, each with the setting that it repeats.
    ropes: tuple[str, ...] = ("default", "linear", "yarn")
    pairs_rows: bool = False  # Its rope turns neighbouring rows of q and k, not a head's halves.
    norm_offset: float = 0.0  # transformers adds this to the weights of norms as it runs.
    period: int = 0  # One layer in so many sees all tokens, and the others a window.
    wide_at: int = 0  # At this depth, attention is scaled by width over heads, not by head size.
    always_tied: bool = False
    heads_fill_width: bool = False  # It has no use for a head size.


_USUAL = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_MISTRAL = _USUAL | {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = _USUAL | {"num_key_value_heads": 32, "max_position_embeddings": 32768}
_QWEN |= {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = _USUAL | {
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA_FIXED = {"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False}
_GEMMA_KEYS = {
    "attention.sliding_window": "sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
}
_EXPERT_KEYS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}

_LLAMA = Family(
    "llama",
    _tensors(_QKV, _QKV_BIASES, _OUTPUT_BIAS, _mlp("mlp"), _MLP_BIASES),
    _USUAL | {"max_position_embeddings": 2048},
    ropes=("default", "linear", "yarn", "llama3"),
    pairs_rows=True,
)
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA._replace(defaults=_MISTRAL | {"sliding_window": 4096}),
    "mixtral": _LLAMA._replace(
        tensors=_tensors(_QKV, _experts("block_sparse_moe", "w1", "w3", "w2")),
        defaults=_MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
        keys=_EXPERT_KEYS,
    ),
    "qwen2": Family(
        "qwen2", _tensors(_QKV, _QKV_BIASES, _mlp("mlp")), _QWEN, heads_fill_width=True
    ),
    "qwen3": Family("qwen3", _tensors(_QKV, _QK_NORMS, _mlp("mlp")), _QWEN | {"head_dim": 128}),
    "qwen3_moe": Family(
        "qwen3moe",
        _tensors(_QKV, _QK_NORMS, _experts("mlp")),
        _QWEN | {"num_key_value_heads": 4, "max_window_layers": 0, "norm_topk_prob": False},
        {"hidden_act": "silu", "norm_topk_prob": True, "decoder_sparse_step": 1},
        _EXPERT_KEYS | {"expert_feed_forward_length": "moe_intermediate_size"},
    ),
    "gemma2": Family(
        "gemma2",
        _tensors(_QKV, _MLP_NORMS, _mlp("mlp")),
        _GEMMA
        | {"max_position_embeddings": 8192, "vocab_size": 256000}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        _GEMMA_FIXED,
        _GEMMA_KEYS | {"attn_logit_softcapping": "attn_logit_softcapping"},
        ropes=("default",),
        norm_offset=1.0,
        period=2,
        wide_at=46,
        always_tied=True,
    ),
    "gemma3_text": Family(
        "gemma3",
        _tensors(_QKV, _QK_NORMS, _MLP_NORMS, _mlp("mlp")),
        _GEMMA
        | {"max_position_embeddings": 131072, "vocab_size": 262208}
        | {"rope_theta": 1e6, "rope_local_base_freq": 10000.0, "final_logit_softcapping": None},
        _GEMMA_FIXED,
        _GEMMA_KEYS,
        ropes=("default", "linear"),
        norm_offset=1.0,
        period=6,
        wide_at=62,
    ),
    "phi3": Family(
        "phi3",
        _tensors(_FUSED),
        _USUAL
        | {"rms_norm_eps": 1e-5, "sliding_window": None, "partial_rotary_factor": 1.0}
        | {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        ropes=("default", "longrope"),
        heads_fill_width=True,
    ),
}
FAMILIES = {each.name: each for each in ARCHITECTURES.values()}
"""By llama.cpp's name, which is a file's `general.architecture`."""
