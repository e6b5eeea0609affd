"""Why a tape cannot be used."""

from __future__ import annotations

from typing import Any, Literal

from ptreecli.errors import PtreeError
from ptreecli.findings import Finding, Severity

Reason = Literal["absent", "damaged", "other-version", "other-graph"]


class TapeError(PtreeError):
    """A tape failed to load. `reason` says why in general, and `code` names the broken rule."""

    def __init__(
        self, message: str, *, reason: Reason = "damaged", code: str = "damaged", **where: Any
    ) -> None:
        super().__init__(message, **where)
        self.reason = reason
        self.code = code

    def finding(self, severity: Severity = "error") -> Finding:
        return Finding(severity, self.code, self.message, self.file, hint=self.hint)
