"""The one rule by which `Run` and `prune` keep steps."""

import math
import os
import shutil
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from safetensors.numpy import save_file

import ptreecli as pt
from ptreecli.errors import DamageError, UsageError
from ptreecli.ops.keep.record import StepRecord
from ptreecli.ops.keep.rule import Judge, Keep, decide
from ptreecli.ops.prune.prune import Pruner, Pruning
from ptreecli.ops.resources import Resources
from ptreecli.storage.local.store import LocalStore
from scripts.share_a_run import share
from tests.runs.runs import native_run, saved_in_order, state
from tests.support import assert_same, flip_bit, normal, snapshot

counts = st.none() | st.integers(1, 5)
losses = st.dictionaries(st.integers(0, 30), st.floats(0, 3) | st.just(math.nan), min_size=1)


@given(losses=losses, last=counts, every=counts, best=counts)
def test_the_union_of_the_rules_is_kept(losses, last, every, best):
    keep = Keep.of(last, every, best, best and "min:loss")
    kept = decide(keep, {n: StepRecord({"loss": loss}) for n, loss in losses.items()}, Judge()).kept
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


def pruned(ptree, run, *rules):
    return ptree("prune", run, *(rules or ("--keep-last", 1)), "--yes", "--json").json


class TestDivergence:
    @pytest.mark.parametrize("dtype", ["float32", "float16", "float64", ml_dtypes.bfloat16])
    @pytest.mark.parametrize("bad", [np.nan, -np.inf, np.inf])
    def test_the_last_finite_step_stays(self, tmp_path, dtype, bad):
        limits = ml_dtypes.finfo(dtype)
        with pt.Run(tmp_path, keep_last=2) as run:
            for step in range(1, 6):
                run.save(
                    step, {"w": np.array([limits.min, bad if step > 2 else limits.max], dtype)}
                )
        assert run.steps == [2, 4, 5]

    def test_run_reads_no_values_back_even_after_a_restart(self, tmp_path, monkeypatch):
        opened, open_file = [], LocalStore.open
        monkeypatch.setattr(LocalStore, "open", lambda s, k: opened.append(k) or open_file(s, k))
        for steps in (range(1, 6), range(6, 8)):
            with pt.Run(tmp_path, keep_last=2) as run:
                for step in steps:
                    w = np.float32([step, np.nan if step > 3 else 0])
                    # A first save looks at the step before, for arrays that it can share.
                    run.save(step, {"w": w, "best": np.float32(np.inf if step == 3 else step)})
                    if step == 6:
                        run.wait()
                        opened[:] = [key for key in opened if "/5/" not in key]
        assert run.steps == [3, 6, 7] and opened and not [key for key in opened if "/c" in key[-4:]]

    def test_a_run_that_an_earlier_release_began(self, tmp_path):
        native_run(tmp_path, [1.0] * 4, lambda n, t: n > 2 and t["params"]["head"].fill(np.nan))
        with pt.Run(tmp_path, keep_last=1) as run:
            run.save(5, run.load())
        assert run.steps == [2, 5]

    def test_nans_in_another_process_count(self, tmp_path):
        rows = pt.Placement.split(pt.Devices.memory(2), 0)
        element = pt.Sharded.of_array(pt.Devices.host(), np.float32([0])).element
        runs = [pt.Run(tmp_path, keep_last=1, process=(rank, 2)) for rank in range(2)]
        for step in (1, 2, 3):
            for rank, run in enumerate(runs):
                own = {rows.windows((2,))[rank]: np.float32([np.nan if rank and step > 1 else 1])}
                w = pt.Sharded.unsafe_of_windows(rows, (2,), element, own, [rows.devices[rank]])
                run.save(step, {"w": w})
        assert [run.steps for run in runs] == [[1, 3]] * 2

    def test_nans_in_the_oldest_step_too_do_not_make_them_usual(self, ptree, tmp_path):
        native_run(tmp_path, [1.0] * 3, lambda n, t: n != 2 and t["params"]["head"].fill(np.nan))
        assert pruned(ptree, tmp_path)["kept"] == [2, 3]

    def test_a_diverged_step_does_not_displace_the_best(self, ptree, tmp_path):
        losses = [1.0, 2.0, 3.0, 0.0, 0.0]
        native_run(tmp_path, losses, lambda n, t: n > 3 and t["params"]["head"].fill(np.nan))
        assert pruned(ptree, tmp_path, "--keep-best", 1, "--by", "min:loss")["kept"] == [1, 3, 5]

    def test_slimming_away_the_nans_does_not_make_a_step_the_one_to_resume(self, ptree, tmp_path):
        native_run(tmp_path, [1.0] * 3, lambda n, t: n > 1 and t["opt_state"]["mu"].fill(np.nan))
        for slimmed in ([2], []):
            assert pruned(ptree, tmp_path, "--slim", "opt_state")["slimmed"] == slimmed


def test_a_metric_that_no_step_has_is_refused_at_once(tmp_path):
    run = pt.Run(tmp_path, keep_best=1, by="min:val_loss")
    with pytest.raises(UsageError, match="'val_loss', but the metrics are eval_loss, acc"):
        run.save(1, state(1), metrics={"eval_loss": 1.0, "acc": 0.5})
    run.save(1, state(1), metrics={"val_loss": 1.0}, background=False)
    with pt.Run(tmp_path, keep_best=1, by="min:val_loss") as run:  # Not every step is evaluated.
        run.save(2, state(2), metrics={"loss": 1.0})
    assert run.steps == [1, 2]


class TestDamage:
    def test_a_newest_step_that_turns_to_zeros(self, ptree, tmp_path):
        for step in (1, 2, 3):
            save_file({"w": normal((64, 63), step)}, file := tmp_path / f"step_{step}.safetensors")
        file.write_bytes(file.read_bytes()[:-9001] + bytes(9001))
        done = pruned(ptree, tmp_path)
        assert done["kept"] == [2, 3] and "turns to zeros" in done["spared"][0]["reason"]

    def test_a_best_step_with_a_short_chunk(self, ptree, tmp_path):
        os.truncate(native_run(tmp_path, [2.0, 1.0, 3.0, 4.0]) / "2/params/head/c/0/0", 9)
        assert pruned(ptree, tmp_path, "--keep-best", 1, "--by", "min:loss")["removed"] == [3]

    def test_nothing_goes_if_no_step_is_sound(self, ptree, tmp_path):
        for step in native_run(tmp_path, [1.0] * 2).iterdir():
            flip_bit(step / "params/head/c/0/0", 0)
        before = snapshot(tmp_path)
        assert "no step is sound" in ptree("prune", tmp_path, "--keep-last", 1, "-y", status=2).err
        assert snapshot(tmp_path) == before

    @pytest.mark.remedy("unranked-step")
    def test_the_best_is_not_chosen_past_a_step_that_does_not_open(self, ptree, refused, tmp_path):
        run, out = native_run(tmp_path / "run", [2.0, 1.0, 3.0]), tmp_path / "out"
        os.truncate(run / "2/zarr.json", 9)
        refused("unranked-step", out, *(job := ("convert", run, out, "--step", "min:loss")))
        (run / "2").rename(tmp_path / "damaged")
        ptree(*job)
        assert_same(pt.load(out), state(1))


def test_the_last_step_with_an_optimiser_stays(ptree, tmp_path):
    native_run(tmp_path, [1.0] * 4, lambda n, tree: n > 2 and tree.pop("opt_state"))
    assert pruned(ptree, tmp_path)["kept"] == [2, 4]


@pytest.mark.parametrize(
    ("file", "text"),
    [("latest", "2"), ("last_checkpoint", "/old/2\n"), ("latest_checkpointed_iteration.txt", "2")],
)
def test_a_step_that_a_file_names_stays_whole(ptree, tmp_path, file, text):
    (native_run(tmp_path, [1.0] * 4) / file).write_text(text)
    done = pruned(ptree, tmp_path, "--keep-last", 1, "--slim", "opt_state")
    assert (done["kept"], done["slimmed"]) == ([2, 4], [])


class TestHistories:
    @pytest.mark.remedy("mixed-history")
    def test_lower_steps_that_were_saved_later(self, ptree, refused, tmp_path):
        saved_in_order(run := native_run(tmp_path / "run", [1.0] * 5), "34512")
        before, out = snapshot(run), tmp_path / "out"
        said = refused("mixed-history", out, "prune", run, "--keep-last", 1, "--yes")
        refused("mixed-history", out, "merge", run, "--average", "--last", 4, "-o", out)
        assert "step 1 was saved after step 5" in said and snapshot(run) == before
        allowed = ptree("prune", run, "--keep-last", 1, "--allow", "mixed-history", "-n", "--json")
        assert allowed.json["kept"] == [5]
        for step in "345":
            (run / step).rename(tmp_path / step)
        assert pruned(ptree, run)["kept"] == [2]

    def test_a_run_that_was_only_copied(self, ptree, tmp_path):
        saved_in_order(native_run(tmp_path, [1.0] * 5), "35142", pause=0.5)
        assert pruned(ptree, tmp_path)["kept"] == [5]


class Training(RuleBasedStateMachine):
    """A `Run` with rules in one folder. In another, one without, and a `prune` after each save."""

    @initialize(last=st.integers(1, 2), every=st.sampled_from([None, 4]), best=st.booleans())
    def begin(self, last, every, best):
        self.root = Path(tempfile.mkdtemp())
        self.folders = self.root / "kept", self.root / "pruned"
        self.rules = {"keep_last": last, "keep_every": every}
        self.rules |= {"keep_best": 1, "by": "min:loss"} if best else {}
        self.good, self.at, self.count = {}, 0, 0  # The values of the sound and finite steps.
        self.restart()
        self.save(1, 1.0, nan=False)

    def teardown(self):
        shutil.rmtree(getattr(self, "root", ""), ignore_errors=True)

    @rule()
    def restart(self):
        self.runs = pt.Run(self.folders[0], **self.rules), pt.Run(self.folders[1])
        self.at = self.runs[0].latest or 0

    @rule(ahead=st.integers(1, 2), loss=st.sampled_from([0.0, 1.0, 2.0]), nan=st.booleans())
    def save(self, ahead, loss, nan):
        step, self.count = self.at + ahead, self.count + 1
        tree = {"w": np.float32([self.count, np.nan if nan else 0]), "mask": np.float32([-np.inf])}
        if step <= (self.runs[0].latest or 0):
            self.good = {n: value for n, value in self.good.items() if n <= self.at}
        for run in self.runs:
            run.save(step, tree, metrics={"loss": loss}, background=False)
        self.good |= {} if nan else {step: self.count}
        self.at = step
        self.prune()

    @rule()
    def cut_off_save(self):
        for folder in self.folders:
            (half := folder / f".{self.at + 1}.ptree-tmp/new/w").mkdir(parents=True, exist_ok=True)
            (half / "zarr.json").write_text("{")

    @precondition(lambda self: self.runs[0].steps)
    @rule(data=st.data(), how=st.sampled_from(["bit", "short", "missing"]))
    def damage(self, data, how):
        step = data.draw(st.sampled_from(self.runs[0].steps))
        for folder in self.folders:
            chunk = folder / f"{step}/w/c/0"
            if how == "bit":
                chunk.write_bytes(bytes(12)[:-1] + b"\1")
                os.utime(chunk, (later := chunk.stat().st_mtime + 1, later))
            else:
                chunk.unlink(missing_ok=True) if how == "missing" else chunk.write_bytes(b"short")
        # Only what is still there can be promised.
        self.good = {n: x for n, x in self.good.items() if n != step and n in self.runs[0].steps}

    @precondition(lambda self: self.good.keys() & self.runs[0].steps)
    @rule(data=st.data(), at_once=st.booleans())
    def go_back(self, data, at_once):
        there = self.good.keys() & self.runs[0].steps
        self.at = data.draw(st.sampled_from(sorted(there)))
        self.good = {n: self.good[n] for n in there if n <= self.at or not at_once}
        for run in self.runs:
            run.rewind(self.at) if at_once else run.load(self.at)

    def prune(self):
        pruner = Pruner(self.folders[1], Pruning(**self.rules), Resources())
        pruner.carry_out(pruner.plan(dry_run=False))

    @rule()
    def prune_a_copy(self):
        """Also between saves, when the newest step may be damaged."""
        copy = shutil.copytree(self.folders[0], self.root / "copy")
        try:
            pruner = Pruner(copy, Pruning(keep_last=1), Resources())
            pruner.carry_out(pruner.plan(dry_run=False))
        except DamageError:
            assert not self.good
        self.check(copy)
        shutil.rmtree(copy)

    def check(self, folder):
        for step in sorted(self.good)[-1:]:
            assert pt.load(folder, step=step)["w"].tolist() == [self.good[step], 0]

    @invariant()
    def the_newest_good_step_stays_and_both_agree(self):
        self.check(self.folders[0])
        assert self.runs[0].steps == self.runs[1].steps


TestTraining = Training.TestCase
TestTraining.settings = settings(
    max_examples=int(os.environ.get("PTREE_EXAMPLES", "12")), stateful_step_count=20
)


def test_a_trainer_and_a_prune_share_a_folder(tmp_path):
    assert share(tmp_path, saves=60)["prunes"] > 1
