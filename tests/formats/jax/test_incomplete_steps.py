"""Orbax loads what is there of a step, and so does ptree, for a job that needs no more."""

import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest

import ptreecli as pt
from ptreecli.errors import DamageError, PtreeWarning
from tests.support import assert_same, normal

PARAMS = {"dense": {"w": normal((4, 3))}, "b": np.arange(3)}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    items = {
        "params": ocp.args.StandardSave(PARAMS),
        "opt": ocp.args.StandardSave({"mu": normal((2,))}),
        "config": ocp.args.JsonSave({"lr": 1}),
    }
    step = tmp_path_factory.mktemp("whole") / "step"
    ocp.Checkpointer(ocp.CompositeCheckpointHandler()).save(step, ocp.args.Composite(**items))
    return step


@pytest.fixture
def step(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "step")


@pytest.mark.parametrize("lost", ["opt", "opt/d"])
def test_a_job_that_leaves_a_lost_item_out_goes_on(ptree, whole, step, tmp_path, lost):
    shutil.rmtree(step / lost)
    ptree("convert", step, tmp_path / "a.zarr", "--select", "params")
    assert_same(pt.load(tmp_path / "a.zarr"), {"params": PARAMS})
    assert_same(pt.load(step, subtree="params"), PARAMS)
    ptree("diff", step, whole, "--drop", "opt")
    assert ptree("get", step, "params.b", "--json").json["value"] == [0, 1, 2]


def test_a_job_that_needs_a_lost_item_fails(ptree, whole, step, tmp_path):
    shutil.rmtree(step / "opt")
    jobs = [("convert", step, tmp_path / "a.zarr"), ("diff", step, whole), ("get", step, "opt.mu")]
    for job in jobs:
        assert "the item 'opt' is missing" in ptree(*job, status=2).err
    with pytest.raises(DamageError):
        pt.load(step)
    with pytest.warns(PtreeWarning, match="'opt' is missing"), pytest.raises(DamageError):
        pt.open(step)["opt"]
    findings = ptree("validate", step, "--json", status=1).json["findings"]
    assert [finding["code"] for finding in findings] == ["missing-item"]


def test_a_lost_item_that_is_no_tree_is_named(ptree, step, tmp_path):
    shutil.rmtree(step / "config")
    command = ("convert", step, tmp_path / "out", "--to", "orbax")
    assert "the item 'config' is missing" in ptree(*command, status=2).err
    ptree(*command, "--drop=config")
    restored = ocp.Checkpointer(ocp.CompositeCheckpointHandler()).restore(tmp_path / "out")
    assert_same(restored["params"], PARAMS)
    ptree("validate", step, status=1)


def test_a_folder_that_the_step_does_not_list_need_not_open(step):
    (step / "dummy").mkdir()
    (step / "dummy/_METADATA").touch()
    with pytest.warns(PtreeWarning, match="dummy"):
        assert pt.load(step).keys() == {"params", "opt"}


@pytest.mark.parametrize("zarr3", [False, True])
@pytest.mark.parametrize("lost", [["_METADATA"], ["_METADATA", "_CHECKPOINT_METADATA"]])
def test_arrays_are_read_by_name_without_the_structure(ptree, tmp_path, zarr3, lost):
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_zarr3=zarr3))
    checkpointer.save(folder := tmp_path / "ckpt", PARAMS | {"name": "tiny"})
    for name in lost:
        (folder / name).unlink()
    with pytest.warns(PtreeWarning, match="_METADATA: the file is missing"):
        assert_same(pt.load(folder), PARAMS | {"name": "tiny"})
    ptree("validate", folder, status=1)
