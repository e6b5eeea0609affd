"""Quantised model folders, as transformers and compressed-tensors read them."""

import json
import math

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ptreecli as pt
from tests.arithmetic.models import TOKENS, gpt2
from tests.quantization.models import EXPERTS, compressed_llama, tiny
from tests.quantization.test_dequantize import assert_equal, folder, stored

ERRORS = {"fp8": 0.03, "fp8-block": 0.03, "int8": 0.01, "int4": 0.12, "mxfp4": 0.12, "nvfp4": 0.1}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    tiny(tie_word_embeddings=True).save_pretrained(root / "dense")
    tiny("qwen3_moe", **EXPERTS).save_pretrained(root / "experts")
    tiny(seed=1).save_pretrained(root / "tuned")
    return root


def load(path, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        path, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model.eval()


def tensors(path):
    return load_file(path / "model.safetensors")


def settings(path):
    return json.loads((path / "config.json").read_text())["quantization_config"]


def plain(path):
    pt.convert(path, out := path.with_suffix(".plain"), format="safetensors", dequantize=True)
    return out


def error(found, wanted):
    squares = [
        [(x.double() ** 2).sum() for x in (found[n] - w.double(), w)] for n, w in wanted.items()
    ]
    return math.sqrt(sum(a for a, _ in squares) / sum(b for _, b in squares))


def assert_runs_like_its_plain_form(path, tolerance=0.08):
    found, wanted = (load(each)(TOKENS).logits.float() for each in (path, plain(path)))
    assert (found - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize("kind", ["dense", "experts"])
@pytest.mark.parametrize("scheme", ERRORS)
def test_each_scheme_loads_with_ptrees_own_weights(models, tmp_path, scheme, kind):
    out, allow = tmp_path / "out", ["unloadable"] * ((kind, scheme) == ("experts", "nvfp4"))
    report = pt.convert(models / kind, out, quantize=scheme, allow=allow).quantization
    ours, codes = tensors(plain(out)), tensors(out)
    before = {
        n: x
        for n, x in tensors(models / kind).items()
        if {f"{n}_scale", f"{n}_scale_inv"} & {*codes}
    }
    assert {n for n in ours if "_proj" in n} == before.keys()
    assert report["error"] == pytest.approx(error(ours, before), rel=0.06)  # Less bf16's rounding.
    assert report["error"] < report["worst"][0]["error"] < 1.1 * ERRORS[scheme]
    assert report["bytes_after"] == pytest.approx(sum(x.nbytes for x in codes.values()), abs=99)

    if (kind, scheme) == ("experts", "fp8-block"):  # Which transformers always dequantises here.
        assert_equal(*[dict(load(x).state_dict()) for x in (out, out.with_suffix(".plain"))])
        return
    group = QuantizationScheme(**settings(out)["config_groups"]["group_0"])
    for module in [name.removesuffix("weight") for name in before]:
        parts = {n.removeprefix(module): x for n, x in codes.items() if n.startswith(module)}
        theirs = BaseCompressor.get_value_from_registry(group.format).decompress(parts, group)
        assert_equal(ours[f"{module}weight"], theirs["weight"].bfloat16())

    if kind == "experts" and scheme == "nvfp4":
        return  # transformers drops the second scale of an expert.
    wanted = load(out.with_suffix(".plain"))
    dequantized = load(
        out, quantization_config=transformers.CompressedTensorsConfig(dequantize=True)
    )
    assert_equal(dict(dequantized.state_dict()), dict(wanted.state_dict()))
    found, wanted = load(out)(TOKENS).logits.float(), wanted(TOKENS).logits.float()
    assert (found - wanted).norm() <= (0.08 if "8" in scheme else 0) * wanted.norm()


@pytest.mark.parametrize(("scheme", "dtype"), [("mxfp4", torch.float32), ("nvfp4", torch.float16)])
def test_fp4_runs_as_it_is_loaded_whatever_the_dtype_was(tmp_path, scheme, dtype):
    tiny().to(dtype).save_pretrained(source := tmp_path / "in")
    pt.convert(source, tmp_path / "out", quantize=scheme)
    pt.convert(source, tmp_path / "like", quantize_like=tmp_path / "out")
    assert_runs_like_its_plain_form(tmp_path / "out", 0)
    assert_runs_like_its_plain_form(tmp_path / "like", 0)


def test_nvfp4_experts_are_refused_for_a_scheme_that_runs(ptree, refused, models, tmp_path):
    command = "convert", models / "experts", (out := tmp_path / "out"), "--quantize"
    assert "mxfp4" in refused("unloadable", out, *command, "nvfp4")
    ptree(*command, "mxfp4")
    assert_runs_like_its_plain_form(out, 0)


def test_layers_that_a_server_fuses_share_nvfp4s_second_scale(models, tmp_path):
    pt.convert(models / "dense", tmp_path / "out", quantize="nvfp4")
    before, after = tensors(models / "dense"), tensors(tmp_path / "out")
    names = [f"model.layers.0.self_attn.{each}_proj.weight" for each in "qkv"]
    largest = max(before[name].float().abs().max() for name in names)
    assert [after[f"{name}_global_scale"].item() for name in names] == [(2688 / largest).item()] * 3


def test_what_the_block_does_not_divide_stays_with_all_that_is_fused_to_it(ptree, tmp_path):
    tiny(num_key_value_heads=1).save_pretrained(tmp_path / "in")
    shown = ptree("convert", tmp_path / "in", out := tmp_path / "out", "--quantize=fp8-block").out
    assert "8 weights in fp8-block" in shown and "relative error is 2.6" in shown
    assert {"lm_head", "model.layers.1.self_attn.q_proj"} <= {*settings(out)["ignore"]}
    assert_runs_like_its_plain_form(out)


def test_it_is_the_last_edit_of_a_merge(ptree, models, tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    merge = ("merge", tmp_path / "base", models / "tuned", "--average", "-o")
    ptree(*merge, tmp_path / "once", "--quantize=int4", "--max-shard-size=1GiB")
    ptree(*merge, tmp_path / "mean")
    pt.convert(tmp_path / "mean", tmp_path / "twice", quantize="int4")
    assert_equal(tensors(tmp_path / "once"), tensors(tmp_path / "twice"))


@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "W8A16", "NVFP4A16", "MXFP8", "FP8_DYNAMIC"])
def test_like_a_release_of_compressed_tensors(models, tmp_path, scheme):
    compressed_llama(release := tmp_path / "release", scheme)
    pt.convert(models / "tuned", out := tmp_path / "out", quantize_like=release)
    layouts = [{n: (x.dtype, x.shape) for n, x in tensors(each).items()} for each in (out, release)]
    assert layouts[0] == layouts[1] and settings(out) == settings(release)
    assert_runs_like_its_plain_form(out)
    assert error(tensors(out.with_suffix(".plain")), tensors(models / "tuned")) < 0.11


def test_like_a_release_in_transformers_fp8(models, tmp_path):
    model, skipped = tiny(), ["lm_head", "model.layers.0.mlp.down_proj"]
    weights = model.state_dict()
    for name in [n for n in weights if "_proj" in n and not n.startswith(skipped[1])]:
        weights[f"{name}_scale_inv"] = torch.ones([n // 128 for n in weights[name].shape])
        weights[name] = weights[name].to(torch.float8_e4m3fn)
    stated = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    stated["modules_to_not_convert"] = skipped
    release = folder(
        tmp_path / "release", weights, **model.config.to_dict(), quantization_config=stated
    )
    pt.convert(models / "tuned", out := tmp_path / "out", quantize_like=release)
    assert tensors(out).keys() == weights.keys()
    assert (tensors(out)["model.layers.1.mlp.up_proj.weight_scale_inv"].log2() % 1 == 0).all()
    assert_runs_like_its_plain_form(out, 0)
    assert error(load(out).state_dict(), tensors(models / "tuned")) < 0.03


def test_like_gpt_oss(tmp_path):
    model = tiny("gpt_oss", num_local_experts=2, num_experts_per_tok=2)
    model.save_pretrained(tmp_path / "tuned")
    weights, before = model.state_dict(), model.state_dict()
    names = [name for name in weights if name.endswith("_proj")]
    for name in names:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.zeros(experts, outputs, inputs // 32, 16).byte()
        weights[f"{name}_scales"] = torch.zeros(experts, outputs, inputs // 32).byte()
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    release = folder(tmp_path / "release", weights, **config)
    pt.convert(tmp_path / "tuned", out := tmp_path / "out", quantize_like=release)
    codes = tensors(out)
    theirs = {
        n: convert_moe_packed_tensors(codes[f"{n}_blocks"], codes[f"{n}_scales"]) for n in names
    }
    assert error(theirs, {name: before[name] for name in names}) < 0.12
    assert_runs_like_its_plain_form(out, 0)


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_weight_that_is_not_finite_is_named(ptree, tmp_path, scheme, value):
    model = tiny()
    model.model.layers[1].self_attn.k_proj.weight.data[3, 5] = value
    model.save_pretrained(tmp_path / "in")
    said = ptree("convert", tmp_path / "in", tmp_path / "out", "--quantize", scheme, status=2).err
    assert "layers.1.self_attn.k_proj.weight: it has NaNs" in said
    assert not (tmp_path / "out").exists()


def test_what_cannot_be_quantised_is_refused(ptree, models, tmp_path):
    gpt2().save_pretrained(tmp_path / "gpt2")
    tiny(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        head_dim=32,
        num_key_value_heads=1,
    ).save_pretrained(tmp_path / "small")
    for source, options, reason in [
        (models / "dense", ["--quantize=gptq"], "needs calibration"),
        (models / "dense", ["--quantize=fp8", "--to=zarr"], "no config that could declare"),
        (models / "dense", ["--quantize-like", stored("modelopt_fp8")], "input_scale"),
        (models / "dense", ["--quantize-like", stored("awq")], "of the shape"),
        (models / "dense", ["--quantize-like", models / "tuned"], "needs a quantised model"),
        (tmp_path / "small", ["--quantize-like", stored("bnb_nf4")], "which is bnb-nf4"),
        (tmp_path / "gpt2", ["--quantize=fp8"], "no linear layer"),
        (stored("bnb_nf4"), ["--quantize=fp8"], "down_proj.weight is already quantised"),
    ]:
        assert reason in ptree("convert", source, tmp_path / "out", *options, status=2).err
        assert not (tmp_path / "out").exists()
    ptree("convert", stored("bnb_nf4"), tmp_path / "out", "--dequantize", "--quantize=fp8")
    assert_runs_like_its_plain_form(tmp_path / "out")


def test_inspect_names_the_scheme_and_the_true_shape(ptree):
    assert "gptq-int3[32, 64]" in ptree("inspect", stored("gptq_3bit"), "--flat").out
    listed = ptree("inspect", stored("bnb_nested"), "--json", "--select=**.k_proj").json["leaves"]
    assert [each["quantized"] for each in listed if "quantized" in each] == ["bnb-nf4[32, 64]"]


def test_scales_go_where_their_codes_go(ptree, models, tmp_path):
    pt.convert(models / "dense", source := tmp_path / "in", quantize="fp8")
    out, before, up = tmp_path / "out.safetensors", tensors(source), "model.layers.0.mlp.up_proj"
    edits = "--drop=**.gate_proj.weight", f"--rename={up}.weight=up.kernel"
    ptree("convert", source, out, *edits, "--allow=quantized")
    after = load_file(out)
    assert not [name for name in after if "gate_proj" in name or up in name]
    assert_equal(after["up.kernel_scale"], before[f"{up}.weight_scale"])
    assert (
        "kernel_scale" in pt.edits.rename(pt.open(source).tree, f"{up}.weight", "up.kernel")["up"]
    )
    ptree("convert", source, out, "--force", f"--select={up}.weight", "--dequantize")
    assert_equal(load_file(out), {f"{up}.weight": tensors(plain(source))[f"{up}.weight"]})


@pytest.mark.remedy("quantized")
@pytest.mark.parametrize(
    "edit",
    ["--slice=**.q_proj.weight=:64", "--cast=**.q_proj.weight=f32", "--drop=**.weight_scale"],
)
def test_codes_are_not_edited_apart_from_their_scales(ptree, refused, models, tmp_path, edit):
    pt.convert(models / "dense", source := tmp_path / "in", quantize="int8")
    command = ("convert", source, out := tmp_path / "out.safetensors", edit)
    assert "is quantised" in refused("quantized", out, *command)
    if "drop" not in edit:
        ptree(*command, "--dequantize")
        name = "model.layers.0.self_attn.q_proj.weight"
        assert_equal(load_file(out)[name][:64].bfloat16(), tensors(plain(source))[name][:64])


def test_the_layers_that_are_left_alone_are_renumbered(ptree, tmp_path):
    options = {"mlp_only_layers": [1], "intermediate_size": 96, "num_hidden_layers": 3}
    tiny("qwen3_moe", **EXPERTS, **options).save_pretrained(tmp_path / "plain")
    pt.convert(tmp_path / "plain", tmp_path / "in", quantize="int4")
    (tmp_path / "pick.toml").write_text('[[step]]\nlayers = "model.layers.{i}"\nto = [1, 2]\n')
    ptree(
        "convert",
        tmp_path / "in",
        out := tmp_path / "out",
        "--to=safetensors",
        "--recipe",
        tmp_path / "pick.toml",
        "--config=mlp_only_layers=[0]",
    )
    assert [name for name in settings(out)["ignore"] if "down" in name] == [
        "model.layers.0.mlp.down_proj"
    ]
    assert_runs_like_its_plain_form(out, 0)


def test_a_cast_spares_codes_that_are_labelled_as_floats(tmp_path):
    pt.convert(stored("bnb_nested"), tmp_path / "out", format="safetensors", cast="f16")
    before, after = tensors(stored("bnb_nested")), tensors(tmp_path / "out")
    assert all(
        after[n].dtype == (x.dtype if "_proj" in n else torch.half) for n, x in before.items()
    )


def test_merges_do_not_mix_quantisations(ptree, refused, models, tmp_path):
    for name, scheme in {"a": "fp8", "b": "fp8", "c": "int8", "d": "int4"}.items():
        pt.convert(models / "tuned", tmp_path / name, quantize=scheme)
    a, out, tuned = tmp_path / "a", tmp_path / "out", models / "tuned"
    for pair in [(a, tuned), (tuned, a), (a, tmp_path / "c"), (tmp_path / "d", tuned)]:
        refused("quantized", out, "merge", *pair, "--overwrite", "-o", out)
    refused("quantized", out, "convert", a, out, "--to=safetensors", "--config-from", tuned)
    for source in (tmp_path / "d", stored("mlx_affine"), stored("bnb_nested")):
        assert (
            "is quantised" in ptree("merge", source, source, "--average", "-o", out, status=2).err
        )
    ptree("merge", a, tmp_path / "b", "--overwrite", "-o", out)
    assert_runs_like_its_plain_form(out)


@pytest.mark.remedy("unmerged")
def test_a_matrix_that_is_not_merged_must_be_equal(ptree, refused, tmp_path):
    for n in (1, 3):
        parts = {"p.trellis": torch.full((4, 4), n).short(), "p.suh": torch.full((4,), float(n))}
        save_file(parts | {"ids": torch.ones(2, 2).int()}, tmp_path / f"{n}.safetensors")
    out = tmp_path / "out.safetensors"
    command = ("merge", *sorted(tmp_path.glob("*.safetensors")), "--average", "-o", out)
    assert "p.trellis" in refused("unmerged", out, *command)
    ptree(*command, "--drop=p.trellis")
    assert_equal(load_file(out), {"p.suh": torch.full((4,), 2.0), "ids": torch.ones(2, 2).int()})


@pytest.mark.remedy("unloadable")
def test_a_type_that_transformers_cannot_load_quantised_is_refused(ptree, refused, tmp_path):
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained(source := tmp_path / "in")
    refused("unloadable", out := tmp_path / "out", "convert", source, out, "--quantize", "int8")
    ptree("convert", source, tmp_path / "forced", "--quantize", "int8", "--allow", "unloadable")
    with pytest.raises(ValueError, match="one to many"):
        transformers.AutoModel.from_pretrained(tmp_path / "forced")
    ptree("convert", source, out, "--to", "safetensors", "--cast", "bf16")
    assert transformers.AutoModel.from_pretrained(out).dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["one.safetensors", "one.pt", "one.npz"])
def test_codes_do_not_go_where_no_config_declares_them(ptree, refused, models, tmp_path, name):
    ptree("convert", models / "dense", codes := tmp_path / "codes", "--quantize=int8")
    refused("quantized", out := tmp_path / name, "convert", codes, out)
    ptree("convert", codes, out, "--dequantize", "--cast=f32")
    found = {str(path): torch.tensor(leaf.read()) for path, leaf in pt.open(out).leaves()}
    assert error(found, tensors(models / "dense")) < ERRORS["int8"]
