"""Every refusal has a code, and a test that follows its remedy."""

import re
from pathlib import Path

from ptreecli.refusals import CODES


def test_the_remedy_of_every_code_is_followed():
    text = "".join(file.read_text() for file in Path(__file__).parent.rglob("test_*.py"))
    assert set(re.findall(r'mark\.remedy\("([a-z-]+)"\)', text)) == CODES.keys()


def test_an_unknown_code_is_an_error(ptree, tmp_path):
    said = ptree("convert", tmp_path, tmp_path / "out", "--allow", "nonsense", status=2).err
    assert "no code 'nonsense'" in said


def test_the_manual_lists_every_code():
    page = (Path(__file__).parents[1] / "docs/refusals.md").read_text()
    assert set(re.findall(r"^\| `([a-z-]+)`", page, re.MULTILINE)) == CODES.keys()
