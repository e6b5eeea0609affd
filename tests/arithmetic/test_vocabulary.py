"""Merges match rows by token, untie heads, and reach the weights in sub-folders."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, strategies as st
from safetensors.torch import load_file, save_file

from ptreecli.lazy.gathered import GatheredArray
from ptreecli.lazy.memory import as_leaf
from tests.arithmetic.models import WORDS, llama, loaded, saved, tokenizer, trained
from tests.support import FIXTURES

CAUSAL, REPORTS = transformers.AutoModelForCausalLM, FIXTURES / "reports"


def tuned(folder, seed, words=WORDS, added=(), spare=0, **options):
    model = llama(vocab_size=len(words) + len(added) + spare)
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight.data = torch.randn_like(weight)
    own = tokenizer(words, added, **options)
    model.config.eos_token_id = model.generation_config.eos_token_id = own.eos_token_id
    return saved(folder, model, own)


def rows(folder):
    """Of the embedding and the head, by token, as the loaders see them."""
    model = loaded(CAUSAL, folder)
    table = torch.cat([model.model.embed_tokens.weight, model.lm_head.weight], 1)
    ids = transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
    return {token: table[id] for token, id in ids.items()}


def test_tokens_that_are_numbered_otherwise(ptree, tmp_path):
    case, options = REPORTS / "merge_other_tokenizer", ("--density", 1, "--weights", 0.4)
    base = ("--method", "dare", "--base", case / "base")
    assert ptree("merge", case / "other", *base, *options, "-o", tmp_path / "out").err == ""
    wanted = load_file(case / "expected.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), wanted)


@pytest.mark.parametrize("spare", [0, 8])
def test_a_token_is_averaged_among_those_that_have_it(ptree, tmp_path, spare):
    inputs = {
        tuned(tmp_path / "a", 1, added=["<a>"], spare=spare): 1,
        tuned(tmp_path / "b", 2, WORDS[:3] + WORDS[:2:-1], ["<b>", "<a>"]): 2,
        tuned(tmp_path / "c", 3, added=["<c>", "<b>"]): 5,
    }
    ptree("merge", *inputs, "--average", "--weights", "1,2,5", "-o", tmp_path / "out")
    theirs, wanted = [(rows(folder), weight) for folder, weight in inputs.items()], {}
    for token in [*WORDS, "<a>", "<b>", "<c>"]:
        having = [(each[token], weight) for each, weight in theirs if token in each]
        wanted[token] = sum(row * weight for row, weight in having) / sum(w for _, w in having)
    torch.testing.assert_close(rows(tmp_path / "out"), wanted)


def test_one_tokenizer_with_tables_that_are_padded_differently(ptree, tmp_path):
    a, b = tuned(tmp_path / "a", 1), tuned(tmp_path / "b", 2, spare=8)
    ptree("merge", a, b, "--average", "-o", tmp_path / "out")
    a, b = rows(a), rows(b)
    torch.testing.assert_close(rows(tmp_path / "out"), {x: (a[x] + b[x]) / 2 for x in a})


def test_chat_models_keep_their_template_and_end_token_over_a_plain_base(ptree, tmp_path):
    chat = {"eos_token": "<end>", "chat_template": "{{ messages[0].content }} <end>"}
    base, a = tuned(tmp_path / "base", 0), tuned(tmp_path / "a", 1, added=["<end>"], **chat)
    b, out = tuned(tmp_path / "b", 2, added=["<tool>", "<end>"], **chat), tmp_path / "out"
    assert "template" not in ptree("merge", a, b, "--method", "task", "--base", base, "-o", out).err
    ours, model = transformers.AutoTokenizer.from_pretrained(out), loaded(CAUSAL, out)
    said = ours.apply_chat_template([{"role": "user", "content": "<tool>"}])["input_ids"]
    assert ours.convert_ids_to_tokens(said) == ["<tool>", "<end>"]
    assert model.generation_config.eos_token_id == model.config.eos_token_id == said[1]
    base, a, b = map(rows, (base, a, b))
    wanted = {token: a[token] + b[token] - base[token] for token in WORDS}
    wanted |= {"<tool>": b["<tool>"], "<end>": (a["<end>"] + b["<end>"]) / 2}
    torch.testing.assert_close(rows(out), wanted)


@pytest.mark.remedy("other-tokenizer")
def test_tokenizers_that_cannot_be_joined_need_a_choice(ptree, refused, tmp_path):
    a, b = tuned(tmp_path / "a", 1, [*WORDS, "x"]), tuned(tmp_path / "b", 2, ["y", *WORDS])
    merge = ("merge", a, b, "--average", "-o", out := tmp_path / "out")
    assert "--config-from" in refused("other-tokenizer", out, *merge)
    ptree(*merge, "--config-from", b)
    a, b = rows(a), rows(b)
    torch.testing.assert_close(rows(out), {x: (a.get(x, row) + row) / 2 for x, row in b.items()})


def test_an_embedding_that_overwrites_another_brings_its_tokenizer(ptree, tmp_path):
    a, b = tuned(tmp_path / "a", 1), tuned(tmp_path / "b", 2, WORDS[::-1], ["<b>"])
    ptree("merge", a, b, "--overwrite", "-o", tmp_path / "out")
    torch.testing.assert_close(rows(tmp_path / "out"), rows(b))


@pytest.mark.parametrize("order", [("tied", "untied"), ("untied", "tied")])
def test_a_tied_model_and_an_untied_one_give_an_untied_merge(ptree, tmp_path, order):
    case = REPORTS / "merge_tied_untied"
    ptree("merge", *[case / name for name in order], "--average", "-o", tmp_path / "out")
    wanted, model = load_file(case / "expected.safetensors"), loaded(CAUSAL, tmp_path / "out")
    torch.testing.assert_close(model(wanted["input_ids"]).logits, wanted["logits"])
    assert not model.config.tie_word_embeddings


def test_the_weights_of_a_sentence_encoders_modules_count(ptree, tmp_path):
    a, dense = FIXTURES / "sentence_modules/encoder", "2_Dense/model.safetensors"
    b, stored = shutil.copytree(a, tmp_path / "b"), load_file(a / dense)
    save_file({name: 3 * x for name, x in stored.items()}, b / dense)
    assert "2_Dense" in ptree("diff", a, b, status=1).out
    ptree("merge", a, b, "--average", "--cast", "f64", "-o", tmp_path / "out")
    wanted = {name: 2 * x.double() for name, x in stored.items()}
    torch.testing.assert_close(load_file(tmp_path / "out" / dense), wanted, atol=1e-7, rtol=1e-6)
    root = [load_file(each / "model.safetensors").keys() for each in (a, tmp_path / "out")]
    assert root[0] == root[1]


@pytest.mark.remedy("unmerged")
def test_weights_that_would_come_from_the_first_input_alone(ptree, refused, tmp_path):
    a, b = (trained(llama(), tuned(tmp_path / str(n), n), n) for n in (1, 2))
    merge = ("merge", a, b, "--average", "-o", out := tmp_path / "out")
    assert "adapter_model.safetensors" in refused("unmerged", out, *merge)
    ptree(*merge, "--drop", "adapter_*")
    wanted = [load_file(each / "model.safetensors")["lm_head.weight"] for each in (a, b)]
    torch.testing.assert_close(loaded(CAUSAL, out).lm_head.weight, sum(wanted) / 2)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=20), st.integers(0, 1), st.data())
def test_any_window_of_gathered_rows_is_numpys(picks, axis, data):
    source = np.arange(36).reshape(6, 6)
    wanted = source.take(picks, axis)
    window = tuple(data.draw(st.slices(extent)) for extent in wanted.shape)
    ours = GatheredArray(as_leaf(source), np.array(picks), axis)
    np.testing.assert_array_equal(ours[window], wanted[window])
