"""The files of a model folder that ptree writes: their names, and what goes beside them."""

import pytest

import ptreecli as pt
from ptreecli.errors import UsageError
from tests.models.samples import FIELD, config_of, field_copy, filled, names_in, sharded, weights
from tests.support import FIXTURES, assert_same, saved, snapshot

INDEX = "model.safetensors.index.json"
VARIANT = sharded("model.fp16", "model.safetensors.index.fp16.json", 2)
ADAPTER = {"adapter_config.json": {"r": 2}, "adapter_model.safetensors": weights(3)}
UNET = "diffusion_pytorch_model"
PIPELINE = {
    "model_index.json": {"unet": ["diffusers", "U"], "text": ["transformers", "T"]},
    "unet/config.json": {"_diffusers_version": "1"},
    f"unet/{UNET}.safetensors": weights(1),
    "text/config.json": {"dtype": "float32"},
    "text/model.safetensors": weights(2),
}


@pytest.fixture
def convert(ptree, tmp_path):
    """To the folder `out`. Returns the names that were left out."""

    def run(source, *options):
        arguments = (source, tmp_path / "out", "--to", "safetensors", "--json", *options)
        return {each["name"] for each in ptree("convert", *arguments).json["left_out"]}

    return run


@pytest.mark.parametrize("via", [None, "via.zarr", "via.ocdbt"])
@pytest.mark.parametrize(
    "files",
    [
        ADAPTER,
        PIPELINE,
        {"config.json": {}, "model.safetensors": weights(), **ADAPTER},
        {"config.json": {}, "model.fp16.safetensors": weights()},
        {"config.json": {}, f"{UNET}.safetensors": weights()},
        {"open_clip_config.json": {}, "open_clip_model.safetensors": weights()},
        {
            "config.json": {},
            "model.safetensors": weights(),
            ".gitattributes": "x",
            **dict.fromkeys(("source.spm", "bpe.codes", "tokenizer.model.v3"), "x"),
            "additional_chat_templates/tools.jinja": "x",
            "sparse_linear.pt": "x",
        },
    ],
    ids=lambda files: list(files)[1],
)
def test_a_folder_comes_back_with_the_same_files(convert, tmp_path, files, via):
    source = filled(tmp_path / "in", files)
    if via:
        pt.convert(source, source := tmp_path / via)
    assert not convert(source) and names_in(tmp_path / "out") == set(files)
    assert pt.diff(tmp_path / "in", tmp_path / "out").equal
    before, after = snapshot(tmp_path / "in"), snapshot(tmp_path / "out")
    assert all(before[name] == after[name] for name in files if ".safetensors" not in name)


def test_a_plain_folder_needs_no_newer_native_format(tmp_path):
    pt.convert(filled(tmp_path / "in", {"model.safetensors": weights()}), tmp_path / "m.zarr")
    assert config_of(tmp_path / "m.zarr", "zarr.json")["attributes"]["ptree"]["version"] == 1


def test_an_adapter_in_pytorchs_format_gets_the_name_that_peft_looks_for(convert, tmp_path):
    convert(FIELD / "peft_bin_folder/adapter")
    wanted = {"adapter_config.json", "README.md", "adapter_model.safetensors"}
    assert names_in(tmp_path / "out") == wanted


def test_the_modules_of_a_sentence_encoder_come_along(convert, tmp_path):
    assert not convert(source := FIXTURES / "sentence_modules/encoder")
    assert names_in(tmp_path / "out") == names_in(source)


def test_other_weights_and_private_files_are_named_and_stay_behind(convert, tmp_path):
    others = ["tf_model.h5", "onnx/model.onnx", "backup/model.safetensors", ".env", ".git/HEAD"]
    files = {"config.json": {}, "model.safetensors": weights(), **VARIANT}
    left_out = convert(filled(tmp_path / "in", files | dict.fromkeys(others, "x")))
    assert left_out == {*VARIANT, *(name.partition("/")[0] for name in others)}
    assert names_in(tmp_path / "out") == {"config.json", "model.safetensors"}


def test_a_folder_without_a_config_gives_nothing_else(convert, tmp_path):
    files = {"model.safetensors": weights(), "notes.md": "x", "tax.pdf": "x", "photos/a.jpg": "x"}
    assert convert(filled(tmp_path / "in", files)) == {"notes.md", "tax.pdf", "photos"}


def test_a_config_that_names_its_weights_names_the_new_ones(convert, tmp_path):
    files = {"config.json": {"transformers_weights": "w.safetensors"}, "w.safetensors": weights()}
    convert(filled(tmp_path / "in", files), "--max-shard-size", "50")
    assert config_of(tmp_path / "out") == {"transformers_weights": "w.safetensors.index.json"}
    assert_same(pt.load(tmp_path / "out"), weights())


class TestPipelines:
    def test_a_component_is_a_model_folder(self, convert, tmp_path):
        left_out = convert(filled(tmp_path / "in", PIPELINE), "--subtree", "unet")
        assert left_out == {"model_index.json", "text"}
        assert names_in(tmp_path / "out") == {"config.json", f"{UNET}.safetensors"}

    def test_a_component_may_be_a_link_to_a_folder(self, convert, tmp_path):
        source = filled(tmp_path / "in", PIPELINE)
        (source / "unet").symlink_to((source / "unet").rename(tmp_path / "shared"))
        assert not convert(source) and names_in(tmp_path / "out") == set(PIPELINE)

    def test_one_that_loses_a_component_must_not_list_it(self, ptree, refused, tmp_path):
        source, out = filled(tmp_path / "in", PIPELINE), tmp_path / "out"
        job = ("convert", source, out, "--to", "safetensors", "--drop", "text")
        assert "lists text, which has no weights" in refused("stale-config", out, *job)
        ptree(*job, "--config", "text=[null, null]")
        assert pt.validate(out, strict=True).ok

    def test_arrays_outside_the_components_are_refused(self, ptree, tmp_path):
        source, options = filled(tmp_path / "in", PIPELINE), ("--rename", "unet=net")
        result = ptree("convert", source, tmp_path / "o", "--to", "safetensors", *options, status=2)
        assert "keeps each array in a component" in result.err


class TestTrainingState:
    @pytest.fixture
    def step(self, tmp_path):
        step = field_copy("trainer_damaged_step", tmp_path) / "out/checkpoint-5"
        (step / "training_args.bin").unlink()  # No loader reads it, and it may hold a token.
        return filled(step, {"trainer_state.json": {}, "scheduler.pt": "x", "rng_state.pth": "x"})

    def test_comes_along_whole(self, convert, step, tmp_path):
        assert not convert(step) and names_in(tmp_path / "out") == names_in(step)

    @pytest.mark.parametrize("edit", [("--cast", "bf16"), ("--drop", "optimizer.pt")])
    def test_or_not_at_all(self, convert, step, tmp_path, edit):
        state = {"trainer_state.json", "scheduler.pt", "rng_state.pth", "optimizer.pt"}
        assert convert(step, *edit) == state - {edit[1]}
        assert names_in(tmp_path / "out") == names_in(step) - state

    def test_the_steps_under_a_final_model_are_named(self, convert):
        named = convert(FIELD / "trainer_damaged_step/out")
        assert named == {"checkpoint-5", "checkpoint-10", "training_args.bin"}


class TestForce:
    @pytest.mark.parametrize("main", [{}, sharded("model", INDEX, 1)])
    def test_a_variant_is_another_checkpoint(self, convert, tmp_path, main):
        out = filled(tmp_path / "out", VARIANT | main)
        variant = {name: (out / name).read_bytes() for name in VARIANT}
        for seed in (5, 6):
            convert(saved(tmp_path / f"{seed}.zarr", weights(seed)), "--force")
            assert_same(pt.load(out), weights(seed))
            assert snapshot(out).items() > variant.items()
            assert names_in(out) == {*VARIANT, "model.safetensors"}

    def test_a_variant_replaces_only_itself(self, convert, tmp_path):
        config = {"config.json": {"dtype": "float32"}}
        out = filled(tmp_path / "out", {"model.safetensors": weights(1), **VARIANT, **config})
        source = filled(tmp_path / "in", {"model.fp16.safetensors": weights(7)})
        convert(source, "--force", "--cast", "f16")
        assert names_in(out) == {"model.safetensors", "model.fp16.safetensors", "config.json"}
        assert_same(pt.load(out), weights(1))
        assert config_of(out) == {"dtype": "float32"}

    @pytest.mark.parametrize("is_folder", [True, False])
    def test_an_adapter_keeps_its_name(self, convert, tmp_path, is_folder):
        out = filled(tmp_path / "out", ADAPTER)
        source = filled(tmp_path / "in", ADAPTER | {"adapter_model.safetensors": weights(4)})
        convert(source if is_folder else source / "adapter_model.safetensors", "--force")
        assert names_in(out) == set(ADAPTER)
        assert_same(pt.load(out), weights(4))

    def test_an_adapter_does_not_replace_a_model(self, convert, tmp_path):
        out = filled(tmp_path / "out", {"config.json": {}, "model.safetensors": weights(1)})
        convert(filled(tmp_path / "in", ADAPTER), "--force")
        assert names_in(out) == {"config.json", "model.safetensors", *ADAPTER}

    def test_a_pipeline_gets_its_weights_back_in_its_components(self, convert, tmp_path):
        out = filled(tmp_path / "out", PIPELINE)
        tree = {"unet": weights(8), "text": weights(9)}
        convert(saved(tmp_path / "flat.safetensors", tree), "--force", "--cast", "f16")
        assert names_in(out) == set(PIPELINE)
        assert config_of(out / "text") == {"dtype": "float16"}

    def test_the_hubs_cache_is_not_written_into(self, tmp_path):
        files = {f"snapshots/{'1' * 40}/model.safetensors": weights(), "refs/main": "1" * 40}
        with pytest.raises(UsageError, match="only points to"):
            pt.save(filled(tmp_path, files), weights(), format="safetensors", force=True)
