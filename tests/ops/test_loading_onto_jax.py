import json
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding, PartitionSpec as P, SingleDeviceSharding

import ptreecli as pt
from ptreecli.errors import MismatchError, UsageError
from tests.ops.sharding_support import watching
from tests.support import assert_same, normal, saved

SPECS = {"both": P("a", "b"), "rows": P(("a", "b"), None), "columns": P(None, "b"), "whole": P()}


def mesh_of(*shape):
    return jax.sharding.Mesh(np.array(jax.devices()).reshape(shape), ("a", "b"))


def described(array, sharding):
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def assert_same_shards(ours, theirs):
    assert ours.sharding == theirs.sharding
    for mine, shard in zip(ours.addressable_shards, theirs.addressable_shards, strict=True):
        assert (mine.device, mine.index) == (shard.device, shard.index)
        assert_same(mine.data, shard.data)


@pytest.fixture(scope="module")
def tree():
    arrays = {name: normal((16, 24), seed) for seed, name in enumerate(SPECS)}
    arrays["columns"] = arrays["columns"].astype(jnp.bfloat16)
    return {n: jax.device_put(a, NamedSharding(mesh_of(2, 4), SPECS[n])) for n, a in arrays.items()}


@pytest.fixture(scope="module")
def by_orbax(tree, tmp_path_factory):
    path = tmp_path_factory.mktemp("orbax") / "ckpt"
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    return path


@pytest.mark.parametrize("target", ["4x2", "one device"])
def test_a_2x4_checkpoint_loads_as_orbax_restores_it(tree, by_orbax, target):
    def sharding(name):
        one = SingleDeviceSharding(jax.devices()[5])
        return NamedSharding(mesh_of(4, 2), SPECS[name]) if target == "4x2" else one

    like = {name: described(array, sharding(name)) for name, array in tree.items()}
    ours, theirs = pt.load(by_orbax, like=like), ocp.StandardCheckpointer().restore(by_orbax, like)
    for name in tree:
        assert_same_shards(ours[name], theirs[name])
        assert_same(ours[name], tree[name])


def test_orbax_restores_saved_shards_and_the_notes_agree(tree, by_orbax, tmp_path):
    path = saved(tmp_path / "orbax", tree, format="orbax")
    restored = ocp.StandardCheckpointer().restore(path, tree)
    ours, theirs = pt.open(saved(tmp_path / "a.zarr", tree)), pt.open(by_orbax)
    for name, array in tree.items():
        assert_same_shards(restored[name], array)
        assert ours[name].facts.notes == theirs[name].facts.notes
        assert ours[name].tile == array.addressable_shards[0].data.shape


class State(TrainState):
    key: jax.Array


def test_a_train_state_comes_back_ready_to_train(tmp_path):
    model, x = linen.Dense(8), normal((4, 4))
    mesh, tx = mesh_of(2, 4), optax.adam(0.1)

    def fresh(seed):
        params = model.init(jax.random.key(seed), x)
        params = jax.device_put(params, NamedSharding(mesh, P("b")))
        return State.create(apply_fn=model.apply, params=params, tx=tx, key=jax.random.key(seed))

    @jax.jit
    def train(state):
        key, noise = jax.random.split(state.key)
        inputs = x + jax.random.normal(noise, x.shape)
        grads = jax.grad(lambda params: state.apply_fn(params, inputs).var())(state.params)
        return state.apply_gradients(grads=grads, key=key)

    state = train(fresh(0))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", state)
    for path in (tmp_path / "orbax", saved(tmp_path / "a.zarr", state)):
        # A fresh state has arrays on the mesh, a Python step, and arrays that are free to move.
        for like in (fresh(1), state):
            loaded = pt.load(path, like=like)
            assert (loaded.step, loaded.key) == (1, state.key)
            assert_same(train(loaded).params, train(state).params)


def test_typed_keys_keep_their_generator_and_their_sharding(tmp_path):
    rows = pt.Placement.split(pt.Devices.jax(), 0)
    keys = jax.device_put(jax.random.split(jax.random.key(1, impl="rbg"), 8), rows.to_jax())
    path = saved(tmp_path / "a", {"k": keys})
    like = {"k": described(keys, keys.sharding)}
    for options in ({"like": {"k": keys}}, {"like": like}, {"placement": rows}):
        loaded = pt.load(path, **options)["k"]
        assert loaded.dtype == keys.dtype and (loaded == keys).all()
        assert loaded.sharding.is_equivalent_to(keys.sharding, 1)
    assert_same(pt.load(path)["k"], jax.random.key_data(keys))
    other = jax.random.split(jax.random.key(1, impl="unsafe_rbg"), 8)
    with pytest.raises(MismatchError, match=r"k: the template has key<urbg>, but .* key<rbg>"):
        pt.load(path, like={"k": other})


def test_a_template_from_eval_shape_lies_on_the_current_mesh(tmp_path):
    def make():
        return {"w": jax.sharding.reshard(jnp.arange(8.0), P("b")), "key": jax.random.key(1)}

    with jax.set_mesh(jax.make_mesh((2, 4), ("a", "b"))):
        made, like = make(), jax.eval_shape(make)
        loaded = pt.load(saved(tmp_path / "a", made), like=like)
    assert_same_shards(loaded["w"], made["w"])
    assert loaded["key"] == made["key"]
    with pytest.raises(UsageError, match="the template's mesh has no devices"):
        pt.load(tmp_path / "a", like=like)


def test_an_eval_shape_template_is_replicated_on_an_ordinary_current_mesh(tmp_path):
    def make():
        return {"w": jnp.arange(8.0), "key": jax.random.key(1)}

    with jax.set_mesh(jax.sharding.Mesh(np.array(jax.devices()), ("x",))):
        made, like = make(), jax.eval_shape(make)
        loaded = pt.load(saved(tmp_path / "a", made), like=like)
    assert_same_shards(loaded["w"], made["w"])
    assert loaded["key"] == made["key"]
    assert loaded["key"].sharding.device_set == set(jax.devices())
    assert type(pt.load(tmp_path / "a", like=like)["w"]) is np.ndarray


def test_a_stored_scalar_reaches_its_templates_sharding(tmp_path):
    sharding = NamedSharding(mesh_of(2, 4), P())
    like = {"step": jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding)}
    step = pt.load(saved(tmp_path / "a", {"step": 7}), like=like)["step"]
    assert (step.sharding, step.dtype, step.item()) == (sharding, jnp.int32, 7)


def test_what_jax_cannot_hold_is_refused_before_any_data_is_read(tmp_path):
    devices = pt.Devices.jax()
    rows, fine = pt.Placement.split(devices, 0), normal((8,))
    for n, (leaf, options, reason) in enumerate(
        [
            (normal((12,)), {}, "z: load: JAX cannot split axis 0, of extent 12, into 8"),
            (np.full(8, 2**40 + 1), {}, "z: load: JAX would narrow int64 to int32"),
            (fine, {"devices": [devices[0]]}, "needs the shards of all of this process's devices"),
        ]
    ):
        path = saved(tmp_path / str(n), {"a": fine, "z": leaf})
        with watching() as seen, pytest.raises(UsageError, match=reason):
            pt.load(path, placement=rows, **options)
        assert not seen.decodes


def test_arrays_without_elements_are_not_saved(tmp_path):
    deleted = jnp.ones(2)
    deleted.delete()

    def save(value):
        pt.save(tmp_path / "out", {"w": value})

    for action, reason in [
        (lambda: save(jax.ShapeDtypeStruct((2,), jnp.float32)), "has no elements"),
        (lambda: save(jax.eval_shape(lambda: jax.random.key(0))), "has no elements"),
        (lambda: jax.jit(save)(jnp.ones(2)), "tracer"),
        (lambda: save(deleted), "deleted"),
    ]:
        with pytest.raises(UsageError, match=f"w: save: .*{reason}"):
            action()


WORKER = """
import json, sys
import jax
import ptreecli as pt
from tests.ops.sharding_support import watching

address, path, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
jax.config.update("jax_cpu_collectives_implementation", None)  # Gloo would listen beyond loopback.
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
rows = pt.Placement.split(pt.Devices.jax(), 0).to_jax()
with watching() as seen:
    tree = pt.load(path, like={"w": jax.ShapeDtypeStruct((1024, 512), "int32", sharding=rows)})
copies = pt.Placement.on(pt.Devices.jax())
pt.save(path + ".copy", tree | {"same": pt.load(path, placement=copies)["w"]})
pt.save(f"{path}.{rank}", pt.load(path, placement=copies), process=(0, 1))
pt.save(f"{path}.local{rank}", jax.numpy.ones(2))
try:
    pt.save(f"{path}.half{rank}", tree, process=(0, 1))
except pt.PtreeError as error:
    ends = [[int(s.data[0, 0]), int(s.data[-1, -1])] for s in tree["w"].addressable_shards]
    print(json.dumps([ends, seen.bytes, error.summary]))
"""


def test_two_processes_each_read_and_write_their_half(tmp_path, pytestconfig):
    whole = np.arange(1024 * 512, dtype=np.int32).reshape(1024, 512)
    path = saved(tmp_path / "a.zarr", {"w": whole})
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    options = {"env": environment, "cwd": pytestconfig.rootpath, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", WORKER, address, path]
    workers = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        printed = [json.loads(worker.communicate(timeout=120)[0]) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for (ends, read, refusal), half in zip(printed, whole.reshape(2, 2, -1), strict=True):
        assert ends == half[:, [0, -1]].tolist()
        assert half.nbytes < read < 1.01 * half.nbytes
        assert refusal == "w: save: this process holds only some of the shards"
    assert_same(pt.load(f"{path}.copy"), {"w": whole, "same": whole})
    assert_same(pt.load(f"{path}.1"), {"w": whole})
    assert_same(pt.load(f"{path}.local1"), np.ones(2, np.float32))
