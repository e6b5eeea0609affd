"""Holds `quantize` against `llama-quantize`."""

import pytest

from ptreecli.models.gguf.mix import MIXES
from tests.models.gguf import llamacpp
from tests.models.gguf.samples import PROMPT, distance, load, save_model
from tests.models.gguf.test_tokenizers import keys_of

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.05}
NARROW = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
MODELS = {
    "deep": ("llama", WIDE | {"num_hidden_layers": 9, "head_dim": 8}),
    "tied, short rows": ("qwen3", {"tie_word_embeddings": True, "num_hidden_layers": 4}),
    "70B's depth": ("llama", NARROW | {"num_hidden_layers": 80}),
    "eight experts": ("mixtral", NARROW | {"num_hidden_layers": 4}),
    "fused": ("phi3", NARROW | {"num_hidden_layers": 8}),
}


@pytest.mark.parametrize("model", MODELS)
def test_types_and_errors_are_those_of_llama_quantize(model, ptree, tmp_path):
    folder = save_model(tmp_path / "in", MODELS[model][0], **MODELS[model][1])
    ptree("convert", folder, exact := tmp_path / "exact.gguf")
    for mix in MIXES if model in ("deep", "tied, short rows") else ["q4_k_m", "q5_k_m"]:
        ptree("convert", folder, file := tmp_path / f"{mix}.gguf", "--quantize", mix)
        peer = llamacpp.quantized(exact, mix)
        ours, theirs = llamacpp.tensors(file), llamacpp.tensors(peer)
        types = [{n: x.tensor_type.name for n, x in each.items()} for each in (ours, theirs)]
        assert types[0] == types[1]
        for name in [name for name, kind in types[0].items() if not kind.endswith("K")]:
            assert ours[name].data.tobytes() == theirs[name].data.tobytes()
        if "Q6_K" in types[0].values():
            assert llamacpp.weight_error(file, exact) < llamacpp.weight_error(peer, exact)
            assert keys_of(file)["general.file_type"] == keys_of(peer)["general.file_type"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), **WIDE)


def test_the_way_back_gives_the_model_that_llama_cpp_runs(folder, ptree, tmp_path):
    file, back = tmp_path / "m.gguf", tmp_path / "back"
    done = ptree("convert", folder, file, "--quantize", "q4_k_m", "--json")
    assert "warning" not in done.err and done.json["quantization"]
    command = "convert", file, back, "--to", "safetensors", "--config-from", folder
    assert "--dequantize" in ptree(*command, status=2).err
    ptree(*command, "--dequantize", "--cast", "bf16")
    assert str(load(back).dtype) == "torch.bfloat16"
    result = llamacpp.logits(file, PROMPT)  # It also rounds activations, to 8 bits.
    assert distance(back, *result) < 0.04 < distance(folder, *result)


def test_a_gguf_file_is_quantised_as_its_folder_is(folder, ptree, tmp_path):
    plain, direct, later, again = (tmp_path / f"{name}.gguf" for name in "abcd")
    ptree("convert", folder, plain)
    ptree("convert", folder, direct, "--quantize", "q5_k_m", "--max-memory", "2MiB")
    ptree("convert", plain, later, "--quantize", "q5_k_m")
    assert direct.read_bytes() == later.read_bytes()
    assert "--dequantize" in ptree("convert", later, again, "--quantize", "q8_0", status=2).err
    ptree("convert", later, again, "--dequantize", "--cast", "f16")
    assert keys_of(again)["general.file_type"] == 1
    assert distance(folder, *llamacpp.logits(again, PROMPT)) < 0.2


def test_rows_that_fit_no_block_stay_float16(ptree, tmp_path):
    folder = save_model(tmp_path / "in", intermediate_size=40)
    ptree("convert", folder, file := tmp_path / "m.gguf", "--quantize", "q8_0")
    assert llamacpp.tensors(file)["blk.0.ffn_down.weight"].tensor_type.name == "F16"
    assert distance(folder, *llamacpp.logits(file, PROMPT)) < 0.1
