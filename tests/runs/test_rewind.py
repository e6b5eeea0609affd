"""Going back to an earlier step."""

import itertools
import os

import numpy as np
import pytest

import ptreecli as pt
from ptreecli.errors import UsageError
from ptreecli.storage.bucket.store import BucketStore
from scripts.kill_rewinds import kill_rewinds, state, values
from tests.support import snapshot


def filled(folder, steps=(100, 200, 300, 400), **rules):
    with pt.Run(folder, **rules) as run:
        for step in steps:
            run.save(step, state(step), metrics={"loss": 1 / step})
    return run


def test_later_steps_are_set_aside_at_the_first_save(ptree, tmp_path):
    run = filled(folder := tmp_path / "run", keep_last=3)
    run.load(200)
    assert run.latest == 400
    run.save(250, state(-250), metrics={"loss": 1})
    assert run.steps == [200, 250] == pt.Run(folder).steps
    assert pt.open(folder, step="min:loss").step == 200
    ptree("merge", folder, "--average", "--last", 2, "-o", tmp_path / "mean")
    assert pt.load(tmp_path / "mean")["w"][0] == -25
    for step in (350, 450):
        run.save(step, state(-step))
    assert (run.steps, values(folder / "set-aside/after-200")) == ([250, 350, 450], [300, 400])
    assert "set-aside/after-200/300" in ptree("log", folder).out
    log = ptree("log", folder, "--json").json
    assert [each["step"] for each in log["steps"]] == run.steps and len(log["set_aside"]) == 2
    assert len(pt.validate(folder, strict=True).checked) == 3


def test_prune_removes_them_only_when_asked(ptree, tmp_path):
    run = filled(tmp_path)
    for _ in range(2):
        run.rewind(200)
        run.save(300, state(1), background=False)
    assert sorted(os.listdir(tmp_path / "set-aside")) == ["after-200", "after-200.2"]
    before = snapshot(tmp_path / "set-aside")
    ptree("prune", tmp_path, "--keep-last", 2, "--yes")
    assert snapshot(tmp_path / "set-aside") == before
    (notes := tmp_path / "set-aside/after-200/400/notes.txt").write_text("why it diverged")
    done = ptree("prune", tmp_path, "--remove-set-aside", "--yes", "--json").json
    assert done["removed_set_aside"] == ["set-aside/after-200/300", "set-aside/after-200.2/300"]
    notes.unlink()
    ptree("prune", tmp_path, "--remove-set-aside", "--yes")
    assert sorted(os.listdir(tmp_path)) == ["200", "300"]


def test_a_save_before_the_latest_is_refused_without_that_load(tmp_path):
    run, before = filled(tmp_path), snapshot(tmp_path)
    for loaded, step in ((None, 250), (400, 250), (300, 250), (200, 200), (400, 400)):
        if loaded:
            run.load(loaded)
        with pytest.raises(UsageError, match="`load` or `rewind`"):
            run.save(step, state(0))
    with pytest.raises(UsageError, match="no finished step 250"):
        run.rewind(250)
    assert snapshot(tmp_path) == before


def test_a_look_at_an_earlier_step_sets_nothing_aside(tmp_path):
    run = filled(tmp_path)
    run.load(100)
    run.save(500, state(500))
    with pytest.raises(UsageError, match="before the latest"):
        run.save(450, state(0))
    assert run.steps == [100, 200, 300, 400, 500]


def test_two_processes_go_back_together(tmp_path):
    filled(tmp_path)
    runs = [pt.Run(tmp_path, process=(rank, 2)) for rank in range(2)]
    for saving in [run.save(300, state(0)) for run in runs]:
        with pytest.raises(pt.PtreeError, match="already exists"):
            saving.result()
    for saving in [run.save(300, run.load(200)) for run in runs]:
        saving.result()
    assert values(tmp_path) == [100, 200, 200]


def test_in_a_bucket_it_can_be_cut_off_partway(bucket, monkeypatch):
    left = 0

    def failing(method):
        def call(*arguments):
            nonlocal left
            if (left := left - 1) < 0:
                raise KeyboardInterrupt
            return method(*arguments)

        return call

    for limit in itertools.count(0, 7):
        run, left = filled(folder := bucket / f"run{limit}", [1, 2, 3]), limit
        with monkeypatch.context() as patch:
            for name in ("create", "link", "delete"):
                patch.setattr(BucketStore, name, failing(getattr(BucketStore, name)))
            try:
                run.rewind(1)
            except KeyboardInterrupt:
                assert run.steps == ([1] if limit else [1, 2, 3])
        run = pt.Run(folder)
        run.save(2, {"w": np.negative(run.load(1)["w"])}, background=False)
        assert (values(folder), values(f"{folder}/set-aside/after-1")) == ([1, -1], [2, 3])
        if left >= 0:
            break
    assert limit > 14


def test_kills_leave_the_run_before_or_after(tmp_path):
    assert kill_rewinds(tmp_path, 2).total() == 2
