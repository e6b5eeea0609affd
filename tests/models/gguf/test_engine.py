"""GGUF is written as any other output is."""

import pytest

from ptreecli.engine import tasks
from ptreecli.ops.write import job
from tests.engine.test_dask import client as client, on_cluster as on_cluster
from tests.engine.test_resume import Tasks
from tests.models.gguf.samples import save_model
from tests.storage.buckets import bucket as bucket, minio as minio


@pytest.fixture
def folder(tmp_path):
    return save_model(tmp_path / "model", hidden_size=256)


@pytest.fixture
def wanted(folder, ptree, tmp_path):
    ptree("convert", folder, tmp_path / "wanted.gguf", "--quantize", "q4_k_m")
    return (tmp_path / "wanted.gguf").read_bytes()


def test_a_job_is_resumed(folder, wanted, ptree, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "JOURNAL_FROM", 0)
    monkeypatch.setattr(tasks, "TASK_BYTES", 1)
    Tasks(monkeypatch).limit = len(wanted) // 3
    command = "convert", folder, (out := tmp_path / "out.gguf"), "-j", 1, "--quantize"
    assert ptree(*command, "q4_k_m", status=None).status and not out.exists()
    assert "cannot resume" in ptree(*command, "q5_k_m", "--resume", status=2).err
    assert ptree(*command, "q4_k_m", "--resume", "--json").json["plan"]["resumed"]
    assert out.read_bytes() == wanted


def test_from_a_bucket_to_a_bucket(folder, wanted, ptree, bucket):
    ptree("convert", bucket.upload(folder, "model"), bucket / "m.gguf", "--quantize", "q4_k_m")
    assert bucket.get("m.gguf") == wanted


def test_a_cluster_writes_the_bytes_of_local_threads(folder, wanted, ptree, on_cluster, tmp_path):
    ptree("convert", folder, out := tmp_path / "out.gguf", "--quantize", "q4_k_m", *on_cluster)
    assert out.read_bytes() == wanted
