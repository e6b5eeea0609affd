"""Dequantising, against the library that defines each scheme."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ptreecli as pt
from tests.arithmetic.models import llama, loaded
from tests.support import assert_same, normal, saved

FP8 = torch.float8_e4m3fn
TINY = ("--max-memory", "8KiB")


def folder(path, tensors, **config):
    path.mkdir()
    save_file(tensors, path / "model.safetensors")
    if config:
        (path / "config.json").write_text(json.dumps(config))
    return path


def plain(ptree, source, *options):
    out = source.with_name("out.safetensors")
    ptree("convert", source, out, "--dequantize", "--force", *TINY, *options)
    return load_file(out)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def fp8_llama(path, seed=0):
    """Returns the plain weights, as transformers works them out."""
    model, tensors, wanted = llama().bfloat16(), {}, {}
    torch.manual_seed(seed)
    for name, weight in model.state_dict().items():
        tensors[name] = wanted[name] = weight
        if "_proj" in name:
            scales = torch.rand(weight.shape[0] // 8, weight.shape[1] // 4) / 100
            tensors[name], tensors[f"{name}_scale_inv"] = torch.randn(weight.shape).to(FP8), scales
            wanted[name] = Fp8Dequantize(None)._dequantize_one(
                tensors[name], scales, torch.bfloat16
            )
    settings = {"quant_method": "fp8", "weight_block_size": [8, 4], "activation_scheme": "dynamic"}
    folder(
        path,
        tensors,
        **model.config.to_dict() | {"dtype": "bfloat16"},
        quantization_config=settings,
    )
    return wanted


def test_an_fp8_model_loads_as_a_plain_one(ptree, tmp_path):
    wanted = fp8_llama(tmp_path / "in")
    ptree(
        "convert", tmp_path / "in", tmp_path / "out", "--to", "safetensors", "--dequantize", *TINY
    )
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    assert_equal(dict(loaded(type(llama()), tmp_path / "out").state_dict()), wanted)


def test_it_comes_before_a_merge(ptree, tmp_path):
    first, second = fp8_llama(tmp_path / "a"), fp8_llama(tmp_path / "b", seed=1)
    command = ("merge", tmp_path / "a", tmp_path / "b", "--average", "-o", tmp_path / "out")
    assert "--dequantize" in ptree(*command, status=2).err
    ptree(*command, "--dequantize")
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    ours = dict(loaded(type(llama()), tmp_path / "out").state_dict())
    torch.testing.assert_close(ours, mean, rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize("kind", ["float", "int"])
@pytest.mark.parametrize(
    ("grid", "weights"),
    [
        ((1,), {"strategy": "tensor"}),
        ((24, 1), {"strategy": "channel"}),
        ((24, 4), {"strategy": "group", "group_size": 10}),
        ((2, 3), {"strategy": "block", "block_structure": [16, 16]}),  # Cut short at both edges.
    ],
)
def test_compressed_tensors(ptree, tmp_path, kind, grid, weights):
    torch.manual_seed(0)
    weights = weights | {"type": kind, "num_bits": 8, "symmetric": kind == "float"}
    values = (20 * torch.randn(24, 40)).to(FP8 if kind == "float" else torch.int8)
    scales, zero = torch.rand(grid), None if kind == "float" else torch.randint(-9, 9, grid).char()
    tensors = {"a.k_proj.weight": values, "a.k_proj.weight_scale": scales, "a.norm": torch.ones(2)}
    tensors |= {"a.k_proj.input_scale": torch.ones(1), "a.k_scale": torch.ones(())}
    tensors |= {} if zero is None else {"a.k_proj.weight_zero_point": zero}
    settings = {"quant_method": "compressed-tensors", "format": f"{kind}-quantized"}
    settings["config_groups"] = {"group_0": {"weights": weights}}
    found = plain(ptree, folder(tmp_path / "in", tensors, quantization_config=settings))
    wanted = dequantize(values, scales, zero, QuantizationArgs(**weights))
    assert_equal(found, {"a.k_proj.weight": wanted, "a.norm": torch.ones(2)})


def test_a_dropped_scale_that_may_be_a_parameter_is_named(ptree, tmp_path):
    tensors = {"a.proj.weight": torch.ones(4, 4).to(FP8), "a.proj.weight_scale": torch.ones(())}
    tensors |= {"a.proj.input_scale": torch.ones(()), "a.k_scale": torch.ones(4)}
    source, out = folder(tmp_path / "in", tensors), tmp_path / "out"
    done = ptree("convert", source, out, "--to=safetensors", "--dequantize")
    assert "left out a.k_scale: " in done.err and "input_scale" not in done.err
    assert [*pt.load(out, flat=True)] == ["a.proj.weight"]


def test_mxfp4_experts_as_transformers_has_them(ptree, tmp_path):
    torch.manual_seed(0)
    blocks, scales = (
        torch.randint(256, (3, 10, 2, 16)).byte(),
        torch.randint(110, 140, (3, 10, 2)).byte(),
    )
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    source = folder(tmp_path / "in", tensors, quantization_config={"quant_method": "mxfp4"})
    wanted = convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16)
    assert_equal(plain(ptree, source, "--cast", "bf16"), {"experts.down_proj": wanted})
    assert_equal(plain(ptree, source), {"experts.down_proj": wanted.float()})


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_pytorchs_quantised_tensors(ptree, tmp_path):
    weight, scales = torch.from_numpy(normal((4, 6))), torch.tensor([0.1, 0.2, 0.3, 0.4])
    tensors = {
        "whole": torch.quantize_per_tensor(weight, 0.1, 100, torch.quint8),
        "rows": torch.quantize_per_channel(weight, scales, torch.arange(4), 0, torch.qint8),
    }
    torch.save(tensors, tmp_path / "in.pt")
    wanted = {name: tensor.dequantize() for name, tensor in tensors.items()}
    assert_equal(plain(ptree, tmp_path / "in.pt"), wanted)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gguf(ptree, tmp_path):
    writer, wanted = gguf.GGUFWriter(tmp_path / "in.gguf", "llama"), {}
    for name in ("Q4_0", "Q8_0", "Q2_K", "Q4_K", "Q6_K", "IQ4_NL", "IQ2_XS", "MXFP4"):
        kind = gguf.GGMLQuantizationType[name]
        # Below 120, no two bytes spell an infinite scale.
        blocks = np.random.default_rng(0).integers(
            0, 120, (3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8
        )
        writer.add_tensor(name, blocks, raw_dtype=kind)
        wanted[name] = torch.from_numpy(gguf.quants.dequantize(blocks, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert_equal(plain(ptree, tmp_path / "in.gguf"), wanted)


def test_the_library_dequantises_arrays_in_memory():
    values, bias = normal((4, 4)).astype(ml_dtypes.float8_e5m2), normal((4,))
    tree = {"proj": {"weight": values, "weight_scale": bias, "bias": bias}, "unscaled": values}
    wanted = {"weight": values.astype("f4") * bias[:, None], "bias": bias}
    with pytest.warns(pt.errors.PtreeWarning, match="no scale for unscaled"):
        found = pt.edits.dequantize(tree)
    assert_same(found, {"proj": wanted, "unscaled": values.astype("f4")})


WEIGHT = {"p.weight": torch.ones(24, 4).to(FP8)}


@pytest.mark.parametrize(
    ("tensors", "settings", "reason"),
    [
        (WEIGHT, {"quant_method": "awq"}, "'awq'"),
        (
            WEIGHT,
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"0": {"format": "pack-quantized"}},
            },
            "'pack-quantized'",
        ),
        (WEIGHT, {"quant_method": "fp8"}, "p.weight: is quantised, but its scale is missing"),
        (
            {"p.qweight": torch.ones(2, 2).int(), "p.scales": torch.ones(2)},
            None,
            "p.qweight: cannot dequantise GPTQ or AWQ",
        ),
        (
            {"p.weight": torch.ones(2, 1).byte(), "p.weight.absmax": torch.ones(2)},
            None,
            "bitsandbytes",
        ),
        (WEIGHT | {"p.scale_weight": torch.ones(1)}, None, "p.scale_weight: cannot dequantise"),
        (WEIGHT | {"p.weight_scale": torch.ones(2, 1)}, None, "p.weight: cannot tell how scales"),
    ],
)
def test_other_schemes_are_refused_by_name(ptree, tmp_path, tensors, settings, reason):
    source = folder(tmp_path / "in", tensors, quantization_config=settings)
    assert reason in ptree("convert", source, tmp_path / "out", "--dequantize", status=2).err
    assert not (tmp_path / "out").exists()


def test_a_plain_model_is_left_as_it_is(ptree, tmp_path):
    tree = {
        "norm": {"scale": normal((2,))},
        "ids": np.zeros((2, 2), "u1"),
        "logit_scale": normal((1,)),
    }
    outcome = ptree("convert", saved(tmp_path / "in", tree), tmp_path / "out", "--dequantize")
    assert "found nothing quantised" in outcome.err
    assert_same(pt.load(tmp_path / "out"), tree)


@pytest.mark.parametrize("option", ["--force", "--config-from"])
def test_a_quantised_models_config_follows_plain_weights(ptree, tmp_path, option):
    wanted = fp8_llama(source := tmp_path / "in")
    fp8_llama(out := tmp_path / "old", seed=1)
    options = [out, option] if option == "--force" else [tmp_path / "new", option, out]
    assert "stale" not in ptree("convert", source, *options, "--to=safetensors", "--dequantize").err
    assert "quantization_config" not in (options[0] / "config.json").read_text()
    assert_equal(dict(loaded(type(llama()), options[0]).state_dict()), wanted)


def test_quantised_weights_bring_their_settings_into_a_plain_models_folder(ptree, tmp_path):
    wanted = fp8_llama(tmp_path / "in")
    llama().bfloat16().save_pretrained(out := tmp_path / "out")
    assert "stale" not in ptree("convert", tmp_path / "in", out, "--to=safetensors", "--force").err
    config = json.loads((out / "config.json").read_text())
    assert config["quantization_config"]["weight_block_size"] == [8, 4]
    assert_equal(plain(ptree, out), wanted)


def test_scales_that_outlive_their_weights_in_a_merge_are_named(ptree, tmp_path):
    fp8_llama(tmp_path / "a")
    fp8_llama(tmp_path / "b", seed=1)
    llama().save_pretrained(tmp_path / "plain")
    merge = ("merge", "--overwrite", "--force", "-o", tmp_path / "out", tmp_path / "a")
    assert "the scales of model.layers.0" in ptree(*merge, tmp_path / "plain").err
    assert "the scales of" not in ptree(*merge, tmp_path / "b").err
    assert "the scales of" not in ptree(*merge, tmp_path / "plain", "--dequantize").err
