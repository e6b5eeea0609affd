"""Options that are right by themselves stay right together."""

from tests.models.samples import filled, names_in
from tests.support import normal

QUERY = "model.layers.0.self_attn.q_proj"
MODEL = {"config.json", "model.safetensors"}


def llama(folder, seed=0, files=()):
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (16, 8))
    for name in ("input_layernorm", "post_attention_layernorm"):
        shapes[f"model.layers.0.{name}"] = shapes["model.norm"] = (8,)
    for name in [f"self_attn.{x}" for x in "qkvo"] + [f"mlp.{x}" for x in ("up", "gate", "down")]:
        shapes[f"model.layers.0.{name}_proj"] = 8, 8
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 16}
    config |= dict.fromkeys(["hidden_size", "intermediate_size"], 8)
    config |= dict.fromkeys(["num_hidden_layers", "num_attention_heads"], 1)
    arrays = {f"{name}.weight": normal(shape, seed) for name, shape in shapes.items()}
    return filled(folder, {"config.json": config, "model.safetensors": arrays} | dict(files))


def test_quantised_weights_leave_the_state_of_training_behind(ptree, tmp_path):
    step = llama(tmp_path / "step", files={"optimizer.pt": "moments", "trainer_state.json": {}})
    done = ptree("convert", step, out := tmp_path / "out", "--quantize", "int8")
    assert names_in(out) == MODEL
    assert "optimizer.pt" in done.out + done.err


def test_a_part_does_not_replace_the_weights_under_a_whole_models_config(ptree, tmp_path):
    source, old = llama(tmp_path / "a"), llama(tmp_path / "b", 1)
    before = (old / "model.safetensors").read_bytes()
    part = "--select", "model.layers.0", "--to", "safetensors", "--force"
    assert "[stale-config]" in ptree("convert", source, old, *part, status=2).err
    assert (old / "model.safetensors").read_bytes() == before
    ptree("convert", source, out := tmp_path / "out", *part)
    assert names_in(out) == {"model.safetensors"}
    ptree("convert", source, old, "--drop", "config.json", "--to", "safetensors", "--force")
    assert names_in(old) == MODEL
