import ml_dtypes
import numpy as np
import optax
import pytest
import torch

import ptreecli as pt
from ptreecli.errors import PtreeWarning, RefusalError
from tests.support import assert_same, normal, saved

FP8 = ml_dtypes.float8_e4m3fn


def test_adam_goes_on_after_a_bare_cast_of_its_hyperparameters(tmp_path):
    adam, params = optax.inject_hyperparams(optax.adam)(0.01), {"w": np.ones(4, np.float32)}
    pt.save(tmp_path / "full.zarr", state := adam.init(params))
    pt.convert(tmp_path / "full.zarr", tmp_path / "half.zarr", cast="bf16")
    with pytest.warns(PtreeWarning, match="cast 2 leaves"):
        loaded = pt.load(tmp_path / "half.zarr", like=state, cast=True)
    ours, theirs = (adam.update(params, each)[0]["w"] for each in (loaded, state))
    assert np.array_equal(ours, theirs)


def test_a_bare_cast_spares_the_step_of_pytorchs_adam(ptree, tmp_path):
    weight = torch.nn.Parameter(torch.ones(4))
    adam = torch.optim.Adam([weight])
    weight.grad = torch.ones(4)
    adam.step()
    adam.state[weight]["step"].fill_(1001)
    torch.save(adam.state_dict(), tmp_path / "optimizer.pt")
    command = ("convert", tmp_path / "optimizer.pt", tmp_path / "out", "--json", "--cast")
    assert ptree(*command, "bf16").json["spared"] == [["state", 0, "step"]]
    state = pt.load(tmp_path / "out")["state"][0]
    assert (state["step"], state["exp_avg"].dtype) == (1001, ml_dtypes.bfloat16)
    ptree(*command, "**.step=bf16", "--force")
    assert pt.load(tmp_path / "out")["state"][0]["step"] == 1000


@pytest.mark.parametrize(("dtype", "wanted"), [("bf16", torch.float32), ("f64", torch.float64)])
def test_a_bare_cast_rounds_no_0d_array(tmp_path, dtype, wanted):
    torch.save({"w": torch.ones(2), "ema.decay": (decay := torch.tensor(0.999))}, tmp_path / "a.pt")
    pt.convert(tmp_path / "a.pt", tmp_path / "b.pt", cast=dtype)
    found = torch.load(tmp_path / "b.pt")["ema.decay"]
    assert (found.dtype, found.item()) == (wanted, decay.item())


def test_a_0d_array_that_a_recipe_has_widened_goes_back(tmp_path):
    (recipe := tmp_path / "r.toml").write_text('[[step]]\ncast = "f32"\nfrom = "f16"')
    tree = {"w": np.ones(2, "f2"), "gain": np.array(0.3, "f2")}
    wide = pt.edits.apply_recipe(tree, recipe)
    assert wide["gain"].dtype == "f4"
    assert_same(pt.edits.apply_recipe(wide, recipe, reverse=True), tree)


def test_clip_computes_in_bfloat16_with_its_0d_weight_spared(ptree, tmp_path):
    from transformers import CLIPConfig, CLIPModel

    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    small |= {"num_attention_heads": 2}
    vision = small | {"image_size": 4, "patch_size": 2}
    config = CLIPConfig(text_config=small, vision_config=vision, projection_dim=4)
    CLIPModel(config).save_pretrained(tmp_path / "a")
    ptree("convert", tmp_path / "a", tmp_path / "b", "--to=safetensors", "--cast=bf16")
    ours = CLIPModel.from_pretrained(tmp_path / "b")
    theirs = CLIPModel.from_pretrained(tmp_path / "a", dtype=torch.bfloat16)
    given = {"input_ids": torch.arange(3)[None], "pixel_values": torch.ones(1, 3, 4, 4)}
    assert ours.dtype == torch.bfloat16 and pt.validate(tmp_path / "b", strict=True).ok
    assert torch.equal(ours(**given).logits_per_text, theirs(**given).logits_per_text)


def test_a_bare_cast_spares_scales_but_not_the_scale_of_a_norm():
    scale = normal((4, 1))
    projection = {"weight": normal((4, 4)).astype(FP8), "weight_scale": scale, "bias": scale}
    attention = {"proj": projection, "k_scale": np.float32([0.123])}
    tree = {"attn": attention, "norm": {"scale": scale}}
    cast = pt.edits.cast(tree, "bf16")
    assert cast["attn"]["proj"]["weight_scale"] is scale
    assert cast["attn"]["k_scale"] is attention["k_scale"]
    for weight in (cast["attn"]["proj"]["bias"], cast["norm"]["scale"]):
        assert weight.dtype == ml_dtypes.bfloat16


@pytest.mark.remedy("underflow")
@pytest.mark.parametrize("name", ["out.zarr", "out.safetensors"])
def test_a_cast_that_wipes_an_array_out_is_refused(ptree, refused, tmp_path, name):
    tiny, out = np.float32([1, *[1e-9, -1e-9] * 80_000]), tmp_path / name
    source = saved(tmp_path / "in", {"tiny": tiny})
    command = ("convert", source, out, "--max-memory", "1MiB", "--cast")
    assert "tiny: float16 would round nearly all" in refused("underflow", out, *command, "f16")
    ptree(*command, "bf16")
    assert_same(pt.load(out)["tiny"], tiny.astype(ml_dtypes.bfloat16))


def test_dead_channels_and_idle_biases_are_cast_as_pytorch_casts_them(ptree, tmp_path):
    state = {"weight": torch.tensor([1e-30, 1e-30, 1e-30, 1]), "key.bias": torch.full([4], 1e-9)}
    source = saved(tmp_path / "in", state)
    assert not ptree("convert", source, tmp_path / "out.pt", "--cast", "f16").err
    halves = {name: tensor.half() for name, tensor in state.items()}
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), halves, rtol=0, atol=0)


def test_no_second_moment_of_adam_becomes_zero(refused, tmp_path):
    gradient, weight = np.float32([1, 1, 1, 1e-4]), torch.nn.Parameter(torch.ones(4))
    adam, ours = optax.adam(0.1), torch.optim.Adam([weight])
    weight.grad = torch.tensor(gradient)
    ours.step()
    states = adam.update(gradient, adam.init(gradient))[1], ours.state_dict()
    for n, state in enumerate(states):
        source, out = saved(tmp_path / str(n), state), tmp_path / "out"
        assert "divides by" in refused("underflow", out, "convert", source, out, "--cast", "f16")


@pytest.mark.remedy("integer-cast")
@pytest.mark.parametrize("dtype", ["int8", "uint4", "bool"])
def test_weights_are_not_cast_to_whole_numbers(ptree, refused, tmp_path, dtype):
    weights, out = np.float32([0.02, 1.5, 0.9, 0, 3]), tmp_path / "out.zarr"
    source = saved(tmp_path / "in", {"w": weights})
    assert "w: " in refused("integer-cast", out, "convert", source, out, "--cast", dtype)
    with pytest.raises(RefusalError, match="integer-cast"):
        pt.edits.cast({"w": weights}, dtype)
    ptree("convert", source, out, "--cast", "bf16")
    assert_same(pt.load(out), {"w": weights.astype(ml_dtypes.bfloat16)})


def test_floats_that_are_whole_numbers_are_cast_to_integers():
    assert_same(
        pt.edits.cast({"ids": np.float32([0, -7, 1e6])}, "i32")["ids"], np.int32([0, -7, 1e6])
    )


@pytest.mark.remedy("overflow")
@pytest.mark.parametrize("dtype", ["f16", "float8_e4m3fn", "int8"])
def test_a_cast_that_overflows_is_refused(ptree, refused, tmp_path, dtype):
    weights, out = np.float32([1, 2**17]), tmp_path / "out.safetensors"
    source = saved(tmp_path / "in", {"w": weights})
    assert "w: " in refused("overflow", out, "convert", source, out, "--cast", dtype)
    assert [each.name for each in tmp_path.iterdir()] == ["in"]
    ptree("convert", source, out, "--cast", "bf16")
    assert_same(pt.load(out), {"w": weights.astype(ml_dtypes.bfloat16)})


@pytest.mark.parametrize("background", [False, True])
def test_the_library_refuses_an_overflow_unless_it_is_allowed(tmp_path, background):
    lazy = pt.open(saved(tmp_path / "in", {"w": np.float32([1, 1e5])})).tree["w"].astype("f16")

    def save(**options):
        saving = pt.save(tmp_path / "out", {"w": lazy}, background=background, **options)
        return background and saving.result()

    for attempt in (lazy.read, save):
        with pytest.raises(RefusalError, match="overflow"):
            attempt()
    assert not (tmp_path / "out").exists()
    save(allow="overflow")
    assert pt.load(tmp_path / "out")["w"].tolist() == [1, np.inf]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "f2", "f4", "f8"])
@pytest.mark.parametrize("method", ["task", "dare"])
def test_arithmetic_that_overflows_is_refused_but_a_mask_is_not(refused, tmp_path, dtype, method):
    largest, out = ml_dtypes.finfo(dtype).max, tmp_path / "out"
    base, tuned = ({"w": np.array([x, -np.inf], dtype)} for x in (0, largest))
    options = {"density": 1} if method == "dare" else {}
    assert_same(pt.edits.combine([tuned], method, base=base, **options), tuned)
    base, tuned = saved(tmp_path / "base", base), saved(tmp_path / "tuned", tuned)
    how = ("--method", method, "--base", base, "--weights", 3, *["--density", 1] * len(options))
    refused("overflow", out, "merge", tuned, *how, "-o", out)


def test_the_moments_of_a_dead_unit_are_cast_to_bfloat16(ptree, tmp_path):
    weight = torch.nn.Parameter(torch.ones(4))
    adam = torch.optim.Adam([weight], betas=(0.9, 0.9))
    for step in range(1200):
        weight.grad = torch.full([4], float(step == 0))
        adam.step()
    moments = {name: adam.state[weight][name] for name in ("exp_avg", "exp_avg_sq")}
    assert all(each.all() and not each.bfloat16().any() for each in moments.values())
    ptree("convert", saved(tmp_path / "in", moments), tmp_path / "out.pt", "--cast", "bf16")
    halves = {name: each.bfloat16() for name, each in moments.items()}
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), halves, rtol=0, atol=0)
