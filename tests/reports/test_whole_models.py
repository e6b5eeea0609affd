"""`diff` and lock files count all that decides what a model computes, or what a dataset means."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import ptreecli as pt
from tests.formats.test_datasets import weather
from tests.support import normal, saved

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
TOKENIZER = {"model": {"vocab": {"a": 0, "b": 1}, "merges": ["a b"]}, "added_tokens": []}
FILES = {
    "config.json": {"hidden_act": "silu", "rope": {"theta": 1e4}, "torch_dtype": "float32"},
    "tokenizer.json": TOKENIZER,
    "tokenizer_config.json": {"eos_token": "b", "chat_template": "one\ntwo"},
}
CONFIG = FILES["config.json"]
SPECIAL = {"id": 2, "content": "<end>", "special": True}


@pytest.fixture
def model(tmp_path):
    def make(name, changed={}):  # noqa: B006
        folder = saved(tmp_path / name, {"w": normal((4, 2))}, format="safetensors")
        for file, content in (FILES | changed).items():
            (folder / file).write_text(content if isinstance(content, str) else json.dumps(content))
        return folder

    return make


@pytest.fixture
def locked(ptree, tmp_path):
    def lock(path):
        (tmp_path / "lock.json").write_text(ptree("inspect", path, "--json", "--digest").out)
        return tmp_path / "lock.json"

    return lock


@pytest.mark.parametrize(
    ("changed", "found"),
    [
        ({"config.json": CONFIG | {"rope": {"theta": 5}}}, ["key", "rope.theta", "10000.0", "5"]),
        (
            {"tokenizer.json": TOKENIZER | {"added_tokens": [SPECIAL]}},
            ["token", "<end>", None, '[2, "special"]'],
        ),
        ({"chat_template.jinja": "one\n2"}, ["line", "2", "two", "2"]),
        ({"generation_config.json": {"top_k": 1}}, ["key", "top_k", None, "1"]),
        ({"tekken.json": {"vocab": ["a"]}}, ["file", "present", None, "true"]),
        ({"modules.json": [{"path": ""}]}, ["key", "0.path", None, '""']),
    ],
)
def test_a_changed_file_counts(ptree, model, locked, changed, found):
    first, second = model("a"), model("b", changed)
    report = ptree("diff", first, second, "--json", status=1).json
    assert [list(each.values()) for each in report["files"]] == [[*changed, *found]]
    assert found[1] in ptree("diff", first, second, status=1).out
    assert pt.diff(first, second, select="w").equal
    assert pt.diff(first, second / "model.safetensors").equal
    (finding,) = pt.validate(second, against=locked(first)).findings
    assert (finding["code"], finding["file"]) == ("wrong-file", str(second / next(iter(changed))))


def test_another_spelling_of_the_same_model_is_equal(model, locked):
    config = {"dtype": "float32", "rope": {"theta": 1e4}, "hidden_act": "silu"}
    respelt = {
        "config.json": config | {"transformers_version": "9", "_name_or_path": "elsewhere"},
        "tokenizer.json": TOKENIZER
        | {"model": {"merges": [["a", "b"]], "vocab": {"b": 1, "a": 0}}},
        "tokenizer_config.json": {"eos_token": "b"},
        "chat_template.jinja": "one\ntwo",
        "vocab.json": {"a": 0, "b": 1},
    }
    first, second = model("a"), model("b", respelt)
    assert pt.diff(first, second).equal
    assert pt.validate(second, against=locked(first), strict=True).ok


def test_a_lost_tokenizer_counts(model, locked):
    first, second = model("a"), model("b")
    for file in second.glob("tokenizer*"):
        file.unlink()
    assert not pt.diff(first, second).equal
    lost = {each["file"] for each in pt.validate(second, against=locked(first)).findings}
    assert f"{second}/tokenizer.json" in lost


def test_a_lock_file_without_files_still_works(model, locked):
    lock = locked(model("a"))
    old = {
        k: v for k, v in json.loads(lock.read_text()).items() if k not in ("files", "attributes")
    }
    lock.write_text(json.dumps(old))
    assert pt.validate(model("b", {"config.json": {}}), against=lock, strict=True).ok


@pytest.mark.parametrize(
    ("array", "attribute", "value"),
    [
        ("t2m", "units", "degC"),
        ("t2m", "add_offset", 3.0),
        ("time", "units", "days since 2021-01-01"),
    ],
)
def test_a_changed_attribute_counts(ptree, locked, tmp_path, array, attribute, value):
    weather().to_zarr(first := tmp_path / "a.zarr", consolidated=False)
    second = shutil.copytree(first, tmp_path / "b.zarr")
    document = json.loads((file := second / array / "zarr.json").read_text())
    document["attributes"][attribute] = value
    file.write_text(json.dumps(document))
    assert attribute in ptree("diff", first, second, status=1).out
    assert pt.validate(first, against=locked(first), strict=True).ok
    for reference in (locked(first), first):
        assert (
            f"{attribute} of {array}"
            in ptree("validate", second, "--against", reference, status=1).out
        )


def test_other_dtypes_and_grown_arrays_get_their_figures_and_rank(ptree, tmp_path):
    first = {"cast": normal((8, 4)), "embed": normal((6, 4), 1), "moved": normal((8, 4), 2)}
    grown = np.concatenate([first["embed"] * 2, normal((3, 4))])
    second = {"cast": first["cast"].astype("f2"), "embed": grown, "moved": first["moved"] * 1.25}
    paths = saved(tmp_path / "a.npz", first), saved(tmp_path / "b.npz", second)
    cast, embed, moved = pt.diff(*paths).changes
    assert 0 < cast["rel_l2"] < 1e-3 and moved["rel_l2"] == pytest.approx(0.2)
    assert (embed["change"], embed["elements"], embed["rel_l2"]) == (
        "shape",
        24,
        pytest.approx(0.5),
    )
    ranked = ptree("diff", *paths, status=1).out.partition("  rel L2")[2].splitlines()[1:4]
    assert [line.split()[0] for line in ranked] == ["embed", "moved", "cast"]


@pytest.fixture
def llama(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 8}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
    llama.save_pretrained(tmp_path / "base")
    return llama


def test_an_adapter_stands_for_the_model_with_it_folded_in(llama, tmp_path):
    import peft

    before = llama.model.layers[0].self_attn.q_proj.weight.detach().clone()
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    (tuned := peft.get_peft_model(llama, config)).save_pretrained(tmp_path / "adapter")
    after = tuned.merge_and_unload().model.layers[0].self_attn.q_proj.weight.detach()
    report = pt.diff(tmp_path / "base", tmp_path / "adapter")
    (change,) = report.changes
    assert change["rel_l2"] == pytest.approx(float(torch.dist(before, after) / after.norm()), 1e-4)
    assert not report.files


def test_dequantize_shows_what_quantising_cost(llama, tmp_path):
    pt.convert(tmp_path / "base", tmp_path / "int8", format="safetensors", quantize="int8")
    report = pt.diff(tmp_path / "base", tmp_path / "int8", dequantize=True)
    assert [each["change"] for each in report.changes] == ["values"] * 7 and not report.files
    assert all(1e-3 < each["rel_l2"] < 1e-2 for each in report.changes)
