"""The one way from open checkpoints to an output, which `convert` and `merge` share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.contents import Contents
from ptreecli.formats.detect.table import WRITABLE
from ptreecli.formats.torch.nesting import Nesting
from ptreecli.ops.convert.editing import Edited, Edits, apply_edits, prepared
from ptreecli.ops.convert.own import with_own_values
from ptreecli.ops.open import Selection, Where, open_all
from ptreecli.ops.write.write import Output, Written, write
from ptreecli.storage.locate import locate


class Conversion(NamedTuple):
    """What to read, how to edit it, and how to write it."""

    selection: Selection = Selection()
    edits: Edits = Edits()
    output: Output = Output()


class Converted(NamedTuple):
    inputs: Sequence[Checkpoint]
    edited: Edited
    written: Written

    def to_json(self) -> dict[str, Any]:
        return self.written.to_json() | self.edited.to_json()


def convert(source: Where, target: Where, request: Conversion) -> Converted:
    inputs = open_all([source], request.selection, with_companions=True)
    (contents,) = prepared(inputs, request.edits)
    return edit_and_write(contents, inputs, target, request)


def edit_and_write(
    contents: Contents, inputs: Sequence[Checkpoint], target: Where, request: Conversion
) -> Converted:
    edited, output = apply_edits(contents, request.edits), request.output
    output = output.like(inputs[0].format, target)
    writer = WRITABLE[output.format_for(locate(target).name)].load_writer()
    contents = with_own_values(edited, inputs, request.selection.subtree, writer)
    if request.selection.select or request.selection.drop or edited.moves:
        contents = Nesting.of(contents).within(contents.tree).added_to(contents)
    return Converted(inputs, edited, write(contents, target, output))
