"""What overwrites a model's weights is what its loader then reads, however it is spelled."""

import pytest
import torch

from tests.models.gguf.samples import load, save_model

EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}


def test_a_base_models_names_overwrite_those_with_a_prefix(ptree, tmp_path):
    old = save_model(tmp_path / "old")
    new = save_model(tmp_path / "new", initializer_range=0.3)
    ptree("convert", new, body := tmp_path / "body.safetensors", "--subtree=model")
    ptree("merge", old, body, "--overwrite", "-o", out := tmp_path / "out")
    torch.testing.assert_close(load(out).model.state_dict(), load(new).model.state_dict())
    assert load(out).lm_head.weight.equal(load(old).lm_head.weight)


def test_names_that_the_loader_does_not_read_are_refused(ptree, refused, tmp_path):
    model, wrapped, out = save_model(tmp_path / "model"), tmp_path / "wrapped.pt", tmp_path / "out"
    torch.save({f"module.{n}": x for n, x in load(model).state_dict().items()}, wrapped)
    merge = "merge", model, wrapped, "--overwrite", "-o", out
    assert "would overwrite nothing" in refused("stale-config", out, *merge)


@pytest.mark.parametrize("step", [1, -1])
def test_experts_are_not_stored_both_fused_and_apart(ptree, refused, tmp_path, step):
    apart, out = save_model(tmp_path / "apart", "qwen3_moe", **EXPERTS), tmp_path / "out"
    torch.save(load(apart).state_dict(), state := tmp_path / "state.pt")
    ptree("convert", state, fused := tmp_path / "fused", "--to=safetensors", "--config-from", apart)
    merge = "merge", *[apart, fused][::step], "--overwrite", "-o", out
    assert "experts" in refused("stale-config", out, *merge)
