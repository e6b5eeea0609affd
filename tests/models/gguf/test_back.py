"""From a GGUF file that was edited on its way, back to a model folder."""

import torch
import transformers

from tests.arithmetic.models import TOKENS, loaded
from tests.models.gguf.samples import save_model


def test_the_bases_config_can_be_corrected(ptree, refused, tmp_path):
    base, file, out = save_model(tmp_path / "base"), tmp_path / "m.gguf", tmp_path / "out"
    ptree("convert", base, file, "--drop=model.layers.1")
    command = "convert", file, out, "--to=safetensors", "--config-from", base
    assert "correct its --config" in refused("stale-config", out, *command)
    ptree(*command, "--config=num_hidden_layers=1")
    found, wanted = (loaded(transformers.LlamaForCausalLM, each) for each in (out, base))
    del wanted.model.layers[1]
    torch.testing.assert_close(found(TOKENS).logits, wanted(TOKENS).logits)
