"""Saving an object stores all that JAX finds in it."""

import dataclasses
import functools
from collections.abc import Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli import walks
from ptreecli.errors import MismatchError, UsageError
from ptreecli.tree.values import is_prng_key, sort_of
from tests.support import FIXTURES, assert_same, normal, saved


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs) for _ in range(11)])
        self.head = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.relu, nnx.Dropout(0, rngs=rngs))
        self.named = nnx.Dict(norm=nnx.BatchNorm(2, rngs=rngs), activation=nnx.relu)


@dataclasses.dataclass
class Late(nnx.Module):
    width: int
    rngs: nnx.Rngs

    def __post_init__(self):
        self.layer = nnx.Linear(self.width, 2, rngs=self.rngs)


class Block(eqx.Module):
    layers: list
    dtype: type = jnp.float32


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Keyless:
    w: object
    name: str = "keyless"

    def tree_flatten(self):
        return [self.w], self.name

    @classmethod
    def tree_unflatten(cls, name, children):
        return cls(*children, name)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Settings:
    width: int = 2


@jax.tree_util.register_pytree_node_class
class Tagged(dict):
    def __init__(self, members, tag):
        super().__init__(members)
        self.tag = tag

    def tree_flatten(self):
        return [dict(self), self.tag], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@jax.tree_util.register_pytree_with_keys_class
class Table(Mapping):
    def __init__(self, title, rows):
        self.title, self.rows = title, rows

    __getitem__ = property(lambda self: self.rows.__getitem__)
    __iter__ = property(lambda self: self.rows.__iter__)
    __len__ = property(lambda self: self.rows.__len__)

    def tree_flatten_with_keys(self):
        return [(jax.tree_util.DictKey(k), v) for k, v in self.items()], (self.title, tuple(self))

    @classmethod
    def tree_unflatten(cls, static, children):
        return cls(static[0], dict(zip(static[1], children, strict=True)))


GELU = functools.partial(jax.nn.gelu, approximate=False)
ADAM = optax.MultiSteps(optax.inject_hyperparams(optax.adamw)(1e-3), 2).gradient_transformation()


def block(seed):
    mlp = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed))
    return Block([mlp, jax.nn.relu, GELU, eqx.nn.Lambda(jnp.tanh), eqx.nn.Dropout(seed / 4)])


def linen_state(seed):
    init = linen.with_partitioning(linen.initializers.normal(), (None, "model"))
    variables = linen.Dense(2, kernel_init=init).init(jax.random.key(seed), normal((1, 2)))
    return TrainState.create(apply_fn=len, params=linen.FrozenDict(variables), tx=ADAM)


OBJECTS = {
    "nnx module": Net,
    "nnx dataclass": lambda seed: Late(2, nnx.Rngs(seed)),
    "nnx split": lambda seed: nnx.split(Net(seed)),
    "nnx optimiser": lambda seed: nnx.ModelAndOptimizer(Late(2, nnx.Rngs(seed)), ADAM),
    "linen and optax": linen_state,
    "equinox": block,
    "equinox state": lambda seed: eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "b", mode="batch"),
    "static fields": lambda seed: released(seed),
    "dict with more": lambda seed: Tagged({"w": normal(2, seed)}, normal(3, seed)),
    "mapping with more": lambda seed: Table("t", {"w": normal(2, seed)}),
}


def data(value):
    leaves = filter(sort_of, jax.tree.leaves(value))
    return [jax.random.key_data(x) if is_prng_key(x) else x for x in leaves]


def assert_walks_as_jax(value):
    walked, wanted = walks.flatten(walks.auto, value)[0], filter(sort_of, jax.tree.leaves(value))
    assert sorted(map(id, walked)) == sorted(map(id, wanted))


@pytest.mark.parametrize("name", OBJECTS)
def test_all_of_an_object_is_stored(name, tmp_path):
    value, fresh = OBJECTS[name](1), OBJECTS[name](2)
    assert_walks_as_jax(value)
    loaded = pt.load(saved(tmp_path / "a", value), like=fresh)
    assert jax.tree.structure(loaded) == jax.tree.structure(fresh)
    assert_same(data(loaded), data(value))


def nests(inner):
    lists = st.lists(inner, max_size=3)
    return st.one_of(
        lists.map(lambda xs: nnx.List(map(nnx.data, xs))),
        lists.map(lambda xs: Block([*xs, jax.nn.relu])),
        inner.map(lambda x: Table("t", {"x": x})),
        st.builds(Tagged, st.dictionaries(st.sampled_from("ab"), inner), inner),
        lists.map(tuple),
    )


@given(st.recursive(st.builds(np.ones, st.just(2)) | st.none(), nests, max_leaves=8))
def test_any_nesting_gives_the_leaves_of_jax(value):
    assert_walks_as_jax(value)


def test_functions_come_from_the_template(tmp_path):
    model, x = block(1), normal(2)
    for name, value in {
        "whole": model,
        "filtered": eqx.filter(model, callable, inverse=True),
    }.items():
        loaded = pt.load(saved(tmp_path / name, value), like=block(2))
        assert loaded.layers[2] is GELU
        assert_same(loaded.layers[0](x), model.layers[0](x))


@pytest.mark.parametrize("value", [{"f": len}, ADAM, Block([functools.partial(max, normal(2))])])
def test_other_functions_are_refused(value, tmp_path):
    with pytest.raises(UsageError, match="cannot walk"):
        pt.save(tmp_path / "a", value)


def test_arrays_beside_the_fields_of_a_dataclass_are_state(tmp_path):
    @dataclasses.dataclass
    class Plain:
        seed: int

        def __post_init__(self):
            self.me, self.layers = self, [{"w": normal(2, self.seed)}]

    template = Plain(2)
    assert_same(pt.load(saved(tmp_path / "a", Plain(1)), like=template).layers, Plain(1).layers)
    assert_same(template.layers, Plain(2).layers)


def released(seed):
    return [Keyless(normal(2, seed)), Settings(), nnx.Dict(a=nnx.Param(normal(2, seed)), n=3)]


def test_objects_that_the_first_release_saved_load_if_they_are_whole():
    folder = FIXTURES / "golden/objects"
    assert_same(data(pt.load(folder / "whole.npz", like=released(2))), data(released(1)))
    with pytest.raises(MismatchError, match=r"1\.width"):
        pt.load(folder / "whole.npz", like=[released(2)[0], Settings(3), released(2)[2]])
    with pytest.raises(MismatchError, match=r"layer\.bias.*the checkpoint has nothing"):
        pt.load(folder / "lacking.npz", like=Late(2, nnx.Rngs(0)))


def test_orbax_restores_an_exported_module_into_its_state(tmp_path):
    source, model = Net(0), Net(1)
    for each in (source, model):
        each.plain = nnx.Sequential(nnx.relu, nnx.Dropout(0), nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
        each.plain.layers[2].bias = nnx.data(None)
    pt.save(tmp_path / "saved.zarr", source)
    pt.convert(tmp_path / "saved.zarr", tmp_path / "export", format="orbax")
    for state in (
        ocp.StandardCheckpointer().restore(tmp_path / "export", nnx.state(model)),
        pt.load(tmp_path / "saved.zarr", like=nnx.state(model)),
    ):
        weights = [nnx.filter_state(each, nnx.Param) for each in (state, nnx.state(source))]
        assert jax.tree.all(jax.tree.map(np.array_equal, *weights))


def test_a_module_that_orbax_saved_with_its_empty_parts_loads(tmp_path):
    source, model = (nnx.List([nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(n))]) for n in (0, 1))
    ocp.PyTreeCheckpointer().save(tmp_path / "saved", {"layers": source})
    loaded = pt.load(tmp_path / "saved", like={"layers": model})["layers"]
    assert np.array_equal(loaded[0].kernel[...], source[0].kernel[...])
