"""A zarr array as a lazy leaf."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import struct
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress

from ptreecli.arrays import windows
from ptreecli.arrays.bits import bits_of, bytes_of, normalise
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import Shape, Window, c_strides
from ptreecli.errors import FETCH_AGAIN, DamageError, PtreeError
from ptreecli.findings import Finding
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.zarr.layout import INDEX_ENTRY_BYTES, Layout
from ptreecli.lazy.codecs import (
    CHECKSUM_BYTES,
    PLAIN_WITH_CHECKSUM,
    USUAL_STREAM,
    WORTH_A_LOOK,
    Chunk,
    Codec,
    blosc_padding,
    crc32c,
    read_plain,
    read_run,
)
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.raw import gather, gathered
from ptreecli.lazy.reordered import reordered
from ptreecli.lazy.scratch import Scratch, is_large
from ptreecli.lazy.zstd_frames import FrameCheck
from ptreecli.storage.mounted import MountedStore, outermost
from ptreecli.storage.store import InMemory, Location, Span

Index = tuple[int, ...]

ABSENT_ENTRY = b"\xff" * INDEX_ENTRY_BYTES
# In one array, whose metadata may claim millions of chunks:
_MOST_MISSES = 256  # Absent files are asked for one by one until a listing is the cheaper way.
_MOST_CHUNKS = 4096  # In one region.
_MOST_NAMED = 64  # Lost files that get a finding each.


class ChunkedArray(ArrayLeaf):
    """With `complete`, the writer stored every chunk, so an absent one is damage; without, it
    reads as the fill value. `checksums` holds the CRC-32C that each chunk must end in."""

    origin: Location

    def __init__(
        self,
        folder: Location,
        layout: Layout,
        *,
        complete: bool,
        checksums: bytes | None = None,
        stored_bytes: int | None = None,
    ) -> None:
        super().__init__(layout.element, layout.shape)
        if layout.inner:
            codecs = Codec("shard", undo=_Shard(folder, layout.inner)), *layout.encoding.codecs
            layout = layout._replace(encoding=layout.encoding._replace(codecs=codecs), inner=None)
        self.origin, self.layout, self.complete = folder, layout, complete
        self.checksums, self._stored_bytes = checksums, stored_bytes

    @property
    def tile(self) -> Shape:
        return self.layout.chunk

    @property
    def stored_bytes(self) -> int | None:
        return self._stored_bytes

    @property
    def has_checksums(self) -> bool:
        return self.layout.encoding.verifies

    @functools.cached_property
    def overhead(self) -> int:
        encoding, size = self.layout.encoding, self.layout.chunk_bytes
        if not encoding.streams:
            return 3 * size
        if encoding.codecs and size > WORTH_A_LOOK and self.size:
            # One writer made all chunks, so the first that it kept speaks for them.
            with suppress(DamageError), Scratch() as scratch:  # Reading reports damage.
                if chunk := self._first_chunk(scratch):
                    memory = chunk.stream_memory()
                    return memory if memory > USUAL_STREAM else 0
        return 0

    def pins(self, window: Window, block: int) -> Iterable[Hashable]:
        is_plain = not any(self.layout.encoding) and not self.layout.order
        if is_plain or not is_large(self.layout.chunk_bytes, block):
            return ()
        return [(self.origin, index) for index in windows.cells(window, self.layout.chunk)]

    def fingerprint(self) -> object:
        return self.origin, repr(self.layout), self.complete

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        layout = self.layout
        if self._fill_from_whole_chunks(window, out, scratch):
            return
        strides = c_strides(layout.chunk)
        for index in windows.cells(window, layout.chunk):
            cell = windows.cell_window(index, layout.chunk, self.shape)
            part = windows.intersect(window, cell) or ()
            target = out[windows.selector(part, window)]
            chunk = self.chunk(index, scratch)
            if chunk is None:
                bits_of(target)[...] = bits_of(self.fill_value())
                continue
            within = windows.relative(part, cell)
            if layout.order:
                leaf = reordered(chunk, self.element, layout.chunk, layout.order)
                leaf.fill(within, target, scratch)
            else:
                read_into = functools.partial(scratch.read_chunk, chunk)
                gather(read_into, strides, within, target, scratch.block)
            normalise(target, self.element, big_endian=layout.big_endian)
            if all(stop == end for (_, stop), (_, end) in zip(part, cell, strict=True)):
                scratch.release(chunk)

    def _fill_from_whole_chunks(self, window: Window, out: Array, scratch: Scratch) -> bool:
        """The commonest read is of whole chunks that lie end to end in `out`: worth a short cut."""
        layout, size = self.layout, self._geometry[2]
        if layout.order or not out.flags.c_contiguous:
            return False
        if any(a % step or b % step for (a, b), step in zip(window, layout.chunk, strict=True)):
            return False
        if windows.slab_shape(out.shape, size // self.element.size) != layout.chunk:
            return False
        indices, data = [*windows.cells(window, layout.chunk)], bytes_of(out)
        if not (self._read_run(indices, data, scratch) or self._read_each(indices, data, scratch)):
            return False
        normalise(out, self.element, big_endian=layout.big_endian)
        return True

    def _read_each(self, indices: list[Index], data: memoryview, scratch: Scratch) -> bool:
        """False if one of the chunks was left out."""
        chunks, size = [self.chunk(index, scratch) for index in indices], self._geometry[2]
        if not all(chunks):
            return False
        for chunk in filter(None, chunks):
            # Its checksum lands where the next chunk is about to.
            if not read_plain(chunk, scratch.reader(chunk.span.source), data):
                scratch.read_chunk(chunk, 0, data[:size])
                scratch.release(chunk)
            data = data[size:]
        return True

    def _read_run(self, indices: list[Index], data: memoryview, scratch: Scratch) -> bool:
        """Plain chunks that follow each other in a file need not be looked up one by one, since
        `checksums` tells whether they are the right ones. If not, `_read_each` says why."""
        count = len(indices) - 1
        if not count or self.checksums is None or self.layout.encoding != PLAIN_WITH_CHECKSUM:
            return False
        ends = indices[0], indices[-1]
        start, stop = (windows.flat_index(index, self._geometry[0]) for index in ends)
        first, last = (self.chunk(index, scratch) for index in ends)
        if not first or not last or stop - start != count:
            return False
        source, offset, length = first.span
        if last.span != (source, offset + count * length, length):
            return False
        first.check_length()
        reader, size = scratch.reader(source), first.size
        return all(
            read_run(reader, offset + n * length, sums, data[n * size :][: many * size])
            for n, many, sums in self._batches(start, stop + 1, scratch.kernel_block // size)
        )

    def _batches(self, start: int, stop: int, most: int) -> Iterator[tuple[int, int, bytes]]:
        """A run of chunks, a few at a time: how many come before, how many, and their checksums."""
        assert self.checksums is not None
        for at in range(start, stop, most := max(most, 1)):
            end = min(at + most, stop)
            yield at - start, end - at, self.checksums[at * CHECKSUM_BYTES : end * CHECKSUM_BYTES]

    def scalar_bytes(self) -> bytes:
        with Scratch() as scratch:
            chunk, value = self.chunk((), scratch), bytearray(self.element.size)
            if chunk is None or self.layout.big_endian or self.element.bits < 8:
                return super().scalar_bytes()
            scratch.decode_whole(chunk, memoryview(value))
        return bytes(value)

    def file(self, file_index: Index) -> Span | None:
        """The file of one chunk, or of one shard."""
        key = self.layout.key(file_index)
        span = (self.origin / key).span()
        if span is None and self.complete:
            raise self._lost(key, self.origin / key)
        return span

    def chunk(self, index: Index, scratch: Scratch) -> Chunk | None:
        """Where a chunk lies, or None where it was left out."""
        layout, (grid, _, chunk_bytes) = self.layout, self._geometry
        if layout.shard is None:
            span, name = self.file(index), layout.key(index)
        else:
            span, name = self._in_shard(index, scratch)
        if span is None:
            return None
        expected = None
        if self.checksums is not None:
            place = windows.flat_index(index, grid)
            (expected,) = struct.unpack_from("<I", self.checksums, place * CHECKSUM_BYTES)
        return Chunk(span, layout.encoding, chunk_bytes, name, expected)

    def stored_files(self) -> Iterator[tuple[Index, Span]]:
        """The files that exist, in C order. This takes as long as they are many, however many
        the shape claims."""
        misses = 0
        for file_index in self.layout.file_indices():
            if span := (self.origin / self.layout.key(file_index)).span():
                yield file_index, span
            elif (misses := misses + 1) >= _MOST_MISSES:
                listed = map(self.layout.file_index, self.origin.files())
                for later in sorted(each for each in listed if each and each > file_index):
                    yield later, (self.origin / self.layout.key(later)).require()
                return

    @property
    def is_checked_by_reading(self) -> bool:
        return self.complete and self.layout.shard is not None

    def stored_regions(self, limit: int) -> Iterator[Window]:
        layout = self.layout
        most = min(limit // layout.chunk_bytes, _MOST_CHUNKS)
        for file_index, span in self.stored_files():
            if span.length < layout.index_bytes:
                continue  # `faults` reports it.
            for chunks in windows.slabs(layout.chunks_of(file_index), most):
                edges = zip(chunks, layout.chunk, self.shape, strict=True)
                yield tuple([(a * n, min(b * n, end)) for (a, b), n, end in edges])

    def stored_parts(self, region: Window, scratch: Scratch) -> Iterator[tuple[Window, Chunk]]:
        for index in windows.cells(region, self.tile):
            if chunk := self.chunk(index, scratch):
                yield windows.cell_window(index, self.tile, self.shape), chunk

    def is_sound(self, region: Window, scratch: Scratch) -> bool:
        """Plain chunks that lie end to end are verified several at a time."""
        layout, (grid, counts, size) = self.layout, self._geometry
        if self.checksums is None or layout.encoding != PLAIN_WITH_CHECKSUM or not layout.shard:
            return False
        held = tuple([(a // n, -(-b // n)) for (a, b), n in zip(region, self.tile, strict=True)])
        start, stop = windows.flat_range(held, grid)
        length, index = size + CHECKSUM_BYTES, tuple([a for a, _ in held])
        first, most = self.chunk(index, scratch), len(scratch.buffer) // size
        if not first or not most or stop - start != windows.volume(held):
            return False
        source, offset, _ = first.span
        file_index = tuple(map(operator.floordiv, index, counts))
        span, table = self._shard(file_index, scratch)[1] or (first.span, b"")
        place = windows.flat_index(tuple(map(operator.mod, index, counts)), counts)
        offsets = range(offset - span.offset, span.length - length + 1, length)[: stop - start]
        entries = b"".join([struct.pack("<QQ", at, length) for at in offsets])
        if len(offsets) < stop - start or not table.startswith(entries, place * INDEX_ENTRY_BYTES):
            return False
        reader = scratch.reader(source)
        return all(
            read_run(reader, offset + n * length, sums, scratch.buffer[: many * size])
            for n, many, sums in self._batches(start, stop, most)
        )

    def absent_value(self) -> Array | None:
        return None if self.complete else self.fill_value()

    def read_cost(self, window: Window, scratch: Scratch) -> int:
        files = sum(1 for _ in windows.cells(window, self.layout.file))
        chunks = [self._cost(at, window, scratch) for at in windows.cells(window, self.tile)]
        return sum(chunks) + files * self.layout.index_bytes

    def _cost(self, index: Index, window: Window, scratch: Scratch) -> int:
        """Where decoding can stop early, a chunk's data is taken to be spread evenly."""
        layout, encoding, size = self.layout, self.layout.encoding, self.element.size
        if self.complete and not encoding.codecs:
            length = layout.chunk_bytes + CHECKSUM_BYTES * encoding.checksum
        else:
            length = chunk.span.length if (chunk := self.chunk(index, scratch)) else 0
        if encoding.verifies or not length:
            return length  # None of it can be trusted until all of it is read.
        cell = windows.cell_window(index, layout.chunk)
        part = windows.relative(windows.intersect(window, cell) or (), cell)
        strides = chunk_strides(layout.chunk, layout.order)
        if not encoding.codecs:
            return gathered(windows.extents(part), strides, size, scratch.block) * size
        if not (encoding.streams and is_large(layout.chunk_bytes, scratch.block)):
            return length
        end = 1 + sum((stop - 1) * stride for (_, stop), stride in zip(part, strides, strict=True))
        return length * end // math.prod(layout.chunk)

    def faults(self, *, thorough: bool) -> Iterator[Finding]:
        layout, stored, absent = self.layout, set(), math.prod(self.layout.grid)
        with Scratch() as scratch:
            for file_index, span in self.stored_files():
                stored.add(file_index)
                held = layout.chunks_of(file_index)
                absent -= windows.volume(held)
                try:
                    if layout.shard is not None:
                        self._check_shard_length(file_index, span)
                    if layout.shard is None or thorough:
                        absent += self._check_chunks(held, scratch, thorough)
                except DamageError as error:
                    yield Finding.of(error)
            yield from self._padding_faults(scratch)
        if absent and self.complete:
            yield from self._lost_files(stored)
        elif absent:
            yield from self._fill_faults() if thorough else ()
            yield Finding(
                "warning",
                "absent-chunks",
                f"{absent:,} of {math.prod(layout.grid):,} chunks are absent, and read as the "
                "fill value: the writer may have left them out, or they may be lost",
                str(self.origin),
                hint="Compare it with a copy that you trust, if there is one.",
            )

    def _padding_faults(self, scratch: Scratch) -> Iterator[Finding]:
        """One writer made all chunks, so the first speaks for them."""
        if self.layout.encoding.compression.endswith("blosc") and not self.layout.encoding.checksum:
            with suppress(DamageError):  # That is reported elsewhere.
                if (chunk := self._first_chunk(scratch)) and _padding(chunk):
                    message = "zeros follow the data of its chunks, and some readers refuse that"
                    yield Finding("warning", "trailing-bytes", message, str(self.origin))

    def _first_chunk(self, scratch: Scratch) -> Chunk | None:
        regions = self.stored_regions(self.layout.chunk_bytes) if self.size else ()
        return next((x for region in regions for _, x in self.stored_parts(region, scratch)), None)

    def _fill_faults(self) -> Iterator[Finding]:
        try:
            self.fill_value()
        except PtreeError as error:
            yield Finding.of(error)._replace(code="bad-metadata", hint=FETCH_AGAIN)

    def _lost_files(self, stored: set[Index]) -> Iterator[Finding]:
        grid = windows.grid_shape(self.shape, self.layout.file)
        every = self.layout.file_indices()
        lost = itertools.islice((each for each in every if each not in stored), _MOST_NAMED)
        for key in map(self.layout.key, lost):
            yield Finding.of(self._lost(key, self.origin / key))
        if (more := math.prod(grid) - len(stored) - _MOST_NAMED) > 0:
            message = f"{more:,} more of its {math.prod(grid):,} chunk files are missing"
            yield Finding("error", "missing-chunk", message, str(self.origin), hint=FETCH_AGAIN)

    def _check_chunks(self, held: Window, scratch: Scratch, thorough: bool) -> int:
        """Raise on damage; return how many of these chunks were left out."""
        layout, absent = self.layout, 0
        for index in windows.cells(held, (1,) * len(held)):
            chunk = self.chunk(index, scratch)
            if chunk is None:
                absent += 1
                continue
            chunk.check_length()
            # Only a file of its own does not record the length that the chunk should have.
            if thorough and layout.shard is None and outermost(self.origin) == self.origin:
                self._check_framing(chunk, scratch)
        return absent

    def _check_framing(self, chunk: Chunk, scratch: Scratch) -> None:
        if outermost(self.origin).store.remote:
            return
        last = chunk.encoding.codecs[-1].name if chunk.encoding.codecs else None
        if chunk.encoding.compression == "zstd":
            FrameCheck(chunk).seek(scratch.reader(chunk.span.source))
        elif last == "blosc":
            _padding(chunk)

    @functools.cached_property
    def _geometry(self) -> tuple[Shape, Shape, int]:
        """The layout works these out anew each time, and every chunk needs them."""
        return self.layout.grid, self.layout.chunks_per_file, self.layout.chunk_bytes

    def _in_shard(self, index: Index, scratch: Scratch) -> tuple[Span | None, str]:
        counts = self._geometry[1]
        file_index = tuple(map(operator.floordiv, index, counts))
        place = windows.flat_index(tuple(map(operator.mod, index, counts)), counts)
        key, shard = self._shard(file_index, scratch)
        name = f"{key}#{place}" if math.prod(counts) > 1 else key
        if shard is None:
            return None, name
        span, table = shard
        entry = table[place * INDEX_ENTRY_BYTES : (place + 1) * INDEX_ENTRY_BYTES]
        if entry != ABSENT_ENTRY:
            offset, length = struct.unpack("<QQ", entry)
            if offset + length > span.length:
                shard_file = Chunk(span, self.layout.encoding, 0, key)
                raise shard_file.damage("truncated", "is shorter than its index says")
            return Span(span.source, span.offset + offset, length), name
        if self.complete:
            raise self._lost(name, span.source)
        return None, name

    def _shard(self, file_index: Index, scratch: Scratch) -> tuple[str, tuple[Span, bytes] | None]:
        return scratch.remember(
            (self.origin, file_index),
            lambda: (self.layout.key(file_index), self._read_shard(file_index, scratch)),
        )

    def _read_shard(self, file_index: Index, scratch: Scratch) -> tuple[Span, bytes] | None:
        layout, span = self.layout, self.file(file_index)
        if span is None:
            return None
        self._check_shard_length(file_index, span)
        body = span.length - layout.index_bytes
        table = span.part(0 if layout.index_first else body, layout.index_bytes).read()
        stored = int.from_bytes(table[-CHECKSUM_BYTES:], "little")
        if not layout.index_checksum or crc32c(table[:-CHECKSUM_BYTES]) == stored:
            return span, table
        rest = Chunk(
            span.part(0, body), layout.encoding, layout.chunk_bytes, layout.key(file_index)
        )
        if layout.shard == layout.chunk and not layout.index_first:
            # The only chunk's own length tells a short file from a long one.
            rest.check_length()
            self._check_framing(rest, scratch)
        if self._stored_bytes is not None:
            sizes = [file.length for _, file in self.stored_files()]
            none_lost = len(sizes) == math.prod(windows.grid_shape(self.shape, layout.file))
            if none_lost and (excess := sum(sizes) - self._stored_bytes):
                if excess > 0:
                    raise rest.damage("trailing-bytes", f"has {excess:,} trailing bytes")
                raise rest.damage("truncated", f"is cut short by {-excess:,} bytes")
        raise rest.damage("bad-index", "has a damaged index: it is cut short, extended or altered")

    def _check_shard_length(self, file_index: Index, span: Span) -> None:
        span.check()
        layout = self.layout
        least, exact = layout.index_bytes, False
        if self.complete and not layout.encoding.codecs:
            each = layout.chunk_bytes + CHECKSUM_BYTES * layout.encoding.checksum
            least += each * windows.volume(layout.chunks_of(file_index))
            exact = self.checksums is not None  # Other writers may leave gaps.
        if span.length == least:
            return
        shard = Chunk(span, layout.encoding, 0, layout.key(file_index))
        if span.length < least:
            raise shard.damage("truncated", f"is cut short, at {span.length:,} of {least:,} bytes")
        if exact:
            raise shard.damage("trailing-bytes", f"has {span.length - least:,} trailing bytes")

    def _lost(self, name: str, file: object) -> DamageError:
        message = f"chunk {name} is missing"
        return DamageError(message, code="missing-chunk", chunk=name, file=file, hint=FETCH_AGAIN)

    def fill_value(self) -> Array:
        """What an absent chunk reads as."""
        from ptreecli.arrays.literals import fill_bytes

        with parsing(self.origin):
            return np.frombuffer(fill_bytes(self.element, self.layout.fill), self.dtype).reshape(())


class _Shard:
    """Decodes a shard that lies within another, or behind a transpose or a compressor."""

    def __init__(self, origin: Location, layout: Layout) -> None:
        self.origin, self.layout = origin, layout

    def __call__(self, data: bytes) -> bytes:
        file = {self.layout.key((0,) * len(self.layout.shape)): InMemory(data, self.origin).span()}
        folder = Location(MountedStore(self.origin, file), "")
        return ChunkedArray(folder, self.layout, complete=False).read().tobytes()

    def __repr__(self) -> str:
        return repr(self.layout)


def _padding(chunk: Chunk) -> int:
    return blosc_padding(chunk, chunk.span.part(0, min(chunk.payload_length, 16)).read())


@functools.lru_cache(maxsize=256)
def chunk_strides(chunk: Shape, order: tuple[int, ...] | None) -> Shape:
    if order is None:
        return c_strides(chunk)
    stored = c_strides(tuple([chunk[axis] for axis in order]))
    return tuple([stored[order.index(axis)] for axis in range(len(chunk))])
