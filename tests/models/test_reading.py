"""A model folder stands for the weights that its own loader reads, and the rest is named."""

import shutil

import pytest
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli.errors import FormatError, PtreeWarning, UsageError
from ptreecli.formats.folder import names
from tests.models.samples import (
    FIELD,
    assert_field_arrays,
    codes,
    field_copy,
    filled,
    sharded,
    weights,
)
from tests.support import FIXTURES, assert_same

INDEX = "model.safetensors.index.json"
STATE = (FIXTURES / "torch" / "state.pt").read_bytes()
VARIANT = sharded("model.fp16", "model.safetensors.index.fp16.json", 2)
UNET = "diffusion_pytorch_model"


@pytest.mark.parametrize(
    ("case", "path"),
    [
        ("flax_shards", "model"),
        ("flax_shards", "model/flax_model.msgpack.index.json"),
        ("deepspeed_folder", "out"),
        ("deepspeed_folder", "out/global_step40"),
        ("peft_bin_folder", "adapter"),
        ("trainer_damaged_step", "out"),
    ],
)
def test_folders_as_people_have_them(case, path):
    assert_field_arrays(FIELD / case / path, case)


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": weights(1), **VARIANT},
        {**sharded("model", INDEX, 1), **VARIANT},
        {**sharded("model", INDEX, 1), "model.fp16.safetensors": weights(2)},
        {"model.safetensors": weights(1), "adapter_model.safetensors": weights(2)},
        {"model.safetensors": weights(1), "pytorch_model.bin": STATE},
        {"model.fp16.safetensors": weights(1), "flax_model.msgpack": b"\x80"},
        sharded("model.fp16", "model.safetensors.index.fp16.json", 1),
        sharded("model.safetensors", INDEX, 1),
        {
            "config.json": {"transformers_weights": "tuned.safetensors"},
            "tuned.safetensors": weights(1),
            "model.safetensors": weights(2),
        },
        {
            "config.json": {"transformers_weights": "weights/tuned.safetensors"},
            "weights/tuned.safetensors": weights(1),
        },
        {"model.safetensors": weights(1), INDEX: {"weight_map": {"a": "model.safetensors"}}},
    ],
    ids=lambda files: " ".join(files),
)
def test_the_loaders_choice_is_read_with_no_alarm(tmp_path, files):
    assert_same(pt.load(filled(tmp_path, files)), weights(1))
    assert pt.validate(tmp_path, strict=True).ok


def test_a_variant_is_read_by_its_name(ptree, tmp_path):
    filled(tmp_path, {"model.safetensors": weights(1), **VARIANT})
    assert_same(pt.load(tmp_path / "model.safetensors.index.fp16.json"), weights(2))
    assert "other parts: model.safetensors.index.fp16.json" in ptree("inspect", tmp_path).out


def test_the_usual_name_comes_before_a_variant_in_any_format(tmp_path):
    filled(tmp_path, {"pytorch_model.bin": STATE, "model.fp16.safetensors": weights()})
    assert pt.open(tmp_path).format == "torch"


def test_transformers_takes_one_file_before_an_index(ptree, tmp_path):
    folder = filled(tmp_path / "model", sharded("model", INDEX, 2))
    (tmp_path / "lock.json").write_text(ptree("inspect", folder, "--digest", "--json").out)
    filled(folder, {"model.safetensors": weights(1)})
    with pytest.warns(PtreeWarning, match="index is stale"):
        assert_same(pt.load(folder), weights(1))
    assert not pt.validate(folder, against=tmp_path / "lock.json").ok


def test_diffusers_takes_an_index_before_one_file(tmp_path):
    files = sharded(UNET, f"{UNET}.safetensors.index.json", 1)
    filled(tmp_path, files | {f"{UNET}.safetensors": weights(2)})
    with pytest.warns(PtreeWarning, match="is not read"):
        assert_same(pt.load(tmp_path), weights(1))


def test_an_index_left_by_an_earlier_save_costs_nobody_the_weights():
    folder = FIELD / "resaved_as_one_file/model"
    with pytest.warns(PtreeWarning, match="index is stale"):
        assert_field_arrays(folder, "resaved_as_one_file")
    (finding,) = pt.validate(folder).findings
    assert finding["file"].endswith(INDEX) and "emove" not in finding["hint"]


def test_a_config_cannot_name_weights_outside_its_folder(tmp_path):
    config = {"transformers_weights": "x/../../secret.safetensors"}
    filled(tmp_path, {"model/config.json": config, "secret.safetensors": weights()})
    assert codes(pt.validate(tmp_path / "model")) == ["unsafe-name"]


@given(
    name=st.sampled_from(["model", "model.fp16", UNET, f"{UNET}.non_ema", "sd-v1.5", "a_model"]),
    suffix=st.sampled_from([names.SAFETENSORS, names.TORCH]),
    count=st.integers(1, 12),
)
def test_the_names_that_are_written_read_back_as_one_set(name, suffix, count):
    files, index = names.file_names(name, suffix, count)
    (found,) = names.weights_among([*files, *filter(None, [index])])
    assert found.is_model and (found.suffix, found.entry) == (suffix, index or files[0])
    assert found.name == ("model" if (name, suffix) == ("sd-v1.5", names.TORCH) else name)


def test_the_whole_state_that_accelerate_saves_for_fsdp(tmp_path):
    files = {"pytorch_model_fsdp.bin": STATE, "optimizer.bin": STATE}
    pt.convert(filled(tmp_path / "in", files), tmp_path / "out", format="safetensors")
    assert pt.diff(tmp_path / "in", tmp_path / "out/model.safetensors").equal


class TestComponents:
    @pytest.fixture
    def pipeline(self, tmp_path):
        index = {name: ["diffusers", "X"] for name in ("unet", "text_encoder_2", "scheduler")}
        files = {
            "model_index.json": {"_class_name": "P", "checker": [None, None], **index},
            f"unet/{UNET}.safetensors": weights(1),
            f"unet/{UNET}.fp16.safetensors": weights(3),
            "unet/config.json": {},
            "text_encoder_2/model.fp16.safetensors": weights(2),
            "scheduler/scheduler_config.json": {},
            f"vae_1_0/{UNET}.safetensors": weights(4),
            "all-in-one.safetensors": weights(5),
        }
        return filled(tmp_path / "pipeline", files)

    def test_a_pipeline_is_one_tree(self, pipeline):
        assert_same(pt.load(pipeline), {"unet": weights(1), "text_encoder_2": weights(2)})
        assert pt.validate(pipeline, strict=True).ok

    def test_what_it_does_not_load_is_named(self, ptree, pipeline, tmp_path):
        report = ptree("convert", pipeline, tmp_path / "out.zarr", "--json").json
        assert {each["name"] for each in report["left_out"]} == {
            f"unet/{UNET}.fp16.safetensors",
            "vae_1_0",
            "all-in-one.safetensors",
        }

    def test_damage_is_found_at_its_component(self, pipeline):
        file = pipeline / f"unet/{UNET}.safetensors"
        file.write_bytes(file.read_bytes()[:-4])
        shutil.rmtree(pipeline / "scheduler")
        assert codes(pt.validate(pipeline)) == ["truncated", "missing-file"]

    def test_modules_beside_weights_at_the_root(self):
        tree = pt.load(folder := FIXTURES / "sentence_modules/encoder")
        assert_same(tree.pop("2_Dense"), pt.load(folder / "2_Dense"))
        assert_same(tree, pt.load(folder / "model.safetensors"))

    def test_modules_without_weights_at_the_root(self, tmp_path):
        modules = [{"path": path} for path in ("0_Static", "1_Dense", "2_Normalize")]
        files = {"0_Static/model.safetensors": weights(1), "1_Dense/model.safetensors": weights(2)}
        filled(tmp_path, {"modules.json": modules, **files})
        assert_same(pt.load(tmp_path), {"0_Static": weights(1), "1_Dense": weights(2)})


class TestTrainers:
    def test_the_steps_under_a_final_model_can_be_chosen(self, ptree):
        out = FIELD / "trainer_damaged_step/out"
        assert "beside steps 5, 10" in ptree("inspect", out).out
        listing = ptree("inspect", out, "--step", "5", "--json").json
        assert (listing["step"], listing["other_parts"]) == (
            5,
            ["optimizer.pt", "training_args.bin"],
        )
        with pytest.raises(UsageError, match="no finished step 4"):
            pt.open(out, step=4)

    def test_deepspeeds_latest_may_name_any_tag(self, tmp_path):
        out = field_copy("deepspeed_folder", tmp_path) / "out"
        (out / "global_step40").rename(out / "checkpoint")
        (out / "latest").write_text("checkpoint\n")
        assert_field_arrays(out, "deepspeed_folder")

    def test_one_of_deepspeeds_model_parts_is_not_the_model(self, tmp_path):
        step = field_copy("deepspeed_folder", tmp_path) / "out/global_step40"
        shutil.copy(step / "mp_rank_00_model_states.pt", step / "mp_rank_01_model_states.pt")
        with pytest.raises(FormatError, match=r"split this model over .*mp_rank_01"):
            pt.open(step)
