"""A checkpoint as a step that Orbax's manager and its v1 `Checkpointer` both take."""

from __future__ import annotations

from typing import Any

from ptreecli.formats.contents import Attachment, Contents

METRICS = "metrics"
_JSON_HANDLER = "orbax.checkpoint._src.handlers.json_checkpoint_handler.JsonCheckpointHandler"


def as_step(contents: Contents) -> Contents:
    """The tree is an item, by default the one that v1 looks for, and the metrics are another."""
    metadata, attachments = dict(contents.metadata), dict(contents.attachments)
    if isinstance(metadata.get(METRICS), dict) and METRICS not in attachments:
        attachments[METRICS] = Attachment(_floats(metadata.pop(METRICS)), METRICS, _JSON_HANDLER)
    items = contents.items or ("state",)
    return contents.replace(metadata=metadata, attachments=attachments, items=items)


def _floats(metrics: Any) -> Any:
    """Strict JSON has to spell these as text, which Orbax could not rank."""
    if isinstance(metrics, dict):
        return {name: _floats(each) for name, each in metrics.items()}
    return float(metrics) if metrics in ("nan", "inf", "-inf") else metrics
