import json

import gguf
import pytest
import transformers
from tokenizers import AddedToken, normalizers, pre_tokenizers as splitters

from ptreecli.models.gguf.tokenizer import _SPLITTERS
from tests.models.gguf import llamacpp, samples
from tests.models.gguf.samples import HARD_TEXT, byte_level, edit_json, sentencepiece, split_by

DIGITS = splitters.Sequence([splitters.Digits(individual_digits=True), samples.GPT2])
KINDS = {
    "gpt-2": byte_level,
    "smollm": lambda: byte_level(DIGITS),
    "llama-bpe": lambda: byte_level(split_by(samples.LLAMA3), whole_words=True, first=True),
    "dbrx": lambda: byte_level(split_by(samples.LLAMA3, "removed", invert=True)),
    "qwen2": lambda: byte_level(split_by(samples.QWEN2), normalizer=normalizers.NFC()),
    "Llama 2": lambda: sentencepiece(prefix=True),
    "Phi-3": lambda: sentencepiece(prefix=True, rstrip=True),
    "Gemma": lambda: sentencepiece(splitter=splitters.Split(" ", "merged_with_previous")),
    "no prefix": lambda: sentencepiece(splitter=metaspace("never")),
}


def metaspace(scheme):
    return splitters.Metaspace(prepend_scheme=scheme, split=False)


@pytest.fixture
def folder_with(tmp_path):
    # llama.cpp takes a model's name for a sign of its tokenizer.
    return lambda tokenizer: samples.save_model(tmp_path / "phi3-tune", tokenizer=tokenizer)


def keys_of(file):
    return {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items()}


def test_every_splitter_has_a_case():
    assert set(_SPLITTERS.values()) <= KINDS.keys()


@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_the_ids_of_tokenizers(kind, folder_with, ptree, tmp_path):
    ptree("convert", folder_with(tokenizer := KINDS[kind]()), file := tmp_path / "m.gguf")
    for text in HARD_TEXT, " " + HARD_TEXT:
        found = [*map(tokenizer.id_to_token, llamacpp.tokenize(file, text))]
        assert found == [*map(tokenizer.id_to_token, tokenizer.encode(text).ids)]


def test_the_hard_text_tells_all_kinds_apart():
    found = {tuple(KINDS[kind]().encode(HARD_TEXT).tokens) for kind in KINDS if kind != "no prefix"}
    assert len(found) == len(KINDS) - 1


@pytest.mark.parametrize(
    ("choice", "text"),
    [("false", f"<|end|>{HARD_TEXT}"), ("true", samples.PROMPT)],
    ids=["chat", "plain"],
)
def test_a_space_at_the_start_alone_is_the_users_choice(
    choice, text, folder_with, ptree, refused, tmp_path
):
    tokenizer, file = sentencepiece(splitter=metaspace("first")), tmp_path / "m.gguf"
    command = "convert", folder_with(tokenizer), file
    assert "tokenizer.ggml.add_space_prefix=false" in refused("gguf-differs", file, *command)
    ptree(*command, "--config", f"tokenizer.ggml.add_space_prefix={choice}")
    assert llamacpp.tokenize(file, text) == tokenizer.encode(text).ids


def test_an_unknown_splitter_can_be_named(folder_with, ptree, refused, tmp_path):
    tokenizer = byte_level(split_by(samples.QWEN2.replace(r"|\p{N}|", r"|\p{N}{1}|")))
    command = "convert", folder_with(tokenizer), (file := tmp_path / "m.gguf")
    assert "--config tokenizer.ggml.pre=NAME" in refused("gguf-differs", file, *command)
    ptree(*command, "--config", "tokenizer.ggml.pre=qwen2")
    assert llamacpp.tokenize(file, HARD_TEXT) == tokenizer.encode(HARD_TEXT).ids


@pytest.mark.parametrize("name", ["tekken", "gpt-4o"])
def test_a_splitter_that_llama_cpp_only_nears_must_be_accepted(
    name, folder_with, ptree, refused, tmp_path
):
    is_tekken, file = name == "tekken", tmp_path / "m.gguf"
    splitter = split_by(samples.TEKKEN if is_tekken else samples.GPT4O)
    command = "convert", folder_with(tokenizer := byte_level(splitter, whole_words=is_tekken)), file
    assert f"--config tokenizer.ggml.pre={name}" in refused("gguf-differs", file, *command)
    ptree(*command, "--config", f"tokenizer.ggml.pre={name}")
    plain = HARD_TEXT.encode("ascii", "ignore").decode()
    assert llamacpp.tokenize(file, plain) == tokenizer.encode(plain).ids
    assert llamacpp.tokenize(file, HARD_TEXT) != tokenizer.encode(HARD_TEXT).ids


def with_token(tokenizer, **flags):
    tokenizer.add_tokens([AddedToken("<new>", **flags)])
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "named"),
    [
        (lambda: byte_level(normalizer=normalizers.Lowercase()), "Lowercase"),
        (lambda: byte_level(splitters.ByteLevel(add_prefix_space=True)), "add_prefix_space"),
        (lambda: with_token(byte_level(), lstrip=True), "'lstrip' of the added token '<new>'"),
        (lambda: with_token(sentencepiece(prefix=True), normalized=True), "'normalized'"),
        (lambda: sentencepiece(splitter=splitters.Digits()), "Digits"),
    ],
)
def test_other_tokenizers_are_refused(tokenizer, named, folder_with, refused, tmp_path):
    file = tmp_path / "m.gguf"
    assert named in refused("gguf-differs", file, "convert", folder_with(tokenizer()), file)


def test_llama_cpp_stops_at_every_end_token(folder_with, ptree, refused, tmp_path):
    tokenizer, file = byte_level(), tmp_path / "m.gguf"
    tokenizer.add_special_tokens(["<stop>", "<halt>", "<cease>"])
    folder, ends = folder_with(tokenizer), ["<|endoftext|>", "<|end|>", "<halt>", "</s>"]
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "<stop>"})
    edit_json(folder / "generation_config.json", eos_token_id=[*map(tokenizer.token_to_id, ends)])
    ptree("convert", folder, file)
    assert llamacpp.end_tokens(file) == {"<stop>", *ends}
    edit_json(folder / "config.json", eos_token_id=tokenizer.token_to_id("<cease>"))
    assert "three end tokens" in refused(
        "gguf-differs", tmp_path / "n.gguf", "convert", folder, tmp_path / "n.gguf"
    )


def test_chat_templates_come_from_wherever_transformers_keeps_them(folder_with, ptree, tmp_path):
    folder, file = folder_with(byte_level()), tmp_path / "m.gguf"
    listed = [{"name": "default", "template": "old"}, {"name": "tool_use", "template": "tools"}]
    edit_json(folder / "tokenizer_config.json", chat_template=listed)
    (folder / "chat_template.jinja").write_text("{{ 'é' }}", encoding="utf-8")
    assert ptree("convert", folder, file, "--json").json["left_out"] == []
    assert {key: value for key, value in keys_of(file).items() if "chat" in key} == {
        "tokenizer.chat_template": "{{ 'é' }}",
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.chat_templates": ["tool_use"],
    }


def test_there_is_one_token_for_each_row(folder_with, ptree, tmp_path):
    folder, file = folder_with(tokenizer := byte_level()), tmp_path / "m.gguf"
    rows = json.loads((folder / "config.json").read_text())["vocab_size"]
    ptree("convert", folder, file)
    assert keys_of(file)["tokenizer.ggml.token_type"][-5:] == [3, 4, 5, 5, 5]
    tokenizer.add_tokens(["<a>", "<b>", "<c>", "<image>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    done = ptree("convert", folder, file, "--force", "--json")
    assert [each["name"] for each in done.json["left_out"]] == ["<image>"]
    assert len(keys_of(file)["tokenizer.ggml.tokens"]) == rows


def test_a_token_that_only_the_tokenizers_config_adds_is_one(folder_with, ptree, tmp_path):
    folder, file = folder_with(tokenizer := byte_level()), tmp_path / "m.gguf"
    added = {tokenizer.get_vocab_size(): {"content": "<think>", "special": False}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    ptree("convert", folder, file)
    wanted = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode("<think>a")
    assert llamacpp.tokenize(file, "<think>a") == wanted == [*added, wanted[-1]]
