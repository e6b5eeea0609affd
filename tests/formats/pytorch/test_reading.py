"""Files that PyTorch wrote, against what PyTorch loads from them."""

import json
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli.errors import DamageError, FormatError, PtreeWarning
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.scratch import Scratch
from ptreecli.tree.nodes import Opaque
from tests.formats.torch_files import TORCH, Tensor, data_offset, torch_zip
from tests.support import assert_same, flip_bit, normal

RECORDED = sorted(
    file.name.removesuffix(".expected.json") for file in TORCH.glob("*.expected.json")
)


def summary(ptree, path):
    leaves = {str(at): leaf for at, leaf in pt.open(path).leaves()}
    found = {}
    for entry in ptree("inspect", path, "--json", "--digest").json["leaves"]:
        leaf = leaves[name := ".".join(map(str, entry["path"]))]
        if isinstance(leaf, ArrayLeaf):
            found[name] = {field: entry[field] for field in ("dtype", "shape", "sha256")}
        else:
            found[name] = {"opaque": True} if isinstance(leaf, Opaque) else {"repr": repr(leaf)}
    return found


def recorded(name):
    return json.loads((TORCH / f"{name}.expected.json").read_text())


def ties(path):
    leaves = [(at, leaf) for at, leaf in pt.open(path).leaves() if isinstance(leaf, ArrayLeaf)]
    return {str(at): leaf.facts.notes["tie"] for at, leaf in leaves if "tie" in leaf.facts.notes}


def copied(name, folder):
    copy = shutil.copytree if (TORCH / name).is_dir() else shutil.copy
    copy(TORCH / name, folder / name)
    return folder / name


@pytest.mark.parametrize("name", RECORDED)
def test_reads_what_pytorch_reads(ptree, name):
    assert summary(ptree, TORCH / name) == recorded(name)
    assert ptree("validate", TORCH / name, "--json").json["ok"]


@pytest.mark.parametrize("name", ["views.pt", "training.pt", "dtypes.pt"])
def test_an_archive_that_was_zipped_again_with_compression(ptree, tmp_path, name):
    with zipfile.ZipFile(TORCH / name) as old, zipfile.ZipFile(tmp_path / name, "w") as new:
        for member in old.namelist():
            new.writestr(member, old.read(member), zipfile.ZIP_DEFLATED)
    assert summary(ptree, tmp_path / name) == recorded(name)


@pytest.mark.parametrize("name", ["views.pt", "views-legacy.pth"])
def test_views_of_one_storage_are_not_tied(name):
    tree = pt.load(TORCH / name)
    assert tree["front"].tolist() == [0, 1, 2, 3]
    assert tree["back"].tolist() == [4, 5, 6, 7]
    assert tree["odd"].tolist() == [1, 3, 5, 7]
    assert ties(TORCH / name) == {}


def test_tied_tensors_are_marked_and_keep_both_names(ptree, tmp_path):
    assert ties(TORCH / "state.pt") == {"head.weight": "embed.weight"}
    assert ties(TORCH / "training-legacy.pth") == {"model.head.weight": "model.embed.weight"}
    ptree("convert", TORCH / "state.pt", tmp_path / "out.safetensors")
    wanted = safetensors.numpy.load_file(TORCH / "state.safetensors")
    assert_same(safetensors.numpy.load_file(tmp_path / "out.safetensors"), wanted)


@pytest.mark.parametrize("name", ["state.pt", "sharded", "sharded/pytorch_model.bin.index.json"])
def test_a_state_dict_is_the_tree_of_its_safetensors_twin(ptree, name):
    assert_same(pt.load(TORCH / name), pt.load(TORCH / "state.safetensors"))


def test_float4_pairs_are_unpacked_as_safetensors_counts_them():
    wanted = pt.load(TORCH / "float4.safetensors")["pairs"]
    leaf = pt.open(TORCH / "float4.pt")["pairs"]
    assert wanted[0].astype(float).tolist() == [0.5, 1, 1.5, 2, 3, 4]
    assert_same(leaf[:], wanted)
    assert_same(leaf[1:, 1:4], wanted[1:, 1:4])


def test_keys_keep_their_types():
    tree = pt.load(TORCH / "values.pt")
    assert tree["007"] == 7 and list(tree["numbered"]) == [0, 2]
    assert pt.load(TORCH / "dcp")["007"] == "seven"


def test_a_conversion_leaves_out_what_is_opaque_and_says_so(tmp_path):
    with pytest.warns(PtreeWarning, match="left out args: .*Namespace"):
        pt.save(tmp_path / "out.zarr", pt.open(TORCH / "training.pt").tree)
    wanted = pt.load(TORCH / "training.pt")
    assert wanted.pop("args") == Opaque("an object made by argparse.Namespace")
    assert_same(pt.load(tmp_path / "out.zarr"), wanted)


def test_inspecting_imports_no_numpy():
    code = "import sys, ptreecli as pt; pt.open(sys.argv[1]); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, TORCH / "state.pt"]).returncode == 0


@pytest.mark.parametrize("name", ["views.pt", "views-legacy.pth", "values.pt", "dcp"])
def test_leaves_can_be_sent_to_another_process(name):
    for _, leaf in pt.open(TORCH / name).leaves():
        if isinstance(leaf, ArrayLeaf):
            assert_same(pickle.loads(pickle.dumps(leaf)).read(), leaf.read())


@given(st.data(), st.booleans())
def test_any_view_equals_numpys(tmp_path_factory, data, compressed):
    base = np.arange(24 * 25 * 26, dtype=np.float32).reshape(24, 25, 26)
    picks = [slice(data.draw(st.integers(0, 3)), None, data.draw(st.integers(1, 3))) for _ in "abc"]
    view = base[tuple(picks)].transpose(data.draw(st.permutations(range(3))))
    file = tmp_path_factory.mktemp("view") / "x.pt"
    torch_zip(file, {"v": Tensor.viewing(view, base)}, [base], compressed=compressed)
    leaf = pt.open(file)["v"]
    with Scratch(64 << 10) as scratch:
        blocks = leaf.blocks(tuple((0, n) for n in view.shape), scratch)
        assert b"".join(block.tobytes() for _, block in blocks) == view.tobytes()
    assert_same(leaf[1:3, 2:], view[1:3, 2:])


class TestChecksums:
    @pytest.fixture(params=[False, True], ids=["stored", "deflated"])
    def damaged(self, request, tmp_path):
        base = normal((600, 500))
        views = {"whole": base, "turned": base.T, "half": base[:300]}
        tree = {name: Tensor.viewing(view, base) for name, view in views.items()}
        file = torch_zip(tmp_path / "x.pt", tree, [base], compressed=request.param)
        flip_bit(file, data_offset(file, "x/data/0") + 1000)
        return file

    @pytest.mark.parametrize("name", ["whole", "turned", "half"])
    @pytest.mark.parametrize("suffix", [".safetensors", ".zarr", ".npz"])
    def test_a_flipped_bit_stops_a_conversion(self, ptree, damaged, name, suffix):
        out = damaged.with_suffix(suffix)
        options = ("--select", name, "--max-memory", "1MiB")
        assert "x/data/0" in ptree("convert", damaged, out, *options, status=2).err
        assert not out.exists()

    def test_a_flipped_bit_fails_validation_and_every_later_read(self, ptree, damaged):
        assert not ptree("validate", damaged, "--json", status=1).json["ok"]
        leaf = pt.open(damaged)["whole"]
        for _ in range(2):
            with pytest.raises(DamageError):
                leaf.read()

    @pytest.mark.parametrize("name", ["whole", "turned", "half"])
    def test_a_flipped_bit_fails_even_a_small_slice(self, ptree, damaged, name):
        with pytest.raises(DamageError):
            pt.open(damaged)[name][:2, :2]
        ptree("get", damaged, name, "--slice", "0", status=2)

    def test_a_file_saved_without_crcs_is_sound_but_unchecked(self):
        assert not pt.open(TORCH / "no-crc.pt")["w"].has_checksums
        assert pt.open(TORCH / "state.pt")["embed.weight"].has_checksums
        assert pt.open(TORCH / "views.pt")["conjugate"].has_checksums
        assert pt.open(TORCH / "dcp")["model.one_row"].has_checksums

    def test_a_sound_file_is_read_once(self, ptree, tmp_path, monkeypatch):
        from ptreecli.storage.local.store import _LocalReader

        base, counts, read_into = normal((2000, 500)), [], _LocalReader.read_into
        file = torch_zip(tmp_path / "x.pt", {"w": Tensor.viewing(base, base)}, [base])

        def counting(self, offset, buffer):
            counts.append(len(buffer))
            read_into(self, offset, buffer)

        monkeypatch.setattr(_LocalReader, "read_into", counting)
        ptree("convert", file, tmp_path / "x.zarr", "--max-memory", "4MiB")
        assert base.nbytes < sum(counts) < 1.1 * base.nbytes


class TestModelFolders:
    def test_a_trainers_other_files_are_not_the_model(self, ptree, tmp_path):
        shutil.copy(TORCH / "state.pt", tmp_path / "pytorch_model.bin")
        for name in ("training_args.bin", "optimizer.pt", "rng_state_0.pth"):
            shutil.copy(TORCH / "values.pt", tmp_path / name)
        assert summary(ptree, tmp_path) == recorded("state.pt")

    def test_a_folder_with_both_formats_means_safetensors(self, tmp_path):
        folder = copied("sharded", tmp_path)
        shutil.copy(TORCH / "state.safetensors", folder / "model.safetensors")
        assert pt.open(folder).format == "safetensors"

    def test_the_config_comes_along(self, ptree, tmp_path):
        ptree("convert", TORCH / "sharded", tmp_path / "out", "--to", "safetensors")
        names = {file.name for file in (tmp_path / "out").iterdir()}
        assert names == {"config.json", "model.safetensors"}

    def test_a_missing_shard(self, tmp_path):
        folder = copied("sharded", tmp_path)
        (folder / "pytorch_model-00002-of-00002.bin").unlink()
        with pytest.raises(DamageError, match=r"00002-of-00002\.bin: this shard is missing"):
            pt.open(folder)


class TestDistributed:
    def test_tensors_cut_over_two_ranks_come_back_whole(self):
        grid, checkpoint = np.arange(20, dtype=np.float32).reshape(5, 4), pt.open(TORCH / "dcp")
        assert checkpoint.format == "dcp"
        assert_same(checkpoint["model.layers.0.rows"].read(), grid)
        assert_same(checkpoint["model.layers.0.rows"][2:4, 1:], grid[2:4, 1:])
        assert checkpoint["model.layers.0.columns"][:, 1:3].tolist() == (-grid[:, 1:3]).tolist()
        assert checkpoint["groups"][0] == {"lr": 0.5, "betas": (0.9, 0.99)}

    @pytest.mark.parametrize(
        ("lost", "code"), [(".metadata", "unfinished"), ("__1_0.distcp", "missing-file")]
    )
    def test_a_lost_file(self, ptree, tmp_path, lost, code):
        folder = copied("dcp", tmp_path)
        (folder / lost).unlink()
        findings = ptree("validate", folder, "--json", status=1).json["findings"]
        assert [finding["code"] for finding in findings] == [code]

    @pytest.mark.parametrize(
        ("old", "new", "message"),
        [
            (b"K\x05K\x04\x86", b"K\x06K\x04\x86", "no rank saved some part"),
            (b"K\x05K\x04\x86", b"K\x04K\x04\x86", "outside its tensor"),
            (b"K\x03K\x04\x86", b"K\x04K\x04\x86", "overlap"),
            (b"__1_0.distcp", b"../_0.distcp", "outside its folder"),
            (b"\x07float32", b"\x07float64", "not the tensor that .metadata describes"),
        ],
    )
    def test_metadata_that_does_not_fit(self, tmp_path, old, new, message):
        file = copied("dcp", tmp_path) / ".metadata"
        file.write_bytes(file.read_bytes().replace(old, new))
        with pytest.raises(DamageError, match=message):
            pt.load(file.parent)

    def test_one_of_its_files_points_to_the_folder(self):
        with pytest.raises(FormatError, match="Open the folder"):
            pt.open(TORCH / "dcp" / "__0_0.distcp")
