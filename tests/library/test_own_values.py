"""What differs between the processes of a save is stored for each, and each gets its own back."""

import random

import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given, settings, strategies as st
from safetensors.numpy import load_file

import ptreecli as pt
from ptreecli.errors import DamageError, RefusalError
from tests.library.test_processes import W, part, save_from
from tests.support import assert_same, flip_bit, normal


def own(rank):
    return {"mean": normal(3, rank), "position": 10 * rank, "queue": [7] * (rank + 1), "same": W}


def whole(rank):
    return {"w": W, "own": own(rank)}


def save(path, count=3, **options):
    tree_of = lambda rank: {"w": part(W, rank, count), "own": own(rank)}  # noqa: E731
    return save_from(count, path, tree_of, **options)


@pytest.fixture
def path(tmp_path):
    assert save(tmp_path / "a") == [None] * 3
    return tmp_path / "a"


@pytest.mark.parametrize("format", ["zarr", "ocdbt", "orbax"])
def test_each_gets_its_own_and_one_alone_gets_the_first(format, tmp_path):
    path = tmp_path / "a"
    assert save(path, format=format) == [None] * 3
    pt.convert(path, tmp_path / "copy.zarr")
    for rank in range(3):
        assert_same(pt.load(path, like=whole(0), process=(rank, 3)), whole(rank))
        assert_same(pt.load(tmp_path / "copy.zarr", subtree="own", process=(rank, 3)), own(rank))
    assert_same(pt.load(path), whole(0))
    assert pt.validate(path, strict=True).ok
    if format == "orbax":
        assert_same(ocp.StandardCheckpointer().restore(path), whole(0))


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=2) | st.builds(normal, st.integers(0, 2)),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@settings(max_examples=20)
@given(st.lists(VALUES, min_size=2, max_size=3))
def test_any_small_trees_come_back(tmp_path_factory, trees):
    path, count = tmp_path_factory.mktemp("own") / "a", len(trees)
    assert save_from(count, path, trees.__getitem__) == [None] * count
    assert_same([pt.load(path, process=(rank, count)) for rank in range(count)], trees)


def test_generators_are_each_processs_own(tmp_path):
    def generators(rank):
        return [random.Random(rank), np.random.default_rng(rank)]

    assert save_from(2, tmp_path / "a", generators) == [None] * 2
    loaded = pt.load(tmp_path / "a", like=generators(5), process=(1, 2))
    assert [each.random() for each in loaded] == [each.random() for each in generators(1)]


@pytest.mark.remedy("process-count")
@pytest.mark.parametrize("process", [(1, 2), (3, 4)])
def test_another_number_of_processes_is_refused_for_those_leaves(path, process):
    with pytest.raises(RefusalError, match=r"own\.mean, own\.position, own\.queue.*process=\(0, 1"):
        pt.load(path, like=whole(0), process=process)
    assert_same(pt.load(path, like=whole(1), process=(0, 1)), whole(0))
    assert_same(pt.load(path, process=process, allow="process-count"), whole(0))
    assert_same(pt.load(path, subtree="own.same", process=process), W)
    with pytest.warns(pt.errors.PtreeWarning, match="ignored"):
        assert_same(pt.load(path, like={"w": W}, extra="ignore", process=process), {"w": W})


@pytest.mark.remedy("process-values")
def test_a_format_with_no_room_for_them_is_refused(tmp_path):
    outcomes = save(file := tmp_path / "a.safetensors")
    assert [error.code for error in outcomes] == ["process-values"] * 3 and not file.exists()
    assert save(file, allow="process-values") == [None] * 3
    assert_same(load_file(file)["own.mean"], own(0)["mean"])


@pytest.mark.parametrize("position", [5, own(0)["position"]])
def test_a_value_that_is_set_is_everyones_and_the_others_stay(path, tmp_path, position):
    pt.convert(path, tmp_path / "b", set=f"own.position={position}")
    for rank in range(3):
        loaded = pt.load(tmp_path / "b", process=(rank, 3))
        assert_same(loaded["own"], own(rank) | {"position": position})


@pytest.mark.parametrize("format", ["zarr", "orbax"])
def test_edits_of_other_leaves_leave_each_process_its_own(path, tmp_path, format):
    edits = {"rename": "w=v", "cast": "v=f16", "set": "step=0"}
    assert not pt.convert(path, tmp_path / "b", format=format, **edits).left_out
    loaded = pt.load(tmp_path / "b", process=(1, 3))
    assert_same(loaded, {"v": W.astype("f2"), "own": own(1), "step": 0})


@pytest.mark.parametrize(
    ("options", "part_of"),
    [
        ({"subtree": "own"}, own),
        ({"select": "own.queue"}, lambda rank: {"own": {"queue": own(rank)["queue"]}}),
        ({"drop": "own"}, lambda rank: {"w": W}),
    ],
)
def test_a_part_has_each_processs_own(path, tmp_path, options, part_of):
    pt.convert(path, tmp_path / "b", **options)
    assert_same(pt.load(tmp_path / "b", process=(2, 3)), part_of(2))


@pytest.mark.parametrize(
    "edit", ["--cast=f16", "--rename=own=mine", "--slice=own.mean=:1", "--set=own.queue.0=1"]
)
def test_an_edit_that_would_reach_only_the_first_is_refused(refused, path, tmp_path, edit):
    refused("process-values", out := tmp_path / "b", "convert", path, out, edit)


def test_what_is_allowed_costs_only_the_edited_values(path, tmp_path):
    pt.convert(path, tmp_path / "b", cast="own.mean=f16", allow="process-values")
    loaded = pt.load(tmp_path / "b", process=(1, 3))["own"]
    assert_same(loaded, own(1) | {"mean": own(0)["mean"].astype("f2")})


def test_an_export_has_the_edited_values_of_the_first(path, tmp_path):
    pt.convert(path, tmp_path / "b.safetensors", cast="f16")
    assert_same(load_file(tmp_path / "b.safetensors")["own.mean"], own(0)["mean"].astype("f2"))


@pytest.mark.parametrize("format", ["zarr", "orbax"])
def test_a_merge_keeps_those_of_all_inputs(ptree, path, tmp_path, format):
    save_from(3, seeds := tmp_path / "seeds", lambda rank: {"seed": rank, "v": W})
    pt.save(patch := tmp_path / "patch", {"own": {"position": own(0)["position"]}})
    ptree("merge", seeds, path, patch, "--overwrite", "--to", format, "-o", tmp_path / "b")
    wanted = {"w": W, "v": W, "seed": 2, "own": own(2) | {"position": 0}}
    assert_same(pt.load(tmp_path / "b", process=(2, 3)), wanted)


def test_inputs_from_jobs_of_two_sizes_are_refused(refused, path, tmp_path):
    save_from(2, seeds := tmp_path / "seeds", lambda rank: {"seed": rank, "v": W})
    refused("process-values", out := tmp_path / "b", "merge", path, seeds, "-o", out)


def test_an_average_has_the_last_inputs_unless_it_would_mix_them(ptree, refused, path, tmp_path):
    later = lambda rank: {"w": W, "own": own(rank) | {"position": 7 + rank}}  # noqa: E731
    save_from(3, tmp_path / "later", later)
    command = ("merge", path, tmp_path / "later", "--average", "-o", out := tmp_path / "b")
    assert "own.mean" in refused("process-values", out, *command)
    ptree(*command, "--drop=own.mean")
    assert_same(pt.load(out, process=(2, 3))["own"], {"position": 9, "queue": [7] * 3, "same": W})


def test_damage_to_them_is_found(tmp_path):
    path = tmp_path / "a"
    assert save(path, format="orbax") == [None] * 3
    file = path / "_PROCESS_1.json"
    flip_bit(file, file.read_bytes().index(b'"value": 10') + 10)
    (path / "_PROCESS_2.json").unlink()
    for rank, words in ((1, "checksum"), (2, "missing")):
        with pytest.raises(DamageError, match=words):
            pt.load(path, process=(rank, 3))


@pytest.mark.parametrize("format", ["zarr", "orbax"])
def test_a_copy_in_orbax_keeps_the_values_of_each(format, tmp_path):
    assert save(tmp_path / "a", format=format) == [None] * 3
    step = tmp_path / "run/7"
    assert not pt.convert(tmp_path / "a", step, format="orbax").left_out
    for rank in range(3):
        assert_same(pt.load(step, like=whole(0), process=(rank, 3)), whole(rank))
    item = step / "state" if format == "zarr" else step
    assert_same(ocp.PyTreeCheckpointer().restore(item)["w"], W)
