"""Dequantising, against the library that defines each scheme."""

import functools
import hashlib
import json
import os
import warnings
from contextlib import suppress
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import peft
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from hypothesis import given, strategies as st
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ptreecli as pt
from tests.arithmetic.models import llama, loaded
from tests.quantization.models import compressed_llama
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


def test_a_parameter_that_is_named_like_a_scale_stays(ptree, tmp_path):
    tensors = {"a.proj.weight": torch.ones(4, 4).to(FP8), "a.proj.weight_scale": torch.ones(())}
    tensors |= {"a.proj.input_scale": torch.ones(()), "a.k_scale": torch.ones(4)}
    assert {*plain(ptree, folder(tmp_path / "in", tensors))} == {"a.proj.weight", "a.k_scale"}


def stored(name):
    return Path(__file__).parent.parent / "fixtures" / "quantized" / name


@pytest.mark.parametrize("name", sorted({*os.listdir(stored(""))} - {"modelopt_smoothquant"}))
def test_each_librarys_files_read_as_in_that_library(ptree, tmp_path, name):
    out, source = tmp_path / "out", stored(name)
    ptree("convert", source, out, "--to=safetensors", "--dequantize", "--max-memory=300KiB")
    weights = loaded(type(llama()), out).state_dict()
    wanted = json.loads((source / "expected.json").read_text())["sha256"]
    found = {n: hashlib.sha256((weights[n].float() + 0).numpy()).hexdigest() for n in wanted}
    assert found == wanted and len(wanted) >= 7
    assert {each.name for each in out.iterdir()} == {"config.json", "model.safetensors"}
    assert "quant" not in (out / "config.json").read_text()


def test_a_qlora_adapter_folds_into_its_4_bit_base(ptree, tmp_path):
    ptree("convert", stored("bnb_nested"), tmp_path / "base", "--to=safetensors", "--dequantize")
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    tuned = peft.get_peft_model(loaded(type(llama()), tmp_path / "base"), settings)
    tuned.save_pretrained(tmp_path / "adapter")
    command = (
        "merge",
        stored("bnb_nested"),
        "--lora",
        tmp_path / "adapter",
        "-o",
        tmp_path / "out",
    )
    assert "is quantised" in ptree(*command, status=2).err
    ptree(*command, "--dequantize")
    ours = loaded(type(llama()), tmp_path / "out").state_dict()
    torch.testing.assert_close(ours, tuned.merge_and_unload().state_dict(), rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize(
    "scheme", ["W4A16", "W4A16_ASYM", "W8A16", "MXFP4A16", "NVFP4A16", "MXFP8"]
)
def test_packed_compressed_tensors(ptree, tmp_path, scheme):
    wanted = compressed_llama(tmp_path / "in", scheme)
    ptree("convert", tmp_path / "in", tmp_path / "out", "--to=safetensors", "--dequantize")
    assert_equal(dict(loaded(type(llama()), tmp_path / "out").state_dict()), wanted)


@pytest.mark.parametrize("bits", [2, 4])
def test_packed_columns_in_the_order_of_their_activations(ptree, tmp_path, bits):
    codes, scales = torch.randint(-2, 2, (4, 30)).char(), torch.rand(4, 2)
    groups = (torch.randperm(30) // 16).int()
    parts = {"packed": pack_to_int32(codes, bits).contiguous(), "scale": scales, "g_idx": groups}
    parts["shape"] = torch.tensor(codes.shape)
    settings = CT | {"config_groups": {"0": {"weights": {"num_bits": bits, "group_size": 16}}}}
    tensors = {f"p.weight_{name}": x for name, x in parts.items()}
    source = folder(tmp_path / "in", tensors, quantization_config=settings)
    assert_equal(plain(ptree, source), {"p.weight": codes * scales[:, groups]})


@pytest.mark.parametrize(
    ("name", "scales"),
    [
        ("scale", torch.tensor([[0.5, 2], [4, 8]]).to(torch.float8_e8m0fnu)),
        ("qscale_weight", torch.tensor(0.3)),
    ],
)
def test_deepseeks_and_mistrals_names(ptree, tmp_path, name, scales):
    codes, pairs = torch.randn(32, 32).to(FP8), torch.randint(-128, 128, (4, 32)).char()
    exponents = torch.randint(120, 130, (4, 2)).byte().view(torch.float8_e8m0fnu)
    tensors = {"a.weight": codes, f"a.{name}": scales, "a.qscale_act": torch.ones(())}
    tensors |= {"e.weight": pairs, "e.scale": exponents}
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    one = functools.partial(Fp8Dequantize(None)._dequantize_one, output_dtype=torch.float32)
    assert_equal(
        plain(ptree, folder(tmp_path / "in", tensors, quantization_config=settings)),
        {"a.weight": one(codes, scales), "e.weight": one(pairs, exponents)},
    )


@pytest.mark.parametrize("inputs", [8, 16])
def test_fbgemms_experts_have_a_scale_for_each_output(ptree, tmp_path, inputs):
    codes, scales = torch.randn(2, inputs, 8).to(FP8), torch.rand(2, 8, 1)
    tensors = {"experts.down_proj": codes, "experts.down_proj_scale": scales}
    source = folder(tmp_path / "in", tensors, quantization_config={"quant_method": "fbgemm_fp8"})
    assert_equal(plain(ptree, source), {"experts.down_proj": codes.float() * scales.mT})
    alone = ("convert", source / "model.safetensors", tmp_path / "x", "--dequantize")
    assert "cannot dequantise" in ptree(*alone, status=2).err


def test_a_files_own_metadata_stops_declaring_it(ptree, tmp_path):
    layers = json.dumps({"layers": {"p": {"format": "float8_e4m3fn"}}})
    note = torch.tensor([*b'{"format": "float8_e4m3fn"}']).byte()
    tensors = WEIGHT | {"p.weight_scale": torch.tensor(2.0), "p.comfy_quant": note}
    save_file(tensors, tmp_path / "in.safetensors", {"_quantization_metadata": layers, "by": "me"})
    assert_equal(plain(ptree, tmp_path / "in.safetensors"), {"p.weight": torch.full((24, 4), 2.0)})
    assert pt.open(tmp_path / "out.safetensors").metadata.keys() - {"format"} == {"by"}


@pytest.mark.parametrize("name", ["modelopt_nvfp4", "gptq_4bit", "bnb_nf4"])
def test_the_library_gives_what_the_command_gives(ptree, tmp_path, name):
    config = json.loads((stored(name) / "config.json").read_text())
    tree, settings = pt.open(stored(name)).tree, config["quantization_config"]
    tree = pt.edits.dequantize(tree, config["dtype"], quantization_config=settings)
    with warnings.catch_warnings(action="ignore"):  # Of the files that are left out.
        pt.save(tmp_path / "a", tree, format="safetensors", companions=stored(name))
    ptree("convert", stored(name), tmp_path / "b", "--to=safetensors", "--dequantize")
    assert sorted(os.listdir(tmp_path / "a")) == sorted(os.listdir(tmp_path / "b"))
    assert (tmp_path / "a/config.json").read_text() == (tmp_path / "b/config.json").read_text()
    assert_equal(*[load_file(tmp_path / each / "model.safetensors") for each in "ab"])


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
    found = pt.edits.dequantize(tree)
    assert_same(found, {"proj": wanted, "unscaled": values.astype("f4")})


WEIGHT = {"p.weight": torch.ones(24, 4).to(FP8)}
SCALED, CODES = WEIGHT | {"p.weight_scale": torch.ones(1)}, torch.ones(2, 2).int()
ROTATED = torch.tensor([*b'{"format": "int8_tensorwise", "convrot": true}']).byte()
CT = {"quant_method": "compressed-tensors"}


@pytest.mark.parametrize(
    ("tensors", "settings", "reason"),
    [
        (WEIGHT, {"quant_method": "hqq"}, "the quant_method 'hqq'"),
        (SCALED, {"quant_method": "fp8", "hadamard": True}, "the setting hadamard"),
        (SCALED, CT | {"transform_config": {"config_groups": {}}}, "the setting transform_config"),
        (SCALED, CT | {"config_groups": {"0": {"format": "marlin-24"}}}, "the format 'marlin-24'"),
        (SCALED, {"quant_method": "awq", "version": "gemv"}, "AWQ's version 'gemv'"),
        (WEIGHT, {"quant_method": "fp8"}, "p.weight: cannot dequantise codes whose scale is"),
        (SCALED | {"p.pre_quant_scale": torch.ones(4)}, None, "that also has pre_quant_scale"),
        (SCALED | {"p.comfy_quant": ROTATED}, None, "the setting convrot"),
        ({"p.qweight": CODES, "p.scales": torch.ones(2)}, None, "GPTQ or AWQ without its config"),
        ({"p.weight": CODES.to(torch.uint32), "p.scales": torch.ones(2, 1)}, None, "MLX's codes"),
        ({"p.weight": CODES.byte(), "p.weight.absmax": torch.ones(2)}, None, "with weight.absmax"),
        ({"p.trellis": CODES.short(), "p.suh": torch.ones(2)}, None, "looks like packed codes"),
        (WEIGHT | {"p.scale_weight": torch.ones(1)}, None, "with scale_weight"),
        (WEIGHT | {"p.weight_scale": torch.ones(2, 1)}, None, "the size of their blocks"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(refused, tmp_path, tensors, settings, reason):
    source, out = folder(tmp_path / "in", tensors, quantization_config=settings), tmp_path / "out"
    assert reason in refused("unknown-quantization", out, "convert", source, out, "--dequantize")


@pytest.mark.remedy("unknown-quantization")
def test_smoothed_layers_are_refused_until_they_are_left_out(ptree, refused, tmp_path):
    command = ("convert", stored("modelopt_smoothquant"), out := tmp_path / "out", "--dequantize")
    assert "W8A8_SQ" in refused("unknown-quantization", out, *command)
    tensors = SCALED | {"q.weight": CODES.char(), "q.weight_scale": torch.ones(2)}
    source = folder(tmp_path / "in", tensors | {"q.pre_quant_scale": torch.ones(2)})
    assert_equal(plain(ptree, source, "--drop=q"), {"p.weight": torch.ones(24, 4)})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(
    st.sampled_from(["bnb_nested", "gptq_4bit", "awq", "mlx_affine", "modelopt_nvfp4"]), st.data()
)
def test_parts_of_any_shape_are_read_or_refused(name, data):
    tree = {n: x for n, x in pt.load(stored(name), flat=True).items() if "k_proj" in n}
    victim = data.draw(st.sampled_from(sorted(tree)))
    change = data.draw(st.sampled_from([np.ravel, np.transpose, np.sum, np.float32, np.int32]))
    tree[victim] = np.array(
        change(tree[victim].ravel()[:-1] if data.draw(st.booleans()) else tree[victim])
    )
    settings = json.loads((stored(name) / "config.json").read_text())["quantization_config"]
    with suppress(pt.errors.PtreeError):
        found = pt.edits.dequantize(tree, quantization_config=settings)
        assert (
            [x.shape for x in found.values()] == [(32, 64)]
            or tree[victim].ndim < 2
            or change is np.float32
        )


def test_a_plain_model_is_left_as_it_is(ptree, tmp_path):
    tree = {
        "norm": {"scale": normal((2,))},
        "ids": np.zeros((2, 2), "u1"),
        "logit_scale": normal((1,)),
    }
    outcome = ptree("convert", saved(tmp_path / "in", tree), tmp_path / "out", "--dequantize")
    assert not outcome.err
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
