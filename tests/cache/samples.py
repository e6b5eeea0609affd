"""The files that phasic wrote, and small graphs made to order."""

import json
from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).parents[1] / "fixtures" / "phasic"
MODELS = FIXTURES / "models"
NAMES = sorted(path.name for path in MODELS.iterdir())
RIGHT_TAPES = sorted(path for path in MODELS.glob("*/*.bin") if "wrong" not in path.name)
TAPES = "parameterized_reward_compute"


def graph_file(name):
    return MODELS / name / "graph.json"


def serialized(name):
    return json.loads(graph_file(name).read_text())


def expected(name):
    return json.loads((MODELS / name / "expected.json").read_text())


def components():
    """The folder and the record of each component that has files."""
    for path in sorted(MODELS.glob("*/scc/expected.json")):
        for record in json.loads(path.read_text())["components"]:
            if record["file"]:
                yield path.parent, record


def label(path):
    return f"{path.parent.name}/{path.name}"


def chain(vertices, edges, start=((1, 1.0),)):
    """A graph of one parameter, from edges (source, target, coefficient)."""
    return {
        "n_vertices": vertices,
        "state_length": 1,
        "param_length": 1,
        "states": [[vertex] for vertex in range(vertices)],
        "start_edges": [list(edge) for edge in start],
        "param_edges": [list(edge) for edge in edges],
    }


def plant(root, name, tape="rev3.bin", key_of=None):
    """Copy one of a model's tapes into a cache, as the entry of `key_of` or of the model."""
    path = root / TAPES / f"{expected(key_of or name)['key']}.bin"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((MODELS / name / tape).read_bytes())
    return path


def assert_close(actual, wanted):
    actual, wanted = np.array(actual, dtype=float), np.array(wanted, dtype=float)
    np.testing.assert_allclose(actual, wanted, rtol=1e-10, atol=1e-12, equal_nan=False)


def assert_gives_phasics_numbers(tape, name):
    for case in expected(name)["cases"]:
        steps, rewards = tape.bind(case["theta"]), case["rewards"]
        assert_close(steps.expected_waiting_time(rewards), case["expected_waiting_time"])
        assert_close(steps.expectation(rewards), case["expectation"])
        if "moments" in case:
            assert_close(steps.moments(4, rewards), case["moments"])
            assert_close(steps.variance(rewards), case["variance"])
        if "covariance" in case:
            assert_close(steps.covariance(rewards, case["rewards2"]), case["covariance"])
        if "expected_sojourn_time" in case:
            assert_close(steps.expected_sojourn_time(), case["expected_sojourn_time"])
