"""Steps that DeepSpeed wrote on three ranks, against what its own `zero_to_fp32` made of them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import ptreecli as pt
from ptreecli.errors import DamageError
from tests.support import FIXTURES, flip_bit

ZERO = FIXTURES / "zero"
STAGES = ["stage1", "stage2", "stage3"]


def step_copy(stage, tmp_path):
    return shutil.copytree(ZERO / stage / "global_step2", tmp_path / "step")


@pytest.mark.parametrize("stage", STAGES)
def test_the_weights_are_those_of_zero_to_fp32(ptree, stage, tmp_path):
    wanted = load_file(ZERO / f"{stage}.safetensors")
    if stage == "stage1":  # There, zero_to_fp32 loses the frozen layer.
        file = ZERO / stage / "global_step2/mp_rank_00_model_states.pt"
        module = torch.load(file, weights_only=True)["module"]
        wanted |= {name: module[name] for name in ("frozen.weight", "frozen.bias")}
    ptree("convert", ZERO / stage, tmp_path / "a.pt")
    for found in (
        torch.load(tmp_path / "a.pt"),
        pt.load(ZERO / stage, framework="torch", flat=True),
    ):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
        assert found["head.weight"].data_ptr() == found["embed.weight"].data_ptr()
    part = pt.open(ZERO / stage)["embed.weight"][2:9, 1:3]
    assert part.tolist() == wanted["embed.weight"][2:9, 1:3].tolist()
    assert pt.validate(ZERO / stage, strict=True).ok


@pytest.mark.parametrize("stage", STAGES)
def test_every_file_is_needed(stage, tmp_path):
    for file in sorted(step_copy(stage, tmp_path).iterdir()):
        file.rename(tmp_path / "away")
        with pytest.raises(DamageError, match=r"missing|2 of 3 are here"):
            pt.open(file.parent)
        (tmp_path / "away").rename(file)


@pytest.mark.parametrize("stage", STAGES)
def test_a_flipped_bit_in_the_weights_is_damage(stage, tmp_path):
    (file,) = step_copy(stage, tmp_path).glob("*rank_0_mp_rank_00_optim_states.pt")
    start = load_file(ZERO / f"{stage}.safetensors")["embed.weight"].numpy().tobytes()[:8]
    flip_bit(file, file.read_bytes().index(start))
    with pytest.raises(DamageError, match="fails its checksum"):
        pt.load(file.parent)


def test_the_files_of_two_models_are_not_joined(tmp_path):
    file = step_copy("stage1", tmp_path) / "mp_rank_00_model_states.pt"
    state = torch.load(file, weights_only=True)
    for shape in [(3, 5), (30, 5)]:
        state["param_shapes"][0]["embed.weight"] = torch.Size(shape)
        torch.save(state, file)
        with pytest.raises(DamageError, match=r"its shapes|past the end"):
            pt.open(file.parent)
