"""Has each library quantise a tiny Llama, and records what that library reads back.

    python scripts/make_quantized_fixtures.py [bitsandbytes] [mlx] [gptq] [awq] [modelopt]

It needs bitsandbytes, mlx-lm, gptqmodel, autoawq and nvidia-modelopt, which the tests do not. Each
folder in tests/fixtures/quantized gets an `expected.json`, with the SHA-256 of each plain weight as
float32. GPTQ and AWQ are packed by their libraries from rounded weights, with no calibration.
"""

import hashlib
import importlib.metadata
import importlib.util
import json
import shutil
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures" / "quantized"
SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


def llama(dtype):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def linears(model):
    return [(name, each) for name, each in model.named_modules() if name.endswith("_proj")]


def fresh(name):
    shutil.rmtree(FIXTURES / name, ignore_errors=True)
    (FIXTURES / name).mkdir(parents=True)
    return FIXTURES / name


def record(folder, package, weights):
    digests = {
        f"{name}.weight": hashlib.sha256((np.asarray(w, np.float32) + 0).tobytes()).hexdigest()
        for name, w in weights.items()
    }
    expected = {"library": f"{package} {importlib.metadata.version(package)}", "sha256": digests}
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    for spare in ("generation_config.json", "model.safetensors.index.json"):
        (folder / spare).unlink(missing_ok=True)


def bitsandbytes(base):
    import bitsandbytes.functional as bnb

    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    nested = nf4 | {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}
    cases = {"nf4": nf4, "fp4": {"load_in_4bit": True}, "nested": nested}
    for name, options in (cases | {"int8": {"load_in_8bit": True}}).items():
        settings = transformers.BitsAndBytesConfig(**options)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            base, quantization_config=settings, device_map="cpu"
        )
        model.save_pretrained(folder := fresh(f"bnb_{name}"))
        weights = {
            module: bnb.int8_vectorwise_dequant(each.weight.data, each.weight.SCB)
            if name == "int8"
            else bnb.dequantize_4bit(each.weight.data, each.weight.quant_state)
            for module, each in linears(model)
        }
        record(folder, "bitsandbytes", {n: w.bfloat16().float() for n, w in weights.items()})


def mlx(base):
    import mlx.core as mx
    from mlx_lm import utils

    def mixed(path, module):
        bits = {"q_proj": 2, "k_proj": 3, "v_proj": 5, "o_proj": 6, "up_proj": 8}
        return {"group_size": 32, "bits": bits[n]} if (n := path.split(".")[-1]) in bits else True

    for mode in ("affine", "mxfp4", "mxfp8", "nvfp4"):
        choose = mixed if mode == "affine" else None
        model, config = utils.load_model(base)
        model, config = utils.quantize_model(
            model, config, None, None, mode, quant_predicate=choose
        )
        utils.save_model(folder := fresh(f"mlx_{mode}"), model)
        utils.save_config(config, folder / "config.json")
        names = [name for name, each in model.named_modules() if hasattr(each, "scales")]
        plain = dict(utils.dequantize_model(model).named_modules())
        record(folder, "mlx", {name: plain[name].weight.astype(mx.float32) for name in names})


def ranges(weight, groups, bits):
    """A scale and a zero for each group of each row, and the weight rounded to them."""
    parts = torch.stack([weight[:, groups == n] for n in range(groups.max() + 1)], 1).float()
    low, high = parts.amin(-1), parts.amax(-1)
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    weight.copy_((codes - zeros[:, groups]) * scales[:, groups])
    return scales, zeros


def save_packed(name, model, packed, settings):
    tensors = {n: x for n, x in model.model.state_dict(prefix="model.").items() if "_proj" not in n}
    for module, each in packed.items():
        tensors |= {n: x.contiguous() for n, x in each.state_dict(prefix=f"{module}.").items()}
    save_file(tensors, (folder := fresh(name)) / "model.safetensors", {"format": "pt"})
    model.config.quantization_config = settings
    model.config.save_pretrained(folder)
    return folder


def gptq(base):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import FORMAT, QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for bits, format, by_activations in [
        (4, "gptq", True),
        (3, "gptq", False),
        (8, "gptq_v2", False),
        (2, "gptq", False),
    ]:
        model, packed, weights = llama(torch.float16).float(), {}, {}
        options = {"bits": bits, "group_size": 32, "sym": False, "desc_act": by_activations}
        settings = QuantizeConfig(**options, format=FORMAT(format))
        for name, each in linears(model):
            groups = (torch.randperm(64) if by_activations else torch.arange(64)).int() // 32
            scales, zeros = ranges(each.weight.data, groups, bits)
            packed[name] = TorchLinear(**options, in_features=64, out_features=each.out_features)
            packed[name].pack_original(each, scales, zeros, groups)
            packed[name].post_init()
            weights[name] = packed[name].dequantize_weight().T.half().contiguous()
            if format == "gptq":
                convert_gptq_v2_to_v1_format_module(packed[name], settings)
        model.config.dtype = "float16"
        stated = {key: value for key, value in settings.to_dict().items() if key != "meta"}
        folder = save_packed(f"gptq_{bits}bit", model.half(), packed, stated)
        (folder / "quantize_config.json").write_text(json.dumps(stated, indent=2))
        record(folder, "gptqmodel", weights)


def awq(base):
    # The package's own start imports models that today's transformers no longer has.
    sys.modules["awq"] = package = types.ModuleType("awq")
    package.__path__ = [str(importlib.metadata.distribution("autoawq").locate_file("awq"))]
    from awq.modules.linear.gemm import WQLinear_GEMM, dequantize_gemm

    model, packed, weights = llama(torch.float16), {}, {}
    for name, each in linears(model):
        scales, zeros = ranges(each.weight.data, torch.arange(64) // 32, 4)
        packed[name] = x = WQLinear_GEMM.from_linear(each, 4, 32, False, scales.T, zeros.T)
        weights[name] = dequantize_gemm(x.qweight, x.qzeros, x.scales, 4, 32).T.contiguous()
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    record(save_packed("awq", model, packed, settings | {"zero_point": True}), "autoawq", weights)


def modelopt(base):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    cases = {"fp8": mtq.FP8_DEFAULT_CFG, "nvfp4": mtq.NVFP4_DEFAULT_CFG}
    for name, settings in (cases | {"smoothquant": mtq.INT8_SMOOTHQUANT_CFG}).items():
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        mtq.quantize(model, settings, lambda model: model(torch.arange(32)[None]))
        export_hf_checkpoint(model, export_dir=(folder := fresh(f"modelopt_{name}")))
        stored, weights = load_file(folder / "model.safetensors"), {}
        for module, each in linears(llama(torch.bfloat16)) if name in cases else ():
            codes, scale = stored[f"{module}.weight"], stored[f"{module}.weight_scale"]
            more = {"double_scale": stored.get(f"{module}.weight_scale_2"), "block_sizes": {-1: 16}}
            kind, more = (NVFP4QTensor, more) if name == "nvfp4" else (FP8QTensor, {})
            plain = kind(each.weight.shape, torch.float32, codes).dequantize(scale=scale, **more)
            weights[module] = plain.bfloat16().float()
        record(folder, "nvidia-modelopt", weights)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        llama(torch.bfloat16).save_pretrained(scratch)
        for make in (bitsandbytes, mlx, gptq, awq, modelopt):
            if make.__name__ in sys.argv or not sys.argv[1:]:
                make(Path(scratch))
