"""Runs `validate`'s checks of structure on an output before any of it is written."""

from __future__ import annotations

from ptreecli.formats.contents import Contents
from ptreecli.models.check import findings
from ptreecli.refusals import refuse_finding


def check(contents: Contents) -> None:
    """Refuse for any finding that the input did not have."""
    if found := list(findings(contents)):
        known = set(findings(contents.original or contents))
        for each in found:
            if each not in known:
                refuse_finding(each)
