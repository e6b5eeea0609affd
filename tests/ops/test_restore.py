import flax
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

from ptreecli.arrays.const import Const
from ptreecli.errors import MismatchError
from ptreecli.ops.load import restore as restoring
from ptreecli.ops.load.template import Template
from ptreecli.tree.nodes import Names, Record
from ptreecli.tree.stored import from_names, leaves, record
from ptreecli.tree.values import is_prng_key
from ptreecli.walks import Case, Int, Length, Path, Present, auto, sequence
from tests.tree.models import Attention, Dense, Linear, Mxfp4, a, i32, linear, stored, u8, weight

MODEL, OPTIMISER = linen.Dense(3), optax.chain(optax.clip(1.0), optax.adam(0.1))


def restore(walk, like, tree, load):
    return restoring.restore(Template(walk, like), tree, load)


def load(requests):
    return [np.asarray(each.stored) for each in requests]


def words(x):
    return jax.random.key_data(x) if is_prng_key(x) else x


def train_state(seed, steps):
    params = MODEL.init(jax.random.key(seed), a)
    state = TrainState.create(apply_fn=MODEL.apply, params=params, tx=OPTIMISER)
    return state.apply_gradients(grads=params) if steps else state


def nnx_state(seed, steps):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List([nnx.Linear(2, 2, use_bias=i > 0, rngs=rngs) for i in range(2)])
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

    return nnx.state(Model(nnx.Rngs(seed)))


def native(value, folder):
    return record(auto, value, lambda path, x, fixed: words(x))


def flat(value, folder):
    found = leaves(native(value, folder))
    return from_names(
        {str(path): np.asarray(x) for path, x in found if x is not None and not isinstance(x, dict)}
    )


def orbax(value, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", jax.tree.map(words, value))
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved")


@pytest.mark.parametrize("make", [train_state, nnx_state])
@pytest.mark.parametrize("source", [native, flat, orbax])
def test_real_states(make, source, tmp_path):
    saved, calls = make(1, steps=1), []
    result = restore(
        auto, make(2, steps=0), source(saved, tmp_path), lambda r: calls.append(r) or load(r)
    )
    assert len(calls) == 1
    assert jax.tree.structure(result) == jax.tree.structure(saved)
    for found, wanted in zip(jax.tree.leaves(result), jax.tree.leaves(saved), strict=True):
        assert is_prng_key(found) == is_prng_key(wanted)
        np.testing.assert_array_equal(words(found), words(wanted))


def test_a_flax_state_dict_and_an_abstract_template():
    saved = train_state(1, steps=1)
    result = restore(
        auto, jax.eval_shape(lambda: saved), flax.serialization.to_state_dict(saved), load
    )
    assert jax.tree.all(jax.tree.map(np.array_equal, result, saved))


@pytest.mark.parametrize(
    ("walk", "like", "saved", "path", "first", "second"),
    [
        (weight, Dense(a), Mxfp4(u8, u8), "", Case("float"), Case("mxfp4")),
        (linear, Linear(a, a), Linear(a, None), "b", Present(True), Present(False)),
        (linear, Linear(a, None), Linear(a, a), "b", Present(False), Present(True)),
        (sequence(weight), [Dense(a)], [Dense(a)] * 2, "", Length(1), Length(2)),
        (auto, Attention(8, Linear(a, a)), Attention(4, Linear(a, a)), "heads", Int(8), Int(4)),
        (linear, Linear(a, a), Linear(a, u8), "b", (2, 3), (4,)),
        (auto, np.zeros(()), np.zeros(1), "", (), (1,)),
        (linear, Linear(a, a), Linear(a, a.astype("float64")), "b", "float32", "float64"),
        (auto, {"x": 1, "y": 2}, {"x": 1}, "y", 2, None),
        (auto, {"x": 1}, {"x": 1, "y": 2}, "y", None, 2),
        (auto, {"x": a}, {"x": u8, "a": 2}, "x", (2, 3), (4,)),
        (auto, {"x": {}}, {"x": []}, "x", Int(0), Length(0)),
        (auto, {"x": 1}, {"x": [1]}, "x", 1, [1]),
        (auto, jax.random.key(0), i32, "", "key<fry>", "int32"),
        (auto, jax.random.key(0), np.zeros(4, "uint32"), "", (2,), (4,)),
    ],
)
def test_mismatches_are_found_before_loading(walk, like, saved, path, first, second):
    with pytest.raises(
        MismatchError, match=r"the template has .*, but the checkpoint has"
    ) as caught:
        restore(walk, like, stored(walk, saved), pytest.fail)
    error = caught.value
    assert (error.path, error.first, error.second) == (Path.parse(path), first, second)


@pytest.mark.parametrize(
    ("like", "found", "expected"),
    [
        (0, np.array(7, "int32"), 7),
        (0.0, 2, 2.0),
        ("", "s", "s"),
        (False, np.array(True), True),
        (np.float32(0), np.array(1.5, "float32"), np.float32(1.5)),
        (np.int8(0), -128, np.int8(-128)),
        (np.zeros((), "float32"), 0.1, np.array(0.1, "float32")),
        (Const.int("u64", 0), np.array(2**64 - 1, "uint64"), Const.int("u64", 2**64 - 1)),
        (Const.int("i32", 0), 5, Const.int("i32", 5)),
    ],
)
def test_scalars_come_in_the_templates_type(like, found, expected):
    assert repr(restore(auto, like, found, load)) == repr(expected)


@pytest.mark.parametrize(
    ("like", "found"),
    [
        (0, 1.5),
        (0, True),
        ("", b""),
        (0, i32),
        (0, np.array(1.5)),
        (0.0, 2**53 + 1),
        (a, 1.0),
        (np.zeros((), "uint8"), 300),
        (np.zeros((), "float16"), 1e6),
        (np.float32(0), np.array(1.0)),
        (Const.int("i32", 0), np.array(1, "int64")),
    ],
)
def test_scalars_that_do_not_fit(like, found):
    with pytest.raises(MismatchError):
        restore(auto, like, found, pytest.fail)


@pytest.mark.parametrize("heads", [{}, {"heads": 8}, {"heads": np.array(8)}])
def test_a_template_supplies_reports_that_were_not_stored(heads):
    like = Attention(8, Linear(a, None))
    result = restore(auto, like, Names(heads, qkv=Names(w=a + 1)), load)
    assert result.heads == 8 and result.qkv.b is None and (result.qkv.w == a + 1).all()


@pytest.mark.parametrize("heads", [4, np.array(4), "8"])
def test_a_report_is_checked_against_a_plain_scalar(heads):
    with pytest.raises(MismatchError, match=r"^heads: "):
        restore(auto, Attention(8, Linear(a, None)), Record(heads=heads, qkv={"w": a}), load)
