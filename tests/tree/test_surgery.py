import pytest

from ptreecli.editing.like import adopt
from ptreecli.errors import MismatchError, UsageError
from ptreecli.tree.align import compare
from ptreecli.tree.merge import merge
from ptreecli.tree.nodes import Names, Noted, Record
from ptreecli.tree.stored import from_names
from ptreecli.tree.surgery import drop, graft_all, remove, rename, select, subtree
from ptreecli.walks import Case, Int, Path, Present
from tests.tree.models import a, exact, u8


def tagged(tag, value):
    return Noted([Case(tag)], value)


TREE = Record(h=[{"w": 1, "b": 2}, {"w": 3, "b": 4}], q=tagged("t", Record(w=5, s=6)), e=())


def test_subtree():
    assert subtree(TREE, "h.1.w") == subtree({"0": 3}, "0") == subtree({0: 1, "0": 3}, '"0"') == 3
    assert subtree(TREE, "q") is TREE["q"] and subtree(TREE, ("q", "s")) == 6
    with pytest.raises(UsageError, match=r"dens: no such path. Did you mean dense\?"):
        subtree({"dense": 1}, "dens")


def test_select_drop_and_remove():
    before = exact(TREE)
    assert exact(select(TREE, ["**.w"])) == exact(
        Record(h=[{"w": 1}, {"w": 3}], q=tagged("t", Record(w=5)))
    )
    assert exact(select(TREE, ["h.0", "h.0.w", "e"])) == exact(
        Record(h={0: {"w": 1, "b": 2}}, e=())
    )
    assert exact(drop(TREE, ["h.*.*", "q.w"])) == exact(Record(q=tagged("t", Record(s=6)), e=()))
    assert exact(remove(TREE, [Path("h", "0"), "q"])) == exact(
        Record(h={1: {"w": 3, "b": 4}}, e=())
    )
    assert exact(drop(TREE, ["*"])) == "Record({})"
    assert exact(TREE) == before


@pytest.mark.parametrize("pattern", ["**.w", "h.*.b", "q", "e"])
def test_what_is_selected_and_what_is_dropped_merge_back(pattern):
    assert merge(select(TREE, [pattern]), drop(TREE, [pattern])) == TREE


def graft(tree, path, node, replace=False):
    return graft_all(tree, [(path, node)], replace)


def test_graft():
    assert exact(graft({"a": [1]}, "b.0.c", 2)) == exact({"a": [1], "b": Names({"0": Names(c=2)})})
    assert graft_all({"a": [1]}, [("a.2", 3), ("a.1", 2)]) == {"a": [1, 2, 3]}
    assert graft({"a": {"b": 1}}, "a", 2, replace=True) == {"a": 2}
    for path, replace in [("a", False), ("a.b", False), ("a.b", True)]:
        with pytest.raises(UsageError, match=r"^a: the path already holds int 1"):
            graft({"a": 1}, path, 2, replace)


@pytest.mark.parametrize(
    ("tree", "source", "target", "expected"),
    [
        ({"model": {"smp_model": {"w": 1}}}, "model", "", {"smp_model": {"w": 1}}),
        (
            {"model": {"model": 1, "x": {"a": 2}}, "x": {"b": 3}},
            "model",
            "",
            {"model": 1, "x": {"b": 3, "a": 2}},
        ),
        ([1], "", "model", Names(model=[1])),
        ({"h": [{"a": 1}, {"a": 2}]}, "h.{i}.a", "h.{i}.b", {"h": [{"b": 1}, {"b": 2}]}),
        ({"h": [(1,)]}, "h.{i}", "layer_{i}", {"layer_0": (1,)}),
        ({"a_b": 1, "b_a": 2}, "{x}_{y}", "{y}_{x}", {"a_b": 2, "b_a": 1}),
        (
            Record(n=Record(gamma=1), gamma=2),
            "**.gamma",
            "**.scale",
            Record(n=Record(scale=1), scale=2),
        ),
        ({"a": 1}, "a", "a.value", {"a": Names(value=1)}),
        ({"a": tagged("t", 1)}, "a", '"b.c"', {"b.c": tagged("t", 1)}),
    ],
)
def test_rename(tree, source, target, expected):
    assert exact(rename(tree, source, target)) == exact(expected)


@pytest.mark.parametrize(
    ("tree", "source", "target", "message"),
    [
        ({"_orig_mod": {"a": 1}, "a": 2}, "_orig_mod", "", "a: a and _orig_mod.a would both"),
        ({"x": {"w": 1}, "y": {"w": 2}}, "*", "z", "z.w: x.w and y.w would both"),
        ({"x": 1, "y": 2}, "x", "y.z", "y: y and x would end up here and below"),
    ],
)
def test_rename_names_both_sides_of_a_collision(tree, source, target, message):
    with pytest.raises(UsageError, match=message):
        rename(tree, source, target)


def test_adopt():
    like = Record(opt=(Record(), {"mu": a}), b=None, heads=Noted([Int(8)]), q=tagged("t", u8))
    result = adopt(from_names({"opt.1.mu": a + 1, "q": u8}), like)
    assert exact(result) == exact(Record(like, opt=(Record(), {"mu": a + 1})))
    with pytest.raises(MismatchError) as caught:
        adopt(from_names({"q": a, "b": a, "heads": 4}), like)
    assert caught.value.message.split("\n  ")[1:] == [
        "only the template has opt.1.mu",
        "only the checkpoint has b",
        "heads: the template has Int(8), but the checkpoint has int 4",
        "q: the template has u8[4], but the checkpoint has f32[2, 3]",
    ]


@pytest.mark.parametrize(
    ("first", "second", "pairs"),
    [
        (Record(w=1), {"w": 2}, 1),
        ((1, 2), [1, 2], 2),
        ({0: 1}, {"0": 1}, 1),
        ({0: 1, 1: 2}, (1, 2), 2),
        ({"0": 1}, [1], 1),
        (Record(), None, 0),
        ({"h": [1], "b": None, "e": [()], "n": Noted([Int(8)])}, from_names({"h.0": 1}), 1),
        (tagged("t", Record(w=Noted([Present(True)], 1))), {"w": 1}, 1),
        (Noted([Int(8)]), 8, 1),
    ],
)
def test_what_a_format_cannot_record_is_no_difference(first, second, pairs):
    for found, differences in (compare(first, second), compare(second, first)):
        assert (len(found), differences) == (pairs, [])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"w": 1}, [1]),
        ({}, []),
        ({}, None),
        (1, {"w": 1}),
        (1, None),
        (1, Record()),
        (Record(w=1), [1]),
        (tagged("t", 1), tagged("u", 1)),
        (Noted([Int(8)]), Noted([Int(4)])),
    ],
)
def test_differences_of_structure(first, second):
    for x, y in [(first, second), (second, first)]:
        assert compare({"k": x}, {"k": y}) == ([], [(Path("k"), "structure", x, y)])


def test_leaves_are_added_and_removed_one_by_one():
    pairs, differences = compare({"h": [1, {"w": 2, "b": 3}]}, {"h": [4], "x": 5})
    assert pairs == [(Path("h", 0), 1, 4)]
    assert [(str(path), *rest) for path, *rest in differences] == [
        ("h.1.w", "removed", 2, None),
        ("h.1.b", "removed", 3, None),
        ("x", "added", None, 5),
    ]
