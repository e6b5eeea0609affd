"""The step that writes arrays as plain bytes, one after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ptreecli.arrays import windows
from ptreecli.arrays.bits import bytes_of
from ptreecli.arrays.deferred import Array, np
from ptreecli.engine.sources import is_remote
from ptreecli.engine.steps import Advance, Part, Step
from ptreecli.errors import blaming
from ptreecli.formats.writer import WriteOptions
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.raw import pack
from ptreecli.lazy.scratch import Scratch
from ptreecli.storage.destination import Destination
from ptreecli.storage.store import Sink
from ptreecli.tree.paths import Path
from ptreecli.units import KiB, MiB

STEP_BYTES = 32 * MiB
_SMALL_ARRAY, _BATCH_BYTES = 16 * KiB, 256 * KiB


def file_steps(
    file: str,
    head: bytes,
    arrays: Sequence[tuple[Path, ArrayLeaf]],
    options: WriteOptions,
    *,
    packed: bool,
) -> Iterator[Step]:
    """Write `head`, then `arrays`. If `packed`, narrow elements share bytes."""
    wholes = (Part(path, leaf, windows.whole(leaf.shape)) for path, leaf in arrays)
    parts = [part for whole in wholes for part in slabs_of(whole)]
    if not options.can_patch:
        yield _Write(file, None, head, parts, packed)
        return
    yield _Write(file, 0, head, [], packed)
    offset = len(head)
    # Each read from a bucket takes long enough to be worth a step of its own.
    for batch in [[part] for part in parts] if is_remote(arrays) else _batches(parts):
        yield (
            step := (_WriteSmall if len(batch) > 1 else _Write)(file, offset, b"", batch, packed)
        )
        offset += step.writes


def slabs_of(part: Part) -> list[Part]:
    """One for each step. Narrow elements stay together, since they may share bytes."""
    path, leaf, window = part
    limit = leaf.size if leaf.element.bits < 8 else STEP_BYTES // leaf.element.size
    return [Part(path, leaf, slab) for slab in windows.slabs(window, limit)]


def _batches(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """Each part alone, except that neighbours which are whole small arrays come together."""
    batch, room = list[Part](), 0
    for part in parts:
        size = part.leaf.nbytes
        is_small = size <= _SMALL_ARRAY and part.leaf.element.bits >= 8
        is_small &= not part.leaf.is_byproduct  # Or one task would get all that they come from.
        if batch and not (is_small and size <= room):
            yield batch
            batch = []
        room = (room if batch else _BATCH_BYTES) - size if is_small else 0
        batch.append(part)
    if batch:
        yield batch


class _Write(Step):
    """Writes `head` and then `parts`: at `offset` in a file, or with None as the whole file."""

    key: str

    def __init__(
        self, file: str, offset: int | None, head: bytes, parts: Sequence[Part], packed: bool
    ) -> None:
        self.key, self._offset, self._head, self._packed = file, offset, head, packed
        self.parts = parts
        self._size = len(head) + sum([stored_size(part, packed) for part in parts])

    @property
    def writes(self) -> int:
        return self._size

    def fingerprint(self) -> object:
        return self.key, self._offset, self._head, self._packed

    def run(self, output: Destination, scratch: Scratch, advance: Advance) -> None:
        file = output / self.key
        opened = file.create(self.writes) if self._offset is None else file.patch(self._offset)
        with opened as sink:
            sink.write(self._head)
            for part in self.parts:
                write_part(sink, part, self._packed, scratch, advance)
            if self._offset is None:
                scratch.settle()  # In a bucket, closing the file publishes it.


class _WriteSmall(_Write):
    """Gathers whole small arrays in memory, to write them at once."""

    def run(self, output: Destination, scratch: Scratch, advance: Advance) -> None:
        data, start = bytearray(self.writes), 0
        for path, leaf, window in self.parts:
            block: Array = np.ndarray(leaf.shape, leaf.dtype, data, start)
            with blaming(path):
                leaf.fill(window, block, scratch)
            start += block.nbytes
        with (output / self.key).patch(self._offset or 0) as sink:
            sink.write(memoryview(data))
        advance(len(data))


def stored_size(part: Part, packed: bool) -> int:
    return windows.volume(part.window) * part.leaf.element.bits // 8 if packed else part.size


def write_part(sink: Sink, part: Part, packed: bool, scratch: Scratch, advance: Advance) -> None:
    blocks, width = _blocks(part, scratch, advance), part.leaf.element.bits
    with blaming(part.path):
        for data in pack(blocks, width) if packed and width < 8 else map(bytes_of, blocks):
            sink.write(data)


def _blocks(part: Part, scratch: Scratch, advance: Advance) -> Iterator[Array]:
    for _, block in part.leaf.blocks(part.window, scratch):
        yield block
        advance(block.nbytes)
