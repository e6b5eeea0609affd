"""Merges of a model as an old release of transformers stored it, with a fresh fine-tune."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.arithmetic.models import SIZES, TOKENS, gpt2, llama, loaded, saved
from tests.models.samples import filled


def bert(**options):
    config = transformers.BertConfig(**SIZES, num_hidden_layers=1, **options)
    return transformers.BertForSequenceClassification(config)


def t5():
    sizes = {"vocab_size": 40, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))


CROSS_BIAS = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
OLD = {
    gpt2: ({"transformer.": ""}, {"h.0.attn.bias": torch.ones(1, 1, 4, 4).tril()}),
    bert: (
        {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"},
        {"bert.embeddings.position_ids": torch.arange(512)[None]},
    ),
    t5: ({}, {CROSS_BIAS: torch.ones(32, 2)}),
}


def rewrite(folder, spellings, extra):
    arrays = load_file(file := folder / "model.safetensors")
    for new, old in spellings.items():
        arrays = {name.replace(new, old): x for name, x in arrays.items()}
    save_file(arrays | extra, file, {"format": "pt"})


def edit(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("make", OLD)
def test_other_spellings_and_ignored_buffers_are_no_conflict(ptree, tmp_path, make, order):
    tuned = copy.deepcopy(base := make())
    for weight in tuned.parameters():
        weight.data += 0.5
    folders = [saved(tmp_path / "old", base), saved(tmp_path / "new", tuned)]
    rewrite(folders[0], *OLD[make])
    edit(folders[0] / "config.json", transformers_version="4.6.0", _name_or_path="old")
    result = ptree("merge", *folders[::order], "--average", "-o", tmp_path / "out", "--json")
    assert json.loads(result.out)["left_out"] == []
    merged = dict(loaded(type(base), tmp_path / "out").named_parameters())
    for name, weight in base.named_parameters():
        torch.testing.assert_close(merged[name], weight + 0.25)


@pytest.mark.parametrize("order", [1, -1])
def test_a_speech_model_merges_with_its_old_release(ptree, tmp_path, order):
    sizes = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [3], "num_hidden_layers": 1}
    base = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SIZES, **sizes))
    folders = [saved(tmp_path / name, base) for name in ("old", "new")]
    arrays = {name: x.clone() for name, x in base.state_dict().items()}
    save_file({name: x + 1 for name, x in arrays.items()}, folders[1] / "model.safetensors")
    mask = arrays.pop("wav2vec2.masked_spec_embed")
    save_file(arrays, folders[0] / "model.safetensors")
    norm = "parametrizations.weight.original"
    rewrite(folders[0], {f"{norm}0": "weight_g", f"{norm}1": "weight_v"}, {})
    ptree("merge", *folders[::order], "--average", "-o", tmp_path / "out")
    wanted = {name: x + 0.5 for name, x in arrays.items()}
    wanted["wav2vec2.masked_spec_embed"] = mask + 1
    torch.testing.assert_close(loaded(type(base), tmp_path / "out").state_dict(), wanted)


def test_an_unknown_weight_in_one_input_is_still_a_conflict(ptree, tmp_path):
    a, b = (saved(tmp_path / name, llama()) for name in "ab")
    rewrite(b, {}, {"v_head.summary.weight": torch.ones(1, 16)})
    assert "v_head" in ptree("merge", a, b, "--average", "-o", tmp_path / "out", status=1).err


def test_a_config_that_says_something_else_is_named_as_left_out(ptree, tmp_path):
    a, b = (saved(tmp_path / name, llama()) for name in "ab")
    edit(b / "generation_config.json", repetition_penalty=1.2)
    result = ptree("merge", a, b, "--average", "-o", tmp_path / "out", "--json")
    assert [x["name"] for x in json.loads(result.out)["left_out"]] == [
        f"{b}/generation_config.json"
    ]


@pytest.mark.parametrize("chosen", [None, "a", "b"])
def test_a_classifiers_rows_are_matched_by_label(ptree, tmp_path, chosen):
    a = bert(id2label=dict(enumerate("xyz"))).eval()
    a.classifier.bias.data = torch.tensor([1.0, 2, 4])
    b = copy.deepcopy(a)
    b.config.id2label = dict(enumerate("zxy"))
    for weight in b.classifier.parameters():
        weight.data = weight.data[[2, 0, 1]]
    options = ["--config-from", tmp_path / chosen] if chosen else []
    folders = saved(tmp_path / "a", a), saved(tmp_path / "b", b)
    ptree("merge", *folders, "--average", "-o", tmp_path / "out", *options)
    merged, wanted = loaded(type(a), tmp_path / "out"), b if chosen == "b" else a
    assert merged.config.id2label == wanted.config.id2label
    torch.testing.assert_close(merged(TOKENS).logits, wanted(TOKENS).logits)


def test_heads_whose_labels_overlap_in_other_rows_are_refused(ptree, refused, tmp_path):
    a = saved(tmp_path / "a", bert(id2label={0: "bad", 1: "good"}))
    b = saved(tmp_path / "b", bert(id2label={0: "good", 1: "better"}))
    command = "merge", a, b, "--average", "-o", (out := tmp_path / "out")
    assert "--select" in refused("stale-config", out, *command, "--config-from", a)
    ptree(*command, "--select", "bert")
    assert {name[:5] for name in load_file(out / "model.safetensors")} == {"bert."}


POOLING, MODULES = "1_Pooling/config.json", [{"path": ""}, {"path": "1_Pooling"}]
OLD_FILES = {
    "modules.json": [each | {"type": "models.Old"} for each in MODULES],
    POOLING: {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
    "config_sentence_transformers.json": {"__version__": {"pytorch": "1"}},
    "preprocessor_config.json": {"size": 224, "feature_extractor_type": "Old"},
}
NEW_FILES = {
    "modules.json": [each | {"type": "modules.New"} for each in MODULES],
    POOLING: {"pooling_mode": "mean", "include_prompt": True},
    "config_sentence_transformers.json": {"prompts": {"query": ""}},
    "processor_config.json": {"image_processor": {"size": {"height": 224}, "do_rescale": True}},
}


@pytest.mark.parametrize(
    "changed",
    [
        {},
        {POOLING: {"pooling_mode": "cls"}},
        {"config_sentence_transformers.json": {"prompts": {"query": "query: "}}},
        {"processor_config.json": {"image_processor": {"size": {"height": 384}}}},
    ],
)
def test_a_file_that_was_saved_anew_is_named_only_if_it_differs(ptree, tmp_path, changed):
    a = filled(saved(tmp_path / "a", bert()), OLD_FILES | {"training_args.bin": "a"})
    b = filled(saved(tmp_path / "b", bert()), NEW_FILES | changed | {"training_args.bin": "b"})
    (b / "trainer_state.slimmed.json").write_text("{}")
    options = "--average", "--json", *["--allow=stale-config"] * (POOLING in changed)
    lost = ptree("merge", a, b, *options, "-o", tmp_path / "out").json["left_out"]
    wanted = [f"{b}/{name.partition('/')[0]}" for name in changed]
    assert [each["name"] for each in lost] == ["training_args.bin", *wanted]


def test_edited_weights_get_no_trainer_state_and_no_word_of_download_notes(ptree, tmp_path):
    a, b = (saved(tmp_path / name, llama()) for name in "ab")
    torch.save({}, a / "scheduler.pt")  # As in a step that was slimmed.
    (a / ".cache/huggingface").mkdir(parents=True)
    (a / ".cache/huggingface/.gitignore").write_text("*")
    jobs = {"mean": ["merge", a, b, "--average", "-o"], "half": ["convert", "--cast", "f16", a]}
    for name, job in jobs.items():
        result = ptree(*job, tmp_path / name, "--to", "safetensors", "--json")
        [lost] = json.loads(result.out)["left_out"]
        assert lost["name"].endswith("scheduler.pt")
        assert not (tmp_path / name / "scheduler.pt").exists()


def test_accelerates_second_model_is_no_stray_and_is_not_passed_off_as_merged(ptree, tmp_path):
    for n, step in enumerate([tmp_path / "checkpoint_0", tmp_path / "checkpoint_1"]):
        step.mkdir()
        torch.save({}, step / "optimizer.bin")
        for name in ("model", "model_1"):
            save_file({"w": torch.full((2,), float(n))}, step / f"{name}.safetensors")
    assert not ptree("convert", step, tmp_path / "copy", "--to=safetensors").err
    assert load_file(tmp_path / "copy/model_1.safetensors")["w"].tolist() == [1, 1]
    mean = ["merge", tmp_path / "checkpoint_0", step, "--average", "-o"]
    for name, job in {"mean": mean, "half": ["convert", "--cast=f16", step]}.items():
        assert (
            "left out model_1.safetensors" in ptree(*job, tmp_path / name, "--to=safetensors").err
        )
        assert [each.name for each in (tmp_path / name).iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize(("key", "is_named"), [("is_local", False), ("padding_side", True)])
def test_a_pipelines_notes_of_where_it_was_loaded_from_are_no_loss(ptree, tmp_path, key, is_named):
    parts = {"text_encoder": ["transformers", "BertModel"], "tokenizer": ["transformers", "Bert"]}
    for name, settings in {"a": {}, "b": {key: "left"}}.items():
        bert().save_pretrained(tmp_path / name / "text_encoder")
        index = parts | {"_name_or_path": name}
        filled(
            tmp_path / name,
            {"model_index.json": index, "tokenizer/tokenizer_config.json": settings},
        )
    said = ptree("merge", tmp_path / "a", tmp_path / "b", "--average", "-o", tmp_path / "out").err
    assert ("tokenizer" in said) == is_named and "model_index" not in said


def test_the_bias_that_a_grown_vocabulary_leaves_behind_is_named(ptree, refused, tmp_path):
    model = transformers.BertForMaskedLM(bert().config)
    command = "convert", saved(tmp_path / "in", model), (out := tmp_path / "out")
    command += "--to=safetensors", "--pad=**.word_embeddings=64"
    assert "in cls.predictions.bias" in refused("stale-config", out, *command)
    ptree(*command, "--pad=cls.predictions.bias=64")
    assert loaded(type(model), out)(TOKENS).logits.shape[-1] == 64
