"""The metadata of an Orbax run, which lies beside its steps and comes along with each."""

from __future__ import annotations

import json
from contextlib import suppress

from ptreecli.errors import DamageError, FormatError
from ptreecli.formats.common.documents import read_object
from ptreecli.formats.contents import Contents
from ptreecli.storage.locate import stage
from ptreecli.storage.store import Location, WriteMode

_LAYOUT, _FILE = "orbax run", "metadata/_ROOT_METADATA"


def with_run_metadata(contents: Contents, step: Location) -> Contents:
    return contents.with_layout(_LAYOUT, _read(step) if step.name[-1:].isdigit() else None)


def placed(contents: Contents, target: Location) -> Contents:
    """For Orbax output. What is no step of a run has it as its own metadata."""
    if not (metadata := contents.layout.get(_LAYOUT)):
        return contents
    if not target.name.isdigit():
        return contents.replace(metadata={**metadata, **contents.metadata}).with_layout(
            _LAYOUT, None
        )
    if _read(target) not in (None, metadata):
        contents = contents.leaving_out(["the run's metadata"], "the output's run has its own")
    return contents


def publish(contents: Contents, step: Location) -> None:
    """Give the run of a step that has been written this metadata, unless it has some."""
    if not (metadata := contents.layout.get(_LAYOUT)) or (step.parent / _FILE).span():
        return
    staging, text = stage(step.parent / _FILE), json.dumps({"custom_metadata": metadata}).encode()
    try:
        staging.claim()
        staging.prepare(None, is_folder=False)
        staging.keep_private([step])
        staging.begin(resuming=False)
        store, key = staging.output
        with store.create(key, len(text), WriteMode()) as sink:
            sink.write(text)
        staging.commit([key])
    finally:
        staging.release()


def _read(step: Location) -> dict[str, object] | None:
    with suppress(DamageError, FormatError, TypeError, ValueError):  # The steps open without it.
        if (step.parent / _FILE).span():
            document = read_object(step.parent / _FILE)
            return dict(document.get("custom_metadata") or document.get("custom") or {})
        if (step.parent / "metadata/metadata").span():  # Before 0.11.
            return read_object(step.parent / "metadata/metadata")
    return None
