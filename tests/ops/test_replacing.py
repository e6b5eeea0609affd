"""`--force` takes away all of the old checkpoint, and nothing else."""

import os
import shutil

import numpy as np
import pytest
from orbax.checkpoint.experimental import v1

import ptreecli as pt
from ptreecli.storage.local import syscalls
from tests.support import assert_same, normal, saved


def step(path, value):
    v1.save(path, {"w": np.full(300, value, np.float32)})
    return path


def test_a_damaged_item_leaves_none_of_its_weights(ptree, tmp_path):
    old, new = step(tmp_path / "old", 1), step(tmp_path / "new", 2)
    os.truncate(old / "state/_METADATA", 10)
    ptree("convert", new, old, "--to", "orbax", "--force")
    assert_same(pt.load(old), pt.load(new))
    assert not list(old.rglob("*.ocdbt"))


def test_folders_that_are_no_items_of_a_step_stay(ptree, tmp_path):
    old, new = step(tmp_path / "old", 1), step(tmp_path / "new", 2)
    shutil.copytree(old / "state", old / "backup")
    (old / "eval").mkdir(mode=0o700)
    (old / "eval/results.json").write_text("{}")
    ptree("convert", new, old, "--to", "orbax", "--force")
    assert (pt.load(old / "backup")["w"][0], pt.load(old / "state")["w"][0]) == (1, 2)
    assert (old / "eval/results.json").exists() and (old / "eval").stat().st_mode & 0o777 == 0o700


def test_a_model_folder_keeps_its_own_files(ptree, tmp_path):
    for name in "ab":
        folder = saved(tmp_path / name, {name: normal(2)}, format="safetensors")
        (folder / "README.md").write_text(name)
    (tmp_path / "a/config.json").write_text("{}")
    result = ptree("convert", tmp_path / "a", tmp_path / "b", "--to", "safetensors", "--force")
    assert (tmp_path / "b/README.md").read_text() == "b" and "left out README.md" in result.err
    assert (tmp_path / "b/config.json").exists() and list(pt.load(tmp_path / "b")) == ["a"]


def test_a_file_that_appears_while_the_output_is_flushed_stays(tmp_path, monkeypatch):
    target, flushes = saved(tmp_path / "out", {"w": 1}), []

    def flush_slowly(root, **_):
        if not flushes:
            flushes.append((target / "log.txt").write_text("epoch 1"))

    monkeypatch.setattr(syscalls, "flush_tree", flush_slowly)
    pt.save(target, {"w": 2}, force=True)
    assert (target / "log.txt").read_text() == "epoch 1"


@pytest.mark.parametrize("stem", ["rank", "model_shard_", "layer-"])
def test_the_last_part_of_a_model_is_not_its_latest_step(ptree, tmp_path, stem):
    for number in (1, 2):
        saved(tmp_path / f"in/{stem}{number}.safetensors", {f"w{number}": normal(2)})
    assert "several" in ptree("convert", tmp_path / "in", tmp_path / "out", status=2).err
