"""The step that writes arrays as the members of an uncompressed zip archive."""

from __future__ import annotations

import struct
import zipfile
from collections.abc import Sequence
from typing import IO, NamedTuple, cast

from zlib_ng import zlib_ng

from ptreecli.engine.steps import Advance, Part, Step
from ptreecli.formats.common.plain_bytes import stored_size, write_part
from ptreecli.lazy.scratch import Scratch
from ptreecli.storage.destination import Destination
from ptreecli.storage.store import Sink

_FRAMING_BYTES = 512  # At most, for a member's headers, or for the end of the archive.
_CRC_FOLLOWS = 8
_PADDING = struct.Struct("<2sH")  # An extra field, as PyTorch pads with: a tag and a length.


class Entry(NamedTuple):
    """A member that holds `head`, and then an array. If `packed`, narrow elements share bytes."""

    name: str
    head: bytes = b""
    part: Part | None = None
    packed: bool = False

    @property
    def size(self) -> int:
        return len(self.head) + (stored_size(self.part, self.packed) if self.part else 0)


class WriteZip(Step):
    """One pass from start to end, which suits a bucket too. Each CRC follows its data.

    Members start at multiples of `alignment`. `tail` goes between the last and the directory.
    """

    def __init__(
        self,
        file: str,
        entries: Sequence[Entry],
        *,
        alignment: int = 1,
        tail: bytes = b"",
        comment: bytes = b"",
    ) -> None:
        self._file, self._entries, self._alignment = file, entries, alignment
        self._tail, self._comment = tail, comment
        self.parts = [entry.part for entry in entries if entry.part]

    @property
    def writes(self) -> int:
        members = sum(2 * len(e.name.encode()) + _FRAMING_BYTES + e.size for e in self._entries)
        return members + len(self._tail) + _FRAMING_BYTES

    def fingerprint(self) -> object:
        return self._file, [entry[:2] for entry in self._entries], self._tail

    def run(self, output: Destination, scratch: Scratch, advance: Advance) -> None:
        with (output / self._file).create(self.writes) as sink:
            stream = _Stream(sink)
            with zipfile.ZipFile(cast(IO[bytes], stream), "w") as archive:
                for entry in self._entries:
                    archive.filelist.append(self._write(entry, stream, scratch, advance))
                stream.write(self._tail)
                archive.start_dir, archive.comment = stream.tell(), self._comment
            scratch.settle()  # In a bucket, closing the file publishes it.

    def _write(
        self, entry: Entry, stream: _Stream, scratch: Scratch, advance: Advance
    ) -> zipfile.ZipInfo:
        """Not through `ZipFile.open`, whose CRC takes longer than the disk."""
        info, is_large = zipfile.ZipInfo(entry.name), entry.size > zipfile.ZIP64_LIMIT
        info.external_attr, info.flag_bits = 0o100644 << 16, _CRC_FOLLOWS
        info.header_offset = stream.tell()
        if self._alignment > 1:
            start = stream.tell() + len(info.FileHeader(is_large)) + _PADDING.size
            gap = -start % self._alignment
            info.extra = _PADDING.pack(b"FB", gap) + bytes(gap)
        stream.write(info.FileHeader(is_large))
        stream.crc = 0
        stream.write(entry.head)
        if entry.part:
            write_part(stream, entry.part, entry.packed, scratch, advance)
        info.CRC, info.file_size, info.compress_size = stream.crc, entry.size, entry.size
        descriptor = "<4sIQQ" if is_large else "<4sIII"
        stream.write(struct.pack(descriptor, b"PK\7\b", info.CRC, entry.size, entry.size))
        return info


class _Stream:
    """A sink, as much like a file as zipfile needs, with a running CRC."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._position, self.crc = sink, 0, 0

    def write(self, data: bytes | memoryview) -> int:
        self.crc = zlib_ng.crc32(data, self.crc)
        self._sink.write(data)
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        pass
