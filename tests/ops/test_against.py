"""`ptree validate --against`, with checkpoints and with lock files."""

import json
import os
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

import ptreecli as pt
from ptreecli.tree.cursor import Case, Int
from ptreecli.tree.nodes import Noted
from tests.support import ORBAX, copy_fixture, flip_bit, normal, saved

FIXTURES = [
    *(p for p in ORBAX.iterdir() if p.is_dir() and p.name not in ("name_collision", "unfinished")),
    *ORBAX.glob("*.msgpack"),
]


def model(layers=16, **changes):
    layer = {"mlp": {"up": normal((4, 8)), "down": normal((8, 4))}, "norm": normal((4,))}
    return {"params": {"layers": [layer | changes] * layers, "embed": normal((9, 4))}, "step": 7}


@pytest.fixture
def lock(ptree, tmp_path):
    def write(source, *options):
        (tmp_path / "lock.json").write_text(ptree("inspect", source, "--json", *options).out)
        return tmp_path / "lock.json"

    return write


@pytest.fixture
def against(ptree):
    def validate(path, reference, *options):
        outcome = ptree("validate", path, "--against", reference, "--json", *options, status=None)
        assert outcome.status in (0, 1), outcome.err
        found = [f for f in outcome.json["findings"] if f["code"] != "absent-chunks"]
        return [(f["code"], f["path"], f["message"]) for f in found]

    return validate


@pytest.mark.parametrize("path", sorted(FIXTURES), ids=lambda path: path.name)
def test_a_checkpoint_agrees_with_its_own_lock_file(lock, against, path):
    assert against(path, lock(path, "--digest")) == []


@pytest.mark.parametrize("kind", ["checkpoint", "lock file"])
def test_long_lists_are_folded(lock, against, tmp_path, kind):
    reference = saved(tmp_path / "full", model())
    reference = lock(reference) if kind == "lock file" else reference
    assert against(saved(tmp_path / "short", model(12)), reference) == [
        ("missing-leaf", ["params"], "layers.{12..15} missing (12 leaves)")
    ]
    changed = model(bias=normal((4,)), norm=normal((5,)))
    changed["params"]["embed"] = changed["params"]["embed"].astype("float16")
    assert sorted(against(saved(tmp_path / "changed", changed), reference)) == [
        ("extra-leaf", ["params"], "layers.{0..15}.bias not expected (16 leaves)"),
        ("wrong-dtype", ["params", "embed"], "is f16[9, 4], and should be f32[9, 4]"),
        ("wrong-shape", ["params"], "layers.{0..15}.norm is f32[5], and should be f32[4]"),
    ]


def test_content_counts_only_with_digests(ptree, lock, against, tmp_path):
    first = saved(tmp_path / "a.safetensors", model(2))
    second = saved(tmp_path / "b.safetensors", model(2) | {"step": 8})
    flip_bit(second, -1)
    assert against(second, first) == against(second, lock(first)) == []
    digested = lock(first, "--digest")
    assert [code for code, *_ in against(second, digested)] == ["wrong-content"] * 2
    assert against(second, digested, "--quick") == []
    assert "no checksums" not in ptree("validate", first, "--against", digested).out


def test_a_lock_file_holds_in_every_format(ptree, lock, against, tmp_path):
    reference = lock(ORBAX / "flax_trainstate", "--digest")
    for format in ("zarr", "ocdbt", "orbax", "safetensors"):
        ptree("convert", ORBAX / "flax_trainstate", tmp_path / format, "--to", format)
        assert against(tmp_path / format, reference) == []


def test_a_training_state_against_flat_names(lock, against, tmp_path):
    state = saved(tmp_path / "state", {"params": {"layers": [{"w": normal((2,))}]}, "step": 1})
    save_file({"layers.0.w": normal((2,))}, export := tmp_path / "model.safetensors")
    assert against(state, lock(export, "--digest"), "--subtree", "params") == []
    assert against(export, lock(state, "--digest"), "--subtree", "params") == []
    assert against(state, lock(state, "--digest"), "--drop", "step") == []


def test_reports_and_container_kinds(lock, against, tmp_path):
    def tree(case="mxfp4", bits=4, kind=list):
        return {
            "fc": Noted([Case(case)], {"w": normal((2,))}),
            "q": Noted([Int(bits)]),
            "l": kind(),
        }

    reference = lock(saved(tmp_path / "a", tree()))
    assert against(tmp_path / "a", reference) == []
    for number, change in enumerate([{"case": "dense"}, {"bits": 8}, {"kind": dict}]):
        ((code, _, _),) = against(saved(tmp_path / f"b{number}", tree(**change)), reference)
        assert code == "wrong-structure"


def test_a_key_that_lost_its_type(lock, against, tmp_path):
    file = copy_fixture("prng_keys", tmp_path) / "array_metadatas/process_0"
    file.write_text(file.read_text().replace("random_key_impl", "random_key_imp_", 1))
    ((code, _, message),) = against(tmp_path / "prng_keys", lock(ORBAX / "prng_keys"))
    assert code == "wrong-dtype" and message.endswith("key)")


def test_digests_apply_to_their_own_step(ptree, lock, against):
    run = ORBAX / "manager"
    assert against(run, lock(run, "--step", 9, "--digest")) == []
    assert against(run, lock(run, "--step", 9, "--digest"), "--step", 10) != []


def test_damage_is_not_reported_again_as_a_difference(lock, against, tmp_path):
    reference = lock(path := saved(tmp_path / "a", model(1)), "--digest")
    flip_bit(path / "params/embed/c/0/0", 3)
    assert [code for code, *_ in against(path, reference)] == ["checksum"]


def test_a_python_number_meets_its_0d_array(lock, against, tmp_path):
    number, array = saved(tmp_path / "a", {"n": 7}), saved(tmp_path / "b", {"n": np.int32(7)})
    other = saved(tmp_path / "c", {"n": 8})
    assert (
        against(number, lock(array, "--digest")) == against(array, lock(number, "--digest")) == []
    )
    assert against(other, lock(array, "--digest")) and against(array, lock(other, "--digest"))


@pytest.mark.parametrize(("name", "encoding"), [("lock.json", "utf-16"), ("schema", "utf-8-sig")])
def test_a_lock_file_as_windows_saves_it(lock, against, tmp_path, encoding, name):
    path = saved(tmp_path / "a", {"é": normal((2,))})
    text = json.dumps(json.loads(lock(path, "--digest").read_text()), indent=1, ensure_ascii=False)
    (tmp_path / name).write_text(text + "\n", encoding, newline="\r\n")
    assert against(path, tmp_path / name) == []
    assert against(saved(tmp_path / "b", {"é": normal((2,), 1)}), tmp_path / name) != []


def test_a_lock_file_from_a_pipe(lock, against, tmp_path):
    text = lock(ORBAX / "standard").read_text()
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[text], daemon=True).start()
    assert against(ORBAX / "standard", pipe) == []


def test_leaves_alone_are_enough(against):
    assert against(ORBAX / "awkward_keys", ORBAX / "awkward_keys.expected.json") == []


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"leaves": [{"path": "a", "kind": "none"}]}',
        '{"leaves": [{"path": ["a"], "kind": "array", "dtype": "f", "shape": []}]}',
        '{"leaves": [{"path": ["a"], "kind": "none"}, {"path": ["a", 0], "kind": "none"}]}',
    ],
)
def test_a_bad_lock_file_is_not_a_verdict(ptree, tmp_path, text):
    (tmp_path / "lock.json").write_text(text)
    pt.save(tmp_path / "a", {"a": None})
    error = ptree("validate", tmp_path / "a", "--against", tmp_path / "lock.json", status=2).err
    assert "lock.json" in error and "ptree inspect" in error
