import json
import os
import random

import numpy as np
import pytest

from ptreecli import cache
from ptreecli.cache.graphs.components import component_graphs, key_as_component
from ptreecli.errors import FormatError, NotFoundError, PtreeError, UsageError
from tests.cache.samples import (
    FIXTURES,
    MODELS,
    NAMES,
    TAPES,
    assert_close,
    chain,
    components,
    expected,
    graph_file,
    serialized,
)


def test_the_root_is_the_variable_as_written_and_nothing_is_created(monkeypatch, tmp_path):
    for text in ("~/odd name /", "relative/./path"):
        monkeypatch.setenv("PHASIC_CACHE_DIR", text)
        assert cache.cache_root() == text
    monkeypatch.setenv("PHASIC_CACHE_DIR", "")
    assert cache.cache_root() == f"{tmp_path}/home/.phasic_cache"
    monkeypatch.setenv("HOME", "")
    assert cache.cache_root() == "/.phasic_cache"
    assert not os.listdir(tmp_path)
    monkeypatch.setenv("PHASIC_CACHE_DIR", "/x" * 2040)
    with pytest.raises(UsageError, match="too long"):
        cache.cache_root()


@pytest.mark.parametrize("name", NAMES)
def test_keys_are_phasics(name):
    assert cache.read_graph(graph_file(name)).key == expected(name)["key"]


def test_component_keys_are_phasics():
    for path in MODELS.glob("*/scc/expected.json"):
        graph = cache.read_graph(path.parents[1] / "graph.json")
        wanted = [record["key"] for record in json.loads(path.read_text())["components"]]
        assert sorted(key for key, _ in component_graphs(graph)) == sorted(wanted)
    for folder, record in components():
        assert key_as_component(cache.read_graph(folder / record["graph"])) == record["key"]


def test_a_graph_that_phasic_kept_names_its_tape():
    (path,) = (FIXTURES / "cache-root" / "graphs").iterdir()
    assert (FIXTURES / "cache-root" / TAPES / f"{cache.read_graph(path).key}.bin").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_every_form_of_the_json_is_the_same_graph(encoding, tmp_path):
    fields = serialized("multi_scc")
    text = json.dumps(fields, indent=1).replace("\n", "\r\n")
    (tmp_path / "graph.json").write_bytes(text.encode(encoding))
    arrays = {key: np.array(v) if isinstance(v, list) else v for key, v in fields.items()}
    for source in (fields, arrays, text, text.encode(encoding), tmp_path / "graph.json"):
        assert cache.read_graph(source).key == expected("multi_scc")["key"]


def test_log_weights_are_products_and_callback_weights_must_be_given():
    fields = chain(3, [(1, 2, 2.0, 3.0)]) | {"param_length": 2}
    graph = cache.read_graph(fields | {"weight_mode": "log"})
    assert_close(graph.weights([5, 7]), [1, 210])
    with pytest.raises(UsageError, match="positive"):
        graph.weights([5, 0])
    for change in ({"weight_mode": "callback"}, {"param_length": 1}):
        with pytest.raises(UsageError, match="callback"):
            cache.solve(fields | change)
        assert cache.solve(fields | change, weights=[1, 4]).expectation() == 0.25


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"n_vertices": 4}, "3 rows"),
        ({"n_vertices": 10**12}, "whole number"),
        ({"param_length": 10**12}, "whole number"),
        ({"state_length": True}, "whole number"),
        ({"states": [[0], [1.5], [2]]}, "row 1 of 'states'"),
        ({"states": [[0], [1, 1], [2]]}, "equal length"),
        ({"param_edges": [[1, 3, 1.0]]}, "other than 0 to 2"),
        ({"param_edges": [[1, 1, 1.0]]}, "self-loop"),
        ({"param_edges": [[1, 2, "1"]]}, "must hold numbers"),
        ({"param_edges": [[1, 2, float("nan")]]}, "not finite"),
        ({"param_edges": [[1, 2]]}, "rows of 3"),
        ({"start_edges": {"__type__": "os.system", "__data__": []}}, "must hold numbers"),
    ],
)
def test_a_bad_graph_is_refused_with_its_file_and_the_cause(change, complaint, tmp_path):
    path = tmp_path / "bad.json"
    path.write_text(json.dumps(chain(3, [(1, 2, 1.0)]) | change))
    with pytest.raises(FormatError, match=f"bad.json: .*{complaint}"):
        cache.read_graph(path)


def test_missing_huge_and_deeply_nested_files_are_refused(tmp_path):
    with pytest.raises(NotFoundError):
        cache.read_graph("absent.json")
    with open("huge.json", "wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(FormatError, match="limit of 512 MiB"):
        cache.read_graph("huge.json")
    with pytest.raises(FormatError, match="nested"):
        cache.read_graph(b"[" * 200_000)


def test_mangled_graphs_raise_only_our_errors():
    chance, refused = random.Random(1), 0
    deep = json.loads("[" * 70 + "]" * 70)
    junk = [None, -1, 0, 1, 2.5, 1e308, 10**400, "x", True, [], [[]], {}, [1], [[0, 1]], deep]
    for _ in range(1500):
        fields = serialized(chance.choice(["aux_loop", "multi_scc", "trap"]))
        holder, key = fields, chance.choice(list(fields))
        while isinstance(holder[key], list) and holder[key] and chance.random() < 0.6:
            holder, key = holder[key], chance.randrange(len(holder[key]))
        holder[key] = chance.choice(junk)
        text = bytearray(json.dumps(fields).encode())
        if chance.random() < 0.3:
            text[chance.randrange(len(text))] = chance.randrange(256)
        try:
            graph = cache.read_graph(bytes(text))
            assert len(graph.key) == 64
            assert not np.isnan(cache.solve(graph).variance())
        except PtreeError:
            refused += 1
    assert 750 < refused < 1450
