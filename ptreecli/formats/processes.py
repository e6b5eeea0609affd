"""The values that each process of a job has for itself, such as the state of its generator.

The tree has those of process 0, so whatever reads a checkpoint alone gets these. Beside it lies a
companion `_PROCESS_N.json` for each process: `count`, the `paths` at which the processes differed,
and the manifest of a list with this one's values there, whose arrays are inline, in base64.
"""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from ptreecli.arrays.deferred import np
from ptreecli.arrays.dtypes import BY_NAME
from ptreecli.errors import damaged
from ptreecli.formats.common import manifest
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.contents import Contents
from ptreecli.lazy.codecs import crc32c
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import as_leaf
from ptreecli.tree.paths import Path

HOME = "processes"
_NAME = re.compile(r"_PROCESS_[0-9]+\.json")


def file_name(rank: int) -> str:
    return f"_PROCESS_{rank}.json"


def is_file(key: str) -> bool:
    return bool(_NAME.fullmatch(key))


def pack(values: Mapping[Path, Any], count: int) -> bytes:
    contents = Contents(list(values.values()))
    arrays = dict(contents.arrays)
    document = manifest.describe(
        contents, lambda path: {"data": base64.b64encode(arrays[path].read().tobytes()).decode()}
    )
    document |= {"count": count, "paths": [path.keys for path in values]}
    return json.dumps(document | {"checksum": _checksum(document)}).encode()


def unpack(data: bytes, file: object) -> tuple[dict[Path, Any], int]:
    """A process's values, and how many processes there were."""

    def array(_: Path, entry: manifest.Entry) -> ArrayLeaf:
        elements = np.frombuffer(base64.b64decode(entry["data"]), BY_NAME[entry["dtype"]].numpy)
        if math.prod(entry["shape"]) != elements.size:
            raise ValueError("an array is not of its shape")
        return as_leaf(elements.reshape(entry["shape"]))

    with parsing(file):
        document = json.loads(data)
        if document.pop("checksum") != _checksum(document):
            raise damaged("checksum", "the values of a process fail their checksum", file)
        paths = [Path(*keys) for keys in document["paths"]]
        values = manifest.recover(document, file, array).tree
        return dict(zip(paths, values, strict=True)), int(document["count"])


def _checksum(document: Any) -> int:
    return crc32c(json.dumps(document).encode())
