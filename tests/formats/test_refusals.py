"""Formats are told by their content, and those that ptree does not read are named."""

import gzip
import io
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest

import ptreecli as pt
from tests.formats.torch_files import TORCH


def tarred():
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("sys_info"))
    return stream.getvalue()


def zipped(*names):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, b"{}")
    return stream.getvalue()


REFUSED = [
    ("model.onnx", b"\x08\x07\x3a\x10", "ONNX format"),
    ("model.pb", b"\x08\x07\x12\x07pytorch\x1a\x03", "ONNX format"),
    ("weights.ckpt", b"\x89HDF\r\n\x1a\n", "HDF5 format"),
    ("saved_model.pb", b"\x08\x01\x12\xaa\x9f\x01", "TensorFlow format"),
    ("model", b"\x1c\0\0\0TFL3", "TensorFlow format"),
    ("ckpt-1.index", b"\0\0\6", "TensorFlow format"),
    ("model.keras", zipped("config.json", "model.weights.h5"), "Keras format"),
    ("model.pt", (TORCH / "script.pt").read_bytes(), "TorchScript format"),
    ("resnet.pth", tarred(), "tar format"),
    ("model.tar.gz", gzip.compress(tarred()), "gzip format"),
    ("params.pt", pickle.dumps({"w": 1}), "pickle format"),
    ("photos.zip", zipped("a.jpg"), "zip archive is not a checkpoint"),
    ("model.pt", b"Not found", "does not start as PyTorch files do"),
    ("model.pt", b"<html>Not found</html>", "a web page"),
    ("model.safetensors", b"\n<!DOCTYPE html><title>Log in</title>", "the download failed"),
    ("model.pt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
]


@pytest.mark.parametrize(("name", "content", "words"), REFUSED, ids=[row[2] for row in REFUSED])
def test_says_what_the_file_is(ptree, tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    message = ptree("inspect", tmp_path / name, status=2).err
    assert words in message and name in message


def test_a_tensorflow_folder(ptree, tmp_path):
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01")
    assert "TensorFlow" in ptree("inspect", tmp_path, status=2).err


@pytest.mark.parametrize("name", ["x.ckpt", "x.pth.tar", "x.safetensors", "x.npz", "x"])
@pytest.mark.parametrize("source", ["state.pt", "views-legacy.pth"])
def test_content_counts_for_more_than_the_name(tmp_path, source, name):
    assert pt.open(shutil.copy(TORCH / source, tmp_path / name)).format == "torch"


def test_an_empty_npz(tmp_path):
    np.savez(tmp_path / "x.npz")
    assert pt.load(tmp_path / "x.npz") == {}


def test_a_folder_with_one_pytorch_file_points_to_it(ptree, tmp_path):
    shutil.copy(TORCH / "state.pt", tmp_path / "best.pt")
    assert f"Did you mean {tmp_path / 'best.pt'}?" in ptree("inspect", tmp_path, status=2).err


def test_lightnings_root_points_to_its_checkpoints(ptree, tmp_path):
    (run := tmp_path / "lightning_logs/version_0/checkpoints").mkdir(parents=True)
    pt.save(run / "epoch=0-step=4.ckpt", {"w": np.ones(2)}, format="torch")
    ptree("log", tmp_path, status=2, saying=f"Did you mean {run}?")
