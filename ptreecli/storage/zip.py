"""Zip archives in any store. Each member is a source of bytes that checks its own CRC-32."""

from __future__ import annotations

import functools
import io
import struct
import zipfile
import zlib
from contextlib import closing, suppress

from zlib_ng import zlib_ng

from ptreecli.errors import DamageError, FormatError, damaged, trailing
from ptreecli.storage.mounted import MountedStore
from ptreecli.storage.parallel import ask_each
from ptreecli.storage.spans import Joined, SpanFile
from ptreecli.storage.store import InMemory, Location, Reader, Span
from ptreecli.units import KiB

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # A signature, and the lengths of two fields.
_END_RECORD = struct.Struct("<4s6xH8xH")  # A signature, the member count, the comment's length.
_LOCAL_SIGNATURE, _END_SIGNATURE = b"PK\3\4", b"PK\5\6"
_LONGEST_COMMENT = 0xFFFF
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_DEFLATE_BEST_RATIO = 1032
_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(7)
_PIECE = 256 * KiB
_HEAD, _MOST_AT_ONCE = 2 * KiB, 32 * _PIECE
_UNREADABLE = (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, struct.error)


class Archive:
    """The directory of a zip that fills a span."""

    def __init__(self, span: Span) -> None:
        try:
            with SpanFile(span) as file, zipfile.ZipFile(file) as directory:
                entries, self.comment = directory.infolist(), directory.comment
                self.body = span.part(0, directory.start_dir)
                """All that comes before the directory."""
        except _UNREADABLE as error:
            if _END_SIGNATURE not in _tail(span)[: len(_END_SIGNATURE) - _END_RECORD.size]:
                raise _cut_short(span.source) from None
            raise _malformed(span.source, f"its directory is damaged ({error!s:.80})") from error
        _check_end(span, len(self.comment), len(entries))
        starts = sorted(entry.header_offset for entry in entries)
        ends = dict(zip(starts, [*starts[1:], self.body.length], strict=False))
        if len(ends) < len(entries) or not all(0 <= at < self.body.length for at in starts):
            raise _malformed(span.source, "its directory puts a member where none can be")
        rooms = {start: span.part(start, end - start) for start, end in ends.items()}
        self.members: dict[str, Member] = {}
        """By name. As in other readers, the last of several with one name counts."""
        for entry in entries:
            member = Member(entry, rooms[entry.header_offset])
            if member.name in self.members:
                # One of the two names may be damaged, and would hide a member.
                self.members[member.name].locate()
                member.locate()
            if entry.file_size or not member.name.endswith("/"):
                self.members[member.name] = member

    @property
    def slack(self) -> int:
        """The bytes between the last member and the directory."""
        last = max(self.members.values(), key=lambda member: member.room.offset, default=None)
        end = self.body.offset if last is None else sum(last.locate()[1:])
        return self.body.offset + self.body.length - end

    def fetch_heads(self, file: Location) -> None:
        """Get the start of every member now, those that lie close together in one request."""
        groups: list[list[Member]] = []
        for member in sorted(self.members.values(), key=lambda each: each.room.offset):
            last, start = groups[-1] if groups else [], member.room.offset
            if (
                last
                and last[-1].room.length <= _PIECE
                and start - last[0].room.offset < _MOST_AT_ONCE
            ):
                last.append(member)
            else:
                groups.append([member])

        def fetch(group: list[Member]) -> None:
            start, last = group[0].room.offset, group[-1].room
            data = Span(last.source, start, last.offset - start + min(last.length, _HEAD)).read()
            for member in group:
                member.head = data[
                    (at := member.room.offset - start) : at + min(member.room.length, _HEAD)
                ]

        ask_each(file, fetch, groups)

    def mount(self, file: Location) -> Location:
        """The archive, which is the whole of `file`, as a folder."""
        table = {name: member.span() for name, member in self.members.items()}
        return Location(MountedStore(file, table), "")


def looks_zipped(span: Span) -> bool:
    """Whether `span` starts or ends as a zip does."""
    head = span.part(0, min(span.length, len(_LOCAL_SIGNATURE))).read()
    return head == _LOCAL_SIGNATURE or _tail(span, 0).startswith(_END_SIGNATURE)


def _tail(span: Span, comment_length: int = _LONGEST_COMMENT) -> bytes:
    length = min(span.length, _END_RECORD.size + comment_length)
    return span.part(span.length - length, length).read()


def _check_end(span: Span, comment_length: int, entry_count: int) -> None:
    """zipfile minds neither trailing bytes, nor an entry whose length swallows the next ones."""
    signature, count, declared_length = _END_RECORD.unpack_from(_tail(span, comment_length))
    if signature != _END_SIGNATURE:
        tail = _tail(span)
        end = tail.rfind(_END_SIGNATURE) + _END_RECORD.size + comment_length
        raise trailing(span.source, len(tail) - end)
    if declared_length > comment_length:
        raise _cut_short(span.source)
    if count not in (entry_count & 0xFFFF, 0xFFFF):
        raise _malformed(span.source, f"its directory lists {entry_count} of {count} members")


def _cut_short(file: object) -> DamageError:
    return damaged(
        "truncated", "the file is cut short: it lacks the end of its zip directory", file
    )


def _malformed(file: object, reason: str) -> DamageError:
    return damaged("bad-metadata", f"the zip archive cannot be read: {reason}", file)


class Member:
    """One file of an archive. Its CRC is summed as its bytes go by in order, whoever reads them,
    so that checking it seldom takes a second pass."""

    def __init__(self, entry: zipfile.ZipInfo, room: Span) -> None:
        self.name, self._entry, self.room = entry.filename, entry, room
        self.is_compressed = entry.compress_type != zipfile.ZIP_STORED
        self.crc: int | None = entry.CRC
        """None if its writer is known to have computed none."""
        # A length and the CRC of that much. Any thread's pair is right, so there is no lock.
        self._summed = 0, 0
        self.head = b""
        """The first bytes of its room, if they are at hand."""

    def __str__(self) -> str:
        return str(self.room.source)

    def fingerprint(self) -> object:
        return self.room

    def size(self) -> int:
        return self._entry.file_size

    def span(self) -> Span:
        return Span(self, 0, self.size())

    def open(self) -> Reader:
        return _Inflater(self) if self.is_compressed else _CrcReader(self)

    def read_once(self, offset: int, buffer: memoryview) -> None:
        known = self.head[self.locate().offset - self.room.offset :]
        if self.is_compressed:
            with suppress(zlib.error):  # Reading it in earnest says what is wrong.
                known, packed = b"", known
                known = zlib.decompressobj(-15).decompress(packed, _HEAD)
        if offset + len(buffer) <= len(known):
            buffer[:] = known[offset : offset + len(buffer)]
            self.add_to_sum(offset, buffer)
        elif self.is_compressed:
            with closing(self.open()) as reader:
                reader.read_into(offset, buffer)
        else:
            buffer[:] = self.locate().part(offset, len(buffer)).read()
            self.add_to_sum(offset, buffer)

    def read(self, limit: int) -> bytes:
        """All of it, checked."""
        if self.size() > limit:
            message = f"{self.name!r} has {self.size():,} bytes, past ptree's limit of {limit:,}"
            raise FormatError(message, file=self)
        self.locate()
        return self.span().read()

    def locate(self) -> Span:
        """Where its stored bytes lie, which only its own header tells."""
        return self._stored

    @functools.cached_property
    def _stored(self) -> Span:
        entry, room = self._entry, self.room
        name = entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_NAME else "cp437")
        wanted = min(room.length, _LOCAL_HEADER.size + len(name))
        head = self.head[:wanted] if len(self.head) >= wanted else room.part(0, wanted).read()
        signature, *lengths = _LOCAL_HEADER.unpack_from(head.ljust(_LOCAL_HEADER.size))
        if (signature, head[_LOCAL_HEADER.size :]) != (_LOCAL_SIGNATURE, name):
            raise self.damage("bad-metadata", "is not where the directory says")
        if entry.flag_bits & _ENCRYPTED or entry.compress_type not in (0, zipfile.ZIP_DEFLATED):
            message = f"{self.name!r} is encrypted, or compressed with something other than deflate"
            raise FormatError(message, file=self, hint="Unpack the archive, and zip it again.")
        start, length = _LOCAL_HEADER.size + sum(lengths), entry.compress_size
        least, most = (0, length * _DEFLATE_BEST_RATIO) if self.is_compressed else (length, length)
        if start + length > room.length or not least <= self.size() <= most:
            raise self.damage("bad-metadata", "is not of the size that the directory says")
        return room.part(start, length)

    @functools.cached_property
    def as_gzip(self) -> Span:
        """A compressed member, framed so that a gzip decoder inflates and checks it."""
        trailer = struct.pack("<II", self._entry.CRC, self.size() & 0xFFFFFFFF)
        header, trailer_span = (InMemory(each, self).span() for each in (_GZIP_HEADER, trailer))
        return Joined((header, self.locate(), trailer_span)).span()

    def add_to_sum(self, offset: int, data: memoryview) -> None:
        """Take note of bytes that were read, and raise if they complete a wrong CRC."""
        length, crc = self._summed
        if self.crc is not None and offset <= length < offset + len(data):
            # zlib's own crc32 is five times slower, and slower than a disk.
            summed = offset + len(data), zlib_ng.crc32(data[length - offset :], crc)
            if summed[0] == self.size() and summed[1] != self.crc:
                raise self.damage("checksum", "fails its checksum")
            self._summed = max(summed, self._summed)

    def verify(self) -> None:
        """Read whatever the CRC has not seen yet."""
        self.locate()
        if self.crc is None or self._summed[0] == self.size():
            return
        with closing(self.open()) as reader:
            buffer = memoryview(bytearray(min(_PIECE, self.size())))
            while (offset := self._summed[0]) < self.size():
                reader.read_into(offset, buffer[: self.size() - offset])

    def damage(self, code: str, message: str) -> DamageError:
        error = damaged(code, f"the zip member {self.name!r} {message}", self)
        error.chunk = self.name
        return error


class _CrcReader:
    def __init__(self, member: Member) -> None:
        self._member, self._stored = member, member.locate()
        self._reader = self._stored.source.open()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._reader.read_into(self._stored.part(offset, len(buffer)).offset, buffer)
        self._member.add_to_sum(offset, buffer)

    def close(self) -> None:
        self._reader.close()


class _Inflater:
    """Reads a compressed member. To go back, it starts again."""

    def __init__(self, member: Member) -> None:
        import gzip

        self._member, self._file = member, io.BufferedReader(SpanFile(member.as_gzip), _PIECE)
        self._stream = gzip.GzipFile(fileobj=self._file)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        try:
            self._stream.seek(offset)
            count = self._stream.readinto(buffer)
        except (OSError, EOFError, zlib.error) as error:
            raise self._member.damage("undecodable", f"cannot be inflated ({error})") from error
        if count < len(buffer):
            raise self._member.damage("truncated", "is cut short")
        self._member.add_to_sum(offset, buffer)

    def close(self) -> None:
        self._file.close()
