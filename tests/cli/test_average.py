from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.numpy import load_file, save_file

import ptreecli as pt
from ptreecli.editing.arithmetic.methods import Method, merged_array
from ptreecli.lazy.memory import HeldArray
from tests.ops.sharding_support import watching
from tests.support import assert_same, normal, saved

walks = pt.walks


def mean(values, weights):
    leaves = [HeldArray(np.asarray(value)) for value in values]
    return merged_array(Method("average", weights), pt.Path(), leaves).read()


@settings(max_examples=200)
@given(st.data(), st.sampled_from([16, 32, 64]), st.integers(2, 5))
def test_the_mean_is_the_exact_one_rounded(data, bits, count):
    finite = st.floats(allow_nan=False, allow_infinity=False, width=bits)
    values = data.draw(arrays(f"float{bits}", count, elements=finite))
    weights = data.draw(st.lists(st.floats(1e-3, 1e3), min_size=count, max_size=count))
    terms = [Fraction(v) * Fraction(w) for v, w in zip(values.tolist(), weights, strict=True)]
    exact, found = sum(terms) / sum(map(Fraction, weights)), mean(values, weights)
    rounding = Fraction(np.finfo(found.dtype).eps.item()) / 2 * abs(exact)
    slack = Fraction(1e-15 * abs(values).max().item() + 1e-321)
    least = Fraction(np.finfo(found.dtype).smallest_subnormal.item()) / 2
    assert abs(Fraction(found.item()) - exact) <= max(rounding, least) + slack
    assert_same(mean([values] * count, weights), values)


def test_edges():
    assert_same(mean(np.array([256, 1, 1], ml_dtypes.bfloat16), [1] * 3), ml_dtypes.bfloat16(86))
    assert mean([1.7e308, 1.5e308], [1e308, 1e308]) == 1.6e308
    assert mean(np.array([448, 64], ml_dtypes.float8_e4m3fn), [1, 1]) == 256
    assert mean([np.nan, 2.0], [0, 1]) == 2
    assert mean([np.inf, 2.0], [1, 1]) == np.inf
    assert np.isnan(mean([np.inf, -np.inf], [1, 1]))
    assert mean(np.complex64([1 + 2j, 3]), [1, 1]) == 2 + 1j


def state(c, x):
    roles = {"w": walks.leaf, "scale": walks.tensor, "count": walks.tensor, "name": walks.auto}
    return {name: walks.field(c, name, walk, x[name]) for name, walk in roles.items()}


def test_positions_are_averaged_and_the_rest_is_the_last_inputs(ptree, tmp_path):
    trees = [
        {"w": normal((5, 3), n), "scale": normal((2,), n), "count": np.array(n), "name": f"run {n}"}
        for n in range(2)
    ]
    inputs = [saved(tmp_path / str(n), tree, walk=state) for n, tree in enumerate(trees)]
    options = ("--average", "--weights", "1,3", "-o", tmp_path / "out")
    found = ptree("merge", *inputs, *options, "--json").json
    assert (found["weights"], found["averaged"]) == ([0.25, 0.75], [["w"]])
    wanted = np.average([tree["w"].astype(float) for tree in trees], 0, [1, 3]).astype(np.float32)
    assert_same(pt.load(tmp_path / "out"), trees[1] | {"w": wanted})
    assert "from the last input 3: scale, count" in ptree("merge", *inputs, *options, "-f").out


def test_large_inputs_of_different_formats_are_read_once(ptree, tmp_path):
    weights = [normal((700, 1000), n) for n in range(3)]
    plain = saved(tmp_path / "plain", {"layers": [{"w": weights[0]}]})
    ptree("convert", plain, tmp_path / "a", "--compress", "zstd", "--chunk-size", "1GiB")
    inputs = [
        tmp_path / "a",
        saved(tmp_path / "b", {"layers": [{"w": weights[1]}]}, format="orbax"),
    ]
    save_file({"layers.0.w": weights[2]}, tmp_path / "c.safetensors")
    out = tmp_path / "out.safetensors"
    with watching() as seen:
        options = ("--average", "--max-memory", "8MiB", "-o", out)
        ptree("merge", *inputs, tmp_path / "c.safetensors", *options)
    assert set(seen.decodes.values()) == {1} and not seen.spills
    assert_same(load_file(out)["layers.0.w"], np.mean(weights, 0, float).astype(np.float32))
    assert type(pt.load(out)["layers"]) is list


def test_trees_that_differ_are_refused_with_the_paths(ptree, tmp_path):
    w = normal((2,))
    first = saved(tmp_path / "a", {"same": w, "old": w, "shape": w, "dtype": w, "kind": w})
    changed = {"new": w, "shape": w[:1], "dtype": w.astype("i4"), "kind": {"w": w}}
    command = ("merge", first, saved(tmp_path / "b", {"same": w, **changed}), "--average")
    refused = ptree(*command, "-o", tmp_path / "out", "--json", status=1)
    assert {each["path"][0] for each in refused.json["conflicts"]} == {"old", *changed}
    assert f"shape: f32[2] in {first}, but f32[1] in" in refused.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--average --weights 1", "has 1 number for 2 inputs"),
        ("--average --weights 1,x", "not a list of numbers"),
        ("--average --weights 0,0", "not all zero"),
        ("--average --weights 2,-1", "not negative"),
        ("--average --weights 1,nan", "finite"),
        ("--weights 1,1", "needs --average"),
        ("--average --overwrite", "cannot be used together"),
    ],
)
def test_bad_options(ptree, tmp_path, options, reason):
    path = saved(tmp_path / "a", {"w": normal((2,))})
    assert (
        reason in ptree("merge", path, path, *options.split(), "-o", tmp_path / "b", status=2).err
    )


def test_quantised_models_are_not_averaged_apart_from_their_scales(ptree, tmp_path):
    layer = {"weight": normal((4, 4)).astype(ml_dtypes.float8_e4m3fn), "weight_scale": normal((1,))}
    path = saved(tmp_path / "a", {"proj": layer})
    message = ptree("merge", path, path, "--average", "-o", tmp_path / "out", status=2).err
    assert "proj.weight: is quantised" in message and "dequantize" in message


def test_adapters_are_not_merged_or_averaged_in_silence(ptree, tmp_path):
    factors = {f"base_model.model.q.lora_{part}.weight": normal((2, 2)) for part in "AB"}
    adapter, base = tmp_path / "adapter.safetensors", tmp_path / "base.safetensors"
    save_file(factors, adapter)
    save_file({"q.weight": normal((2, 2))}, base)
    beside = ptree("merge", base, adapter, "-o", tmp_path / "a", status=2).err
    assert "[adapter-beside]" in beside and "--lora" in beside
    apart = ptree("merge", adapter, adapter, "--average", "-o", tmp_path / "b", status=2).err
    assert "A and B would be merged apart" in apart and "--lora" in apart
