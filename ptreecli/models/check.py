"""What a loader would find wrong with a model folder. `validate` asks this of what is stored, and
a job of what it is about to write."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from ptreecli.errors import DamageError, FormatError
from ptreecli.findings import Finding
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import CONFIG, read_config
from ptreecli.formats.folder.layout import models_in
from ptreecli.models.consistency import by_name, contradictions


def findings(contents: Contents) -> Iterator[Finding]:
    """Each names its file by its key in the folder."""
    for model in models_in(contents):
        key, config = model.key(CONFIG), None
        with suppress(DamageError, FormatError):  # That is reported with the other files.
            config = read_config(contents, key)
        for message in contradictions(config, by_name(model.tree)) if config else ():
            hint = "Loaders fill in random weights, or fail. Correct it with `config`."
            yield Finding("warning", "stale-config", message, key, hint=hint)
