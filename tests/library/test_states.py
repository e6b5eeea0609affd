"""States as training loops have them, and the templates that a new loop offers."""

import argparse
import collections
import dataclasses
import enum
import math
import random
from pathlib import Path
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import linen, nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import v1
from safetensors.numpy import save_file

import ptreecli as pt
from ptreecli.errors import FormatError, MismatchError, RefusalError
from ptreecli.tree.nodes import Noted
from ptreecli.walks import Case
from tests.support import assert_same, normal, saved

W = normal((2, 3))


class Phase(enum.Enum):
    WARM_UP, DECAY = 1, 2


class Mode(enum.Flag):
    A, B = 1, 2


def objects(n):
    return {
        "args": argparse.Namespace(out=Path("a" * n), resume=Path("b") if n > 1 else None),
        "more": SimpleNamespace(
            dtype=[torch.half, torch.bfloat16][n % 2], on=torch.device("cpu", n)
        ),
        "seen": set(range(n - 1)),
        "frozen": frozenset({n}),
        "losses": collections.deque(map(float, range(n - 1)), maxlen=n),
        "dtype": np.dtype(f"i{n}"),
    }


@pytest.mark.parametrize("name", ["a.zarr", "a.safetensors"])
@pytest.mark.parametrize("like", [None, objects(1)], ids=["alone", "template"])
def test_objects_come_back(name, like, tmp_path):
    loaded = pt.load(saved(tmp_path / name, objects(4)), like=like)
    assert loaded == objects(4) and loaded["losses"].maxlen == 4
    assert all(type(loaded[key]) is type(x) for key, x in objects(4).items())


def test_objects_come_back_from_orbax_with_a_template(tmp_path):
    assert pt.load(saved(tmp_path / "a", objects(4), format="orbax"), like=objects(2)) == objects(4)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda x: x.gauss()),
        (np.random.RandomState, lambda x: x.normal()),
        *[
            (lambda n, bits=bits: np.random.Generator(bits(n)), lambda x: x.random(dtype="f4"))
            for bits in (np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64)
        ],
        (np.random.default_rng, lambda x: x.spawn(1)[0].random()),
        (lambda n: torch.Generator().manual_seed(n), lambda x: torch.randn((), generator=x)),
    ],
)
def test_generators_go_on(make, draw, tmp_path):
    draw(generator := make(1))
    path = saved(tmp_path / "a", [generator])
    assert draw(pt.load(path)[0]) == draw(pt.load(path, like=[make(2)])[0]) == draw(generator)


def test_a_checkpoint_cannot_name_what_to_make(tmp_path):
    assert pt.load(saved(tmp_path / "a", [Noted([Case("os.system")], "true")])) == ["true"]
    with pytest.raises(FormatError, match=r"not the values of a torch\.dtype"):
        pt.load(saved(tmp_path / "b", [Noted([Case("torch.dtype")], "load")]))


@dataclasses.dataclass
class Progress:
    history: list
    best: float | None
    phase: Phase
    mode: Mode
    patience: int | None


def test_a_new_state_takes_what_it_could_not_know(tmp_path):
    later = Progress([{"loss": 0.5}, {"loss": 0.25}], 0.25, Phase.DECAY, Mode.A | Mode.B, None)
    path = saved(tmp_path / "a", later)
    for history in ([], [{"loss": 9.0}]):
        assert pt.load(path, like=Progress(history, None, Phase.WARM_UP, Mode(0), 3)) == later
    with pytest.raises(MismatchError, match="'DECAY', which is no member of Mode"):
        pt.load(path, like=dataclasses.replace(later, phase=Mode.A))


@pytest.mark.parametrize(
    ("like", "stored"), [(None, W), ([W], [W, W]), ([], [Phase.DECAY]), ([], [optax.EmptyState()])]
)
def test_weights_and_unknown_types_still_need_their_place(like, stored, tmp_path):
    with pytest.raises(MismatchError):
        pt.load(saved(tmp_path / "a", {"x": stored}), like={"x": like})


def test_a_new_optimiser_gets_its_moments(tmp_path):
    weight = torch.nn.Parameter(torch.ones(3))
    old, new = torch.optim.Adam([weight]), torch.optim.Adam([weight])
    weight.square().sum().backward()
    old.step()
    path = saved(tmp_path / "a", {"w": weight, "adam": old.state_dict(), "best": weight[0]})
    loaded = pt.load(path, into={"w": weight, "adam": new.state_dict(), "best": None})
    new.load_state_dict(loaded["adam"])
    torch.testing.assert_close(new.state[weight], old.state[weight], rtol=0, atol=0)
    assert torch.equal(loaded["best"], weight[0])


class Tied(nnx.Module):
    def __init__(self, seed):
        self.embed, self.head = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed + n)) for n in (0, 9))
        self.head.kernel = self.embed.kernel
        self.again = self.embed


@pytest.mark.parametrize(
    "as_saved", [lambda x: x, nnx.state, lambda x: nnx.to_pure_dict(nnx.state(x))]
)
def test_what_nnx_holds_twice_stays_one(as_saved, tmp_path):
    path = saved(tmp_path / "a", {"model": as_saved(Tied(0)), "step": 3})
    loaded = pt.load(path, like={"model": Tied(1), "step": int})
    model = loaded["model"]
    assert model.head.kernel is model.embed.kernel and model.again is model.embed
    assert_same(jax.tree.leaves(model), jax.tree.leaves(Tied(0)))
    assert loaded["step"] == 3


def test_nnx_weights_that_were_saved_apart_are_not_tied(tmp_path):
    model = Tied(0)
    model.head.kernel = nnx.Param(jnp.ones((2, 2)))
    with pytest.raises(RefusalError, match=r"head\.kernel.*tied-apart"):
        pt.load(saved(tmp_path / "a", model), like=Tied(1))
    loaded = pt.load(tmp_path / "a", like=Tied(1), allow="tied-apart")
    assert_same(jax.tree.leaves(loaded), jax.tree.leaves(model))


def test_a_weak_type_is_kept(tmp_path):
    rows = NamedSharding(Mesh(jax.devices(), ("x",)), PartitionSpec("x"))
    state = [jnp.asarray(0.1), jax.device_put(jnp.full(8, 0.1), rows), jnp.float32(0.1)]
    loaded = pt.load(saved(tmp_path / "a", state), like=state)
    about = [[(x.weak_type, x.committed, x.sharding) for x in each] for each in (loaded, state)]
    assert about[0] == about[1]
    assert (loaded[0] * jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16


def boxed(seed):
    init = linen.with_partitioning(linen.initializers.normal(), (None, "model"))
    return linen.Dense(3, kernel_init=init).init(jax.random.key(seed), W.T)["params"]


@pytest.mark.parametrize("make", [boxed, lambda seed: nnx.Linear(2, 3, rngs=nnx.Rngs(seed))])
def test_plain_weights_go_into_boxes_and_back(make, tmp_path):
    weights = {"a.bias": W[0], "a.kernel": W}
    save_file(weights, tmp_path / "a.safetensors")
    model = pt.load(tmp_path / "a.safetensors", like={"a": make(0)})
    assert jax.tree.structure(model) == jax.tree.structure({"a": make(0)})
    assert_same(jax.tree.leaves(model), [W[0], W])
    zeros = jax.tree.map(np.zeros_like, weights)
    assert_same(pt.load(saved(tmp_path / "b", model), like=zeros), weights)


def shared(seed):
    pair = [eqx.nn.Linear(2, 2, key=key) for key in jax.random.split(jax.random.key(seed))]
    tied = eqx.nn.Shared(pair, lambda pair: pair[1].weight, lambda pair: pair[0].weight)
    mlp = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed))
    return collections.OrderedDict(tied=tied, mlp=mlp, drop=eqx.nn.Dropout(seed / 3))


def test_equinox_models_load_from_either_file(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "a.eqx", shared(1))
    theirs = eqx.tree_deserialise_leaves(tmp_path / "a.eqx", shared(2))
    for path, wanted in (
        (tmp_path / "a.eqx", theirs),
        (saved(tmp_path / "b", shared(1)), shared(1)),
    ):
        loaded = pt.load(path, like=shared(2))
        assert_same(*[jax.tree.leaves(eqx.filter(x, eqx.is_array_like)) for x in (loaded, wanted)])
        assert_same(loaded["tied"]()[1].weight, wanted["tied"]()[0].weight)
    with pytest.raises(MismatchError, match="has 4 leaves, but the file has 9"):
        pt.load(tmp_path / "a.eqx", like=shared(2)["mlp"])


def test_orbaxs_metadata_and_types_are_templates(tmp_path):
    rows = NamedSharding(Mesh(jax.devices()[:2], ("x",)), PartitionSpec("x"))
    state = {"w": jax.device_put(W, rows), "host": [W], "step": 3, "name": "a"}
    (checkpointer := ocp.PyTreeCheckpointer()).save(path := tmp_path / "a", state)
    metadata = checkpointer.metadata(path)
    for like in (metadata, metadata.item_metadata.tree, v1.metadata(path, None)):
        assert_same(loaded := pt.load(path, like=like), state)
        assert loaded["w"].sharding == rows
    assert_same(pt.load(path, like=state | {"step": int, "name": str}), state)
    with pytest.raises(MismatchError, match="any elements to keep"):
        pt.load(path, like=state | {"epoch": int}, missing="keep")


@pytest.mark.parametrize("optimiser", [optax.lbfgs(), optax.contrib.reduce_on_plateau()])
def test_an_infinite_scalar_is_no_divergence(optimiser, tmp_path):
    state = {"optimiser": optimiser.init(W), "best": math.inf}
    assert pt.validate(saved(tmp_path / "a", state), finite=True, strict=True).ok
    for n, bad in enumerate([math.nan, np.float32("nan"), np.full(2, np.inf)]):
        assert not pt.validate(saved(tmp_path / str(n), state | {"x": bad}), finite=True).ok


def test_a_new_optimiser_gets_its_moments_from_an_orbax_run(tmp_path):
    weight = torch.nn.Parameter(torch.ones(4))
    weight.grad = torch.ones(4)
    old, new = torch.optim.Adam([weight]), torch.optim.Adam([weight])
    old.step()
    losses = {"by_step": {10: 0.5, -1: 0.25}, "by_name": {"10": 0.5}}
    with pt.Run(tmp_path, format="orbax") as run:
        run.save(1, {"w": weight, "adam": old.state_dict(), **losses})
        state = run.load(into={"w": weight, "adam": new.state_dict(), "by_step": {}, "by_name": {}})
    new.load_state_dict(state["adam"])
    torch.testing.assert_close(new.state[weight], old.state[weight], rtol=0, atol=0)
    assert losses.items() <= state.items()
    theirs = ocp.PyTreeCheckpointer().restore(tmp_path / "1/state"), v1.load(tmp_path / "1")
    assert [each["by_step"] for each in theirs] == [{"10": 0.5, "-1": 0.25}] * 2


@pytest.mark.parametrize("by_orbax", [False, True])
def test_a_new_optimiser_is_a_template_by_itself(by_orbax, tmp_path):
    weight = torch.nn.Parameter(torch.ones(4))
    weight.grad = torch.ones(4)
    old, new = torch.optim.Adam([weight]), torch.optim.Adam([weight])
    old.step()
    state = jax.tree.map(lambda x: x.numpy() if torch.is_tensor(x) else x, old.state_dict())
    (ocp.PyTreeCheckpointer().save if by_orbax else pt.save)(tmp_path / "a", state)
    new.load_state_dict(pt.load(tmp_path / "a", like=new.state_dict()))
    torch.testing.assert_close(new.state[weight], old.state[weight], rtol=0, atol=0)
