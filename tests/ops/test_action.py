"""The GitHub action's step, run as the runner would run it."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.support import saved

ACTION = Path(__file__).parents[2] / ".github/actions/validate"


@pytest.fixture
def action(tmp_path):
    described = yaml.safe_load((ACTION / "action.yml").read_text())
    (step,) = described["runs"]["steps"]
    saved(tmp_path / "a $(exit 9).safetensors", {"w": np.ones(2)})
    saved(tmp_path / "b.safetensors", {"w": np.array([1, np.nan])})

    def run(**given):
        inputs = {name: each.get("default") for name, each in described["inputs"].items()}
        inputs |= {"ptree": str(Path(sys.executable).with_name("ptree")), **given}
        variables = {
            name: re.sub(r"\$\{\{ inputs\.(\w+) }}", lambda found: inputs[found[1]], value)
            for name, value in step["env"].items()
        }
        environment = os.environ | variables | {"GITHUB_ACTION_PATH": str(ACTION)}
        command = ["bash", "-eo", "pipefail", "-c", step["run"]]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        return done.returncode, done.stdout

    return run


def test_a_fault_fails_the_step_with_an_annotation(action):
    status, out = action(paths="a $(*\r\n\n  b.safetensors \n", finite="true")
    assert status == 1 and "2 checked, 1 failure" in out
    assert out.startswith("::error file=b.safetensors,title=ptree non-finite::")


@pytest.mark.parametrize(("kind", "words"), [("inspect", "1 array"), ("diff", "1 not finite")])
def test_a_report_goes_into_the_summary(action, tmp_path, monkeypatch, kind, words):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    assert action(paths="a *", against="b.safetensors", summary=kind)[0] == 0
    assert words in (tmp_path / "summary.md").read_text()


def test_more_options(action):
    options = {"against": "b.safetensors", "arguments": "--drop\nw\n", "finite": "true"}
    assert action(paths="*.safetensors", **options)[0] == 0


@pytest.mark.parametrize("inputs", [{"paths": "*.zarr"}, {"paths": ""}, {"strict": "yes"}])
def test_a_mistake_does_not_pass(action, inputs):
    assert action(**{"paths": "b.safetensors", **inputs})[0] == 2


@pytest.mark.parametrize(
    ("paths", "extra"),
    [("a.zarr", ""), ("a\ns3://bucket/run", "[cloud]"), ("hf://a/b\ngs://c/d", "[cloud,hub]")],
)
def test_it_installs_what_its_paths_need(action, tmp_path, monkeypatch, paths, extra):
    """`python3` stands in for Python, pip and ptree, and prints what it is asked."""
    copy = 'mkdir -p "$3/bin"; cp "$0" "$3/bin/python"; cp "$0" "$3/bin/ptree"'
    (python := tmp_path / "python3").write_text(
        f'#!/bin/sh\nif [ "$2" = venv ]; then {copy}; fi; echo "$@"'
    )
    python.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("RUNNER_TEMP", str(tmp_path))
    assert f"pip install --quiet {ACTION}/../../..{extra}\n" in action(paths=paths, ptree="")[1]
    project = tomllib.loads((ACTION / "../../../pyproject.toml").read_text())["project"]
    assert "cloud" in project["optional-dependencies"]
