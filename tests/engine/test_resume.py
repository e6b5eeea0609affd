"""`--resume`."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import ptreecli as pt
from ptreecli.engine import plan, tasks
from ptreecli.errors import StorageError
from ptreecli.formats.common import plain_bytes
from ptreecli.ops.write import job
from ptreecli.storage.bucket.journal import BucketJournal
from ptreecli.storage.local import syscalls
from ptreecli.storage.local.journal import LocalJournal
from ptreecli.storage.locate import locate
from ptreecli.units import KiB
from tests.support import assert_same, flip_bit, normal, saved

TREE = {f"w{n:02}": normal((64, 256), n) for n in range(24)}
EACH = 64 * KiB

# A process that stops in its tracks once it has run half of the tasks.
HALFWAY = f"""
import itertools, pathlib, signal, time
from ptreecli.cli.main import main
from ptreecli.ops.write import job
from ptreecli.engine import plan
from ptreecli.engine import tasks
job.JOURNAL_FROM, tasks.TASK_BYTES = 0, {EACH}
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
run, count = plan._run_steps, itertools.count()
def run_or_stall(*arguments):
    if next(count) == 12:
        pathlib.Path("halfway").touch()
        while True:
            time.sleep(0.01)
            arguments[-1](0)
    return run(*arguments)
plan._run_steps = run_or_stall
main()
"""


class Tasks:
    """Counts the array bytes that tasks write, and fails once they reach `limit`."""

    def __init__(self, monkeypatch):
        self.written, self.limit, self.failure = 0, None, KeyboardInterrupt
        run = plan._run_steps

        def counted(session, steps, *arguments):
            if self.limit is not None and self.written >= self.limit:
                self.written, self.limit = 0, None
                raise self.failure
            self.written += sum(part.size for step in steps for part in step.parts)
            return run(session, steps, *arguments)

        monkeypatch.setattr(plan, "_run_steps", counted)


@pytest.fixture
def work(monkeypatch, source):
    monkeypatch.setattr(job, "JOURNAL_FROM", 0)
    monkeypatch.setattr(tasks, "TASK_BYTES", EACH)
    monkeypatch.setattr(plain_bytes, "STEP_BYTES", EACH)
    return Tasks(monkeypatch)


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path / "in.safetensors", TREE)


@pytest.fixture
def interrupt(ptree, work):
    def run(*arguments, status=130):
        work.written, work.limit = 0, 12 * EACH
        return ptree(*arguments, "--jobs", "1", status=status).err

    return run


def stop_halfway(folder, arguments, how):
    command = [sys.executable, "-c", HALFWAY, *map(str, arguments), "--jobs", "1"]
    process = subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True)
    while not (folder / "halfway").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    process.send_signal(how)
    return process.communicate()[1], process.returncode


@pytest.mark.parametrize("format", ["zarr", "ocdbt", "orbax", "safetensors"])
def test_it_writes_only_the_rest(ptree, interrupt, work, source, tmp_path, format):
    command = ("convert", source, tmp_path / "out", "--to", format)
    assert "768 KiB of 1.5 MiB are done" in interrupt(*command)
    assert not (tmp_path / "out").exists()
    assert ptree(*command, "--resume", "--json", "-j", "1").json["plan"]["resumed"] == 12 * EACH
    assert work.written == 12 * EACH
    assert_same(pt.load(tmp_path / "out"), TREE)
    ptree("validate", tmp_path / "out", "--strict")
    assert sorted(os.listdir(tmp_path)) == ["in.safetensors", "out"]


@pytest.mark.parametrize(
    "options",
    [
        ("--to", "zarr", "--force"),
        ("--to", "ocdbt"),
        ("--to", "safetensors", "--max-shard-size", "64KiB"),
    ],
    ids=["zarr", "ocdbt", "shards"],
)
def test_in_a_bucket(ptree, interrupt, work, bucket, source, options):
    if "--force" in options:
        pt.save(bucket / "out", {"old": 1})
    command = ("convert", bucket.upload(source, source.name), bucket / "out", *options)
    assert "--resume" in interrupt(*command)
    ptree(*command, "--resume", "-j", "1")
    assert work.written == 12 * EACH
    assert_same(pt.load(bucket / "out"), TREE)
    assert not bucket.leftovers()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_after_a_signal(ptree, work, source, tmp_path, how):
    other = saved(tmp_path / "b.zarr", {"step": 7})
    command = ("merge", source, other, "-o", tmp_path / "out.zarr", "--cast", "f64")
    message, status = stop_halfway(tmp_path, command, how)
    assert status == -how if how == signal.SIGKILL else (status == 130 and "--resume" in message)
    ptree(*command, "--resume")
    assert work.written == 12 * 2 * EACH
    assert_same(pt.load(tmp_path / "out.zarr")["w05"], TREE["w05"].astype("float64"))


def test_after_a_kill_in_a_bucket(ptree, work, bucket, source, tmp_path):
    command = ("convert", source, bucket / "out.zarr")
    stop_halfway(tmp_path, command, signal.SIGKILL)
    assert "unfinished" in ptree("inspect", bucket / "out.zarr", status=2).err
    ptree(*command, "--resume", "-j", "1")
    assert 12 * EACH <= work.written < 12 * EACH * 1.1
    assert_same(pt.load(bucket / "out.zarr"), TREE)


def test_a_buckets_journal_lags_by_under_a_tenth(bucket):
    notes = BucketJournal(*locate(bucket / "journal"))
    for number in range(200):
        notes.add(number, 1)
    kept = BucketJournal(*locate(bucket / "journal")).read()
    assert kept == list(range(len(kept))) and len(kept) > 180
    assert len(bucket.objects()) < 100


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((), ("--compress", "zstd")),
        ((), ("--drop", "w23")),
        (("--cast", "f16"), ("--cast", "bf16")),
        (("--rename", "w00=a", "--rename", "w01=b"), ("--rename", "w00=b", "--rename", "w01=a")),
        (("--average", "--weights", "1,2"), ("--average", "--weights", "1,3")),
    ],
)
def test_other_options_are_refused(ptree, work, source, tmp_path, first, second):
    inputs = ("merge", source, source, "-o") if "--average" in first else ("convert", source)
    command = (*inputs, tmp_path / "out.zarr")
    work.limit = 6 * EACH
    ptree(*command, *first, "-j", "1", status=130)
    assert "cannot resume" in ptree(*command, *second, "--resume", status=2).err
    assert ptree(*command, *first, "--resume", "--json").json["plan"]["resumed"]


@pytest.mark.parametrize(("method", "other"), [("ties", "--density=0.6"), ("dare", "--seed=1")])
def test_arithmetic_resumes_with_the_same_settings(
    ptree, interrupt, source, tmp_path, method, other
):
    tuned = saved(tmp_path / "tuned.zarr", {name: w[::-1] for name, w in TREE.items()})
    command = ("merge", tuned, "--method", method, "--base", source, "-o")
    interrupt(*command, tmp_path / "out.zarr")
    resume = (*command, tmp_path / "out.zarr", "--resume")
    assert "cannot resume" in ptree(*resume, other, status=2).err
    assert ptree(*resume, "--json").json["plan"]["resumed"]
    ptree(*command, tmp_path / "whole.zarr")
    ptree("diff", tmp_path / "out.zarr", tmp_path / "whole.zarr")


def test_the_library_resumes_a_save_of_lazy_arrays(work, source, tmp_path):
    work.limit = 12 * EACH
    options = {"max_memory": "8MiB"}  # One thread.
    with pytest.raises(KeyboardInterrupt):
        pt.save(tmp_path / "out.zarr", pt.open(source).tree, **options)
    pt.save(tmp_path / "out.zarr", pt.open(source).tree, resume=True, **options)
    assert work.written == 12 * EACH
    assert_same(pt.load(tmp_path / "out.zarr"), TREE)


def test_reading_a_tree_does_not_make_it_another_job(work, source, tmp_path):
    np.savez(tmp_path / "in.npz", **TREE)
    tree, work.limit = pt.open(tmp_path / "in.npz").tree, 12 * EACH
    with pytest.raises(KeyboardInterrupt):
        pt.save(tmp_path / "out.zarr", tree, max_memory="8MiB")
    with pytest.raises(pt.errors.UsageError, match="cannot resume"):
        swapped = dict(tree, w00=tree["w01"], w01=tree["w00"])
        pt.save(tmp_path / "out.zarr", swapped, resume=True, max_memory="8MiB")
    pt.save(tmp_path / "out.zarr", tree, resume=True, max_memory="8MiB")
    assert work.written == 12 * EACH
    assert_same(pt.load(tmp_path / "out.zarr"), TREE)


def test_a_changed_input_is_refused(ptree, interrupt, source, tmp_path):
    interrupt("convert", source, tmp_path / "out.zarr")
    flip_bit(source, 99_999)
    message = ptree("convert", source, tmp_path / "out.zarr", "--resume", status=2).err
    assert "cannot resume" in message


def test_without_the_flag_it_starts_afresh(ptree, interrupt, work, source, tmp_path):
    interrupt("convert", source, tmp_path / "out.zarr")
    ptree("convert", source, tmp_path / "out.zarr", "--select", "w2*")
    assert work.written == 4 * EACH
    assert sorted(os.listdir(tmp_path / "out.zarr")) == ["w20", "w21", "w22", "w23", "zarr.json"]


def test_with_nothing_to_resume_it_starts(ptree, source, tmp_path):
    ptree("convert", source, tmp_path / "out.zarr", "--resume")
    assert_same(pt.load(tmp_path / "out.zarr"), TREE)


def test_a_refusal_keeps_the_finished_work(ptree, interrupt, work, source, tmp_path):
    command = ("convert", source, saved(tmp_path / "out.zarr", {"old": 1}))
    interrupt(*command, "--force")
    assert "already exists" in ptree(*command, "--resume", status=2).err
    shutil.rmtree(tmp_path / "out.zarr")
    ptree(*command, "--resume")
    assert work.written == 12 * EACH


def test_a_full_disk_can_be_resumed_but_damage_cannot(ptree, interrupt, work, tmp_path):
    source = saved(tmp_path / "in.zarr", TREE)
    work.failure = StorageError("cannot write: no space left on device")
    assert "--resume" in interrupt("convert", source, tmp_path / "out.zarr", status=2)
    flip_bit(source / "w23/c/0/0", 5)
    assert "--resume" not in ptree("convert", source, tmp_path / "out.zarr", status=2).err
    assert sorted(os.listdir(tmp_path)) == ["in.safetensors", "in.zarr"]


@pytest.mark.parametrize("name", ["out.zarr", "out.safetensors"])
def test_work_that_was_removed_is_done_again(ptree, interrupt, work, source, tmp_path, name):
    command, built = ("convert", source, tmp_path / name), tmp_path / f".{name}.ptree-tmp/new"
    interrupt(*command)
    if built.is_dir():
        shutil.rmtree(built / "w03")
    else:
        os.truncate(built, 5 * EACH)
    ptree(*command, "--resume")
    assert 12 * EACH < work.written < 24 * EACH
    assert_same(pt.load(tmp_path / name), TREE)


def test_after_a_power_cut_only_flushed_work_counts(tmp_path, monkeypatch):
    def notes(boot):
        monkeypatch.setattr(syscalls, "boot_id", lambda: boot)
        return LocalJournal(str(tmp_path / "journal"), str(tmp_path))

    first = notes("first")
    first.add("flushed", 1)
    first.flush()
    first.add("cached", 1)
    with (tmp_path / "journal").open("ab") as file:
        file.write(b'["first","torn"]')
    assert notes("first").read() == ["flushed", "cached"]
    second = notes("second")
    assert second.read() == ["flushed"]
    second.add("again", 1)
    second.flush()
    assert notes(None).read() == ["flushed", "again"]
