"""What the writers of model folders share."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from ptreecli.formats.folder.config import HOME
from ptreecli.formats.folder.layout import Files, packed_size
from ptreecli.formats.writer import Writer
from ptreecli.storage.destination import Destination


class ModelWriter(Writer):
    home = HOME

    def __init__(self) -> None:
        self.steps, self._indexes = [], dict[str, bytes]()

    def add_index(self, files: Files, metadata: Mapping[str, Any]) -> None:
        """If there are several shards."""
        if files.index_file is None:
            return
        shards = files.shards
        total = sum(packed_size(leaf) for each in shards.values() for _, leaf in each.values())
        weight_map = {name: posixpath.basename(key) for key in shards for name in shards[key]}
        index = {"metadata": {"total_size": total, **metadata}, "weight_map": weight_map}
        self._indexes[files.index_file] = json.dumps(index, indent=2).encode()

    def finish(self, output: Destination, results: Sequence[Any]) -> None:
        for key, text in self._indexes.items():
            (output / key).write(text)
