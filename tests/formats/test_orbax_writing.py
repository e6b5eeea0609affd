"""Real Orbax restores what ptree writes."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint.experimental import v1

import ptreecli as pt
from ptreecli.errors import UsageError
from tests.support import ORBAX, assert_same, flip_bit, normal, random_array, saved
from tests.training import assert_same_state, parameters, save_orbax, train_state


def restore_v0(path, target=None):
    return ocp.PyTreeCheckpointer().restore(path, target)


def restore_standard(path, target=None):
    return ocp.StandardCheckpointer().restore(path, target)


RESTORERS = [restore_v0, restore_standard, v1.load]


@pytest.mark.parametrize("restore", RESTORERS)
@pytest.mark.parametrize(
    "name",
    [
        *("standard", "dtypes_zarr2", "dtypes_zarr3", "awkward_keys", "root_list"),
        *("no_arrays", "pytree_plain_zarr3", "subchunked", "uncompressed"),
    ],
)
def test_without_a_target(ptree, tmp_path, name, restore):
    ptree("convert", ORBAX / name, tmp_path / "out", "--to", "orbax")
    assert_same(restore(tmp_path / "out"), pt.load(ORBAX / name))


def test_scalars_and_strings(ptree, tmp_path):
    ptree("convert", ORBAX / "scalars_strings", tmp_path / "out", "--to", "orbax")
    for restore in (restore_v0, v1.load):  # StandardCheckpointer takes no complex scalar.
        assert_same(restore(tmp_path / "out"), restore(ORBAX / "scalars_strings"))


@pytest.mark.parametrize("restore", RESTORERS)
def test_a_merged_train_state(ptree, tmp_path, restore):
    base, head = train_state(1, step=7), {"params": {"head": parameters(2)["head"]}}
    inputs = save_orbax(tmp_path / "a", base), saved(tmp_path / "b.safetensors", head)
    ptree("merge", *inputs, "--overwrite", "-o", tmp_path / "out")
    wanted = base.replace(params=base.params | head["params"])
    assert_same_state(restore(tmp_path / "out", train_state(3)), wanted)
    assert_same(restore(tmp_path / "out")["params"], wanted.params)


@pytest.mark.parametrize("restore", RESTORERS)
def test_a_saved_train_state(tmp_path, restore):
    state = train_state(1, step=7)
    pt.save(tmp_path / "out", state, format="orbax")
    assert_same_state(restore(tmp_path / "out", train_state(2)), state)


@pytest.mark.parametrize("options", [[], ["--compress", "zstd"], ["--chunk-size", "100"]])
def test_sharded_new_and_empty_arrays(ptree, tmp_path, options):
    tree = {"big": normal((701, 503)), "empty": np.zeros((0, 3)), "zeros": np.zeros(5, np.int8)}
    source = saved(tmp_path / "in.safetensors", tree)
    ptree("convert", source, tmp_path / "out", "--to", "orbax", *options)
    for restore in RESTORERS:
        assert_same(restore(tmp_path / "out"), tree)


@pytest.mark.parametrize("key", ["a/b", "..", "_METADATA", "back\\slash", "x.__lock", "k" * 300])
def test_names_that_need_a_database(tmp_path, key):
    tree = {key: normal((300, 2)), "a": normal((3,)), "A": normal((4,)), "n": 3}
    pt.save(tmp_path / "out", tree, format="orbax")
    assert (tmp_path / "out/manifest.ocdbt").exists()
    assert_same(restore_v0(tmp_path / "out"), tree)
    assert_same(pt.load(tmp_path / "out"), tree)


@pytest.mark.parametrize("through", ["orbax", "zarr", "safetensors"])
def test_key_types_and_custom_metadata_survive(ptree, tmp_path, through):
    keys = {"a": jax.random.key(1), "b": jax.random.key(2, impl="rbg")}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "in", keys, custom_metadata={"run": {"lr": 0.1}})
    ptree("convert", tmp_path / "in", tmp_path / "middle", "--to", through)
    ptree("convert", tmp_path / "middle", tmp_path / "out", "--to", "orbax")
    restored = restore_standard(tmp_path / "out", keys)
    for name, key in keys.items():
        assert restored[name].dtype == key.dtype and restored[name] == key
    assert v1.metadata(tmp_path / "out").custom_metadata == {"run": {"lr": 0.1}}


def test_items_survive(ptree, tmp_path):
    ptree("convert", ORBAX / "composite", tmp_path / "middle.zarr")
    ptree("convert", tmp_path / "middle.zarr", tmp_path / "out", "--to", "orbax")
    wanted = pt.load(ORBAX / "composite") | pt.open(ORBAX / "composite").attachments
    assert_same(
        dict(ocp.Checkpointer(ocp.CompositeCheckpointHandler()).restore(tmp_path / "out")), wanted
    )
    assert_same(v1.load_checkpointables(tmp_path / "out"), wanted)


def test_an_item_can_be_renamed(ptree, tmp_path):
    ptree("convert", ORBAX / "composite", tmp_path / "out", "--to=orbax", "--rename", "ema=average")
    assert set(v1.load_checkpointables(tmp_path / "out")) == {"average", "state", "config"}


def test_a_step_goes_back_into_a_run(ptree, tmp_path):
    ptree("convert", ORBAX / "manager", tmp_path / "run/11", "--to", "orbax")
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        assert manager.latest_step() == 11
        restored = manager.restore(11, args=ocp.args.StandardRestore())
    assert_same(restored, pt.load(ORBAX / "manager"))


def test_orbax_detects_a_flip_in_what_we_wrote(tmp_path):
    pt.save(tmp_path / "out", {"w": normal((8, 8))}, format="orbax")
    flip_bit(tmp_path / "out/w/c/0/0", 17)
    with pytest.raises(Exception, match=r"(?i)digest|checksum"):
        restore_v0(tmp_path / "out")


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        ({}, "empty tree"),
        ({"a": b"x"}, "cannot hold bytes"),
        ({"a": 2**70}, "cannot hold"),
        ({"a": random_array((2,), "uint4")}, "cannot read uint4"),
        ({"a.b": normal(2), "a": {"b": normal(2)}}, "under one name"),
        ({"a": "x", "a/b": "y"}, "under one name"),
        ({"a~": "x"}, "'~'"),
    ],
)
def test_what_orbax_cannot_hold_is_refused_before_any_write(tmp_path, tree, words):
    with pytest.raises(UsageError, match=words):
        pt.save(tmp_path / "deep/out", tree, format="orbax")
    assert not list(tmp_path.iterdir())


def test_a_cast_after_a_stop_in_orbax_spares_what_was_fixed(tmp_path):
    state = {"w": np.ones(2, "f4"), "decay": np.float32(0.999), "pair": (1, 2)}
    pt.save(tmp_path / "a", state, format="orbax")
    assert ocp.PyTreeCheckpointer().restore(tmp_path / "a")["decay"] == state["decay"]
    pt.convert(tmp_path / "a", tmp_path / "b", cast="bf16")
    loaded = pt.load(tmp_path / "b")
    assert (loaded["w"].dtype.name, loaded["decay"]) == ("bfloat16", state["decay"])
