"""Renders what a validator found: for people, as JSON, as GitHub annotations or as JUnit XML."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Hashable, Iterator, Sequence

import click

from ptreecli.cli.render import terminal
from ptreecli.cli.render.columns import styled
from ptreecli.cli.render.terminal import printable, with_flags, wrapped
from ptreecli.findings import Finding, Verdict, verdicts_to_json
from ptreecli.tree.layers import fold
from ptreecli.units import plural, some

_FOLDED_FROM, _MOST_LINES, _MOST_PLACES = 3, 50, 4
_NUMBER = re.compile(r"[0-9][0-9.,]*")


def finish(verdicts: Sequence[Verdict], *, strict: bool, report: str | None, as_json: bool) -> None:
    """Print the verdicts, and exit with status 1 if any of them fails."""
    verdicts = [*map(_with_flags, verdicts)]
    ok = not any(verdict.failures(strict=strict) for verdict in verdicts)
    if as_json:
        terminal.print_json(verdicts_to_json(verdicts, strict=strict))
    elif report == "junit":
        _print_junit(verdicts, strict)
    elif report == "github":
        lines = [*_annotations(verdicts, strict), *_text(verdicts, strict)]
        # The runner obeys its older command syntax anywhere in a line, so also in a name.
        click.echo("".join(f"{line}\n" for line in lines).replace("##[", "##\\["), nl=False)
    else:
        click.echo("".join(f"{line}\n" for line in _text(verdicts, strict)), nl=False)
    if not ok:
        raise SystemExit(1)


def _with_flags(verdict: Verdict) -> Verdict:
    findings = [
        each._replace(message=with_flags(each.message), hint=each.hint and with_flags(each.hint))
        for each in verdict.findings
    ]
    return verdict._replace(findings=findings, notes=[*map(with_flags, verdict.notes)])


def _describe(finding: Finding) -> str:
    return printable(finding.summary)


def _describe_with_hint(finding: Finding) -> str:
    return _describe(finding) + (f". {printable(finding.hint)}" if finding.hint else "")


def _text(verdicts: Sequence[Verdict], strict: bool) -> Iterator[str]:
    """Of many like steps in a row, the first stands for all."""
    for _, group in itertools.groupby(verdicts, _likeness):
        first, *others = group
        yield from _verdict_text(first, strict)
        if len(others) < _FOLDED_FROM:
            yield from (line for other in others for line in _verdict_text(other, strict))
        elif first.findings or not terminal.is_quiet():
            span = printable(f"{others[0].subject} … {others[-1].subject}")
            yield f"{_label(first, strict)}  {span}: {len(others):,} more, just like it"
    if len(verdicts) != 1 and not terminal.is_quiet():
        failures = sum(bool(verdict.failures(strict=strict)) for verdict in verdicts)
        yield f"{len(verdicts):,} checked, {plural(failures, 'failure')}"


def _likeness(verdict: Verdict) -> Hashable:
    texts = [_NUMBER.sub("", text) for text in (verdict.subject, *verdict.notes)]
    return *texts, *[(_kind(finding), finding.path) for finding in verdict.findings]


def _kind(finding: Finding) -> Hashable:
    """Equal for findings that differ only in their places and figures."""
    message = "" if finding.code == "non-finite" else _NUMBER.sub("", finding.message)
    return finding.severity, finding.code, message


def _label(verdict: Verdict, strict: bool) -> str:
    label, colour = ("FAIL", "red") if verdict.failures(strict=strict) else ("ok  ", "green")
    return styled(label, fg=colour, bold=True)


def _verdict_text(verdict: Verdict, strict: bool) -> Iterator[str]:
    if terminal.is_quiet() and not verdict.findings:
        return
    yield f"{_label(verdict, strict)}  {printable(verdict.subject)}"
    yield from (f"      {line}" for line in _findings_text(verdict.findings))
    yield from (styled(wrapped(printable(note), 6, sys.stdout), dim=True) for note in verdict.notes)


def _findings_text(findings: Sequence[Finding]) -> Iterator[str]:
    kinds: dict[Hashable, list[Finding]] = {}
    for finding in findings:
        kinds.setdefault(_kind(finding), []).append(finding)
    lines: list[tuple[Finding, Sequence[Finding]]] = []
    for first, *others in kinds.values():
        is_folded = len(others) >= _FOLDED_FROM
        lines += [(first, others)] if is_folded else [(each, ()) for each in (first, *others)]
    shown = lines[:_MOST_LINES]
    for (finding, like), after in itertools.zip_longest(shown, shown[1:]):
        colour = "red" if finding.severity == "error" else "yellow"
        yield f"{styled(f'{finding.severity} [{finding.code}]', fg=colour)} {_describe(finding)}"
        if like:
            paths = dict.fromkeys(each.path for each in like if each.path is not None)
            places = [each.label for each in fold((path, None, path) for path in paths)]
            places = places or [each.file for each in like if each.file]
            yield printable(f"  and {len(like):,} like it, in {some(places, _MOST_PLACES)}")
        if finding.hint and not (after and after[0].hint == finding.hint):
            yield f"  {styled(printable(finding.hint), dim=True)}"
    if rest := sum(1 + len(like) for _, like in lines[_MOST_LINES:]):
        yield f"and {rest:,} more, which --json lists"


def _annotations(verdicts: Sequence[Verdict], strict: bool) -> Iterator[str]:
    for verdict in verdicts:
        for finding in verdict.findings:
            level = "error" if strict else finding.severity
            file = printable(finding.file or verdict.subject).replace("%", "%25")
            file = file.replace(":", "%3A").replace(",", "%2C")
            message = _describe_with_hint(finding).replace("%", "%25")
            yield f"::{level} file={file},title=ptree {finding.code}::{message}"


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
