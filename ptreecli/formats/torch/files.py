"""The two layouts that `torch.save` has written: a zip archive, and pickles followed by data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ptreecli.errors import damaged, trailing, truncated
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.common.unsupported import unsupported
from ptreecli.formats.pickles.machine import MAX_PICKLE_BYTES, PickleFile, unpickle
from ptreecli.formats.pickles.objects import Call
from ptreecli.formats.torch.signs import TORCH_MAGIC
from ptreecli.formats.torch.tensors import Storage, Tensors
from ptreecli.limits import check_limit
from ptreecli.storage.parallel import ask_each
from ptreecli.storage.store import Location, Span
from ptreecli.storage.zip import Archive, Member

_VERSION = 1001
_COUNT_BYTES = 8


class Saved(NamedTuple):
    """One file: what `unpickle` gave, its tensors, and the members that no tensor has used yet."""

    value: Any
    tensors: Tensors
    unread: Mapping[str, Member] = {}


def load_zipped(file: Location, archive: Archive) -> Saved:
    top = next((n for n in archive.members if n.partition("/")[2] == "data.pkl"), "")
    top = top.removesuffix("data.pkl")
    members = {name.removeprefix(top): member for name, member in archive.members.items()}
    if not top:
        raise damaged("bad-metadata", "the archive lacks its pickle, data.pkl", file)
    if "constants.pkl" in members:
        raise unsupported("TorchScript", file)
    for member in members.values():
        if not member.is_compressed:
            member.crc = member.crc or None  # As after `set_crc32_options(False)`.
    unread = dict(members)

    def find(storage: Storage) -> Span:
        member = members.get(f"data/{storage.key}")
        if member is None:
            raise damaged("missing-array", f"the archive lacks storage {storage.key!r:.40}", file)
        if member.size() != storage.nbytes:
            raise member.damage("bad-metadata", "is not of the size that the pickle says")
        if storage.nbytes:
            unread.pop(f"data/{storage.key}", None)
        return member.span()

    if "byteorder" not in members:  # Old files lack it, but its name may also be damaged.
        for name, member in members.items():
            if not name.startswith("data/"):
                member.locate()
    order = members["byteorder"].read(16) if "byteorder" in members else b"little"
    check_limit("the size of the pickle", members["data.pkl"].size(), MAX_PICKLE_BYTES, file)
    members["data.pkl"].verify()
    return _load(file, members["data.pkl"].span(), order, find)._replace(unread=unread)


def load_unzipped(folder: Probe) -> Saved:
    """The folder that unpacking the archive gives."""
    top = folder.location
    if folder.holds("constants.pkl"):
        raise unsupported("TorchScript", top)

    def find(storage: Storage) -> Span:
        span = (file := top / "data" / storage.key).require()
        span.part(0, storage.nbytes)  # Raises if the file is too short.
        if span.length > storage.nbytes:
            raise trailing(file, span.length - storage.nbytes)
        return span

    pickle, marker = (top / "data.pkl").require(), (top / "byteorder").span()
    check_limit("the size of the pickle", pickle.length, MAX_PICKLE_BYTES, top)
    order = marker.part(0, min(marker.length, 16)).read() if marker else b"little"
    return _load(top, pickle, order, find)


def _load(file: Location, pickle: Span, order: bytes, find: Callable[[Storage], Span]) -> Saved:
    with PickleFile(pickle) as stream, parsing(file, "pickle"):
        if order not in (b"little", b"big"):
            raise ValueError(f"the byte order is {order!r}")
        value = unpickle(stream, file.size() or pickle.length).value  # A folder has no size.
        return Saved(value, Tensors(file, find, order == b"big"))


def load_legacy(file: Location) -> Saved:
    """The data is little-endian, whatever the machine that wrote it."""
    span = file.require()
    with PickleFile(span.part(0, min(span.length, MAX_PICKLE_BYTES))) as stream:
        with parsing(file, "pickle"):
            try:
                magic, version, _, content, keys = (unpickle(stream, span.length) for _ in range(5))
            except ValueError:
                if stream.tell() == span.length:
                    raise truncated(file, span.length, span.length + 1) from None
                raise
            if [magic.value, version.value] != [TORCH_MAGIC, _VERSION]:
                raise ValueError("it has the wrong magic number or version")
            storages = _in_order(content.references, keys.value)
        end = stream.tell()
    spans = {}
    for storage in storages:
        spans[storage.key] = Span(span.source, span.offset + end + _COUNT_BYTES, storage.nbytes)
        end += _COUNT_BYTES + storage.nbytes
    if end != span.length:
        raise (
            truncated(file, span.length, end)
            if end > span.length
            else trailing(file, span.length - end)
        )

    def check_count(storage: Storage) -> None:
        count = Span(span.source, spans[storage.key].offset - _COUNT_BYTES, _COUNT_BYTES).read()
        if int.from_bytes(count, "little") != storage.length:
            raise damaged("bad-metadata", "a storage is not of the size that the pickle says", file)

    ask_each(file, check_count, storages)
    return Saved(content.value, Tensors(file, lambda storage: spans[storage.key], False))


def _in_order(references: list[Call], keys: Any) -> list[Storage]:
    storages: dict[str, Storage] = {}
    for reference in references:
        if reference.arguments[:1] != ("module",):
            storage = Storage.of(reference)
            if storages.setdefault(storage.key, storage)[:4] != storage[:4]:
                raise ValueError("one storage has two sizes or types")
    if not all(isinstance(key, str) for key in keys) or sorted(keys) != sorted(storages):
        raise ValueError("its list of storages does not match its tensors")
    return [storages[key] for key in keys]
