"""A real Dask scheduler, with two worker processes."""

import itertools
import json
import os
import signal
import sys
import threading
import time
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import ptreecli as pt
from ptreecli.engine import dask_client as cluster, dask_worker as worker, tasks
from ptreecli.engine.tasks import Task
from ptreecli.errors import StorageError
from ptreecli.ops.write.write import Output, write
from ptreecli.storage.bucket.downloads import Download
from ptreecli.units import KiB, MiB
from scripts.benchmarks import servers
from tests.support import ORBAX, assert_same, flip_bit, normal, saved, snapshot

TREE = {f"w{n:02}": normal((128, 256), n) for n in range(24)}


def write_with(executor, source, target):
    resources = SimpleNamespace(executor=lambda *_: executor)
    write(pt.open(source).contents, target, Output(resources=resources))


@pytest.fixture(scope="module")
def client():
    # Workers get credentials, and an endpoint where nothing listens: the client names the real one.
    nowhere = f"http://{servers.LOOPBACK}:{servers.free_port()}"
    with servers.environment(servers.cloud_settings(nowhere)), servers.cluster() as started:
        yield started


@pytest.fixture
def on_cluster(client, monkeypatch):
    monkeypatch.setattr(tasks, "TASK_BYTES", 128 * KiB)
    client.wait_for_workers(2)
    return "--scheduler", client.scheduler.address


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path / "in.zarr", TREE)


@pytest.mark.parametrize("bundles", [5, 100])
def test_the_output_is_that_of_local_threads(
    ptree, on_cluster, source, tmp_path, monkeypatch, bundles
):
    monkeypatch.setattr(cluster, "MOST_BUNDLES", bundles)
    other = saved(tmp_path / "other.ocdbt", {"more": normal((99, 99))})
    command = ("merge", source, other, ORBAX / "v1_state", "--cast", "w1*=bf16", "-o")
    ptree(*command, tmp_path / "here.zarr")
    ptree(*command, tmp_path / "there.zarr", *on_cluster)
    assert snapshot(tmp_path / "there.zarr") == snapshot(tmp_path / "here.zarr")


@pytest.mark.parametrize("method", ["ties", "dare"])
def test_arithmetic_gives_the_bits_of_local_threads(
    ptree, on_cluster, bucket, source, tmp_path, method
):
    tuned = saved(tmp_path / "tuned.zarr", {name: w[::-1] for name, w in TREE.items()})
    command = ("merge", bucket.upload(tuned, "tuned.zarr"), "--method", method, "--base", source)
    ptree(*command, "-o", tmp_path / "here.safetensors")
    ptree(*command, "-o", bucket / "there.zarr", "--max-memory", "256KiB", *on_cluster)
    ptree("diff", tmp_path / "here.safetensors", bucket / "there.zarr")


def test_orbax_and_shards(ptree, on_cluster, source, tmp_path):
    import orbax.checkpoint as ocp

    ptree("convert", source, tmp_path / "orbax", "--to", "orbax", *on_cluster)
    assert_same(ocp.PyTreeCheckpointer().restore(tmp_path / "orbax"), TREE)
    sharding = ("--to", "safetensors", "--max-shard-size", "1MiB")
    ptree("convert", source, tmp_path / "shards", *sharding, *on_cluster)
    shards = [safetensors.numpy.load_file(f) for f in tmp_path.glob("shards/*.safetensors")]
    assert len(shards) == 3
    assert_same({name: array for shard in shards for name, array in shard.items()}, TREE)


def test_the_library_takes_a_client(on_cluster, client, source, tmp_path):
    pt.save(tmp_path / "out.zarr", pt.open(source).tree, client=client)
    assert snapshot(tmp_path / "out.zarr") == snapshot(source)


def test_a_file_that_the_client_cannot_see_stops_the_commit(on_cluster, client, source, tmp_path):
    executor = cluster.DaskExecutor(client)
    run = executor.run

    def run_and_lose(*arguments):
        run(*arguments)
        (tmp_path / ".out.zarr.ptree-tmp/new/w03/c/0/0").unlink()

    executor.run = run_and_lose
    with pytest.raises(StorageError, match="missing or short here"):
        write_with(executor, source, tmp_path / "out.zarr")
    assert not (tmp_path / "out.zarr").exists()


def test_the_rest_is_refused(ptree, on_cluster, source, tmp_path):
    for name in ("out.ocdbt", "out.npz"):
        assert (
            "cannot write" in ptree("convert", source, tmp_path / name, *on_cluster, status=2).err
        )
    awkward = (ORBAX / "awkward_keys", tmp_path / "out", "--to", "orbax")
    assert "need an OCDBT database" in ptree("convert", *awkward, *on_cluster, status=2).err
    assert os.listdir(tmp_path) == ["in.zarr"]


def test_no_array_data_passes_through_the_client(ptree, on_cluster, bucket, source, monkeypatch):
    url, read, sizes, pack = bucket.upload(source, "in.zarr"), Download.read_into, [], worker.pack

    def counted(self, offset, buffer):
        sizes.append(len(buffer))
        read(self, offset, buffer)

    monkeypatch.setattr(Download, "read_into", counted)
    monkeypatch.setattr(worker, "pack", lambda each: sizes.append(len(p := pack(each))) or p)
    ptree("convert", url, bucket / "out.zarr", *on_cluster)
    assert sum(sizes) < 64 * KiB
    ptree("diff", source, bucket / "out.zarr")


def test_credentials_do_not_travel(bucket, source):
    leaf = pt.open(bucket.upload(source, "in.zarr"))["w00"]
    shipped = zlib.decompress(worker.pack([Task(leaf.fill, 0)]).partition(b"\n")[2])
    assert bucket.name.encode() in shipped and servers.SECRET_KEY.encode() not in shipped


def test_validate_and_a_scheduler_file(ptree, on_cluster, source, tmp_path):
    (tmp_path / "scheduler.json").write_text(json.dumps({"address": on_cluster[1]}))
    ptree("validate", source, "--scheduler", tmp_path / "scheduler.json")
    flip_bit(source / "w07/c/0/0", 9)
    (finding,) = ptree("validate", source, *on_cluster, "--json", status=1).json["findings"]
    assert (finding["code"], finding["path"]) == ("checksum", ["w07"])


def test_errors_and_refusals_reach_the_client(ptree, on_cluster, source, tmp_path):
    large = saved(tmp_path / "large.zarr", {"w": np.full(4, 1e30, np.float32)})
    command = ("convert", large, tmp_path / "f16.zarr", "--cast", "f16", *on_cluster)
    assert "[overflow]" in ptree(*command, status=2).err
    ptree(*command, "--allow", "overflow")
    flip_bit(source / "w07/c/0/0", 9)
    message = ptree("convert", source, tmp_path / "out.zarr", *on_cluster, status=2).err
    assert "w07: chunk c/0/0 fails its checksum" in message
    assert sorted(os.listdir(tmp_path)) == ["f16.zarr", "in.zarr", "large.zarr"]


def test_a_task_that_runs_twice(on_cluster, client, source, tmp_path):
    executor = cluster.DaskExecutor(client)
    completed = executor._completed

    def twice(each, *arguments):
        for place, result in completed([*each, *each], *arguments):
            yield place % len(each), result

    executor._completed = twice
    write_with(executor, source, tmp_path / "out.zarr")
    assert snapshot(tmp_path / "out.zarr") == snapshot(source)


def test_workers_share_the_work_and_keep_to_their_budget(on_cluster, client, tmp_path):
    deadline = time.time() + 30

    def nap(scratch, advance):
        start = time.time()
        (tmp_path / str(os.getpid())).touch()
        time.sleep(0.1)
        # Dask may give all to one worker at first, and move some only once it sees them wait.
        while len(os.listdir(tmp_path)) < 2 and time.time() < deadline:
            time.sleep(0.05)
        return os.getpid(), start, time.time()

    executor = cluster.DaskExecutor(client, 64 * MiB)
    spans = sorted(executor.run([Task(nap, 1, 40 * MiB)] * 12))
    assert len({pid for pid, _, _ in spans}) == 2
    for (pid, _, end), (other, start, _) in itertools.pairwise(spans):
        assert pid != other or end <= start


def test_after_an_error_no_task_still_runs(on_cluster, client, tmp_path):
    def toil(scratch, advance):
        try:
            (tmp_path / "started").touch()
            while True:
                time.sleep(0.05)
                advance(0)
        finally:
            (tmp_path / "ended").touch()

    def fail(scratch, advance):
        while not (tmp_path / "started").exists():
            time.sleep(0.01)
        raise StorageError("no luck")

    with pytest.raises(StorageError, match="no luck"):
        cluster.DaskExecutor(client).run([Task(toil, 2), Task(fail, 1)])
    assert (tmp_path / "ended").exists()


def test_workers_that_do_not_share_the_disk(on_cluster, client, tmp_path):
    with pytest.raises(StorageError, match="a worker cannot see this folder"):
        cluster.DaskExecutor(client).run([Task(print, 0)], str(tmp_path / "only-on-the-client"))


def test_no_scheduler(ptree, source, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.2)
    command = ("convert", source, tmp_path / "out.zarr", "--scheduler")
    nowhere = f"tcp://{servers.LOOPBACK}:{servers.free_port()}"
    assert "cannot reach the scheduler" in ptree(*command, nowhere, status=2).err
    assert "no such scheduler file" in ptree(*command, tmp_path / "absent.json", status=2).err
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "'dask' extra" in ptree(*command, nowhere, status=2).err
    assert os.listdir(tmp_path) == ["in.zarr"]


def test_a_worker_is_killed_halfway(ptree, on_cluster, client, bucket, source, tmp_path):
    victim, lock, uploads = min(client.run(os.getpid).values()), threading.Lock(), []

    def kill_halfway(request):
        if request.method == "PUT" and "/c/" in request.key:
            with lock:
                uploads.append(request.key)
                if len(uploads) == 12:
                    os.kill(victim, signal.SIGKILL)
            time.sleep(0.02)

    bucket.proxy.disturb = kill_halfway
    ptree("convert", source, bucket / "out.zarr", *on_cluster)
    assert victim not in client.run(os.getpid).values()
    assert len(uploads) <= 24 + 6  # Its running tasks, and the few results that it still held.
    assert snapshot(bucket.download("out.zarr", tmp_path / "out.zarr")) == snapshot(source)
