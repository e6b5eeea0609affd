"""`ptree validate`: what it finds, and how it says so."""

import json
import os
import shutil
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support import ORBAX, copy_fixture, flip_bit, normal, saved

UNHEALTHY = ("name_collision", "unfinished")
FIXTURES = sorted(p for p in ORBAX.iterdir() if p.is_dir() or p.suffix == ".msgpack")


@pytest.fixture
def findings(ptree):
    def validate(*arguments, status=1):
        report = ptree("validate", *arguments, "--json", status=status).json
        assert report["ok"] == (status == 0)
        return report["findings"]

    return validate


@pytest.fixture
def native(ptree, tmp_path):
    """Two arrays of eight chunks each."""
    source = saved(tmp_path / "source", {"a": normal((64, 32)), "b": normal((64, 32), 1)})
    ptree("convert", source, tmp_path / "ckpt", "--chunk-size", "1KiB")
    return tmp_path / "ckpt"


def codes(found):
    return [finding["code"] for finding in found]


def edit_json(file, edit):
    document = json.loads(file.read_text())
    edit(document)
    file.write_text(json.dumps(document))


@pytest.mark.parametrize("options", [(), ("--quick",)])
def test_no_healthy_fixture_gets_an_error(findings, options):
    found = findings(*[p for p in FIXTURES if p.name not in UNHEALTHY], *options, status=0)
    assert {(f["code"], f["subject"]) for f in found} == {
        ("absent-chunks", str(ORBAX / "legacy_0_6_4_zarr3_sparse"))
    }


def test_strict_fails_on_a_warning(findings):
    assert set(codes(findings(ORBAX / "legacy_0_6_4_zarr3_sparse", "--strict"))) == {
        "absent-chunks"
    }


def test_colliding_names(findings):
    assert codes(findings(ORBAX / "name_collision", "--quick")) == ["name-collision"]


def test_each_step_of_a_run_gets_a_verdict(ptree, findings, tmp_path):
    assert codes(findings(ORBAX / "unfinished", "--quick")) == ["unfinished"]
    assert findings(ORBAX / "unfinished", "--step", 1, status=0) == []
    run = copy_fixture("manager", tmp_path)
    (run / "0/default/manifest.ocdbt").unlink()
    (run / "11").mkdir()
    checked = ptree("validate", run, "--json", status=1).json["checked"]
    assert [each["ok"] for each in checked] == [False, True, True, False]
    assert "0, 9, 10" in ptree("validate", run, "--step", 4, status=2).err


def test_signs_of_work_half_done_are_warnings(findings, tmp_path):
    folder = copy_fixture("composite", tmp_path)
    (folder / "commit_success.txt").unlink()
    edit_json(
        folder / "_CHECKPOINT_METADATA", lambda step: step.update(commit_timestamp_nsecs=None)
    )
    (folder / "_CHECKPOINT_DELETION").write_text("{}")
    assert codes(findings(folder, status=0)) == ["unfinished"] * 2


def test_what_is_not_damage_exits_with_2(ptree, native, tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    ptree("validate", native, tmp_path / "nothing", status=2, saying="no such file")
    ptree("validate", tmp_path / "notes.txt", status=2, saying="unknown format")
    ptree("validate", native, "--step", 1, status=2, saying="--step does not apply")
    ptree("validate", native, "--quick", "--finite", status=2, saying="does not go with --quick")
    ptree("validate", native, "--select", "z", status=2, saying="nothing matches 'z'")
    ptree("validate", native, "--json", "--report", "junit", status=2, saying="choose one")


def test_a_folder_that_lost_what_it_is_known_by_is_damaged(findings, native, tmp_path):
    (native / "zarr.json").unlink()
    assert codes(findings(native)) == ["missing-root"]
    plain = copy_fixture("sharded_8dev_plain_zarr3", tmp_path)
    for name in ("_METADATA", "_CHECKPOINT_METADATA"):
        (plain / name).unlink()
    assert codes(findings(plain)) == ["missing-file"]


@pytest.mark.parametrize("options", [(), ("--finite",), ("--max-memory", "2KiB", "--finite")])
def test_every_bad_chunk_is_reported_once(findings, native, options):
    for name, offset in (("a", 5), ("a", 6), ("a", 3 * 1028), ("b", 8 * 1028 - 1)):
        flip_bit(native / name / "c/0/0", offset)
    found = findings(native, *options)
    assert [(f["code"], f["path"], f["chunk"], f["file"]) for f in found] == [
        ("checksum", [name], f"c/0/0#{place}", str(native / name / "c/0/0"))
        for name, place in (("a", 0), ("a", 3), ("b", 7))
    ]
    assert all(finding["hint"] for finding in found)
    assert len(findings(native, "--select", "b")) == 1


def test_quick_reads_no_values(findings, native, monkeypatch):
    sizes, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: sizes.append(read(*given)) or sizes[-1])
    assert findings(native, "--quick", status=0) == []
    metadata = sum(file.stat().st_size for file in native.rglob("zarr.json"))
    assert 0 < sum(sizes) < 2 * metadata + 1024


def test_swapped_files(findings, native):
    shutil.copy(native / "a/c/0/0", native / "b/c/0/0")
    assert set(codes(findings(native))) == {"wrong-chunk"}


def test_a_lost_data_file_is_one_finding(findings, tmp_path):
    folder = copy_fixture("subchunked", tmp_path)
    largest = max(folder.glob("ocdbt.process_0/d/*"), key=lambda file: file.stat().st_size)
    largest.unlink()
    (finding,) = findings(folder)
    assert (finding["code"], finding["file"]) == ("missing-file", str(largest)) and finding["path"]


def test_a_shape_that_claims_millions_of_chunks(findings, tmp_path):
    folder = copy_fixture("pytree_plain_zarr2", tmp_path)
    file = next(f for f in folder.glob("*/.zarray") if len(json.loads(f.read_text())["shape"]) == 2)
    edit_json(file, lambda array: array.update(shape=[4000 * n for n in array["chunks"]]))
    found = findings(folder, "--finite")
    assert set(codes(found)) == {"missing-chunk"} and "15,999,935 more" in found[-1]["message"]


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("standard", "('params', 'embed')"),
        ("scalars_strings", "string"),
        ("legacy_0_4_4_ocdbt", "true"),
    ],
)
def test_a_value_that_lost_its_tree_entry(findings, tmp_path, name, entry):
    folder = copy_fixture(name, tmp_path)

    def drop(document):
        entries = document["tree_metadata"]
        values = {key: each["value_metadata"] for key, each in entries.items()}
        inline = [
            k for k, v in values.items() if v["skip_deserialize"] and v["value_type"] == "scalar"
        ]
        strings = [key for key, value in values.items() if value["value_type"] == "string"]
        del entries[{"string": strings, "true": inline}.get(entry, [entry])[0]]

    edit_json(folder / "_METADATA", drop)
    assert codes(findings(folder, "--quick")) == ["orphan-array"]


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda folder: (folder / "process_0").unlink()])
def test_prng_keys_that_lost_their_type(findings, tmp_path, lose):
    folder = copy_fixture("prng_keys", tmp_path)
    lose(folder / "array_metadatas")
    assert codes(findings(folder, status=0)) == ["lost-key-types"]


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.complex64, ml_dtypes.float8_e5m2]
)
@pytest.mark.parametrize("suffix", ["zarr", "safetensors"])
def test_finite(findings, tmp_path, dtype, suffix):
    array = normal((50, 4)).astype(dtype)
    array[7, 2], array[9, 0], array[40, 1] = np.inf, np.nan, -np.inf
    tree = {"fine": normal((3,)), "loss": float("nan"), "n": np.arange(3), "w": array}
    path = saved(tmp_path / f"a.{suffix}", tree)
    assert findings(path, status=0) == []
    found = findings(path, "--finite", "--max-memory", "1KiB")
    assert {tuple(f["path"]): f["message"] for f in found} == {
        ("w",): "holds 1 NaN and 2 infinite among 200 elements, the first at [7, 2]",
        ("loss",): "is nan",
    }


def test_says_when_there_is_no_checksum(ptree, native):
    assert "no checksums" in ptree("validate", ORBAX / "standard").out
    assert "no checksums" not in ptree("validate", native).out
    assert ptree("validate", native, "--quiet").out == ""


@pytest.fixture
def hostile(tmp_path):
    name = "<a>&\n::error::\x1b[2J\x00%0A##[error]x"
    save_file({name: np.array([np.nan])}, file := tmp_path / "a,b:c%.safetensors")
    return file


def test_github_annotations_escape_names(ptree, hostile):
    out = ptree("validate", hostile, "--finite", "--report", "github", status=1).out
    (command,) = [line for line in out.splitlines() if line.lstrip().startswith("::")]
    assert command.startswith(f"::error file={hostile.parent}/a%2Cb%3Ac%25.safetensors,title=")
    assert "%250A" in command and "##[" not in out and "\x1b" not in out


def test_junit_escapes_names(ptree, hostile, native):
    out = ptree("validate", hostile, native, "--finite", "--report", "junit", status=1).out
    suite = ElementTree.fromstring(out).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    failure = suite.find("testcase/failure")
    assert failure.get("type") == "non-finite" and "<a>&" in failure.text


def test_a_pickled_object_without_arrays_is_named_and_passes_strictly(ptree):
    step = ORBAX.parent / "field/deepspeed_folder/out/global_step40"
    assert "not checked: sparse_tensor_module_names" in ptree("validate", step, "--strict").out
