"""GGUF files that are merged give one model, with one tokenizer."""

import gguf
import pytest

from tests.models.gguf import llamacpp
from tests.models.gguf.samples import PROMPT, byte_level, distance, edit_json, save_model

TEMPLATE = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"


@pytest.fixture(scope="module")
def root(ptree, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save_model(root / "plain")
    save_model(root / "tied", tie_word_embeddings=True)
    save_model(root / "chat", eos_token_id=byte_level().token_to_id("<|end|>"))
    edit_json(root / "chat/tokenizer_config.json", eos_token="<|end|>", chat_template=TEMPLATE)
    (tokenizer := byte_level()).add_special_tokens(["<other>"])
    save_model(root / "other", tokenizer=tokenizer, vocab_size=tokenizer.get_vocab_size() + 2)
    for name in ("plain", "tied", "chat", "other"):
        ptree("convert", root / name, root / f"{name}.gguf")
    return root


def tokenizer_of(file):
    fields = gguf.GGUFReader(file).fields.items()
    return {key: (x.contents(), x.types) for key, x in fields if key.startswith("tokenizer.")}


@pytest.mark.parametrize("order", [("chat", "plain"), ("plain", "chat")])
@pytest.mark.parametrize("method", ["--average", "--method=ties"])
def test_a_chat_template_comes_with_its_end_token(root, ptree, tmp_path, order, method):
    base = ["--base", root / "plain.gguf"] * (method != "--average")
    inputs = [root / f"{name}.gguf" for name in order]
    ptree("merge", *inputs, method, *base, "-o", out := tmp_path / "out.gguf")
    assert tokenizer_of(out) == tokenizer_of(root / "chat.gguf")


def test_the_embedding_that_stays_keeps_its_tokens(root, ptree, tmp_path):
    ptree("convert", root / "other.gguf", part := tmp_path / "part.zarr", "--select=blk.0")
    ptree("merge", root / "plain.gguf", part, "--overwrite", "-o", out := tmp_path / "out.gguf")
    assert tokenizer_of(out) == tokenizer_of(root / "plain.gguf")


def test_a_head_for_other_tokens_is_refused(root, ptree, refused, tmp_path):
    ptree("convert", root / "other.gguf", part := tmp_path / "part.zarr", "--select=output")
    out = tmp_path / "out.gguf"
    refused("other-tokenizer", out, "merge", root / "plain.gguf", part, "--overwrite", "-o", out)


@pytest.mark.parametrize("suffix", ["", ".gguf"])
def test_a_tied_model_overwrites_the_head_too(root, ptree, tmp_path, suffix):
    inputs = [root / f"{name}{suffix}" for name in ("plain", "tied")]
    ptree("merge", *inputs, "--overwrite", "-o", out := tmp_path / "out.gguf")
    assert distance(root / "tied", *llamacpp.logits(out, PROMPT)) < 1e-3


def test_an_embedding_without_its_head_is_not_taken_for_tied(root, ptree, tmp_path):
    ptree("convert", root / "plain.gguf", part := tmp_path / "part.zarr", "--select=token_embd")
    ptree("merge", root / "plain.gguf", part, "--overwrite", "-o", out := tmp_path / "out.gguf")
    assert distance(root / "plain", *llamacpp.logits(out, PROMPT)) < 1e-3


def test_dequantised_weights_go_with_the_quantised_models_config(root, ptree, tmp_path):
    ptree("convert", root / "plain", fp8 := tmp_path / "fp8", "--quantize=fp8")
    ptree("convert", fp8, plain := tmp_path / "plain", "--dequantize", "--to=safetensors")
    ptree("convert", plain, bare := tmp_path / "bare.safetensors")
    ptree("convert", bare, out := tmp_path / "out.gguf", "--config-from", fp8)
    assert distance(plain, *llamacpp.logits(out, PROMPT)) < 1e-3


@pytest.mark.parametrize("method", ["--average", "--overwrite"])
def test_a_tied_file_gets_the_head_of_an_untied_one(root, ptree, tmp_path, method):
    ptree("merge", root / "tied", root / "plain", method, "-o", wanted := tmp_path / "wanted")
    inputs = root / "tied.gguf", root / "plain.gguf"
    ptree("merge", *inputs, method, "-o", out := tmp_path / "out.gguf")
    assert distance(wanted, *llamacpp.logits(out, PROMPT)) < 1e-3
