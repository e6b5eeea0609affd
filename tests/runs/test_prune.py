"""`ptree prune`: the judge is the framework that resumes from what is left."""

import os
import pty
import shutil
import subprocess
import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
from safetensors.numpy import load

import ptreecli as pt
from scripts import kill_prunes
from tests.runs import runs
from tests.runs.runs import native_run, state
from tests.support import FIXTURES, assert_same, snapshot


def total_size(folder):
    return sum(map(len, snapshot(folder).values()))


def test_the_union_of_the_rules_stays(ptree, tmp_path):
    run = native_run(tmp_path / "run", [5.0, 1.0, 4.0, 3.0, 3.0, 3.0, 3.0, 9.0])
    rules = ("--keep-last", 2, "--keep-every", 3, "--keep-best", 1, "--by", "min:loss")
    before = snapshot(run)
    planned = ptree("prune", run, *rules, "--dry-run", "--json").json
    refused = ptree("prune", run, *rules, status=2)
    assert "remove  1, 4, 5" in refused.out and "--yes" in refused.err and snapshot(run) == before
    done = ptree("prune", run, *rules, "--yes", "--json").json
    assert done == planned | {"dry_run": False}
    assert (done["kept"], done["removed"]) == ([2, 3, 6, 7, 8], [1, 4, 5])
    assert done["freed_bytes"] == sum(map(len, before.values())) - total_size(run)
    assert sorted(os.listdir(run)) == list("23678")
    assert "nothing to do" in ptree("prune", run, *rules).out


@pytest.mark.parametrize(("answer", "left"), [("n", ["1", "2"]), ("y", ["2"])])
def test_it_asks_at_a_terminal(tmp_path, answer, left):
    run, (ours, theirs) = native_run(tmp_path / "run", [1.0] * 2), pty.openpty()
    os.write(ours, f"{answer}\n".encode())
    command = [sys.executable, "-m", "ptreecli", "prune", run, "--keep-last", "1"]
    subprocess.run(command, stdin=theirs, stdout=theirs, stderr=theirs, check=False, timeout=100)
    assert b"Go ahead?" in os.read(ours, 4096) and sorted(os.listdir(run)) == left
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((), "no rule"),
        (("--keep-last", 0), "at least 1"),
        (("--keep-best", 1), "--by"),
        (("--keep-best", 1, "--by", "min:los"), "metrics are loss"),
        (("--keep-last", 2, "--slim", "opt_stat"), "opt_state"),
        (("--keep-last", 2, "--slim", "*"), "no array"),
    ],
)
def test_a_mistake_removes_nothing(ptree, tmp_path, options, words):
    before = snapshot(run := native_run(tmp_path / "run", [1.0] * 3))
    assert words in ptree("prune", run, *options, "--yes", status=2).err
    assert snapshot(run) == before


def test_a_diverged_newest_step_is_pointed_out(ptree, tmp_path):
    run = native_run(tmp_path / "run", [1.0] * 2, lambda _, t: t["params"]["head"].fill(np.nan))
    assert "not finite in params.head" in ptree("prune", run, "--keep-last", 1, "--dry-run").out


@pytest.mark.parametrize("rule", [("--keep-last", 1), ("--slim", "opt_state")])
def test_the_last_step_before_a_divergence_stays_whole(ptree, tmp_path, rule):
    def diverge(step, tree):
        tree["mask"] = np.float32([0, -np.inf])
        tree["params"]["head"][0, 0] = np.nan if step > 2 else 0

    run = native_run(tmp_path / "run", [1.0] * 4, diverge)
    before = snapshot(run / "2")
    assert "last before it diverged" in ptree("prune", run, *rule, "--dry-run").out
    result = ptree("prune", run, *rule, "--yes", "--json")
    assert result.json["removed"] + result.json["slimmed"] == [1, 3]
    assert snapshot(run / "2") == before


def test_a_mask_in_every_step_keeps_none_of_them(ptree, tmp_path):
    run = native_run(tmp_path / "run", [1.0] * 3, lambda _, t: t.update(mask=np.float32([-np.inf])))
    assert ptree("prune", run, "--keep-last", 1, "--yes", "--json").json["kept"] == [3]


def test_the_estimate_for_slimming_counts_stored_bytes(ptree, tmp_path):
    tree = {name: np.tile(np.float32(range(4096)), 64) for name in ("params", "opt_state")}
    for step in (1, 2):
        pt.save(tmp_path / str(step), tree, compress="zstd")
    slim = ("prune", tmp_path, "--slim", "opt_state", "--json")
    planned, done = (ptree(*slim, flag).json["freed_bytes"] for flag in ("--dry-run", "--yes"))
    assert planned == pytest.approx(done, rel=0.2)


def test_what_is_not_plainly_a_step_stays(ptree, tmp_path):
    run = native_run(tmp_path / "run", [1.0] * 4)
    (run / "notes.txt").write_text("mine")
    (run / "1/plot.png").write_text("mine")
    (run / "best").symlink_to("2")
    (run / "3/.DS_Store").write_text("litter")
    (run / "5.orbax-checkpoint-tmp").mkdir()
    (run / "5.orbax-checkpoint-tmp/part").write_text("in progress")
    before = snapshot(run)
    done = ptree("prune", run, "--keep-last", 1, "--yes", "--json").json
    assert done["removed"] == [3] and [each["step"] for each in done["spared"]] == [1, 2]
    assert snapshot(run) == {key: data for key, data in before.items() if key[0] != "3"}
    assert ptree("prune", run, "--slim", "opt_state", "--yes", "--json").json["slimmed"] == [1]
    assert (run / "1/plot.png").read_text() == "mine" and "opt_state" in pt.open(run / "best")


@pytest.mark.parametrize("items", [False, True])
def test_orbax_resumes_and_restores_slimmed_steps_with_their_shardings(ptree, tmp_path, items):
    run = runs.orbax_run(tmp_path / "run", items=items)
    newest, size = snapshot(run / "5"), total_size(run)
    options = ("--keep-best", 1, "--by", "min:loss", "--slim", "opt_state", "--yes", "--json")
    done = ptree("prune", run, *options).json
    assert (done["kept"], done["slimmed"]) == ([2, 5], [2]) and snapshot(run / "5") == newest
    assert done["freed_bytes"] == size - total_size(run)
    with runs.orbax_manager(run) as manager:
        assert (manager.all_steps(), manager.best_step()) == ([2, 5], 2)
        for step in (2, 5):
            restored = manager.restore(step)
            tree = dict(restored.items()) if items else restored.state
            assert ("opt_state" in tree) == (step == 5) and restored.data == {"seen": step}
            assert_same(jax.device_get(tree["params"]), state(step)["params"])
            assert tree["params"]["head"].sharding == runs.sharded(np.ones((4, 8))).sharding
        manager.save(6, args=ocp.args.Composite(data=ocp.args.JsonSave({})), metrics={"loss": 7})
    shutil.rmtree(run / "6")
    assert ptree("prune", run, *options).json["slimmed"] == []
    assert 0 < ptree("log", run, "--json").json["steps"][1]["drift"] < 0.1


def test_a_resumed_trainer_still_ends_with_its_best_step(ptree, tmp_path):
    first_is_best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_steps": 1}
    wanted = runs.trainer_fit(tmp_path, 3, **first_is_best)
    assert ptree("prune", tmp_path, "--keep-last", 1, "--yes", "--json").json["kept"] == [1, 3]
    assert_same(runs.trainer_fit(tmp_path, 4, resume=True, **first_is_best), wanted)


def test_a_model_folder_keeps_its_other_files_and_a_final_model_stays(ptree, tmp_path):
    run = shutil.copytree(FIXTURES / "field/trainer_damaged_step/out", tmp_path / "out")
    shutil.rmtree(run / "checkpoint-10")
    for step in (7, 10):
        shutil.copytree(run / "checkpoint-5", run / f"checkpoint-{step}")
    before = snapshot(run)
    slim = "prune", run, "--keep-last", 2, "--slim", "model.norm", "--yes"
    ptree(*slim, status=2, saying="[stale-config]")
    assert snapshot(run) == before
    ptree(*slim, "--allow", "stale-config")
    after, weights = snapshot(run), "checkpoint-7/model.safetensors"
    assert load(before.pop(weights)).keys() - load(after.pop(weights)).keys() == {
        "model.norm.weight"
    }
    assert after == {key: data for key, data in before.items() if "checkpoint-5" not in key}


@pytest.mark.parametrize("end", [".zarr", "-loss=0.25.pt"])
def test_steps_may_be_named_by_epoch_too(ptree, tmp_path, end):
    for epoch, step in enumerate([8, 16, 104]):
        pt.save(tmp_path / f"epoch={epoch}-step={step}{end}", state(step))
    assert_same(pt.load(tmp_path, like=state(0)), state(104))
    ptree("prune", tmp_path, "--keep-last", 1, "--yes")
    assert os.listdir(tmp_path) == [f"epoch=2-step=104{end}"]
    pt.save(tmp_path / f"epoch=3-step=8{end}", state(112))
    ptree("inspect", tmp_path, status=2, saying="do not rise with their epochs")


def test_lightning_resumes(ptree, tmp_path):
    wanted = runs.lightning_fit(tmp_path / "whole", 6)
    runs.lightning_fit(run := tmp_path / "run")
    before = torch.load(old := run / "epoch=3-step=4.ckpt")
    ptree("prune", run, "--keep-last", 2, "--slim", "optimizer_states", "--yes")
    assert sorted(os.listdir(run)) == [old.name, "epoch=4-step=5.ckpt"]
    del before["optimizer_states"]
    after = torch.load(old)
    torch.testing.assert_close(after.pop("state_dict"), before.pop("state_dict"), rtol=0, atol=0)
    assert repr(after) == repr(before)
    assert_same(runs.lightning_fit(run, 6, resume=run / "epoch=4-step=5.ckpt"), wanted)


def test_a_dcp_run(ptree, tmp_path):
    import torch.distributed.checkpoint as dcp

    run = runs.dcp_run(tmp_path)
    assert "not write dcp" in ptree("prune", run, "--slim", "optimizer", "--yes", status=2).err
    ptree("prune", run, "--keep-every", 2, "--yes")
    assert sorted(os.listdir(run)) == ["step-2", "step-4", "step-5"]
    dcp.load(
        found := {"model": {"head": torch.zeros(4, 8)}}, checkpoint_id=run / "step-5", no_dist=True
    )
    assert_same(found["model"]["head"].numpy(), state(5)["params"]["head"])


def test_a_run_in_a_bucket(ptree, tmp_path, bucket):
    run = bucket.upload(native_run(tmp_path / "run", [1.0] * 3), "run")
    ptree("prune", run, "--keep-last", 2, "--slim", "opt_state", "--yes")
    assert {key.split("/")[1] for key in bucket.objects()} == {"2", "3"}
    assert_same(pt.load(run, step=2), {"params": state(2)["params"], "step": 2})
    assert_same(pt.load(run), state(3))
    assert not any("2/opt_state" in key for key in bucket.objects()) and pt.validate(run).ok


def test_kills_leave_every_step_whole(tmp_path):
    kill_prunes.trial(tmp_path, kills=3)
    assert sorted(os.listdir(tmp_path / "run"), key=int) == ["3", "6", "7"]
