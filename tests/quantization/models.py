"""Tiny models whose layers the usual blocks divide."""

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

SIZES = {"vocab_size": 40, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "num_hidden_layers": 2, "head_dim": 64}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


def tiny(kind="llama", seed=0, **options):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def compressed_llama(path, scheme):
    """Quantised and saved by compressed-tensors. Returns the weights that it reads back."""
    model = tiny()
    settings = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, settings, show_progress=False)
    for layer in filter(lambda each: hasattr(each, "weight_scale"), model.modules()):
        weight, args, overall = layer.weight.data, layer.quantization_scheme.weights, None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = overall = generate_gparam(*weight.aminmax())
        groups = weight.reshape(*layer.weight_scale.shape, -1)
        layer.weight_scale.data, zero = calculate_qparams(*groups.aminmax(dim=-1), args, overall)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(path)
    compressor.update_config(path)
    compressor.decompress_model(model)
    return {n: x.bfloat16() for n, x in model.state_dict().items() if n.endswith(".weight")}
