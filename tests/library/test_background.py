"""Saves in the background."""

import mmap
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
import torch

import ptreecli as pt
from ptreecli.errors import UsageError
from ptreecli.ops.save import background
from ptreecli.ops.save.request import Save
from tests.support import assert_same, normal, saved

W = normal((64, 64))


@pytest.fixture
def gate(monkeypatch):
    """No background save begins to write until this is set."""
    event, run = threading.Event(), Save.run

    def later(save):
        if threading.current_thread() is not threading.main_thread():
            event.wait()
        run(save)

    monkeypatch.setattr(Save, "run", later)
    yield event
    event.set()


def test_the_state_may_be_changed_or_donated_at_once(gate, tmp_path, monkeypatch):
    rows = pt.Placement.split(pt.Devices.jax(), 0).to_jax()
    tree = {
        "numpy": W.copy(),
        "torch": torch.tensor(W),
        "jax": jax.device_put(W, rows) * 1,
        "deleted": jax.numpy.asarray(W) * 1,
        "sharded": pt.Sharded.unsafe_of_array(pt.Devices.host(), W.copy()),
        "lazy": pt.open(saved(tmp_path / "source", W)).tree,
    }
    mixed = W.copy()
    tree["mixed"] = pt.edits.concat({"a": mixed, "b": tree["lazy"]}, ["a", "b"], "x")["x"]
    names, metadata = list(tree), {"seen": [1]}
    monkeypatch.chdir(tmp_path)
    saving = pt.save("a", tree, metadata=metadata, background=True)
    monkeypatch.chdir(tmp_path / "source")
    tree["numpy"][:] = tree["torch"][:] = mixed[:] = metadata["seen"][0] = 0
    jax.jit(lambda x: x * 0, donate_argnums=0)(tree["jax"]).block_until_ready()
    tree["deleted"].delete()
    pt.Sharded.apply(np.negative, tree["sharded"].donate())
    tree.clear()
    assert not saving.done()
    with pytest.raises(TimeoutError):
        saving.result(0)
    gate.set()
    saving.result()
    assert_same(pt.load(tmp_path / "a"), dict.fromkeys(names, W) | {"mixed": np.vstack([W, W])})
    assert pt.open(tmp_path / "a").metadata == {"seen": [1]}


def test_a_run_holds_one_snapshot_at_most(tmp_path, monkeypatch):
    sizes, allocate, tied = [], mmap.mmap, torch.tensor(W)
    monkeypatch.setattr(background, "_spare", [])
    monkeypatch.setattr(mmap, "mmap", lambda *given: sizes.append(given[1]) or allocate(*given))
    with pt.Run(tmp_path) as run:
        for step in range(3):
            run.save(step, [tied.add_(1), tied])
    assert sizes == [W.nbytes]
    assert_same(run.load(0), [W + 1] * 2)


def test_a_failure_is_raised_by_result(tmp_path):
    saving = pt.save(saved(tmp_path / "a", [W]), [W], background=True)
    for _ in range(2):
        with pytest.raises(UsageError, match="already exists"):
            saving.result()


LATE = """
import atexit, os, sys, threading, numpy, ptreecli as pt
from ptreecli.ops.save import background, request
atexit.register(print, "other hooks ran")
exiting, run, settle = threading.Event(), request.Save.run, background._settle_all
request.Save.run = lambda save: exiting.wait() and run(save)
background._settle_all = lambda: exiting.set() or settle()
pt.save("a", [numpy.ones(3)], background=True)
"""


def test_the_interpreter_waits_and_no_failure_is_lost(tmp_path):
    command, options = [sys.executable, "-c", LATE], {"cwd": tmp_path, "capture_output": True}
    first, second = (subprocess.run(command, text=True, **options) for _ in range(2))
    assert (first.returncode, first.stderr) == (0, "")
    assert_same(pt.load(tmp_path / "a"), [np.ones(3)])
    assert (second.returncode, second.stdout) == (1, "other hooks ran\n")
    assert "already exists" in second.stderr


def test_saves_in_flight_do_not_share_the_memory_that_an_earlier_one_left(tmp_path):
    pt.save(tmp_path / "first", [np.ones(1 << 20)], background=True).result()
    trees = [[np.full(n, n, np.int8), np.full((3, 1 << 17), n / 2)] for n in range(4)]
    for each in [pt.save(tmp_path / str(n), x, background=True) for n, x in enumerate(trees)]:
        each.result()
    assert_same([pt.load(tmp_path / str(n)) for n in range(4)], trees)


def test_a_lazy_tree_is_as_it_was_after_its_save(tmp_path):
    pt.save(tmp_path / "in", {"a": np.ones(2)})
    own = np.full(2, 2.0)
    tree = pt.edits.concat({**pt.open(tmp_path / "in").tree, "b": own}, ["a", "b"], "c")
    tree = pt.edits.pad(pt.edits.combine([tree, tree], "average"), "c", [5])
    saving = pt.save(tmp_path / "first", tree, background=True)
    own[:] = 3
    saving.result()
    pt.save(tmp_path / "other", {"x": np.full(16, 9.0)}, background=True).result()
    pt.save(tmp_path / "second", tree)
    assert pt.load(tmp_path / "first")["c"].tolist() == [1, 1, 2, 2, 0]
    assert pt.load(tmp_path / "second")["c"].tolist() == [1, 1, 3, 3, 0]
