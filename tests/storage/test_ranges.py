"""Reads that pass botocore by keep its settings, and fall back on it."""

import multiprocessing
import socket
import ssl
from urllib.parse import quote

import pytest
import trustme
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from hypothesis import given, strategies as st

from ptreecli.errors import StorageError
from ptreecli.storage.bucket import s3, sigv4
from ptreecli.storage.locate import locate
from scripts.benchmarks import servers

DATA = bytes(range(256))
AWKWARD = "a b+c%41/é~?#&=:@'"


@pytest.fixture
def file(bucket, monkeypatch):
    monkeypatch.setattr(s3, "_services", {})  # No connection is left from other tests.
    bucket.put(AWKWARD, DATA)
    return bucket / AWKWARD


def read_thrice(url):
    span = locate(url).require()
    for start in (0, 100, 7):
        assert span.part(start, 9).read() == DATA[start : start + 9]


def reads(proxy):
    return [each for each in proxy.requests if each.is_read]


def senders(proxy):
    return [each.headers["user-agent"].partition("/")[0] for each in reads(proxy)]


def test_later_reads_are_direct_and_share_a_connection(bucket, file):
    read_thrice(file)
    assert senders(bucket.proxy) == ["Botocore", "ptree", "ptree"]
    assert reads(bucket.proxy)[1].connection is reads(bucket.proxy)[2].connection


def test_a_connection_that_the_server_has_closed(bucket, file):
    with servers.environment({"AWS_MAX_ATTEMPTS": "1"}):
        read_thrice(file)
        reads(bucket.proxy)[-1].connection.shutdown(socket.SHUT_RDWR)
        bucket.proxy.requests = []
        read_thrice(file)
    assert senders(bucket.proxy) == ["Botocore", "ptree", "ptree"]


def test_a_busy_server_is_not_asked_everything_twice(bucket, file):
    with servers.environment({"AWS_MAX_ATTEMPTS": "3"}):
        read_thrice(file)
        bucket.proxy.requests, bucket.proxy.disturb = [], lambda each: 503 if each.is_read else None
        with pytest.raises(StorageError, match="503"):
            read_thrice(file)
    assert senders(bucket.proxy) == ["ptree", "Botocore", "Botocore", "Botocore"]


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"])
def test_tls_trusts_the_named_authority_alone(bucket, file, tmp_path, variable):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(servers.LOOPBACK).configure_cert(tls)
    authority.cert_pem.write_to_path(bundle := tmp_path / "ca.pem")
    with (
        servers.Proxy(bucket.server.port, tls) as proxy,
        servers.environment({"AWS_ENDPOINT_URL": proxy.url, variable: str(bundle)}),
    ):
        read_thrice(file)
        assert senders(proxy) == ["Botocore", "ptree", "ptree"]
        for wrong in (trustme.CA().issue_cert(servers.LOOPBACK), authority.issue_cert("other")):
            span = locate(file).require()
            span.read()
            wrong.configure_cert(tls)
            for connection in {each.connection for each in proxy.requests}:
                if connection.fileno() >= 0:
                    connection.shutdown(socket.SHUT_RDWR)
            proxy.requests = []
            with pytest.raises(StorageError, match=r"certificate|hostname"):
                span.read()
            assert not proxy.requests
            authority.issue_cert(servers.LOOPBACK).configure_cert(tls)


def test_a_forward_proxy_carries_every_read(bucket, file):
    settings = {"AWS_ENDPOINT_URL": bucket.server.url, "http_proxy": bucket.proxy.url}
    with servers.environment(settings | dict.fromkeys(["no_proxy", "NO_PROXY"])):
        read_thrice(file)
    assert senders(bucket.proxy) == ["Botocore"] * 3


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_has_connections_of_its_own(bucket, file):
    span = locate(file).require()
    read_thrice(file)
    inherited = {each.connection for each in bucket.proxy.requests}
    child = multiprocessing.get_context("fork").Process(target=span.read, daemon=True)
    bucket.proxy.requests = []
    child.start()
    child.join(20)
    assert child.exitcode == 0
    (request,) = bucket.proxy.requests
    assert request.connection not in inherited


@given(
    key=st.text(min_size=1),
    region=st.sampled_from(["us-east-1", "eu-north-1", "auto"]),
    token=st.sampled_from([None, "Fwo/token+=="]),
)
def test_the_signature_is_botocores(key, region, token):
    keys, path = Credentials("access", "se/cr+et", token), f"/{quote(key)}"
    ours = sigv4.signed(path, {"Host": "host.invalid", "Range": "bytes=0-8"}, region, keys)
    authorisation = ours.pop("Authorization")
    request = AWSRequest("GET", f"https://host.invalid{path}", ours)
    request.context["timestamp"] = ours["X-Amz-Date"]
    signer = S3SigV4Auth(keys, "s3", region)
    text = signer.string_to_sign(request, signer.canonical_request(request))
    assert authorisation.endswith(f"Signature={signer.signature(text, request)}")
    assert ours.get("X-Amz-Security-Token") == token
