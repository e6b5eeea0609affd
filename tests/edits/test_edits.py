"""The edits as library functions, against numpy."""

import math
import tempfile
from collections import Counter
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli import edits
from ptreecli.errors import UsageError
from ptreecli.lazy import codecs
from ptreecli.lazy.memory import HeldArray
from tests.support import assert_same, normal, random_array, saved


def numbered(*shape):
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def layers(numbers):
    return {"layers": {str(n): {"w": np.full((2, 3), n), "b": np.full(3, n)} for n in numbers}}


def test_stripping_a_prefix_leaves_longer_names_alone():
    w = numbered(2)
    tree = edits.rename({"model": {"smp_model": {"w": w}}}, "model", "")
    assert tree.keys() == {"smp_model"} and tree["smp_model"]["w"] is w


def test_a_rename_onto_a_leaf_is_refused():
    with pytest.raises(UsageError, match=r"a and _orig_mod\.a would both end up here"):
        edits.rename({"_orig_mod": {"a": numbered(2)}, "a": numbered(2)}, "_orig_mod", "")


def test_layers_stack_in_numeric_order_and_come_apart_again():
    tree = layers(sorted(range(12), key=str))
    stacked = edits.stack(tree, "layers.{i}", "layers", axis=1)
    assert stacked["layers"]["w"].shape == (2, 12, 3)
    assert stacked["layers"]["w"][1, :, 2].tolist() == list(range(12))
    assert_same(edits.unstack(stacked, "layers", "layers.{i}", axis=1), tree)


def test_reshape_transpose_reshape():
    tree = edits.transpose(edits.reshape({"x": numbered(8)}, "x", [4, 2]), "x")
    assert edits.reshape(tree, "x", [-1])["x"].tolist() == [0, 2, 4, 6, 1, 3, 5, 7]


def test_a_stack_keeps_the_layers_containers_and_joins_their_siblings():
    layer = lambda n: {"pair": (np.full(2, n), None), "act": "gelu"}  # noqa: E731
    tree = {"net": {"h_3": layer(3), "h_4": layer(4), "h_out": 1, "h": {"scale": 2.0}}}
    wanted = {"scale": 2.0, "pair": (np.array([[3, 3], [4, 4]]), None), "act": "gelu"}
    stacked = edits.stack(tree, "net.h_{i}", "net.h", start=3)
    assert_same(stacked, {"net": {"h_out": 1, "h": wanted}})


def test_towers_may_differ_in_depth():
    tree = {"enc": layers(range(3)), "dec": layers(range(2))}
    stacked = edits.stack(tree, "*.layers.{i}", "*.layers")
    assert [len(stacked[side]["layers"]["w"]) for side in tree] == [3, 2]


def test_the_root_may_be_an_array():
    array = numbered(2, 3)
    assert_same(edits.stack(list(array), "{i}", ""), array)
    assert_same(edits.unstack(array, "", "{i}"), {"0": array[0], "1": array[1]})
    assert_same(edits.transpose(array, ""), array.T)


def test_subtrees_are_fused_and_split():
    dense = {
        name: {"kernel": normal((4, n), n), "bias": normal(n)} for name, n in [("q", 6), ("k", 2)]
    }
    fused = edits.concat({"a": dense}, ["*.q", "*.k"], "*.qk", axis=-1)
    assert_same(fused["a"]["qk"]["kernel"], np.hstack([dense["q"]["kernel"], dense["k"]["kernel"]]))
    assert_same(edits.split(fused, "*.qk", ["*.q", "*.k"], axis=-1, sizes=[-1, 2]), {"a": dense})


def test_results_for_trees_in_memory_are_what_jax_takes():
    tree = {"w": jax.numpy.ones((2, 3)), "key": jax.random.key(0), "step": np.int32(7)}
    edited = edits.cast(edits.transpose(edits.rename(tree, "w", "a.b.w"), "a"), "bf16")
    assert len(jax.tree.leaves(edited)) == 3 and edited["key"] is tree["key"]
    assert_same(edited["a"]["b"]["w"], np.ones((3, 2), ml_dtypes.bfloat16))
    assert_same(edits.set(edited, "step", 0)["step"], np.int32(0))
    assert edits.set(edited, "note", "7:i32")["note"] == "7:i32"
    assert_same(edits.set(edited, "step", pt.Const.int("u8", 3))["step"], np.uint8(3))


def test_lazy_leaves_stay_lazy_and_moved_ones_stay_the_same_objects(tmp_path):
    tree = pt.open(saved(tmp_path / "in", {"a": numbered(2, 3), "b": numbered(4), "c": 1})).tree
    edited = edits.drop(edits.transpose(edits.rename(tree, "b", "x.y"), "a"), ["c"])
    assert isinstance(edited["a"], pt.ArrayLeaf) and edited["x"]["y"] is tree["b"]
    assert edits.select(edited, "x").keys() == {"x"}


def test_a_tie_follows_its_partner_and_ends_with_it():
    embed = HeldArray(numbered(2, 3))
    tree = {"embed": embed, "head": embed.annotated(tie="embed")}
    assert edits.rename(tree, "embed", "a.b")["head"].facts.notes == {"tie": "a.b"}
    assert edits.rename(tree, "head", "out")["out"] is tree["head"]
    assert edits.transpose(tree, "embed")["head"].facts.notes == {}
    assert edits.transpose(tree, "head")["head"].facts.notes == {}
    assert edits.drop(tree, "embed")["head"].facts.notes == {}


def without(tree, number, name):
    del tree["layers"][number][name]
    return tree


A, B = numbered(2, 3), numbered(4)
QK = {"0": {"q": A, "k": A}, "1": {"q": A}}
STACK = "layers.{i}", "layers"


@pytest.mark.parametrize(
    ("edit", "arguments", "message"),
    [
        (edits.stack, (layers([0, 1, 3]), *STACK), "layers.2: is missing, which leaves a gap"),
        (edits.stack, (layers([1, 2]), *STACK), "layers.0: is missing.*start = 1"),
        (edits.stack, (without(layers([0, 1]), "1", "b"), *STACK), "layers.1.b: is missing"),
        (edits.stack, (without(layers([0, 1]), "0", "b"), *STACK), "layers.0.b: is missing"),
        (
            edits.stack,
            (without(layers([0, 1]), "1", "b"), "layers.{i}.*", "layers.*"),
            "layers.1.b: is missing",
        ),
        (edits.stack, ({"layers": [A, B]}, *STACK), r"layers.1: is i32\[4\], but layers.0 is"),
        (edits.stack, ({"layers": [A, A * 1.0]}, *STACK), r"layers.1: is f64"),
        (edits.stack, ({"layers": [[A, 1], [A, 2]]}, *STACK), "layers.1.1: is int 2"),
        (edits.stack, ({"layers": {"0": A, "00": A}}, *STACK), "the same number as layers.0"),
        (edits.stack, ({"layers": {"w": A}}, *STACK), "matches no number"),
        (edits.stack, (layers([0]), "layers.*", "layers"), "one capture more"),
        (edits.stack, ({"l": [A], "x": B}, "l.{i}", "x"), "x: the path already holds"),
        (
            edits.unstack,
            ({"l": {"a": A, "b": B}}, "l", "l.{i}"),
            "l.b: has 4 layers, but l.a has 2",
        ),
        (edits.unstack, ({"l": A[:0]}, "l", "l.{i}"), "l: .* has no layers"),
        (edits.unstack, ({"l": A[0, 0]}, "l", "l.{i}"), "l: axis 0 is out of range"),
        (edits.concat, (QK, ["*.q", "*.k"], "*.qk"), "1.k: is missing, although there is 1.q"),
        (edits.concat, ({"q": A, "k": A.T}, ["q", "k"], "qk"), r"k: is i32\[3, 2\], but q"),
        (edits.concat, (QK, ["*.q", "0.k"], "qk"), "the same captures"),
        (edits.split, ({"w": A}, "w", ["a", "b", "c"]), "w: .* cannot be cut into 3 equal"),
        (edits.split, ({"w": A}, "w", ["a", "a"]), "a: the path already holds"),
        (edits.reshape, ({"w": A}, "w", [4, -1]), r"w: i32\[2, 3\] does not fit"),
        (edits.reshape, ({"w": A}, "w", [-1, -1]), "does not fit"),
        (edits.reshape, ({"w": A}, "w", [-2, -3]), "does not fit"),
        (edits.transpose, ({"w": A, "b": B}, "*"), r"b: i32\[4\] is not a matrix"),
        (edits.transpose, ({"w": A}, "w", [0, 0]), "w: .* is not an order of the axes"),
        (edits.transpose, ({"w": A, "n": 1}, "n"), "matches no array"),
        (edits.transpose, ({"weight": A}, "wieght"), "nothing matches.*Did you mean weight"),
    ],
)
def test_bad_edits_name_the_leaf(edit, arguments, message):
    with pytest.raises(UsageError, match=message):
        edit(*arguments)


def random_edit(data, tree, arrays, new):
    """Make one edit of the lazy `tree`, and the same with numpy, in place, of `arrays`."""
    name = data.draw(st.sampled_from(sorted(arrays)))
    array = arrays.pop(name)
    kinds = ["transpose", "reshape", "cast", "rename", "stack"]
    kind = data.draw(st.sampled_from(kinds + ["split", "concat", "unstack"] * bool(array.ndim)))
    if kind == "transpose":
        axes = data.draw(st.permutations(range(array.ndim)))
        arrays[name] = array.transpose(axes)
        return edits.transpose(tree, name, axes)
    if kind == "reshape":
        shape = []
        for _ in range(data.draw(st.integers(0, 3)) if array.size else 0):
            left = array.size // math.prod(shape)
            shape.append(data.draw(st.sampled_from([n for n in range(1, 13) if not left % n])))
        shape = data.draw(st.permutations([*shape, -1]))
        arrays[name] = array.reshape(shape)
        return edits.reshape(tree, name, shape)
    if kind == "cast":
        dtype = data.draw(st.sampled_from(["int16", "float32", "float64"]))
        arrays[name] = array.astype(dtype)
        return edits.cast(tree, dtype, name)
    if kind == "rename":
        arrays[new] = array
        return edits.rename(tree, name, new)
    rank = array.ndim + (kind == "stack")
    axis = data.draw(st.integers(-rank, rank - 1))
    if kind == "split" or (kind == "unstack" and not array.shape[axis]):
        cut = data.draw(st.integers(0, array.shape[axis]))
        arrays[f"{new}_0"], arrays[f"{new}_1"] = np.split(array, [cut], axis)
        return edits.split(tree, name, [f"{new}_0", f"{new}_1"], axis=axis, sizes=[cut, -1])
    if kind == "unstack":
        arrays |= {f"{new}_{n}": layer for n, layer in enumerate(np.moveaxis(array, axis, 0))}
        return edits.unstack(tree, name, new + "_{i}", axis=axis)
    alike = [n for n, a in arrays.items() if (a.shape, a.dtype) == (array.shape, array.dtype)]
    parts = [array, *[arrays.pop(n) for n in alike]]
    names = [f"part_{n}" for n in range(len(parts))]
    for old, part in zip([name, *alike], names, strict=True):
        tree = edits.rename(tree, old, part)
    if kind == "stack" or not alike:
        arrays[new] = np.stack(parts, axis)
        return edits.stack(tree, "part_{i}", new, axis=axis)
    arrays[new] = np.concatenate(parts, axis)
    return edits.concat(tree, names, new, axis=axis)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The same arrays as plain bytes, as small checksummed chunks, and as Orbax's zstd chunks."""
    folder, base = tmp_path_factory.mktemp("sources"), numbered(4, 6, 5)
    arrays = {"a": base, "b": base + 200, "c": base + 400, "d": numbered(12, 9) + 600}
    safetensors.numpy.save_file(arrays, folder / "raw.safetensors")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", arrays)
    pt.save(folder / "native", arrays)
    return arrays, [pt.open(folder / name).tree for name in ("raw.safetensors", "orbax", "native")]


@given(st.data())
def test_chains_of_edits_equal_numpys_under_a_tiny_budget(sources, data):
    arrays, tree = dict(sources[0]), data.draw(st.sampled_from(sources[1]))
    for number in range(data.draw(st.integers(1, 8))):
        tree = random_edit(data, tree, arrays, f"n{number}")
    format = data.draw(st.sampled_from(["safetensors", "zarr"]))
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, f"out.{format}")
        pt.save(out, tree, max_memory=data.draw(st.sampled_from([256, 1024, 4096])))
        assert_same(pt.load(out) if format == "zarr" else safetensors.numpy.load_file(out), arrays)


@pytest.mark.parametrize("format", ["zarr", "orbax", "safetensors"])
def test_unstacking_one_large_zstd_chunk_decodes_it_once(tmp_path, monkeypatch, format):
    array = random_array((12, 128, 128))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "in", {"w": array})
    decoded, start = Counter(), codecs.Decoder.__init__

    def counting(self, chunk, reader):
        decoded[chunk.size] += 1
        start(self, chunk, reader)

    monkeypatch.setattr(codecs.Decoder, "__init__", counting)
    tree = edits.unstack(pt.open(tmp_path / "in").tree, "w", "w.{i}")
    pt.save(tmp_path / "out", tree, format=format, max_memory="1MiB")
    assert decoded[array.nbytes] == 1
    assert_same(pt.load(tmp_path / "out"), {"w": {str(n): array[n] for n in range(12)}})
