"""Recipes: the documented one, reversal, and faults in the file."""

import json
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import ptreecli as pt
from ptreecli import edits
from tests.support import assert_same, normal, saved
from tests.tiny_llama import DEPTH, NORMS, PROJECTIONS, save_llama

LLAMA = Path(__file__).parents[2] / "docs" / "llama.toml"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"))


def scanned(weights):
    def stacked(name):
        return np.stack([weights[f"model.layers.{n}.{name}.weight"].T for n in range(DEPTH)])

    layers = {name: {"scale": stacked(name)} for name in NORMS}
    for block, names in PROJECTIONS.items():
        layers[block] = {name: {"kernel": stacked(f"{block}.{name}")} for name in names}
    return {
        "embed_tokens": {"embedding": weights["model.embed_tokens.weight"]},
        "layers": layers,
        "norm": {"scale": weights["model.norm.weight"]},
    }


def recipe(folder, *steps):
    """Each step is the lines of its table, with semicolons between them."""
    text = "".join("[[step]]\n" + step.replace("; ", "\n") + "\n" for step in steps)
    (folder / "recipe.toml").write_text(text)
    return folder / "recipe.toml"


def test_the_llama_recipe_goes_to_orbax_and_back(ptree, llama, tmp_path):
    (folder, weights), flax, back = llama, tmp_path / "flax", tmp_path / "back"
    (warning,) = ptree("convert", folder, flax, "--to", "orbax", "--recipe", LLAMA).err.splitlines()
    assert warning.startswith("left out config.json, tokenizer.json:")
    assert_same(ocp.StandardCheckpointer().restore(flax), {"params": scanned(weights)})
    ptree("convert", flax, back, "--to", "safetensors", "--recipe", LLAMA, "--reverse")
    assert_same(safetensors.numpy.load_file(back / "model.safetensors"), weights)
    ptree("diff", folder, back)


@pytest.mark.parametrize(("kind", "block"), [("mixtral", "block_sparse_moe"), ("qwen2_moe", "mlp")])
def test_the_llama_recipe_takes_in_a_head_and_gates(kind, block, tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 2, "vocab_size": 11}
    sizes |= dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_experts"], 2)
    sizes |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 6)
    config = transformers.AutoConfig.for_model(kind, num_local_experts=2, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    weights = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    flax = pt.load(tmp_path, recipe=LLAMA, flat=True)
    assert all(name.startswith("params.") and not name.endswith("weight") for name in flax)
    assert_same(flax["params.lm_head.kernel"], weights["lm_head.weight"].T)
    gate = weights[f"model.layers.1.{block}.gate.weight"]
    assert_same(flax[f"params.layers.{block}.gate.kernel"][1], gate.T)
    state = {name: np.zeros_like(array) for name, array in flax.items()}
    pt.load(tmp_path, into=state, recipe=[LLAMA])
    assert_same(state, flax)
    back = edits.apply_recipe(pt.load(tmp_path, recipe=LLAMA), LLAMA, reverse=True)
    assert_same(back, pt.load(tmp_path))


def test_an_optional_step_is_passed_over_only_if_it_finds_nothing(tmp_path):
    file = recipe(tmp_path, 'concat = ["q", "k"]; to = "qk"; optional = true')
    for tree in ({"v": np.ones(2)}, {"qk": np.ones(2)}):
        assert_same(edits.apply_recipe(tree, file), tree)
    with pytest.raises(pt.PtreeError, match="nothing matches 'k'"):
        edits.apply_recipe({"q": np.ones(2)}, file)


def test_the_hubs_tools_read_a_sharded_model_folder(ptree, llama, tmp_path):
    (folder, weights), out = llama, tmp_path / "out"
    ptree("convert", folder, out, "--to", "safetensors", "--max-shard-size", "4KiB")
    index = json.loads((out / huggingface_hub.constants.SAFETENSORS_INDEX_FILE).read_text())
    files, found = sorted(set(index["weight_map"].values())), {}
    for number, file in enumerate(files, 1):
        suffix = f"-{number:05}-of-{len(files):05}"
        assert file == huggingface_hub.constants.SAFETENSORS_WEIGHTS_FILE_PATTERN.format(
            suffix=suffix
        )
        parsed = huggingface_hub.parse_local_safetensors_file_metadata(out / file)
        assert parsed.metadata["format"] == "pt"
        assert {index["weight_map"][name] for name in parsed.tensors} == {file}
        found |= safetensors.numpy.load_file(out / file)
    assert len(files) > 2
    assert_same(found, weights)
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in weights.values())
    for name in ("config.json", "tokenizer.json"):
        assert (out / name).read_bytes() == (folder / name).read_bytes()


def test_a_dry_run_shows_old_and_new_names_and_shapes(ptree, tmp_path):
    layer = {"q": normal((2, 3)), "k": normal((1, 3)), "junk": normal(1)}
    source = saved(tmp_path / "in", {"h": [layer] * 3, "e": [normal(1), normal(1)], "step": 1})
    file = recipe(
        tmp_path,
        'drop = "**.junk"',
        'concat = ["h.*.q", "h.*.k"]; to = "h.*.qk"',
        'stack = "h.{i}"; to = "h"',
        'rename = "e.1"; to = "e.2"',
        'set = "step"; to = 2',
        'set = "name"; to = "x"',
    )
    outcome = ptree("convert", source, tmp_path / "out", "--recipe", file, "--dry-run")
    lines = [" ".join(line.split()) for line in outcome.out.partition("would")[0].splitlines()]
    assert sorted(lines) == [
        "(new) -> name str 'x'",
        "e.1 f32[1] -> e.2 f32[1]",
        "h.{0..2}.junk f32[1] -> (dropped)",
        "h.{0..2}.k f32[1, 3] -> h.qk f32[3, 3, 3]",
        "h.{0..2}.q f32[2, 3] +",
        "step int 1 -> step int 2",
    ]
    assert not (tmp_path / "out").exists()


def test_every_kind_of_reversible_step_is_undone(ptree, tmp_path):
    tree = {
        f"l{n}": {name: normal((size, 6), n + size) for name, size in [("q", 4), ("k", 2)]}
        for n in (1, 2, 3)
    }
    file = recipe(
        tmp_path,
        'concat = ["*.q", "*.k"]; to = "*.qk"; sizes = [4, -1]',
        'reshape = "*.qk"; from = [-1, 6]; to = [-1, 2, 3]',
        'transpose = "*.qk"; axes = [-1, 0, 1]',
        'stack = "l{i}"; to = "all"; axis = -1; start = 1',
        'cast = "f64"; from = "f32"',
        'split = "all.qk"; to = ["a", "b"]; axis = 1',
        'unstack = "b"; to = "b.{n}"; axis = 2',
        'rename = "b.{n}"; to = "c_{n}"',
    )
    there, back = tmp_path / "there", tmp_path / "back"
    assert not ptree("convert", saved(tmp_path / "in", tree), there, "--recipe", file).err
    fused = [np.vstack([each["q"], each["k"]]).reshape(6, 2, 3) for each in tree.values()]
    a, b = np.split(np.stack([x.transpose(2, 0, 1) for x in fused], -1).astype("f8"), 2, 1)
    assert_same(pt.load(there), {"a": a, "c_0": b[:, :, 0], "c_1": b[:, :, 1]})
    ptree("convert", there, back, "--recipe", file, "--reverse")
    assert_same(pt.load(back), tree)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    tree = {"model": {"a": normal((2, 3)), "b": normal((2, 3))}, "head": normal(3)}
    return saved(tmp_path_factory.mktemp("small") / "in", tree)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ('drop = "a"', "what it dropped is gone"),
        ('select = "a"', "what it left out is gone"),
        ('set = "a"; to = 1', "the value that it replaced is gone"),
        ('cast = "bf16"', "the old dtype is not known"),
        ('cast = "a"; from = "bf16"; to = "f16"', "float16 does not hold every value"),
        ('cast = "a"; from = "i8"; to = "u32"', "uint32 does not hold every value"),
        ('cast = "a"; from = "i64"; to = "f64"', "float64 does not hold every value"),
        ('reshape = "a"; to = [6]', "the old shape is not known"),
        ('concat = ["a", "b"]; to = "c"', "the sizes of the parts are not known"),
        ('rename = "*.{x}"; to = "{x}"', "do not have the same captures"),
        ('rename = "{x}"; to = "{x}.{x}"', "do not have the same captures"),
    ],
)
def test_reverse_names_the_step_without_an_inverse(ptree, small, tmp_path, step, reason):
    file = recipe(tmp_path, 'rename = "x"; to = "y"', step)
    error = ptree("convert", small, tmp_path / "out", "--recipe", file, "--reverse", status=2).err
    assert f"step 2 ({step.split()[0]}): cannot be reversed" in error and reason in error


def test_a_reversed_rename_must_really_be_one(ptree, small, tmp_path):
    file = recipe(tmp_path, 'rename = "model.*"; to = "head"')
    ptree(
        "convert",
        small,
        tmp_path / "out",
        "--recipe",
        file,
        "--reverse",
        status=2,
        saying="cannot be reversed",
    )
    # The step moves all of `model`, so no checkpoint that it made can hold `model.a`.
    file = recipe(tmp_path, 'rename = "model.*"; to = "h*"')
    error = ptree("convert", small, tmp_path / "out", "--recipe", file, "--reverse", status=2).err
    assert "step 1 (rename), reversed: model.a: cannot be reversed" in error


def test_going_forwards_tells_of_what_would_not_come_back(ptree, small, tmp_path):
    file = recipe(tmp_path, 'rename = "model"; to = ""')
    outcome = ptree("convert", small, tmp_path / "out", "--recipe", file)
    assert "step 1 (rename): --reverse would not bring back head" in outcome.err


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ('transpose = "model"; axis = 1', "(transpose): has the unknown key 'axis'"),
        ('renmae = "a"; to = "b"', "Did you mean 'rename'?"),
        ('to = "b"', "names no edit"),
        ('drop = "head"; select = "model"', "has several edits: drop, select"),
        ('rename = "model"', "needs the key 'to'"),
        ("drop = []", "needs at least one pattern"),
        ('reshape = "head"; to = "3"', "'to' must be a list of integers, not '3'"),
        ('reshape = "head"; to = [3.0]', "'to' must be a list of integers"),
        ('unstack = "head"; to = "h{i}"; axis = true', "'axis' must be an integer"),
        ('split = "head"; to = ["a", "b"]; sizes = [3]', "names 2 parts, but has the sizes [3]"),
        ('split = "head"; to = ["a", "b"]; sizes = [4, -1]', "(split): head: axis 0 of f32[3]"),
        ('concat = "model.*"; to = "c"', "at least two parts"),
        ('concat = ["model.a", "model.b"]; to = "c"; sizes = [1, 3]', "the sizes [2, 2]"),
        ('reshape = "model"; to = [6]; from = [3, 2]', "model.a: is f32[2, 3], and the step"),
        ('cast = "f64"; from = "f16"', "(cast): head: is float32, and the step expects float16"),
        ('drop = "modle"', "(drop): nothing matches 'modle'"),
    ],
)
def test_a_bad_step_is_named_before_any_write(ptree, small, tmp_path, step, message):
    file = recipe(tmp_path, 'transpose = "model.a"; axes = [0, 1]', step)
    error = ptree("convert", small, tmp_path / "out", "--recipe", file, status=2).err
    assert f"{file}, step 2" in error and message in error
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "has no list of steps"),
        (b"[step]\ndrop = 'head'", "has no list of steps"),
        (b"[[steps]]\ndrop = 'head'", "Did you mean 'step'?"),
        (b"[[step]]\ndrop = head", "line 2"),
        (b"[[step]]\ndrop = 'h\xe9ad'", "line 2 is not UTF-8"),
    ],
)
def test_a_bad_file_is_named(ptree, small, tmp_path, content, message):
    file = tmp_path / "recipe.toml"
    if content is not None:
        file.write_bytes(content)
    error = ptree("convert", small, tmp_path / "out", "--recipe", file, status=2).err
    assert str(file) in error and message.lower() in error.lower()


def test_a_recipe_as_windows_saves_it(tmp_path):
    text, file = '# Größe\r\n[[step]]\r\nrename = "a"\r\nto = "ä"\r\n', tmp_path / "recipe.toml"
    file.write_bytes(text.encode("utf-8-sig"))
    assert edits.apply_recipe({"a": 1}, file) == {"ä": 1}
    file.write_bytes(text.encode("utf-16"))
    with pytest.raises(pt.PtreeError, match="Save it as UTF-8"):
        edits.apply_recipe({"a": 1}, file)


def test_a_cast_that_overflows_is_refused(refused, tmp_path):
    source = saved(tmp_path / "in", {"w": np.float32([[1, 1e6]])})
    file = recipe(tmp_path, 'cast = "w"; to = "f16"', 'transpose = "w"')
    out = tmp_path / "out"
    message = refused("overflow", out, "convert", source, out, "--recipe", file)
    assert "w: some values are out of the range of float16" in message
