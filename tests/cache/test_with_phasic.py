"""Real phasic uses the files that we save, and we use the ones that it saves."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from ptreecli import cache
from ptreecli.cache.tapes.program import ADD
from ptreecli.cache.tapes.reader import read_tape
from scripts.benchmarks.cache_models import coalescent, two_islands
from tests.cache.samples import FIXTURES, NAMES, TAPES, assert_close, chain, components, serialized

# phasic has no public call that adds the constant edge of `aux_loop` in a given place.
GRAPHS = {name: serialized(name) for name in NAMES if name != "aux_loop"}
GRAPHS |= {"islands": two_islands(25), "lineages": coalescent(14)}
PARALLEL = chain(4, [(1, 2, 1.0), (2, 1, 1.0), (2, 1, 1.0), (2, 3, 1.0)])
FOLDER, COMPONENT = max(
    (pair for pair in components() if pair[0].parent.name == "two_island4"),
    key=lambda pair: len(pair[1]["members"]),
)


def theta_of(graph):
    return [1.7, 0.4, 2.9][: graph["param_length"]]


def doctor(path):
    """Double the factor of every ADD, so that its use shows in the answers."""
    file, content = read_tape(path), bytearray(Path(path).read_bytes())
    for number in (file.records["opcode"] == ADD).nonzero()[0]:
        struct.pack_into("<d", content, file.header.size + number * file.records.itemsize + 24, 2.0)
    Path(path).unlink()
    Path(path).write_bytes(content)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("phasic")


@pytest.fixture(scope="module")
def answers(scratch, ptree):
    jobs = {}

    def add(name, graph, way, **source):
        jobs[f"{name} {way}"] = {"graph": graph, "theta": theta_of(graph)} | source

    def save(file, *options):
        return ptree("cache", "save", file, "--json", *options).json["file"]

    for name, graph in (GRAPHS | {"parallel": PARALLEL, "doctored": GRAPHS["islands"]}).items():
        folder = scratch / name
        folder.mkdir()
        (file := folder / "graph.json").write_text(json.dumps(graph))
        saved = (
            save(file, "--root", folder / "ours"),
            save(file, "-o", folder / "1.bin", "--revision", 1),
        )
        if name == "doctored":
            for path in saved:
                doctor(path)
        add(name, graph, "alone", root=str(folder / "theirs"))
        add(name, graph, "revision 3", root=str(folder / "ours"))
        add(name, graph, "revision 1", tape=saved[1])

    # Anchor the edges that phasic anchors: those that its own revision 2 tape does not read.
    inputs = read_tape(FOLDER / COMPONENT["rev2"]["file"]).program.inputs
    plain = read_tape(FOLDER / COMPONENT["file"]).program.inputs[["vertex", "position"]].tolist()
    anchors = sorted(set(plain) - set(inputs[inputs["kind"] == 2][["vertex", "position"]].tolist()))
    options = [f"--anchor={vertex}:{position}" for vertex, position in anchors]
    for way in ("ours", "doctored"):
        path = save(FOLDER / COMPONENT["graph"], "-o", scratch / way[:3], "--revision", 2, *options)
        if way == "doctored":
            doctor(path)
        table = COMPONENT["rev2"]["external_table"]
        add("component", serialized("two_island4"), way, tape=path, component_table=table)
        jobs[f"component {way}"]["theta"] = COMPONENT["theta"]

    done = subprocess.run(
        [sys.executable, "-m", "tests.cache.drive_phasic"],
        cwd=FIXTURES.parents[2],
        env=os.environ | {"HOME": str(scratch), "PHASIC_CACHE_DIR": str(scratch / "unused")},
        input=json.dumps(jobs),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", GRAPHS)
def test_phasic_gets_its_own_answers_from_our_tapes(name, answers):
    own = answers[f"{name} alone"]
    assert not own["is_mapped"]
    assert answers[f"{name} revision 3"]["is_mapped"]
    for revision in (1, 3):
        result = answers[f"{name} revision {revision}"]
        assert_close(result["times"], own["times"])
        assert_close(result["moments"] or [], own["moments"] or [])


def test_phasic_gets_its_own_answers_from_our_revision_2(answers):
    assert_close(answers["component ours"]["times"], COMPONENT["rev2"]["expected_waiting_time"])


def test_a_doctored_tape_moves_phasics_answers_in_every_revision(answers):
    pairs = [("doctored alone", f"doctored revision {revision}") for revision in (1, 3)]
    for honest, doctored in [*pairs, ("component ours", "component doctored")]:
        assert answers[doctored]["times"][1] != pytest.approx(answers[honest]["times"][1], rel=0.01)


@pytest.mark.parametrize("name", GRAPHS)
def test_we_get_phasics_answers_from_the_entries_that_it_writes(name, answers, scratch):
    tape = cache.precompute(GRAPHS[name], root=scratch / name / "theirs")
    own = answers[f"{name} alone"]
    assert tape.file == str(scratch / name / "theirs" / TAPES / f"{own['key']}.bin")
    assert_close(tape.bind(theta_of(GRAPHS[name])).expected_waiting_time(), own["times"])


def test_phasics_tape_for_parallel_edges_on_a_cycle_is_wrong_and_ours_mends_it(answers, scratch):
    truth = 4 / theta_of(PARALLEL)[0]  # three visits to each vertex, of mean 1 and 1/3
    assert answers["parallel alone"]["times"][0] != pytest.approx(truth, rel=0.01)
    (verdict,) = cache.validate(graph=PARALLEL, root=scratch / "parallel" / "theirs")
    assert [finding.code for finding in verdict.findings] == ["wrong-answers"]
    assert_close(answers["parallel revision 3"]["times"][0], truth)
