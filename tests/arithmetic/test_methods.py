"""task, ties, dare, slerp and the average, against plain numpy."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import ptreecli as pt
from ptreecli.arrays import windows
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.scratch import Scratch
from tests.support import assert_same, normal, saved

BF16 = ml_dtypes.bfloat16


def plain_ties(base, deltas, weights, density):
    keep = max(int(density * base.size), 1)
    kept = np.array([d * (abs(d) >= np.sort(abs(d), axis=None)[-keep]) for d in deltas])
    weights = np.reshape(weights, (-1, *[1] * base.ndim))
    agrees = np.sign(kept) == np.where((weights * kept).sum(0) >= 0, 1, -1)
    total = (weights * agrees).sum(0)
    return base + (weights * kept * agrees).sum(0) / np.where(total, total, 1)


def plain_slerp(a, b, t):
    cosine = np.vdot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b) or np.nan)
    if not abs(cosine) <= 0.9995:
        return (1 - t) * a + t * b
    angle = np.arccos(cosine)
    return (np.sin((1 - t) * angle) * a + np.sin(t * angle) * b) / np.sin(angle)


def read_within(leaf, allowance):
    out = np.empty(leaf.shape, leaf.dtype)
    with Scratch(allowance) as scratch:
        for slab, block in leaf.blocks(windows.whole(leaf.shape), scratch):
            out[windows.selector(slab)] = block
    return out


@settings(max_examples=150)
@given(
    st.data(),
    st.sampled_from(["average", "task", "ties", "dare", "slerp"]),
    st.lists(st.integers(1, 6), max_size=3).map(tuple),
    st.sampled_from([256, 1024, 1 << 20]),
)
def test_every_method_is_plain_numpys_rounded_once(data, method, shape, allowance):
    count = 2 if method == "slerp" else data.draw(st.integers(1, 3))
    random = np.random.default_rng(data.draw(st.integers(0, 1000)))
    dtypes = st.sampled_from([BF16, np.float16, np.float32, np.float64])
    # On a coarse grid, so that many differences are equal, zero, or each other's opposite.
    arrays = [
        np.array(random.integers(-24, 24, shape) / 8, data.draw(dtypes)) for _ in range(count + 1)
    ]
    choices = [0.5, 1, 3] + [-0.75, 0] * (method in ("task", "dare"))
    weights = data.draw(st.lists(st.sampled_from(choices), min_size=count, max_size=count))
    density = data.draw(st.sampled_from([0.01, 0.3, 0.5, 1]))
    base, *tuned = [array.astype(float) for array in arrays]
    deltas, leaves = [each - base for each in tuned], [*map(as_leaf, arrays)]
    options = {"density": density} if method in ("ties", "dare") else {}
    if method == "average":
        wanted = np.average(tuned, 0, weights)
    elif method == "slerp":
        wanted = plain_slerp(*tuned, weights[1] / sum(weights))
    else:
        options["base"] = leaves[0]
        if method == "dare":
            zero, one = np.zeros(shape), np.ones(shape)
            for n, alone in enumerate(np.eye(count)):
                mask = pt.edits.combine(
                    [one] * count, "dare", base=zero, weights=alone, density=density
                )
                assert set(np.ravel(mask)) <= {0, 1 / density}
                deltas[n] = deltas[n] * mask
        wanted = base + np.tensordot(weights, deltas, 1)
        if method == "ties":
            wanted = plain_ties(base, deltas, weights, density)
    found = read_within(pt.edits.combine(leaves[1:], method, weights=weights, **options), allowance)
    assert found.dtype == arrays[0 if "base" in options else 1].dtype
    half_step = float(ml_dtypes.finfo(found.dtype).eps) / 2
    slack = 1e-12 if found.dtype == float else 2e-7 * max(abs(wanted).max(), 3)
    np.testing.assert_allclose(found.astype(float), wanted, rtol=half_step, atol=slack)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_threshold_of_ties_is_exact_among_neighbouring_floats(dtype):
    sizes = 1 + np.random.default_rng(0).permutation(200_000).astype(dtype) * np.finfo(dtype).eps
    found = pt.edits.combine([sizes], "ties", base=np.zeros_like(sizes), density=0.37)
    assert_same(found, sizes * (sizes >= np.sort(sizes)[-74_000]))


def test_dare_gives_the_same_bits_however_it_is_run(ptree, tmp_path):
    base = saved(
        tmp_path / "base", {"v": np.zeros((300, 500), "f4"), "w": np.zeros((300, 500), "f4")}
    )
    tuned = saved(
        tmp_path / "tuned", {"v": np.ones((300, 500), "f4"), "w": np.ones((300, 500), "f4")}
    )

    def dare(name, *options):
        how = ("--method", "dare", "--base", base, "--density", "0.25")
        ptree("merge", tuned, *how, "-o", tmp_path / name, *options)
        return pt.load(tmp_path / name)

    first = dare("a.zarr", "--seed", "7")
    assert_same(dare("b.safetensors", "--seed", "7", "--max-memory", "64KiB", "-j", "1"), first)
    assert_same(dare("c.zarr", "--seed", "7", "--mesh", "x=4", "--shard", "*=-,x"), first)
    kept = first["w"] == 4
    assert kept.mean() == pytest.approx(0.25, abs=0.005)
    others = [
        first["v"],
        dare("d.zarr", "--seed", "8")["w"],
        *[np.roll(first["w"], 1, n) for n in (0, 1)],
    ]
    for independent in others:
        assert (kept & (independent == 4)).mean() == pytest.approx(1 / 16, abs=0.005)


@pytest.mark.parametrize("method", ["ties", "dare", "dare-ties"])
def test_each_input_has_its_own_density(ptree, tmp_path, method):
    change, halves = 1 + np.arange(40_000, dtype="f4"), np.eye(2, dtype="f4")[:, :, None]
    trees = [{"w": half * change} for half in (0 * halves[0], *halves)]
    base, a, b = (saved(tmp_path / str(n), tree) for n, tree in enumerate(trees))
    how = ("--method", method, "--base", base, "--density", "0.2,0.4", "--json")
    assert ptree("merge", a, b, *how, "-o", tmp_path / "out").json["density"] == [0.2, 0.4]
    gains = pt.load(tmp_path / "out")["w"] / change
    # Each input changes only half of the elements, and the largest are all among those.
    wanted = ([0.4, 0.8], [1, 1]) if method == "ties" else ([0.2, 0.4], [5, 2.5])
    assert (gains != 0).mean(1) == pytest.approx(wanted[0], abs=0.01)
    assert gains.max(1) == pytest.approx(wanted[1])


def test_dare_ties_elects_signs_among_what_it_keeps():
    zero, one = np.zeros(100_000), np.ones(100_000)
    found = pt.edits.combine([one, -3 * one], "dare-ties", base=zero, density=0.5)
    values, counts = np.unique(found, return_counts=True)
    assert values.tolist() == [-6, 0, 2]
    assert counts / found.size == pytest.approx([0.5, 0.25, 0.25], abs=0.01)


def test_inputs_with_no_weights_are_refused(ptree, tmp_path):
    a = saved(tmp_path / "a", {"ids": np.arange(3)})
    message = ptree("merge", a, a, "--average", "-o", tmp_path / "out", status=2).err
    assert "no floating weights" in message


def test_a_cast_takes_the_result_before_it_is_rounded(ptree, tmp_path):
    a = saved(tmp_path / "a", {"w": np.array([256], BF16)})
    b = saved(tmp_path / "b", {"w": np.array([1], "f4")})
    ptree("merge", a, b, "--average", "-o", tmp_path / "own")
    ptree("merge", a, b, "--average", "-o", tmp_path / "wide", "--cast", "f32")
    assert_same(pt.load(tmp_path / "own"), {"w": np.array([128], BF16)})
    assert_same(pt.load(tmp_path / "wide"), {"w": np.array([128.5], "f4")})


@pytest.mark.parametrize("method", ["task", "ties", "dare"])
def test_masks_and_counters_stay_those_of_the_base(ptree, tmp_path, method):
    mask = np.float32([0, -np.inf])
    trees = [{"mask": mask, "ids": np.arange(3) + n, "step": np.float32(n)[...]} for n in (1, 5)]
    base, tuned = (saved(tmp_path / str(n), tree) for n, tree in enumerate(trees))
    options = ("--method", method, "--base", base, "-o", tmp_path / "out", "--json")
    report = ptree("merge", tuned, *options).json
    assert (report["computed"], report["from_base"]) == ([["mask"]], [["ids"], ["step"]])
    assert_same(pt.load(tmp_path / "out"), trees[0])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--method task", "needs a base"),
        ("--method ties --base {a} --density 0", "above 0 and at most 1"),
        ("--method dare --base {a} --density 1.5", "above 0 and at most 1"),
        ("--method dare --base {a} --density nan", "above 0 and at most 1"),
        ("--method ties --base {a} --density 1,1,1", "--density has 3 numbers for 2 inputs"),
        ("--method ties --base {a} --density half", "not a list of numbers"),
        ("--method ties --base {a} --weights 1,-1", "not negative"),
        ("--method task --base {a} --weights 1,1,1", "has 3 numbers for 2 inputs"),
        ("--method task --base {a} --density 0.5", "takes no --density"),
        ("--method ties --base {a} --seed 0", "takes no --seed"),
        ("--method slerp --base {a}", "takes no --base"),
        ("--method slerp {a}", "cannot merge 3 inputs"),
        ("--method task --average", "cannot be used together"),
        ("--base {a}", "--base needs --method"),
    ],
)
def test_bad_options(ptree, tmp_path, options, reason):
    a = saved(tmp_path / "a", {"w": normal((2,))})
    words = [word.format(a=a) for word in options.split()]
    assert reason in ptree("merge", a, a, *words, "-o", tmp_path / "out", status=2).err
    assert not (tmp_path / "out").exists()


def test_another_shape_than_the_bases_is_named(ptree, tmp_path):
    base, tuned = (saved(tmp_path / str(n), {"embed": normal((n, 2))}) for n in (4, 5))
    refused = ptree(
        "merge", tuned, "--method", "task", "--base", base, "-o", tmp_path / "out", status=1
    )
    assert f"embed: f32[5, 2] in {tuned}, but f32[4, 2] in {base}" in refused.err
