import math
import random
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, strategies as st

from ptreecli import cache
from ptreecli.cache import jit
from ptreecli.cache.tapes import elimination, steps
from ptreecli.errors import FormatError, UsageError
from scripts.benchmarks.cache_models import coalescent, two_islands
from tests.cache.samples import MODELS, chain, graph_file


@st.composite
def graphs(draw):
    """Any shape: parallel edges, closed classes, unreachable vertices, weights far apart."""
    vertices = draw(st.integers(2, 9))
    vertex, weight = st.integers(1, vertices - 1), st.sampled_from([1e-14, 0.3, 1.0, 7.0, 1e15])
    edges = draw(st.lists(st.tuples(vertex, vertex, weight), max_size=20))
    start = draw(st.lists(st.tuples(vertex, weight), max_size=3))
    return chain(vertices, [edge for edge in edges if edge[0] != edge[1]], start)


def exact_times(graph):
    """Gauss-Jordan in fractions, over the vertices that are sure to be absorbed."""
    size, edges = graph.n_vertices, graph.edges.tolist()
    reaches = np.eye(size, dtype=bool)
    reaches[tuple(graph.edges.T)] = True
    reaches = np.linalg.matrix_power(reaches, size)
    is_absorbing = ~np.isin(range(size), graph.edges[:, 0])
    is_endless = reaches @ ~(reaches @ is_absorbing)
    rows = [[Fraction(0)] * (size + 1) for _ in range(size)]
    for (source, target), weight in zip(edges, graph.weights(), strict=True):
        rows[source][source] += Fraction(weight)
        rows[source][target] -= Fraction(weight)
        rows[source][size] = Fraction(source > 0)
    for v in np.flatnonzero(is_absorbing | is_endless):
        rows[v] = [Fraction(int(column == v)) for column in range(size + 1)]
    for k in range(size):
        pivot = [value / rows[k][k] for value in rows[k]]
        rows = [[a - row[k] * b for a, b in zip(row, pivot, strict=True)] for row in rows]
        rows[k] = pivot
    return [math.inf if is_endless[v] else float(rows[v][size]) for v in range(size)]


@given(graphs())
def test_any_graph_is_solved_to_the_last_digits_and_its_tape_is_valid(fields):
    tape = cache.build(fields)
    times = tape.bind().expected_waiting_time()
    np.testing.assert_allclose(times, exact_times(tape.graph), rtol=1e-13)
    assert tape.bind().expected_sojourn_time().sum() == pytest.approx(times[0], rel=1e-12)
    tape.save("tape.bin", revision=3)
    assert cache.validate("tape.bin", graph=tape.graph)[0].findings == []


def test_a_cycle_that_is_almost_closed_loses_no_digits():
    graph = chain(4, [(1, 2, 1.0), (2, 1, 1.0), (2, 3, 1e-20)])
    assert cache.solve(graph).expectation() == pytest.approx(2e20, rel=1e-15)


def test_a_closed_class_is_infinite_only_where_it_has_rewards():
    bound = cache.solve(graph_file("trap"))
    assert bound.moments(3).tolist() == [math.inf] * 3
    assert bound.variance() == math.inf
    assert bound.expected_sojourn_time().tolist() == [0, 0.5, math.inf, 0, math.inf]
    assert bound.moments(2, [0, 1, 0, 0, 0]).tolist() == [0.5, 0.5]
    with pytest.raises(UsageError, match="undefined"):
        bound.covariance(np.ones(5), np.ones(5))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"theta": [1]}, "theta needs 2 numbers"),
        ({"theta": [1, math.nan]}, "finite"),
        ({"theta": ["a", "b"]}, "list of numbers"),
        ({"theta": [1, -1]}, "negative weight"),
        ({"theta": [0, 0]}, "undefined"),
        ({"weights": [1]}, "one per edge"),
        ({"theta": [1, 1], "weights": [1]}, "not both"),
    ],
)
def test_bad_parameters_are_refused(arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        cache.solve(graph_file("two_island4"), **arguments).expectation()


def test_large_models_need_few_commands():
    islands, lineages = cache.build(two_islands(140)), cache.build(coalescent(33))
    assert (islands.graph.n_vertices, lineages.graph.n_vertices) == (10_011, 10_144)
    assert len(islands) <= 3_535_061 / 10
    assert len(lineages) <= 416_532
    assert lineages.bind().expectation() == pytest.approx(2 * (1 - 1 / 33), rel=1e-13)


def test_the_order_of_pivots_spares_a_star_its_fill():
    spokes = [edge for leaf in range(2, 2000) for edge in ((1, leaf, 1.0), (leaf, 1, 1.0))]
    assert len(cache.build(chain(2001, [*spokes, (1, 2000, 1.0)]))) < 20 * 2000


def tangle(vertices):
    chance = random.Random(vertices)
    ends = [(v, chance.randrange(1, vertices)) for v in range(1, vertices - 1) for _ in range(4)]
    return chain(vertices, [(v, to, chance.uniform(0.1, 9)) for v, to in ends if v != to])


def test_too_dense_a_graph_is_refused(monkeypatch):
    monkeypatch.setattr(elimination, "IMPORT_COST", 1000)
    assert len(cache.build(tangle(100))) > 10_000
    monkeypatch.setattr(elimination, "COMMAND_LIMIT", 10_000)
    with pytest.raises(FormatError, match="densely connected"):
        cache.build(tangle(100))


def test_numba_changes_no_bit(use_numba, tmp_path):
    def results():
        for fields in (tangle(80), two_islands(12), graph_file("trap")):
            cache.build(fields).save("tape.bin", revision=3)
            yield (tmp_path / "tape.bin").read_bytes()
            bound = cache.load("tape.bin", fields).bind()
            yield bound.moments(3).tobytes(), bound.expected_sojourn_time().tobytes()
        theirs = cache.load(MODELS / "random12" / "rev1.bin", graph_file("random12"))
        yield theirs.bind([0.3, 2, 5]).multipliers.tobytes()

    interpreted = list(results())
    use_numba(True)
    assert list(results()) == interpreted
    for kernel in (steps._execute, steps._sweep, elimination._markowitz):
        assert kernel._compiled.signatures


def test_a_loop_is_compiled_once_it_has_worked_enough_and_only_if_numba_is_there(monkeypatch):
    monkeypatch.setattr(jit, "IMPORT_COST", 100)
    monkeypatch.setattr(jit, "LOAD_COST", 100)
    kernel = jit.Kernel(steps._sweep._loop)
    assert kernel.sized(60) == kernel._interpreted
    assert kernel.sized(60) != kernel._interpreted
    monkeypatch.setitem(sys.modules, "numba", None)
    kernel = jit.Kernel(steps._sweep._loop)
    assert kernel.sized(1000) == kernel._interpreted
