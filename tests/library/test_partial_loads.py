"""Loading a part of a checkpoint, or into a part of a template."""

import warnings

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import ptreecli as pt
from ptreecli.errors import MismatchError, PtreeWarning, UsageError
from tests.support import assert_same, flip_bit, normal, saved

W, FRESH = normal((2, 3)), np.zeros((2, 3), np.float32)
LOOSE = {"missing": "keep", "extra": "ignore"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    state = {"params": {"layers": [W, W + 1], "head": W + 2, "bias": None}, "opt": {"mu": W}}
    return saved(tmp_path_factory.mktemp("run") / "1", state).parent


def reported(path, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tree = pt.load(path, **options)
    return tree, {str(w.message).split()[1]: sorted(map(str, w.message.paths)) for w in caught}


def test_what_is_kept_ignored_or_cast_is_reported(path):
    like = {"layers": [FRESH.astype(np.float64), FRESH, FRESH], "bias": FRESH[0], "step": 7}
    tree, report = reported(path, like=like, subtree="params", cast=True, **LOOSE)
    assert_same(tree, like | {"layers": [W.astype(np.float64), W + 1, FRESH]})
    assert report == {
        "kept": ["bias", "layers.2", "step"],
        "ignored": ["head"],
        "cast": ["layers.0"],
    }


@pytest.mark.parametrize("off", ["missing", "extra", "cast"])
def test_each_is_off_by_default(path, off):
    options = {name: value for name, value in {**LOOSE, "cast": True}.items() if name != off}
    with pytest.raises(MismatchError):
        pt.load(path, like={"opt": {"mu": FRESH.astype("f2"), "nu": FRESH}}, **options)


@given(st.sets(st.sampled_from(["params.head", "params.new", "params.bias", "new.deep"])))
def test_every_leaf_is_loaded_or_reported(path, names):
    stored = pt.load(path, flat=True)
    like = dict.fromkeys(["opt.mu", *names], FRESH)
    tree, report = reported(path, like=like, **LOOSE)
    assert_same(tree, {name: stored.get(name, FRESH) for name in like})
    assert report.get("kept", []) == sorted(like.keys() - stored.keys())
    assert report["ignored"] == sorted(stored.keys() - like.keys())


def test_what_is_ignored_is_not_read(tmp_path):
    path = saved(tmp_path / "a", {"w": W, "bad": W, "gone": W})
    flip_bit(path / "bad/c/0/0", 3)
    (path / "gone/c/0/0").unlink()
    with pytest.warns(PtreeWarning, match="ignored 2 leaves of the checkpoint: bad, gone"):
        assert_same(pt.load(path, like={"w": FRESH}, extra="ignore"), {"w": W})


@pytest.mark.parametrize(
    ("like", "words"),
    [
        ({"head": FRESH}, "No leaf matches at all"),
        ({"opt": {"mu": FRESH, "nu": jax.ShapeDtypeStruct((2,), "float32")}}, "real array"),
        ({"opt": {"mu": FRESH.T}}, r"f32\[3, 2\]"),
    ],
)
def test_what_no_leeway_covers(path, like, words):
    with pytest.raises(MismatchError, match=words):
        pt.load(path, like=like, cast=True, **LOOSE)


def test_a_cast_that_overflows_is_refused(tmp_path):
    with pytest.raises(pt.errors.RefusalError, match="overflow"):
        pt.load(saved(tmp_path / "a", [W * 1e9]), like=[FRESH.astype("f2")], cast=True)


@pytest.mark.parametrize(
    "options",
    [
        {"missing": "keep"},
        {"like": {}, "missing": "ignore"},
        {"like": {}, "cast": "bf16"},
        {"like": {}, "flat": True},
        {"like": {}, "framework": "torch"},
        {"framework": "tf"},
    ],
)
def test_options_that_make_no_sense_are_refused(path, options):
    with pytest.raises(UsageError, match=list(options)[-1]):
        pt.load(path, **options)
