import ml_dtypes
import numpy as np
import optax
import pytest
import torch

import ptreecli as pt
from ptreecli.errors import PtreeWarning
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


def test_a_bare_cast_spares_scales_but_not_the_scale_of_a_norm():
    scale = normal((4, 1))
    projection = {"weight": normal((4, 4)).astype(FP8), "weight_scale": scale, "bias": scale}
    attention = {"proj": projection, "k_scale": np.float32(0.123)[...]}
    tree = {"attn": attention, "norm": {"scale": scale}, "temperature": np.float32(2)[...]}
    cast = pt.edits.cast(tree, "bf16")
    assert cast["attn"]["proj"]["weight_scale"] is scale
    assert cast["attn"]["k_scale"] is attention["k_scale"]
    for weight in (cast["attn"]["proj"]["bias"], cast["norm"]["scale"], cast["temperature"]):
        assert weight.dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize("name", ["out.zarr", "out.safetensors"])
def test_a_cast_says_how_many_values_became_zero(ptree, tmp_path, name):
    tiny = np.tile(np.float32([1e-9, -1e-9, 0, -0.0, 1]), 30_000)
    source = saved(tmp_path / "in", {"tiny": tiny, "few": tiny[:3], "fine": tiny[2:5]})
    options = ("--cast", "f16", "--max-memory", "1MiB")
    (line,) = ptree("convert", source, tmp_path / name, *options).err.splitlines()
    assert "float16 flushed 60,002 values to zero: 60,000 in tiny, 2 in few" in line
    assert_same(pt.load(tmp_path / name)["tiny"], tiny.astype("f2"))
    assert not ptree("convert", source, tmp_path / "bf16.zarr", "--cast", "bf16").err


def test_weights_that_are_cast_to_integers_say_so():
    with pytest.warns(PtreeWarning, match="int8 flushed 3 values to zero: 3 in w"):
        pt.edits.cast({"w": np.float32([0.02, -0.5, 0.9, 0, 3])}, "int8")
