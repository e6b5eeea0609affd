"""Training goes on from an Orbax step that has been through ptree, with its script unchanged."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint.experimental import v1

import ptreecli as pt
from tests.support import assert_same, normal, snapshot

# Not in the devices' own order, which a restore without a target must find again.
MESH = Mesh(np.array(jax.devices()[::-1]).reshape(2, 4), ("data", "model"))
ITEMS = ("state", "rng", "config", "data")


class IteratorHandler(ocp.CheckpointHandler):
    """Like those of data loaders: a few files, and a folder of them."""

    def save(self, directory, args):
        (directory / "workers").mkdir()
        (directory / "position").write_text(str(args.position))
        (directory / "workers" / "0.bin").write_bytes(bytes(range(256)))

    def restore(self, directory, args=None):
        assert (directory / "workers" / "0.bin").read_bytes() == bytes(range(256))
        return int((directory / "position").read_text())


@ocp.args.register_with_handler(IteratorHandler, for_save=True, for_restore=True)
@dataclasses.dataclass
class Iterator(ocp.args.CheckpointArgs):
    position: int = 0


class Model(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(8, 8, rngs=rngs) for _ in range(2)])
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.dropout(self.layers[0](x)))


@nnx.jit
def train_step(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: jnp.square(model(x) - x).mean())(model))


def placed(array):
    spec = PartitionSpec("data", "model") if array.ndim == 2 else PartitionSpec()
    return jax.device_put(array, NamedSharding(MESH, spec))


def train(folder, until):
    """A script as users have it: it goes on from the latest step that it finds."""
    model = Model(nnx.Rngs(0))
    both = model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    nnx.update(both, jax.tree.map(placed, nnx.state(both)))
    key, config, position = jax.random.key(7), {"scale": 0.5}, 0
    with ocp.CheckpointManager(folder, item_names=ITEMS) as manager:
        if (done := manager.latest_step()) is not None:
            wanted = ocp.args.Composite(
                state=ocp.args.StandardRestore(nnx.state(both)),
                rng=ocp.args.JaxRandomKeyRestore(),
                config=ocp.args.JsonRestore(),
                data=Iterator(),
            )
            found = manager.restore(done, args=wanted)
            nnx.update(both, found.state)
            key, config, position = found.rng, found.config, found.data
        for _ in range(done or 0, until):
            key, use = jax.random.split(key)
            noise = np.asarray(jax.random.normal(use, (4, 8)))
            train_step(*both, placed(normal((4, 8), position) + config["scale"] * noise))
            position += 1
        saved = ocp.args.Composite(
            state=ocp.args.StandardSave(nnx.state(both)),
            rng=ocp.args.JaxRandomKeySave(key),
            config=ocp.args.JsonSave(config),
            data=Iterator(position),
        )
        manager.save(until, args=saved)
    return described(nnx.state(both))


def described(tree):
    """All that a program could tell apart about restored arrays."""

    def facts(array):
        is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
        words = np.asarray(jax.random.key_data(array) if is_key else array)
        return type(array), str(array.dtype), getattr(array, "sharding", None), words.tobytes()

    return {path: facts(array) for path, array in jax.tree.leaves_with_path(tree)}


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("run"), 2)
    return folder / "2"


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), 4)


@pytest.fixture(params=["directly", "step.zarr", "step.ocdbt"])
def converted(request, ptree, step, tmp_path):
    source = step
    if request.param != "directly":
        source = tmp_path / request.param
        assert ptree("convert", step, source).err == ""
        ptree("validate", source, "--strict")
    done = ptree("convert", source, tmp_path / "run/2", "--to=orbax", "--keep-sharding", "--json")
    assert (done.json["left_out"], done.err) == ([], "")
    return tmp_path / "run/2"


def test_training_resumes_bit_for_bit(step, converted, uninterrupted):
    for item in ("rng", "data"):
        assert snapshot(converted / item) == snapshot(step / item)
    assert train(converted.parent, 4) == uninterrupted


def shapes_of(step):
    return jax.eval_shape(lambda x: x, ocp.StandardCheckpointer().restore(step / "state"))


RESTORES = {
    "standard": lambda step: ocp.StandardCheckpointer().restore(step / "state"),
    "pytree": lambda step: ocp.PyTreeCheckpointer().restore(step / "state"),
    "shapes": lambda step: ocp.StandardCheckpointer().restore(step / "state", shapes_of(step)),
    "v1": lambda step: v1.load(step),
    "v1 shapes": lambda step: v1.load(step, shapes_of(step)),
}


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_every_way_of_restoring_gives_the_same(step, converted):
    for name, restore in RESTORES.items():
        assert described(restore(converted)) == described(restore(step)), name


def test_without_the_option_the_output_is_portable_and_a_note_names_it(ptree, step, tmp_path):
    assert "--keep-sharding" in ptree("convert", step, tmp_path / "2", "--to=orbax").err
    of_keys = json.loads((tmp_path / "2/state/_sharding").read_text()).values()
    assert {json.loads(each)["device_mesh"]["mesh"]["id"] for each in of_keys} == {0}
    assert len(of_keys) == sum(bool(x.facts.prng_impl) for _, x in pt.open(step).contents.arrays)
    assert snapshot(tmp_path / "2/rng") == snapshot(step / "rng")


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_edits_keep_or_replace_shardings_or_say_that_they_cannot(ptree, step, tmp_path):
    (recipe := tmp_path / "r.toml").write_text('[[step]]\ntranspose = "0.layers.1.kernel"')
    edits = ("--cast=bf16", "--set=state.1.step.value=0", "--recipe", recipe)
    done = ptree("convert", step, tmp_path / "a", "--to=orbax", "--keep-sharding", *edits)
    assert "0.layers.1.kernel" in done.err.replace('"', "") and "no sharding" in done.err
    state = RESTORES["pytree"](tmp_path / "a")
    kernel, count = state["0"]["layers"]["0"]["kernel"]["value"], state["1"]["step"]["value"]
    assert (kernel.dtype, kernel.sharding.mesh, count.sharding.mesh) == (jnp.bfloat16, MESH, MESH)
    assert count == 0
    other = ("--mesh=x=8", "--shard=0.**.kernel=-,x", "--keep-sharding")
    ptree("convert", step, tmp_path / "b", "--to=orbax", *other)
    kernel = RESTORES["pytree"](tmp_path / "b")["0"]["layers"]["0"]["kernel"]["value"]
    assert kernel.sharding.spec == PartitionSpec(None, "x")


def test_a_tree_saved_with_its_checkpoints_companions_resumes(step, tmp_path, uninterrupted):
    output = tmp_path / "run/2"
    pt.save(output, pt.load(step), format="orbax", companions=step, keep_sharding=True)
    assert described(v1.load(output)) == described(v1.load(step))
    assert train(output.parent, 4) == uninterrupted


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_an_array_that_is_cast_in_memory_keeps_its_sharding(step, tmp_path):
    tree = pt.edits.cast(pt.load(step), "bf16")
    pt.save(tmp_path / "a", tree, format="orbax", companions=step, keep_sharding=True)
    kernel = RESTORES["pytree"](tmp_path / "a")["0"]["layers"]["0"]["kernel"]["value"]
    assert (kernel.dtype, kernel.sharding.mesh) == (jnp.bfloat16, MESH)


def test_items_that_have_no_room_are_named_unless_dropped(ptree, step, tmp_path):
    done = ptree("convert", step, tmp_path / "a.safetensors", "--json")
    assert [each["name"] for each in done.json["left_out"]] == ["data", "rng"]
    assert "left out data, rng" in done.err
    left_out = pt.convert(step, tmp_path / "b.safetensors", drop="data").left_out
    assert [each["name"] for each in left_out] == ["rng"]
    ptree("convert", step, tmp_path / "c", "--to=orbax", "--drop=data", "--drop=config")
    handlers = json.loads((tmp_path / "c/_CHECKPOINT_METADATA").read_text())["item_handlers"]
    assert handlers.keys() == {"state", "rng"} and not (tmp_path / "c/data").exists()


def test_validate_and_diff_say_what_they_did_not_look_at(ptree, step):
    assert [e["name"] for e in ptree("validate", step, "--json").json["left_out"]] == [
        "data",
        "rng",
    ]
    assert "not checked: data, rng" in ptree("validate", step).out
    assert "not compared: config, data, rng" in ptree("diff", step, step).err


def test_a_damaged_companion_in_a_native_checkpoint_is_found(ptree, step, tmp_path):
    ptree("convert", step, native := tmp_path / "a.zarr")
    (native / "%files/data%2Fposition/c/0").write_bytes(b"3" + bytes(4))
    assert "checksum" in ptree("validate", native, status=1).out
    ptree("convert", native, tmp_path / "out", "--to=orbax", status=2, saying="fails its checksum")


def test_force_replaces_the_items_too(ptree, step, tmp_path):
    shutil.copytree(step, output := tmp_path / "out")
    (output / "data/position").write_text("99")
    (output / "data/old").write_text("of the step that is replaced")
    ptree("convert", step, output, "--to=orbax", "--force")
    assert snapshot(output / "data") == snapshot(step / "data")


@pytest.mark.parametrize("name", [".DS_Store", "._metadata"])
def test_litter_in_an_item_is_ignored(ptree, step, tmp_path, name):
    shutil.copytree(step, copy := tmp_path / "2")
    for item in ("", "config", "data", "state"):
        (copy / item / name).write_bytes(b"\0\5\x16\7")
    assert ptree("convert", copy, tmp_path / "out", "--to=orbax", "--json").json["left_out"] == []
    assert pt.open(tmp_path / "out").attachments == {"config": {"scale": 0.5}}
    assert not list((tmp_path / "out").rglob(name))


def test_the_name_of_the_only_item_is_a_prefix_too(ptree, tmp_path):
    trees = {"params": {"w": normal((3,)), "step": 5}, "opt_state": {"mu": normal((3,), 1)}}
    items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(both := tmp_path / "both", ocp.args.Composite(**items))
    ptree("convert", both, one := tmp_path / "one", "--to=orbax", "--drop=opt_state")
    assert ptree("get", one, "params.step").out == ptree("get", one, "step").out == "5\n"
    assert "params.w" in pt.open(one)
    ptree("diff", both, one, "--select=params")
    ptree("convert", one, zero := tmp_path / "zero", "--to=orbax", "--set=params.step=0")
    assert_same(pt.load(zero), {"w": normal((3,)), "step": 0})
    ptree("merge", both, zero, "--overwrite", "-o", tmp_path / "merged")
    assert_same(pt.load(tmp_path / "merged"), trees | {"params": pt.load(zero)})
    edits = ("--select=params.w", "--cast=params.w=f16", "--rename=w=params.w")
    ptree("convert", one, tmp_path / "nested.zarr", *edits)
    assert_same(pt.load(tmp_path / "nested.zarr"), {"params": {"w": normal((3,)).astype("f2")}})


def test_a_merge_names_the_items_that_lose(ptree, tmp_path):
    for position in (1, 2):
        items = {
            "state": ocp.args.StandardSave({"w": normal((3,), position)}),
            "config": ocp.args.JsonSave({"same": True}),
            "epoch": ocp.args.JsonSave({"epoch": position}),
            "data": Iterator(position),
        }
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            checkpointer.save(tmp_path / str(position), ocp.args.Composite(**items))
    inputs = (tmp_path / "1", tmp_path / "2")
    done = ptree("merge", *inputs, "--overwrite", "-o", tmp_path / "out", "--json")
    reason = f"the merge takes such items from {inputs[1]}"
    wanted = [{"name": f"{inputs[0]}/{name}", "reason": reason} for name in ("epoch", "data")]
    assert done.json["left_out"] == wanted


def test_a_tree_in_the_default_items_folder_is_a_step_for_orbax_and_ptree(ptree, tmp_path):
    pt.save(tmp_path / "a.zarr", tree := {"w": normal((3,))})
    ptree("convert", tmp_path / "a.zarr", tmp_path / "run/5/default", "--to=orbax")
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        assert_same(manager.restore(5, args=ocp.args.StandardRestore()), tree)
    assert_same(pt.load(tmp_path / "run"), tree)
    ptree("validate", tmp_path / "run", "--strict")
