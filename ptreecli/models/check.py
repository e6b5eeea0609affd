"""What a loader would find wrong with a model folder. `validate` asks this of what is stored, and
a job of what it is about to write."""

from __future__ import annotations

from collections.abc import Iterator

from ptreecli.findings import Finding
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import CONFIG, config_if_sound
from ptreecli.formats.folder.layout import Model, models_in
from ptreecli.formats.folder.names import MODEL, split_variant
from ptreecli.lazy.leaf import by_name
from ptreecli.models.consistency import contradictions, is_foreign


def is_for_transformers(model: Model) -> bool:
    """Other weights beside a config, such as `consolidated`, are for another loader."""
    return split_variant(model.name)[0] == MODEL


def findings(contents: Contents, is_folder: bool = True) -> Iterator[Finding]:
    """Each names its file by its key in the folder. Outside a model folder, a config may lie beside
    weights of quite other names, until they are converted back."""
    for model in filter(is_for_transformers, models_in(contents)):
        config = config_if_sound(contents, key := model.key(CONFIG))
        arrays = by_name(model.tree) if config else {}
        if config and (is_folder or not is_foreign(config, arrays)):
            for message in contradictions(config, arrays):
                hint = "Loaders fill in random weights, or fail. Correct it with `config`."
                yield Finding("warning", "stale-config", message, key, hint=hint)
