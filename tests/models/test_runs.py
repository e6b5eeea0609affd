"""Runs under the names that trainers give their steps, and the models that lie beside them."""

import os
import shutil

import pytest
import torch

import ptreecli as pt
from ptreecli.errors import UsageError
from tests.models.samples import FIELD, assert_field_arrays, filled, weights
from tests.support import FIXTURES, assert_same, snapshot

STATE = FIXTURES / "torch" / "state.pt"


def run_of(folder, *names):
    for name in names:
        shutil.copy(STATE, folder / name)
    return folder


def test_lightnings_default_names():
    folder = FIELD / "lightning_folder/checkpoints"
    assert_field_arrays(folder, "lightning_folder")
    assert pt.open(folder).step == 550
    assert pt.open(folder, step=150).step == 150


@pytest.mark.parametrize(
    ("names", "latest"),
    [
        (["epoch=02-val_loss=0.32.ckpt", "epoch=11-val_loss=0.05.ckpt"], 11),
        (["net-epoch=9-step=90-acc=0.99.ckpt", "net-epoch=10-step=100-acc=0.5.ckpt"], 100),
        (["step=7-epoch=100.ckpt", "step=8-epoch=3-v1.ckpt"], 8),
        (["global_step9.pt", "global_step10.pt"], 10),
    ],
)
def test_the_step_is_found_among_the_metrics_in_a_name(tmp_path, names, latest):
    assert pt.open(run_of(tmp_path, *names)).step == latest


def test_the_last_version_of_a_step_stands_for_it(tmp_path):
    run_of(tmp_path, *(f"epoch=1-step=5{version}.ckpt" for version in ("", "-v2", "-v10")))
    assert pt.open(tmp_path).location.name == "epoch=1-step=5-v10.ckpt"
    with pytest.raises(UsageError, match="the same step"):
        pt.open(run_of(tmp_path, "epoch=1-step=5-loss=0.1.ckpt"))


@pytest.mark.parametrize("last", ["last.ckpt", "net.ckpt", "last-v1.ckpt"])
@pytest.mark.parametrize("count", [3, 5, 7])
def test_a_last_checkpoint_stands_for_the_run_if_it_is_later(tmp_path, last, count):
    for name, step in {"net-epoch=1-step=5.ckpt": 5, last: count, "best.ckpt": 9}.items():
        torch.save({"global_step": step, "w": torch.ones(1) * step}, tmp_path / name)
    assert pt.load(tmp_path)["global_step"] == max(count, 5)
    assert len(pt.validate(tmp_path, strict=True).checked) == 3


def test_without_a_counter_a_last_checkpoint_is_believed_unless_it_is_older(ptree, tmp_path):
    (run := tmp_path / "run").mkdir()
    for name, value in {"step_5.pt": 5, "latest.pt": 6}.items():
        torch.save({"w": torch.ones(1) * value}, run / name)
    assert pt.load(run)["w"] == 6
    (tmp_path / "lock.json").write_text(ptree("inspect", run, "--json", "--digest").out)
    ptree("validate", run, "--against", tmp_path / "lock.json")
    os.utime(run / "latest.pt", (1, 1))
    assert pt.load(run)["w"] == 5


@pytest.mark.parametrize("prefix", ["seed_", "fold_", "model_seed", "run-", "shard_", "version_"])
def test_only_names_that_mean_steps_are_steps(ptree, tmp_path, prefix):
    for number in (1, 2, 3):
        pt.save(tmp_path / f"in/{prefix}{number}", weights(number))
    before = snapshot(tmp_path)
    ptree(
        "prune", tmp_path / "in", "--keep-last", 1, "--yes", status=2, saying="is not a checkpoint"
    )
    assert f"{prefix}1" in ptree("convert", tmp_path / "in", tmp_path / "out", status=2).err
    assert snapshot(tmp_path) == before


def test_a_final_file_is_later_than_every_step():
    folder = FIELD / "final_beside_steps/output"
    assert_field_arrays(folder, "final_beside_steps")
    assert pt.open(folder, step=9999).step == 9999


def test_a_link_to_a_step_is_no_other_checkpoint(tmp_path):
    (run_of(tmp_path, "step_5.pt") / "latest.pt").symlink_to("step_5.pt")
    assert pt.open(tmp_path).step == 5


def test_a_final_folder_of_other_things_is_no_model(tmp_path, recwarn):
    filled(tmp_path, {"step_1/model.safetensors": weights(), "final_plots/loss.png": "x"})
    assert pt.open(tmp_path).step == 1 and not recwarn


class TestTheHubsCacheFolder:
    @pytest.fixture
    def cached(self, tmp_path):
        files = {f"snapshots/{n * 40}/model.safetensors": weights(int(n)) for n in "12"}
        return filled(tmp_path / "models--org--name", files | {"refs/main": "1" * 40})

    def test_stands_for_main(self, cached):
        assert_same(pt.load(cached), weights(1))

    def test_without_main_it_needs_a_single_snapshot(self, cached):
        (cached / "refs/main").write_text("../../elsewhere")
        with pytest.raises(UsageError, match="several revisions"):
            pt.open(cached)
        shutil.rmtree(cached / "snapshots" / ("1" * 40))
        assert_same(pt.load(cached), weights(2))
