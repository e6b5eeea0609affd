"""What a config says survives a stop on the way, or the job that needs it is refused."""

import peft
import pytest
import torch
import transformers

from tests.models.test_following import FOLDER, SIZES, TOKENS, loaded, logits, made

AWAY = "--rename=model.layers=net.blocks", "--rename=model=net", "--rename=lm_head=out"
BACK = "--rename=net.blocks=model.layers", "--rename=net=model", "--rename=out=lm_head"
CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return made(tmp_path_factory.mktemp("gemma"), "gemma2", sliding_window=3)


def picked_logits(folder, order):
    """Each layer attends as it did in its old place."""
    model = loaded(folder)
    model.model.layers = torch.nn.ModuleList(model.model.layers[n] for n in order)
    model.config.layer_types = [model.config.layer_types[n] for n in order]
    with torch.no_grad():
        return model(TOKENS, use_cache=False).logits


@pytest.mark.parametrize("job", range(3))
@pytest.mark.parametrize("order", [(1, 0, 2, 3), (1, 2, 3)])
def test_layers_that_move_under_other_names_keep_their_kind(ptree, gemma, tmp_path, job, order):
    stack = "net.blocks" if job else "model.layers"
    old = ",".join(map(str, order))
    edits = [[*AWAY], [], [*BACK, FOLDER]]
    edits[job][:0] = [f"--drop={stack}.0"] * (0 not in order)
    edits[job][:0] = [f"--rename={stack}.{{{old}}}={stack}.{{0..{len(order) - 1}}}"]
    stops = [gemma, tmp_path / "a.zarr", tmp_path / "b.zarr", tmp_path / "out"]
    for n, options in enumerate(edits):
        ptree("convert", stops[n], stops[n + 1], *options)
    torch.testing.assert_close(logits(stops[-1]), picked_logits(gemma, order))


def test_layers_may_be_counted_from_one_at_a_stop(ptree, gemma, tmp_path):
    stop, out = tmp_path / "stop.zarr", tmp_path / "out"
    ptree("convert", gemma, stop, "--rename=model.layers.{0..3}=net.blocks.{1..4}", *AWAY[1:])
    ptree("convert", stop, out, FOLDER, "--rename=net.blocks.{1..4}=model.layers.{0..3}", *BACK[1:])
    assert logits(out).equal(logits(gemma))


@pytest.mark.parametrize(
    ("there", "back", "order"),
    [
        ("--rename=model=net", "--rename=net=model", range(4)),
        ("--drop=model.layers.0", "--rename=model.layers.{1..3}=model.layers.{0..2}", (1, 2, 3)),
    ],
)
def test_a_config_that_was_left_behind_is_asked_for(
    ptree, refused, gemma, tmp_path, there, back, order
):
    ptree("convert", gemma, tmp_path / "a.zarr", there, saying="left out config.json")
    ptree("convert", tmp_path / "a.zarr", tmp_path / "b.zarr")
    job = "convert", tmp_path / "b.zarr", (out := tmp_path / "out"), FOLDER, back
    assert "--config-from" in refused("stale-config", out, *job)
    ptree(*job, "--config-from", gemma)
    torch.testing.assert_close(logits(out), picked_logits(gemma, order))


def test_codes_do_not_go_on_without_their_config(ptree, refused, tmp_path):
    ptree("convert", made(tmp_path / "plain"), fp8 := tmp_path / "fp8", "--quantize=fp8")
    job = "convert", fp8, (stop := tmp_path / "stop.zarr"), "--drop=model.layers.0"
    assert "--dequantize" in refused("quantized", stop, *job)
    ptree(*job, "--dequantize")


@pytest.mark.parametrize(
    ("name", "part", "how"),
    [
        ("bare.safetensors", [], ["--overwrite"]),
        ("bare.pt", ["--subtree=model"], ["--overwrite"]),
        ("part.zarr", ["--select=model.norm"], ["--overwrite"]),
        ("extra.safetensors", ["--select=model.norm", "--rename=model=value_head"], []),
    ],
)
def test_weights_in_the_first_place_take_the_next_config(ptree, gemma, tmp_path, name, part, how):
    ptree("convert", made(tmp_path / "other", "gemma2"), tmp_path / name, *part)
    ptree("merge", tmp_path / name, gemma, *how, FOLDER, "-o", tmp_path / "out")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert merged(TOKENS, use_cache=False).logits.equal(logits(gemma))


@pytest.fixture(scope="module")
def classifiers(tmp_path_factory):
    root = tmp_path_factory.mktemp("classifiers")
    for labels in ("ab", "ba"):
        config = transformers.BertConfig(**SIZES, id2label=dict(enumerate(labels)))
        CLASSIFIER.from_config(config).save_pretrained(root / labels)
    return root / "ab", root / "ba"


@pytest.mark.parametrize("name", ["head.zarr", "head.safetensors", "head.npz", "head"])
def test_a_head_remembers_its_labels(ptree, refused, classifiers, tmp_path, name):
    (first, second), head, out = classifiers, tmp_path / name, tmp_path / "out"
    ptree("convert", second, head, "--select=classifier", *[FOLDER] * (name == "head"))
    job = "merge", first, head, "--overwrite", "-o", out
    assert "id2label" in refused("stale-config", out, *job)
    ptree(*job, "--config-from", second)
    merged, wanted = loaded(out, CLASSIFIER), loaded(second, CLASSIFIER)
    assert merged.config.id2label == wanted.config.id2label
    assert merged.classifier.weight.equal(wanted.classifier.weight)
    ptree("merge", second, head, "--overwrite", "-o", tmp_path / "same")


@pytest.mark.parametrize("part", ["--select=bert", "--subtree=bert"])
def test_a_body_has_no_labels(ptree, classifiers, tmp_path, part):
    (first, second), body = classifiers, tmp_path / "body.safetensors"
    ptree("convert", second, body, part)
    ptree("merge", first, body, "--overwrite", "-o", tmp_path / "out")
    assert loaded(tmp_path / "out", CLASSIFIER).config.id2label == dict(enumerate("ab"))


def test_bare_weights_are_not_taken_for_other_labels(ptree, refused, classifiers, tmp_path):
    (first, second), bare, out = classifiers, tmp_path / "bare.safetensors", tmp_path / "out"
    ptree("convert", second, bare)
    for inputs in [(first, bare), (bare, first)]:
        refused("stale-config", out, "merge", *inputs, "--average", FOLDER, "-o", out)
    ptree("convert", first, out, FOLDER)
    ptree("convert", bare, out, FOLDER, "--force", status=2, saying="id2label")


@pytest.mark.parametrize("kind", ["lora", "ia3"])
def test_what_an_adapter_has_lost_changes_nothing(ptree, tmp_path, kind):
    base, out = made(tmp_path / "base"), tmp_path / "out"

    def adapted(targets):
        settings = {"target_modules": targets, f"init_{kind}_weights": False}
        if kind == "lora":
            return peft.get_peft_model(loaded(base), peft.LoraConfig(**settings))
        return peft.get_peft_model(loaded(base), peft.IA3Config(feedforward_modules=[], **settings))

    (whole := adapted(["q_proj", "v_proj"])).save_pretrained(tmp_path / "adapter")
    ptree("convert", tmp_path / "adapter", out, FOLDER, "--drop=**.v_proj")
    (wanted := adapted(["q_proj"])).load_state_dict(whole.state_dict(), strict=False)
    with pytest.warns(UserWarning, match="missing adapter keys"):
        found = peft.PeftModel.from_pretrained(loaded(base), out)
    torch.testing.assert_close(found(TOKENS).logits, wanted(TOKENS).logits)
