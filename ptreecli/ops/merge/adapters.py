"""Opens the adapters of a merge, and folds them in."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ptreecli.errors import PtreeError
from ptreecli.formats.contents import Contents, named_in, passed_over
from ptreecli.formats.folder.config import ADAPTER_CONFIG, read_config
from ptreecli.models.adapter import read_adapter
from ptreecli.models.lora import Folded, fold
from ptreecli.ops.open import Selection, open_all
from ptreecli.storage.locate import locate


def fold_adapters(contents: Contents, texts: Sequence[str]) -> tuple[Contents, Folded]:
    """Each text is `ADAPTER` or `ADAPTER=SCALE`."""
    paths, scales = zip(*map(_path_and_scale, texts), strict=True)
    adapters = open_all(paths, Selection(), with_companions=True)
    config = read_config(contents) or {}
    folded = fold(contents.tree, [*map(read_adapter, adapters, scales)], config)
    left_out, sources = list(contents.left_out), list(contents.sources)
    for adapter in adapters:
        # The job takes one adapter from each argument, so its earlier steps are no loss.
        own, steps = adapter.contents, {step.name for step in adapter.inner_steps.values()}
        lost = [key for key, file in own.files.items() if not file.is_same(contents.files.get(key))]
        reason = "the merge takes such files from the base"
        left_out += [named_in(own, each) for each in own.left_out if each.name not in steps]
        left_out += passed_over(own, [key for key in lost if key != ADAPTER_CONFIG], reason)
        sources += own.sources
    return contents.with_tree(folded.tree).replace(left_out=left_out, sources=sources), folded


def _path_and_scale(text: str) -> tuple[str, float]:
    """A folder may be called `lr=0.1`, so a path that exists has no scale."""
    path, equals, number = text.rpartition("=")
    try:
        scale = float(number)
    except ValueError:
        return text, 1.0
    with suppress(PtreeError):
        if not equals or locate(text).entries() is not None:
            return text, 1.0
    return path, scale
