"""A program that follows a released manual keeps working, so no line may leave public_surface.txt.

After a release, `python -m tests.test_public_surface` adds the names and flags in its manual.
"""

import inspect
import re
from pathlib import Path

import click

import ptreecli as pt
from ptreecli.cli.main import main

ROOT = Path(__file__).parent.parent
IMPLIED = {"__init__", *map(str, range(10))}
LISTED = Path(__file__).with_name("public_surface.txt")

# These classes have more, for the formats and the engine.
MEMBERS = {
    "Checkpoint": "attachments format leaves metadata step tree",
    "ArrayLeaf": "astype dtype nbytes ndim read shape size",
    "Path": "keys parent parse quoted segments",
    "Const": """bool dtype emit float int int64 invalid item max_value min_value of_scalar
        of_view one to_array view zero""",
    "Run": "__init__ latest load save steps wait",
    "Saving": "done result",
    "Devices": "host jax memory",
    "Mesh": "axes devices",
    "Placement": "device devices mesh of_jax on split to_jax uncut windows",
    "Sharded": """apply array astype donate dtype of_array of_jax of_shards place placement read
        shape shards to_jax unsafe_of_array unsafe_of_shards""",
}


def samples(folder):
    saving = pt.save(folder / "sample", {"w": pt.Const.int("i32", 1)}, background=True)
    saving.result()
    checkpoint, devices = pt.open(folder / "sample"), pt.Devices.host()
    return {
        "Checkpoint": checkpoint,
        "ArrayLeaf": checkpoint["w"],
        "Path": pt.Path("w"),
        "Const": pt.Const.int("i32", 1),
        "Run": pt.Run(folder / "run"),
        "Saving": saving,
        "Devices": devices,
        "Mesh": pt.Mesh(devices, {"a": 1}),
        "Placement": pt.Placement.on(devices),
        "Sharded": pt.Sharded.of_array(devices, checkpoint["w"].read()),
    }


def names(name, value):
    yield name
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from names(f"{name}.{member}", getattr(value, member))
    elif inspect.isroutine(value):
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            where = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}: "
            yield f"{name}({where}{parameter.name})"


def commands(name, command):
    yield name
    for option in command.params:
        if isinstance(option, click.Option):
            choices = getattr(option.type, "choices", ())
            yield from (f"{name} {flag}" for flag in option.opts)
            yield from (f"{name} {option.opts[0]} {choice}" for choice in choices)
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", inner)


def surface(folder):
    lines = {*names("ptreecli", pt), *commands("ptree", main)}
    for name, sample in samples(folder).items():
        for member in MEMBERS[name].split():
            lines.update(names(f"ptreecli.{name}.{member}", getattr(sample, member)))
    return lines


def shown(lines):
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.*")]
    words = set(re.findall(r"[\w-]+", " ".join(p.read_text(errors="ignore") for p in pages)))
    return {line for line in lines if set(re.findall(r"[\w-]+", line)) - IMPLIED <= words}


def test_what_the_manual_has_shown_is_still_there(tmp_path):
    assert not set(LISTED.read_text().splitlines()) - surface(tmp_path)


if __name__ == "__main__":
    import tempfile

    with tempfile.TemporaryDirectory() as scratch:
        lines = shown(surface(Path(scratch))) | set(LISTED.read_text().splitlines())
    LISTED.write_text("".join(f"{line}\n" for line in sorted(lines)))
