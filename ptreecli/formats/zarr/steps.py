"""The steps that write a zarr 3 array: one for each file of chunks."""

from __future__ import annotations

import math
import struct
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ptreecli.arrays import windows
from ptreecli.arrays.bits import bits_of, bytes_of
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.windows import Shape, Window
from ptreecli.engine.steps import Advance, Part, Session, Step
from ptreecli.formats.writer import WriteOptions
from ptreecli.formats.zarr.array import ABSENT_ENTRY, ChunkedArray, Index
from ptreecli.formats.zarr.attributes import fields_of
from ptreecli.formats.zarr.chunking import FILE_BYTES, kept_layout, new_layout
from ptreecli.formats.zarr.compression import compressed
from ptreecli.formats.zarr.layout import INDEX_ENTRY_BYTES, Layout
from ptreecli.lazy.codecs import CHECKSUM_BYTES, Chunk, Payload, as_stored, checksums_of, crc32c
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.memory import HeldArray
from ptreecli.lazy.scratch import Scratch
from ptreecli.lazy.zstd_frames import FrameCheck
from ptreecli.storage.destination import Destination
from ptreecli.storage.store import Location, Sink, write_all
from ptreecli.tree.paths import Path
from ptreecli.units import MiB


def database_session(folder: str, budget: int) -> Session:
    """tensorstore takes whole values, so the budget bounds the size of each."""
    return Session(folder, max(min(FILE_BYTES, budget // 8), MiB))


class ArrayPlan:
    """The layout of one array at the key `folder`, and the steps that write its chunks."""

    def __init__(
        self, path: Path, leaf: ArrayLeaf, folder: str, options: WriteOptions, session: Session
    ) -> None:
        tile, most = options.tiles.get(path), session.batch or None
        kept = kept_layout(leaf, options, tile, most)
        self.path, self.leaf = path, leaf
        self.layout = kept or new_layout(leaf, options, tile, most)
        if leaf.facts.fill_value is not None:
            self.layout = self.layout._replace(fill=fields_of(leaf).get("fill_value"))
        self._prefix = folder if not folder or folder.endswith("/") else folder + "/"
        self._step: type[_FileStep] = _CopyFile if kept else _EncodeFile
        if kept and options.link and not session.batch and _can_link(leaf, kept):
            self._step = _LinkFile

    def key(self, name: str) -> str:
        return self._prefix + name

    def steps(self) -> list[Step]:
        return [self._step(self, index) for index in self._files()]

    def summarise(self, results: Iterator[Any]) -> tuple[int, bytes]:
        """Take the results of `steps`: the bytes stored, and every chunk's checksum in C order."""
        grid, stored = self.layout.grid, 0
        checksums = bytearray(math.prod(grid) * CHECKSUM_BYTES)
        for file_index in self._files():
            size, sums = next(results)
            stored += size
            for index, value in zip(_indices(self.layout.chunks_of(file_index)), sums, strict=True):
                place = windows.flat_index(index, grid)
                struct.pack_into("<I", checksums, place * CHECKSUM_BYTES, value)
        return stored, bytes(checksums)

    def _files(self) -> Iterator[Index]:
        return windows.cells(windows.whole(self.layout.shape), self.layout.file)


def _can_link(leaf: ArrayLeaf, layout: Layout) -> bool:
    assert isinstance(leaf, ChunkedArray)
    stored = leaf.layout
    same_index = stored.shard == layout.shard and stored.index_checksum and not stored.index_first
    local = leaf.origin.store.can_link
    return local and leaf.complete and stored.encoding == layout.encoding and same_index


def _indices(window: Window) -> Iterator[Index]:
    return windows.cells(window, (1,) * len(window))


class _FileStep(Step):
    stands_alone = True

    def __init__(self, array: ArrayPlan, file_index: Index) -> None:
        self._array, self._layout, self._file_index = array, array.layout, file_index
        window = windows.cell_window(file_index, array.layout.file, array.layout.shape)
        self.parts = (Part(array.path, array.leaf, window),)

    @property
    def writes(self) -> int:
        count = windows.volume(self._layout.chunks_of(self._file_index))
        return count * (self._layout.chunk_bytes + CHECKSUM_BYTES) + self._layout.index_bytes

    def fingerprint(self) -> object:
        return self._array.key(""), repr(self._layout)

    def run(self, output: Destination, scratch: Scratch, advance: Advance) -> Any:
        with self._file(output).create(self.writes) as sink:
            file = _ChunkFile(sink, self._layout)
            self._write_chunks(file, scratch, advance)
            return file.finish()

    @abstractmethod
    def _write_chunks(self, file: _ChunkFile, scratch: Scratch, advance: Advance) -> None: ...

    def _file(self, output: Destination) -> Destination:
        return output / self._array.key(self._layout.key(self._file_index))

    def _data_bytes(self, index: Index) -> int:
        cell = windows.cell_window(index, self._layout.chunk, self._layout.shape)
        return windows.volume(cell) * self._layout.element.size

    def _padded(self, window: Window, buffer: Array, scratch: Scratch) -> Array:
        """`window` of the leaf, with zeros where it reaches past the edge, as zarr wants."""
        leaf = self._array.leaf
        if isinstance(leaf, HeldArray) and (view := leaf.view(window)) is not None:
            return view
        block = buffer[: windows.volume(window)].reshape(windows.extents(window))
        inside = windows.intersect(window, windows.whole(self._layout.shape))
        if inside != window:
            bits_of(block)[...] = np.zeros((), bits_of(block).dtype)
        if inside is not None:
            leaf.fill(inside, block[windows.selector(inside, window)], scratch)
        return block

    def _pieces(self, index: Index, scratch: Scratch, advance: Advance) -> Iterator[memoryview]:
        """The decoded bytes of one chunk, of any size."""
        buffer, cell = self._buffer(scratch), windows.cell_window(index, self._layout.chunk)
        for slab in windows.slabs(cell, len(buffer)):
            yield bytes_of(self._padded(slab, buffer, scratch))
            advance(0)

    def _buffer(self, scratch: Scratch) -> Array:
        leaf = self._array.leaf
        # A snapshot is written from where it lies, beside a loop that seldom hands the GIL over.
        is_snapshot = isinstance(leaf, HeldArray) and leaf.is_snapshot
        block = 8 * scratch.block if is_snapshot else leaf.block_bytes(scratch)
        most = min(block // self._layout.element.size, math.prod(self._layout.file))
        return np.empty(max(most, 1), self._layout.element.numpy)


class _EncodeFile(_FileStep):
    @property
    def overhead(self) -> int:
        whole_chunks = 0 if self._layout.encoding.streams else 3 * self._layout.chunk_bytes
        return super().overhead + whole_chunks

    def _write_chunks(self, file: _ChunkFile, scratch: Scratch, advance: Advance) -> None:
        chunk, held = self._layout.chunk, self._layout.chunks_of(self._file_index)
        buffer = self._buffer(scratch)
        at_once = len(buffer) // math.prod(chunk)
        for group in windows.slabs(held, at_once):
            window = _scaled(group, chunk)
            block = self._padded(window, buffer, scratch) if at_once else None
            if block is not None and self._are_end_to_end(block):
                file.append(_indices(group), bytes_of(block))
                inside = windows.intersect(window, self.parts[0].window) or ()
                advance(windows.volume(inside) * block.itemsize)
                continue
            for index in _indices(group):
                if block is None:
                    file.encode(index, self._pieces(index, scratch, advance))
                else:
                    cell = windows.selector(windows.cell_window(index, chunk), window)
                    file.encode(index, [bytes_of(np.asarray(bits_of(block)[cell], order="C"))])
                advance(self._data_bytes(index))

    def _are_end_to_end(self, block: Array) -> bool:
        """Whether its bytes are those of its chunks, as they are stored."""
        chunk, codecs = self._layout.chunk, self._layout.encoding.codecs
        return not codecs and windows.slab_shape(block.shape, math.prod(chunk)) == chunk


def _scaled(window: Window, cell: Shape) -> Window:
    return tuple([(a * step, b * step) for (a, b), step in zip(window, cell, strict=True)])


class _CopyFile(_FileStep):
    action = "copy"

    @property
    def _source(self) -> ChunkedArray:
        assert isinstance(self._array.leaf, ChunkedArray)
        return self._array.leaf

    @property
    def writes(self) -> int:
        same_files = self._source.layout.file == self._layout.file
        span = self._source.file(self._file_index) if same_files else None
        return super().writes if span is None else span.length + CHECKSUM_BYTES

    def _write_chunks(self, file: _ChunkFile, scratch: Scratch, advance: Advance) -> None:
        for index in _indices(self._layout.chunks_of(self._file_index)):
            chunk, share = self._source.chunk(index, scratch), self._data_bytes(index)
            if chunk is None:
                file.encode(index, self._pieces(index, scratch, advance))
            else:
                share -= file.copy(index, chunk, scratch, advance)
            advance(share)


class _LinkFile(_CopyFile):
    action = "link"
    links: Location

    def __init__(self, array: ArrayPlan, file_index: Index) -> None:
        super().__init__(array, file_index)
        self.links = self._source.origin / self._source.layout.key(file_index)

    @property
    def writes(self) -> int:
        return 0

    def run(self, output: Destination, scratch: Scratch, advance: Advance) -> Any:
        checksums = []
        for index in _indices(self._layout.chunks_of(self._file_index)):
            chunk = self._source.chunk(index, scratch)
            assert chunk is not None
            checksums.append(_stored_checksum(chunk))
        if not self._file(output).link(self.links):
            return super().run(output, scratch, advance)
        advance(self.parts[0].size)
        return self.links.size(), checksums


def _stored_checksum(chunk: Chunk) -> int:
    chunk.check_length()
    if chunk.expected_checksum is not None:
        return chunk.expected_checksum
    return int.from_bytes(chunk.span.part(chunk.payload_length, CHECKSUM_BYTES).read(), "little")


class _ChunkFile:
    """Appends chunks, each followed by its checksum, and then a shard's index."""

    def __init__(self, sink: Sink, layout: Layout) -> None:
        self._sink, self._layout, self._counts = sink, layout, layout.chunks_per_file
        self._table = bytearray(ABSENT_ENTRY * math.prod(self._counts))
        self._checksums: list[int] = []
        self._chunk_start = self._size = 0

    def encode(self, index: Index, pieces: Iterable[memoryview]) -> None:
        layout, checksum = self._layout, 0
        codecs, size = layout.encoding.codecs, layout.chunk_bytes
        for piece in compressed(codecs[0], pieces, size, layout.element.size) if codecs else pieces:
            checksum = crc32c(piece, checksum)
            self._write(piece)
        self._end_chunk(index, checksum)

    def append(self, indices: Iterable[Index], data: memoryview) -> None:
        """Several uncompressed chunks in one write, since each call waits for the GIL."""
        size = self._layout.chunk_bytes
        sums = checksums_of(data, size)
        write_all(self._sink, as_stored(data, size, sums))
        for index, (checksum,) in zip(indices, struct.iter_unpack("<I", sums), strict=True):
            self._size += size + CHECKSUM_BYTES
            self._note_chunk(index, checksum)

    def copy(self, index: Index, chunk: Chunk, scratch: Scratch, advance: Advance) -> int:
        """Append a stored chunk without decoding it. Returns the progress that it reported."""
        payload = Payload(chunk, scratch.reader(chunk.span.source), always_sum=True)
        unproven = chunk.encoding.codecs and not chunk.encoding.checksum
        frames, buffer, reported = FrameCheck(chunk) if unproven else None, scratch.buffer, 0
        while count := payload.readinto(buffer):
            if frames:
                frames.feed(buffer[:count])
            self._write(buffer[:count])
            if payload.remaining:
                advance(count)
                reported += count
        self._end_chunk(index, payload.checksum)
        return reported

    def finish(self) -> tuple[int, Sequence[int]]:
        if self._layout.shard is not None:
            table = bytes(self._table)
            self._write(table + struct.pack("<I", crc32c(table)))
        return self._size, self._checksums

    def _write(self, data: bytes | memoryview) -> None:
        self._sink.write(data)
        self._size += len(data)

    def _end_chunk(self, index: Index, checksum: int) -> None:
        self._write(struct.pack("<I", checksum))
        self._note_chunk(index, checksum)

    def _note_chunk(self, index: Index, checksum: int) -> None:
        self._checksums.append(checksum)
        within = tuple([i % n for i, n in zip(index, self._counts, strict=True)])
        at = windows.flat_index(within, self._counts) * INDEX_ENTRY_BYTES
        struct.pack_into("<QQ", self._table, at, self._chunk_start, self._size - self._chunk_start)
        self._chunk_start = self._size
