"""Options that are right by themselves stay right together."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.models.samples import config_of, filled, names_in
from tests.support import normal

QUERY = "model.layers.0.self_attn.q_proj"
MODEL = {"config.json", "model.safetensors"}
ADAPTER = {
    "adapter_config.json": {"peft_type": "LORA", "r": 1, "lora_alpha": 1},
    "adapter_model.safetensors": {
        f"base_model.model.{QUERY}.lora_A.weight": normal((1, 8)),
        f"base_model.model.{QUERY}.lora_B.weight": normal((8, 1)),
    },
}


def llama(folder, seed=0, files=(), depth=1):
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (16, 8))
    for name in ("input_layernorm", "post_attention_layernorm"):
        shapes[f"model.layers.0.{name}"] = shapes["model.norm"] = (8,)
    for name in [f"self_attn.{x}" for x in "qkvo"] + [f"mlp.{x}" for x in ("up", "gate", "down")]:
        shapes[f"model.layers.0.{name}_proj"] = 8, 8
    shapes |= {k.replace(".0.", f".{n}."): x for n in range(depth) for k, x in shapes.items()}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 16}
    config |= dict.fromkeys(["hidden_size", "intermediate_size"], 8)
    config |= {"num_hidden_layers": depth, "num_attention_heads": 1}
    arrays = {f"{name}.weight": normal(shape, seed) for name, shape in shapes.items()}
    return filled(folder, {"config.json": config, "model.safetensors": arrays} | dict(files))


def test_quantised_weights_leave_the_state_of_training_behind(ptree, tmp_path):
    step = llama(tmp_path / "step", files={"optimizer.pt": "moments", "trainer_state.json": {}})
    done = ptree("convert", step, out := tmp_path / "out", "--quantize", "int8")
    assert names_in(out) == MODEL
    assert "optimizer.pt" in done.out + done.err


def test_codes_do_not_lose_the_config_that_explains_them(ptree, refused, tmp_path):
    ptree("convert", llama(tmp_path / "a"), codes := tmp_path / "codes", "--quantize", "int8")
    command = "convert", codes, (out := tmp_path / "out"), "--to", "safetensors"
    refused("quantized", out, *command, "--config", "quantization_config=")
    ptree(*command, "--dequantize")
    assert "quantization_config" not in config_of(out)


def test_layers_do_not_move_under_an_adapter_that_lies_beside_them(ptree, refused, tmp_path):
    source, out = llama(tmp_path / "a", files=ADAPTER, depth=2), tmp_path / "out"
    ptree("convert", source, half := tmp_path / "half", "--to", "safetensors", "--cast", "f16")
    assert names_in(half) == MODEL | ADAPTER.keys()
    command = "convert", source, out, "--to", "safetensors", "--drop", "model.layers.0"
    command += "--rename", "model.layers.1=model.layers.0"
    refused("adapter-beside", out, *command)
    ptree(*command, "--drop", "adapter_*")
    assert names_in(out) == MODEL


def test_a_quantised_merge_is_a_safetensors_folder_whatever_its_inputs(ptree, tmp_path):
    ptree("convert", llama(tmp_path / "a"), first := tmp_path / "torch", "--to", "torch")
    second, out = llama(tmp_path / "b", 1), tmp_path / "out"
    ptree("merge", first, second, "--average", "--quantize", "int8", "-o", out)
    assert load_file(out / "model.safetensors")[f"{QUERY}.weight"].dtype == np.int8
    assert "quantization_config" in config_of(out)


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


def test_an_adapter_beside_one_input_is_not_applied_to_the_average(ptree, refused, tmp_path):
    inputs, out = [llama(tmp_path / "a", 0, ADAPTER), llama(tmp_path / "b", 1)], tmp_path / "out"
    for order in inputs, inputs[::-1]:
        refused("adapter-beside", out, "merge", *order, "--average", "-o", out)
    ptree("merge", *inputs, "--average", "--drop", "adapter_*", "-o", out)
    assert names_in(out) == MODEL


def test_gguf_does_not_get_the_base_alone_of_a_model_with_an_adapter(refused, tmp_path):
    source, out = llama(tmp_path / "a", files=ADAPTER), tmp_path / "out.gguf"
    refused("adapter-beside", out, "convert", source, out)


def test_a_config_from_elsewhere_neither_brings_an_adapter_nor_loses_one(ptree, tmp_path):
    adapted, plain = llama(tmp_path / "a", files=ADAPTER), llama(tmp_path / "b", 1)
    for source, supplier in (adapted, plain), (plain, adapted):
        out = source.with_name(f"{source.name}-out")
        ptree("convert", source, out, "--to", "safetensors", "--config-from", supplier)
        assert names_in(out) == names_in(source)


@pytest.mark.parametrize("format", ["safetensors", "zarr"])
def test_a_shape_does_not_change_under_an_adapter_beside_it(format, ptree, refused, tmp_path):
    source, out = llama(tmp_path / "a", files=ADAPTER), tmp_path / "out"
    command = "convert", source, out, "--to", format
    command += "--pad", "lm_head.weight=24", "--pad", "model.embed_tokens.weight=24"
    refused("adapter-beside", out, *command)
    ptree(*command, "--drop", "adapter_*")
    ptree("convert", out, folder := tmp_path / "folder", "--to", "safetensors")
    assert config_of(folder)["vocab_size"] == 24


def test_an_adapter_keeps_both_factors_and_the_modules_that_it_lists(ptree, refused, tmp_path):
    config = ADAPTER["adapter_config.json"] | {"modules_to_save": ["lm_head"]}
    arrays = ADAPTER["adapter_model.safetensors"] | {"base_model.model.lm_head.weight": normal(8)}
    files = {"adapter_config.json": config, "adapter_model.safetensors": arrays}
    out = tmp_path / "out"
    command = "convert", filled(tmp_path / "a", files), out, "--to", "safetensors", "--drop"
    for part in "lora_A", "lm_head":
        assert part in refused("stale-config", out, *command, f"**.{part}")
    ptree(*command, "**.q_proj")
    ptree(*command, "**.lm_head", "--config", "modules_to_save=null", "--force")
    ptree(*command[:-1], "--rename", "base_model.model=base_model.model.text", "--force")


def test_models_differ_if_the_adapters_beside_them_do(ptree, tmp_path):
    doubled = {name: 2 * x for name, x in ADAPTER["adapter_model.safetensors"].items()}
    first, same = (llama(tmp_path / name, files=ADAPTER) for name in "ab")
    other = llama(tmp_path / "c", files=ADAPTER | {"adapter_model.safetensors": doubled})
    assert ptree("diff", first, same, "--json").json["not_compared"] == []
    assert "adapter_model.safetensors" in ptree("diff", first, other, status=1).out
