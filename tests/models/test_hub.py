"""`hf://`, against a Hub on loopback, and against the real one where it can be reached."""

import os
import pickle
import sys

import huggingface_hub.hf_api  # Before any test changes the endpoint, which it remembers.
import pytest
from distributed import Client
from huggingface_hub import constants
from safetensors import safe_open

import ptreecli as pt
from ptreecli.errors import PtreeWarning
from ptreecli.storage.hub import client
from tests.models.hub_server import REPOSITORY, Hub
from tests.models.samples import codes, filled, names_in, weights
from tests.support import assert_same, flip_bit, normal, snapshot

URL, TOKEN = f"hf://{REPOSITORY}", "hf_secret"
LARGE = {f"layer_{n}": normal((256, 1024), n) for n in range(4)}
FILES = {"model.safetensors": LARGE, "config.json": {}, "small/model.safetensors": weights()}
REAL = "distilbert/distilgpt2"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    return tmp_path / "cache"


@pytest.fixture
def hub(tmp_path, monkeypatch, cache):
    hub = Hub()
    hub.commit(filled(tmp_path / "first", FILES))
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(client, "_FIRST_PAUSE", 0)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    yield hub
    huggingface_hub.close_session()
    hub.close()


def download():
    return huggingface_hub.snapshot_download(REPOSITORY, endpoint=constants.ENDPOINT)


def test_is_an_input_of_every_command(ptree, hub, tmp_path):
    ptree("convert", URL, tmp_path / "out", "--to", "safetensors")
    assert names_in(tmp_path / "out") == {"model.safetensors", "config.json"}
    assert_same(pt.load(tmp_path / "out"), LARGE)
    ptree("diff", URL, tmp_path / "out")
    ptree("merge", URL, f"{URL}/small", "-o", tmp_path / "both.zarr")
    assert_same(pt.load(tmp_path / "both.zarr"), LARGE | weights())
    assert "the Hub's SHA-256" in ptree("validate", URL, "--strict").out
    assert_same(pt.load(f"{URL}@main/small/model.safetensors"), weights())
    ptree("get", f"{URL}/small/", "a")
    assert "does not write to the Hub" in ptree("convert", tmp_path / "out", URL, status=2).err


def test_fetches_only_what_the_job_needs(ptree, hub, tmp_path):
    ptree("inspect", URL)
    assert hub.sent < 1000
    ptree("convert", URL, tmp_path / "one.npz", "--select", "layer_3")
    assert 1 << 20 < hub.sent < 1.1 * (1 << 20)
    hub.requests.clear()
    ptree("validate", URL)
    assert hub.sent < 1.1 * (4 << 20)


def test_the_revision_is_pinned_once(hub, tmp_path):
    first, opened = hub.main, pt.open(URL)
    hub.commit(filled(tmp_path / "second", {"model.safetensors": weights(5)}))
    on_a_worker = pickle.loads(pickle.dumps(opened["layer_1"]))
    assert_same(on_a_worker.read(), LARGE["layer_1"])
    assert TOKEN.encode() not in pickle.dumps(opened["layer_1"])
    assert_same(pt.load(URL), weights(5))
    assert_same(pt.load(f"{URL}@{first}"), LARGE)


def test_a_cluster_reads_it(hub, tmp_path):
    dashboards = dict.fromkeys(("dashboard_address", "worker_dashboard_address"), "127.0.0.1:0")
    threads = {"processes": False, "n_workers": 1, "protocol": "tcp://", "host": "127.0.0.1"}
    with Client(**threads, **dashboards) as cluster:
        pt.convert(URL, tmp_path / "out.zarr", drop="small", client=cluster)
    assert_same(pt.load(tmp_path / "out.zarr"), LARGE)


def test_the_token_goes_to_the_hub_alone(hub):
    pt.load(URL)
    tokens = {(is_storage, token) for is_storage, _, token, _ in hub.requests}
    assert tokens == {(False, f"Bearer {TOKEN}"), (True, None)}


def test_goes_on_after_a_broken_download_and_an_expired_address(hub):
    opened = pt.open(URL)
    hub.breaks, hub.signature = 2, 1
    assert_same(opened["layer_0"].read(), LARGE["layer_0"])
    assert not hub.breaks


def test_waits_out_the_rate_limit(hub):
    hub.limited = 2
    opened = pt.open(URL)
    hub.limited = 2
    assert_same(opened["layer_0"].read(), LARGE["layer_0"])
    assert not hub.limited


def test_a_file_is_resolved_once(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    assert_same(pt.load(URL), LARGE)
    asked = [path for is_storage, path, *_ in hub.requests if not is_storage]
    assert sum(path.endswith("model.safetensors") for path in asked) == 1


class TestTheCache:
    @pytest.fixture(autouse=True)
    def without_xet(self, monkeypatch):
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)

    def test_an_incomplete_snapshot_gives_no_output(
        self, ptree, refused, hub, monkeypatch, tmp_path
    ):
        hub.commit(filled(tmp_path / "first", {"tokenizer.json": {"a": 1}, "README.md": "Hello"}))
        wanted = ["model.safetensors", "config.json"]
        huggingface_hub.snapshot_download(REPOSITORY, endpoint=hub.url, allow_patterns=wanted)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        command = "convert", URL, (out := tmp_path / "out"), "--to=safetensors"
        said = refused("damaged-input", out, *command, "--dry-run")
        assert "tokenizer.json" in said and "is not in the Hub's cache" in said
        ptree(*command, "--drop=tokenizer.json", saying="left out README.md")
        assert_same(pt.load(out), LARGE)
        ptree("convert", URL, tmp_path / "one.safetensors")
        assert_same(pt.load(URL), LARGE)

    def test_a_cached_file_is_not_fetched(self, hub, cache, tmp_path):
        download()
        hub.commit(filled(tmp_path / "first", {"README.md": "The weights are the same."}))
        before, hub.requests[:] = snapshot(cache), []
        assert_same(pt.load(URL), LARGE)
        assert hub.sent == 0 and snapshot(cache) == before

    def test_offline(self, ptree, hub, monkeypatch):
        download()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        hub.requests.clear()
        assert_same(pt.load(URL), LARGE)
        assert "offline mode" in ptree("inspect", f"{URL}@v2", status=2).err
        assert not hub.requests

    @pytest.mark.parametrize("status", [429, 503])
    def test_stands_in_for_a_hub_that_is_down(self, hub, status):
        download()
        hub.refusal = status, ""
        with pytest.warns(PtreeWarning, match=f"status {status}.*cached commit"):
            assert_same(pt.load(URL), LARGE)

    def test_a_flipped_bit_is_found(self, hub, cache, tmp_path):
        local = huggingface_hub.snapshot_download(
            REPOSITORY, endpoint=hub.url, local_dir=tmp_path / "local"
        )
        places = [download(), cache / "models--org--model", URL, local]
        assert all(pt.validate(place, strict=True).ok for place in places)
        for file in (cache / places[0] / "model.safetensors", tmp_path / "local/model.safetensors"):
            flip_bit(file, 1_000_000)
        assert [codes(pt.validate(place)) for place in places] == [["checksum"]] * 4


@pytest.mark.parametrize(
    ("url", "refusal", "words"),
    [
        ("hf://org/modle", None, "no such repository"),
        (f"{URL}@v9", None, "no such revision"),
        (f"{URL}/smal", None, f"Did you mean {URL}/small?"),
        ("hf://model", None, "The form is hf://ORG/MODEL"),
        (f"hf://me:{TOKEN}@org/model", None, "The form is hf://ORG/MODEL"),
        (URL, (403, "GatedRepo", "resolve"), "is gated"),
        (URL, (429, "", "api"), "rate limit"),
        (URL, (500, "", ""), "cannot reach the Hub at 127.0.0.1"),
    ],
)
def test_each_failure_has_its_message(ptree, hub, url, refusal, words):
    if refusal:
        hub.refusal, hub.refused = refusal[:2], refusal[2]
    message = " ".join(ptree("inspect", url, status=2).err.split())
    assert words in message and TOKEN not in message


def test_a_token_that_cannot_be_sent_is_not_shown(ptree, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\u200b")
    message = ptree("inspect", URL, status=2).err
    assert "stray character" in message and TOKEN not in message


def test_without_the_extra(ptree, monkeypatch):
    monkeypatch.setitem(sys.modules, "ptreecli.storage.hub.store", None)
    assert "'hub' extra" in ptree("inspect", URL, status=2).err


def test_the_real_hub():
    try:
        huggingface_hub.HfApi().model_info(REAL, timeout=20)
    except Exception as error:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"the Hub cannot be reached ({type(error).__name__})")
    by_ranges = pt.open(f"hf://{REAL}")
    norm = by_ranges["transformer.ln_f.weight"].read()
    file = huggingface_hub.hf_hub_download(REAL, "model.safetensors")
    with safe_open(file, "np") as reference:
        assert {str(path) for path, _ in by_ranges.leaves()} == set(reference.keys())
        assert_same(norm, reference.get_tensor("transformer.ln_f.weight"))
    report = pt.validate(f"hf://{REAL}", strict=True)
    assert report.ok and "the Hub's SHA-256" in report.checked[0]["notes"][0]
