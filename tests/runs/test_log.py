"""`ptree log`, and choosing steps by their metrics."""

import itertools
import json
import math
import os
import shutil
from collections import Counter

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import ptreecli as pt
from ptreecli.cli.render import columns, terminal
from ptreecli.formats.zarr.array import ChunkedArray
from ptreecli.tree.stored import leaves
from tests.runs import runs
from tests.runs.runs import NAN_STEP, STEPS, native_run, state
from tests.support import assert_same, flip_bit


def assert_figures(log, weights):
    """`weights` has the arrays of each step, as the framework itself reads them."""
    flat = [np.concatenate([np.ravel(x) for x in each]).astype("f8") for each in weights]
    norms = [np.linalg.norm(each) for each in flat]
    drifts = [np.linalg.norm(b - a) / np.linalg.norm(a) for a, b in itertools.pairwise(flat)]
    steps = log["steps"]
    assert [each["step"] for each in steps] == list(STEPS) and steps[0]["drift"] is None
    np.testing.assert_allclose([float(each["norm"]) for each in steps], norms, rtol=1e-6)
    np.testing.assert_allclose([float(each["drift"]) for each in steps[1:]], drifts, rtol=1e-6)
    assert steps[NAN_STEP - 1]["non_finite"] == 1 and steps[NAN_STEP - 2]["non_finite"] == 0


def test_an_orbax_run(ptree, tmp_path):
    run = runs.orbax_run(tmp_path / "run", poisoned=True)
    with runs.orbax_manager(run) as manager:
        weights = [jax.tree.leaves(manager.restore(step).state["params"]) for step in STEPS]
    log = ptree("log", run, "--json").json
    assert_figures(log, weights)
    assert log["first_non_finite"] == {"step": NAN_STEP, "paths": [["params", "layers", 1, "w"]]}
    assert [each["metrics"] for each in log["steps"]] == [{"loss": n} for n in (1, 0, 1, 4, 9)]
    sizes = [file.stat().st_size for file in (run / "1").rglob("*") if file.is_file()]
    assert log["steps"][0]["bytes"] == sum(sizes)
    assert ptree("log", run).out.endswith("first non-finite step: 4, in params.layers.1.w\n")


def test_a_trainer_run(ptree, tmp_path):
    runs.trainer_fit(tmp_path, poisoned=True)
    log = ptree("log", tmp_path, "--json").json
    files = [tmp_path / f"checkpoint-{step}/model.safetensors" for step in STEPS]
    assert_figures(log, [load_file(file).values() for file in files])
    path = ["model", "layers", "1", "mlp", "up_proj", "weight"]
    assert log["first_non_finite"] == {"step": NAN_STEP, "paths": [path]}
    history = json.loads((tmp_path / "checkpoint-2/trainer_state.json").read_text())["log_history"]
    second, third = (each["metrics"] for each in log["steps"][1:3])
    assert (second["loss"], second["eval_loss"]) == (history[1]["loss"], history[2]["eval_loss"])
    assert "eval_loss" not in third and "eval_runtime" not in second
    assert pt.open(tmp_path, step="min:eval_loss").step == 2


def test_a_lightning_run(ptree, tmp_path):
    runs.lightning_fit(tmp_path, poisoned=True)
    saved = [torch.load(file) for file in sorted(tmp_path.iterdir())]
    log = ptree("log", tmp_path, "--json").json
    assert_figures(log, [[x.numpy() for x in each["state_dict"].values()] for each in saved])
    assert log["first_non_finite"] == {
        "step": 4,
        "paths": [["state_dict", "layers", "1", "weight"]],
    }
    (callback,) = saved[1]["callbacks"].values()
    assert log["steps"][1]["metrics"] == {"train_loss": float(callback["current_score"])}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_arrays_of_several_blocks(dtype, ptree, tmp_path):
    torch.manual_seed(0)
    weights = {step: torch.randn(1100, 1001).to(dtype) for step in STEPS}
    weights[NAN_STEP][700, 3] = math.nan
    for step, tensor in weights.items():
        torch.save({"w": tensor}, tmp_path / f"step_{step}.pt")
    log = ptree("log", tmp_path, "--json").json
    assert_figures(log, [[tensor.double().numpy()] for tensor in weights.values()])


def test_a_dcp_run(ptree, tmp_path):
    steps = ptree("log", runs.dcp_run(tmp_path), "--json").json["steps"]
    assert [each["metrics"] for each in steps] == [{"val_loss": 1 / step} for step in STEPS]
    assert steps[0]["norm"] == pytest.approx(np.linalg.norm(state(1)["params"]["head"]))


def test_a_run_in_a_bucket(ptree, tmp_path, bucket):
    run = native_run(tmp_path / "run", [2.0, 1.0, 3.0])
    remote = bucket.upload(run, "run")
    assert ptree("log", remote, "--json").json == ptree("log", run, "--json").json
    assert pt.open(remote, step="min:loss").step == 2


def test_damage_is_a_row_and_drift_goes_on_from_before_it(ptree, tmp_path):
    run = native_run(tmp_path / "run", [1.0] * 5)
    flip_bit(run / "2/params/head/c/0/0", 3)
    (run / "3/zarr.json").write_text("{")
    os.truncate(run / "5/params/head/c/0/0", 9)
    (run / "6.orbax-checkpoint-tmp").mkdir()
    log = ptree("log", run, "--json").json
    assert [bool(each["damage"]) for each in log["steps"]] == [False, True, True, False, True]
    assert log["passed_over"] == ["6.orbax-checkpoint-tmp"]
    out = ptree("log", run).out
    assert "step 2 is damaged" in out and "checksum" in out and "in the 2 steps read" in out
    for step in "235":
        shutil.rmtree(run / step)
    assert ptree("log", run, "--json").json["steps"][1] == log["steps"][3]


def test_each_step_is_read_twice_at_most_and_quick_reads_none(ptree, tmp_path, monkeypatch):
    run, reads, fill = native_run(tmp_path / "run", [1.0] * 4), Counter(), ChunkedArray.fill
    monkeypatch.setattr(
        ChunkedArray, "fill", lambda leaf, *rest: reads.update([leaf.origin]) or fill(leaf, *rest)
    )
    quick = ptree("log", run, "--quick", "--json").json["steps"]
    assert not reads and {(e["norm"], e["drift"], e["non_finite"]) for e in quick} == {(None,) * 3}
    ptree("log", run)
    assert max(reads.values()) == 2 and len(reads) == 4 * 5


def test_the_optimiser_counts_only_for_what_is_not_finite(ptree, tmp_path):
    def change(step, tree):
        tree["best_loss"] = np.array(np.inf)
        tree["opt_state"]["mu"][0, :2] = np.inf if step == 2 else 0

    run = native_run(tmp_path / "run", [1.0] * 2, change)
    log = ptree("log", run, "--json").json
    assert [each["non_finite"] for each in log["steps"]] == [0, 2] and log["steps"][1]["drift"] < 1
    assert ptree("log", run, "--json", "--drop", "opt_state").json["first_non_finite"] is None
    assert ptree("log", run, "--json", "--select", "opt_state").json["steps"][1]["norm"] == "inf"
    assert "opt_state" in ptree("log", run, "--select", "opt_stat", status=2).err
    assert "not a run" in ptree("log", run / "1", status=2).err


def test_arrays_that_cannot_be_read_are_named(ptree, tmp_path):
    torch.save({"w": torch.ones(2), "odd": torch.eye(2).to_sparse()}, tmp_path / "1.pt")
    assert "since ptree cannot read them: odd" in ptree("log", tmp_path).out
    assert ptree("log", tmp_path, "--json").json["unread"] == [["odd"]]


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("long")
    for step in range(1, 91):
        tree = {"a_model_with_a_long_name": state(step, layers=24)["params"]}
        if step >= 77:
            tree["a_model_with_a_long_name"]["head"][0, 0] = math.nan
        metrics = dict.fromkeys(("loss", "grad_norm", "learning_rate", "eval/accuracy"), 1 / step)
        flat = {str(path): leaf for path, leaf in leaves(tree)}
        np.savez(run / f"{step}.npz", **flat, **metrics)
    (run / "33.npz").write_bytes(b"PK\3\4 cut")
    return run


@pytest.mark.parametrize("width", [80, 160])
def test_a_long_run_fits_the_screen(ptree, long_run, monkeypatch, width):
    for module in (terminal, columns):
        monkeypatch.setattr(module, "terminal_width", lambda stream: width)
    monkeypatch.setenv("LINES", "50")
    lines = ptree("log", long_run).out.splitlines()
    assert len(lines) <= 56 and all(len(line) <= width or str(long_run) in line for line in lines)
    assert {"1", "33", "76", "77", "90"} <= {line.split()[0] for line in lines if line}
    heat = [line.split()[1] for line in lines if "layers.{" in line or "…" in line]
    assert heat[0][5] in "░▒" and heat[-1][5] == "█"


def test_the_best_step_is_taken_wherever_a_step_is(ptree, tmp_path):
    run = native_run(tmp_path / "run", [3.0, 1.0, "nan", 4.0, 2.0])
    assert ptree("inspect", run, "--step", "max:loss", "--json").json["step"] == 4
    assert "the best step by min:loss" in ptree("get", run, "step", "--step", "min:loss").err
    assert_same(pt.load(run, step="min:loss"), state(2))
    assert pt.diff(run, run / "2", step="min:loss").equal
    assert [each["subject"][-1] for each in pt.validate(run, step="min:loss").checked] == ["2"]
    assert "Its metrics are loss" in ptree("inspect", run, "--step", "min:los", status=2).err
    ptree("inspect", run / "1", "--step", "min:loss", status=2, saying="--step does not apply")
    ptree("inspect", run, "--step", "best", status=2, saying="'best' is not a number")


def test_the_last_steps_are_averaged(ptree, tmp_path):
    run, out = native_run(tmp_path / "run", [1.0] * 4), tmp_path / "mean.zarr"
    ptree("merge", run, "--average", "--last", 3, "-o", out)
    mean = np.mean([state(step)["params"]["head"] for step in (2, 3, 4)], 0, "f8").astype("f4")
    assert_same(pt.load(out)["params"]["head"], mean)
    assert pt.load(out)["step"] == 4
    for cause, wrong in {
        "only 4 finished steps": ["--average", "--last", 5],
        "needs --average": ["--last", 2],
        "takes one run": [run, "--average", "--last", 2],
    }.items():
        ptree("merge", run, *wrong, "-o", tmp_path / "no", status=2, saying=cause)


@pytest.mark.parametrize("kind", ["native", "orbax"])
def test_an_average_does_not_claim_the_metrics_of_a_step(ptree, tmp_path, kind):
    run, out = tmp_path / "run", tmp_path / "means/1"
    native_run(run, [2.0, 1.0]) if kind == "native" else runs.orbax_run(run)
    done = ptree("merge", run, "--average", "--last", 2, "-o", out, "--json").json
    assert all(each["name"].endswith(("metrics", "data")) for each in done["left_out"])
    assert any("not measured" in each["reason"] for each in done["left_out"])
    assert ptree("log", out.parent, "--json").json["steps"][0]["metrics"] == {}


def test_the_legend_has_no_scale_where_nothing_moved(ptree, tmp_path):
    run = native_run(tmp_path / "run", [1.0] * 3, lambda _, tree: tree.update(state(0)))
    out = ptree("log", run).out
    assert "· did not move" in out and "░" not in out
