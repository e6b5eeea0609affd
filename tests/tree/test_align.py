import functools
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st
from safetensors.numpy import save_file

import ptreecli as pt
from ptreecli.errors import UsageError
from ptreecli.tree.align import align, compare
from ptreecli.tree.layers import fold
from ptreecli.tree.nodes import Names, Noted, Record
from ptreecli.tree.patterns import find
from ptreecli.walks import Case, Int, Path
from tests.support import assert_same
from tests.tree.models import a


def differences(rows):
    return [(n, str(d.path), d.change) for row in rows for n in (1, 2) for d in row.differences(n)]


def test_any_number_of_trees_line_up():
    rows = list(align({"h": [1, 2]}, Names(h=Names({"0": 3})), Record(h=(4, 5), x=6)))
    assert [(str(row.path), row.nodes) for row in rows if row.is_leaves] == [("h.0", [1, 3, 4])]
    assert differences(rows) == [(1, "h.1", "removed"), (2, "x", "added")]


def test_trees_are_compared_below_a_node_that_one_of_them_lacks():
    assert differences(align({"e": [None]}, Names(), {"e": [1]})) == [(2, "e.0", "structure")]


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_numbered_dict_loads_into_any_sequence(kind, tmp_path):
    pt.save(tmp_path / "c.zarr", {0: a, 1: a + 1})
    loaded = pt.load(tmp_path / "c.zarr", like=kind([a, a]))
    assert type(loaded) is kind and (loaded[1] == a + 1).all()


@pytest.mark.parametrize(
    ("paths", "labels"),
    [
        ("h.0.w h.1.w h.2.w h.7.w h.0.b", ["h.{0..2,7}.w", "h.0.b"]),
        ("h.0.e.0 h.0.e.1 h.1.e.0 h.1.e.1 h.2.e.0", ["h.{0..1}.e.{0..1}", "h.2.e.0"]),
        ("Dense_0_0 Dense_0_1 l_01 l_02", ["Dense_0_{0..1}", "l_0{1..2}"]),
        ('"h.0.w" "h.1.w" ""', ['"h."{0..1}".w"', '""']),
    ],
)
def test_layers_fold(paths, labels):
    assert [each.label for each in fold((Path.parse(p), 0, p) for p in paths.split())] == labels


def test_a_checkpoint_can_be_asked_for_its_paths(tmp_path):
    pt.save(tmp_path / "c.zarr", {"enc": {"w": a}, "none": None, "l.r": [1]})
    checkpoint = pt.open(tmp_path / "c.zarr")
    assert list(checkpoint) == ["enc", '"l.r"', "none"]
    assert all(path in checkpoint for path in [*checkpoint, "enc.w", ("l.r", 0)])
    assert "dec" not in checkpoint and "enc.w.x" not in checkpoint


def test_jax_looks_into_stored_trees(tmp_path):
    pt.save(tmp_path / "m.safetensors", {"w": a})
    assert len(jax.tree.leaves(pt.open(tmp_path / "m.safetensors").tree)) == 1
    tree = Record(q=Noted([Case("t")], Names(b=2, w=1)), heads=Noted([Int(8)]), a=3)
    assert jax.tree.leaves(tree) == [2, 1, 3]
    assert repr(jax.tree.map(lambda x: x, tree)) == repr(tree)


def test_modules_import_by_name_and_jax_may_be_imported_after_opening(tmp_path):
    save_file({"enc.w": a, "enc.b": np.zeros(3)}, tmp_path / "m.safetensors")
    program = """if True:
        import sys
        import ptreecli.edits
        from ptreecli.walks import field
        tree = ptreecli.open(sys.argv[1]).tree
        assert "jax" not in sys.modules
        import jax
        assert [leaf.shape for leaf in jax.tree.leaves(tree)] == [(3,), (2, 3)]
    """
    subprocess.run([sys.executable, "-c", program, tmp_path / "m.safetensors"], check=True)


keys = st.sampled_from(
    ["h", "0", "1", "2", "12", "l_0", "l_01", "l_02", "a.1", "a.2", "{1}", "1 2"]
)


@given(st.sets(st.tuples(keys, keys), min_size=1))
def test_a_folded_label_is_a_pattern_for_just_its_members(paths):
    tree = {a: {b: 0 for first, b in paths if first == a} for a, _ in paths}
    for each in fold((Path.of(path), None, path) for path in paths):
        assert sorted(m.path.keys for m in find(tree, each.label)) == sorted(each.members)


def test_ranges_take_whole_numbers():
    tree = {f"layer_{n}": n for n in range(13)}
    assert [m.node for m in find(tree, "*{1..2,11}")] == [1, 2, 11]
    assert [m.node for m in find(tree, "layer_1{0..1}")] == [10, 11]
    for pattern in ("layer_{5..2}", "layer_{0..999999999999}", "layer_{1..}"):
        with pytest.raises(UsageError):
            find(tree, pattern)


def test_one_range_fills_another():
    kept = pt.edits.drop({"h": {n: n for n in range(6)}}, "h.{2..3}")
    assert pt.edits.rename(kept, "h.{4..5}", "h.{2..3}") == {"h": {0: 0, 1: 1, 2: 4, 3: 5}}
    with pytest.raises(UsageError, match="shorter"):
        pt.edits.rename(kept, "h.{0,1,4}", "x.{0..1}")


def test_a_dotted_key_meets_the_nested_names_that_it_spells(ptree, tmp_path):
    flat = {"model.h.0.w": a, "model.h.1.w": a + 1, "model.norm": a + 2, "head": a + 3}
    save_file(flat, file := tmp_path / "m.safetensors")
    save_file({"model.h.1.w": a + 9, "lm.bias": a}, patch := tmp_path / "patch.safetensors")
    pt.save(dotted := tmp_path / "d.zarr", flat)
    for pair in ((file, dotted), (dotted, file)):
        assert "4 leaves" in ptree("diff", *pair).out
        ptree("merge", *pair, "-o", tmp_path / "no", status=1)
        ptree("merge", *pair, "--average", "-f", "-o", tmp_path / "mean.zarr")
        ptree("diff", tmp_path / "mean.zarr", file)
    ptree("merge", dotted, patch, "--overwrite", "-o", tmp_path / "merged.zarr")
    assert_same(pt.load(tmp_path / "merged.zarr"), flat | {"model.h.1.w": a + 9, "lm.bias": a})
    assert_same(pt.load(file, like=dict.fromkeys(flat, a)), flat)


@given(st.sets(st.tuples(*[st.sampled_from("ab0")] * 3), min_size=1), st.integers(0, 3))
def test_trees_are_equal_wherever_their_names_are_split(paths, cuts):
    def tree(cuts):
        root = {}
        for x, y, z in paths:
            *parents, last = f"{x}{'./'[cuts & 1]}{y}{'./'[cuts >> 1]}{z}".split("/")
            functools.reduce(lambda n, k: n.setdefault(k, {}), parents, root)[last] = x + y + z
        return root

    for other in range(4):
        pairs, differences = compare(tree(cuts), tree(other))
        assert not differences and len(pairs) == len(paths) and all(x == y for _, x, y in pairs)
