"""What real trainers leave behind, pruned. Each test ends with the trainer going on."""

import os
import shutil

import pytest
import torch

import ptreecli as pt
from tests.runs import runs
from tests.support import assert_same, snapshot


def pruned(ptree, run, *rules):
    result = ptree("prune", run, *(rules or ("--keep-last", 1)), "--yes", "--json")
    assert not result.err
    return result.json


def only(folder, *names):
    """As if its save had been cut off."""
    for file in folder.iterdir():
        if file.name not in names:
            file.unlink()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("trained")), runs.trainer_fit(folder, 6)


class TestTrainer:
    @pytest.fixture
    def run(self, trained, tmp_path):
        return shutil.copytree(trained[0], tmp_path / "run")

    def test_two_saves_in_a_row_are_cut_off(self, ptree, run, trained):
        only(run / "checkpoint-5", "config.json", "model.safetensors", "optimizer.pt")
        only(run / "checkpoint-6", "config.json", "model.safetensors")
        done = pruned(ptree, run, "--keep-last", 1, "--slim", "optimizer.pt")
        assert (done["kept"], done["slimmed"]) == ([4, 5, 6], [])
        assert_same(runs.trainer_fit(run, 6, resume=str(run / "checkpoint-4")), trained[1])

    def test_slimmed_steps_keep_their_times_and_metrics(self, ptree, run, trained):
        shutil.rmtree(run / "checkpoint-6")
        runs.saved_in_order(run, names := [f"checkpoint-{step}" for step in range(1, 6)])
        times, log = [(run / x).stat().st_mtime for x in names], ptree("log", run, "--json").json
        assert pruned(ptree, run, "--slim", "optimizer.pt")["slimmed"] == [1, 2, 3, 4]
        assert [(run / name).stat().st_mtime for name in names] == times
        after = ptree("log", run, "--json").json
        assert [x["metrics"] for x in after["steps"]] == [x["metrics"] for x in log["steps"]]
        assert pruned(ptree, run, "--keep-last", 4, "--slim", "optimizer.pt")["removed"] == [1]
        with pytest.raises(FileNotFoundError, match=r"trainer_state\.json"):
            runs.trainer_fit(run, 6, resume=str(run / "checkpoint-4"))
        assert_same(runs.trainer_fit(run, 6, resume=True, save_total_limit=2), trained[1])
        assert sorted(os.listdir(run)) == ["checkpoint-5", "checkpoint-6"]

    def test_a_second_training_in_the_folder(self, ptree, refused, run, tmp_path):
        wanted = runs.trainer_fit(tmp_path / "whole", 3, learning_rate=0.1)
        runs.trainer_fit(run, 2, learning_rate=0.1)
        runs.saved_in_order(run, sorted(os.listdir(run)))  # The logs tell, whatever the times.
        refused("mixed-history", tmp_path / "x", "prune", run, "--keep-last", 1, "--yes")
        for step in range(3, 7):
            (run / f"checkpoint-{step}").rename(tmp_path / f"checkpoint-{step}")
        runs.saved_in_order(run, ["checkpoint-2", "checkpoint-1"])
        assert pruned(ptree, run)["kept"] == [2]
        assert_same(runs.trainer_fit(run, 3, resume=True, learning_rate=0.1), wanted)

    def test_all_that_is_saved_with_a_model_goes_with_it(self, ptree, run, trained):
        shutil.rmtree(run / "checkpoint-6")
        names = "1_Pooling/config.json spm.model sentencepiece.bpe.model normalizer.json bpe.codes"
        for step in run.iterdir():
            for name in (*names.split(), "modeling_mine.py"):
                (step / name).parent.mkdir(exist_ok=True)
                (step / name).write_text("{}")
            card = f"---\ntags:\n- generated_from_trainer\n---\n{step.name}"
            (step / "README.md").write_text("mine" if step.name[-1] == "1" else card)
        (run / "checkpoint-2/modeling_mine.py").write_text("another version")
        assert pruned(ptree, run)["kept"] == [1, 2, 5]
        assert_same(runs.trainer_fit(run, 6, resume=True), trained[1])


@pytest.mark.parametrize("rule", [("--keep-last", 1), ("--slim", "optimizer.bin")])
def test_accelerate_with_a_half_written_step(ptree, tmp_path, rule):
    wanted = runs.accelerate_fit(tmp_path, 4)
    only(tmp_path / "checkpoint_4", "model.safetensors")
    done = pruned(ptree, tmp_path, *rule)
    assert done["removed"] + done["slimmed"] == [1, 2]
    assert done["spared"] == [{"step": 4, "reason": "it lacks optimizer.bin, which step 3 has"}]
    assert_same(runs.accelerate_fit(tmp_path, 4, resume=3), wanted)


def test_a_deepspeed_step_that_latest_does_not_name_yet(ptree, tmp_path):
    for step in (1, 2, 3):
        (folder := tmp_path / f"global_step{step}").mkdir()
        torch.save({"module": {"w": torch.ones(2)}}, folder / "mp_rank_00_model_states.pt")
        for rank in range(2 if step < 3 else 1):
            file = folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
            torch.save({"optimizer_state_dict": {"mu": torch.ones(1)}}, file)
    (tmp_path / "latest").write_text("global_step2")
    before = snapshot(tmp_path / "global_step2")
    assert pruned(ptree, tmp_path)["kept"] == [2, 3]
    assert snapshot(tmp_path / "global_step2") == before


@pytest.fixture(scope="module")
def wanted(tmp_path_factory):
    return runs.lightning_fit(tmp_path_factory.mktemp("whole"), 6)


class TestLightning:
    def test_its_best_step_stays(self, ptree, tmp_path, wanted):
        runs.lightning_fit(tmp_path, savers=(first_is_best := [{"mode": "max"}]))
        assert pruned(ptree, tmp_path)["kept"] == [1, 5]
        newest = tmp_path / "epoch=4-step=5.ckpt"
        assert os.path.exists(
            *[x["best_model_path"] for x in torch.load(newest)["callbacks"].values()]
        )
        assert_same(runs.lightning_fit(tmp_path, 6, resume=newest, savers=first_is_best), wanted)

    def test_twins_from_two_callbacks(self, ptree, tmp_path, wanted):
        savers = [{}, {"monitor": None}]
        runs.lightning_fit(tmp_path, 3, savers=savers)
        assert len(list(tmp_path.glob("*-v1.ckpt"))) == 3
        assert len(ptree("log", tmp_path, "--json").json["steps"]) == 3
        assert pruned(ptree, tmp_path)["removed"] == [1, 2] and len(os.listdir(tmp_path)) == 2
        newest = str(pt.open(tmp_path).location)
        assert_same(runs.lightning_fit(tmp_path, 6, resume=newest, savers=savers), wanted)

    def test_twins_from_another_training(self, refused, tmp_path):
        runs.lightning_fit(tmp_path)
        runs.lightning_fit(tmp_path, 4, poisoned=True)
        said = refused("mixed-history", tmp_path / "x", "prune", tmp_path, "--keep-last", 1, "-y")
        assert "step=4-v1.ckpt hold other weights" in said

    def test_last_is_later_than_the_numbered_steps(self, tmp_path, wanted):
        savers = [{"every_n_epochs": 2}, {"monitor": None, "save_top_k": 0, "save_last": True}]
        runs.lightning_fit(tmp_path, savers=savers)
        latest = pt.open(tmp_path)
        assert latest["global_step"] == 5
        assert_same(runs.lightning_fit(tmp_path, 6, resume=str(latest.location)), wanted)
