"""Checkpoints that a release wrote open whole in every later one. Never rewrite these files.

A new format version adds a folder: `python -m tests.test_golden tests/fixtures/golden/vN`.
"""

import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ptreecli as pt
from ptreecli import walks
from ptreecli.formats.common.manifest import VERSION
from ptreecli.formats.companions import Companion
from ptreecli.formats.contents import Contents
from ptreecli.ops.write.write import Output, write
from tests.support import FIXTURES, assert_same

GOLDEN = FIXTURES / "golden"
METADATA = {"run": "golden", "lr": 0.1}
NAMES = ["plain.zarr", "zstd.zarr", "plain.ocdbt", "tree.safetensors", "tree.npz"]
FILES = {"config.json": (b"{}", "model"), "rng/state/key": (b"\0\xff", "orbax")}


def tree():
    ramp = np.arange(35 * 9, dtype=np.float32).reshape(35, 9)
    return {
        "layers": [
            {"w": ramp, "b": None},
            {"w": (ramp / 4).astype(ml_dtypes.bfloat16), "b": ramp[0]},
        ],
        "frozen": ramp[:2] - 7,
        "shapes": (np.array(3, np.int32), np.zeros((0, 2), np.float16)),
        "keys": {"a/b": ramp[1], "__x": ramp[2], "K": ramp[3], "k": ramp[4], 5: ramp[5]},
        "scalars": [True, 2**70, -0.0, float("nan"), 1j, "é", b"\0\xff"],
        "empty": [{}, [], ()],
    }


def walk(c, x):
    walks.case(c, "golden")
    return {k: walks.field(c, k, walks.tensor if k == "frozen" else walks.auto, x[k]) for k in x}


# Only the native format has later versions.
@pytest.mark.parametrize(
    ("version", "name"),
    [(1, name) for name in NAMES]
    + [(n, name) for n in range(2, VERSION + 1) for name in NAMES[:3]],
)
def test_it_opens_whole(ptree, version, name):
    path = GOLDEN / f"v{version}" / name
    assert_same(pt.load(path), tree())
    assert_same(pt.load(path, like=tree(), walk=walk), tree())
    assert pt.open(path).metadata == METADATA
    visits = [line.split() for line in ptree("inspect", path, "--walk").out.splitlines()]
    assert visits[0] == ["<root>", "Case('golden')"]
    assert ["frozen", "fixed"] in [visit[:2] for visit in visits]
    assert ptree("validate", path, "--strict", "--json").json["findings"] == []


@pytest.mark.parametrize("name", NAMES[:3])
def test_version_2_has_companions_and_attributes(name):
    checkpoint = pt.open(GOLDEN / "v2" / name)
    files = {name: (file.read(), file.home) for name, file in checkpoint.contents.files.items()}
    assert files == FILES and checkpoint.contents.attributes == {("keys",): {"unit": "m"}}


if __name__ == "__main__":
    from ptreecli.cli.main import main

    folder = Path(sys.argv[1])
    files = {name: Companion.of_bytes(*file) for name, file in FILES.items()}
    contents = Contents(None, METADATA, files=files, attributes={("keys",): {"unit": "m"}})
    pt.save(folder / "tree", tree(), walk=walk)
    for name in ("plain.zarr", "plain.ocdbt"):
        write(contents.replace(tree=pt.open(folder / "tree").tree), folder / name, Output())
    shutil.rmtree(folder / "tree")
    paths = [str(folder / name) for name in ("plain.zarr", "zstd.zarr")]
    main(["convert", *paths, "--compress=zstd", "--chunk-size=400"])
