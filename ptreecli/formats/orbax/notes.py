"""What Orbax's side files say about arrays: PRNG key types and shardings."""

from __future__ import annotations

import base64

from ptreecli.errors import DamageError
from ptreecli.findings import Finding
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import parsing, read_object
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.orbax import files
from ptreecli.formats.orbax.shardings import sharding_text
from ptreecli.storage.parallel import ask_each


def read_key_types(checkpoint: Checkpoint, probe: Probe) -> tuple[dict[str, str], set[str]]:
    """Each PRNG key's generator, by its name; and the arrays known to be keys or not."""
    known: set[str] = set()
    key_types: dict[str, str] = {}
    if files.ARRAY_METADATA in probe.folders:
        folder = probe.location / files.ARRAY_METADATA
        # Every process records every key, but a partial save adds files with other arrays.
        names = [name for name in folder.entries() or () if name.startswith("process_")]
        with checkpoint.noting_faults(), parsing(folder):
            for document in ask_each(folder, lambda name: read_object(folder / name), names):
                for entry in document["array_metadatas"]:
                    array = entry["array_metadata"]
                    known.add(array["param_name"])
                    if kind := (array.get("ext_metadata") or {}).get("random_key_impl"):
                        key_types[array["param_name"]] = str(kind)
    return key_types, known


def read_shardings(checkpoint: Checkpoint, probe: Probe) -> dict[str, str]:
    """Each `jax.Array`'s record, by its name."""
    if not probe.holds(files.SHARDINGS):
        return {}
    file = probe.location / files.SHARDINGS
    try:
        with parsing(file):
            records = {_decoded(name): text for name, text in read_object(file).items()}
            for text in set(records.values()):
                sharding_text(text, 0)
    except DamageError as error:
        checkpoint.findings.append(Finding.of(error))  # The data reads right without it.
        return {}
    return records


def _decoded(name: str) -> str:
    try:
        return base64.urlsafe_b64decode(name).decode()
    except ValueError:
        return name  # Early versions stored the name itself.
