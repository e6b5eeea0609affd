"""mergekit's files, against what mergekit itself has made of them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors import safe_open
from safetensors.torch import load_file

from tests.arithmetic.models import loaded
from tests.models.gguf.samples import edit_json

FIXTURES = Path(__file__).parents[1] / "fixtures" / "mergekit"
RESULTS = FIXTURES / "results"
CASES = yaml.safe_load((FIXTURES / "cases.yml").read_text())


@pytest.fixture(autouse=True)
def among_the_models(monkeypatch):
    monkeypatch.chdir(FIXTURES / "models")


def assert_is_mergekits(folder, case, rows=()):
    """`rows` has, for each of mergekit's ids, ours for the same token."""
    ours, theirs = map(load_file, [folder / "model.safetensors", RESULTS / f"{case}.safetensors"])
    for name in ours.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        ours[name][: len(rows)] = ours[name][[*rows]]
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("case", CASES)
def test_a_file_gives_mergekits_weights_config_and_tokenizer(ptree, tmp_path, case):
    (tmp_path / "m.yml").write_text(yaml.safe_dump(CASES[case], sort_keys=False))
    out = tmp_path / "out"
    assert "warning" not in ptree("merge", "--mergekit", tmp_path / "m.yml", "-o", out).err
    with safe_open(RESULTS / f"{case}.safetensors", "pt") as file:
        facts = json.loads(file.metadata()["facts"])
    assert json.loads((out / "config.json").read_text()) == facts["config"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    ours, theirs = tokenizer.get_vocab(), facts["vocabulary"]
    is_union = case in ("tokens-union", "tokens-chosen")  # mergekit's order varies by the run.
    assert ours.keys() == theirs.keys() if is_union else ours == theirs
    assert_is_mergekits(out, case, [ours[token] for token in sorted(theirs, key=theirs.get)])
    assert bool(tokenizer.chat_template) == bool(facts["prompts"])
    for chat, asks, text in facts["prompts"]:
        assert (
            tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=asks) == text
        )
    loaded(transformers.AutoModelForCausalLM, out)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("task", "--base base --weights 0.7,-0.4"),
        ("ties", "--base base --weights 1,2 --density 0.3,0.6"),
        ("dare-ties", "--base base --weights 0.7,0.6 --density 1"),
        ("slerp", "--weights 3,1"),
    ],
)
def test_the_flags_give_mergekits_weights(ptree, tmp_path, method, options):
    ptree("merge", "a", "b", "--method", method, *options.split(), "-o", tmp_path / "out")
    assert_is_mergekits(tmp_path / "out", f"plain-{method}")


def test_auto_takes_the_default_among_named_templates(ptree, tmp_path):
    plain = FIXTURES / "models" / "base"
    tuned, out = shutil.copytree(plain, tmp_path / "tuned"), tmp_path / "out"
    named = {"default": "<{{ messages[0].content }}>", "tool_use": "tools"}
    listed = [{"name": name, "template": text} for name, text in named.items()]
    edit_json(tuned / "tokenizer_config.json", chat_template=listed)
    models = [{"model": str(each), "parameters": {"weight": 1}} for each in (plain, tuned)]
    recipe = {"merge_method": "linear", "models": models, "chat_template": "auto"}
    (tmp_path / "m.yml").write_text(yaml.safe_dump(recipe))
    ptree("merge", "--mergekit", tmp_path / "m.yml", "-o", out)
    tokenizer, chat = transformers.AutoTokenizer.from_pretrained(out), [{"content": "x"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<x>"
