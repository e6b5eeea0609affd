import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from ptreecli import cache
from ptreecli.cli.commands.cache import cache as cache_group
from tests.cache.samples import (
    FIXTURES,
    MODELS,
    TAPES,
    assert_close,
    chain,
    components,
    expected,
    graph_file,
    plant,
)

TOY, TOY_TAPE = graph_file("toy2"), MODELS / "toy2" / "rev3.bin"


@pytest.mark.parametrize("name", cache_group.commands)
def test_every_command_has_examples_and_the_shared_options(name, ptree):
    text = ptree("cache", name, "--help").out
    assert all(part in text for part in (f"ptree cache {name}", "--root", "--json", "--quiet"))


def test_the_public_names_exist_and_housekeeping_imports_nothing_heavy(full_root):
    assert all(getattr(cache, name).__doc__ for name in cache.__all__)
    script = """
import sys
from ptreecli.cli.main import main
for command in ("dir", "ls", "gc"):
    main(["cache", command], standalone_mode=False)
sys.exit(" ".join({"numpy", "numba", "rich"} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_dir_and_save_say_when_phasic_would_not_look(ptree, root, monkeypatch):
    outcome = ptree("cache", "dir")
    assert outcome.out == f"{root}\n"
    assert "switched off" in outcome.err
    assert ptree("cache", "dir", "--quiet").err == ""
    assert not root.exists()
    monkeypatch.setenv("PHASIC_REWARD_COMPUTE_CACHE", "true")
    assert "switched off" in ptree("cache", "save", TOY).err
    monkeypatch.setenv("PHASIC_REWARD_COMPUTE_CACHE", "1")
    outcome = ptree("cache", "dir", "--json", "--root", "other")
    assert (outcome.json, outcome.err) == ({"root": "other", "exists": False, "enabled": True}, "")


def test_ls_counts_every_kind(ptree, full_root):
    (full_root / "notes.txt").write_text("mine")
    report = ptree("cache", "ls", "--json").json
    counts = {kind: total["entries"] for kind, total in report["totals"].items()}
    assert counts == {"tape": 4, "component": 4, "trace": 2} | dict.fromkeys(
        ("temp", "graph", "svgd", "work_unit"), 1
    )
    assert sorted(e["revision"] for e in report["entries"] if e["kind"] == "tape") == [1, 3, 3, 3]
    assert report["total_bytes"] == sum(p.stat().st_size for p in full_root.rglob("*.*")) - 4
    assert report["foreign"] == [str(full_root / "notes.txt")]
    assert "14 entries" in ptree("cache", "ls").out


def test_gc_stays_in_its_root_and_points_to_the_home_folder(ptree, full_root, tmp_path):
    home = shutil.copytree(FIXTURES / "cache-root", tmp_path / "home" / ".phasic_cache")
    outcome = ptree("cache", "gc", "--max-entries", 0, "--max-age", "30d", "--json")
    assert f"--root {home}" in outcome.err
    assert outcome.json["freed_bytes"] == sum(each["bytes"] for each in outcome.json["removed"]) > 0
    assert len(list(home.rglob("*.*"))) == 14
    assert "home folder" not in ptree("cache", "gc", "--root", home).err


@pytest.mark.parametrize("tape", ["rev1.bin", "rev3.bin"])
def test_inspect_finds_a_key_and_counts_as_phasic_does(tape, ptree, root):
    plant(root, "aux_loop", tape)
    wanted = expected("aux_loop")
    report = ptree("cache", "inspect", wanted["key"][:6], "--json", "--limit", 999).json
    assert list(report["opcodes"].values()) == wanted["opcode_counts"]
    for field in ("vertices", "commands", "slots", "inputs"):
        assert report[field] == wanted[f"n_{field}"]
    assert len(report["listing"]) == wanted["n_commands"]
    text = ptree("cache", "inspect", wanted["key"]).out
    assert all(part in text for part in (wanted["key"], "+= edge[1:1]", "20 more"))


def test_save_reports_each_graph_and_leaves_a_twins_entry(ptree, root):
    first, twin = graph_file("edge_order_a"), graph_file("edge_order_b")
    report = ptree("cache", "save", first, "--json").json
    assert report["file"] == str(root / TAPES / f"{expected('edge_order_a')['key']}.bin")
    assert report["key"] == expected("edge_order_a")["key"]
    assert report["commands"] == len(cache.load(report["file"], first))
    outcome = ptree("cache", "save", first, twin, TOY, "--json", status=1)
    assert [tape["status"] for tape in outcome.json["tapes"]] == ["reused", "blocked", "saved"]
    assert "--force" in outcome.err
    outcome = ptree("cache", "eval", twin, "--theta", 1, "--json")
    assert_close(outcome.json["expectation"], 1.1)
    assert "another order" in outcome.err
    ptree("cache", "save", twin, "--force")
    ptree("cache", "validate", "--graph", twin)


def test_revision_2_needs_an_anchor(ptree):
    command = ("cache", "save", TOY, "-o", "tape.bin", "--revision", 2, "--json", "--force")
    outcome = ptree(*command)
    assert outcome.json["revision"] == 1
    assert "--anchor" in outcome.err
    assert ptree(*command, "--anchor", "1:0").json["revision"] == 2
    result = ptree("cache", "eval", TOY, "--tape", "tape.bin", "--external", 8, "--json").json
    assert result["expectation"] == 0.125


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_eval_gives_phasics_numbers_however_rewards_are_written(encoding, ptree, tmp_path, root):
    case = expected("multi_scc")["cases"][-1]
    theta, words = ",".join(map(str, case["theta"])), [str(r) for r in case["rewards"]]
    (tmp_path / "a.json").write_text(
        json.dumps(case["rewards"], indent=1), encoding, newline="\r\n"
    )
    (tmp_path / "b,c.txt").write_text("\n".join(words) + "\n", encoding, newline="\r\n")
    for rewards in (",".join(words), "a.json", "b,c.txt"):
        options = ("--theta", theta, "--rewards", rewards, "--moments", 4, "--json")
        result = ptree("cache", "eval", graph_file("multi_scc"), *options).json
        for field in ("expectation", "variance", "moments", "expected_waiting_time"):
            assert_close(result[field], case[field])
    assert not root.exists()


def test_eval_reads_phasics_external_operands_and_prints_infinity(ptree):
    folder, record = next(components())
    table, theta = (str(x) for x in (record["rev2"]["external_table"], record["theta"]))
    options = ("--theta", theta, "--tape", folder / record["rev2"]["file"], "--external", table)
    result = ptree("cache", "eval", folder / record["graph"], *options, "--json").json
    assert_close(result["expected_waiting_time"], record["rev2"]["expected_waiting_time"])
    result = ptree("cache", "eval", graph_file("trap"), "--theta", "1,1", "--json").json
    assert [result[f] for f in ("expectation", "variance", "moments")] == [
        "inf",
        "inf",
        ["inf"] * 2,
    ]
    assert "expectation    inf" in ptree("cache", "eval", graph_file("trap")).out


def test_eval_uses_a_cached_tape_unless_it_subtracts(ptree, root):
    plant(root, "two_island4")
    command = ("cache", "eval", graph_file("two_island4"), "--json")
    assert ptree(*command).json["tape"] is None
    ours = ptree("cache", "save", graph_file("two_island4"), "--force", "--json").json["file"]
    assert ptree(*command).json["tape"] == ours


def test_validate_reports_for_people_and_for_ci(ptree, full_root):
    assert "7 tapes got only the structural check" in ptree("cache", "validate").err
    assert (
        "::error file="
        in ptree("cache", "validate", "--strict", "--report", "github", status=1).out
    )
    plant(full_root, "toy2", "graph.json")
    suites = ElementTree.fromstring(ptree("cache", "validate", "--report", "junit", status=1).out)
    assert (suites.get("tests"), suites.get("failures")) == ("9", "1")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["save", TOY, "--revision", 1], "need -o"),
        (["save", TOY, TOY, "-o", "new.bin"], "one graph"),
        (["save", TOY, "-o", "old.bin"], "--force"),
        (["save", TOY, "-o", "."], "not a regular file"),
        (["save", TOY, "-o", "absent/new.bin"], "cannot write"),
        (["save", TOY, "-o", f"{'a' * 64}.bin"], "another graph"),
        (["save", TOY, "-o", "new.bin", "--anchor", "0:0"], "--revision 2"),
        (["save", "mixed.json"], "vertex 1 has both"),
        (["save", TOY_TAPE], "rev3.bin: byte 150 is not UTF-8"),
        (["convert", "old.bin", "old.bin", "--revision", 1, "--force"], "is the input"),
        (["convert", "old.bin", "new.bin", "--revision", 1], "not a phasic tape"),
        (["convert", TOY_TAPE, "new.bin", "--revision", 1, "--graph", "mixed.json"], "vertices"),
        (["eval", TOY, "--theta", "1,2"], "needs 1 number"),
        (["eval", TOY, "--theta", "1,,2"], "item 2"),
        (["eval", TOY, "--rewards", "absent.json"], "no such file"),
        (["eval", TOY, "--rewards", "old.bin"], "old.bin: item 1"),
        (["eval", TOY, "--moments", 10**9], "from 1 to"),
        (["eval", TOY, "--external", "1"], "revision 2"),
        (["eval", graph_file("erlang4"), "--tape", TOY_TAPE], "the tape has 3 vertices"),
        (["inspect", "abcdef12"], "no such key"),
        (["validate", "absent.bin"], "no such file"),
        (["validate", "."], "is a directory"),
        (["gc", "--max-age", 30], "not an age"),
        (["gc", "--max-size", "lots"], "not a size"),
        (["ls", "--root", "old.bin"], "not a directory"),
        (["ls", "--root", ""], "empty path"),
    ],
)
def test_a_bad_request_says_why_and_changes_nothing(arguments, complaint, ptree, tmp_path):
    mixed = chain(4, [(1, 2, 1.0)]) | {"constant_edges": [[1, 3, 1.0]]}
    before = {"mixed.json": json.dumps(mixed), "old.bin": "some other file"}
    for name, text in before.items():
        (tmp_path / name).write_text(text)
    assert complaint in ptree("cache", *arguments, status=2).err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == before
