"""Writes one array as a `.npy` file."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from ptreecli.errors import PtreeWarning
from ptreecli.formats.checkpoint import Extras
from ptreecli.formats.leaf import ArrayLeaf
from ptreecli.formats.plain_bytes import file_steps
from ptreecli.formats.writer import Session, WriteOptions, Writer
from ptreecli.storage.store import Location
from ptreecli.tree.paths import ROOT


def npy_header(leaf: ArrayLeaf) -> bytes:
    """Version 1. The format has no names for the ml_dtypes types, which become raw bytes."""
    code = leaf.dtype.str if leaf.element.in_numpy else f"|V{leaf.element.size}"
    text = repr({"descr": code, "fortran_order": False, "shape": leaf.shape}).encode()
    text += b" " * (-(len(text) + 11) % 64) + b"\n"
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text


class NpyWriter(Writer):
    is_folder = False
    takes = frozenset()

    def __init__(self, tree: ArrayLeaf, extras: Extras, options: WriteOptions) -> None:
        if not tree.element.in_numpy:
            view = f"np.load(file).view(ml_dtypes.{tree.element})"
            message = f"npy has no name for {tree.element}: read the file with {view}"
            warnings.warn(message, PtreeWarning, stacklevel=1)
        steps = file_steps("", npy_header(tree), [(ROOT, tree)], options, packed=False)
        self.steps = [(Session(), step) for step in steps]

    def finish(self, output: Location, results: Sequence[Any]) -> None:
        pass
