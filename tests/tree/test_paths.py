import pickle

import pytest
from hypothesis import given, strategies as st

from ptreecli.errors import UsageError
from ptreecli.tree.paths import Field, Index, Path, natural_key
from ptreecli.tree.patterns import Pattern, find, split_assignment

keys = st.text('a0.*{}"=\\ \n\x1b<é-', max_size=4) | st.text(max_size=3) | st.integers(-2, 20)
paths = st.lists(keys | st.just("<root>"), max_size=4).map(lambda ks: Path(*ks))


def test_paths_compare_by_segments():
    path = Path(Field("a"), Index(0))
    assert path == Path("a") / 0 == Path.parse("a.0") == Path.parse(("a", 0))
    assert len({path, Path("a", "0"), Path("a.0"), pickle.loads(pickle.dumps(path))}) == 3
    assert (path.segments, path.parent, len(path)) == ((Field("a"), Index(0)), Path("a"), 2)
    assert path.startswith(Path("a")) and not Path("ab").startswith(Path("a"))
    assert (str(Path()), Path().quoted(), Path("a.b", "w").quoted()) == ("", "<root>", '"a.b".w')
    assert Path.parse('007."7".7').keys == ("007", "7", 7)
    with pytest.raises(AttributeError):
        path.keys = ()


@given(paths)
def test_a_printed_path_can_be_pasted_back(path):
    text = path.quoted()
    assert text.isprintable()
    assert [str(key) for key in Path.parse(text)] == [str(key) for key in path]
    assert split_assignment(f"{text}=x=y") == (text, "x=y")
    tree = "leaf"
    for key in reversed(path.keys):
        tree = {key: tree, f"{key}other": 0}
    assert find(tree, text) == find(tree, path.keys) == [(path, "leaf", {})]


def test_natural_order():
    names = ["a", "h.2.w", "h.10.w", "h.x", "layer_007", "layer_9", "layer_10"]
    assert [str(p) for p in sorted(map(Path.parse, reversed(names)), key=natural_key)] == names


@pytest.mark.parametrize(
    ("pattern", "path", "covered"),
    [
        ("params", "params.w", True),
        ("params", "params2", False),
        ("params.w", "params", False),
        ("w", "params.w", False),
        ("**.bias", "bias", True),
        ("**.bias", "a.0.bias.x", True),
        ("*.bias", "a.0.bias", False),
        ("a.**.b", "a.b", True),
        ("l*r_*", "layer_", True),
        ("layer_{i}", "layer_", False),
        ("ab*ba", "aba", False),
        ('"*"', "a", False),
        ("0", '"0"', True),
        ("7", "007", False),
        ("", "a", True),
        ('"a.b"*', '"a.bc"', True),
    ],
)
def test_covers(pattern, path, covered):
    assert Pattern.parse(pattern).covers(Path.parse(path)) is covered


def test_matches_are_topmost_and_capture():
    tree = {"h_1": {"w": {"w": 1}}, "h_007": [{"w": 2}]}
    matches = find(tree, "h_{i}.**.w")
    assert [(str(m.path), m.captures["i"]) for m in matches] == [
        ("h_1.w", "1"),
        ("h_007.0.w", "007"),
    ]
    target = Pattern.parse("layers.{i}.**.k{i}")
    assert [target.fill(m.captures).keys for m in matches] == [
        ("layers", 1, "k1"),
        ("layers", "007", 0, "k007"),
    ]
    with pytest.raises(UsageError, match=r"nothing fills \{j\}"):
        Pattern.parse("{j}").fill(matches[0].captures)


def test_matching_does_not_backtrack():
    assert not Pattern.parse("*a" * 40 + "*b*").covers(Path("a" * 200))
    assert not Pattern.parse("**.a." * 40 + "b").covers(Path(*"a" * 100))


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [
        ("parms", "Did you mean params?"),
        ("bias", "Did you mean params.dense.bias?"),
        ("**.kernal", "Did you mean params.dense.kernel?"),
        ("zzz", "The top level has params, step."),
        ("params.fc.bias", "Did you mean params.dense.bias?"),
    ],
)
def test_no_match_suggests_near_names(pattern, hint):
    with pytest.raises(UsageError, match="nothing matches") as caught:
        find({"params": {"dense": {"kernel": 1, "bias": 2}}, "step": 3}, pattern)
    assert caught.value.hint == hint


@pytest.mark.parametrize("pattern", ["a..b", "a.", '"a', '"\\q"', "a{", "a**", "***", "{i}.{i}"])
def test_bad_patterns(pattern):
    with pytest.raises(UsageError, match=r" has | twice"):
        Pattern.parse(pattern).covers(Path("a"))


def test_text_without_an_assignment():
    assert split_assignment('"a=b"') is None
    assert split_assignment("model=") == ("model", "")
