"""Runs `validate`'s checks on an output before any of it is written."""

from __future__ import annotations

from collections.abc import Iterator

from ptreecli.editing import datasets
from ptreecli.editing.quantized import DEQUANTIZE
from ptreecli.engine.sources import sources_of
from ptreecli.engine.zeros import find_zeros
from ptreecli.errors import UsageError
from ptreecli.findings import Finding
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import (
    ADAPTER_CONFIG,
    CONFIG,
    FOLD_OR_DROP,
    UNFIT,
    adapter_beside,
)
from ptreecli.formats.writer import Writer
from ptreecli.models import check as models
from ptreecli.models.architectures import is_in_layer
from ptreecli.models.quantization import layers_in, settings_of
from ptreecli.refusals import refuse, refuse_finding


def check(contents: Contents, writer: type[Writer], *, has_config: bool) -> None:
    """Refuse for any finding that the input did not have, and for data that is not whole."""

    def findings(each: Contents) -> Iterator[Finding]:
        yield from models.findings(each, not writer.holds_everything) if has_config else ()
        yield from datasets.findings(each) if writer.holds_everything else ()

    original = contents.unedited
    if found := list(findings(contents)):
        known = set(findings(original))
        for each in found:
            if each not in known:
                refuse_finding(each)
    is_folder = has_config and not writer.holds_everything
    if (is_folder and CONFIG in contents.files) or (has_config and UNFIT in contents.layout):
        _check_declared(contents, original)
    if has_config and adapter_beside(contents):
        _check_adapter(contents, original)
    if not has_config and contents.files and not contents.is_part:
        _check_undeclared(contents)
    for each in _zeros(contents, original):
        refuse_finding(each._replace(code="damaged-input"))
    if writer.holds_everything:
        _check_image(contents)
    for path in [] if writer.holds_everything else [p for p, x in contents.arrays if x.facts.text]:
        hint = "Write zarr, or leave it out with `drop`."
        raise UsageError("this format cannot hold an array of strings", path=path, hint=hint)


def _check_adapter(contents: Contents, original: Contents) -> None:
    """An adapter beside a model finds its layers by their names, and was made for their shapes."""
    now, held = contents.named, set(contents.named.values())
    for name, old in original.named.items():
        has_moved = name not in now or (old in held and now[name] is not old)
        if (has_moved and is_in_layer(name)) or now.get(name, old).shape != old.shape:
            message = f"{name} has moved, changed its shape or gone, and the adapter cannot follow"
            refuse("adapter-beside", message, file=ADAPTER_CONFIG, hint=FOLD_OR_DROP)


def _check_declared(contents: Contents, original: Contents) -> None:
    is_quantized = contents is not original and layers_in(contents)
    if is_quantized and settings_of(original).sections and not settings_of(contents).sections:
        message = "would no longer say that the weights are quantised"
        refuse("quantized", message, file=CONFIG, hint=DEQUANTIZE)


def _check_undeclared(contents: Contents) -> None:
    """An output without files keeps only what its metadata declares."""
    is_lost = layers_in(contents) and not settings_of(contents.replace(files={})).sections
    if is_lost and settings_of(contents).sections:
        message = "says how the weights are quantised, and this output has no room for it"
        hint = "Add `dequantize=True`, or write zarr or a model folder, whose name has no suffix."
        refuse("quantized", message, file=CONFIG, hint=hint)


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
