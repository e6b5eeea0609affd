"""Checkpoints in a real S3 server."""

import functools
import http.server
import itertools
import json
import os
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy
import tensorstore
import zarr

import ptreecli as pt
from ptreecli.errors import StorageError
from ptreecli.storage.bucket import uploads
from ptreecli.storage.locate import locate
from ptreecli.units import KiB, MiB
from scripts.benchmarks import servers
from tests.support import ORBAX, assert_same, normal, saved

TREE = {
    "embed": normal((600, 512)),
    "layers": [{"w": normal((64, 64), n), "b": np.arange(3)} for n in range(2)],
    "odd key+%20&é": np.ones(2, np.uint8),
}
OUTPUTS = {
    "zarr": ("out.zarr",),
    "ocdbt": ("out.ocdbt",),
    "orbax": ("out", "--to", "orbax"),
    "safetensors": ("out.safetensors",),
    "shards": ("out", "--to", "safetensors", "--max-shard-size", "20KiB"),
    "npz": ("out.npz",),
}


@pytest.fixture
def source(tmp_path):
    return saved(tmp_path / "source.zarr", TREE)


@pytest.mark.parametrize("kind", OUTPUTS)
def test_to_within_and_from_a_bucket(ptree, bucket, source, tmp_path, kind):
    name, *options = OUTPUTS[kind]
    chain = [source, bucket / f"a/{name}", bucket / f"b/{name}", tmp_path / name]
    for start, end in itertools.pairwise(chain):
        ptree("convert", start, end, *options)
        ptree("diff", source, end)
    ptree("validate", chain[2], "--strict")
    assert not bucket.leftovers()


@pytest.mark.parametrize("kind", ["zarr", "ocdbt", "orbax"])
def test_tensorstore_opens_it_in_the_bucket(ptree, bucket, source, kind):
    name, *options = OUTPUTS[kind]
    ptree("convert", source, bucket / name, *options)
    base = {
        "driver": "s3",
        "bucket": bucket.name,
        "path": f"{name}/",
        "endpoint": bucket.server.url,
        "aws_region": "us-east-1",
        "aws_credentials": {"type": "environment"},
    }
    kvstore = {"driver": "ocdbt", "base": base} if kind == "ocdbt" else base
    array = tensorstore.open({"driver": "zarr3", "kvstore": kvstore, "path": "embed"}).result()
    assert_same(array.read().result(), TREE["embed"])


def test_other_libraries_read_what_was_uploaded(ptree, bucket, source, tmp_path):
    ptree("convert", source, bucket / "m.zarr")
    group = zarr.open_group(bucket.download("m.zarr", tmp_path / "m.zarr"), mode="r")
    assert_same(group["layers/1/w"][...], TREE["layers"][1]["w"])
    ptree("convert", source, bucket / "m.safetensors")
    assert_same(safetensors.numpy.load(bucket.get("m.safetensors"))["embed"], TREE["embed"])


@pytest.mark.parametrize("fixture", ["v1_state", "v1_training", "awkward_keys"])
def test_orbax_fixtures_read_alike(ptree, bucket, fixture):
    url = bucket.upload(ORBAX / fixture, f"runs/{fixture}")
    there, here = (ptree("inspect", at, "--json", "--digest").json for at in (url, ORBAX / fixture))
    assert there == here


def test_the_other_commands_and_the_library(ptree, bucket, tmp_path):
    pt.save(bucket / "a.zarr", {"a": TREE["embed"]})
    pt.save(bucket / "b.safetensors", {"b": np.arange(4)})
    ptree("merge", bucket / "a.zarr", bucket / "b.safetensors", "-o", bucket / "ab.zarr")
    assert_same(pt.load(bucket / "ab.zarr/"), {"a": TREE["embed"], "b": np.arange(4)})
    assert_same(pt.open(bucket / "ab.zarr")["a"][500:, 3], TREE["embed"][500:, 3])
    ptree("get", bucket / "ab.zarr", "b", "-o", bucket / "b.npy")
    assert_same(np.load(bucket.download("b.npy", tmp_path / "b.npy")), np.arange(4))


def test_the_commit_is_the_last_object_written(ptree, bucket, source):
    ptree("convert", source, bucket / "out.zarr")
    written = [each.key for each in bucket.proxy.requests if each.method == "PUT"]
    assert written[-1] == f"{bucket.name}/out.zarr/zarr.json"


@pytest.mark.parametrize(("name", "most"), [("m.zarr", 4), ("m.safetensors", 4)])
def test_inspecting_takes_a_few_requests_and_no_array_data(ptree, bucket, tmp_path, name, most):
    path = saved(tmp_path / name, {f"w{n}": normal((64, 64), n) for n in range(30)})
    ptree("inspect", bucket.upload(path, name))
    assert len(bucket.proxy.requests) <= most
    reads = [each for each in bucket.proxy.requests if each.is_read]
    if path.is_dir():
        assert [each.key for each in reads] == [f"{bucket.name}/m.zarr/zarr.json"]
    else:
        assert max(each.range[1] for each in reads) == path.stat().st_size - 30 * 64 * 64 * 4


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_of_many_arrays_is_listed_in_a_few_requests(ptree, bucket, tmp_path, save):
    arrays = {f"w{n}": normal((32, 32), n) for n in range(1000)}
    save(tmp_path / "m.npz", **arrays)
    url = bucket.upload(tmp_path / "m.npz", "m.npz")
    assert len(ptree("inspect", url, "--json").json["leaves"]) == 1000
    assert len(bucket.proxy.requests) <= 10
    assert_same(pt.open(url)["w7"].read(), arrays["w7"])


def test_chunks_are_fetched_together_and_sizes_by_one_listing(ptree, bucket, tmp_path):
    tree = {"large": normal((2048, 1024))} | {f"w{n}": normal((8, 8), n) for n in range(10)}
    url = bucket.upload(saved(tmp_path / "m.zarr", tree), "m.zarr")
    ptree("convert", url, tmp_path / "out.zarr")
    requests = bucket.proxy.requests
    assert len([each for each in requests if "/large/" in each.key]) == 2  # Index, and chunks.
    assert len([each for each in requests if "/w3/" in each.key]) == 1
    assert len([each for each in requests if each.method == "HEAD"]) == 1


def test_downloads_run_side_by_side_and_each_is_asked_for_once(bucket, tmp_path):
    tree = {f"w {n}+%41é~": normal((4,), n) for n in range(40)}
    url, together = bucket.upload(saved(tmp_path / "m.zarr", tree), "m.zarr"), threading.Barrier(10)

    def wait_for_others(request):
        if "/c/" in request.key:
            together.wait(20)

    bucket.proxy.disturb = wait_for_others
    assert_same(pt.load(url), tree)
    assert not together.broken
    assert sum("/c/" in each.key for each in bucket.proxy.requests) == 40


def test_reads_in_any_order(bucket):
    random = np.random.default_rng(0)
    data = random.bytes(3 * MiB)
    bucket.put("file", data)
    reader, offset = locate(bucket / "file").open(), 0
    for _ in range(150):
        offset = (offset + random.choice([0, 0, 0, 5, 300 * KiB, MiB, -9])) % len(data)
        buffer = bytearray(min(random.choice([0, 4, 999, 200 * KiB]), len(data) - offset))
        reader.read_into(int(offset), memoryview(buffer))
        assert buffer == data[offset : offset + len(buffer)]
        offset += len(buffer)
    reader.close()


def test_a_large_file_goes_up_and_is_copied_in_parts(ptree, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "COPY_PART_BYTES", 6 * MiB)
    monkeypatch.setattr(uploads, "_PARALLEL_FROM", MiB)
    tree = {"w": normal((5000, 1024))}
    ptree("convert", saved(tmp_path / "m.zarr", tree), bucket / "m.safetensors")
    assert_same(safetensors.numpy.load(bucket.get("m.safetensors")), tree)
    assert max(each.size for each in bucket.proxy.requests) == uploads.PART_BYTES
    assert sum("x-amz-copy-source-range" in each.headers for each in bucket.proxy.requests) == 4


@pytest.mark.parametrize("size", [0, 1, 5 << 30, 80 << 30, 4 << 40])
def test_parts_fit_the_protocol_and_the_budget(size):
    part, lanes = uploads.shape(size, 512 * MiB)
    assert part >= 5 * MiB and size / part <= 10_000 and 0 < part * lanes <= 512 * MiB


def test_a_listing_of_several_pages(bucket):
    for n in range(5):
        bucket.put(f"folder/{n}", b"x" * n)
    bucket.put("folder/", b"")
    bucket.put("folder-2/other", b"")
    folder = locate(bucket / "folder")
    events = folder.store.bucket.service.client.meta.events

    def short_pages(params, **_):
        params["MaxKeys"] = 2

    events.register("provide-client-params.s3.ListObjectsV2", short_pages)
    try:
        assert {k: v.size for k, v in folder.files().items()} == {str(n): n for n in range(5)}
    finally:
        events.unregister("provide-client-params.s3.ListObjectsV2", short_pages)


@pytest.mark.parametrize("after", ["planning", "reading"])
def test_an_input_that_changes(ptree, bucket, source, tmp_path, after):
    url, chunk = bucket.upload(source, "in.zarr"), "in.zarr/layers/0/w/c/0/0"
    altered, asked = bytes(len(bucket.get(chunk))), []

    def change(request):
        if after == "reading" and asked and "list-type" in request.query:
            bucket.put(chunk, altered)
        if request.key.endswith(chunk):
            asked.append(request)
            if after == "planning":
                bucket.put(chunk, altered)

    bucket.proxy.disturb = change
    assert "changed while" in ptree("convert", url, tmp_path / "out.zarr", status=2).err
    assert os.listdir(tmp_path) == ["source.zarr"]


def test_damage_is_found_and_nothing_is_left(ptree, bucket, source):
    url, chunk = bucket.upload(source, "in.zarr"), "in.zarr/layers/0/w/c/0/0"
    bucket.put(chunk, b"x" + bucket.get(chunk)[1:])
    before = bucket.objects()
    assert "fails its checksum" in ptree("convert", url, bucket / "out.zarr", status=2).err
    assert bucket.objects() == before


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("AWS_ACCESS_KEY_ID", "nobody-at-all", "does not know this access key"),
        ("AWS_SECRET_ACCESS_KEY", "a-wrong-secret", "the secret key is wrong"),
        ("AWS_SESSION_TOKEN", "a-wrong\nsession-token", "cannot"),
        ("AWS_NO_SIGN_REQUEST", "yes", "carried no credentials"),
        ("AWS_PROFILE", "absent", "(absent) could not be found"),
        ("AWS_ENDPOINT_URL", "http://me:hunter2@127.0.0.1:{port}", "connection refused"),
    ],
)
@pytest.mark.parametrize("direction", ["from", "to"])
def test_wrong_settings_name_the_cause_and_no_secret(
    ptree, bucket, source, monkeypatch, setting, value, cause, direction
):
    with servers.environment({setting: value.format(port=servers.free_port())}):
        ends = (source, bucket / "out.zarr") if direction == "to" else (bucket / "m", source / "x")
        message = ptree("convert", *ends, status=2).err
    assert cause in message
    for secret in (servers.SECRET_KEY, "a-wrong", "session-token", "hunter2"):
        assert secret not in message
    assert len(bucket.proxy.requests) <= 2


def test_wrong_addresses(ptree, bucket, source):
    bucket.upload(source, "model.zarr")
    assert "bucket does not exist" in ptree("inspect", "s3://no-such/m", status=2).err
    assert "bucket does not exist" in ptree("convert", source, "s3://no-such/m", status=2).err
    assert f"mean {bucket / 'model.zarr'}?" in ptree("inspect", bucket / "modl.zarr", status=2).err
    assert "whole bucket" in ptree("convert", source, bucket / "", status=2).err
    assert "hunter2" not in ptree("inspect", "s3://me:hunter2@bucket/m", status=2).err
    inner = bucket / "model.zarr//x"
    assert "lies in the input" in ptree("convert", bucket / "model.zarr", inner, status=2).err


def test_an_endpoint_that_is_a_web_server(ptree, bucket, tmp_path):
    (tmp_path / "m").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer((servers.LOOPBACK, 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://{servers.LOOPBACK}:{server.server_port}"
        with servers.environment({"AWS_ENDPOINT_URL": url}):
            (tmp_path / "m/index.html").write_text("<p>hello")
            for name in ("m", "absent"):
                assert "AWS_ENDPOINT_URL" in ptree("inspect", f"s3://{name}/x", status=2).err
        server.shutdown()


def test_a_profile_gives_keys_and_endpoint(ptree, bucket, source, tmp_path):
    url, config = bucket.upload(source, "m.zarr"), tmp_path / "config"
    config.write_text(
        f"[profile lab]\nendpoint_url = {bucket.server.url}\n"
        f"aws_access_key_id = {servers.ACCESS_KEY}\naws_secret_access_key = {servers.SECRET_KEY}\n"
    )
    unset = dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
    with servers.environment({**unset, "AWS_PROFILE": "lab", "AWS_CONFIG_FILE": str(config)}):
        # Making a client sends nothing, so this holds before any request could go astray.
        assert locate(url).store.bucket.service.custom_endpoint == bucket.server.url
        ptree("diff", url, source)


def make_public(bucket, *actions):
    resources = [f"arn:aws:s3:::{bucket.name}", f"arn:aws:s3:::{bucket.name}/*"]
    rule = {
        "Effect": "Allow",
        "Principal": {"AWS": ["*"]},
        "Action": actions,
        "Resource": resources,
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    bucket.client.put_bucket_policy(Bucket=bucket.name, Policy=policy)


def test_a_public_file_needs_no_credentials_and_no_listing(ptree, bucket, tmp_path):
    path = saved(tmp_path / "m.safetensors", TREE)
    url = bucket.upload(path, "m.safetensors")
    make_public(bucket, "s3:GetObject")
    with servers.environment(dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])):
        ptree("convert", url, tmp_path / "out.zarr")
    ptree("diff", path, tmp_path / "out.zarr")
    assert not any("authorization" in each.headers for each in bucket.proxy.requests)


def test_a_server_that_ignores_ranges(bucket):
    bucket.put("file", b"0123456789")
    bucket.proxy.disturb = lambda request: request.headers.pop("range", None) and None
    with servers.environment({"AWS_NO_SIGN_REQUEST": "1"}):
        make_public(bucket, "s3:GetObject")
        with pytest.raises(StorageError, match="ignores byte ranges"):
            locate(bucket / "file").require().part(2, 3).read()


def test_gs_speaks_googles_dialect(ptree, bucket, source, tmp_path, monkeypatch):
    """MinIO stands in for Google, behind a proxy that turns the headers back."""
    import google.auth

    class Credentials:
        valid, token = False, None

        def refresh(self, transport):
            self.valid, self.token = True, "a-token"

    monkeypatch.setattr(google.auth, "default", lambda scopes: (Credentials(), None))
    heard = []

    def translate(request):
        heard.append(dict(headers := request.headers))
        headers.pop("authorization")
        for name in [name for name in headers if name.startswith("x-goog-")]:
            headers[name.replace("x-goog-", "x-amz-")] = headers.pop(name)

    make_public(bucket, "s3:*")
    bucket.proxy.disturb, url = translate, f"gs://{bucket.name}/out"
    with servers.environment({"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "key.json")}):
        ptree("convert", source, url, "--to", "orbax", "--drop", "embed")
        ptree("convert", source, url, "--to", "orbax", "--force")
        ptree("diff", source, url)
    assert {headers["authorization"] for headers in heard} == {"Bearer a-token"}
    names = {name for headers in heard for name in headers}
    assert {"x-goog-copy-source", "x-goog-if-generation-match"} <= names
    assert not [name for name in names if name.startswith("x-amz-")]


def test_without_the_extra(ptree, bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    with servers.environment({"AWS_REGION": "with-no-client-yet"}):
        assert "'cloud' extra" in ptree("inspect", bucket / "m", status=2).err


def test_a_swap_that_was_cut_off_never_overwrites_newer_data(ptree, bucket, tmp_path, monkeypatch):
    def cut_off(*_):
        raise StorageError("cut off")

    target = saved(bucket / "m.safetensors", {"version": 1})
    with monkeypatch.context() as patched, pytest.raises(StorageError, match="is whole at"):
        patched.setattr(uploads, "copy", cut_off)
        pt.save(target, {"version": 2}, force=True)
    newer = saved(tmp_path / "m.safetensors", {"version": 3})
    bucket.put("m.safetensors", newer.read_bytes())
    assert "already exists" in ptree("convert", newer, target, status=2).err
    assert pt.load(target) == {"version": 3}
