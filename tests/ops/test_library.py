"""`open`, `load`, `save` and `merge`, as a program uses them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import ptreecli as pt
from ptreecli.errors import MismatchError, UsageError
from tests.support import assert_same, normal, saved
from tests.training import assert_same_state, save_orbax, train_state

walks = pt.walks
FORMATS = ["zarr", "ocdbt", "orbax", "safetensors", "npz"]


@dataclass
class Dense:
    w: Any


@dataclass
class Quantised:
    blocks: Any
    scales: Any


def weight(c, x):
    if isinstance(x, Dense):
        walks.case(c, "float")
        return Dense(walks.leaf(c, x.w))
    walks.case(c, "quantised")
    blocks = walks.field(c, "blocks", walks.tensor, x.blocks)
    return Quantised(blocks, walks.field(c, "scales", walks.tensor, x.scales))


def model(c, x):
    return {"layers": walks.field(c, "layers", walks.sequence(weight), x["layers"])}


def dense(shape=(2, 3), dtype=np.float32):
    return Dense(normal(shape).astype(dtype))


def quantised():
    return Quantised(np.arange(6, dtype=np.uint8), normal(2))


@pytest.mark.parametrize("format", FORMATS)
def test_a_train_state_needs_no_walk(tmp_path, format):
    state = train_state(1, step=7)
    loaded = pt.load(saved(tmp_path / "out", state, format=format), like=train_state(2))
    assert_same_state(loaded, state)
    assert loaded.apply_gradients(grads=loaded.params).step == 8


def test_a_train_state_that_orbax_saved(tmp_path):
    state = train_state(1, step=7)
    assert_same_state(pt.load(save_orbax(tmp_path / "in", state), like=train_state(2)), state)


@pytest.mark.parametrize("format", ["zarr", "ocdbt", "safetensors"])
@pytest.mark.parametrize(
    ("layers", "path", "sides"),
    [
        ([quantised(), quantised()], "layers.0", ("quantised", "float")),
        ([dense()], "layers", ("1", "2")),
        ([dense((3, 2)), quantised()], "layers.0", ("[3, 2]", "[2, 3]")),
        ([dense(dtype=np.float64), quantised()], "layers.0", ("64", "32")),
    ],
)
def test_another_template_names_the_path_and_both_sides(tmp_path, format, layers, path, sides):
    file = saved(tmp_path / "out", {"layers": [dense(), quantised()]}, walk=model, format=format)
    with pytest.raises(MismatchError) as raised:
        pt.load(file, like={"layers": layers}, walk=model)
    assert str(raised.value.path) == path
    assert all(side in raised.value.message for side in sides)


def test_a_cast_spares_what_the_walk_fixed(ptree, tmp_path):
    source = saved(tmp_path / "in", {"layers": [dense(), quantised()]}, walk=model)
    result = ptree("convert", source, tmp_path / "out", "--cast", "f16")
    assert "spared 1 fixed array: layers.1.scales" in result.err
    like = {"layers": [dense(dtype=np.float16), quantised()]}
    first, second = pt.load(tmp_path / "out", like=like, walk=model)["layers"]
    assert_same([first.w, second.scales], [like["layers"][0].w, like["layers"][1].scales])


@pytest.mark.parametrize(
    "index",
    [..., 3, -1, np.s_[:2], np.s_[::-2, 1:], np.s_[1, 2, 3], np.s_[None, ..., 0], np.s_[5:2]],
)
def test_a_lazy_array_indexes_as_numpy_does(tmp_path, index):
    array = normal((7, 5, 4))
    with pt.open(saved(tmp_path / "out", {"a": {"w": array}})) as checkpoint:
        assert_same(checkpoint["a.w"][index], array[index])
        assert checkpoint["a", "w"].dtype == np.float32


def test_lazy_trees_merge_and_save(tmp_path):
    base = pt.open(saved(tmp_path / "base", {"w": normal(3), "step": 1})).tree
    merged = pt.merge(base, {"step": 7, "b": normal(2)}, overwrite=True)
    assert_same(
        pt.load(saved(tmp_path / "out", merged)), {"w": normal(3), "step": 7, "b": normal(2)}
    )
    with pytest.raises(UsageError, match="input"):
        pt.save(tmp_path / "base", merged, force=True)
