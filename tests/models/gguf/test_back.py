"""From a GGUF file that was edited on its way, back to a model folder."""

import pytest
import torch
import transformers

from tests.arithmetic.models import TOKENS, loaded
from tests.models.gguf.samples import byte_level, save_model


def test_the_bases_config_can_be_corrected(ptree, refused, tmp_path):
    base, file, out = save_model(tmp_path / "base"), tmp_path / "m.gguf", tmp_path / "out"
    ptree("convert", base, file, "--drop=model.layers.1")
    command = "convert", file, out, "--to=safetensors", "--config-from", base
    assert "correct its --config" in refused("stale-config", out, *command)
    ptree(*command, "--config=num_hidden_layers=1")
    found, wanted = (loaded(transformers.LlamaForCausalLM, each) for each in (out, base))
    del wanted.model.layers[1]
    torch.testing.assert_close(found(TOKENS).logits, wanted(TOKENS).logits)


@pytest.mark.parametrize("added", [["<b>", "<a>"], ["<a>"], ["<a>", "<b>", "<c>"]])
def test_the_tokenizer_must_have_the_files_tokens(ptree, refused, tmp_path, added):
    for name, tokens in [("own", ["<a>", "<b>"]), ("other", added)]:
        size = (tokenizer := byte_level()).get_vocab_size() + 4
        tokenizer.add_special_tokens(tokens)
        save_model(tmp_path / name, tokenizer=tokenizer, vocab_size=size)
    ptree("convert", tmp_path / "own", file := tmp_path / "m.gguf")
    command = "convert", file, (out := tmp_path / "out"), "--to=safetensors", "--config-from"
    refused("other-tokenizer", out, *command, tmp_path / "other")
    ptree(*command, tmp_path / "own")
    assert transformers.AutoTokenizer.from_pretrained(out).encode("<b>") == [size - 3]
