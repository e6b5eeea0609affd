"""A Llama-style model folder, in the Hub's layout."""

import json

import ml_dtypes
import safetensors.numpy

from tests.support import random_array

DEPTH = 12
PROJECTIONS = {
    "self_attn": {"q_proj": (8, 8), "k_proj": (4, 8), "v_proj": (4, 8), "o_proj": (8, 8)},
    "mlp": {"gate_proj": (20, 8), "up_proj": (20, 8), "down_proj": (8, 20)},
}
NORMS = ("input_layernorm", "post_attention_layernorm")
CONFIG = {
    "model_type": "llama",
    "hidden_size": 8,
    "intermediate_size": 20,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": DEPTH,
    "vocab_size": 32,
    "tie_word_embeddings": True,
}


def save_llama(folder):
    layer = {
        f"{b}.{name}": shape for b, each in PROJECTIONS.items() for name, shape in each.items()
    }
    layer |= dict.fromkeys(NORMS, (8,))
    shapes = {f"layers.{n}.{name}": shape for n in range(DEPTH) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (32, 8), "norm": (8,)}
    weights = {
        f"model.{name}.weight": random_array(shape, ml_dtypes.bfloat16, seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text("{}")
    return folder, weights
