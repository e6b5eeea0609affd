"""Encodes a tree as the pickle of `torch.save`, with only what `weights_only=True` allows."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from ptreecli.arrays.windows import c_strides
from ptreecli.errors import UsageError
from ptreecli.formats.torch.nesting import StateDict
from ptreecli.formats.torch.tensors import FLOAT4_PAIRS, STORAGES
from ptreecli.lazy.leaf import ArrayLeaf

_STORAGE_CLASSES = {dtype: name for name, (dtype, _) in reversed(STORAGES.items())}
_NEWER_DTYPES = (
    *("uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
_FLOAT4 = "float4_e2m1fn"
_FIRST_PLACE = 8  # In the memo. Those before it are for `_plain` to use again and again.


def check_array(leaf: ArrayLeaf) -> None:
    if leaf.element.name not in (*_STORAGE_CLASSES, *_NEWER_DTYPES, _FLOAT4):
        hint = "Cast it with `cast` PATTERN=DTYPE, leave it out with `drop`, or write zarr."
        raise UsageError(f"PyTorch cannot hold {leaf.element}", hint=hint)
    if leaf.element.name == _FLOAT4 and (leaf.shape or (1,))[-1] % 2:
        message = f"PyTorch pairs {leaf.element} along the last axis, and {leaf.signature} is odd"
        raise UsageError(message, hint="Write zarr instead.")


def pickled(value: Any, key_of: Callable[[ArrayLeaf], str]) -> bytes:
    """`key_of` names the storage of each array."""
    return b"".join([pickle.PROTO, b"\2", *_Pickler(key_of).encode(value), pickle.STOP])


class _Pickler:
    """Python's own pickler would import PyTorch, to check each class that it names."""

    def __init__(self, key_of: Callable[[ArrayLeaf], str]) -> None:
        self._key_of = key_of
        self._places: dict[str, bytes] = {}  # Of names in the memo.

    def encode(self, value: Any) -> Iterator[bytes]:
        if isinstance(value, ArrayLeaf):
            yield self._tensor(value)
        elif isinstance(value, dict):
            versions = value.versions if isinstance(value, StateDict) else {}
            yield (self._ordered_dict() if versions else pickle.EMPTY_DICT) + pickle.MARK
            for each in itertools.chain.from_iterable(value.items()):
                yield from self.encode(each)
            yield pickle.SETITEMS
            if versions:
                yield from self.encode({"_metadata": versions})
                yield pickle.BUILD
        elif isinstance(value, list | tuple):
            is_list = isinstance(value, list)
            yield pickle.EMPTY_LIST * is_list + pickle.MARK
            for each in value:
                yield from self.encode(each)
            yield pickle.APPENDS if is_list else pickle.TUPLE
        elif isinstance(value, bytes):  # For empty bytes, Python uses a call that is not allowed.
            yield self._name("_codecs.encode") + _plain((value.decode("latin-1"), "latin1"))
            yield pickle.REDUCE
        else:
            yield _plain(value)

    def _tensor(self, leaf: ArrayLeaf) -> bytes:
        dtype, shape = leaf.element.name, leaf.shape
        if dtype == _FLOAT4:
            dtype, shape = FLOAT4_PAIRS, (*shape[:-1], shape[-1] // 2)
        # The newer dtypes have no class of storage, so they are views of bytes.
        if dtype in _STORAGE_CLASSES:
            version, storage, length = 2, f"torch.{_STORAGE_CLASSES[dtype]}Storage", leaf.size
        else:
            version, storage = 3, "torch.storage.UntypedStorage"
            length = leaf.size * leaf.element.bits // 8
        where = map(_plain, (self._key_of(leaf), "cpu", length))
        strides = c_strides(tuple([max(extent, 1) for extent in shape]))
        arguments = _tuple(
            _tuple(_plain("storage"), self._name(storage), *where) + pickle.BINPERSID,
            *map(_plain, (0, shape, strides, False)),
            self._ordered_dict(),
            self._name(f"torch.{dtype}") if version == 3 else b"",
        )
        return self._name(f"torch._utils._rebuild_tensor_v{version}") + arguments + pickle.REDUCE

    def _ordered_dict(self) -> bytes:
        return self._name("collections.OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE

    def _name(self, name: str) -> bytes:
        if name in self._places:
            return pickle.BINGET + self._places[name]
        self._places[name] = bytes([_FIRST_PLACE + len(self._places)])
        line = "{0}\n{2}\n".format(*name.rpartition(".")).encode()
        return pickle.GLOBAL + line + pickle.BINPUT + self._places[name]


def _plain(value: Any) -> bytes:
    return pickle.dumps(value, 2)[2:-1]


def _tuple(*members: bytes) -> bytes:
    return b"".join([pickle.MARK, *members, pickle.TUPLE])
