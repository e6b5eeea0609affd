import collections
import dataclasses
import enum
import functools
import itertools
import subprocess
import sys
import types
from typing import Annotated, Any, NamedTuple

import flax.nnx
import jax
import ml_dtypes
import numpy as np
import pytest

from ptreecli import walks
from ptreecli.arrays.const import Const
from ptreecli.arrays.dtypes import element_type
from ptreecli.arrays.shaped import Shaped
from ptreecli.errors import MismatchError, UsageError
from ptreecli.tree.cursor import Operation
from ptreecli.walks import (
    Case,
    Int,
    Leaf,
    Length,
    Path,
    Present,
    Report,
    auto,
    field,
    index,
    instantiate,
    integer,
    leaf,
    nest,
    one_array,
    payload,
    rng_key,
    sequence,
    structure,
    tensor,
    tuple_of,
    under,
    unit,
)
from tests.tree.models import (
    Attention,
    Dense,
    Linear,
    Mxfp4,
    State,
    Tuned,
    a,
    i32,
    linear,
    state,
    stored,
    tuned,
    u8,
    weight,
)


class Lazy(Shaped):
    def __init__(self, dtype, shape, cuts=()):
        self.element, self.shape = element_type(dtype), shape
        self.placement = types.SimpleNamespace(cuts=dict.fromkeys(cuts))

    def astype(self, dtype):
        return Lazy(dtype, self.shape)


def shown(walk, x):
    return "; ".join(
        f"{str(v.path) or '∅'} {'•' if isinstance(v, Leaf) else v.fact}"
        for v in walks.visits(walk, x)
    )


def changed_by_cast(walk, x):
    before, skeleton = walks.flatten(walk, x)
    after, same = walks.flatten(walk, walks.cast(walk, "bfloat16", x))
    assert same == skeleton
    paths = [visit.path for visit in skeleton if isinstance(visit, Leaf)]
    return [str(p) for p, old, new in zip(paths, before, after, strict=True) if old is not new]


EXAMPLES = [
    (weight, Dense(a), "∅ Case('float'); ∅ •", [""]),
    (weight, Mxfp4(u8, u8), "∅ Case('mxfp4'); blocks •; scales •", []),
    (linear, Linear(a, None), "w •; b Present(False)", ["w"]),
    (
        tuned,
        Tuned(Linear(a, a), Linear(a, None)),
        "head.w •; head.b Present(True); head.b •; base.w •; base.b Present(False)",
        ["head.w", "head.b"],
    ),
    (
        state,
        State(Linear(a, None), i32, np.array(1.0)),
        "params.w •; params.b Present(False); key •; step •",
        ["params.w"],
    ),
    (sequence(linear), [Linear(a, None)], "∅ Length(1); 0.w •; 0.b Present(False)", ["0.w"]),
    (sequence(leaf), [], "∅ Length(0)", []),
    (
        under(linear, sequence(leaf)),
        Linear([a], []),
        "w Length(1); w.0 •; b Present(True); b Length(0)",
        ["w.0"],
    ),
    (
        under(linear, weight),
        Linear(Mxfp4(u8, u8), Dense(a)),
        "w Case('mxfp4'); w.blocks •; w.scales •; b Present(True); b Case('float'); b •",
        ["b"],
    ),
    (structure(instantiate(linear)), Linear(a, None), "w •; b Present(False)", []),
    (
        auto,
        {"z": a, "k": (i32, True)},
        "∅ Int(2); ∅ Case('k'); k.0 •; k.1 •; ∅ Case('z'); z •",
        ["z"],
    ),
    (auto, Attention(8, Linear(a, None)), "heads Int(8); qkv.w •; qkv.b Present(False)", ["qkv.w"]),
    (under(linear, leaf), Linear(a, None), "w •; b Present(False)", ["w"]),
    (
        nest(linear, tuple_of(one_array, tensor, unit)),
        Linear((a, a, "x"), None),
        "w.0 •; w.1 •; b Present(False)",
        ["w.0"],
    ),
    (
        under(under(linear, sequence(leaf)), weight),
        Linear([Dense(a)], None),
        "w Length(1); w.0 Case('float'); w.0 •; b Present(False)",
        ["w.0"],
    ),
]


@pytest.mark.parametrize(("walk", "value", "visits", "cast"), EXAMPLES)
def test_examples(walk, value, visits, cast):
    assert shown(walk, value) == visits
    assert changed_by_cast(walk, value) == cast
    assert shown(auto, stored(walk, value)).count("•") == visits.count("•")


@pytest.mark.parametrize(("walk", "value"), [example[:2] for example in EXAMPLES])
def test_a_stored_tree_replays_the_visits(walk, value):
    assert walks.visits(auto, stored(walk, value)) == walks.visits(walk, value)


def test_only_structure_pins_arrays():
    seen = []

    class Pins(Operation):
        def array(self, c, x):
            seen.append(c.pinned)

    Pins().run(
        tuple_of(under(linear, tensor), structure(state), leaf),
        (Linear(a, None), State(Linear(a, None), i32, a), a),
    )
    assert seen == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("walk", "x", "y", "path", "first", "second", "calls"),
    [
        (linear, Linear(a, a), Linear(a, None), Path("b"), Present(True), Present(False), 0),
        (weight, Dense(a), Mxfp4(u8, u8), Path(), Case("float"), Case("mxfp4"), 0),
        (sequence(leaf), [a, a], [a], Path(), Length(2), Length(1), 0),
        (linear, Linear(a, a), Linear(a, i32), Path("b"), "float32", "int32", 1),
        (auto, (a, a), (a,), Path(1), Leaf(Path(1)), None, 0),
    ],
)
def test_map2_mismatches(walk, x, y, path, first, second, calls):
    seen = []
    with pytest.raises(MismatchError) as caught:
        walks.map2(walk, lambda p, u, v: seen.append(p) or u, x, y)
    error = caught.value
    assert (error.path, error.first, error.second, len(seen)) == (path, first, second, calls)


def test_paths_that_print_alike_are_shown_as_segments():
    def walk(c, x):
        return field(c, "0", leaf, a) if x else index(c, 0, leaf, a)

    with pytest.raises(MismatchError, match=r"Field\('0'\).*Index\(0\)"):
        walks.map2(walk, lambda p, u, v: u, True, False)


def test_a_walk_that_changes_is_refused():
    runs = itertools.count()
    with pytest.raises(MismatchError, match="changed between runs"):
        walks.map2(lambda c, x: integer(c, next(runs) // 2), lambda p, u, v: u, a, a)


def test_map_map2_and_fold():
    x = Tuned(Linear(a, None), Linear(a + 1, None))
    assert (walks.map(tuned, lambda p, u: u * 2, x).base.w == 2 * a + 2).all()
    assert (walks.map2(tuned, lambda p, u, v: u - v, x, x).base.w == 0).all()
    assert walks.fold(tuned, lambda p, u, acc: [*acc, str(p)], x, []) == ["head.w", "base.w"]
    with pytest.raises(MismatchError, match=r"head\.w.*float32 into float16"):
        walks.map(tuned, lambda p, u: u.astype("float16"), x)


def test_flatten_and_rebuild():
    arrays, skeleton = walks.flatten(linear, Linear(a, i32))
    assert arrays[0] is a and arrays[1] is i32
    assert {skeleton} == {(Leaf(Path("w")), Report(Path("b"), Present(True)), Leaf(Path("b")))}
    assert Int(2) != Length(2) and Int(1) != Present(True)
    assert walks.rebuild(linear, Linear(a, a), [a[0], a.T]).b.shape == (3, 2)
    for given, message in [
        ([a], "^b: no array"),
        ([a] * 3, "2 arrays, but 3"),
        ([a, u8], "^b: .*float32.*uint8"),
    ]:
        with pytest.raises(MismatchError, match=message):
            walks.rebuild(linear, Linear(a, a), given)


def test_payloads_leave_fixed_arrays_alone():
    x = Tuned(Linear(a, a[0]), Linear(a, None))
    sizes = payload.map(tuned, lambda p, u: u.size, x)
    assert sizes.head == Linear(6, 3) and sizes.base.w is a
    assert payload.fold(tuned, lambda p, n, total: total + n, sizes, 0) == 9
    both = payload.map2(tuned, lambda p, n, u: (n, u.ndim), sizes, Tuned(x.head, Linear(u8, None)))
    assert both.head == Linear((6, 2), (3, 1)) and both.base.w is a
    with pytest.raises(UsageError, match="w: expected an array, not int 6"):
        walks.visits(instantiate(linear), sizes.head)


def test_cast_takes_every_position_and_keeps_one_that_is_there():
    result = walks.cast(linear, np.float32, Linear(a, i32))
    assert result.w is a and result.b.dtype == np.float32
    others = walks.cast(
        auto, "bf16", [Lazy("f32", (2,)), jax.ShapeDtypeStruct((2,), "float32"), jax.numpy.ones(2)]
    )
    assert [x.dtype for x in others] == [ml_dtypes.bfloat16] * 3


@pytest.mark.parametrize(
    "key", [i32, jax.random.PRNGKey(0), jax.random.key(0), Lazy("i32", (4, 2), [0])]
)
def test_good_keys(key):
    assert walks.flatten(rng_key, key)[0][0] is key


@pytest.mark.parametrize(
    "key", [a, np.zeros(3, np.int32), np.array(1, np.int32), 7, Lazy("i32", (4, 2), [1])]
)
def test_bad_keys(key):
    with pytest.raises(UsageError, match="random key"):
        walks.visits(rng_key, key)


class Mode(enum.IntEnum):
    FAST = 1


class Pair(NamedTuple):
    left: Any
    right: np.ndarray | None


@dataclasses.dataclass(frozen=True, slots=True)
class Annotations:
    frozen: Annotated[np.ndarray, tensor]
    maybe: "Annotated[np.ndarray, tensor] | None"
    unknown: "Undefined | None"  # noqa: F821
    heads: Annotated[int, integer]


@flax.struct.dataclass
class Struct:
    w: Any
    f: Any = flax.struct.field(pytree_node=False)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["w"], meta_fields=["f"])
@dataclasses.dataclass
class Registered:
    w: Any
    f: Any


@pytest.mark.parametrize(
    ("value", "visits", "cast"),
    [
        (
            (a.astype("float16"), a.astype("float64"), Lazy("f32", ())),
            "0 •; 1 •; 2 •",
            ["0", "1", "2"],
        ),
        (
            (u8, a > 0, a.astype(ml_dtypes.float8_e4m3fn), a.astype("complex64")),
            "0 •; 1 •; 2 •; 3 •",
            [],
        ),
        (
            (1.5, "s", b"b", np.float32(1), Const.float("f32", 1), jax.random.key(0)),
            "0 •; 1 •; 2 •; 3 •; 4 •; 5 •",
            [],
        ),
        (Pair(None, a), "left Present(False); right Present(True); right •", ["right"]),
        (
            Annotations(a, a, a, 8),
            "frozen •; maybe Present(True); maybe •; "
            "unknown Present(True); unknown •; heads Int(8)",
            ["unknown"],
        ),
        (Struct(a, print), "w •", ["w"]),
        (Registered(a, print), "w •", ["w"]),
        (
            {10: a, 2: Mode.FAST},
            "∅ Int(2); ∅ Case('2'); 2 Case('FAST'); ∅ Case('10'); 10 •",
            ["10"],
        ),
        (flax.core.freeze({"w": a}), "∅ Int(1); ∅ Case('w'); w •", ["w"]),
        (
            collections.defaultdict(list, w=[a]),
            "∅ Int(1); ∅ Case('w'); w Length(1); w.0 •",
            ["w.0"],
        ),
        (types.MappingProxyType({"w": a}), "∅ Int(1); ∅ Case('w'); w •", ["w"]),
        (flax.nnx.Param(a), "value •", ["value"]),
    ],
)
def test_auto(value, visits, cast):
    assert shown(auto, value) == visits
    assert changed_by_cast(auto, value) == cast
    assert type(walks.map(auto, lambda p, x: x, value)) is type(value)


def test_auto_works_while_jax_traces():
    half = jax.jit(lambda x: walks.cast(auto, "float16", x))({"w": a, "n": i32})
    assert (half["w"].dtype, half["n"].dtype) == (np.float16, np.int32)


def test_a_rebuilt_dataclass_forgets_what_it_cached():
    @dataclasses.dataclass
    class Cached:
        w: Any
        total = functools.cached_property(lambda self: self.w.sum())

    x = Cached(a)
    assert (x.total, walks.map(auto, lambda p, u: u * 2, x).total) == (15, 30)


def test_auto_names_what_it_cannot_walk():
    with pytest.raises(UsageError, match=r"^a\.0: cannot walk a value of type object"):
        walks.visits(auto, {"a": [object()]})
    with pytest.raises(UsageError, match=r"^a: a key must be"):
        walks.visits(auto, {"a": {(1, 2): a}})
    cycle = []
    cycle.append(cycle)
    with pytest.raises(UsageError, match="contains itself"):
        walks.visits(auto, cycle)


def test_trees_need_neither_numpy_nor_jax():
    code = (
        "import sys; from ptreecli import walks;"
        "from ptreecli.tree import align, encoding, merge, surgery;"
        "walks.visits(walks.auto, merge.merge({'a': [1]}, {'b': None}));"
        "print(sorted({'numpy', 'jax'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
