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


def test_replacing_one_name_unties_the_model(ptree, models, tmp_path):
    merge = ("merge", models / "bin", models / "new", "--overwrite", "--to=safetensors")
    ptree(*merge, "-o", tmp_path / "out")
    model = loaded(tmp_path / "out")
    assert not model.lm_head.weight.equal(model.model.embed_tokens.weight)


def test_a_merge_of_model_folders_keeps_their_format(ptree, models, tmp_path):
    merge = ("merge", models / "bin", models / "bin", "--average", "-o")
    ptree(*merge, tmp_path / "out")
    assert (tmp_path / "out/pytorch_model.bin").exists()
