"""Metrics, the rules for keeping steps, and removing the others."""

import math
import os

import numpy as np
import pytest
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli.errors import DamageError, UsageError
from ptreecli.ops.runs.keep import Keep
from ptreecli.ops.runs.remove import apply_keep, protected
from ptreecli.ops.runs.steps import run_at
from ptreecli.storage import removal
from ptreecli.storage.bucket.store import BucketStore
from ptreecli.storage.locate import locate
from tests.runs.runs import native_run
from tests.support import snapshot

counts = st.none() | st.integers(1, 5)
losses = st.dictionaries(st.integers(0, 30), st.floats(0, 3) | st.just(math.nan), min_size=1)


@given(losses=losses, last=counts, every=counts, best=counts)
def test_the_union_of_the_rules_is_kept(losses, last, every, best):
    keep = Keep.of(last, every, best, best and "min:loss")
    kept = keep.reasons({step: {"loss": loss} for step, loss in losses.items()})
    steps = sorted(losses)
    ranked = sorted((s for s in reversed(steps) if losses[s] >= 0), key=losses.get)
    wanted = {*steps[-(last or 1) :], *ranked[: best or 0]}
    wanted |= {step for step in steps if every and not step % every}
    assert list(kept) == (sorted(wanted) if last or every or best else steps)


@pytest.mark.parametrize(
    "rules", [{"last": 0}, {"every": -1}, {"best": 1}, {"by": "min:x"}, {"best": 1, "by": "loss"}]
)
def test_rules_that_make_no_sense(rules):
    with pytest.raises(UsageError):
        Keep.of(**rules)


def test_steps_are_removed_by_their_metrics(tmp_path):
    run, known = native_run(tmp_path / "run", [3.0, 1.0, 2.0, 4.0, 5.0]), {}
    assert apply_keep(locate(run), Keep.of(2, best=1, by="min:loss"), known) == [1, 3]
    assert sorted(os.listdir(run)) == ["2", "4", "5"] == list(map(str, known))


def test_only_what_is_plainly_a_step_is_removed(tmp_path):
    run = native_run(tmp_path / "run", [1.0] * 8)
    (run / "1/notes.txt").write_text("mine")
    (run / "best").symlink_to("2")
    (run / "3").rename(tmp_path / "elsewhere")
    (run / "3").symlink_to(tmp_path / "elsewhere")
    (run / "4/zarr.json").write_text("{")
    (run / ".5.ptree-tmp").mkdir()
    (run / "6/data").symlink_to(tmp_path / "elsewhere")
    before = snapshot(tmp_path)
    reasons = protected(run_at(locate(run)), range(1, 8))
    for step, words in enumerate(["notes.txt", "best", "a link", "not open", "in progress"], 1):
        assert words in reasons[step]
    assert apply_keep(locate(run), Keep.of(1)) == [6, 7]
    assert snapshot(tmp_path) == {
        k: v for k, v in before.items() if k[:5] not in ("run/6", "run/7")
    }


def interrupt(*_):
    raise KeyboardInterrupt


def test_a_removal_that_is_cut_off_leaves_no_half_step(tmp_path, monkeypatch):
    run = native_run(tmp_path / "run", [1.0] * 3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(removal.folders, "remove", interrupt)
        apply_keep(locate(run), Keep.of(1))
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
        apply_keep(locate(run), Keep.of(1))
    with pytest.raises(DamageError, match="being removed"):
        pt.open(run, step=1)
    assert apply_keep(locate(run), Keep.of(1)) == [2]
    assert {key.split("/")[1] for key in bucket.objects()} == {"3"}
    assert np.isfinite(pt.load(run)["params"]["head"]).all()
