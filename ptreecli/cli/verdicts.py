"""Renders what a validator found: for people, as JSON, as GitHub annotations or as JUnit XML."""

from __future__ import annotations

from collections.abc import Sequence

import click

from ptreecli.cli import terminal
from ptreecli.cli.options import bundle
from ptreecli.cli.terminal import printable
from ptreecli.findings import Finding, Verdict
from ptreecli.units import plural

verdict_options = bundle(
    click.option("--strict", is_flag=True, help="Fail on warnings too."),
    click.option(
        "--report",
        type=click.Choice(["github", "junit"]),
        help="Print GitHub Actions annotations, or JUnit XML.",
    ),
)


def finish(verdicts: Sequence[Verdict], *, strict: bool, report: str | None, as_json: bool) -> None:
    """Print the verdicts, and exit with status 1 if any of them fails."""
    if as_json and report:
        raise click.UsageError("--json and --report both write to stdout; choose one.")
    ok = not any(verdict.failures(strict=strict) for verdict in verdicts)
    if as_json:
        _print_json(verdicts, ok, strict)
    elif report == "junit":
        _print_junit(verdicts, strict)
    else:
        if report == "github":
            _print_annotations(verdicts, strict)
        _print_text(verdicts, strict)
    if not ok:
        raise SystemExit(1)


def _describe(finding: Finding) -> str:
    return printable(finding.summary)


def _describe_with_hint(finding: Finding) -> str:
    return _describe(finding) + (f". {printable(finding.hint)}" if finding.hint else "")


def _print_json(verdicts: Sequence[Verdict], ok: bool, strict: bool) -> None:
    checked = [
        {"subject": v.subject, "ok": not v.failures(strict=strict), "notes": list(v.notes)}
        for v in verdicts
    ]
    findings = [finding.to_json() for verdict in verdicts for finding in verdict.findings]
    terminal.print_json({"ok": ok, "findings": findings, "checked": checked})


def _print_text(verdicts: Sequence[Verdict], strict: bool) -> None:
    from rich.text import Text

    text = Text()
    for verdict in verdicts:
        failed = verdict.failures(strict=strict)
        if terminal.is_quiet() and not verdict.findings:
            continue
        text.append(*(("FAIL", "bold red") if failed else ("ok  ", "bold green")))
        text.append(f"  {printable(verdict.subject)}\n")
        hints = [finding.hint for finding in verdict.findings[1:]] + [None]
        for finding, next_hint in zip(verdict.findings, hints, strict=False):
            colour = "red" if finding.severity == "error" else "yellow"
            text.append(f"      {finding.severity} [{finding.code}]", colour)
            text.append(f" {_describe(finding)}\n")
            if finding.hint and finding.hint != next_hint:
                text.append(f"        {printable(finding.hint)}\n", "dim")
        for note in verdict.notes:
            text.append(f"      {printable(note)}\n", "dim")
    if len(verdicts) != 1 and not terminal.is_quiet():
        failures = sum(bool(verdict.failures(strict=strict)) for verdict in verdicts)
        text.append(f"{len(verdicts):,} checked, {plural(failures, 'failure')}\n")
    terminal.console().print(text, soft_wrap=True, end="")


def _print_annotations(verdicts: Sequence[Verdict], strict: bool) -> None:
    for verdict in verdicts:
        for finding in verdict.findings:
            level = "error" if strict else finding.severity
            file = printable(finding.file or verdict.subject).replace("%", "%25")
            file = file.replace(":", "%3A").replace(",", "%2C")
            message = _describe_with_hint(finding).replace("%", "%25")
            click.echo(f"::{level} file={file},title=ptree {finding.code}::{message}")


def _print_junit(verdicts: Sequence[Verdict], strict: bool) -> None:
    from xml.etree import ElementTree

    failures = sum(bool(verdict.failures(strict=strict)) for verdict in verdicts)
    counts = {"name": "ptree", "tests": str(len(verdicts)), "failures": str(failures)}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts)
    for verdict in verdicts:
        name = printable(verdict.subject)
        case = ElementTree.SubElement(suite, "testcase", classname="ptree", name=name)
        failed = verdict.failures(strict=strict)
        if failed:
            first = {"type": failed[0].code, "message": _describe(failed[0])}
            failure = ElementTree.SubElement(case, "failure", first)
            failure.text = "\n".join(map(_describe_with_hint, failed))
        warnings = [] if strict else [f for f in verdict.findings if f.severity == "warning"]
        remarks = [*map(_describe_with_hint, warnings), *map(printable, verdict.notes)]
        if remarks:
            ElementTree.SubElement(case, "system-out").text = "\n".join(remarks)
    ElementTree.indent(root)
    click.echo(ElementTree.tostring(root, encoding="us-ascii", xml_declaration=True).decode())
