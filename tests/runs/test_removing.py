"""Removing steps, and nothing that is not plainly one."""

import os

import numpy as np
import pytest

import ptreecli as pt
from ptreecli.errors import DamageError
from ptreecli.ops.prune.prune import Pruner, Pruning
from ptreecli.ops.resources import Resources
from ptreecli.storage import removal
from ptreecli.storage.bucket.store import BucketStore
from ptreecli.storage.locate import locate
from tests.runs.runs import native_run
from tests.support import snapshot


@pytest.mark.parametrize(
    "rules", [{"last": 0}, {"every": -1}, {"best": 1}, {"by": "min:x"}, {"best": 1, "by": "loss"}]
)
def prune(run):
    pruner = Pruner(run, Pruning(keep_last=1), Resources())
    return pruner.carry_out(pruner.plan(dry_run=False))


def test_only_what_is_plainly_a_step_is_removed(tmp_path):
    run = native_run(tmp_path / "run", [1.0] * 8)
    (run / "1/notes.txt").write_text("mine")
    (run / "best").symlink_to("2")
    (run / "3").rename(tmp_path / "elsewhere")
    (run / "3").symlink_to(tmp_path / "elsewhere")
    (run / "4/zarr.json").write_text("{")
    (run / ".5.ptree-tmp").mkdir()
    (run / ".5.ptree-tmp/journal").write_text("to be resumed")
    (run / "6/data").symlink_to(tmp_path / "elsewhere")
    before = snapshot(tmp_path)
    done = prune(run)
    for step, words in enumerate(["notes.txt", "best", "a link", "not open", "in progress"], 1):
        assert words in done.spared[step]
    assert [*done.removed] == [6, 7]
    assert snapshot(tmp_path) == {
        k: v for k, v in before.items() if k[:5] not in ("run/6", "run/7")
    }


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_removal_that_is_cut_off_leaves_no_half_step(tmp_path, monkeypatch):
    run = native_run(tmp_path / "run", [1.0] * 3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(removal.folders, "remove", interrupt)
        prune(run)
    assert [each["subject"][-1] for each in pt.validate(run).checked if each["ok"]] == ["2", "3"]
    removal.finish_removals(locate(run))
    assert sorted(os.listdir(run)) == ["2", "3"]


def test_in_a_bucket_a_step_is_marked_before_it_goes(tmp_path, bucket, monkeypatch):
    run = bucket.upload(native_run(tmp_path / "run", [1.0] * 3), "run")
    delete = BucketStore.delete
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            BucketStore, "delete", lambda s, key: interrupt() if "/c/" in key else delete(s, key)
        )
        prune(run)
    with pytest.raises(DamageError, match="being removed"):
        pt.open(run, step=1)
    assert [*prune(run).removed] == [2]
    assert {key.split("/")[1] for key in bucket.objects()} == {"3"}
    assert np.isfinite(pt.load(run)["params"]["head"]).all()
