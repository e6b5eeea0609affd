"""Every checkpoint that real Orbax and flax wrote lists as its own writer restored it."""

import pytest

from tests.support import ORBAX, expected

NAMES = sorted(file.name.removesuffix(".expected.json") for file in ORBAX.glob("*.expected.json"))
ITEMS = [(n, item) for n in NAMES if n != "name_collision" for item in expected(n)["items"]]
FIELDS = ("kind", "dtype", "shape", "sha256", "value", "prng_impl")


def location(name, item):
    folder = ORBAX / name
    return folder / item if folder.exists() else ORBAX / f"{name}.msgpack"


def by_path(leaves, prefix=()):
    return {
        tuple(leaf["path"][len(prefix) :]): {field: leaf.get(field) for field in FIELDS}
        for leaf in leaves
        if tuple(leaf["path"][: len(prefix)]) == prefix
    }


def wanted(name, item):
    return by_path(expected(name)["leaves"], tuple(filter(None, item.split("/"))))


@pytest.mark.filterwarnings("ignore:.*chunks are absent")
@pytest.mark.parametrize(("name", "item"), ITEMS)
def test_listing_agrees_before_and_after_conversion(ptree, tmp_path, name, item):
    def listed(path):
        return by_path(ptree("inspect", path, "--json", "--digest").json["leaves"])

    source, leaves = location(name, item), wanted(name, item)
    assert leaves and listed(source) == leaves
    formats = ["zarr", "ocdbt"]
    if not any(leaf["kind"] in ("json", "bytes") for leaf in leaves.values()):
        formats.append("orbax")
    for format in formats:
        ptree("convert", source, tmp_path / format, "--to", format)
        assert listed(tmp_path / format) == leaves, format


def test_shardings_are_spelled_for_every_axis(ptree):
    leaves = ptree("inspect", ORBAX / "sharded_8dev", "--json").json["leaves"]
    rules = {
        leaf["path"][0]: leaf["sharding"].removesuffix(" on data=2,model=4") for leaf in leaves
    }
    assert [rules[name] for name in ("rows", "cols", "scalar")] == [
        "data+model,-",
        "-,model",
        "replicated",
    ]


def test_colliding_names_are_reported(ptree):
    error = ptree("inspect", ORBAX / "name_collision", "--json", status=2).err
    assert "collide" in error and '"a.b"' in error


@pytest.mark.parametrize(
    ("name", "step", "item"),
    [
        ("manager", 10, "10/default"),
        ("manager_prefixed", None, None),
        ("unfinished", 1, "1/default"),
        ("v1_training", 2, "2/state"),
        ("legacy_0_4_4_manager", 3, "3/default"),
        ("flax_legacy_dir", 1, "checkpoint_1"),
    ],
)
def test_a_run_means_its_latest_finished_step(ptree, name, step, item):
    item = item or max(each for each in expected(name)["items"] if "metrics" not in each)
    listing = ptree("inspect", ORBAX / name, "--json", "--digest").json
    assert by_path(listing["leaves"]) == wanted(name, item)
    assert step in (None, listing["step"])


def test_a_step_can_be_chosen(ptree):
    listing = ptree("inspect", ORBAX / "manager", "--step", 9, "--json", "--digest").json
    assert by_path(listing["leaves"]) == wanted("manager", "9/default")
    assert listing["attachments"] == {"metrics": wanted("manager", "9/metrics")[()]["value"]}
    assert "0, 9, 10" in ptree("inspect", ORBAX / "manager", "--step", 4, status=2).err


@pytest.mark.parametrize("name", ["composite", "v1_checkpointables"])
def test_several_items_are_one_tree(ptree, name):
    listing = ptree("inspect", ORBAX / name, "--json", "--digest").json
    trees = [leaf for leaf in expected(name)["leaves"] if leaf["kind"] != "json"]
    assert by_path(listing["leaves"]) == by_path(trees)
    assert list(listing["attachments"]) == ["config"]
