"""A tied model is the same model in a PyTorch file, which has both names, and in safetensors."""

import shutil

import pytest
import torch
import transformers

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def loaded(folder):
    model, report = transformers.LlamaForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("tied")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    for name in ("old", "new"):
        transformers.LlamaForCausalLM(config).save_pretrained(root / name)
    (root / "bin").mkdir()
    torch.save(loaded(root / "old").state_dict(), root / "bin/pytorch_model.bin")
    shutil.copy(root / "old/config.json", root / "bin")
    return root


@pytest.mark.parametrize("order", [("bin", "new"), ("new", "bin")])
@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_both_kinds_of_file_merge_and_stay_tied(ptree, models, tmp_path, order, format):
    inputs = [models / name for name in order]
    done = ptree("merge", *inputs, "--average", "--to", format, "-o", tmp_path / "out")
    assert "stale" not in done.err
    old, new, merged = map(loaded, [models / "old", models / "new", tmp_path / "out"])
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    torch.testing.assert_close(merged.lm_head.weight, (old.lm_head.weight + new.lm_head.weight) / 2)


@pytest.mark.remedy("stale-config")
def test_both_names_of_a_table_must_grow(ptree, refused, models, tmp_path):
    convert = ("convert", models / "bin", "--to=safetensors", f"--pad={EMBEDDING}=24")
    refused("stale-config", tmp_path / "one", *convert, tmp_path / "one")
    assert "tied" not in ptree(*convert, f"--pad={HEAD}=24", tmp_path / "both").err
    model = loaded(tmp_path / "both")
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("first", ["bin", "bin/pytorch_model.bin"])
@pytest.mark.parametrize("second", ["new", "new/model.safetensors"])
def test_a_tied_head_is_overwritten_with_its_embedding(ptree, models, tmp_path, first, second):
    ptree("convert", models / first, old := tmp_path / "old.zarr")
    ptree("convert", models / second, new := tmp_path / "new.zarr")
    folder = "--to=safetensors", "--config-from", models / "old"
    ptree("merge", old, new, "--overwrite", *folder, "-o", tmp_path / "out")
    model = loaded(tmp_path / "out")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.equal(loaded(models / "new").lm_head.weight)


def test_replacing_only_the_head_unties_the_model(ptree, models, tmp_path):
    torch.save({HEAD: torch.ones(16, 8)}, head := tmp_path / "head.pt")
    ptree("merge", models / "bin", head, "--overwrite", "-o", tmp_path / "out")
    model = loaded(tmp_path / "out")
    assert model.lm_head.weight.eq(1).all()
    assert model.model.embed_tokens.weight.equal(loaded(models / "old").lm_head.weight)


@pytest.mark.parametrize("stop", ["old.safetensors", "old.pt", "old.npz"])
def test_bare_weights_in_the_first_place_take_the_next_config(ptree, models, tmp_path, stop):
    ptree("convert", models / "old", bare := tmp_path / stop)
    ptree("merge", bare, models / "new", "--average", "--to=safetensors", "-o", tmp_path / "out")
    old, new, merged = map(loaded, [models / "old", models / "new", tmp_path / "out"])
    torch.testing.assert_close(merged.lm_head.weight, (old.lm_head.weight + new.lm_head.weight) / 2)


def test_a_merge_of_model_folders_keeps_their_format(ptree, models, tmp_path):
    merge = ("merge", models / "bin", models / "bin", "--average", "-o")
    ptree(*merge, tmp_path / "out")
    assert (tmp_path / "out/pytorch_model.bin").exists()
