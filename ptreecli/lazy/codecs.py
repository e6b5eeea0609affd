"""Decoding stored chunks as streams, so that a chunk of any size needs little memory."""

from __future__ import annotations

import io
import json
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ptreecli import kernels
from ptreecli.errors import FETCH_AGAIN, DamageError, PtreeError
from ptreecli.limits import MAX_WHOLE_CHUNK_BYTES, MAX_ZSTD_WINDOW, check_limit
from ptreecli.storage.store import Reader, Span, scatter
from ptreecli.units import KiB, MiB

CHECKSUM_BYTES = 4
_READ_SIZE = 256 * KiB
_ZSTD_BEST_RATIO = 32 * KiB  # A block of 128 KiB takes at least 4 bytes.
USUAL_STREAM = 4 * MiB  # A zstd window and its buffers.
WORTH_A_LOOK = 16 * MiB  # A smaller chunk cannot need much more, whatever its header says.
_LONGEST_ZSTD_HEADER = 18

_STREAMED = frozenset({"zstd", "gzip", "bz2"})

_CHECKSUMS = frozenset({"crc32", "crc32c", "adler32", "fletcher32", "jenkins_lookup3"})
_SELF_CHECKING = _CHECKSUMS | {"gzip", "bz2", "zlib"}

# numcodecs also has codecs that unpickle, so only these are ever asked for.
KNOWN_CODECS = (
    _STREAMED
    | _CHECKSUMS
    | {
        *("zlib", "lzma", "blosc", "lz4"),
        *("shuffle", "delta", "bitround", "quantize", "fixedscaleoffset", "astype", "packbits"),
    }
)


class Codec(NamedTuple):
    """A numcodecs id and its settings as JSON text, or a format's own codec with its `undo`."""

    name: str
    settings: str = "{}"
    undo: Callable[[bytes], bytes] | None = None


CHECKED_ZSTD = Codec("zstd", '{"checksum":true}')


class Encoding(NamedTuple):
    """The codecs in the order they were applied, and whether a CRC-32C of the result follows."""

    codecs: tuple[Codec, ...] = ()
    checksum: bool = False

    @property
    def streams(self) -> bool:
        return all(codec.name in _STREAMED for codec in self.codecs)

    @property
    def verifies(self) -> bool:
        """Whether decoding would notice an altered value."""
        return self.checksum or self.verifies_by_decoding

    @property
    def verifies_by_decoding(self) -> bool:
        """Whether the only checksum is a codec's own, which is met at the end of decoding."""
        own = (codec.name in _SELF_CHECKING or codec == CHECKED_ZSTD for codec in self.codecs)
        return not self.checksum and any(own)

    @property
    def compression(self) -> str:
        """`none`, `zstd`, or the names of other codecs."""
        return "+".join(codec.name for codec in self.codecs) or "none"


PLAIN_WITH_CHECKSUM = Encoding(checksum=True)


class Chunk(NamedTuple):
    """Stored bytes that decode to `size` bytes. A manifest may say what their checksum must be."""

    span: Span
    encoding: Encoding
    size: int
    name: str
    expected_checksum: int | None = None

    @property
    def payload_length(self) -> int:
        return self.span.length - CHECKSUM_BYTES * self.encoding.checksum

    def stream_memory(self) -> int:
        """What decoding it as a stream takes. zstd's `--long` and top levels look far back."""
        window = 0
        if self.size > WORTH_A_LOOK and self.encoding.compression.endswith("zstd"):
            import zstandard

            head = self.span.part(0, min(self.span.length, _LONGEST_ZSTD_HEADER)).read()
            with suppress(zstandard.ZstdError):  # Decoding will say what is wrong with it.
                window = zstandard.get_frame_parameters(head).window_size
            check_limit("a zstd window's size", window, MAX_ZSTD_WINDOW, self.span.source)
        return min(self.size, max(window, USUAL_STREAM))

    def damage(self, code: str, message: str) -> DamageError:
        return DamageError(
            f"chunk {self.name} {message}",
            code=code,
            chunk=self.name,
            file=self.span.source,
            hint=FETCH_AGAIN,
        )

    def check_length(self) -> None:
        """Raise if the stored length alone shows that something is wrong."""
        self.span.check()
        length = self.payload_length
        if length == self.size and not self.encoding.codecs:
            return
        least = {"none": self.size, "zstd": self.size // _ZSTD_BEST_RATIO}
        if length < max(least.get(self.encoding.compression, 0), 1):
            raise self.damage("truncated", f"is cut short, at {self.span.length:,} bytes")
        if not self.encoding.codecs and length > self.size:
            raise self.damage("trailing-bytes", f"has {length - self.size:,} trailing bytes")

    def check_sums(self, computed: int, stored: bytes | bytearray | memoryview) -> None:
        if int.from_bytes(stored, "little") != computed:
            raise self.damage("checksum", "fails its checksum")
        self.check_identity(computed)

    def check_identity(self, stored_checksum: int) -> None:
        if self.expected_checksum not in (None, stored_checksum):
            raise self.damage("wrong-chunk", "is not the one that was saved here: swapped or stale")


def crc32c(data: bytes | memoryview, running: int = 0) -> int:
    if (checksum := kernels.run("crc32c", data, running)) is not None:
        return checksum
    import google_crc32c

    return int(google_crc32c.extend(running, bytes(data)))  # Most versions take only bytes.


class Payload(io.RawIOBase):
    """A chunk's encoded bytes less their checksum, which is verified as the last byte is read."""

    def __init__(self, chunk: Chunk, reader: Reader, *, always_sum: bool = False) -> None:
        chunk.check_length()
        self._chunk, self._reader = chunk, reader
        self._offset, self.remaining = chunk.span.offset, chunk.payload_length
        self._sums = always_sum or chunk.encoding.checksum
        self.checksum = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: self.remaining]
        if not len(view):
            return 0
        self._reader.read_into(self._offset, view)
        self._offset += len(view)
        self.remaining -= len(view)
        if self._sums:
            self.checksum = crc32c(view, self.checksum)
        if not self.remaining and self._chunk.encoding.checksum:
            self._verify()
        return len(view)

    def verify_rest(self) -> None:
        """Bytes already read can be trusted only once the checksum has seen the others."""
        if self._chunk.encoding.checksum and self.remaining:
            buffer = bytearray(min(self.remaining, _READ_SIZE))
            while self.readinto(buffer):
                pass

    def _verify(self) -> None:
        stored = bytearray(CHECKSUM_BYTES)
        self._reader.read_into(self._offset, memoryview(stored))
        self._chunk.check_sums(self.checksum, stored)


class Decoder:
    """A chunk's decoded bytes, at rising offsets."""

    def __init__(self, chunk: Chunk, reader: Reader) -> None:
        self.chunk, self.position = chunk, 0
        self._payload = Payload(chunk, reader)
        self._stream: Any = self._payload
        for codec in reversed(chunk.encoding.codecs):
            with self._decoding():
                self._stream = _undo(codec, self._stream, chunk)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        assert offset >= self.position
        if offset > self.position:
            skipped = memoryview(bytearray(min(offset - self.position, _READ_SIZE)))
            while self.position < offset:
                self._read(skipped[: offset - self.position])
        self._read(buffer)

    def finish(self) -> None:
        """Call when no more will be read: what was read may yet turn out to be wrong."""
        if self.chunk.encoding.verifies_by_decoding:
            self.read_into(self.chunk.size, memoryview(bytearray()))
        if self.position == self.chunk.size and self.chunk.encoding.codecs:
            with self._decoding():
                if self._stream.read(1):
                    raise self.chunk.damage("undecodable", "holds more than its shape allows")
        self._payload.verify_rest()

    def _read(self, buffer: memoryview) -> None:
        if self._stream is self._payload and len(buffer) <= self._payload.remaining:
            self.position += self._payload.readinto(buffer)
            return
        with self._decoding():
            done = 0
            while done < len(buffer):
                count = self._stream.readinto(buffer[done:])
                if not count:
                    raise EOFError
                done += count
        self.position += done

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (PtreeError, MemoryError):
            raise
        except Exception as error:  # Each codec library has errors of its own.
            self._payload.verify_rest()
            if isinstance(error, EOFError):
                raise self.chunk.damage("truncated", "is cut short") from None
            raise self.chunk.damage("undecodable", f"cannot be decoded ({error})") from error


def read_plain(chunk: Chunk, reader: Reader, buffer: memoryview) -> bool:
    """Read and verify an uncompressed chunk in one call, if `buffer` holds its checksum too."""
    if chunk.encoding != PLAIN_WITH_CHECKSUM or chunk.span.length > len(buffer):
        return False
    chunk.check_length()
    stored = buffer[: chunk.span.length]
    reader.read_into(chunk.span.offset, stored)
    chunk.check_sums(crc32c(stored[:-CHECKSUM_BYTES]), stored[-CHECKSUM_BYTES:])
    return True


def read_run(reader: Reader, offset: int, sums: bytes, buffer: memoryview) -> bool:
    """Fill `buffer` from uncompressed chunks that lie end to end, and say whether they are sound
    and their checksums are `sums`. Threads wait for the GIL twice, however many the chunks."""
    size = len(buffer) // (len(sums) // CHECKSUM_BYTES)
    scatter(reader, offset, as_stored(buffer, size, stored := bytearray(len(sums))))
    return stored == checksums_of(buffer, size) == sums


def as_stored(data: memoryview, size: int, sums: bytearray) -> list[memoryview]:
    """Views of each chunk of `size` bytes, and after it of its checksum."""
    pieces, ends = list[memoryview](), memoryview(sums)
    for n, at in enumerate(range(0, len(data), size)):
        pieces += data[at : at + size], ends[n * CHECKSUM_BYTES : (n + 1) * CHECKSUM_BYTES]
    return pieces


def checksums_of(data: memoryview, size: int) -> bytearray:
    _checksum_chunks(data, size, sums := bytearray(len(data) // size * CHECKSUM_BYTES))
    return sums


@kernels.kernel
def _checksum_chunks(data: memoryview, size: int, out: bytearray) -> int:
    for number, at in enumerate(range(0, len(data), size)):
        struct.pack_into("<I", out, number * CHECKSUM_BYTES, crc32c(data[at : at + size]))
    return 0


def verify_chunk(
    chunk: Chunk, reader: Reader, buffer: memoryview, advance: Callable[[int], None]
) -> None:
    """Decode all of `chunk` through `buffer`, only to see that it can be done."""
    if read_plain(chunk, reader, buffer):
        advance(chunk.size)
        return
    decoder = Decoder(chunk, reader)
    for offset in range(0, chunk.size, len(buffer)):
        piece = buffer[: chunk.size - offset]
        decoder.read_into(offset, piece)
        advance(len(piece))
    decoder.finish()


def _undo(codec: Codec, encoded: Any, chunk: Chunk) -> Any:
    if codec.name == "zstd":
        import zstandard

        read_size = min(_READ_SIZE, chunk.span.length)
        decoder = zstandard.ZstdDecompressor(max_window_size=MAX_ZSTD_WINDOW)
        return decoder.stream_reader(encoded, read_size, True)
    if codec.name == "gzip":
        import gzip

        return gzip.GzipFile(fileobj=encoded)
    if codec.name == "bz2":
        import bz2

        return bz2.BZ2File(encoded)
    return io.BytesIO(_undo_whole(codec, encoded, chunk))


def _undo_whole(codec: Codec, encoded: Any, chunk: Chunk) -> bytes:
    import lzma
    import zlib

    import numcodecs

    check_limit(
        f"a {codec.name} chunk's size", chunk.size, MAX_WHOLE_CHUNK_BYTES, chunk.span.source
    )
    # A filter may store bytes as doubles; nothing honest is larger than that.
    most = 8 * chunk.size + 64 * KiB
    data = encoded.read(min(most, encoded.remaining) if isinstance(encoded, Payload) else most)
    if codec.undo:
        return codec.undo(data)
    settings = json.loads(codec.settings)
    if codec.name == "zlib":
        return _inflate(zlib.decompressobj(), data, most, chunk)
    if codec.name == "lzma":
        kind = settings.get("format", lzma.FORMAT_XZ)
        filters = settings.get("filters") if kind == lzma.FORMAT_RAW else None
        return _inflate(lzma.LZMADecompressor(kind, filters=filters), data, most, chunk)
    if codec.name == "blosc" and isinstance(encoded, Payload):
        data = data[: len(data) - blosc_padding(chunk, data)]
    # These two trust the sizes in their headers.
    claimed = {"blosc": data[4:8], "lz4": data[:4]}.get(codec.name, b"")
    if int.from_bytes(claimed, "little") > most:
        raise ValueError("its header claims too many bytes")
    if codec.name == "blosc" and int.from_bytes(data[12:16], "little") != len(data):
        raise ValueError("its header gives another length")
    decoded = numcodecs.get_codec({**settings, "id": codec.name}).decode(data)
    return bytes(numcodecs.compat.ensure_bytes(decoded))


def _inflate(decompressor: Any, data: bytes, most: int, chunk: Chunk) -> bytes:
    decoded: bytes = decompressor.decompress(data, most)
    if not decompressor.eof and len(decoded) < most:
        raise EOFError  # The stream's own checksum comes last, and was not seen.
    if extra := len(decompressor.unused_data):
        raise chunk.damage("trailing-bytes", f"has {extra:,} trailing bytes")
    return decoded


def blosc_padding(chunk: Chunk, head: bytes) -> int:
    """The zeros after a blosc frame, which old z5py wrote. Raises if its length is wrong otherwise.

    A frame starts with 16 bytes that give its length.
    """
    length = int.from_bytes(head[12:16], "little")
    excess = chunk.payload_length - length
    if excess < 0 or len(head) < 16:
        raise chunk.damage("truncated", "is cut short")
    if excess and (excess > KiB or any(chunk.span.part(length, excess).read())):
        raise chunk.damage("trailing-bytes", f"has {excess:,} trailing bytes")
    return excess
