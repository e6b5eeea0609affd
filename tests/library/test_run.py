"""`ptreecli.Run`.

`python -m tests.library.test_run FOLDER` wrote the golden run, which must never be rewritten.
"""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import ptreecli as pt
from ptreecli.engine import group
from ptreecli.errors import DamageError, NotFoundError, StorageError, UsageError
from ptreecli.ops.write.job import PlannedJob
from ptreecli.storage.locate import locate, stage
from scripts.kill_training import kill_training
from tests.storage.buckets import bucket, minio  # noqa: F401
from tests.support import FIXTURES, assert_same, flip_bit, saved


def state(step):
    return {"w": np.full((2, 3), step, np.float32), "step": step}


def filled(folder, steps=(1, 2, 3), **options):
    with pt.Run(folder, **options) as run:
        for step in steps:
            run.save(step, state(step), metrics={"loss": abs(step - 2)})
    return run


@settings(max_examples=15)
@given(st.permutations(range(7)), st.integers(1, 2), st.sampled_from([None, 3]), st.integers(0, 7))
def test_the_last_every_nth_and_the_best_stay(tmp_path_factory, losses, last, every, restart):
    folder = tmp_path_factory.mktemp("run")
    for steps in (range(restart), range(restart, 7)):
        with pt.Run(folder, keep_last=last, keep_every=every, keep_best=1, by="min:loss") as run:
            for step in steps:
                run.save(step, state(step), metrics={"loss": losses[step]})
    kept = sorted({*range(7 - last, 7), *range(0, 7 if every else 0, 3), losses.index(0)})
    assert (run.steps, sorted(map(int, os.listdir(folder)))) == (kept, kept)
    assert_same(run.load(), state(6))
    assert_same(run.load("min:loss", like=state(0)), state(losses.index(0)))


def test_the_commands_read_it(ptree, tmp_path):
    metrics = {"loss": torch.tensor(0.5), "eval": {"top1": jax.numpy.float32(2)}, "bad": np.nan}
    with pt.Run(tmp_path) as run:
        run.save(np.int64(7), state(7), metrics=metrics, metadata={"note": "hi"})
    assert pt.open(tmp_path).metadata == {
        "note": "hi",
        "metrics": {"loss": 0.5, "eval": {"top1": 2}, "bad": "nan"},
    }
    assert ptree("log", tmp_path, "--json").json["steps"][0]["metrics"]["eval.top1"] == 2
    assert ptree("get", tmp_path, "step", "--step", "max:loss").out.strip() == "7"
    ptree("validate", tmp_path, "--strict")


def test_a_new_run_has_no_step(tmp_path):
    (tmp_path / "train.log").write_text("started")
    for run in (pt.Run(tmp_path), pt.Run(tmp_path / "absent")):
        assert (run.steps, run.latest) == ([], None)
        with pytest.raises(NotFoundError, match="no finished step"):
            run.load()
    assert filled(tmp_path, keep_last=1).steps == [3]
    assert sorted(os.listdir(tmp_path)) == ["3", "train.log"]


@pytest.mark.parametrize(
    "call",
    [
        pt.Run.wait,
        pt.Run.load,
        pt.Run.__exit__,
        lambda run: run.latest,
        lambda run: run.save(5, []),
    ],
)
def test_a_failed_save_deletes_nothing_and_the_next_call_raises(call, tmp_path, monkeypatch):
    def fail(*_):
        raise StorageError("the disk is full")

    run = filled(tmp_path, keep_last=1)
    monkeypatch.setattr(PlannedJob, "commit", fail)
    run.save(4, state(4))
    with pytest.raises(StorageError, match="disk is full"):
        call(run)
    assert (run.steps, os.listdir(tmp_path)) == ([3], ["3"])


DAMAGE = {
    "a bit": lambda step: flip_bit(step / "w/c/0/0", 0),
    "a chunk": lambda step: (step / "w/c/0/0").unlink(),
    "the root": lambda step: (step / "zarr.json").unlink(),
    "the root's end": lambda step: os.truncate(step / "zarr.json", 99),
    "everything": lambda step: shutil.rmtree(step) or step.mkdir(),
}


@pytest.mark.parametrize("lost", DAMAGE)
def test_a_damaged_step_raises_and_names_the_newest_sound_one(lost, tmp_path):
    run = filled(tmp_path)
    flip_bit(tmp_path / "2/w/c/0/0", 0)
    DAMAGE[lost](tmp_path / "3")
    with pytest.raises(pt.PtreeError, match="newest sound step is 1") as caught:
        run.load(like=state(0))
    assert lost == "everything" or caught.type is DamageError
    assert_same(run.load(step=1), state(1))


def test_force_replaces_a_step_and_its_metrics(tmp_path):
    run = filled(tmp_path, keep_last=2, keep_best=1, by="min:loss")
    with pytest.raises(UsageError, match="already exists"):
        run.save(3, state(0)).result()
    run.save(3, state(0), metrics={"loss": -1}, force=True)
    run.save(4, state(4))
    assert run.steps == [3, 4]


def test_only_the_leftovers_of_dead_saves_are_cleared(tmp_path):
    for name in (".8.ptree-tmp/new/w", ".8.peers.ptree-tmp/new/in"):
        (tmp_path / name).mkdir(parents=True)
    alive = stage(locate(tmp_path / "9"))
    alive.claim()
    try:
        filled(tmp_path, [1])
        assert sorted(os.listdir(tmp_path)) == [".9.ptree-tmp", "1"]
    finally:
        alive.release()


def test_what_is_no_run_of_ours_is_refused(tmp_path):
    saved(tmp_path / "other/checkpoint-5", state(5))
    with pytest.raises(UsageError, match="named like checkpoint-5"):
        filled(tmp_path / "other")
    with pytest.raises(UsageError, match="not a run"):
        filled(tmp_path / "other/checkpoint-5")
    for step, metrics in [(-1, {}), (1.5, {}), (1, {"loss": "low"}), (1, {"loss": np.ones(2)})]:
        with pytest.raises(UsageError):
            pt.Run(tmp_path / "new").save(step, [], metrics=metrics)


def test_two_processes_keep_a_run_in_a_bucket(bucket):  # noqa: F811
    bucket.put(
        "run/7/.ptree-unfinished",
        b"Wait for it, or resume it: it then goes on from where it stopped.",
    )
    bucket.put("run/7/w/c/0/0", b"half")
    bucket.put("run/.7.ptree-tmp/journal/000000001", b"[]")
    assert pt.Run(bucket / "run").latest is None
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(
            lambda n: filled(bucket / "run", [1, 2], keep_last=1, process=(n, 2)), [0, 1]
        )
    assert [run.steps for run in runs] == [[2], [2]]
    assert {key.split("/")[1] for key in bucket.objects()} == {"2"}
    assert_same(pt.load(bucket / "run"), state(2))


def test_a_survivor_does_not_join_the_next_job(tmp_path, monkeypatch):
    first, survivor = (pt.Run(tmp_path, process=(rank, 2)) for rank in range(2))
    for saving in [first.save(1, state(1)), survivor.save(1, state(1))]:
        saving.result()
    monkeypatch.setattr(group, "_THIS_PROGRAM", "another")
    leading = pt.Run(tmp_path, process=(0, 2)).save(2, state(2))
    with pytest.raises(StorageError, match="process 0 has been restarted"):
        survivor.save(2, state(-2)).result()
    pt.Run(tmp_path, process=(1, 2)).save(2, state(2)).result()
    leading.result()
    assert_same(first.load(), state(2))


def test_kills_leave_the_newest_finished_step_whole(tmp_path):
    assert kill_training(tmp_path, 4).total() == 4


def golden_state(step):
    weight = torch.full((2, 3), step, dtype=torch.bfloat16)
    model = {
        "embed.weight": weight,
        "head.weight": weight,
        "mask": torch.ones(2, dtype=torch.uint8).view(torch.bits8),
    }
    return {"model": model, "optimiser": {"state": {0: {"step": torch.tensor(1.0 * step)}}}}


def test_the_golden_run_opens_whole(ptree):
    run = pt.Run(folder := FIXTURES / "golden/run")
    assert run.steps == [10, 20]
    for choice, step in ((None, 20), ("min:eval.loss", 10)):
        loaded, wanted = run.load(choice, framework="torch"), golden_state(step)
        masks = [each["model"].pop("mask") for each in (loaded, wanted)]
        assert (masks[0].dtype, masks[0].view(torch.uint8).tolist()) == (torch.bits8, [1, 1])
        torch.testing.assert_close(loaded, wanted, rtol=0, atol=0)
        assert loaded["model"]["embed.weight"] is loaded["model"]["head.weight"]
    assert ptree("validate", folder, "--strict", "--json").json["findings"] == []


def test_the_golden_run_goes_on(tmp_path):
    folder = shutil.copytree(FIXTURES / "golden/run", tmp_path / "run")
    with pt.Run(folder, keep_best=1, by="min:eval.loss") as run:
        run.save(30, run.load(framework="torch"), metrics={"eval": {"loss": 1}})
    assert run.steps == [10, 30] and pt.validate(folder, strict=True).ok


if __name__ == "__main__":
    with pt.Run(sys.argv[1]) as golden:
        golden.save(10, golden_state(10), metrics={"eval": {"loss": 0.25}})
        golden.save(20, golden_state(20), metrics={"eval": {"loss": float("nan")}})
