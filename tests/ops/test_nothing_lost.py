"""Whatever lies in a checkpoint's folder is carried along or named, and never destroyed."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given, settings, strategies as st

import ptreecli as pt
from tests.support import FIXTURES, ORBAX, assert_same, normal, saved

TREE = {"layer": {"w": normal((4, 3)), "b": normal((3,))}}
KINDS = ["zarr", "ocdbt", "orbax", "safetensors", "items", "foreign", "torch", "dcp"]
OUTPUTS = ["zarr", "ocdbt", "orbax", "safetensors", "npz"]
CONTENT = b"planted by the user"


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for format in KINDS[:4]:
        pt.save(folder / format, TREE, format=format)
    shutil.copytree(ORBAX / "composite", folder / "items")
    shutil.copytree(FIXTURES / "torch/dcp", folder / "dcp")
    zarr.open_group(folder / "foreign").create_array("layer/w", data=normal((4, 3)))
    (folder / "torch").mkdir()
    torch.save({"layer.w": torch.ones(3)}, folder / "torch/pytorch_model.bin")
    saved(folder / "other.zarr", {"another": np.ones(2, np.float32)})
    return folder


def plant(kind, place, outside):
    """Returns a function that tells whether it is still there, whole."""
    outside.mkdir()
    (outside / "kept").write_bytes(CONTENT)
    if kind == "file":
        place.write_bytes(CONTENT)
        return lambda: place.read_bytes() == CONTENT
    if kind == "empty folder":
        place.mkdir()
        return place.is_dir
    if kind in ("folder", "item"):
        (place / "deep").mkdir(parents=True)
        (place / "deep/kept").write_bytes(CONTENT)
        if kind == "item" and (file := place.parent / "_CHECKPOINT_METADATA").exists():
            step = json.loads(file.read_text())
            if isinstance(step["item_handlers"], dict):
                step["item_handlers"][place.name] = "their.Handler"
                file.write_text(json.dumps(step))
                return None  # It is part of the checkpoint now, and so is replaced with it.
        return lambda: (place / "deep/kept").read_bytes() == CONTENT
    target = {"link": outside / "kept", "folder link": outside, "broken link": outside / "no"}[kind]
    place.symlink_to(target)
    return lambda: os.readlink(place) == str(target) and (outside / "kept").read_bytes() == CONTENT


def is_carried(output, key):
    if (output / key).is_file() or (output / key / "deep/kept").is_file():
        return any(p.is_file() and p.read_bytes() == CONTENT for p in output.rglob("*"))
    held = pt.open(output).contents.files
    return any(held[name].read() == CONTENT for name in (key, f"{key}/deep/kept") if name in held)


@pytest.mark.filterwarnings("ignore::ptreecli.errors.PtreeWarning")
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=20)
@given(
    thing=st.sampled_from(
        ["file", "folder", "empty folder", "item", "link", "folder link", "broken link"]
    ),
    name=st.sampled_from(["notes.txt", "extra", ".hidden", "eval.json", "ü x"]),
    to=st.sampled_from(OUTPUTS),
    data=st.data(),
)
def test_a_planted_thing_is_carried_or_named_and_never_destroyed(
    ptree, samples, kind, thing, name, to, data
):
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        source = Path(shutil.copytree(samples / kind, work / "source"))
        folders = [source, *sorted(path for path in source.rglob("*") if path.is_dir())]
        place = (source if thing == "item" else data.draw(st.sampled_from(folders))) / name
        is_whole, key = plant(thing, place, work / "outside"), str(place.relative_to(source))
        unread = [
            p.quoted() for p, x in pt.open(source).leaves() if getattr(x, "holds_arrays", False)
        ]
        options = ("--to", to, "--json", *[f"--drop={path}" for path in unread])
        commands = {
            "converted": ("convert", source),
            "merged": ("merge", source, samples / "other.zarr", "-o"),
        }
        for output, command in commands.items():
            done = ptree(*command, work / output, *options, status=None)
            if done.status:
                assert "cannot hold" in done.err and not (work / output).exists()
                continue
            named = [each["name"].removeprefix(f"{source}/") for each in done.json["left_out"]]
            is_named = any(f"{key}/".startswith(f"{each}/") and each in done.err for each in named)
            assert is_named or is_carried(work / output, key)
        ptree("convert", samples / "other.zarr", source, "--to", to, "--force", status=None)
        assert is_whole is None or is_whole()


def test_recipes_chain_and_reverse_in_the_opposite_order(ptree, samples, tmp_path):
    (a := tmp_path / "a.toml").write_text('[[step]]\nrename = "layer"\nto = "x"')
    (b := tmp_path / "b.toml").write_text('[[step]]\nrename = "x"\nto = "y"')
    recipes = ("--recipe", a, "--recipe", b)
    ptree("convert", samples / "zarr", tmp_path / "y", *recipes)
    assert_same(pt.load(tmp_path / "y"), {"y": TREE["layer"]})
    ptree("convert", tmp_path / "y", tmp_path / "back", *recipes, "--reverse")
    assert_same(pt.load(tmp_path / "back"), TREE)


@pytest.mark.parametrize(
    "twice",
    [("--subtree=layer", "--subtree", "w"), ("--to=zarr", "--to=npz"), ("--step=1", "--step=2")],
)
def test_no_repeated_option_is_dropped_in_silence(ptree, samples, tmp_path, twice):
    assert "given twice" in ptree("convert", samples / "zarr", tmp_path / "x", *twice, status=2).err


def test_a_harmless_repeat_is_no_error(ptree, samples, tmp_path):
    done = ptree(
        "convert", samples / "zarr", tmp_path / "x", "--to=zarr", "--to=zarr", "-j1", "-j2"
    )
    assert done.err.count("given twice") == 1


def test_validate_says_when_a_lock_file_does_not_cover_the_config(ptree, tmp_path):
    model, lock = FIXTURES / "field/cast_config_dtype/model", tmp_path / "lock.json"
    document = ptree("inspect", model, "--json", "--digest").json
    for is_covered in True, False:
        lock.write_text(json.dumps(document if is_covered else document | {"files": {}}))
        said = ptree("validate", model, "--against", lock).out
        assert ("the files beside the tree are not" not in said) == is_covered


def test_dequantising_names_the_settings_that_it_takes_away(ptree, tmp_path):
    model = shutil.copytree(FIXTURES / "field/cast_config_dtype/model", tmp_path / "model")
    (model / "hf_quant_config.json").write_text("{}")
    done = ptree("convert", model, tmp_path / "out", "--dequantize", "--json")
    assert [each["name"] for each in done.json["left_out"]] == ["hf_quant_config.json"]
