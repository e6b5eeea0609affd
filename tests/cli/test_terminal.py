"""Output on a real pseudo-terminal, and shell completion."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support import normal, saved

PTREE = [sys.executable, "-m", "ptreecli"]
LONG = "a_rather_long_name_for_a_layer_of_attention"


def on_terminal(*arguments, **variables):
    screen, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **variables}
    command, shown = [*PTREE, *map(str, arguments)], b""
    with subprocess.Popen(command, stdout=terminal, stderr=subprocess.DEVNULL, env=environment):
        os.close(terminal)
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while piece := os.read(screen, 4096):
                shown += piece
    os.close(screen)
    return shown.decode()


@pytest.fixture
def pair(tmp_path):
    return [saved(tmp_path / f"{n}.zarr", {LONG: {"kernel": normal((9, 9), n)}}) for n in (1, 2)]


def test_a_narrow_terminal_cuts_the_tree_and_wraps_tables(pair):
    narrow = {"COLUMNS": "60", "NO_COLOR": "1"}
    tree, diff = on_terminal("inspect", pair[0], **narrow), on_terminal("diff", *pair, **narrow)
    assert "…" in tree and max(map(len, tree.splitlines()[1:])) <= 60
    assert diff.splitlines()[0].endswith(f"{LONG}.kernel")
    assert diff.splitlines()[1].startswith("    81 of 81 differ")


def test_colour_can_be_switched_off(pair):
    assert "\x1b[" in on_terminal("inspect", pair[0])
    assert "\x1b[" not in on_terminal("inspect", pair[0], NO_COLOR="1")


def test_completion():
    request = {
        "_PTREE_COMPLETE": "bash_complete",
        "COMP_WORDS": "ptree convert --to o",
        "COMP_CWORD": "3",
    }
    answer = subprocess.check_output(PTREE, env=os.environ | request, text=True)
    assert answer.split() == ["plain,ocdbt", "plain,orbax"]
