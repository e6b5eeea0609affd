"""Reading mergekit's files, and what goes beyond its recorded results."""

import codecs
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings, strategies as st
from safetensors.numpy import load_file

from ptreecli.ops.merge.mergekit.recipe import Gradient, ModelName, read_recipe
from tests.arithmetic.models import SIZES, TOKENS, llama, loaded
from tests.mergekit.test_results import among_the_models, assert_is_mergekits  # noqa: F401

SLERP = "merge_method: slerp\nbase_model: a\nmodels:\n  - model: b\nparameters:\n  t: 0.25\n"
TIES = SLERP.replace("slerp", "ties").replace("t: 0.25", "weight: 1")
SLICE = "merge_method: passthrough\nslices:\n  - sources:\n    - {model: a, layer_range: [0, 2]}\n"
BOMB = "".join(f"k{n}: &k{n} [{', '.join([f'*k{n - 1}' if n else '1'] * 9)}]\n" for n in range(9))


@pytest.fixture
def run(ptree, tmp_path):
    def run(text, *options, status=0):
        (file := tmp_path / "m.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return ptree("merge", "--mergekit", file, "-o", tmp_path / "out", *options, status=status)

    return run


@pytest.mark.parametrize(
    "text",
    [
        codecs.BOM_UTF8 + SLERP.replace("\n", "\r\n").encode(),
        SLERP.encode("utf-16"),
        SLERP.replace("models:\n  - model: b", "modules: {default: {models: [model: b]}}"),
        SLERP.replace("0.25", "25e-2"),
        SLERP.replace("0.25", "'0.25'  # quoted"),
        SLERP.replace("t: 0.25", "<<: {t: [&t 0.25, *t]}"),
        SLERP.replace("- model: b", "- model: {model: {path: ./b/}}\n    parameters:"),
        f"---\n{SLERP}  int8_mask: 1.0\n  density: 0.5\nnormalize: true\nname: x\ndtype: float\n",
    ],
)
def test_spellings_and_idle_keys_change_nothing(run, tmp_path, text):
    run(text)
    assert_is_mergekits(tmp_path / "out", "plain-slerp")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (SLERP.replace("slerp", "della") + "  other: 1\n", "line 1: merge_method della is not"),
        (SLERP.replace("0.25", "0,25"), "line 6: t needs a number, and '0,25' is none"),
        (SLERP.replace("0.25", ".nan"), "line 6: t needs a number"),
        (SLERP.replace("0.25", "[]"), "line 6: t is empty"),
        (SLERP.replace("0.25", "[{filter: mlp, value: 1}]"), "embed_tokens.weight gets no t"),
        (SLERP.replace("  t:", "\tt:"), "line 6: is not valid YAML"),
        (SLERP.replace("model: b", "model: ./none"), "line 4: model './none' is neither a path"),
        (SLERP.replace("model: b", "model: lora"), "written as MODEL+ADAPTER"),
        (SLERP.replace("model: b", "model: a"), "slerp takes exactly 2 models"),
        (SLERP.replace("base_model: a\nmodels:", "models:\n  - model: a"), "needs a base_model"),
        (SLERP + "dtype: int8\n", "line 7: dtype int8 cannot hold"),
        (SLERP + "chat_template: vicuna\n", "line 7: chat_template 'vicuna' is no Jinja"),
        (SLERP + "tokenizer: {tokens: {x: {source: b}}}\n", "of b has no 'x'"),
        (SLERP + "slices: [1]\n", "line 7: slices cannot stand beside models"),
        (TIES.replace("- model: b", "- model: b\n  - model: ./b"), "line 5: b is listed twice"),
        (TIES.replace("ties", "linear").replace("t: 1", "t: 0"), "the weights sum to zero"),
        (SLICE.replace("0, 2", "0, 5"), "line 4: layer_range ends at 5, but a has 4 layers"),
        (SLICE.replace("0, 2", "0, -1"), "line 4: layer_range needs whole numbers"),
        (SLICE.replace("0, 2", "2, 2"), "at least one layer"),
        (SLERP + "name: !!python/object/apply:os.getcwd []\n", "line 7: the tag tag:yaml.org"),
        (SLERP + BOMB, "with aliases written out"),
        (SLERP + "name: &loop [*loop]\n", "with aliases written out"),
        ("[" * 5000, "nested too deeply"),
        ("#" * (2 << 20), "the size of the file"),
        (SLERP.encode() + b"# caf\xe9\n", "is not UTF-8"),
        ("# nothing\n", "is empty"),
        ("- 1\n", "needs keys with values"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_a_bad_file_is_named_with_its_line(run, tmp_path, text, reason):
    assert reason in run(text, status=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.remedy("ignored-key")
@pytest.mark.parametrize(
    ("line", "after", "reason"),
    [
        ("  densty: 0.5\n", "t: 0.25\n", "line 7: 'densty' is a key that ptree does not know"),
        ("    revision: v1\n", "model: b\n", "line 5: 'revision' is a key"),
        ("t: 0.9\n", "slerp\n", "line 2: 't' has no effect here"),
        ("    parameters: {t: 0.9}\n", "model: b\n", "line 5: 't' has no effect for one model"),
        ("  t: 0.9\n", "parameters:\n", "line 6: 't' is given again"),
    ],
)
def test_a_key_that_mergekit_ignores_is_refused(run, refused, tmp_path, line, after, reason):
    (file := tmp_path / "typo.yml").write_text(SLERP.replace(after, after + line))
    out = tmp_path / "out"
    assert reason in refused("ignored-key", out, "merge", "--mergekit", file, "-o", out)
    for text, options in ((SLERP, ()), (file.read_text(), ("--allow", "ignored-key", "--force"))):
        run(text, *options)
        assert_is_mergekits(out, "plain-slerp")


def test_a_model_is_a_path_or_else_a_name_on_the_hub(tmp_path):
    (tmp_path / "org" / "near").mkdir(parents=True)
    names = ["a+lora", "org/near", "org/far@v1+org/lora", "{model: {path: org/far, revision: v2}}"]
    text = "merge_method: linear\nmodels:\n" + "".join(f"  - model: {name}\n" for name in names)
    (tmp_path / "m.yml").write_text(text)
    assert [each.model for each in read_recipe(str(tmp_path / "m.yml")).slices[0].sources] == [
        ModelName("a", "lora"),
        ModelName(str(tmp_path / "org" / "near")),
        ModelName("hf://org/far@v1", "hf://org/lora"),
        ModelName("hf://org/far@v2"),
    ]


@pytest.mark.parametrize("option", ["a", "--average", "--weights=1", "--base=a", "--density=1"])
def test_the_file_alone_says_how_to_merge(run, option):
    assert "--mergekit takes" in run(SLERP, option, status=2).err


@settings(max_examples=50)
@given(st.lists(st.floats(-9, 9), min_size=1, max_size=9), st.floats(0, 1))
def test_a_gradient_runs_straight_between_its_values(values, depth):
    wanted = np.interp(depth, np.linspace(0, 1, len(values)), values)
    assert Gradient("", values).at(depth) == pytest.approx(wanted, abs=1e-9)


def test_a_dry_run_shows_each_layers_values(run, tmp_path):
    text = SLERP.replace("0.25", "[{filter: mlp, value: [0, 0.6]}, {value: 0.5}]")
    assert "  model.layers.2\n" in (shown := run(text, "--dry-run").out) and "t=0.4  mlp.*" in shown
    layer = run(text, "--dry-run", "--json").json["layers"][2]
    assert layer["values"]["model.layers.1.mlp.up_proj.weight"] == {"t": pytest.approx(0.2)}
    assert layer["sources"][1] == {"model": "b", "layer": "model.layers.1"}
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("method", ["dare_linear", "dare_ties"])
@pytest.mark.parametrize("rescale", [True, False])
def test_random_methods_keep_each_layers_density(run, ptree, tmp_path, method, rescale):
    for n in range(2):
        model = llama(hidden_size=128)
        for weight in model.parameters():
            weight.data.fill_(n + 1)
        model.save_pretrained(tmp_path / str(n))
    parameters = {"weight": 0.5, "density": [0.2, 0.8], "rescale": rescale}
    models = {"base_model": "0", "models": [{"model": "1"}]}
    text, kept = json.dumps({"merge_method": method, "parameters": parameters} | models), []
    for seed in (1, 2):
        run(text, "--seed", seed, "--force")
        found = load_file(tmp_path / "out" / "model.safetensors")
        for layer, density in enumerate(parameters["density"]):
            values = found[f"model.layers.{layer}.self_attn.q_proj.weight"] - 1
            assert np.unique(values) == pytest.approx([0, 0.5 / density if rescale else 0.5])
            assert (values != 0).mean() == pytest.approx(density, abs=0.015)
        kept.append(values != 0)
    assert (kept[0] & kept[1]).mean() == pytest.approx(0.64, abs=0.015)


def test_slices_keep_each_layers_kind(run, tmp_path):
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 2}
    config = transformers.Gemma2Config(
        **SIZES, **kinds, num_hidden_layers=4, num_key_value_heads=2, head_dim=8
    )
    model = transformers.Gemma2ForCausalLM(config).eval()
    model.save_pretrained(tmp_path / "gemma")
    slices = [{"sources": [{"model": "gemma", "layer_range": x}]} for x in ([0, 2], [1, 4])]
    run(json.dumps({"merge_method": "passthrough", "slices": slices}))
    picks = [0, 1, 1, 2, 3]
    model.model.layers = torch.nn.ModuleList([model.model.layers[n] for n in picks])
    config.layer_types, config.num_hidden_layers = [config.layer_types[n] for n in picks], 5
    found = loaded(transformers.AutoModelForCausalLM, tmp_path / "out")
    torch.testing.assert_close(found(TOKENS).logits, model(TOKENS, use_cache=False).logits)


def test_an_old_pytorch_checkpoint_merges_as_a_new_one(run, tmp_path):
    model, old = transformers.AutoModelForCausalLM.from_pretrained("tied"), tmp_path / "old"
    shutil.copytree("tied", old, ignore=shutil.ignore_patterns("*.safetensors"))
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(1)}
    torch.save(model.state_dict() | buffer, old / "pytorch_model.bin")
    models = [{"model": "old"}, {"model": "tied+lora"}]
    run(json.dumps({"merge_method": "linear", "models": models, "parameters": {"weight": 1}}))
    assert_is_mergekits(tmp_path / "out", "tied")


def test_unlike_dtypes_meet_in_float32(run, ptree, tmp_path):
    for name, dtype in {"a": "bf16", "b": "f16"}.items():
        ptree("convert", name, tmp_path / dtype, "--to", "safetensors", "--cast", dtype)
    run(SLERP.replace(": a", ": bf16").replace(": b\n", ": f16\n"))
    assert {str(x.dtype) for x in load_file(tmp_path / "out/model.safetensors").values()} == {
        "float32"
    }
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "float32"


@pytest.mark.parametrize("options", ["--cast f16 --max-shard-size 1KiB", "--quantize int8"])
def test_output_options_act_on_the_result(run, ptree, tmp_path, options):
    run(SLERP)
    ptree("convert", tmp_path / "out", tmp_path / "later", "--to", "safetensors", *options.split())
    run(SLERP, "--force", *options.split())
    files = [{x.name: x.read_bytes() for x in (tmp_path / n).iterdir()} for n in ("out", "later")]
    assert files[0] == files[1]


def test_only_a_base_model_chooses_among_unlike_configs(run, ptree, tmp_path):
    ptree("convert", "b", tmp_path / "gelu", "--to", "safetensors", "--config", "hidden_act=gelu")
    text = SLICE + "  - sources: [{model: gelu, layer_range: [2, 4]}]\n"
    assert "hidden_act" in run(text, status=2).err
    run(text + "base_model: gelu\n")
    assert json.loads((tmp_path / "out/config.json").read_text())["hidden_act"] == "gelu"
