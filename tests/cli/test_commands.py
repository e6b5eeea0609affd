"""inspect, merge, convert and get, as they are typed."""

import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import ptreecli as pt
from tests.support import ORBAX, assert_same, copy_fixture, normal, saved, snapshot
from tests.training import parameters, save_orbax


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_merge_as_typed(ptree, tmp_path):
    save_orbax(tmp_path / "a", {"w": normal((2, 3)), "old": {"x": 1}, "kept": 1.5})
    save_orbax(tmp_path / "b", {"w": normal((4, 3)), "old": 2, "new": normal(2)})
    before = snapshot(tmp_path / "a"), snapshot(tmp_path / "b")
    result = ptree("merge", "a", "b", "--overwrite")
    assert "the output is merged" in result.err
    for line in ("added", "replaced 1: w", "dropped 1: old.x", "w: f32[2, 3] -> f32[4, 3]"):
        assert line in result.out
    assert pt.open("merged").format == "orbax"
    assert_same(pt.load("merged"), {"w": normal((4, 3)), "old": 2, "kept": 1.5, "new": normal(2)})
    assert (snapshot(tmp_path / "a"), snapshot(tmp_path / "b")) == before


def test_merge_lists_every_conflict(ptree, tmp_path):
    saved("a", {"x": 1, "y": normal(2), "z": [1]})
    saved("b", {"x": 1, "y": normal(2), "z": [1, 2]})
    result = ptree("merge", "a", "b", "--json", status=1)
    assert [conflict["path"] for conflict in result.json["conflicts"]] == [["x"], ["y"], ["z"]]
    assert "--overwrite" in result.err and sorted(os.listdir()) == ["a", "b"]


def test_flat_names_meet_a_list(ptree):
    saved("a.zarr", {"layers": [{"w": normal(1)}, {"w": normal(2)}]})
    save_file({"layers.1.w": normal(3)}, "b.safetensors")
    ptree("merge", "a.zarr", "b.safetensors", "--overwrite")
    assert_same(pt.load("merged.zarr"), {"layers": [{"w": normal(1)}, {"w": normal(3)}]})


def test_overwrite_warns_when_it_replaces_nothing(ptree):
    result = ptree("merge", saved("a", {"x": 1}), saved("b", {"y": 2}), "--overwrite")
    assert "replaced nothing" in result.err


def test_a_pattern_must_match_in_one_input(ptree):
    inputs = saved("a", {"x": 1, "opt": 2}), saved("b", {"y": 3})
    ptree("merge", *inputs, "--drop", "opt")
    assert pt.load("merged.zarr") == {"x": 1, "y": 3}
    assert "opt" in ptree("merge", *inputs, "--drop", "opd", status=2).err.splitlines()[1]


def test_inspect_folds_layers(ptree):
    saved("a", {"params": parameters()})
    lines = [" ".join(line.split()) for line in ptree("inspect", "a").out.splitlines()]
    assert lines[0].startswith("a zarr (ptree v1) 14 arrays 1.8K elements 7.1 KiB")
    assert lines[4].startswith("└── layers.{0..3} × 4 5.1 KiB")
    assert lines[5].startswith("├── attn f32[8, 8] 256 B")
    assert len(lines) == 8 and len(ptree("inspect", "a", "--depth", 1).out.splitlines()) == 2


def test_layers_that_differ_are_not_folded_together(ptree):
    saved("a", {"h": [normal(2), normal(2), normal(3), normal(2)], "n": [np.int32(1), np.int32(2)]})
    out = ptree("inspect", "a").out
    assert all(text in out for text in ("{0..1,3}", "f32[3]", "1:i32", "2:i32"))


def test_printed_paths_can_be_pasted_back(ptree):
    paths = [
        line.rsplit("f32", 1)[0].strip()
        for line in ptree("inspect", ORBAX / "awkward_keys", "--flat").out.splitlines()
    ]
    leaves = pt.open(ORBAX / "awkward_keys").leaves()
    for text, (_, leaf) in zip(paths, leaves, strict=True):
        assert (
            ptree("get", ORBAX / "awkward_keys", text, "--json").json["value"] == leaf[...].tolist()
        )


def test_names_never_reach_the_terminal_as_codes(ptree):
    saved("a", {"\x1b[31m[bold]x": "\x1b[0m"}, metadata={"\x1b": 1})
    for mode in ([], ["--flat"], ["--walk"]):
        out = ptree("inspect", "a", *mode).out
        assert "\x1b" not in out and "[bold]" in out


def test_get(ptree):
    array = np.arange(6000, dtype=np.int32).reshape(60, 100)
    saved("a", {"w": array, "step": 7})
    assert ptree("get", "a", "step").out == "7\n"
    assert ptree("get", "a", "w").out.strip() == np.array2string(array, separator=", ")
    assert ptree("get", "a", "w", "--slice", "-1,:3", "--json").json["value"] == [5900, 5901, 5902]
    ptree("get", "a", "w", "--slice", "1:50:7,...", "-o", "w.npy")
    assert_same(np.load("w.npy"), array[1:50:7])
    assert "out of range" in ptree("get", "a", "w", "--slice", "60", status=2).err
    assert "subtree" in ptree("get", "a", "", status=2).err


def test_a_dry_run_writes_nothing(ptree, tmp_path):
    source = save_orbax(tmp_path / "a", {"copied": normal(1000), "cast": normal(1000)})
    plan = ptree("convert", source, "deep/out", "--cast", "cast=f16", "-n", "--json").json["plan"]
    assert (plan["copied"], plan["encoded"]) == (4000, 2000) and 5000 < plan["disk"] < 8000
    assert os.listdir() == ["a"]


def test_stored_chunks_are_copied_or_linked(ptree, tmp_path):
    ptree("convert", ORBAX / "pytree_plain_zarr2", "one")
    name, leaf = next((str(p), x) for p, x in pt.open("one").leaves() if getattr(x, "ndim", 0) == 2)
    chunk = tmp_path / "one" / name.replace(".", "/") / "c/0/0"
    assert chunk.read_bytes()[:-4] == (ORBAX / "pytree_plain_zarr2" / name / "0.0").read_bytes()
    ptree("convert", "one", "two", "--link", "--to", "orbax")
    assert chunk.samefile(tmp_path / "two" / name / "c/0/0")
    assert_same(pt.open("two")[name][...], leaf[...])
    assert "no effect" in ptree("convert", ORBAX / "standard", "three", "--link").err


def lfs_pointer(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid x\n")
    return folder


def short_file(folder):
    file = saved(folder / "a.safetensors", {"w": normal(100)})
    os.truncate(file, file.stat().st_size - 1)
    return file


def lost_shard(folder):
    save_file({"a": normal(1)}, folder / "model-00001-of-00002.safetensors")
    return folder


def lost_chunk(folder):
    copy = copy_fixture("legacy_0_6_4_plain", folder)
    next(copy.glob("*/0.0")).unlink()
    return copy


def short_chunk(folder):
    copy = copy_fixture("pytree_plain_zarr2", folder)
    chunk = next(copy.glob("*/0.0"))
    os.truncate(chunk, chunk.stat().st_size - 3)
    return copy


def text_file(folder):
    (folder / "notes").write_text("not a checkpoint")
    return folder / "notes"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda folder: folder / "nope", "no such file"),
        (text_file, "unknown format"),
        (lfs_pointer, "Git LFS pointer"),
        (lambda _: ORBAX / "unfinished/2.orbax-checkpoint-tmp", "unfinished"),
        (short_file, "cut short"),
        (short_chunk, "cut short"),
        (lost_chunk, "chunk 0.0 is missing"),
        (lost_shard, "shard is missing"),
    ],
)
def test_bad_input_has_its_own_message(ptree, tmp_path, make, words):
    (tmp_path / "in").mkdir()
    source = make(tmp_path / "in")
    error = ptree("convert", source, "out", status=2).err
    assert words in error and str(source) in error and os.listdir() == ["in"]


@pytest.mark.parametrize("name", ["out.pkl", "out.onnx"])
def test_suffixes_that_are_not_written(ptree, name):
    assert "does not write" in ptree("convert", ORBAX / "standard", name, status=2).err


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "ptreecli", *map(str, arguments)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}


def test_only_what_is_needed_is_imported():
    assert not imported_by("--help") & {"numpy", "rich"}
    for name in ("a.zarr", "a.safetensors"):
        assert "numpy" not in imported_by(
            "inspect", saved(name, {"w": normal(2), "n": np.int32(1)})
        )
    modules = imported_by("convert", ORBAX / "prng_keys", "out", "--to", "orbax")
    assert "tensorstore" in modules and not modules & {"jax", "orbax", "flax"}


def test_a_closed_pipe_is_no_error_message():
    saved("a", {str(n): n for n in range(9000)})
    line = f"{sys.executable} -m ptreecli inspect a --flat | head -n 1"
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["0", "0"], "")


def test_a_ckpt_output_is_told_which_format_it_needs(ptree, tmp_path):
    source = saved(tmp_path / "a.zarr", {"w": np.ones(2)})
    assert "--to torch" in ptree("convert", source, tmp_path / "last.ckpt", status=2).err
