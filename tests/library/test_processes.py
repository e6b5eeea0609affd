"""Saves from several processes. They meet only in the storage, so threads can stand for them."""

import os
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import orbax.checkpoint as ocp
import pytest
import zarr
from hypothesis import given, settings, strategies as st

import ptreecli as pt
from ptreecli.arrays import windows
from ptreecli.arrays.dtypes import element_type
from ptreecli.engine.group import Group
from ptreecli.errors import MismatchError, PtreeError, StorageError, UsageError
from ptreecli.formats.zarr import chunking
from ptreecli.ops.save import collective
from ptreecli.ops.write.job import PlannedJob
from tests.storage.buckets import bucket, minio  # noqa: F401
from tests.support import assert_same, normal, random_array, saved, snapshot

W, BIG = normal((6, 4)), normal((600, 500))


def part(array, rank, count, axes=None, mesh=None):
    """What one process holds of `array`, which is cut by rows unless `axes` say otherwise."""
    devices = pt.Devices.memory(count)
    placement = pt.Placement.mesh(
        pt.Mesh(devices, mesh or {"x": count}), {0: "x"} if axes is None else axes
    )
    window = placement.windows(array.shape)[rank]
    shards, element = {window: array[windows.selector(window)].copy()}, element_type(array.dtype)
    return pt.Sharded.unsafe_of_windows(placement, array.shape, element, shards, [devices[rank]])


def in_each(ranks, function):
    """What `function(rank)` raises in each."""
    with ThreadPoolExecutor(len(ranks)) as pool:
        return [each.exception() for each in [pool.submit(function, rank) for rank in ranks]]


def save_from(count, path, tree_of, ranks=None, **options):
    def save(rank):
        pt.save(path, tree_of(rank), process=(rank, count), **{"timeout": 60} | options)

    return in_each(ranks or range(count), save)


def halves(rank):
    return {"w": part(W, rank, 2), "same": W, "step": 3}


WHOLE = {"w": W, "same": W, "step": 3}


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(0, 40), st.integers(1, 23)),
    mesh=st.sampled_from([(2, 1), (3, 1), (2, 2)]),
    axes=st.sampled_from([{}, {0: "x"}, {1: "x"}, {0: "x", 1: "y"}, {0: ("y", "x")}]),
    dtype=st.sampled_from(["float32", "bfloat16", "int4"]),
    chunk_size=st.sampled_from([None, 24, 200]),
)
def test_any_cut_gives_an_ordinary_checkpoint(
    tmp_path_factory, shape, mesh, axes, dtype, chunk_size
):
    array, count = random_array(shape, dtype), mesh[0] * mesh[1]
    path = tmp_path_factory.mktemp("cut") / "a"
    tree_of = lambda rank: [part(array, rank, count, axes, dict(zip("xy", mesh, strict=True)))]  # noqa: E731
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunking, "_SMALL_SHARD_BYTES", 100)
        assert save_from(count, path, tree_of, chunk_size=chunk_size) == [None] * count
    assert_same(pt.load(path), [array])
    assert pt.validate(path, strict=True).ok
    assert os.listdir(path.parent) == ["a"]


@pytest.mark.parametrize("format", ["zarr", "orbax", "ocdbt", "safetensors", "npz", "torch"])
def test_every_format_can_be_written(format, tmp_path):
    big, path = normal((301, 200)), tmp_path / ("a.pt" if format == "torch" else "a")
    outcomes = save_from(
        2, path, lambda rank: halves(rank) | {"w": part(big, rank, 2)}, format=format
    )
    assert outcomes == [None, None]
    assert_same(pt.load(path), WHOLE | {"w": big})
    if format == "orbax":
        assert_same(ocp.StandardCheckpointer().restore(path)["w"], big)
    if format == "zarr":
        assert_same(zarr.open(path)["w"][:], big)


@pytest.mark.parametrize("axes", [{}, {0: "x"}, {1: "x"}], ids=["replicas", "rows", "columns"])
def test_each_writes_half_and_nothing_is_sent(axes, tmp_path, monkeypatch):
    array, written, run = np.ones((2003, 2048), np.float32), Counter(), PlannedJob.run

    def counting(planned, skip):
        results = run(planned, skip)
        written[threading.get_ident()] += sum(planned.plan.sizes[index] for index in results)
        return results

    monkeypatch.setattr(PlannedJob, "run", counting)
    monkeypatch.setattr(collective, "_Parcel", pytest.fail)
    assert save_from(2, tmp_path / "a", lambda rank: [part(array, rank, 2, axes)]) == [None, None]
    assert [0.45 < share / array.nbytes < 0.55 for share in written.values()] == [True, True]
    assert written.total() == array.nbytes


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"more": W}, "more: process 0 has nothing"),
        ({"big": BIG.T}, "big: process 0 has f32[600, 500], but process 1 has f32[500, 600]"),
        ({"big": -BIG}, "big: processes 0 and 1 have different values"),
        ({"w": part(W, 0, 2)}, "w: the shards of all the processes do not make up"),
        ({"w": part(W, 1, 2, {1: "x"})}, "w: the shards of all the processes do not make up"),
    ],
)
def test_trees_that_differ_fail_everywhere(other, words, tmp_path):
    trees = [halves(0) | {"big": BIG}, halves(1) | {"big": BIG} | other]
    outcomes = save_from(2, tmp_path / "a", trees.__getitem__)
    assert [(type(error), words in str(error)) for error in outcomes] == [(MismatchError, True)] * 2
    assert os.listdir(tmp_path) == []


def test_calls_that_differ_fail_everywhere(tmp_path):
    for options in ({"compress": "zstd"}, {"process": (1, 3)}):
        calls = [{"process": (0, 2)}, {"process": (1, 2)} | options]
        outcomes = in_each([0, 1], lambda r, calls=calls: pt.save(tmp_path / "a", [W], **calls[r]))
        assert list(map(type, outcomes)) == [UsageError] * 2


def test_only_force_replaces(tmp_path):
    before = snapshot(saved(tmp_path / "a", [W]))
    assert ["already exists" in str(e) for e in save_from(2, tmp_path / "a", halves)] == [True] * 2
    assert snapshot(tmp_path / "a") == before
    assert save_from(2, tmp_path / "a", halves, force=True) == [None, None]
    assert_same(pt.load(tmp_path / "a"), WHOLE)


@pytest.mark.parametrize("absent", [0, 1])
def test_a_process_that_never_comes(absent, tmp_path):
    (error,) = save_from(2, tmp_path / "a", halves, [1 - absent], timeout=0.1)
    assert type(error) is StorageError
    assert f"process {absent} of 2 has not come within 0.1 s" in str(error)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("failing", [0, 2])
def test_a_failure_in_one_is_raised_in_all(failing, tmp_path, monkeypatch):
    gather = Group.gather

    def failing_at_last(group, value):
        if (group.rank, group._round) == (failing, 3):
            raise StorageError("the disk is full")
        return gather(group, value)

    monkeypatch.setattr(Group, "gather", failing_at_last)
    outcomes = save_from(3, tmp_path / "a", lambda rank: [part(W, rank, 3)])
    assert [(type(e), "disk is full" in str(e)) for e in outcomes] == [(StorageError, True)] * 3
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("victim", "round"), [(0, 1), (0, 3), (1, 1), (1, 3)])
def test_a_process_that_dies_and_the_next_attempt(victim, round, tmp_path, monkeypatch):
    gather, stale = Group.gather, tmp_path / "stale"

    def dying(group, value):
        if (group.rank, group._round) == (victim, round):
            group._beating.close()
            group._has_left = True
            group._staging.release = lambda: os.close(group._staging._lock) if group.leads else None
            group._staging._draining.close()
            raise SystemExit
        return gather(group, value)

    with monkeypatch.context() as patch:
        patch.setattr(Group, "gather", dying)
        outcomes = save_from(2, stale, lambda rank: {"w": part(-W, rank, 2)}, timeout=1)
    assert isinstance(outcomes[1 - victim], PtreeError)
    assert not stale.exists()
    assert save_from(2, stale, halves) == [None, None]
    assert_same(pt.load(stale), WHOLE)
    assert os.listdir(tmp_path) == ["stale"]


def test_a_bucket_serves_as_well(bucket):  # noqa: F811
    big = normal((300, 200))
    for sign, force in ((1, False), (-1, True)):
        tree_of = lambda rank, sign=sign: halves(rank) | {"big": part(sign * big, rank, 2)}  # noqa: E731
        assert save_from(2, bucket / "a", tree_of, force=force) == [None, None]
        assert_same(pt.load(bucket / "a"), WHOLE | {"big": sign * big})
    assert pt.validate(bucket / "a", strict=True).ok
    assert bucket.leftovers() == []


@pytest.mark.parametrize(
    "options",
    [{"process": (2, 2)}, {"process": 1}, {"timeout": 0}, {"process": (0, 2), "resume": True}],
)
def test_bad_options_are_refused(options, tmp_path):
    with pytest.raises(UsageError, match=list(options)[-1]):
        pt.save(tmp_path / "a", [W], **options)
