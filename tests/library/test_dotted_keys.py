"""A state dict that was saved as it is takes the same patterns as one in a model's file."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import ptreecli as pt
from tests.support import assert_same, normal

NAMES = [
    "model.embed_tokens.weight",
    *[f"model.layers.{n}.{part}.weight" for n in range(3) for part in ("mlp.up_proj", "norm")],
]
STATE_DICT = {name: normal((4, 6), seed) for seed, name in enumerate(NAMES)}
LLAMA = Path(__file__).parents[2] / "docs/llama.toml"


@pytest.fixture
def run(tmp_path):
    with pt.Run(tmp_path / "run") as run:
        for step in (1, 2):
            run.save(step, {"net": {name: x * step for name, x in STATE_DICT.items()}, "n": step})
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("options", "keeps_keys"),
    [
        (["--select", "model.layers.1"], True),
        (["--drop", "model.layers.{1..2}", "--drop", "**.norm"], True),
        (["--cast", "**.mlp=f16", "--pad", "**.embed_tokens=8"], True),
        (["--rename", "model.layers.{i}=h.{i}"], False),
        (["--recipe", LLAMA], False),
    ],
)
def test_patterns_lead_into_dotted_keys(ptree, run, tmp_path, options, keeps_keys):
    ours, file, theirs = (tmp_path / name for name in ("a.zarr", "b.safetensors", "c.zarr"))
    save_file({name: x * 2 for name, x in STATE_DICT.items()}, file)
    ptree("convert", run, ours, "--subtree", "net", *options)
    ptree("convert", file, theirs, *options)
    ptree("diff", ours, theirs)
    assert all(key in NAMES for key in pt.load(ours)) == keeps_keys


def test_a_pattern_that_matches_whole_keys_is_not_split():
    tree = {"a.w": np.ones(2), "b": {"w": np.ones(2)}}
    assert_same(pt.edits.drop(tree, "*.w"), {"a.w": np.ones(2)})


def test_the_library_edits_a_state_dict_and_keeps_its_keys():
    edited = pt.edits.transpose(STATE_DICT, "**.up_proj.weight")
    assert_same(edited, {name: x.T if "up_proj" in name else x for name, x in STATE_DICT.items()})


def test_a_near_miss_is_suggested_by_its_parts(ptree, run, tmp_path):
    said = ptree("convert", run, tmp_path / "out", "--drop", "net.model.layer", status=2).err
    assert "Did you mean net.model.layers" in said


def test_log_has_a_row_for_each_layer(ptree, run):
    rows = [line.split()[0] for line in ptree("log", run).out.splitlines() if line[:4] == "net."]
    assert rows == ["net.model.embed_tokens", *[f"net.model.layers.{n}" for n in range(3)]]
