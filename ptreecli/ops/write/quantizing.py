"""The last edit on the way to a model folder."""

from __future__ import annotations

from ptreecli.errors import UsageError
from ptreecli.formats.contents import Contents
from ptreecli.ops.open import Where


def quantized_folder(
    contents: Contents, suffix: str | None, scheme: str | None, like: Where | None
) -> Contents:
    raise UsageError("only GGUF output can be quantised")
