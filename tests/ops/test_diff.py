"""`ptree diff`."""

import ml_dtypes
import numpy as np
import pytest
import zarr
from hypothesis import given, settings, strategies as st
from safetensors.numpy import save_file

import ptreecli as pt
from ptreecli.arrays.dtypes import ELEMENT_TYPES
from ptreecli.lazy.codecs import Decoder, crc32c
from ptreecli.ops.diff.distance import Tolerance, measure
from tests.support import ORBAX, flip_bit, normal, random_array, saved


def measure_one(first, second, window, tolerance):
    (distance,) = measure(first[None], second[None], window, tolerance)
    return distance


@pytest.fixture
def changes(ptree, tmp_path):
    def diff(first, second, *options):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        paths = [saved(folder / name, tree) for name, tree in (("a", first), ("b", second))]
        outcome = ptree("diff", *paths, "--json", *options, status=None)
        assert outcome.status == int(not outcome.json["equal"]) == bool(outcome.json["changes"])
        return {".".join(map(str, each["path"])): each for each in outcome.json["changes"]}

    return diff


@pytest.mark.parametrize("name", ["flax_trainstate", "dtypes_zarr3", "sharded_8dev", "prng_keys"])
def test_a_conversion_is_equal(ptree, tmp_path, name):
    for format in ("zarr", "ocdbt", "orbax"):
        ptree("convert", ORBAX / name, tmp_path / format, "--to", format, "--chunk-size", 64)
        assert "bit for bit" in ptree("diff", ORBAX / name, tmp_path / format).out


def test_every_kind_of_change(changes):
    w = normal((2, 3))
    first = {"gone": w, "node": {"w": w}, "shape": w, "dtype": w, "w": w, "same": w, "s": "a"}
    second = first | {"node": [w], "shape": w.T, "dtype": w.astype("f8"), "w": -w, "s": "b"}
    second["new"] = second.pop("gone")
    structural = {
        "gone": "removed",
        "new": "added",
        "node": "structure",
        "shape": "shape",
        "dtype": "dtype",
    }
    for options, values in (((), {"w": "values", "s": "values"}), (("--structure",), {})):
        found = changes(first, second, *options)
        assert {path: each["change"] for path, each in found.items()} == structural | values


shapes = st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 5))


@settings(max_examples=15)
@given(chunks=st.tuples(shapes, shapes), places=st.sets(st.integers(0, 9 * 8 * 5 - 1), min_size=1))
def test_figures_do_not_depend_on_the_chunks(ptree, tmp_path_factory, chunks, places):
    folder, first = tmp_path_factory.mktemp("diff"), normal((9, 8, 5))
    second = first.copy()
    second.reshape(-1)[list(places)] += 1 + normal((len(places),)) ** 2
    for name, array, chunk in zip("ab", (first, second), chunks, strict=True):
        zarr.create_array(folder / name, data=array, chunks=tuple(n + 1 for n in chunk))
    options = ("--json", "--max-memory", "2KiB")
    (change,) = ptree("diff", folder / "a", folder / "b", *options, status=1).json["changes"]
    gap = abs(first.astype("f8") - second)
    assert (change["count"], change["elements"]) == (len(places), first.size)
    assert change["first_index"] == list(np.unravel_index(min(places), first.shape))
    assert (change["max_abs"], change["max_rel"]) == (gap.max(), (gap / abs(second)).max())


@pytest.mark.parametrize("element", ELEMENT_TYPES, ids=str)
def test_any_bit_of_any_dtype_counts(element):
    first = random_array((40,), element.name)
    for bit in range(1 if element.kind == "bool" else element.bits):
        second = first.copy()
        second.view("u1")[17 * element.size + bit // 8] ^= 1 << bit % 8
        assert measure_one(first, second, ((10, 50),), None)[:2] == (1, (27,))
    assert not measure_one(first, first.copy(), ((0, 40),), Tolerance(0, 0)).differing


@given(
    pairs=st.lists(st.tuples(st.floats(width=32), st.floats(width=32)), min_size=1),
    limits=st.tuples(st.floats(0, 10), st.floats(0, 2)),
)
def test_tolerances_mean_what_they_do_in_numpy(pairs, limits):
    first, second = (np.array(side, "f8") for side in zip(*pairs, strict=True))
    close = np.isclose(first, second, atol=limits[0], rtol=limits[1], equal_nan=True)
    assert measure_one(first, second, ((0, len(pairs)),), Tolerance(*limits)).differing == sum(
        ~close
    )


@given(
    rows=st.lists(
        st.lists(st.sampled_from([0.0, -0.0, 1, -2.5, np.inf, np.nan]), min_size=12, max_size=12),
        min_size=2,
    ),
    tolerance=st.sampled_from([None, Tolerance(1, 0)]),
)
def test_small_arrays_measure_together_as_they_do_alone(rows, tolerance):
    first, second = np.array(rows, "f4").reshape(len(rows), 2, 6).transpose(1, 0, 2).copy()
    window = ((4, 6), (0, 3))
    alone = [measure_one(a, b, window, tolerance) for a, b in zip(first, second, strict=True)]
    assert measure(first, second, window, tolerance) == alone


def test_each_of_many_small_arrays_gets_its_own_figures(changes):
    shapes = [(2, 3), (3, 2), (), (2, 3), (700,)] * 60
    first = {f"w{n}": np.zeros(shape, "f2" if n % 7 else "f4") for n, shape in enumerate(shapes)}
    second = {name: x.copy() for name, x in first.items()}
    expected = {}
    for n in range(0, len(shapes), 2):
        index = np.unravel_index(n % second[f"w{n}"].size, shapes[n])
        second[f"w{n}"][index] = n + 1
        expected[f"w{n}"] = list(index), n + 1
    found = changes(first, second)
    assert {name: (x["first_index"], x["max_abs"]) for name, x in found.items()} == expected


def test_nan_equals_itself_and_zeros_have_signs(changes):
    def tree(zero):
        return {"nan": np.array([np.nan]), "zero": np.array([zero]), "n": float("nan"), "z": zero}

    assert changes(tree(0.0), tree(-0.0)).keys() == {"zero", "z"}
    assert changes(tree(0.0), tree(-0.0), "--atol", 0) == {}


def test_nan_against_a_number_is_within_no_tolerance(changes):
    found = changes({"w": np.array([1.0, 2, 3])}, {"w": np.array([np.nan, 2, 103])}, "--atol", 9)
    assert [found["w"][name] for name in ("count", "non_finite", "max_abs")] == [2, 1, 100]


def test_large_integers_are_compared_exactly(changes):
    first = {"i": np.array([2**62, -(2**63)]), "big": 2**70}
    found = changes(first, {"i": np.array([2**62 + 1, 2**63 - 1]), "big": 2**70 + 1}, "--atol", 0.5)
    assert (found["i"]["count"], found["i"]["max_abs"]) == (2, 2.0**64) and "big" in found


def test_a_cast_says_what_it_cost(changes):
    w = normal((100,))
    found = changes({"w": w}, {"w": w.astype(ml_dtypes.bfloat16)})["w"]
    assert found["change"] == "dtype" and 0 < found["max_rel"] <= 2**-8


def test_a_python_number_meets_its_0d_array(changes):
    assert changes({"n": 7}, {"n": np.int32(7)}) == {}
    assert changes({"n": 7}, {"n": np.int32(9)})["n"]["max_abs"] == 2


def test_equal_checksums_prove_nothing(changes):
    first = np.zeros(64, "u1")
    second = first.copy()
    second[:5] = list((0x105EC76F1).to_bytes(5, "little"))  # The polynomial of CRC-32C.
    assert crc32c(first.data) == crc32c(second.data)
    assert changes({"w": first}, {"w": second})["w"]["count"] == 5


def test_which_subtrees_moved_most(ptree, tmp_path):
    def tree(*shifts):
        layers = [{"up": normal((4,)) + shift, "down": normal((4,))} for shift in shifts]
        return {"params": {"layers": layers, "embed": normal((4,)) + sum(shifts) / 100}}

    paths = saved(tmp_path / "a", tree(0, 0, 0)), saved(tmp_path / "b", tree(1, 0, 4))
    moved = ptree("diff", *paths, "--json", status=1).json["moved"]
    assert [each["path"][1:] for each in moved] == [["layers", 2], ["layers", 0], ["embed"]]
    assert moved[0]["rms"] == pytest.approx(4 / 2**0.5)
    assert "params.layers.2 " in ptree("diff", *paths, status=1).out.partition("moved most")[2]


def test_a_state_meets_its_export(ptree, tmp_path):
    layers = [{"w": normal((2,), n), "b": normal((2,))} for n in range(6)]
    state = saved(tmp_path / "state", {"params": {"layers": layers}, "step": 1})
    flat = {f"layers.{n}.{key}": w for n in range(3) for key, w in layers[n].items()}
    save_file(flat, export := tmp_path / "model.safetensors")
    out = ptree("diff", state, export, "--subtree", "params", status=1).out
    assert out.splitlines()[0].split() == ["removed", "layers.{3..5}", "6", "leaves"]
    ptree("diff", state, export, "--subtree", "params", "--select", "layers.1")
    ptree("diff", state, export, "--subtree", "nothing", status=2, saying="no such path")


def test_a_large_chunk_is_decoded_once(ptree, tmp_path, monkeypatch):
    array = normal((512, 256))
    zarr.create_array(tmp_path / "a", data=array, chunks=array.shape)
    zarr.create_array(tmp_path / "b", data=array, chunks=(16, 256), compressors=None)
    opened, start = [], Decoder.__init__
    monkeypatch.setattr(Decoder, "__init__", lambda *given: opened.append(start(*given)))
    ptree("diff", tmp_path / "b", tmp_path / "a", "--max-memory", "256KiB")
    assert len(opened) == 1


def test_damage_and_bad_options_are_not_differences(ptree, tmp_path):
    first, second = (saved(tmp_path / name, {"w": normal((4,))}) for name in "ab")
    for options in (("--atol", "-1"), ("--rtol", "nan"), ("--structure", "--atol", "1")):
        ptree("diff", first, second, *options, status=2, saying="tolerance")
    flip_bit(second / "w/c/0", 0)
    assert "w: chunk c/0 fails its checksum" in ptree("diff", first, second, status=2).err


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float32", "float64", "complex64", "int8"]
)
@pytest.mark.parametrize("scale", [30, 1e-30, 1e30])
def test_distance_and_cosine_are_those_of_numpy(dtype, scale):
    scale = 30 if dtype in ("float16", "int8") else scale
    first, noise = normal((9000,)) * scale, normal((9000,), 1) * scale / 9
    first, second = first.astype(dtype), (first + noise).astype(dtype)
    a, b = first.astype("c16"), second.astype("c16")
    found, norm = measure_one(first, second, ((0, 9000),), None), np.linalg.norm
    assert found.sums.relative == pytest.approx(norm(a - b) / norm(b), rel=1e-6)
    assert found.sums.cosine == pytest.approx(np.vdot(a, b).real / norm(a) / norm(b), rel=1e-6)
    assert found.largest_absolute == pytest.approx(abs(a - b).max(), rel=1e-6, abs=0)


@pytest.mark.parametrize("options", [(), ("--atol", 0.5)])
def test_the_equal_parts_of_an_array_count_in_its_norm(changes, options):
    first = normal((64, 256))
    second = first.copy()
    second[40, :2] += [3, 0.25]
    second[50, 0] = first[50, 0] = np.inf
    found = changes({"w": first}, {"w": second}, "--max-memory", "64KiB", *options)["w"]
    norm = np.linalg.norm(second[np.isfinite(second)])
    assert found["rel_l2"] == pytest.approx(np.hypot(3, 0.25) / norm, rel=1e-5)


def test_distances_from_zeros(changes):
    found = changes({"w": np.ones(3)}, {"w": np.zeros(3)})["w"]
    assert (found["rel_l2"], found["cosine"]) == ("inf", None)


def test_changes_are_ranked_and_folded(ptree, tmp_path):
    def tree(step):
        def moved(by, *seed):
            return normal((50,), seed) + by * step * normal((50,), (*seed, 1))

        layers = [{"up": moved(0.01 * n + 0.01, n), "down": moved(0.5, n, 1)} for n in range(12)]
        return {"layers": layers} | {name: moved(1e-3, 0) for name in "abcdefghijklmnopqrstuvwxyz"}

    paths = saved(tmp_path / "a", tree(1)), saved(tmp_path / "b", tree(0))
    lines = ptree("diff", *paths, status=1).out.splitlines()
    assert [line.split()[0] for line in lines[1:3]] == ["layers.{0..11}.down", "layers.{0..11}.up"]
    assert lines[2].split()[3][0] == "▁" and "█" in lines[2].split()[3][-3:] and len(lines) > 30
    summary = ptree("diff", *paths, "--summary", status=1).out.splitlines()
    assert len(summary) <= 24 and max(map(len, summary)) <= 80 and "and 18 more rows" in summary


def test_one_subtree_for_each_side(ptree, tmp_path):
    model = {"model": {"w": normal((2,))}, "lm_head": normal((2,))}
    export, state = saved(tmp_path / "a", model), saved(tmp_path / "b", {"model": model, "n": 1})
    hinted = ptree("diff", export, state, "--subtree", "model", status=1)
    assert "--subtree twice, as '' and 'model'" in hinted.err
    assert "2 leaves" in ptree("diff", export, state, "--subtree", "", "--subtree", "model").out
    assert pt.diff(state, export, subtree=["model", ""]).equal
    assert not ptree("diff", state, state, "--subtree", "model").err
    ptree("diff", export, state, *["--subtree", "model"] * 3, status=2, saying="once for each side")
