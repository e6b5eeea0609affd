"""The last edit on the way to a model folder."""

from __future__ import annotations

from ptreecli.errors import UsageError
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.names import SAFETENSORS
from ptreecli.models.refit import without_broken_state
from ptreecli.ops.open import Selection, Where, open_all


def quantized_folder(
    contents: Contents, suffix: str | None, scheme: str | None, like: Where | None
) -> Contents:
    from ptreecli.models.quantize import quantized, quantized_like

    if scheme is not None and like is not None:
        raise UsageError("`quantize` and `quantize_like` cannot be used together")
    if suffix != SAFETENSORS:
        hint = "Write a model folder, with `format` safetensors and a name that has no suffix."
        raise UsageError("this output has no config that could declare a quantisation", hint=hint)
    if like is None:
        result = quantized(contents, scheme or "")
    else:
        (release,) = open_all([like], Selection(), with_companions=True)
        result = quantized_like(contents, release.contents)
    return without_broken_state(result.replace(original=contents)).replace(original=None)
