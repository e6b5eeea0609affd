"""What the checkpoint validator and the cache validator report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from ptreecli.errors import DamageError, FormatError, PtreeError
from ptreecli.units import some

Severity = Literal["error", "warning"]


class Finding(NamedTuple):
    """One fault. `code` is stable across releases; `path` is a leaf's `Path`."""

    severity: Severity
    code: str
    message: str
    file: str | None = None
    path: Any = None
    chunk: str | None = None
    hint: str | None = None

    @classmethod
    def of(cls, error: PtreeError, severity: Severity = "error") -> Finding:
        code, chunk = "unsupported" if isinstance(error, FormatError) else "unreadable", None
        if isinstance(error, DamageError):
            code, chunk = error.code, error.chunk
        return cls(severity, code, error.message, error.file, error.path, chunk, error.hint)

    @property
    def summary(self) -> str:
        """Where and what, without the hint."""
        return PtreeError(self.message, file=self.file, path=self.path).summary

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"path": None if self.path is None else list(self.path.keys)}


class LeftOut(NamedTuple):
    """A file, an item or a leaf that a job passed over."""

    name: str
    reason: str


def left_out_lines(left_out: Iterable[LeftOut], spell: Callable[[str], str] = str) -> list[str]:
    """One for each reason, which `spell` may reword."""
    names: dict[str, list[str]] = {}
    for name, reason in left_out:
        names.setdefault(reason, []).append(name)
    return [f"left out {some(each)}: {spell(reason)}" for reason, each in names.items()]


class Verdict(NamedTuple):
    """The findings on one checkpoint or cache entry. `notes` say what was and was not checked."""

    subject: str
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    left_out: Sequence[LeftOut] = ()

    def failures(self, *, strict: bool = False) -> list[Finding]:
        return [found for found in self.findings if strict or found.severity == "error"]


def verdicts_to_json(verdicts: Sequence[Verdict], *, strict: bool) -> dict[str, Any]:
    checked = [
        {"subject": v.subject, "ok": not v.failures(strict=strict), "notes": list(v.notes)}
        for v in verdicts
    ]
    findings = [f.to_json() | {"subject": v.subject} for v in verdicts for f in v.findings]
    left_out = [each._asdict() | {"subject": v.subject} for v in verdicts for each in v.left_out]
    ok = all(each["ok"] for each in checked)
    return {"ok": ok, "findings": findings, "checked": checked, "left_out": left_out}
