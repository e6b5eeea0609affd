"""`--rename`, `--set` and `--like`, and what `--dry-run` and `--json` say of edits."""

import flax.linen as nn
import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax.training import train_state

import ptreecli as pt
from tests.support import assert_same, normal, saved

SCALARS = {
    "step": np.int32(7),
    "lr": np.float32(0.5),
    "epoch": 3,
    "decay": 0.9,
    "done": False,
    "name": "run",
    "unset": None,
    "w": np.ones(2, np.float32),
}


@pytest.fixture(scope="module")
def scalars(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("scalars") / "in.zarr", SCALARS)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("step=42", np.int32(42)),
        ("step=42:u8", np.uint8(42)),
        ("lr=1", np.float32(1)),
        ("epoch=1e3", 1000),
        ("epoch=4:i32", np.int32(4)),
        ("decay=1", 1.0),
        ("done=true", True),
        ("name=42", "42"),
        ("name=a=b:c", "a=b:c"),
        ("name=", ""),
        ("unset=-2.5", -2.5),
        ("new=5", 5),
        ("new=1e-3:f32", np.float32(1e-3)),
        ("new=nano", "nano"),
        ("new=gs://bucket/data", "gs://bucket/data"),
        ('new="3 epochs"', "3 epochs"),
        ('step="late"', "late"),
    ],
)
def test_set_replaces_or_adds_a_scalar(ptree, scalars, tmp_path, text, value):
    outcome = ptree("convert", scalars, tmp_path / "out", "--set", text)
    assert_same(pt.load(tmp_path / "out"), SCALARS | {text.partition("=")[0]: value})
    assert ("added new" in outcome.err) == text.startswith("new")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--set=step=7.9", "step: 7.9 does not fit i32"),
        ("--set=step=300:u8", "300 does not fit u8"),
        ("--set=epoch=7.9", "the fraction would be lost"),
        ("--set=epoch=true", "it is not a number"),
        ("--set=step=late", "is not a literal"),
        ("--set=new=1e-3x", "is not a literal"),
        ('--set=new="open', "is not one quoted string"),
        ("--set=w=0", "w: holds f32[2], which is not a scalar"),
        ("--set=step.x=0", "step: the path already holds"),
        ("--set=**.count=0", "nothing matches"),
        ("--set=step", "Write PATH=VALUE"),
        ("--rename=step", "Write FROM=TO"),
        ("--rename=lr=step", "--rename lr=step: step: step and lr would both end up here"),
        ("--rename=lr={x}", "nothing fills {x}"),
        ("--cast=epoch=f32", "matches no array"),
        ("--reverse", "nothing to reverse"),
    ],
)
def test_bad_options_write_nothing(ptree, scalars, tmp_path, option, message):
    assert message in ptree("convert", scalars, tmp_path / "out", option, status=2).err
    assert not list(tmp_path.iterdir())


def test_options_speak_of_the_new_names_and_a_tag_outlives_a_cast(ptree, scalars, tmp_path):
    options = "--set", "a.lr=2:f32", "--cast", "a=f16", "--rename", "*=a.*", "--select", "lr"
    ptree("convert", scalars, tmp_path / "out", *options, "--select", "w")
    assert_same(pt.load(tmp_path / "out"), {"a": {"lr": np.float32(2), "w": np.ones(2, "f2")}})


def test_renamed_arrays_are_linked_and_keep_their_keys(ptree, tmp_path):
    tree = {"h": {"007": normal((4, 3)), "1": normal(5)}}
    options = "--rename", "h.{i}=layers.{i}.w", "--link", "--json"
    report = ptree("convert", saved(tmp_path / "in", tree), tmp_path / "out", *options).json
    assert report["plan"]["linked"] == report["bytes"]
    assert report["edits"][0] == {
        "from": [{"path": ["h", "007"], "dtype": "float32", "shape": [4, 3]}],
        "to": {"path": ["layers", "007", "w"], "dtype": "float32", "shape": [4, 3]},
    }
    assert_same(pt.load(tmp_path / "out"), {"layers": {k: {"w": w} for k, w in tree["h"].items()}})


def test_select_reads_no_optimiser_chunk(ptree, tmp_path):
    tree = {"params": {"w": normal(4)}, "opt_state": {"mu": normal(4)}}
    for chunk in (saved(tmp_path / "in", tree) / "opt_state/mu/c").iterdir():
        chunk.unlink()
    ptree("convert", tmp_path / "in", tmp_path / "out", status=None)
    assert not (tmp_path / "out").exists()
    ptree("convert", tmp_path / "in", tmp_path / "out", "--select", "params")
    assert_same(pt.load(tmp_path / "out"), {"params": tree["params"]})


def test_merge_edits_the_merged_tree(ptree, tmp_path):
    inputs = [saved(tmp_path / name, {name: normal(2)}) for name in "ab"]
    ptree("merge", *inputs, "-o", tmp_path / "out", "--rename", "*=p.*")
    assert_same(pt.load(tmp_path / "out"), {"p": {"a": normal(2), "b": normal(2)}})


class State(train_state.TrainState):
    key: jax.Array


def some_state(seed, step):
    model = nn.Sequential([nn.Dense(4), nn.Dense(2)])
    params = model.init(jax.random.key(seed), np.ones(3))["params"]
    tx = optax.adamw(1e-3)
    state = State.create(apply_fn=None, params=params, tx=tx, key=jax.random.key(seed))
    return state.apply_gradients(grads=params).replace(step=step)


def plain_keys(state):
    return state.replace(key=jax.random.key_data(state.key))


def write_flat(folder, state):
    named = {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(plain_keys(state))
    }
    safetensors.numpy.save_file(named, folder / "flat.safetensors")
    return folder / "flat.safetensors"


def write_msgpack(folder, state):
    (folder / "state.msgpack").write_bytes(flax.serialization.to_bytes(plain_keys(state)))
    return folder / "state.msgpack"


@pytest.mark.parametrize("write", [write_flat, write_msgpack])
@pytest.mark.parametrize("step", [0, jax.numpy.int32(0)], ids=["int", "array"])
def test_like_gives_what_orbax_restores_into_a_train_state(ptree, tmp_path, write, step):
    blank, trained = some_state(0, step), some_state(1, 5 if write is write_msgpack else step + 5)
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        manager.save(0, args=ocp.args.StandardSave(blank))
    options = "--to", "orbax", "--like", tmp_path / "run"
    ptree("convert", write(tmp_path, trained), tmp_path / "run2/5", *options)
    with ocp.CheckpointManager(tmp_path / "run2") as manager:
        restored = manager.restore(5, args=ocp.args.StandardRestore(blank))
    assert restored.key == trained.key and isinstance(restored.step, type(step))
    wanted = plain_keys(trained.replace(step=step + 5))
    assert_same(jax.tree.leaves(plain_keys(restored)), jax.tree.leaves(wanted))
    ptree("diff", "--structure", tmp_path / "run", tmp_path / "run2")


def test_like_gives_roles_and_containers_but_no_values(ptree, tmp_path):
    table = pt.open(saved(tmp_path / "t", {"t": normal(3)}))["t"].annotated(fixed=True)
    template = saved(tmp_path / "like", {"pair": (table, None), "empty": []})
    safetensors.numpy.save_file({"pair.0": normal(3, 1)}, tmp_path / "in.safetensors")
    ptree("convert", tmp_path / "in.safetensors", tmp_path / "out", "--like", template)
    assert_same(pt.load(tmp_path / "out"), {"pair": (normal(3, 1), None), "empty": []})
    assert pt.open(tmp_path / "out")["pair.0"].fixed


def test_like_lists_all_that_does_not_fit(ptree, tmp_path):
    source = saved(tmp_path / "in", {"a": normal(2), "b": normal(2), "extra": 1})
    template = saved(tmp_path / "like", {"a": normal(3), "b": np.ones(2), "lacking": 1})
    error = ptree("convert", source, tmp_path / "out", "--like", template, status=2).err
    for words in ("has lacking", "has extra", "a: the template has f32[3]", "b: the template has"):
        assert words in error
    assert not (tmp_path / "out").exists()


def test_the_template_is_never_replaced(ptree, tmp_path):
    source, template = [saved(tmp_path / name, {"a": normal(2)}) for name in ("in", "like")]
    ptree(
        "convert",
        source,
        template,
        "--like",
        template,
        "--force",
        status=2,
        saying="the output is the input",
    )


def test_set_points_to_the_value_of_a_flax_variable(ptree, tmp_path):
    pt.save(tmp_path / "in", {"step": {"value": np.int32(7)}})
    command = "convert", tmp_path / "in", tmp_path / "out"
    ptree(*command, "--set=step=0", status=2, saying="Add .value")
    ptree(*command, "--set=step.value=0")
    assert pt.load(tmp_path / "out") == {"step": {"value": 0}}
