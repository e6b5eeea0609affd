"""The steps that write arrays as the members of an uncompressed zip archive."""

from __future__ import annotations

import itertools
import struct
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple, cast

from zlib_ng import zlib_ng

from ptreecli.engine.steps import Advance, Part, Step
from ptreecli.engine.tasks import TASK_BYTES
from ptreecli.formats.common.plain_bytes import STEP_BYTES, slabs_of, stored_size, write_part
from ptreecli.formats.writer import WriteOptions
from ptreecli.lazy.scratch import Scratch
from ptreecli.storage.destination import Destination
from ptreecli.storage.store import Sink

_FRAMING_BYTES = 192  # At most, for a member in the directory, or for the end of the archive.
_CRC_FOLLOWS = 8
_PADDING = struct.Struct("<2sH")  # An extra field, as PyTorch pads with: a tag and a length.


class ZipEntry(NamedTuple):
    """A member that holds `head`, and then an array. If `packed`, narrow elements share bytes."""

    name: str
    head: bytes = b""
    part: Part | None = None
    packed: bool = False

    @property
    def size(self) -> int:
        return len(self.head) + (stored_size(self.part, self.packed) if self.part else 0)


class _Piece(NamedTuple):
    """The entry with this `number`, or a slab of it. The first has the headers before it, and the
    last has the CRC after it."""

    number: int
    part: Part | None
    offset: int  # In the file.
    is_first: bool = True
    is_last: bool = True


class WriteZip(Step):
    """One pass from start to end, which suits a bucket too. Each CRC follows its data.

    Members start at multiples of `alignment`. `tail` goes between the last and the directory.
    """

    def __init__(
        self,
        file: str,
        entries: Sequence[ZipEntry],
        *,
        alignment: int = 1,
        tail: bytes = b"",
        comment: bytes = b"",
    ) -> None:
        self.file, self.entries, self._tail, self._comment = file, entries, tail, comment
        self.parts = [entry.part for entry in entries if entry.part]
        self._members, self._end = list[tuple[zipfile.ZipInfo, bytes]](), 0
        for entry in entries:
            info, size = zipfile.ZipInfo(entry.name), entry.size
            info.external_attr, info.flag_bits = 0o100644 << 16, _CRC_FOLLOWS
            info.header_offset, is_large = self._end, size > zipfile.ZIP64_LIMIT
            if alignment > 1:
                gap = -(self._end + len(info.FileHeader(is_large)) + _PADDING.size) % alignment
                info.extra = _PADDING.pack(b"FB", gap) + bytes(gap)
            self._members.append((info, header := info.FileHeader(is_large)))
            info.file_size = info.compress_size = size
            self._end += len(header) + size + len(_descriptor(0, size))
        self._stretches: list[_Stretch] = []

    @property
    def writes(self) -> int:
        directory = sum(len(entry.name.encode()) + _FRAMING_BYTES for entry in self.entries)
        return self._end + len(self._tail) + directory + _FRAMING_BYTES

    def fingerprint(self) -> object:
        return self.file, [entry[:2] for entry in self.entries], self._tail

    def run(self, output: Destination, scratch: Scratch, advance: Advance) -> None:
        with (output / self.file).create(self.writes) as sink:
            whole = [_Piece(number, entry.part, 0) for number, entry in enumerate(self.entries)]
            self._write_end(sink, [self.write(sink, each, scratch, advance) for each in whole])
            scratch.settle()  # In a bucket, closing the file publishes it.

    def steps(self, options: WriteOptions) -> Sequence[Step]:
        """Itself, or steps that write the same bytes side by side. Those need `finish`."""
        if not options.can_patch or self._end <= STEP_BYTES:
            return [self]
        runs: list[list[_Piece]] = []
        for piece in self._pieces():
            start = runs[-1][0] if runs else piece._replace(is_last=False)
            size = self.entries[piece.number].size
            is_near = piece.offset + size - start.offset <= TASK_BYTES
            if not (start.is_first and start.is_last and is_near):
                runs.append([])
            runs[-1].append(piece)
        ends = [run[0].offset for run in runs[1:]] + [self.writes]
        self._stretches = [_Stretch(self, *each) for each in zip(runs, ends, strict=True)]
        return self._stretches

    def finish(self, output: Destination, results: Iterator[Any]) -> None:
        """Take the results of `steps`, and join the CRCs of each member's pieces."""
        if not self._stretches:
            next(results)
            return
        crcs = [0] * len(self.entries)
        for stretch in self._stretches:
            for piece, crc in zip(stretch.pieces, next(results), strict=True):
                number, size = piece.number, piece.part.size if piece.part else 0
                crcs[number] = zlib_ng.crc32_combine(crcs[number], crc, size)
                if piece.is_last and not piece.is_first:
                    with (output / self.file).patch(piece.offset + size) as sink:
                        sink.write(_descriptor(crcs[number], self.entries[number].size))
        with (output / self.file).patch(self._end) as sink:
            self._write_end(sink, crcs)

    def write(self, sink: Sink, piece: _Piece, scratch: Scratch, advance: Advance) -> int:
        """Returns the piece's CRC. Not through `ZipFile.open`, whose own is slower than a disk."""
        entry, stream = self.entries[piece.number], _Summing(sink)
        if piece.is_first:
            sink.write(self._members[piece.number][1])
            stream.write(entry.head)
        if piece.part:
            write_part(stream, piece.part, entry.packed, scratch, advance)
        if piece.is_first and piece.is_last:
            sink.write(_descriptor(stream.crc, entry.size))
        return stream.crc

    def _pieces(self) -> Iterator[_Piece]:
        for number, (info, header) in enumerate(self._members):
            entry = self.entries[number]
            parts = [*slabs_of(entry.part)] if entry.part and entry.part.size else [entry.part]
            yield _Piece(number, parts[0], info.header_offset, True, len(parts) == 1)
            offset = info.header_offset + len(header) + len(entry.head)
            for before, part in itertools.pairwise(filter(None, parts)):
                yield _Piece(number, part, offset := offset + before.size, False, part is parts[-1])

    def _write_end(self, sink: Sink, crcs: Sequence[int]) -> None:
        sink.write(self._tail)
        stream = _Summing(sink, self._end + len(self._tail))
        with zipfile.ZipFile(cast(IO[bytes], stream), "w") as archive:
            for (info, _), crc in zip(self._members, crcs, strict=True):
                info.CRC = crc
                archive.filelist.append(info)
            archive.comment = self._comment


class _Stretch(Step):
    """Pieces that follow one another in an archive, up to the offset `end`."""

    def __init__(self, archive: WriteZip, pieces: Sequence[_Piece], end: int) -> None:
        self._archive, self.pieces, self._end = archive, pieces, end
        self.parts = [piece.part for piece in pieces if piece.part]

    @property
    def writes(self) -> int:
        return self._end - self.pieces[0].offset

    def fingerprint(self) -> object:
        entries = [self._archive.entries[piece.number][:2] for piece in self.pieces]
        return self._archive.file, self.pieces[0].offset, entries

    def run(self, output: Destination, scratch: Scratch, advance: Advance) -> list[int]:
        with (output / self._archive.file).patch(self.pieces[0].offset) as sink:
            return [self._archive.write(sink, piece, scratch, advance) for piece in self.pieces]


def _descriptor(crc: int, size: int) -> bytes:
    layout = "<4sIQQ" if size > zipfile.ZIP64_LIMIT else "<4sIII"
    return struct.pack(layout, b"PK\7\b", crc, size, size)


class _Summing:
    """A sink, as much like a file as zipfile needs, with a running CRC."""

    def __init__(self, sink: Sink, position: int = 0) -> None:
        self._sink, self._position, self.crc = sink, position, 0

    def write(self, data: bytes | memoryview) -> int:
        self.crc = zlib_ng.crc32(data, self.crc)
        self._sink.write(data)
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        pass
