"""Whatever goes wrong on a local disk, inputs and earlier outputs stay whole."""

import errno
import os
import resource
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import ptreecli as pt
from ptreecli.errors import PtreeError
from ptreecli.formats.zarr.native.writer import ZarrWriter
from ptreecli.formats.zarr.steps import _ChunkFile
from ptreecli.storage.local import syscalls
from ptreecli.storage.locate import locate, stage
from scripts.kill_runs import kill_runs
from tests.support import assert_same, normal, saved, snapshot

OLD, NEW = {"a": np.arange(3), "gone": np.ones(2)}, {"a": normal((300, 300))}


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path / "in.zarr", NEW)


@pytest.fixture
def output(tmp_path, source):
    """An earlier output, which like the input must be the same after the test."""
    path = saved(tmp_path / "out.zarr", OLD)
    (path / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    yield path
    assert snapshot(tmp_path) == before
    assert sorted(os.listdir(tmp_path)) == ["in.zarr", "out.zarr"]


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(("format", "exchange"), [("zarr", True), ("orbax", False)])
def test_a_kill_before_each_change_to_the_disk(ptree, tmp_path, format, exchange):
    template, results = tmp_path / "template", tmp_path / "results"
    saved(template / "in.zarr", NEW)
    (saved(template / "out", OLD, format=format) / "notes.txt").write_text("mine")
    driver = [sys.executable, Path(__file__).with_name("crash_driver.py"), template, results]
    options = ["--to", format, "--force", "--quiet", "--jobs", "1"]
    subprocess.run([*driver, str(exchange), "convert", "in.zarr", "out", *options], check=True)
    states = []
    for number in range(len(os.listdir(results))):
        folder = results / str(number)
        source, output = folder / "in.zarr", folder / "out"
        if is_gone := not output.exists():
            assert "run that one again" in ptree("inspect", output, status=2).err
            assert "already exists" in ptree("convert", source, output, status=2).err
        tree = pt.load(output)
        assert_same(tree, OLD if "gone" in tree else NEW)
        states.append("gone" if is_gone else "old" if "gone" in tree else "new")
        for leftover in folder.glob(".*/*"):
            with pytest.raises(PtreeError):
                pt.open(leftover)
        ptree("convert", source, output, *options, *["--resume"] * (number % 2))
        assert_same(pt.load(output), NEW)
        assert (output / "notes.txt").read_text() == "mine"
        assert sorted(os.listdir(folder)) == ["in.zarr", "out"]
        assert snapshot(source) == snapshot(template / "in.zarr")
    assert list(dict.fromkeys(states)) == (["old", "new"] if exchange else ["old", "gone", "new"])


def test_kills_at_random_moments(tmp_path):
    states = kill_runs(tmp_path, 4, formats=["zarr"])
    assert states.total() == 4 and any("at work" in state for state in states)


def test_a_half_removed_old_copy_is_never_restored(ptree, source, tmp_path):
    (tmp_path / ".out.zarr.ptree-tmp/old").mkdir(parents=True)
    (tmp_path / ".out.zarr.ptree-tmp/old/zarr.json").write_text("{}")
    ptree("convert", source, tmp_path / "out.zarr")
    assert_same(pt.load(tmp_path / "out.zarr"), NEW)


def test_ctrl_c(ptree, source, output, monkeypatch):
    monkeypatch.setattr(ZarrWriter, "finish", raising(KeyboardInterrupt()))
    assert "interrupted" in ptree("convert", source, output, "-f", status=130).err


@pytest.mark.parametrize("call", ["pwritev", "fsync"])
def test_a_full_disk(ptree, source, output, monkeypatch, call):
    monkeypatch.setattr(os, call, raising(OSError(errno.ENOSPC, "No space left on device")))
    assert "Free some space" in ptree("convert", source, output, "-f", status=2).err


def test_flushes_in_the_background_cannot_swallow_a_write_error(source, tmp_path, monkeypatch):
    flushed, has_flushed, finish = [], threading.Event(), ZarrWriter.finish
    lock = tmp_path / ".out.zarr.ptree-tmp/lock"

    def fsync(descriptor):
        if threading.current_thread() is not threading.main_thread():
            flushed.append(os.path.samestat(os.fstat(descriptor), lock.stat()))
            has_flushed.set()

    def finish_after_a_flush(*arguments):
        assert has_flushed.wait(60)
        finish(*arguments)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(ZarrWriter, "finish", finish_after_a_flush)
    pt.save(tmp_path / "out.zarr", pt.open(source).tree)
    assert all(flushed)
    assert not [thread for thread in threading.enumerate() if thread.name == "ptree-drain"]


@pytest.mark.parametrize("format", ["zarr", "ocdbt", "orbax", "safetensors", "npz"])
def test_the_kernel_refuses_a_write_halfway(source, output, format):
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (99999, 99999)); "
    code = limit + "from ptreecli.cli.main import main; main()"
    if format == "npz":  # No file can take the place of a folder that holds the user's notes.
        output = output.with_suffix(".npz")
    command = [sys.executable, "-Bc", code, "convert", source, output, "-f", "--to", format]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "cannot write" in done.stderr


def test_too_little_space_is_seen_before_writing(ptree, source, output, monkeypatch):
    usage = shutil.disk_usage(output)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "its disk has" in ptree("convert", source, output, "-f", status=2).err


def test_an_unwritable_folder(ptree, source, output, monkeypatch):
    # Permission bits would not stop root.
    monkeypatch.setattr(os, "mkdir", raising(PermissionError(errno.EACCES, "Permission denied")))
    assert "Check its permissions" in ptree("convert", source, output, "-f", status=2).err


def test_a_failure_leaves_no_new_folders(ptree, source, output, monkeypatch):
    monkeypatch.setattr(ZarrWriter, "finish", raising(KeyboardInterrupt()))
    ptree("convert", source, output.parent / "deep/er/out.zarr", status=130)


def test_the_second_rename_fails(ptree, source, output, monkeypatch):
    rename = os.rename

    def fail_for_new(start, end):
        if start.endswith("/new"):
            raise OSError(errno.EIO, "Input/output error")
        rename(start, end)

    monkeypatch.setattr(syscalls, "exchange", lambda *_: False)
    monkeypatch.setattr(os, "rename", fail_for_new)
    assert "input/output error" in ptree("convert", source, output, "-f", status=2).err


def test_two_writers(ptree, source, output):
    first = stage(locate(output))
    first.claim()
    first.begin(resuming=False)
    (first.output / "part").write(b"of the first")
    assert "another ptree is writing" in ptree("convert", source, output, "-f", status=2).err
    assert Path(first.output.key, "part").read_bytes() == b"of the first"
    first.release()


def test_another_program_takes_the_name_meanwhile(ptree, source, tmp_path, monkeypatch):
    path = tmp_path / "out.safetensors"
    monkeypatch.setattr(syscalls, "flush_tree", lambda *_, **__: path.write_text("theirs"))
    assert "has taken this name" in ptree("convert", source, path, "-f", status=2).err
    assert path.read_text() == "theirs"


@pytest.mark.parametrize("target", ["in.zarr", "in.zarr/a/x", ".", "out.zarr/../in.zarr/"])
def test_an_output_that_overlaps_an_input(ptree, source, output, target):
    message = ptree("convert", source, f"{output.parent}/{target}", "-f", status=2).err
    assert "never changes an input" in message


def test_an_output_that_is_a_link_to_an_input(ptree, source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    assert "is the input" in ptree("convert", source, tmp_path / "link", "-f", status=2).err


def test_an_input_that_changes_after_it_was_read(ptree, source, output, monkeypatch):
    finish, chunk = _ChunkFile.finish, source / "a/c/0/0"

    def touch_and_finish(self):
        os.utime(chunk, ns=(1, 1))
        return finish(self)

    monkeypatch.setattr(_ChunkFile, "finish", touch_and_finish)
    assert "changed while it was being read" in ptree("convert", source, output, "-f", status=2).err


def test_force_replaces_only_one_checkpoint(ptree, source, tmp_path):
    saved(tmp_path / "run/100", OLD)
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.jpg").write_text("cat")
    (tmp_path / "photos/cat.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(100))
    (saved(tmp_path / "out.safetensors", OLD, format="zarr") / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    for target, reason in [
        ("run", "run of steps"),
        ("photos", "only a checkpoint"),
        ("photos/cat.jpg", "only a checkpoint"),
        ("photos/cat.png", "only a checkpoint"),
        ("out.safetensors", "cannot be kept"),
    ]:
        assert reason in ptree("convert", source, tmp_path / target, "-f", status=2).err
    assert snapshot(tmp_path) == before


def test_all_is_flushed_before_the_rename_and_the_folder_after(source, tmp_path, monkeypatch):
    events, rename = [], os.rename
    monkeypatch.setattr(syscalls, "flush", lambda path, **_: events.append(os.path.basename(path)))
    monkeypatch.setattr(os, "rename", lambda *paths: (events.append("rename"), rename(*paths)))
    pt.save(tmp_path / "made/out.zarr", NEW)
    assert sorted(events[:-3]) == ["0", "0", "a", "c", "new", "zarr.json", "zarr.json"]
    assert events[-3:] == ["rename", "made", tmp_path.name]
