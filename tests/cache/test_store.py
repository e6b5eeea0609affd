import json
import os

import pytest

from ptreecli import cache
from ptreecli.errors import PtreeWarning
from tests.cache.samples import (
    FIXTURES,
    MODELS,
    TAPES,
    assert_gives_phasics_numbers,
    chain,
    expected,
    graph_file,
    plant,
)


def test_a_miss_publishes_and_a_hit_counts_as_a_use(root):
    path = root / TAPES / f"{expected('aux_loop')['key']}.bin"
    assert cache.precompute(graph_file("aux_loop")).file is None
    os.utime(path, (2000, 1000))
    tape = cache.precompute(graph_file("aux_loop"))
    assert tape.file == str(path)
    assert_gives_phasics_numbers(tape, "aux_loop")
    assert path.stat().st_mtime == 1000
    assert path.stat().st_atime > 10**9
    (kept,) = (root / "ptree_graphs").iterdir()
    assert_gives_phasics_numbers(cache.load(path, kept), "aux_loop")


def test_phasics_own_entry_is_used_as_it_is(root):
    path = plant(root, "random12")
    assert cache.precompute(graph_file("random12")).file == str(path)
    assert path.read_bytes() == (MODELS / "random12" / "rev3.bin").read_bytes()


@pytest.mark.parametrize(
    ("name", "tape"),
    [("multi_scc", "rev1-0.28.6-wrong.bin"), ("toy2", "rev3.bin"), ("toy2", "graph.json")],
)
def test_old_foreign_and_damaged_entries_are_replaced(name, tape, root):
    path = plant(root, name, tape, key_of="multi_scc")
    assert_gives_phasics_numbers(cache.precompute(graph_file("multi_scc")), "multi_scc")
    assert path.read_bytes().startswith(b"PTDPRMC3")
    assert_gives_phasics_numbers(cache.load(path, graph_file("multi_scc")), "multi_scc")


@pytest.mark.parametrize(("magic", "warning"), [(b"3", "another order"), (b"4", "newer")])
def test_a_twins_or_a_newer_entry_is_replaced_only_by_force(magic, warning, root):
    path = plant(root, "edge_order_a")
    path.write_bytes(content := b"PTDPRMC" + magic + path.read_bytes()[8:])
    with pytest.warns(PtreeWarning, match=warning):
        tape = cache.precompute(graph_file("edge_order_b"))
    assert_gives_phasics_numbers(tape, "edge_order_b")
    assert path.read_bytes() == content
    cache.precompute(graph_file("edge_order_b"), force=True)
    assert_gives_phasics_numbers(cache.load(path, graph_file("edge_order_b")), "edge_order_b")


@pytest.mark.parametrize(
    "change",
    [
        {"constant_edges": [[1, 3, 1.0]]},
        {"edges": [[2, 3, 1.0]]},
        {"start_edges": [], "start_param_edges": [[1, 1.0]]},
        {"vertex_indices": [0, 2, 1, 3]},
        {"param_length": 0, "param_edges": [], "edges": [[1, 2, 1.0]]},
    ],
)
def test_nothing_is_published_where_the_json_cannot_be_trusted(change, root):
    with pytest.warns(PtreeWarning, match="cannot publish"):
        tape = cache.precompute(chain(4, [(1, 2, 1.0)]) | change)
    assert tape.bind().expectation() > 0
    assert not root.exists()


def test_a_cache_that_cannot_be_written_only_costs_a_warning(root):
    root.write_text("in the way")
    with pytest.warns(PtreeWarning, match="built in memory"):
        assert_gives_phasics_numbers(cache.precompute(graph_file("toy2")), "toy2")


def test_components_are_saved_when_asked_or_when_phasic_would_use_them(ptree, root, monkeypatch):
    def save(*options):
        return ptree("cache", "save", graph_file("multi_scc"), "--json", *options).json[
            "components"
        ]

    assert save() == {}
    monkeypatch.setenv("PHASIC_HIERAR_ELIMINATION", "1")
    assert save("--no-components") == {}
    assert save() == {"saved": 4}
    phasics = {path.name for path in (FIXTURES / "cache-root" / TAPES).glob("scc_*")}
    assert {path.name for path in (root / TAPES).glob("scc_*")} == phasics
    (root / TAPES / min(phasics)).write_bytes(b"cut")
    assert save() == {"saved": 1, "reused": 3}
    monkeypatch.setenv("PHASIC_MIN_SCC_SIZE_TO_CACHE", "0")
    assert save("--force")["saved"] > 4


@pytest.mark.remedy("wrong-tape")
def test_twin_components_that_would_share_a_tape_are_refused(ptree, refused, root, tmp_path):
    def ring(a, b, c, order):
        return [*[(a, b, 1.0), (a, c, 2.0)][::order], (b, c, 1.0), (c, a, 1.0), (c, 7, 1.0)]

    graph = chain(8, ring(1, 2, 3, 1) + ring(4, 5, 6, -1), start=[(1, 0.5), (4, 0.5)])
    graph["states"] = [[0], [1], [2], [3], [1], [2], [3], [9]]
    (tmp_path / "twins.json").write_text(json.dumps(graph))
    command = ("cache", "save", "twins.json")
    assert "two components" in refused("wrong-tape", root / TAPES, *command, "--components")
    ptree(*command, "--no-components")
    (verdict,) = cache.validate(graph="twins.json")
    assert not verdict.findings and "residual test passed" in verdict.notes[0]


def test_ls_names_the_file_that_a_tape_was_saved_from(ptree, root):
    def tape():
        return next(e for e in ptree("cache", "ls", "--json").json["entries"] if e["revision"])

    plant(root, "toy2")
    assert (tape()["vertices"], tape()["graph"]) == (3, None)
    assert "export_graph" in ptree("cache", "save", graph_file("toy2")).err
    assert (tape()["vertices"], tape()["graph"]) == (3, str(graph_file("toy2")))
    assert f".bin  of {graph_file('toy2')}\n" in ptree("cache", "ls").out
