"""Discrete time against sums over the steps, and what the JSON says of it."""

import json
import math
import random

import numpy as np
import pytest
from hypothesis import given, strategies as st

from ptreecli import cache
from ptreecli.errors import FormatError, PtreeError, UsageError
from tests.cache.samples import assert_close, chain

LOOP = chain(4, [(1, 2, 0.3), (1, 3, 0.2), (2, 1, 0.4), (2, 3, 0.5)])
MIXED = chain(5, [(1, 2, 1.0), (1, 3, 2.0), (2, 3, 1.0)]) | {
    "constant_edges": [[1, 4, 3.0], [4, 1, 3.0]],
    "fixed_positions": [0, 1, 0],
    "fixed_coefficients": [[1.0], [], []],
    "is_discrete": False,
}


def distribution(graph, rewards):
    """The probability of each total reward, by stepping the chain."""
    step = np.zeros((4, 4))
    step[tuple(graph.edges.T)] = graph.weights()
    step[1:] += np.diag(1 - step.sum(axis=1))[1:]
    mass, ended = np.zeros((4, 2000)), np.zeros(2000)
    mass[1, 0] = 1
    for _ in range(600):
        mass = step.T @ [np.roll(row, r) for row, r in zip(mass, rewards, strict=True)]
        ended, mass[3] = ended + mass[3], 0
    return ended


@given(st.lists(st.integers(0, 3), min_size=4, max_size=4), st.booleans())
def test_moments_are_those_of_the_rewards_of_whole_steps(rewards, was_dph):
    graph = cache.read_graph(LOOP | {"is_discrete": True, "was_dph": was_dph})
    steps, totals = cache.solve(graph), np.arange(2000.0)
    chances = distribution(graph, rewards)
    wanted = [chances @ totals**order for order in range(1, 17)]
    assert_close(steps.moments(16, rewards), wanted)
    assert_close(steps.variance(rewards), wanted[1] - wanted[0] ** 2)
    other = np.array([0, 1, 2, 0])
    both = steps.variance(other + rewards) - steps.variance(other) - steps.variance(rewards)
    assert steps.covariance(rewards, other) == pytest.approx(both / 2, abs=1e-10)


def test_a_discrete_chain_that_may_never_end_has_infinite_moments():
    trap = cache.read_graph(chain(5, [(1, 2, 1), (1, 4, 1), (2, 3, 1), (3, 2, 1)]), discrete=True)
    assert cache.solve(trap).moments(4).tolist() == [math.inf] * 4
    assert_close(cache.solve(trap).moments(4, [0, 2, 0, 0, 0]), [2, 4, 8, 16])


def test_given_weights_are_rescaled_too():
    graph = cache.read_graph(LOOP, discrete=True)
    assert_close(
        cache.solve(graph, weights=[1, 30, 20, 4, 5]).expectation(),
        cache.solve(graph).expectation(),
    )


@pytest.mark.parametrize(
    ("fields", "discrete", "complaint"),
    [
        (LOOP | {"is_discrete": True, "was_dph": False}, None, "vertex 1 sum to 1.5"),
        (LOOP | {"is_discrete": True}, False, "says that it is discrete"),
        (MIXED, True, "says that it is continuous"),
        (MIXED | {"is_discrete": True}, None, "rescales its constant edge"),
    ],
)
def test_numbers_that_would_not_be_phasics_are_refused(fields, discrete, complaint):
    with pytest.raises(UsageError, match=complaint):
        cache.solve(cache.read_graph(fields, discrete=discrete), [3.0])


def test_exported_edges_keep_their_places(tmp_path):
    cache.export_graph(MIXED, "again.json")
    for source in (MIXED, "again.json"):
        graph = cache.read_graph(source)
        assert graph.edges.tolist() == [[0, 1], [1, 2], [1, 4], [1, 3], [2, 3], [4, 1]]
        assert graph.weights([5]).tolist() == [1, 5, 3, 10, 5, 3]
    with pytest.raises(UsageError, match="in which order"):
        cache.export_graph({k: v for k, v in MIXED.items() if "fixed" not in k}, "lost.json")
    assert not (tmp_path / "lost.json").exists()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"fixed_positions": [0, 3, 0]}, "row 1 .* no position"),
        ({"fixed_positions": [0, 1]}, "a number for each"),
        ({"fixed_coefficients": [[1.0], []]}, "a list of numbers for each"),
        ({"fixed_coefficients": [["1"], [], []]}, "must hold numbers"),
        ({"constant_edges": [[1, 4, 3.0], [1, 2, 3.0]], "fixed_positions": [0, 1, 1]}, "not after"),
        ({"is_discrete": "no"}, "true or false"),
    ],
)
def test_a_bad_export_is_refused(change, complaint):
    with pytest.raises(FormatError, match=complaint):
        cache.read_graph(MIXED | change)


def test_mangled_exports_raise_only_our_errors():
    chance, refused = random.Random(2), 0
    junk = [None, -1, 0, 1, 2, 2.5, 1e308, 10**400, "x", True, False, [], [[]], {}, [1], [[0, 1]]]
    for _ in range(1500):
        holder = fields = json.loads(json.dumps(MIXED | {"was_dph": False}))
        key = chance.choice(list(fields))
        while isinstance(holder[key], list) and holder[key] and chance.random() < 0.7:
            holder, key = holder[key], chance.randrange(len(holder[key]))
        holder[key] = chance.choice(junk)
        try:
            graph = cache.read_graph(fields)
            assert len(graph.key) == 64
            assert not np.isnan(cache.solve(graph).variance())
        except PtreeError:
            refused += 1
    assert 750 < refused < 1450
