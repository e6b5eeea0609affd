"""An output is what its loader expects, or there is none."""

import json
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import torch

import ptreecli as pt
from ptreecli.errors import RefusalError
from tests.support import normal, saved, snapshot
from tests.tiny_llama import save_llama


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.remedy("damaged-input")
def test_a_download_that_turns_to_zeros_is_refused(ptree, refused, tmp_path, out):
    weights = {name: normal((64, 64), seed) for seed, name in enumerate("abc")}
    safetensors.numpy.save_file(weights, file := tmp_path / "model.safetensors")
    whole = file.read_bytes()
    file.write_bytes(whole[:-20_001].ljust(len(whole), b"\0"))
    assert "zeroed" in ptree("validate", file, status=1).out
    assert "download" in refused("damaged-input", out, "convert", file, out)
    refused("damaged-input", out, "convert", file, out, "--dry-run")
    with pytest.raises(RefusalError, match="zeros"):
        pt.save(out, pt.open(file).tree)
    pt.convert(file, tmp_path / "meant.zarr", allow="damaged-input")
    file.write_bytes(whole)
    ptree("convert", file, out, "--to=safetensors")
    assert np.array_equal(safetensors.numpy.load_file(out / "model.safetensors")["c"], weights["c"])


def test_a_model_whose_tokenizer_was_never_downloaded_is_refused(refused, tmp_path, out):
    save_llama(model := tmp_path / "model")
    (model / "tokenizer.json").unlink()
    (model / "tokenizer.json").symlink_to("../blobs/nothing")
    assert "tokenizer.json" in refused("damaged-input", out, "convert", model, out)


def test_an_array_that_the_index_forgot_is_refused(ptree, refused, tmp_path, out):
    weights = {name: normal(4) for name in "abc"}
    source = saved(tmp_path / "in", weights, format="safetensors", max_shard_size=32)
    index = json.loads((file := source / "model.safetensors.index.json").read_text())
    del index["weight_map"]["a"], index["metadata"]
    file.write_text(json.dumps(index))
    refused("damaged-input", out, "convert", source, out)


def test_a_slice_of_complex32_keeps_its_type(ptree, tmp_path):
    tensor = torch.view_as_complex(torch.arange(8.0).reshape(4, 2).half())
    pt.save(tmp_path / "a.zarr", {"w": tensor})
    ptree("convert", tmp_path / "a.zarr", tmp_path / "b.zarr", "--slice=w=:2")
    loaded = pt.load(tmp_path / "b.zarr", framework="torch")["w"]
    assert loaded.dtype == torch.complex32
    assert torch.view_as_real(loaded).equal(torch.view_as_real(tensor[:2]))


class TestOrbax:
    @pytest.fixture
    def run(self, tmp_path):
        items = {
            "state": ocp.args.StandardSave({"w": normal(3)}),
            "it": ocp.args.JsonSave({"pos": 9}),
        }
        with ocp.CheckpointManager(tmp_path / "run", metadata={"experiment": "x"}) as manager:
            manager.save(5, args=ocp.args.Composite(**items))
        return tmp_path / "run"

    def test_set_reaches_into_a_json_item(self, ptree, run, out):
        ptree("convert", run, out / "5", "--to=orbax", "--set=it.pos=0")
        wanted = {"state": ocp.args.StandardRestore({"w": normal(3)}), "it": ocp.args.JsonRestore()}
        with ocp.CheckpointManager(out) as manager:
            assert manager.restore(5, args=ocp.args.Composite(**wanted))["it"] == {"pos": 0}

    @pytest.mark.parametrize("through", [None, "a.zarr"])
    def test_the_metadata_of_a_run_comes_along(self, ptree, run, out, through):
        if through:
            ptree("convert", run, run := run.with_name(through))
        ptree("convert", run, out / "5", "--to=orbax")
        with ocp.CheckpointManager(out) as manager:
            assert manager.metadata().custom_metadata == {"experiment": "x"}

    def test_a_step_by_itself_has_it_as_its_own(self, ptree, run, out):
        ptree("convert", run, out, "--to=orbax")
        document = json.loads((out / "_CHECKPOINT_METADATA").read_text())
        assert document["custom_metadata"] == {"experiment": "x"}

    def test_the_metadata_of_a_v1_run_comes_along(self, ptree, tmp_path, out):
        from orbax.checkpoint import v1

        with v1.training.Checkpointer(tmp_path / "run", custom_metadata={"a": 1}) as saver:
            saver.save(1, {"w": normal(3)}, custom_metadata={"b": 2})
        ptree("convert", tmp_path / "run", out / "1", "--to=orbax")
        with v1.training.Checkpointer(out) as saver:
            assert saver.root_metadata().custom_metadata == {"a": 1}
            assert saver.metadata(1).custom_metadata == {"b": 2}

    def test_a_lost_item_must_be_dropped(self, ptree, refused, run, out):
        shutil.rmtree(run / "5/it")
        refused("damaged-input", out, "convert", run, out)
        ptree("convert", run, out, "--to=orbax", "--drop=it")
        assert "it" not in {name.split("/")[0] for name in snapshot(out)}
