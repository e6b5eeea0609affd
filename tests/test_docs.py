"""The examples in the manual run, page by page and in order, and print what it shows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import FIXTURES
from tests.tiny_llama import save_llama
from tests.training import save_run

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(console|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    save_run(folder / "run")
    save_llama(folder / "model")
    shutil.copy(FIXTURES / "phasic/models/two_island4/graph.json", folder)
    shutil.copytree(ROOT / "docs", folder / "docs")
    shutil.copy(ROOT / "docs/llama.toml", folder)
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples(page, samples, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(samples, tmp_path / "work"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PHASIC_CACHE_DIR", str(tmp_path / "phasic"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    names = {"__name__": __name__}
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
            continue
        for command, shown in COMMAND.findall(code):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            done = subprocess.run(["bash", "-c", command], **pipes)
            status = re.search(r"# exits with (\d)", command)
            assert done.returncode == (int(status[1]) if status else 0), (command, done.stdout)
            assert not shown.strip() or is_shown(done.stdout, shown), (command, done.stdout)


def is_shown(printed, shown):
    """`...` stands for anything, and blanks and line breaks count alike."""
    parts = [re.escape(" ".join(part.split())) for part in shown.split("...")]
    return bool(re.fullmatch(".*".join(parts), " ".join(printed.split())))


def test_other_output_than_the_shown_is_noticed():
    assert is_shown("wrote 3 arrays\nin 0.1 s\n", "wrote 3 arrays in ... s")
    assert not is_shown("wrote 4 arrays in 0.1 s", "wrote 3 arrays ...")
    assert not is_shown("warning: x\nwrote 3 arrays", "wrote 3 arrays")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
