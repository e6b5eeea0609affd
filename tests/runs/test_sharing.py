"""An array that has not changed since the last step is stored once."""

import shutil

import numpy as np
import pytest

import ptreecli as pt
from ptreecli.storage.bucket.store import BucketStore
from tests.support import assert_same, flip_bit, normal

FROZEN, CHUNK = normal((256, 256), 0), "frozen/c/0/0"


def state(step, frozen=FROZEN):
    return {"frozen": frozen, "head": normal((4,), step)}


def filled(folder, steps=(1, 2, 3), **options):
    with pt.Run(folder, **options) as run:
        for step in steps:
            run.save(step, state(step))
    return run


def on_disk(folder):
    return sum(
        {x.stat().st_ino: x.stat().st_size for x in folder.rglob("*") if x.is_file()}.values()
    )


@pytest.mark.parametrize("options", [{}, {"format": "orbax"}, {"compress": "zstd"}])
def test_every_step_stays_whole_and_bytes_count_once(ptree, tmp_path, options):
    filled(tmp_path, [1, 2], **options)
    run = filled(tmp_path, [3], **options)
    assert (size := on_disk(tmp_path)) < 1.1 * FROZEN.nbytes
    assert sum(each["bytes"] for each in ptree("log", tmp_path, "--json").json["steps"]) == size
    done = ptree("prune", tmp_path, "--keep-last", 1, "--yes", "--json").json
    assert done["freed_bytes"] == size - on_disk(tmp_path)
    assert_same(run.load(), state(3))
    assert pt.validate(tmp_path, strict=True).ok


def test_only_the_same_bytes_are_the_same(tmp_path):
    # The CRC-32C of any bytes is unchanged by adding a multiple of its polynomial.
    same_crc, negative_zero = FROZEN.copy(), np.zeros_like(FROZEN)
    same_crc.reshape(-1).view(np.uint8)[9000:9005] ^= np.uint8([0xF1, 0x76, 0xEC, 0x05, 0x01])
    negative_zero[-1, -1] = -0.0
    arrays = [FROZEN, same_crc, np.zeros_like(FROZEN), negative_zero]
    with pt.Run(tmp_path) as run:
        for step, array in enumerate(arrays):
            run.save(step, state(step, array))
    assert [run.load(n)["frozen"].tobytes() for n in range(4)] == [x.tobytes() for x in arrays]
    assert len({(tmp_path / f"{n}/{CHUNK}").read_bytes()[-4:] for n in (0, 1)}) == 1


@pytest.mark.parametrize("offset", [9000, FROZEN.nbytes])
def test_a_damaged_copy_is_not_passed_on(tmp_path, offset):
    run = filled(tmp_path, [1, 2], keep_last=1)
    flip_bit(tmp_path / "2" / CHUNK, offset)
    run.save(3, state(3))
    assert_same(run.load(), state(3))
    assert pt.validate(tmp_path / "3").ok


def test_after_going_back_it_is_shared_with_the_step_that_stays(tmp_path):
    run = filled(tmp_path, [1, 2, 5])
    run.load(1)
    run.save(3, state(3), background=False)
    shutil.rmtree(tmp_path / "set-aside")
    assert (tmp_path / "3" / CHUNK).samefile(tmp_path / "1" / CHUNK)


def test_all_processes_must_find_their_shards_unchanged(tmp_path):
    rows = pt.Placement.split(pt.Devices.memory(2), 0)
    element = pt.Sharded.of_array(pt.Devices.host(), FROZEN).element
    runs = [pt.Run(tmp_path, process=(rank, 2)) for rank in range(2)]
    changed = FROZEN.copy()
    changed[-1, -1] += 1
    for step, array in enumerate([FROZEN, FROZEN, changed]):
        for rank, run in enumerate(runs):
            own = {rows.windows(array.shape)[rank]: np.split(array, 2)[rank]}
            w = pt.Sharded.unsafe_of_windows(rows, array.shape, element, own, [rows.devices[rank]])
            run.save(step, {"frozen": w})
    assert [run.steps for run in runs] == [[0, 1, 2]] * 2
    assert (tmp_path / "0" / CHUNK).samefile(tmp_path / "1" / CHUNK)
    assert_same(runs[0].load()["frozen"], changed)


def test_in_a_bucket_the_server_copies_it(bucket, monkeypatch):
    sent, create = [], BucketStore.create
    monkeypatch.setattr(BucketStore, "create", lambda *a: sent.append(a[1]) or create(*a))
    run = filled(bucket / "run", keep_last=1)
    assert [key for key in sent if key.endswith(CHUNK)] == [f"run/1/{CHUNK}"]
    assert_same(run.load(), state(3))
    assert run.steps == [3] and pt.validate(bucket / "run", strict=True).ok
