import json

import pytest
from hypothesis import example, given, strategies as st

from ptreecli import cache
from ptreecli.cache.user_files import parse_thetas
from ptreecli.errors import PtreeError
from tests.cache.samples import assert_close, graph_file

GRAPH, THETAS = graph_file("two_island4"), [[1.0, 2.0], [0.5, 3.0], [4.0, 0.25]]


def test_each_result_is_that_of_a_call_of_its_own(ptree):
    options = [f"--theta={a},{b}" for a, b in THETAS]
    results = ptree("cache", "eval", GRAPH, *options, "--json").json["results"]
    assert [list(result) for result in results] == [
        ["theta", "expectation", "variance", "moments"]
    ] * 3
    results = ptree(
        "cache", "eval", GRAPH, *options, "--json", "--sojourn", "--waiting-times"
    ).json["results"]
    for result, option in zip(results, options, strict=True):
        alone = ptree("cache", "eval", GRAPH, option, "--json", "--sojourn").json
        assert result.items() <= alone.items()
        assert_close(sum(result["sojourn"]), result["expectation"])
    table = ptree("cache", "eval", GRAPH, *options).out.splitlines()
    assert table[2].split()[:2] == ["0.5,3", f"{results[1]['expectation']:.12g}"]
    assert ptree("cache", "eval", GRAPH, *options, "--sojourn").out.count("  4 0\n") == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "text",
    [
        "1,2\n0.5,3\n4,.25",
        "# merge migrate\n1.0e+00 2\n\n 0.5\t3 # slow\n4 0.25\n,\n",
        "[1, 2]\n[0.5, 3]\n[4, 0.25]\n",
        '"1","2",\n"0.5","3",\n"4","0.25",\n',
        json.dumps(THETAS, indent=1),
    ],
)
def test_a_file_of_thetas_may_be_written_in_many_ways(text, encoding, ptree, tmp_path):
    (tmp_path / "grid").write_text(text, encoding, newline="\r\n")
    results = ptree("cache", "eval", GRAPH, "--theta", "grid", "--json").json["results"]
    assert [result["theta"] for result in results] == THETAS


@pytest.mark.parametrize("text", ["1\n2\n", "[\n 1,\n 2\n]", "1,2\n"])
def test_one_theta_may_still_run_over_lines(text, ptree, tmp_path):
    (tmp_path / "one").write_text(text)
    result = ptree("cache", "eval", GRAPH, "--theta", "one", "--json").json
    assert result["expectation"] == cache.solve(GRAPH, [1, 2]).expectation()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("a,b\n1,2\n3,4", "grid: line 1: item 1, 'a', is not a number"),
        ("1,2\n3\n4,5,6", "grid: line 2: 1 number, but the graph has 2 parameters"),
        ("[[1, 2], [3]]", "grid: row 2: 1 number"),
        ("1,2\n#N/A,2\n3,4", "grid: line 2: item 1, '#N/A', is not a number"),
        ("\n\n", "grid: holds no parameters"),
        ("1,2\n1,-2\n", "negative weight -8.0 (at theta 2 of 2)"),
    ],
)
def test_a_bad_theta_is_named_and_no_result_is_printed(text, complaint, ptree, tmp_path):
    (tmp_path / "grid").write_text(text)
    outcome = ptree("cache", "eval", GRAPH, "--theta", "grid", status=2)
    assert complaint in outcome.err
    assert outcome.out == ""


@given(st.text('[]{}"01.e-, \n#:n'), st.integers(0, 3))
@example("[[" * 5000, 1)
def test_any_text_gives_numbers_or_one_of_our_errors(text, length):
    try:
        thetas = parse_thetas(text, length)
    except PtreeError as error:
        assert error.message
    else:
        assert len(thetas) == 1 or {len(theta) for theta in thetas} == {length}
