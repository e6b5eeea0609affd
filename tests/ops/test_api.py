"""`convert`, `diff` and `validate` as functions, and the options of `save` that they share."""

import ml_dtypes
import numpy as np
import pytest
import torch
import zarr
from safetensors.numpy import load_file

import ptreecli as pt
from ptreecli.errors import UsageError
from tests.support import assert_same, flip_bit, normal, saved


@pytest.fixture
def source(tmp_path):
    tree = {"params": {"w": normal((64, 32)), "b": normal((32,))}, "step": 3, "name": "a"}
    return saved(tmp_path / "in.zarr", tree)


@pytest.mark.parametrize("cast", ["f16", ["**=f16"], {"**": np.float16}, np.float16])
def test_convert_edits_on_the_way(source, tmp_path, cast):
    output = tmp_path / "out.safetensors"
    report = pt.convert(source, output, subtree="params", cast=cast, rename={"w": "k"}, drop="b")
    assert (report.format, report.arrays) == ("safetensors", 1)
    assert_same(load_file(output), {"k": normal((64, 32)).astype(np.float16)})


def test_convert_sets_values_by_their_type(source, tmp_path):
    pt.convert(source, tmp_path / "out", set={"step": 0, "name": "3 epochs"}, drop="params")
    assert pt.load(tmp_path / "out") == {"step": 0, "name": "3 epochs"}


@pytest.mark.parametrize("value", [None, [1], {"a": 1}])
def test_convert_sets_nothing_to_the_text_of_an_object(source, tmp_path, value):
    with pytest.raises(UsageError, match="numbers and strings"):
        pt.convert(source, tmp_path / "out", set={"name": value})


def test_convert_sets_the_number_in_a_tensor(source, tmp_path):
    pt.convert(source, tmp_path / "out", set={"seen": torch.tensor(5)})
    assert pt.load(tmp_path / "out")["seen"] == 5


def test_no_checkpoints_do_not_pass_for_sound_ones(tmp_path):
    with pytest.raises(UsageError, match="names no checkpoint"):
        pt.validate(tmp_path.glob("*.zarr"))


def test_reports_are_the_json_of_the_commands(ptree, source, tmp_path):
    other = tmp_path / "other.zarr"
    planned = ptree("convert", source, other, "--cast=bf16", "--dry-run", "--json").json
    assert vars(pt.convert(source, other, cast=ml_dtypes.bfloat16, dry_run=True)) == planned
    pt.convert(source, other, cast="bf16")
    assert vars(pt.diff(source, other)) == ptree("diff", source, other, "--json", status=1).json
    assert vars(pt.validate([source, other])) == ptree("validate", source, other, "--json").json
    assert not pt.diff(source, other).equal and pt.diff(source, other, select="step").equal


def test_damage_is_reported_and_cannot_pass_for_true(source):
    flip_bit(source / "params/w/c/0/0", 9)
    report = pt.validate(source)
    assert not report.ok and [each["code"] for each in report.findings] == ["checksum"]
    with pytest.raises(UsageError, match="neither true nor false"):
        bool(report)


def test_errors_name_parameters_here_and_flags_in_the_command(ptree, source, tmp_path):
    output = saved(tmp_path / "out.zarr", {"w": 1})
    with pytest.raises(UsageError, match="Add `force=True` to"):
        pt.convert(source, output)
    assert "Add --force to" in ptree("convert", source, output, status=2).err


def test_save_compresses_chunks_and_shards(tmp_path):
    tree = {name: np.ones((64, 64), np.float32) for name in "ab"}
    pt.save(tmp_path / "m.zarr", tree, compress="zstd", chunk_size="4KiB")
    array = zarr.open(tmp_path / "m.zarr")["a"]
    assert array.chunks == (16, 64) and array.nbytes_stored() < 4096
    pt.save(tmp_path / "m", tree, format="safetensors", max_shard_size="16KiB")
    assert len(list((tmp_path / "m").glob("*.safetensors"))) == 2
    with pytest.raises(UsageError, match="does not compress with 'lz4'"):
        pt.save(tmp_path / "n.zarr", tree, compress="lz4")
