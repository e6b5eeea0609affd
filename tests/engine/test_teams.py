"""One large matrix is spread over the threads, and gives the same bytes as on one."""

import functools
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import ptreecli as pt
from ptreecli.engine import tasks
from ptreecli.formats.common import plain_bytes, zip_step
from ptreecli.lazy.raw import RawArray
from ptreecli.lazy.team import Team
from tests.support import assert_same, saved


@pytest.fixture
def small_steps(monkeypatch):
    for module in (tasks, zip_step):
        monkeypatch.setattr(module, "TASK_BYTES", 1 << 16)
    for module in (plain_bytes, zip_step):
        monkeypatch.setattr(module, "STEP_BYTES", 1 << 17)


@pytest.mark.parametrize("fails", [False, True])
def test_all_threads_that_need_a_result_work_on_it(fails):
    team, barrier = Team(), threading.Barrier(3, timeout=60)

    def work(item, scratch):
        barrier.wait()  # Passes only if three items are being worked on at once.
        return 1 / (item - fails), scratch

    def ask(scratch):
        return team.once("key", lambda spread: [*spread(work, range(1, 4))], scratch)

    with ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(ask, name) for name in "abc"]
    if fails:
        assert all(isinstance(each.exception(), ZeroDivisionError) for each in answers)
        return
    values, scratches = zip(*answers[0].result(), strict=True)
    assert (values, sorted(scratches)) == ((1, 1 / 2, 1 / 3), [*"abc"])
    assert all(each.result() is answers[0].result() for each in answers)


@pytest.mark.parametrize(
    ("command", "reads"),
    [
        ("merge {a} {b} --method slerp -o", 2 * 2),
        ("merge {a} {b} --method ties --base {base} -o", 3 * 3),
        ("convert --recipe {recipe} {a}", 1),
    ],
)
def test_one_matrix_makes_many_tasks_and_is_read_no_more_often(
    ptree, tmp_path, monkeypatch, request, command, reads
):
    values = np.random.default_rng(0).normal(size=(3, 1024, 2048)).astype(ml_dtypes.bfloat16)
    names = {
        name: saved(tmp_path / f"{name}.safetensors", {"w": each})
        for name, each in zip(("base", "a", "b"), values, strict=True)
    }
    names["recipe"] = tmp_path / "recipe.toml"
    names["recipe"].write_text('[[step]]\ntranspose = "w"')
    run = functools.partial(ptree, *command.format(**names).split())
    run(tmp_path / "whole.safetensors", "-j", 1)
    request.getfixturevalue("small_steps")
    read, performed, fill, perform = [], [], RawArray.fill, tasks.Task.perform
    monkeypatch.setattr(RawArray, "fill", lambda *a: read.append(a[2].nbytes) or fill(*a))
    monkeypatch.setattr(tasks.Task, "perform", lambda *a: performed.append(1) or perform(*a))
    run(tmp_path / "spread.safetensors", "-j", 2, "--max-memory", "16MiB")
    assert len(performed) >= 32
    assert sum(read) == reads * values[0].nbytes
    assert_same(pt.load(tmp_path / "spread.safetensors"), pt.load(tmp_path / "whole.safetensors"))


@pytest.mark.parametrize("suffix", ["pt", "npz"])
def test_an_archive_written_in_parts_has_the_same_bytes(ptree, tmp_path, request, suffix):
    random = np.random.default_rng(0)
    shapes = [(3,), (100_000,), (0, 4), (), (700, 90), (1 << 15,), (5,), (40_000,)]
    tree = {f"w{n}": random.normal(size=shape).astype("f4") for n, shape in enumerate(shapes)}
    source, whole, parts = saved(tmp_path / "in", tree), *[tmp_path / f"{n}.{suffix}" for n in "ab"]
    assert ptree("convert", source, whole, "--json", "--dry-run").json["plan"]["tasks"] == 1
    ptree("convert", source, whole)
    request.getfixturevalue("small_steps")
    assert ptree("convert", source, parts, "--json", "--dry-run").json["plan"]["tasks"] >= 8
    ptree("convert", source, parts)
    assert parts.read_bytes() == whole.read_bytes()
    assert zipfile.ZipFile(parts).testzip() is None
