"""After an edit, transformers loads the model that was asked for, or the job is refused."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli.errors import RefusalError
from ptreecli.models import layers
from ptreecli.models.architectures import architecture
from tests.models.samples import codes, config_of, filled, names_in
from tests.support import FIXTURES

TOKENS = torch.tensor([[1, 5, 9, 2, 7, 3, 8, 4, 6]])
SIZES = {
    "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "vocab_size": 40,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.15,
    "pad_token_id": 30, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False,
}  # fmt: skip
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
EMBEDDING, FOLDER = "model.embed_tokens.weight", "--to=safetensors"
WITHOUT_FIRST = ("--drop=model.layers.0", "--rename=model.layers.{1..3}=model.layers.{0..2}")


def made(folder, model_type="llama", without=(), **values):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | values)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    kept = {key: x for key, x in (config_of(folder) | values).items() if key not in without}
    return filled(folder, {"config.json": kept})


def loaded(folder, kind=transformers.AutoModelForCausalLM, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def logits(folder, skipping=None):
    model = loaded(folder)
    if skipping is not None:
        model.model.layers[skipping].register_forward_hook(lambda _, given, __: given[0])
    with torch.no_grad():
        return model(TOKENS, use_cache=False).logits


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return made(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


class TestLayers:
    @pytest.mark.parametrize(
        ("model_type", "values"),
        [
            ("gemma2", {"sliding_window": 3}),
            ("gemma3_text", {"sliding_window": 3, "sliding_window_pattern": 3}),
            ("qwen2", {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 2}),
            ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0, 2]}),
        ],
    )
    @pytest.mark.parametrize("without", [(), ("layer_types",)])
    def test_each_keeps_its_kind(self, ptree, tmp_path, out, model_type, values, without):
        model = made(tmp_path / "in", model_type, without, **values)
        ptree("convert", model, out, FOLDER, *WITHOUT_FIRST)
        torch.testing.assert_close(logits(out), logits(model, skipping=0))

    @pytest.mark.parametrize("is_sliding", [False, True])
    def test_two_lists_that_one_key_gives(self, ptree, tmp_path, out, is_sliding):
        values = {"no_rope_layer_interval": 3, "use_sliding_window": is_sliding, "pad_token_id": 0}
        lists = ("layer_types", "no_rope_layers")
        model = made(tmp_path / "in", "smollm3", lists, sliding_window=3, **values)
        ptree("convert", model, out, FOLDER, *WITHOUT_FIRST)
        torch.testing.assert_close(logits(out), logits(model, skipping=0))

    def test_a_period_that_no_value_restates_is_refused(self, refused, tmp_path, out):
        model = made(tmp_path / "in", "qwen3_moe", decoder_sparse_step=2, **EXPERTS)
        said = refused("stale-config", out, "convert", model, out, FOLDER, *WITHOUT_FIRST)
        assert "decoder_sparse_step" in said

    @pytest.mark.remedy("stale-config")
    def test_a_gap_is_refused_with_the_rename_that_closes_it(self, ptree, refused, llama, out):
        job = ("convert", llama, out, FOLDER, "--drop=model.layers.1")
        rename = re.search("--rename '(.*?)'", refused("stale-config", out, *job))[1]
        ptree(*job, "--rename", rename)
        torch.testing.assert_close(logits(out), logits(llama, skipping=1))

    def test_those_of_an_unknown_model_need_the_depth_stated(self, ptree, refused, tmp_path, out):
        model = made(tmp_path / "in")
        filled(model, {"config.json": config_of(model) | {"model_type": "newest"}})
        job = ("convert", model, out, FOLDER, "--drop=model.layers.3")
        assert "does not know" in refused("stale-config", out, *job, "--config=use_cache=false")
        ptree(*job, "--config=num_hidden_layers=3")
        assert config_of(out)["num_hidden_layers"] == 3

    def test_the_library_follows_as_the_command_does(self, ptree, tmp_path, out):
        model = made(tmp_path / "in", "gemma2", sliding_window=3)
        ptree("convert", model, out, FOLDER, *WITHOUT_FIRST)
        tree = pt.edits.drop(pt.load(model), "model.layers.0")
        tree = pt.edits.rename(tree, "model.layers.{1..3}", "model.layers.{0..2}")
        pt.save(tmp_path / "saved", tree, format="safetensors", companions=model)
        assert config_of(tmp_path / "saved") == config_of(out)
        with pytest.raises(RefusalError, match="lm_head"):
            headless = pt.edits.drop(pt.load(model), "lm_head")
            pt.save(tmp_path / "no", headless, format="safetensors", companions=model)

    @given(st.lists(st.integers(0, 7), min_size=1, max_size=12), st.integers(1, 5))
    def test_any_pick_keeps_the_kinds_that_transformers_reads(self, origins, period):
        config = {"model_type": "gemma3_text", "num_hidden_layers": 8}
        config["sliding_window_pattern"] = period
        (stack,) = layers.stacks(config, [f"model.layers.{n}.mlp.up_proj.weight" for n in range(8)])
        old, new = (
            transformers.Gemma3TextConfig.from_dict(dict(each)).layer_types
            for each in (config, layers.picked(config, stack, origins))
        )
        assert new == [old[n] for n in origins]

    def test_a_tower_keeps_giving_the_same_layers_features(self):
        config = {"model_type": "llava", "text_config": {"model_type": "gemma2"}}
        config["vision_config"] = {"num_hidden_layers": 3}
        names = [f"vision_tower.vision_model.encoder.layers.{n}.mlp.fc1.weight" for n in range(3)]
        (stack,) = layers.stacks(config, names)
        assert layers.picked(config, stack, [0, 1])["vision_feature_layer"] == -1
        name = "language_model.model.layers.0.pre_feedforward_layernorm.weight"
        assert architecture(config).tensor(name).loaded.startswith("model.language_model.layers.0")


BREAKING = [
    (["--drop=lm_head"], "lm_head.weight"),
    (["--drop=model.layers.2.mlp.up_proj"], "model.layers.2.mlp.up_proj.weight"),
    (["--drop=model.norm"], "model.norm.weight"),
    ([f"--pad={EMBEDDING}=48"], EMBEDDING),
    ([f"--slice={EMBEDDING}=:20", "--slice=lm_head.weight=:20"], "pad_token_id"),
    (["--slice=**.up_proj.weight=:8"], "up_proj.weight"),
    (["--rename=model=net", "--rename=lm_head=net.head"], "reads none"),
    (["--config=intermediate_size=8"], "_proj.weight"),
]


class TestWhatWouldNotLoad:
    @pytest.mark.parametrize(("edits", "words"), BREAKING)
    def test_is_refused_and_validate_finds_it(self, ptree, refused, llama, out, edits, words):
        job = ("convert", llama, out, FOLDER, *edits, "--config=max_position_embeddings=99")
        assert words in refused("stale-config", out, *job)
        ptree(*job, "--allow=stale-config")
        report = pt.validate(out, strict=True)
        assert not report.ok and {*codes(report)} == {"stale-config"}

    def test_a_size_that_the_user_restates_is_written(self, ptree, llama, out):
        cuts = ["**.gate_proj.weight=:8", "**.up_proj.weight=:8", "**.down_proj.weight=:,:8"]
        options = [f"--slice={cut}" for cut in cuts]
        ptree("convert", llama, out, FOLDER, *options, "--config=intermediate_size=8")
        assert loaded(out).config.intermediate_size == 8

    def test_biases_go_with_their_flag(self, ptree, refused, tmp_path, out):
        job = ("convert", made(tmp_path / "in", attention_bias=True), out, FOLDER, "--drop=**.bias")
        assert "bias is gone" in refused("stale-config", out, *job)
        ptree(*job, "--config=attention_bias=false")
        assert loaded(out).model.layers[0].self_attn.q_proj.bias is None

    def test_rows_that_the_tokenizer_uses_stay(self, refused, tmp_path, out):
        model = filled(made(tmp_path / "in"), {"vocab.json": {"a": 0, "z": 37}})
        cuts = (f"--slice={EMBEDDING}=:36", "--slice=lm_head.weight=:36")
        assert "the id 37" in refused("stale-config", out, "convert", model, out, FOLDER, *cuts)

    def test_weights_of_other_names_take_no_config(self, ptree, refused, llama, tmp_path, out):
        net, bare = tmp_path / "net.safetensors", tmp_path / "bare"
        ptree("convert", llama, net, "--rename=model=net.model", "--rename=lm_head=net.lm_head")
        for base in (llama, filled(bare, {"config.json": config_of(llama)})):
            job = ("convert", net, out, FOLDER, "--config-from", base)
            assert "reads none" in refused("stale-config", out, *job)
        ptree(*job, "--rename=net=")
        torch.testing.assert_close(logits(out), logits(llama))

    def test_a_config_waits_in_zarr_for_its_names(self, ptree, refused, llama, tmp_path, out):
        names = ("--rename=model=net.model", "--rename=lm_head=net.lm_head")
        ptree("convert", llama, tmp_path / "net.zarr", *names)
        assert pt.validate(tmp_path / "net.zarr", strict=True).ok
        job = ("convert", tmp_path / "net.zarr", out, FOLDER)
        assert "reads none" in refused("stale-config", out, *job)
        ptree(*job, "--rename=net=")
        torch.testing.assert_close(logits(out), logits(llama))

    @pytest.mark.parametrize("part", ["--select=model.layers.1", "--subtree=model"])
    def test_a_part_is_written_without_the_config(self, ptree, llama, out, part):
        report = ptree("convert", llama, out, FOLDER, part, "--json").json
        assert "config.json" not in names_in(out)
        assert "config.json" in [each["name"] for each in report["left_out"]]

    def test_a_part_that_is_a_model_keeps_it(self, ptree, llama, out):
        parts = ["model.layers.{0..2}", "model.embed_tokens", "model.norm", "lm_head"]
        ptree("convert", llama, out, FOLDER, *[f"--select={part}" for part in parts])
        torch.testing.assert_close(logits(out), logits(llama, skipping=3))


class TestMerging:
    def test_configs_that_compute_otherwise_need_a_choice(self, ptree, refused, llama, tmp_path):
        other, out = made(tmp_path / "other", hidden_act="gelu"), tmp_path / "out"
        job = ("merge", llama, other, "--average", "-o", out)
        assert 'hidden_act is "silu"' in refused(
            "stale-config", out, *job, "--config=use_cache=false"
        )
        for choice in ("--config=hidden_act=gelu", f"--config-from={other}"):
            ptree(*job, choice, "--force")
            assert loaded(out).config.hidden_act == "gelu"

    def test_an_older_spelling_is_no_difference(self, ptree, refused, llama, tmp_path, out):
        other = made(tmp_path / "other", without=("rope_parameters", "mlp_bias", "head_dim"))
        older = {"rope_theta": 10000.0, "rope_scaling": None, "attention_dropout": 0.1}
        older = config_of(other) | older | {"max_position_embeddings": 512, "trainer": "mine"}
        job = ("merge", llama, other, "--average", "-o", out)
        filled(other, {"config.json": older | {"rope_theta": 5e5}})
        assert "rope_theta" in refused("stale-config", out, *job)
        filled(other, {"config.json": older})
        ptree(*job)
        assert config_of(out) == config_of(llama)


def test_a_cast_spares_what_transformers_keeps_in_float32(ptree, out):
    model = FIXTURES / "cast_router_bias/model"
    ptree("convert", model, out, FOLDER, "--cast=bf16")
    wanted, found = loaded(model, dtype=torch.bfloat16).state_dict(), loaded(out).state_dict()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert torch.float32 in {tensor.dtype for tensor in found.values()}


def test_a_tree_that_was_cast_without_its_config_is_not_saved_as_that_model(out):
    model = pt.open(FIXTURES / "cast_router_bias/model")
    with pytest.raises(RefusalError, match="keeps it in float32"):
        pt.save(out, pt.edits.cast(model.tree, "bf16"), format="safetensors", companions=model)
    assert not out.exists()


def test_inspect_says_what_the_model_is(ptree, llama):
    line = "model: LlamaForCausalLM (llama), 4 layers, width 16, 40 tokens"
    assert line in ptree("inspect", llama).out


def test_the_table_is_of_the_installed_transformers():
    table = FIXTURES.parents[1] / "ptreecli/models/architectures.jsonl"
    made_with = json.loads(table.read_text().partition("\n")[0])[1]["transformers"]
    assert made_with == transformers.__version__, "run scripts/architectures"


def test_a_sample_of_the_sweep_ends_right():
    root = FIXTURES.parents[1]
    command = [sys.executable, "-m", "zoo.sweep", "--sample", "8", "--seed", "1"]
    paths = {"PYTHONPATH": f"{root}:{root}/scripts", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"\ndrop_last +(\d+)", done.stdout)[1]) >= 4


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        ["rope_theta=50", "rope_scaling.type=linear", "rope_scaling.factor=2.0"],
        ['rope_scaling={"rope_type": "linear", "factor": 2.0}', "rope_parameters.rope_theta=50"],
        ["rope_theta=50", "rope_parameters.rope_type=linear", "rope_parameters.factor=2.0"],
    ],
)
def test_the_rope_is_set_in_either_spelling(settings, is_old, ptree, tmp_path, out):
    source = made(tmp_path / "in", without=["rope_parameters"] * is_old)
    if is_old:
        filled(source, {"config.json": config_of(source) | {"rope_theta": 1e4}})
    ptree("convert", source, out, FOLDER, *[f"--config={each}" for each in settings])
    rope = loaded(out).config.rope_parameters
    assert (rope["rope_theta"], rope["rope_type"], rope["factor"]) == (50, "linear", 2)
    assert ("rope_parameters" in config_of(out)) != is_old


def test_a_rope_is_not_split_between_both_spellings(ptree, refused, tmp_path, out):
    source = made(tmp_path / "in", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    filled(source, {"config.json": config_of(source) | {"rope_scaling": None}})
    job, setting = (
        ("convert", source, out, FOLDER),
        'rope_scaling={"type": "linear", "factor": 2.0}',
    )
    assert "--config rope_scaling=." in refused("stale-config", out, *job, "--config", setting)
    ptree(*job, "--config=rope_scaling=", "--config", setting)
    rope = loaded(out).config.rope_parameters
    assert (rope["rope_theta"], rope["rope_type"], rope["factor"]) == (50, "linear", 2)


def test_a_key_of_the_text_model_is_not_set_above_it(ptree, refused, tmp_path, out):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "model_type": "clip_vision_model"}
    config = transformers.LlavaConfig(vision_config=vision, text_config=dict(SIZES))
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "in")
    command, setting = ("convert", tmp_path / "in", out, FOLDER), "max_position_embeddings"
    message = refused("stale-config", out, *command, f"--config={setting}=99")
    assert f"text_config.{setting}" in message
    ptree(*command, f"--config=text_config.{setting}=99")
    assert transformers.AutoConfig.from_pretrained(out).text_config.max_position_embeddings == 99


def test_generate_gets_the_settings_that_are_meant_for_it(llama, ptree, out):
    settings = "eos_token_id=[1, 5]", "do_sample=true", "temperature=0.5", "bos_token_id="
    ptree("convert", llama, out, FOLDER, *[f"--config={each}" for each in settings])
    model = loaded(out)
    assert model.config.eos_token_id == model.generation_config.eos_token_id == [1, 5]
    assert model.generation_config.temperature == 0.5
    assert model.generation_config.bos_token_id is None
    assert "temperature" not in config_of(out)


def test_weights_do_not_overwrite_under_a_config_that_computes_otherwise(
    llama, ptree, refused, tmp_path, out
):
    rope = {"rope_type": "default", "rope_theta": 50.0}
    other = made(tmp_path / "other", rope_parameters=rope)
    command = "merge", llama, other, "--overwrite", "-o", out
    assert "rope_theta" in refused("stale-config", out, *command)
    ptree(*command, "--config-from", other)
    assert torch.equal(logits(out), logits(other))
    ptree("merge", llama, made(tmp_path / "short", num_hidden_layers=1), *command[3:], "--force")


@pytest.mark.parametrize("labels", [["good", "bad"], ["cat", "dog", "owl"]])
def test_a_head_does_not_overwrite_under_other_labels(labels, ptree, refused, tmp_path, out):
    kind = transformers.BertForSequenceClassification
    for name, own in (("first", ["bad", "good"]), ("last", labels)):
        config = transformers.BertConfig(**SIZES, id2label=dict(enumerate(own)))
        (model := kind(config)).save_pretrained(tmp_path / name)
    command = "merge", tmp_path / "first", tmp_path / "last", "--overwrite", "-o", out
    assert "id2label" in refused("stale-config", out, *command)
    ptree(*command, "--config-from", tmp_path / "last")
    assert (merged := loaded(out, kind)).config.id2label == dict(enumerate(labels))
    assert torch.equal(merged.classifier.weight, model.classifier.weight)


def test_the_labels_that_old_releases_make_up_name_no_head(ptree, tmp_path, out):
    first, last = tmp_path / "first", tmp_path / "last"
    for folder in (first, last):
        transformers.BertForPreTraining(transformers.BertConfig(**SIZES)).save_pretrained(folder)
    filled(last, {"config.json": config_of(last) | {"id2label": {0: "LABEL_0", 1: "LABEL_1"}}})
    ptree("merge", first, last, "--overwrite", "-o", out)
    ours, theirs = (loaded(each, transformers.BertForPreTraining) for each in (out, last))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("place", ["", "rope_parameters."])
def test_a_key_that_a_config_states_twice_is_set_in_both_places(place, ptree, tmp_path, out):
    source = made(tmp_path / "in", "phi", rope_theta=1e4, partial_rotary_factor=0.5)
    chosen = {"rope_theta": 50, "partial_rotary_factor": 1}
    ptree("convert", source, out, FOLDER, *[f"--config={place}{k}={x}" for k, x in chosen.items()])
    assert chosen.items() <= loaded(out).config.rope_parameters.items()
    assert chosen.items() <= config_of(out).items()


@pytest.mark.parametrize("key", ["chat_template", "model_max_length", "padding_side"])
def test_a_setting_of_the_tokenizer_is_not_put_in_the_config(key, refused, tmp_path, out):
    source = filled(made(tmp_path / "in"), {"tokenizer_config.json": {"model_max_length": 8}})
    command = "convert", source, out, FOLDER, f"--config={key}=4"
    assert "of the tokenizer" in refused("stale-config", out, *command)
