"""Pickles are data: nothing in them runs, and no pickle takes the reader down."""

import argparse
import copy
import io
import os
import pickle
import random
import shutil
import sys
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli.errors import DamageError, FormatError, PtreeError
from ptreecli.formats.dcp.records import RecordMachine
from ptreecli.formats.pickles import machine
from ptreecli.formats.pickles.objects import Call, Name
from ptreecli.formats.torch import containers
from ptreecli.lazy.leaf import arrays_of
from ptreecli.tree.nodes import Opaque
from tests.formats.torch_files import TORCH, Tensor, pickled, torch_zip
from tests.support import assert_same

EIGHT = np.arange(8, dtype=np.float32)
EIGHT_TENSOR = torch.from_numpy(EIGHT)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    file = tmp_path_factory.mktemp("pickles") / "x.pt"
    return lambda value: pt.load(torch_zip(file, value, [EIGHT]))


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_called_or_imported(load, tmp_path):
    assert load({"x": MakesFolder(tmp_path / "made")}) == {
        "x": Opaque("an object made by posix.mkdir")
    }
    assert not (tmp_path / "made").exists()
    assert load(b"cthis\ns\n.") == Opaque("the name this.s")
    assert "this" not in sys.modules


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.binary()
KEYS = st.text(max_size=4) | st.integers(-9, 9)
PLAIN = st.recursive(
    SCALARS | st.text(st.characters(codec="utf-8")),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@given(PLAIN, st.integers(0, 5))
def test_plain_data_in_every_protocol(load, value, protocol):
    assert_same(load(pickled(value, protocol)), value)


def test_python_2s_strings_and_ordered_dicts(load):
    ordered = b"ccollections\nOrderedDict\n]]U\x02\xc3\xa9aK\x01aa\x85R."
    assert load(ordered) == {"é": 1}


def test_dotted_keys_split_only_above_arrays(load):
    tree = load({"model": {"a.b": Tensor(8, 0, (8,), (1,))}, "loss": {"top.5": 0.5}})
    assert_same(tree, {"model": {"a": {"b": EIGHT}}, "loss": {"top.5": 0.5}})


def test_what_has_no_place_in_a_tree_is_opaque(load):
    cycle = []
    cycle.append(cycle)
    tree = load([cycle, {(1, 2): 3}, {1, 2}, 1 << 20_000])
    assert [type(leaf) for leaf in (tree[0][0], *tree[1:])] == [Opaque] * 4


def doubled(seed):
    return seed + b"2\x86" * 200


@pytest.mark.parametrize(
    ("pickle", "message"),
    [
        (doubled(b"N") + b".", "depth"),
        (b"N" + b"2\x86" * 60 + b".", "limit"),
        (pickled(["x" * 100_000] * 100), "limit"),
        (b"N" + b"\x85" * 100_000 + b".", "depth"),
        (pickled(Tensor(8, 0, (1 << 40,), (0,))), "repeats"),
    ],
    ids=["deep", "doubling", "shared text", "very deep", "broadcast"],
)
def test_a_small_file_cannot_ask_for_endless_work(load, monkeypatch, pickle, message):
    monkeypatch.setattr(containers, "MAX_LEAVES", 10_000)
    with pytest.raises(FormatError, match=message):
        load(pickle)


def test_a_vast_key_or_shape_is_never_hashed_or_printed(load):
    assert isinstance(load(b"}" + doubled(b"N") + b"Ns."), Opaque)
    tensor = pickled(Tensor(8, 0, (77,), (1,)))
    with pytest.raises(DamageError, match="not a size"):
        load(tensor.replace(b"KM", doubled(b"N")))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (Tensor(8, 1, (8,), (1,)), "w: the tensor reaches outside its storage"),
        (Tensor(8, 0, (2, 2), (7, 1)), "outside its storage"),
        (Tensor(8, 7, (2,), (-1,)), "not a size"),
        (Tensor(8, 0, (2, 2), (1,)), "damaged"),
        (Tensor(9, 0, (2,), (1,)), "not of the size that the pickle says"),
    ],
)
def test_a_view_must_fit_its_storage(load, tensor, message):
    with pytest.raises(DamageError, match=message):
        load({"w": tensor})


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 3])):
        at = rng.randrange(len(data))
        other = rng.randrange(len(data))
        flipped, moved = [data[at] ^ 1 << rng.randrange(8)], data[other : other + 4]
        data[at : at + 1] = rng.choice([flipped, flipped, [rng.randrange(256)], moved, b""])
    return bytes(data)


def read_all(path):
    for _, leaf in arrays_of(pt.open(path).tree):
        if leaf.nbytes < 1 << 20:
            leaf.read()


@pytest.mark.parametrize("name", ["views.pt", "values.pt", "training-legacy.pth", "dcp"])
def test_a_mangled_pickle_gives_data_or_one_of_our_errors(tmp_path, name):
    rng, refused, rounds = random.Random(name), 0, int(os.environ.get("PTREE_FUZZ_ROUNDS", 100))
    target = tmp_path / name
    if name == "dcp":
        shutil.copytree(TORCH / name, target)
    for _ in range(rounds):
        if name.endswith(".pt"):  # With a right CRC, so that the damage reaches the parser.
            with zipfile.ZipFile(TORCH / name) as old, zipfile.ZipFile(target, "w") as new:
                for member in old.namelist():
                    data = old.read(member)
                    new.writestr(member, mutated(data, rng) if member.endswith(".pkl") else data)
        else:
            file = "dcp/.metadata" if name == "dcp" else name
            (tmp_path / file).write_bytes(mutated((TORCH / file).read_bytes(), rng))
        try:
            read_all(target)
        except PtreeError as error:
            assert error.file
            refused += 1
    assert refused > rounds / 3


@pytest.mark.parametrize("filler", [b"]", b"}", b"(", b"N0", b"h\0"], ids=str)
def test_a_pickle_has_a_budget(load, monkeypatch, filler):
    monkeypatch.setattr(machine, "_LEAST_BUDGET", 1 << 20)
    monkeypatch.setattr(machine, "_MOST_BUDGET", 1 << 20)
    with pytest.raises(FormatError, match=r"limit of 1\.0 MiB"):
        load(b"]q\0(" + filler * 50_000 + b"e.")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "make", [lambda: torch.ones(1), lambda: EIGHT_TENSOR[1:], bool, list, dict]
)
def test_the_budget_grows_with_what_pytorch_saved(tmp_path, monkeypatch, make, zipped):
    monkeypatch.setattr(machine, "_LEAST_BUDGET", 1 << 14)
    values = [make() for _ in range(1000)]
    torch.save(values, tmp_path / "x.pt", _use_new_zipfile_serialization=zipped)
    assert len(pt.open(tmp_path / "x.pt").tree) == 1000


@pytest.mark.parametrize(
    ("filler", "method"), [(b"N0", zipfile.ZIP_DEFLATED), (b"]", zipfile.ZIP_STORED)]
)
def test_a_bomb_earns_no_budget(tmp_path, monkeypatch, filler, method):
    monkeypatch.setattr(machine, "_LEAST_BUDGET", 1 << 20)
    with zipfile.ZipFile(tmp_path / "x.pt", "w", method) as archive:
        archive.writestr("x/data.pkl", b"\x80\2](" + filler * 100_000 + b"e.")
    with pytest.raises(FormatError, match=r"limit of 1\.0 MiB"):
        pt.open(tmp_path / "x.pt")


def test_a_tensor_counts_as_one_node(load, monkeypatch):
    monkeypatch.setattr(containers, "MAX_LEAVES", 101)
    assert len(load({f"w{n}": Tensor(8, 0, (8,), (1,)) for n in range(100)})) == 100


def spelled(value):
    """For comparing what the machines make."""
    if isinstance(value, Call):
        return value.name, *map(spelled, (value.arguments, value.items, value.rest, value.state))
    if isinstance(value, list | tuple):
        return [*map(spelled, value)]
    return value.name if isinstance(value, Name) else value


SIZES = st.lists(st.integers(0, 1 << 41) | st.sampled_from([0x94, 0x6275]), max_size=6)
FIELDS = st.none() | st.integers(-1, 1 << 41) | st.text(max_size=5) | SIZES.map(torch.Size)


@given(st.lists(st.dictionaries(st.sampled_from("abcde"), FIELDS), max_size=6), st.integers(0, 300))
def test_records_that_are_matched_whole_are_those_read_step_by_step(records, earlier):
    """They come again as copies, and their parts by reference, from near and far in the memo."""
    objects = [argparse.Namespace(**fields) for fields in records]
    again = [objects, copy.deepcopy(objects), [[*fields.values()] for fields in records]]
    data = pickle.dumps([[[] for _ in range(earlier)], objects, again])
    wanted = machine.unpickle(io.BytesIO(data)).value
    assert spelled(RecordMachine(data).load().value) == spelled(wanted)
