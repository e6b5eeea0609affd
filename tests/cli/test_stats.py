import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from tests.support import flip_bit, normal, saved


@pytest.fixture(scope="module")
def tree():
    weights = normal((1100, 4096)) / 50
    odd = np.float32([0, 0, np.nan, np.inf, -np.inf, 6])
    layer = {"kernel": weights, "half": weights.astype(ml_dtypes.bfloat16)[:300]}
    return {"layer": layer, "odd": odd, "none": np.empty((0, 3), np.int8), "name": "x"}


@pytest.fixture(scope="module")
def path(tree, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("stats") / "a.zarr", tree)


@pytest.mark.parametrize("budget", ["512MiB", "4MiB"])
def test_the_figures_are_numpys_in_doubles(ptree, tree, path, budget):
    leaves = ptree("inspect", path, "--stats", "--digest", "--json", "--max-memory", budget).json
    found = {leaf["path"][-1]: leaf.get("stats") for leaf in leaves["leaves"]}
    for name, array in tree["layer"].items():
        wide, stats = array.astype(np.float64), found[name]
        assert (stats["min"], stats["max"]) == (wide.min(), wide.max())
        assert (stats["mean"], stats["std"]) == pytest.approx((wide.mean(), wide.std()), rel=1e-9)
        counts, _ = np.histogram(wide, stats["histogram"]["edges"])
        error = array.size / 200 if stats["histogram"]["sampled"] else 0
        assert stats["histogram"]["counts"] == pytest.approx(counts.tolist(), abs=error, rel=0)
        assert sum(stats["histogram"]["counts"]) == array.size
    assert not found["half"]["histogram"]["sampled"]
    assert [found["odd"][name] for name in ("mean", "zeros", "nan", "inf")] == [2, 2, 1, 2]
    assert (found["none"]["min"], found["none"]["std"], found["name"]) == (None, None, None)


def test_the_table(ptree, path):
    lines = ptree("inspect", path, "--stats").out.splitlines()[1:]
    rows = [" ".join(line.split()) for line in lines]
    assert rows[:2] == ["type min max mean std zeros nan inf values", "layer"]
    assert rows[-2:] == ["none i8[0, 3] - - - -", "odd f32[6] 0 6 2 2.83 33% 1 2 █ ▄"]
    assert "layer.kernel" in ptree("inspect", path, "--stats", "--flat").out


def test_damage_is_an_error_not_a_figure(ptree, tmp_path):
    path = saved(tmp_path / "a.zarr", {"w": normal((100,))})
    flip_bit(path / "w/c/0", 7)
    assert "fails its checksum" in ptree("inspect", path, "--stats", status=2).err


def test_only_stats_imports_numpy(path):
    script = (
        "import sys; from ptreecli.cli.main import main\n"
        "main(['inspect', sys.argv[1]], standalone_mode=False); sys.exit('numpy' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True, capture_output=True)


def test_an_array_without_siblings_takes_one_row(ptree, tmp_path):
    tree = {"kernel": {"value": np.ones(2)}, "norm": {"bias": np.ones(2), "scale": np.ones(2)}}
    lines = ptree("inspect", saved(tmp_path / "a.zarr", tree), "--stats").out.splitlines()
    assert [line.split()[0] for line in lines[-4:]] == ["kernel.value", "norm", "bias", "scale"]
