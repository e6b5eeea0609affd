"""Recording, listing, encoding and decoding stored trees."""

import copy
import json
import struct

import optax
import pytest
from hypothesis import given, settings, strategies as st

from ptreecli.errors import PtreeError, UsageError
from ptreecli.tree.encoding import decode, encode
from ptreecli.tree.nodes import Json, Names, Noted, Opaque, Record
from ptreecli.tree.paths import MAX_DEPTH
from ptreecli.tree.stored import from_names, leaves, map_leaves, plain, record
from ptreecli.walks import (
    Case,
    Int,
    Path,
    Present,
    auto,
    case,
    field,
    integer,
    leaf,
    tensor,
    visits,
)
from tests.tree.models import Attention, Linear, Tuned, a, exact, stored, tuned

names = st.text("ab.0", max_size=2)
facts = st.lists(
    st.builds(Case, st.just("tag")) | st.builds(Int, st.integers(5)) | st.just(Present(True)),
    min_size=1,
    max_size=2,
)
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.complex_numbers()
    | st.text()
    | st.binary()
    | st.just(a)
    | st.just(Json({"x": [1.5, None]}))
    | st.just(Opaque("torch.Size"))
    | st.builds(Noted, facts)
)
trees = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(names, inner, max_size=3).map(lambda d: dict(sorted(d.items())))
        | st.dictionaries(st.integers(-1, 3), inner, max_size=3).map(
            lambda d: dict(sorted(d.items()))
        )
        | st.dictionaries(names | st.integers(0, 2), inner, max_size=3).map(Record)
        | st.dictionaries(names, inner, max_size=3).map(Names)
        | st.builds(Noted, facts, inner)
    ),
    max_leaves=8,
)


def to_entries(tree):
    text = json.dumps(encode(tree, lambda path, x: {"dtype": "f32"}), allow_nan=False)
    return json.loads(text, parse_float=pytest.fail)


def from_entries(entries):
    return decode(entries, lambda path, entry: {"f32": a}[entry["dtype"]])


@settings(max_examples=200)
@given(trees)
def test_round_trips(tree):
    assert exact(stored(auto, tree)) == exact(tree)
    assert exact(map_leaves(tree, lambda path, x: x)) == exact(tree)
    assert exact(from_entries(to_entries(tree))) == exact(tree)


def test_the_encoding_is_as_documented():
    tree = {"step": 2**53, "fc": Noted([Case("mxfp4")], Record(blocks=a)), "z": (-0.0, b"\xff")}
    assert to_entries(tree) == [
        {"path": [], "node": "dict", "length": 3},
        {"path": ["fc"], "node": "record", "length": 1, "reports": [{"case": "mxfp4"}]},
        {"path": ["fc", "blocks"], "node": "array", "dtype": "f32"},
        {"path": ["step"], "node": "int", "value": "0x20000000000000"},
        {"path": ["z"], "node": "tuple", "length": 2},
        {"path": ["z", 0], "node": "float", "value": "8000000000000000"},
        {"path": ["z", 1], "node": "bytes", "value": "/w=="},
    ]


def test_nan_payloads_and_huge_integers_survive():
    bits = bytes.fromhex("fff8000000000123")
    nan, huge = from_entries(to_entries([struct.unpack(">d", bits)[0], -(10**5000)]))
    assert struct.pack(">d", nan) == bits and huge == -(10**5000)


JUNK = [
    None,
    True,
    -1,
    10**30,
    1.5,
    "",
    "list",
    "reports",
    [],
    [[]],
    [True],
    {},
    [{"case": 1}],
    "[" * 10**5,
]


def test_damaged_entries_give_our_errors_only():
    entries = to_entries(
        {"a": [a, 1, 1.5, 2j, b"x", "s", Json([1])], "n": Names(k=Noted([Int(3)]))}
    )
    refused = 0
    for place, entry in enumerate(entries):
        for damaged in (
            entries[:place] + entries[place + 1 :],
            [*entries, entry],
            [*entries[:place], 7],
        ):
            with pytest.raises(PtreeError, match="malformed"):
                from_entries(damaged)
        for name in entry:
            for junk in JUNK:
                damaged = copy.deepcopy(entries)
                damaged[place][name] = junk
                try:
                    leaves(stored(auto, from_entries(damaged)))
                except PtreeError:
                    refused += 1
    assert refused > 400


def test_the_depth_limit():
    def nested(depth):
        return [
            {"path": [0] * n, "node": "list", "length": int(n < depth)} for n in range(depth + 1)
        ]

    assert len(leaves(from_entries(nested(MAX_DEPTH)))[0][0]) == MAX_DEPTH
    with pytest.raises(PtreeError, match="levels deep"):
        from_entries(nested(MAX_DEPTH + 1))


def test_record_tells_roles_and_keeps_kinds():
    tree = record(tuned, Tuned(Linear(a, a), Linear(a, None)), lambda path, x, fixed: fixed)
    head = Record(w=False, b=Noted([Present(True)], False))
    assert exact(tree) == exact(Record(head=head, base=Record(w=True, b=None)))
    empties = stored(auto, [(), {}, [], optax.EmptyState(), {1: 2}])
    assert exact(empties) == "[(), {}, [], Record({}), {1: 2}]"


def test_a_written_dictionary_becomes_a_dict():
    def dictionary(c, x):
        integer(c, len(x))
        for key, value in x.items():
            case(c, key)
            field(c, key, leaf, value)

    assert exact(stored(dictionary, {"b": 1, "a": 2})) == "{'b': 1, 'a': 2}"


@pytest.mark.parametrize(
    "walk",
    [
        lambda c, x: (leaf(c, x), tensor(c, x)),
        lambda c, x: (leaf(c, x), field(c, "w", leaf, x)),
        lambda c, x: (field(c, "w", leaf, x), leaf(c, x)),
    ],
)
def test_record_refuses_clashing_visits(walk):
    with pytest.raises(UsageError, match="the walk visits"):
        stored(walk, a)


def test_leaves_and_plain():
    tree = stored(auto, {"x": Attention(8, Linear(1, 2)), "e": [(), None], "j": Json({"k": 1})})
    assert [(str(path), x) for path, x in leaves(tree)] == [
        ("e.0", ()),
        ("e.1", None),
        ("j", Json({"k": 1})),
        ("x.heads", 8),
        ("x.qkv.w", 1),
        ("x.qkv.b", 2),
    ]
    assert exact(plain(tree)) == exact(
        {"e": [(), None], "j": {"k": 1}, "x": {"heads": 8, "qkv": {"w": 1, "b": 2}}}
    )


def test_map_leaves_keeps_key_order():
    assert exact(map_leaves({"z": 1, "a": None, "b": 2}, lambda p, x: str(p))) == exact(
        {"z": "z", "a": None, "b": "b"}
    )


@given(st.lists(st.text("a0.", max_size=5), unique=True))
def test_flat_names_print_as_they_came(flat):
    listed = leaves(from_names({name: name for name in flat})) if flat else []
    assert sorted((str(path), name) for path, name in listed) == sorted(
        zip(flat, flat, strict=True)
    )


def test_flat_names_split_where_they_can():
    tree = from_names({"a": 1, "a.b": 2, "h.007.w": 3, "x." * 500: 4})
    assert [visit.path for visit in visits(auto, tree)][:3] == [
        Path("a"),
        Path("a.b"),
        Path("h", "007", "w"),
    ]
