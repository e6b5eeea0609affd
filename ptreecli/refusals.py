"""Refusals: a job that would give a wrong result writes nothing, and says why under a code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ptreecli.errors import RefusalError, UsageError
from ptreecli.findings import Finding

CODES = {
    "adapter-beside": "an adapter would lie beside the model, to be applied twice or never",
    "adapters-overlap": "two adapters replace the same weight, or differ in their tokens",
    "damaged-input": "an input may have lost a part, and the output would pass for whole",
    "gguf-differs": "llama.cpp would compute or tokenise otherwise than transformers does",
    "integer-cast": "a cast to a type of whole numbers would change values that are not",
    "mixed-history": "the steps in a folder come from more than one training",
    "other-tokenizer": "the tokenizers of the inputs cannot be joined",
    "overflow": "a cast or arithmetic would take values out of the range of their type",
    "process-count": "another number of processes saved values of their own",
    "process-values": "the output would lose the values that each process has for itself",
    "quantized": "codes would be parted from their scales, or from the config that explains them",
    "unknown-quantization": "a layer has an array or a setting that its scheme does not know",
    "ignored-key": "a key of a mergekit file would have no effect",
    "lora-factors": "the A and B of LoRA would be merged apart",
    "stale-config": "the config would not describe the weights",
    "tied-apart": "weights that are one in the template are stored with different values",
    "underflow": "a cast would round values to zero that matter",
    "unlike-labels": "a dataset's values would not fit its coordinates or attributes",
    "unloadable": "the loader cannot take this model quantised, or this dataset in that type",
    "unmerged": "weights differ between the inputs, but would be taken from one of them",
    "unranked-step": "a step that does not open may be the best one",
    "wrong-tape": "phasic would compute wrong answers with this tape",
}
"""What each code means. They are stable across releases."""

_allowed: ContextVar[frozenset[str]] = ContextVar("allowed", default=frozenset())


@contextmanager
def allowing(codes: str | Iterable[str]) -> Iterator[None]:
    """Inside, the refusals with these codes are passed over."""
    codes = frozenset([codes] if isinstance(codes, str) else codes)
    for code in sorted(codes - CODES.keys()):
        hint = f"The codes are {', '.join(sorted(CODES))}."
        raise UsageError(f"`allow` knows no code {code!r}", hint=hint)
    token = _allowed.set(_allowed.get() | codes)
    try:
        yield
    finally:
        _allowed.reset(token)


def refuse(
    code: str, message: str, *, hint: str | None, file: object = None, path: Any = None
) -> None:
    """Raise, unless the user has allowed this. `hint` is the remedy."""
    if code not in CODES:
        raise KeyError(code)
    if code not in _allowed.get():
        raise RefusalError(message, code=code, file=file, path=path, hint=hint)


def refuse_finding(found: Finding) -> None:
    refuse(found.code, found.message, hint=found.hint, file=found.file, path=found.path)
