"""What ptree writes as PyTorch, as `torch.load` takes it."""

import random
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, strategies as st
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import ptreecli as pt
from ptreecli.arrays.dtypes import ELEMENT_TYPES
from tests.formats.torch_files import TORCH
from tests.support import FIXTURES, ORBAX, normal, random_array

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Embedding(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        self.head = nn.Linear(4, 6, bias=False)
        self.head.weight = self.model[0].weight

    def train_once(self, optimizer):
        optimizer.zero_grad()
        self.head(self.model(torch.arange(6))).square().mean().backward()
        optimizer.step()


def trained():
    optimizer = torch.optim.AdamW((net := Net()).parameters())
    net.train_once(optimizer)
    return net, optimizer


def load(file):
    return torch.load(file, weights_only=True, mmap=True)


def bits(tensor):
    return tensor.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()


def assert_equal(actual, wanted):
    if isinstance(wanted, dict):
        assert actual.keys() == wanted.keys()
        for key in wanted:
            assert_equal(actual[key], wanted[key])
    elif isinstance(wanted, list | tuple):
        assert type(actual) is type(wanted)
        for pair in zip(actual, wanted, strict=True):
            assert_equal(*pair)
    elif isinstance(wanted, torch.Tensor):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        assert bits(actual) == bits(wanted)
    else:
        assert (type(actual), repr(actual)) == (type(wanted), repr(wanted))


def is_tied(state):
    return state["head.weight"].data_ptr() == state["model.0.weight"].data_ptr()


@pytest.fixture
def through(ptree, tmp_path):
    """Saves a value with PyTorch, converts it to each name in turn, and loads the last."""

    def through(value, *names, options=()):
        torch.save(value, source := tmp_path / "source.pt")
        for name in names:
            ptree("convert", source, source := tmp_path / name, *options)
            options = ()
        return load(source)

    return through


@pytest.mark.parametrize("names", [["out.pt"], ["x.zarr", "out.pth"], ["x.safetensors", "out.bin"]])
def test_training_goes_on_from_the_output_as_from_the_source(through, names):
    net, optimizer = trained()
    state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}
    loaded = through(state, *names)
    assert_equal(loaded, state)
    assert is_tied(loaded["model"])
    resumed = torch.optim.AdamW((other := Net()).parameters())
    other.load_state_dict(loaded["model"])
    resumed.load_state_dict(loaded["optimizer"])
    net.train_once(optimizer)
    other.train_once(resumed)
    assert_equal(other.state_dict(), net.state_dict())


@pytest.mark.parametrize("stops", [[], ["x.zarr"], ["x.safetensors"], ["x.npz"]])
def test_dictionaries_are_nested_as_they_were(through, stops):
    names = [*stops, "out.pt"]
    weights = Net().state_dict()
    extra = weights | {"a.b._extra_state": {"n": 1}, "a.c": None}
    state = {"model": weights, "ema": {"shadow": [torch.ones(1)]}, "one": {"w": torch.ones(1)}}
    assert_equal(loaded := through(state | {"odd": extra}, *names), state | {"odd": extra})
    assert loaded["model"]._metadata == {"model.1": {"version": 2}}


def test_state_dicts_alone_stay_apart(through):
    state = {"model": Net().state_dict(), "ema": Net().state_dict()}
    assert_equal(through(state, "out.pt"), state)


def test_a_subtree_is_a_flat_state_dict(through):
    loaded = through({"model": (net := Net())}, "out.pt", options=["--subtree", "model"])
    assert_equal(loaded, net.state_dict())
    assert is_tied(loaded)


def test_a_state_dict_that_is_renamed_beside_another_stays_one(ptree, tmp_path):
    state = Net().state_dict()
    torch.save({"net": state, "ema": Net().state_dict()}, tmp_path / "in.pt")
    ptree("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--rename", "net=state_dict")
    assert load(tmp_path / "out.pt").keys() == {"state_dict", "ema"}
    assert_equal(renamed := load(tmp_path / "out.pt")["state_dict"], state)
    assert renamed._metadata["model.1"] == {"version": 2}


def test_a_state_dict_that_is_moved_to_the_root_stays_flat(ptree, tmp_path):
    torch.save({"net": (state := Net().state_dict()), "epoch": 3}, tmp_path / "in.pt")
    ptree("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--rename", "net=")
    assert load(tmp_path / "out.pt").keys() == {*state, "epoch"}


def test_a_state_dict_that_a_merge_adds_stays_one(ptree, tmp_path):
    saved = {"net": Net().state_dict(), "ema": Net().state_dict()}
    for name, state in saved.items():
        torch.save({name: state}, tmp_path / f"{name}.pt")
    ptree("merge", tmp_path / "net.pt", tmp_path / "ema.pt", "-o", tmp_path / "out.pt")
    merged = load(tmp_path / "out.pt")
    assert {name: each.keys() for name, each in merged.items()} == {
        n: s.keys() for n, s in saved.items()
    }


def test_like_brings_back_the_nesting_that_safetensors_lost(ptree, tmp_path):
    saved = {"net": Net().state_dict(), "ema": Net().state_dict()}
    torch.save(saved, template := tmp_path / "in.pt")
    named = {f"{n}.{key}": x.clone() for n, state in saved.items() for key, x in state.items()}
    safetensors.torch.save_file(named, flat := tmp_path / "flat.safetensors")
    ptree("convert", flat, tmp_path / "out.pt", "--like", template)
    assert_equal(load(tmp_path / "out.pt"), saved)


def test_a_renamed_state_dict_stays_one(through):
    state = {"state_dict": (weights := Net().state_dict()), "epoch": 1}
    loaded = through(state, "out.pt", options=["--rename", "state_dict=net"])
    assert_equal(loaded, {"net": weights, "epoch": 1})


@pytest.mark.parametrize("subtree", [None, "optimizer"])
def test_a_distributed_checkpoint_gives_what_was_saved(ptree, tmp_path, subtree):
    state = dict(zip(["model", "optimizer"], get_state_dict(*trained()), strict=True))
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    options = ["--subtree", subtree] if subtree else []
    ptree("convert", tmp_path / "dcp", tmp_path / "out.pt", *options)
    assert_equal(load(tmp_path / "out.pt"), state.get(subtree, state))


def test_a_saved_step_gives_the_dictionaries_that_were_in_memory(ptree, tmp_path):
    state = dict(zip(["model", "optimizer"], get_state_dict(*trained()), strict=True))
    state["teachers"] = {"norm": nn.BatchNorm1d(2).state_dict()}
    state["loop"] = {"batch.progress": {"done": 3}, "epochs": {"total": {"done": 1}}}
    state |= {"val.loss": 0.5, "scaler": {"scale": torch.ones(1)}}
    with pt.Run(tmp_path / "run") as run:
        run.save(1, state)
    ptree("convert", tmp_path / "run", tmp_path / "out.pt")
    assert_equal(loaded := load(tmp_path / "out.pt"), state)
    assert loaded["teachers"]["norm"]._metadata == {"": {"version": 2}}


def test_saved_state_dicts_stay_apart_when_their_keys_are_renamed(ptree, tmp_path):
    state = {"net": Net().state_dict(), "ema": Net().state_dict()}
    compiled = {
        name: {f"_orig_mod.{k}": x for k, x in each.items()} for name, each in state.items()
    }
    pt.save(tmp_path / "x.zarr", compiled)
    ptree("convert", tmp_path / "x.zarr", tmp_path / "out.pt", "--rename={n}._orig_mod={n}")
    assert_equal(load(tmp_path / "out.pt"), state)


def test_names_that_a_load_has_split_are_joined_again(tmp_path):
    torch.save(state := Net().state_dict(), tmp_path / "in.pt")
    added = {"new.weight": torch.ones(1)}
    pt.save(tmp_path / "out.pt", pt.load(tmp_path / "in.pt", framework="torch") | added)
    assert_equal(load(tmp_path / "out.pt"), state | added)


@pytest.mark.parametrize("stop", ["flat", "run/1"])
def test_tuples_and_dictionaries_outlast_a_stop_in_orbax(ptree, tmp_path, stop):
    state = dict(zip(["model", "optimizer"], get_state_dict(*trained()), strict=True))
    state |= {"python": random.Random(0).getstate(), "sizes": [1, (2, 3)]}
    torch.save(state, tmp_path / "in.pt")
    ptree("convert", tmp_path / "in.pt", tmp_path / stop, "--to=orbax")
    ptree("convert", tmp_path / stop, tmp_path / "out.pt")
    assert_equal(load(tmp_path / "out.pt"), state)


@pytest.mark.parametrize("stop", ["x.zarr", "x.safetensors", "x.pt"])
def test_a_prefix_is_a_key_beside_an_optimiser_and_else_part_of_the_names(ptree, tmp_path, stop):
    net, optimizer = trained()
    torch.save(weights := net.state_dict(), tmp_path / "net.pt")
    torch.save(rest := {"optimizer": optimizer.state_dict()}, tmp_path / "rest.pt")
    ptree("convert", tmp_path / "net.pt", tmp_path / stop, "--rename", "=net")
    ptree("convert", tmp_path / stop, tmp_path / "alone.pt")
    assert_equal(load(tmp_path / "alone.pt"), {f"net.{key}": x for key, x in weights.items()})
    ptree("merge", tmp_path / stop, tmp_path / "rest.pt", "-o", tmp_path / "out.pt")
    assert_equal(merged := load(tmp_path / "out.pt"), {"net": weights} | rest)
    assert merged["net"]._metadata == {"model.1": {"version": 2}}


def test_a_dropped_dictionary_leaves_no_name_behind(tmp_path):
    torch.save({"w": torch.ones(1), "clients": {"acme": {"n": 1}}}, tmp_path / "in.pt")
    pt.convert(tmp_path / "in.pt", out := tmp_path / "x.safetensors", drop="clients")
    assert b"acme" not in out.read_bytes()


@pytest.mark.parametrize("stop", ["x.zarr", "x.safetensors"])
def test_a_cast_spares_a_setting_that_is_a_numpy_scalar(ptree, tmp_path, stop):
    torch.save({"w": torch.ones(2), "gamma": np.float64(0.999)}, tmp_path / "in.pt")
    ptree("convert", tmp_path / "in.pt", tmp_path / stop)
    ptree("convert", tmp_path / stop, tmp_path / "out.pt", "--cast=bf16")
    loaded = load(tmp_path / "out.pt")
    assert (loaded["w"].dtype, loaded["gamma"].item()) == (torch.bfloat16, 0.999)


def test_a_jax_tree_is_flattened(tmp_path):
    pt.save(tmp_path / "x.pt", {"params": {"layers": [{"w": normal((2,))}]}, "step": 1})
    assert load(tmp_path / "x.pt")["params"].keys() == {"layers.0.w"}


def test_a_tie_outlasts_a_cast_of_both(through):
    assert is_tied(through(Net().state_dict(), "out.pt", options=["--cast", "bf16"]))
    assert not is_tied(through(Net().state_dict(), "one.pt", options=["--cast", "head=bf16"]))


def test_a_tie_ends_when_a_merge_replaces_one_side(ptree, tmp_path):
    torch.save(state := Net().state_dict(), base := tmp_path / "base.pt")
    torch.save(patch := {"model.0.weight": torch.ones(6, 4)}, other := tmp_path / "patch.pt")
    ptree("merge", base, other, "--overwrite", "-o", tmp_path / "out.pt")
    assert_equal(load(tmp_path / "out.pt"), state | patch)


def test_equal_arrays_are_not_tied_by_chance(tmp_path):
    pt.save(tmp_path / "x.pt", dict.fromkeys("ab", pt.open(TORCH / "tensor.pt").tree))
    assert len({tensor.data_ptr() for tensor in load(tmp_path / "x.pt").values()}) == 2


def test_a_merge_of_pytorch_files_is_zarr_unless_asked(ptree, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = ptree("merge", TORCH / "state.pt", TORCH / "no-crc.pt", "--json")
    assert done.json["format"] == "zarr"


@pytest.mark.parametrize("element", ELEMENT_TYPES, ids=str)
def test_each_dtype_keeps_its_bits_or_is_refused(ptree, tmp_path, element):
    tree = {"a": random_array((3, 5), element), "none": random_array((0, 2), element)}
    pt.save(tmp_path / "x.zarr", tree | {"one": random_array((), element)})
    is_known = element.bits >= 8 and hasattr(torch, element.name)
    ptree("convert", tmp_path / "x.zarr", tmp_path / "x.pt", status=0 if is_known else 2)
    if is_known:
        loaded = load(tmp_path / "x.pt")
        assert (loaded["a"].dtype, bits(loaded["a"])) == (
            getattr(torch, element.name),
            tree["a"].tobytes(),
        )
        assert (loaded["none"].shape, loaded["one"].shape) == ((0, 2), ())


def test_float4_is_written_in_pairs(ptree, tmp_path):
    ptree("convert", TORCH / "float4.safetensors", tmp_path / "x.pt")
    assert_equal(load(tmp_path / "x.pt"), safetensors.torch.load_file(TORCH / "float4.safetensors"))


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers() | st.binary()
)
TENSORS = st.integers(0, 9).map(lambda count: torch.arange(count, dtype=torch.int8))
KEYS = st.sampled_from(["a", "b", "c.d", "c.e.f", "c", "", ".g", "0", 0, 7])
VALUES = st.recursive(
    SCALARS | st.text() | TENSORS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=10,
)


@given(VALUES)
def test_any_value_comes_back_as_pytorch_saved_it(ptree, tmp_path_factory, value):
    folder = tmp_path_factory.mktemp("any")
    torch.save(value, folder / "in.pt")
    ptree("convert", folder / "in.pt", folder / "out.pt")
    assert_equal(load(folder / "out.pt"), value)


@pytest.mark.parametrize("largest", [zipfile.ZIP64_LIMIT, 50], ids=["zip", "zip64"])
def test_tensors_are_aligned_and_have_checksums(ptree, tmp_path, monkeypatch, largest):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", largest)
    pt.save(file := tmp_path / "x.pt", {f"w{n}": np.ones(n * 7, "i1") for n in range(1, 12)})
    assert {tensor.data_ptr() % 64 for tensor in load(file).values()} == {0}
    assert pt.open(file)["w1"].has_checksums and ptree("validate", "--strict", file)


@pytest.mark.parametrize("options", [(), ("--max-shard-size", "2KiB")], ids=["one file", "shards"])
def test_transformers_loads_a_model_folder(ptree, tmp_path, options):
    from transformers import AutoModelForCausalLM

    source, out = FIXTURES / "field/cast_config_dtype/model", tmp_path / "out"
    ptree("convert", source, out, "--to", "torch", "--cast", "bf16", *options)
    assert (out / "pytorch_model.bin.index.json").exists() == bool(options)
    wanted = AutoModelForCausalLM.from_pretrained(source).bfloat16()
    assert_equal(AutoModelForCausalLM.from_pretrained(out).state_dict(), wanted.state_dict())


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("out", ["--to", "torch"], "holds only arrays"),
        ("out.pt", ["--max-shard-size", "1KiB"], "needs a folder"),
        ("out.pt", ["--to", "zarr"], "does not write"),
    ],
)
def test_what_cannot_be_is_refused(ptree, tmp_path, name, options, words):
    assert words in ptree("convert", TORCH / "dcp", tmp_path / name, *options, status=2).err


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors"])
def test_quantised_integers_are_not_passed_off_as_weights(ptree, refused, tmp_path, name):
    source, out = FIXTURES / "field/torchao_subclass/int8.pt", tmp_path / name
    assert "Int8Tensor" in refused("quantized", out, "convert", source, out)
    assert not ptree("convert", source, tmp_path / "x.zarr").err


def test_an_orbax_steps_json_item_is_named_as_left_out(ptree, tmp_path):
    done = ptree("convert", ORBAX / "composite", tmp_path / "x.pt", "--json").json
    assert {each["name"] for each in done["left_out"]} >= {
        *pt.open(ORBAX / "composite").attachments
    }
    assert done["left_out"]
