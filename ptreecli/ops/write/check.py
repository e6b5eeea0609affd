"""Runs `validate`'s checks on an output before any of it is written."""

from __future__ import annotations

from collections.abc import Iterator

from ptreecli.editing import datasets
from ptreecli.engine.sources import sources_of
from ptreecli.engine.zeros import find_zeros
from ptreecli.errors import UsageError
from ptreecli.findings import Finding
from ptreecli.formats.contents import Contents
from ptreecli.formats.writer import Writer
from ptreecli.models import check as models
from ptreecli.refusals import refuse, refuse_finding


def check(contents: Contents, writer: type[Writer], *, has_config: bool) -> None:
    """Refuse for any finding that the input did not have, and for data that is not whole."""

    def findings(each: Contents) -> Iterator[Finding]:
        yield from models.findings(each, not writer.holds_everything) if has_config else ()
        yield from datasets.findings(each) if writer.holds_everything else ()

    original = contents.original or contents
    if found := list(findings(contents)):
        known = set(findings(original))
        for each in found:
            if each not in known:
                refuse_finding(each)
    for each in _zeros(contents, original):
        refuse_finding(each._replace(code="damaged-input"))
    if writer.holds_everything:
        _check_image(contents)
    for path in [] if writer.holds_everything else [p for p, x in contents.arrays if x.facts.text]:
        hint = "Write zarr, or leave it out with `drop`."
        raise UsageError("this format cannot hold an array of strings", path=path, hint=hint)


def _zeros(contents: Contents, original: Contents) -> Iterator[Finding]:
    """Zeros are judged among all the arrays of their file, also those that are not written."""
    read = {leaf: path for path, leaf in sources_of(contents.arrays)}
    files = {leaf.origin for leaf in read}
    others = {x: path for path, x in sources_of(original.arrays) if x.origin in files}
    return find_zeros([(path, leaf) for leaf, path in (read | others).items()])


def _check_image(contents: Contents) -> None:
    if any({"multiscales", "plate", "well"} & each.keys() for each in contents.attributes.values()):
        message = "OME-Zarr before 0.5 must be zarr 2, and ptree writes zarr 3"
        hint = "Upgrade it with an OME-Zarr tool, or take one of its arrays with `subtree`."
        refuse("unlike-labels", message, file=next(iter(contents.sources), None), hint=hint)
