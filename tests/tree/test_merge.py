import collections
import copy
import dataclasses
from typing import Any

import jax
import pytest
from flax import nnx
from flax.core import FrozenDict
from hypothesis import given, settings, strategies as st
from orbax.checkpoint.experimental import v1

from ptreecli.errors import MergeError
from ptreecli.tree.merge import merge, merge_with_report
from ptreecli.tree.nodes import Names, Noted, Record
from ptreecli.tree.stored import from_names
from ptreecli.walks import Case, Int, auto, case, field
from tests.tree.models import Dense, Linear, Mxfp4, a, exact, u8

XY, XZ = collections.namedtuple("XY", "x y"), collections.namedtuple("XZ", "x z")
NO, SAME = "conflict", "as without overwrite"


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Data:
    x: Any
    y: Any


class Walked:
    def __init__(self, tag, part):
        self.tag, self.part = tag, part

    def __walk__(self, c):
        case(c, self.tag)
        return Walked(self.tag, field(c, "part", auto, self.part))

    def __repr__(self):
        return f"Walked({self.tag}, {self.part})"


def outcome(function, trees, **options):
    try:
        return exact(function(*trees, **options))
    except ValueError:
        return exact(NO)


AS_ORBAX = [
    (({"a": 1}, {"b": 2}), {"a": 1, "b": 2}, SAME),
    ((1, 1), NO, 1),
    ((1, "s"), NO, "s"),
    ((a, u8), NO, u8),
    ((None, 1), NO, 1),
    ((1, None), NO, 1),
    ((None, None), NO, None),
    ((None, {"b": 1}), NO, {"b": 1}),
    (({"b": 1}, None), NO, {"b": 1}),
    (({"b": 1}, 2), NO, 2),
    ((2, {"b": 1}), NO, {"b": 1}),
    (({}, {}), {}, SAME),
    (([], []), [], SAME),
    (({}, {"b": 1}), {"b": 1}, SAME),
    (({"b": 1}, {}), {"b": 1}, SAME),
    ((1, {}), NO, {}),
    (({}, None), NO, {}),
    ((None, {}), NO, {}),
    (({}, []), NO, []),
    (([], {}), NO, {}),
    (((), []), NO, []),
    (([{"a": 1}], [{"b": 2}]), [{"a": 1, "b": 2}], SAME),
    (([1, None], [None, 2]), NO, [1, 2]),
    (([{"a": 1}], ({"b": 2},)), NO, ({"a": 1, "b": 2},)),
    (([], [1]), NO, NO),
    (([1, 2], [3]), NO, NO),
    (({"p": 1, "q": 2}, [3, 4]), NO, [3, 4]),
    ((XY(1, None), XY(None, 2)), NO, XY(1, 2)),
    ((XY({"a": 1}, {}), XY({"b": 2}, {})), XY({"a": 1, "b": 2}, {}), SAME),
    ((Data({"a": 1}, {}), Data({"b": 2}, {})), Data({"a": 1, "b": 2}, {}), SAME),
    ((XY(1, 2), XZ(3, 4)), NO, {"x": 3, "y": 2, "z": 4}),
    ((XY(1, 2), {"x": 3}), NO, {"x": 3, "y": 2}),
    (({"x": 1}, XY(None, 2)), NO, XY(1, 2)),
    (({"k": 1}, XY(1, 2)), NO, {"k": 1, "x": 1, "y": 2}),
    ((XY(1, 2), (None, 3)), NO, (1, 3)),
    (({"x": 1}, Data(None, 2)), NO, Data(1, 2)),
    ((Dense(1), Mxfp4(2, 3)), NO, Mxfp4(2, 3)),
    (({"a": 1}, collections.OrderedDict(b=2)), NO, collections.OrderedDict(a=1, b=2)),
    (({"a": 1}, FrozenDict(b=2)), NO, FrozenDict(a=1, b=2)),
    (({1: 5}, {"1": 6}), NO, {1: 5, "1": 6}),
    (({"a.b": 1}, {"a": {"b": 2}}), {"a.b": 1, "a": {"b": 2}}, SAME),
    (({"a": {"x": 1}}, {"a": 2}, {"a": {"y": 3}}), NO, {"a": {"y": 3}}),
    (({"z": 1, "b": {}}, {"m": 2, "a": 3, "b": {}}), {"z": 1, "b": {}, "m": 2, "a": 3}, SAME),
]
DEPARTURES = [
    (([1, 2], {"k": 3}), NO, {"k": 3}),
    (([1, 2], {}), NO, {}),
    (([("p", 1)], {"k": 3}), NO, {"k": 3}),
    (({"p": 1}, [3, 4]), NO, [3, 4]),
    (({"p": 1, "q": 2}, [None, 4]), NO, [None, 4]),
    ((Data(1, None), Data(None, 2)), Data(1, 2), SAME),
    ((Linear(1, None), Linear(None, None)), Linear(1, None), SAME),
    ((Linear(1, 2), Linear(3, None)), NO, Linear(3, 2)),
    (((1, 2), XY(None, 3)), NO, XY(1, 3)),
    ((Data(1, 2), {"y": 3}), NO, Data(1, 3)),
    ((Data(1, 2), {"k": 3}), NO, {"x": 1, "y": 2, "k": 3}),
    (({"k": 3}, Data(1, 2)), NO, {"k": 3, "x": 1, "y": 2}),
    (({1: 1, "a": 2}, {"b": 3}), {1: 1, "a": 2, "b": 3}, SAME),
    (([1, {"a": 1}], {1: {"b": 2}}), [1, {"a": 1, "b": 2}], SAME),
    ((Walked("t", {"a": 1}), Walked("t", {"b": 2})), Walked("t", {"a": 1, "b": 2}), SAME),
    ((Walked("t", {"a": 1}), Walked("u", {"b": 2})), NO, Walked("u", {"b": 2})),
]
QUANTISED, FLOAT = Noted([Case("mxfp4")], Record(blocks=1)), Noted([Case("float")], Record(w=2))
STORED = [
    ((Record(x=1, y=None), {"y": 2}), Record(x=1, y=2), SAME),
    (({"x": None, "y": 2}, Record(x=1, y=None)), Record(x=1, y=2), SAME),
    ((Record(x=1), Record(y=2)), Record(x=1, y=2), SAME),
    (([None, {"a": 1}], (Record(), Record(b=2))), (Record(), Record(a=1, b=2)), SAME),
    ((Record(s={0: {"a": 1}}), {"s": {"0": {"b": 2}}}), Record(s={0: {"a": 1, "b": 2}}), SAME),
    (([{"w": 1}], from_names({"0.b": 2, "1.w": 3})), [{"w": 1, "b": 2}, Names(w=3)], SAME),
    ((from_names({"1": 5}), (1, 2, 3)), NO, (1, 2, 3)),
    (([1], from_names({"2": 5})), {0: 1, 2: 5}, SAME),
    ((from_names({"2": 5}), {0: 1}), {2: 5, 0: 1}, SAME),
    (([1], Names(k=2)), NO, Names(k=2)),
    ((QUANTISED, FLOAT), NO, FLOAT),
    ((QUANTISED, Names(scales=2)), Noted([Case("mxfp4")], Record(blocks=1, scales=2)), SAME),
    ((Noted([Case("float")], 1), 2), NO, Noted([Case("float")], 2)),
    ((Noted([Int(8)]), Noted([Int(8)])), Noted([Int(8)]), SAME),
    ((Noted([Int(8)]), Noted([Int(4)])), NO, Noted([Int(4)])),
]


@pytest.mark.parametrize(("trees", "plainly", "overwritten"), AS_ORBAX + DEPARTURES + STORED)
def test_rules(trees, plainly, overwritten):
    before = exact(trees)
    assert outcome(merge, trees) == exact(plainly)
    assert outcome(merge, trees, overwrite=True) == exact(
        plainly if overwritten is SAME else overwritten
    )
    assert exact(trees) == before


@pytest.mark.parametrize("trees", [row[0] for row in AS_ORBAX])
@pytest.mark.parametrize("overwrite", [False, True])
def test_the_rules_are_orbaxs(trees, overwrite):
    assert outcome(merge, trees, overwrite=overwrite) == outcome(
        v1.tree.merge, trees, overwrite=overwrite
    )


@st.composite
def relatives(draw, count, depth=0):
    """Trees that overlap. No path holds both a dict and a sequence, where Orbax has accidents."""
    atom = st.none() | st.integers(0, 3)
    sort = draw(
        st.sampled_from(["dict", "dict", "sequence", "leaf"][depth // 3 * 3 : 4 - (depth == 0)])
    )
    if sort == "leaf":
        return [draw(atom) for _ in range(count)]
    keys = "abc" if sort == "dict" else range(draw(st.integers(0, 2)))
    columns = {key: draw(relatives(count, depth + 1)) for key in keys}
    trees = []
    for n in range(count):
        odd = draw(st.integers(0, 19))
        if odd == 19:
            trees.append(draw(atom))
        elif sort == "dict":
            trees.append(
                {key: columns[key][n] for key in draw(st.lists(st.sampled_from(keys), unique=True))}
            )
        else:
            members = [columns[key][n] for key in keys]
            trees.append(tuple(members) if odd > 16 else members[odd == 16 :])
    return trees


@settings(max_examples=200)
@given(st.integers(2, 3).flatmap(relatives))
def test_random_trees_merge_as_in_orbax(trees):
    for overwrite in (False, True):
        expected = outcome(v1.tree.merge, copy.deepcopy(trees), overwrite=overwrite)
        assert outcome(merge, trees, overwrite=overwrite) == expected


def test_nothing_is_copied():
    tree = {"a": {"w": a}}
    assert merge() == {} and merge(tree) is tree
    assert merge(tree, {"b": 1})["a"] is tree["a"]


def test_is_leaf():
    def is_list(x):
        return isinstance(x, list)

    assert merge({"a": [1, 2], "b": 1}, {"a": [3], "b": None}, overwrite=True, is_leaf=is_list) == {
        "a": [3],
        "b": 1,
    }
    with pytest.raises(MergeError):
        merge({"a": 1}, {"b": 2}, is_leaf=lambda x: "a" in x)


def test_nnx_states_merge_back_together():
    state = nnx.state(nnx.Sequential(nnx.BatchNorm(2, rngs=nnx.Rngs(0))))
    merged = merge(*nnx.split_state(state, nnx.Param, ...))
    assert jax.tree.structure(merged) == jax.tree.structure(state)


def test_all_conflicts_are_listed():
    tree = {"w": list(range(25))}
    with pytest.raises(MergeError) as caught:
        merge(tree, tree)
    assert [str(each.path) for each in caught.value.conflicts] == [f"w.{i}" for i in range(25)]
    lines = caught.value.message.splitlines()
    assert (len(lines), lines[1], lines[-1]) == (22, "  w.0: int 0 meets int 0", "  and 5 more")


def test_the_report():
    trees = (
        {"a": 1, "b": {"x": 2}, "c": None, "d": 3},
        {"a": 4, "b": 5, "c": 6, "d": None, "e": [7, None]},
    )
    _, changes = merge_with_report(trees, True)
    assert [(str(path), *rest) for path, *rest in changes] == [
        ("a", "replaced", 1, 4),
        ("b.x", "dropped", 2, None),
        ("b", "added", None, 5),
        ("c", "added", None, 6),
        ("e.0", "added", None, 7),
    ]
