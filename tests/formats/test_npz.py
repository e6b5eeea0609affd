"""npz and npy, against numpy."""

import io
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli.arrays.dtypes import ELEMENT_TYPES
from ptreecli.errors import DamageError, PtreeWarning, UsageError
from ptreecli.tree.nodes import Opaque
from tests.formats.torch_files import data_offset
from tests.support import assert_same, flip_bit, normal, random_array, saved

NUMPY_TYPES = [element.name for element in ELEMENT_TYPES if element.in_numpy]
SAVERS = [np.savez, np.savez_compressed]


@given(
    st.lists(st.integers(0, 4), max_size=4).map(tuple),
    st.sampled_from(NUMPY_TYPES),
    st.sampled_from("CF"),
    st.sampled_from("<>"),
    st.sampled_from(SAVERS),
)
def test_reads_what_numpy_wrote(tmp_path_factory, shape, dtype, order, byte_order, save):
    folder, wanted = tmp_path_factory.mktemp("npz"), random_array(shape, dtype)
    stored = wanted.astype(wanted.dtype.newbyteorder(byte_order), order=order)
    save(folder / "x.npz", **{"a.007": stored, "b/c": stored})
    np.save(folder / "x.npy", stored)
    assert_same(pt.load(folder / "x.npz"), {"a": {"007": wanted}, "b/c": wanted})
    assert_same(pt.load(folder / "x.npy"), wanted)


def test_a_fortran_order_array_keeps_its_values(ptree, tmp_path):
    np.savez(tmp_path / "f.npz", w=np.asfortranarray([[1, 2, 3], [4, 5, 6]]))
    ptree("convert", tmp_path / "f.npz", tmp_path / "f.safetensors")
    assert pt.load(tmp_path / "f.safetensors")["w"].tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize("order", "CF")
class TestArraysLargerThanTheBudget:
    @pytest.fixture
    def file(self, tmp_path, save, order):
        save(tmp_path / "x.npz", w=np.asarray(normal((40, 50, 150)), order=order))
        return tmp_path / "x.npz"

    def test_convert(self, ptree, file):
        ptree("convert", file, file.with_suffix(".zarr"), "--max-memory", "512KiB")
        assert_same(pt.load(file.with_suffix(".zarr"))["w"], normal((40, 50, 150)))
        assert_same(pt.open(file)["w"][3:5, :, 7], normal((40, 50, 150))[3:5, :, 7])

    def test_a_flipped_bit(self, ptree, file):
        flip_bit(file, data_offset(file, "w.npy") + 500_000)
        out = file.with_suffix(".safetensors")
        assert "w.npy" in ptree("convert", file, out, "--max-memory", "512KiB", status=2).err
        assert ptree("validate", file, "--json", status=1).json["findings"][0]["path"] == ["w"]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_the_header(tmp_path, version):
    with open(tmp_path / "array", "wb") as file:
        np.lib.format.write_array(file, normal((2, 3)), version)
    assert pt.open(tmp_path / "array").format == "npy"
    assert_same(pt.load(tmp_path / "array"), normal((2, 3)))


def test_ml_dtypes_as_numpy_saves_them(tmp_path):
    arrays = {name: random_array((3,), name) for name in ("bfloat16", "float8_e5m2")}
    np.savez(tmp_path / "x.npz", **arrays, lost=np.zeros(3, ml_dtypes.float8_e4m3fn))
    tree = pt.load(tmp_path / "x.npz")
    assert isinstance(tree.pop("lost"), Opaque)
    assert_same(tree, arrays)
    np.save(tmp_path / "raw.npy", arrays["bfloat16"].view("V2"))
    with pytest.warns(PtreeWarning, match="read as bfloat16"):
        assert_same(pt.load(tmp_path / "raw.npy"), arrays["bfloat16"])


def test_strings_dates_and_records_are_opaque(tmp_path):
    odd = {"s": "text", "t": np.datetime64("2020"), "r": np.zeros(2, [("shape", "f4", (2,))])}
    np.savez(tmp_path / "x.npz", w=np.ones(2), **odd)
    kinds = {name: type(leaf) for name, leaf in pt.load(tmp_path / "x.npz").items()}
    assert kinds == {"w": np.ndarray} | dict.fromkeys(odd, Opaque)


@pytest.mark.parametrize(
    ("pickled", "status"),
    [
        ({"depth": 2}, 0),
        (None, 0),
        ({"w": np.ones(2)}, 2),
        (np.zeros(2, object), 2),
        (np.zeros(1, [("field", object)]), 2),
    ],
)
def test_a_pickle_is_unread_and_stops_a_conversion_if_it_has_arrays(
    ptree, tmp_path, pickled, status
):
    np.savez(file := tmp_path / "x.npz", w=np.arange(3), config=pickled)
    assert pt.open(file)["w"][:].tolist() == [0, 1, 2]
    assert "config" in ptree("convert", file, tmp_path / "x.zarr", status=status).err


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:9], "truncated"),
        (lambda data: data + b"\0", "trailing-bytes"),
        (lambda data: data.replace(b"(2, 3)", b"(2,-3)"), "bad-metadata"),
        (lambda data: data.replace(b"<f4", b"<g4"), "bad-metadata"),
        (lambda data: data.replace(b"False", b"Falsa"), "bad-metadata"),
    ],
)
def test_a_damaged_npy_file(tmp_path, change, code):
    np.save(stream := io.BytesIO(), normal((2, 3)))
    (tmp_path / "x.npy").write_bytes(change(stream.getvalue()))
    with pytest.raises(DamageError) as caught:
        pt.open(tmp_path / "x.npy")
    assert caught.value.code == code


class TestWriting:
    @pytest.fixture
    def tree(self):
        arrays = {element.name: random_array((2, 3), element) for element in ELEMENT_TYPES}
        odd = [np.array(1.5), np.zeros((0, 2)), (None, "é")]
        return {"arrays": arrays, "odd": odd, "step": 7, "é/x.y": normal((3,))}

    def test_numpy_finds_the_arrays_and_nothing_else(self, tmp_path, tree):
        found = dict(np.load(saved(tmp_path / "x.npz", tree)))
        wanted = {f"arrays.{name}": array for name, array in tree["arrays"].items()}
        wanted |= {"odd.0": tree["odd"][0], "odd.1": tree["odd"][1], "é/x.y": tree["é/x.y"]}
        raw = [name for name, array in found.items() if array.dtype.kind == "V"]
        assert_same(found | {name: found[name].view(wanted[name].dtype) for name in raw}, wanted)
        assert len(raw) == len(ELEMENT_TYPES) - len(NUMPY_TYPES)

    def test_the_tree_and_its_dtypes_come_back(self, tmp_path, tree):
        assert_same(pt.load(saved(tmp_path / "x.npz", tree)), tree)
        assert saved(tmp_path / "y.npz", tree).read_bytes() == (tmp_path / "x.npz").read_bytes()

    def test_a_walk_longer_than_a_zip_comment(self, tmp_path):
        tree = {"text": "x" * 100_000, "w": np.ones(1)}
        assert_same(pt.load(saved(tmp_path / "x.npz", tree)), tree)

    def test_a_tree_without_arrays(self, tmp_path):
        with pytest.raises(UsageError, match="without arrays"):
            pt.save(tmp_path / "x.npz", {"step": 7})

    def test_zip64(self, tmp_path, tree, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(zipfile, "ZIP64_LIMIT", 100)
            file = saved(tmp_path / "x.npz", tree)
        assert b"PK\6\6" in file.read_bytes()
        assert_same(np.load(file)["é/x.y"], tree["é/x.y"])
        assert_same(pt.load(file), tree)

    def test_after_another_tool_adds_an_array(self, tmp_path):
        weights = random_array((2,), "float8_e4m3fn")
        file = saved(tmp_path / "x.npz", {"w": weights, "step": 7})
        with zipfile.ZipFile(file, "a") as archive, archive.open("more.npy", "w") as member:
            np.save(member, np.ones(1))
        with pytest.warns(PtreeWarning, match="only the arrays are read"):
            assert_same(pt.load(file), {"w": weights, "more": np.ones(1)})

    @pytest.mark.parametrize("name", ["/etc/x", "../x", "a\0b", "w.npy", "x" * 70_000], ids=len)
    def test_names_that_a_zip_cannot_keep(self, tmp_path, name):
        with pytest.raises(UsageError, match="rename"):
            pt.save(tmp_path / "x.npz", {"w": np.ones(1), name: np.ones(1)})
        assert not list(tmp_path.iterdir())

    @pytest.mark.filterwarnings("ignore::ptreecli.errors.PtreeWarning")
    def test_an_npy_file_from_get_keeps_its_dtype(self, ptree, tmp_path, tree):
        source = saved(tmp_path / "x.npz", tree)
        ptree("get", source, "arrays.float8_e4m3fn", "-o", tmp_path / "w.npy")
        assert_same(pt.load(tmp_path / "w.npy"), tree["arrays"]["float8_e4m3fn"])
