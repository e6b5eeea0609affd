"""The lazy leaf: an array that has a shape and a dtype now, and data when it is asked for."""

from __future__ import annotations

import copy
import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from ptreecli import kernels
from ptreecli.arrays import windows
from ptreecli.arrays.casting import cast_into, check_cast, count_lost
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import ElementType, element_type
from ptreecli.arrays.facts import NO_FACTS, Facts, Kept
from ptreecli.arrays.shaped import Shaped
from ptreecli.arrays.windows import Shape, Window
from ptreecli.findings import Finding
from ptreecli.lazy.codecs import Chunk
from ptreecli.lazy.elementwise import (
    Formula,
    Identity,
    Loss,
    fused_limit,
    refuse_losses,
    slab_limit,
)
from ptreecli.lazy.scratch import Scratch
from ptreecli.storage.store import Location
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import leaves

_KERNEL_TYPES = ("bf16", "f16", "f32")
_SAME_RANGE = ("f32", "bf16")


class ArrayLeaf(Shaped):
    """An array in a checkpoint, or one computed from such arrays. Index it to read from it.

    Only `shape`, `dtype`, `ndim`, `size`, `nbytes`, `read`, `astype` and indexing are public.
    Within ptree, a format or an edit implements `fill` and `fingerprint`.
    """

    inputs: tuple[ArrayLeaf, ...] = ()
    """The leaves that this one is computed from."""

    origin: Location | None = None
    """The file or folder that a stored leaf lies in."""

    is_byproduct = False
    """It is made along with another leaf that has the same pins, and is best read after that."""

    facts: Facts = NO_FACTS
    _fixed: bool | None = None

    def __init__(self, element: ElementType, shape: Shape) -> None:
        self.element, self.shape = element, shape

    @abstractmethod
    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        """Write a non-empty window into `out`, which has its shape and may be strided.

        Besides `out`, this may take a few times `scratch.block` bytes, however large the window.
        """

    @abstractmethod
    def fingerprint(self) -> object:
        """All that decides its elements besides its class, dtype, shape and inputs."""

    @property
    def tile(self) -> Shape:
        """The cell of the grid in which the data is stored. Cell by cell is the fastest order."""
        return tuple([max(extent, 1) for extent in self.shape])

    @property
    def stored_bytes(self) -> int | None:
        """What it takes on disk, if that is known without a look at its files."""
        return None

    @property
    def has_checksums(self) -> bool:
        return False

    @property
    def overhead(self) -> int:
        """The memory that reading takes beyond the scratch, for codecs that cannot be streamed."""
        return max([leaf.overhead for leaf in self.inputs]) if self.inputs else 0

    def pins(self, window: Window, block: int) -> Iterable[Hashable]:
        """What reading `window` must decode from its start. Windows that share one of these are
        read by one task, in order, so that it is decoded once."""
        if not self.inputs:
            return ()
        return [pin for leaf in self.inputs for pin in leaf.pins(windows.whole(leaf.shape), block)]

    def faults(self, *, thorough: bool) -> Iterator[Finding]:
        """What can be found wrong without reading array data: from the sizes of files alone or,
        if `thorough`, from their indexes and framing too."""
        for leaf in self.inputs:
            yield from leaf.faults(thorough=thorough)

    @property
    def is_checked_by_reading(self) -> bool:
        """Whether reading all of it finds whatever thorough `faults` would."""
        return False

    def regions(self, limit: int) -> Iterator[Window]:
        """Windows of about `limit` bytes that cover it in storage order: whole tiles where those
        are small, and else one tile after another in slabs."""
        if 0 < self.nbytes <= limit:
            yield windows.whole(self.shape)
            return
        count, tile = max(limit // self.element.size, 1), self.tile
        tiles = windows.slab_shape(windows.grid_shape(self.shape, tile), count // math.prod(tile))
        cell = tuple([n * extent for n, extent in zip(tiles, tile, strict=True)])
        for index in windows.cells(windows.whole(self.shape), cell):
            yield from windows.slabs(windows.cell_window(index, cell, self.shape), count)

    def stored_regions(self, limit: int) -> Iterable[Window]:
        """The regions that can be verified, which may be far less than the shape claims."""
        if any(fault.severity == "error" for fault in self.faults(thorough=False)):
            return ()
        # A stream's checksum is known only at its end, so it must not be cut.
        whole = windows.whole(self.shape)
        return [whole] if any(self.pins(whole, 1)) else self.regions(limit)

    def stored_parts(
        self, region: Window, scratch: Scratch
    ) -> Iterator[tuple[Window, Chunk | None]]:
        """What can be damaged by itself. A part with a chunk can be verified without numpy."""
        yield region, None

    def is_sound(self, region: Window, scratch: Scratch) -> bool:
        """True if a short cut shows that a stored region is. If not, `stored_parts` has to tell."""
        return False

    def absent_value(self) -> Array | None:
        """What the elements outside `stored_parts` read as, if a writer may leave some out."""
        return None

    def read_cost(self, window: Window, scratch: Scratch) -> int:
        """The stored bytes that reading a non-empty window takes. By default, whole tiles."""
        touched = windows.cells(window, self.tile)
        count = sum(windows.volume(windows.cell_window(i, self.tile, self.shape)) for i in touched)
        return count * (self.stored_bytes or self.nbytes) // self.size

    @property
    def fixed(self) -> bool:
        return super().fixed if self._fixed is None else self._fixed

    def annotated(
        self, facts: Facts | None = None, *, fixed: bool | None = None, **changed: Any
    ) -> Self:
        """The same data with another role, with other facts, or with some of them changed."""
        other = copy.copy(self)
        facts = self.facts if facts is None else facts
        other.facts = facts._replace(**changed) if changed else facts
        other._fixed = self._fixed if fixed is None else fixed
        return other

    def sources(self) -> Iterator[ArrayLeaf]:
        """The stored or held leaves at the bottom of this one."""
        if not self.inputs:
            yield self
        for leaf in self.inputs:
            yield from leaf.sources()

    def block_bytes(self, scratch: Scratch) -> int:
        """How much of it is best read at a time."""
        return scratch.block

    def blocks(self, window: Window, scratch: Scratch) -> Iterator[tuple[Window, Array]]:
        """`window` in C order, a block at a time. Each block is overwritten by the next."""
        limit = max(self.block_bytes(scratch) // self.element.size, 1)
        if 0 < windows.volume(window) <= limit:
            yield window, self.block(window, scratch)
            return
        buffer = np.empty(min(limit, windows.volume(window)), self.dtype)
        for slab in windows.slabs(window, limit):
            block = buffer[: windows.volume(slab)].reshape(windows.extents(slab))
            self.fill(slab, block, scratch)
            yield slab, block

    def block(self, window: Window, scratch: Scratch) -> Array:
        """A new array of a small window that is not empty."""
        block = np.empty(windows.extents(window), self.dtype)
        self.fill(window, block, scratch)
        return block

    def operand(self, window: Window, scratch: Scratch) -> Array:
        """Like `block`, to compute with: a result of arithmetic is not rounded."""
        return self.block(window, scratch)

    @property
    def operand_size(self) -> int | None:
        """The bytes of an element of `operand`, if it suits a kernel and is not numpy's work."""
        return self.element.size if self.element.tag in _KERNEL_TYPES else None

    def read(self, window: Window | None = None) -> Array:
        """A new numpy array that holds one `(start, stop)` range per axis, or everything."""
        window = windows.whole(self.shape) if window is None else window
        bounds = zip(window, self.shape, strict=True)
        if not all(0 <= start <= stop <= extent for (start, stop), extent in bounds):
            raise IndexError(f"the window {window} does not fit the shape {self.shape}")
        out = np.empty(windows.extents(window), self.dtype)
        if out.size:
            with Scratch() as scratch:
                self.fill(window, out, scratch)
            refuse_losses(scratch.losses)
        return out

    def scalar_bytes(self) -> bytes:
        """The bytes of a 0-d array. Stored leaves get them without numpy where they can."""
        return self.read().tobytes()

    def __getitem__(self, index: Any) -> Any:
        from ptreecli.arrays.indexing import split_index

        window, within = split_index(index, self.shape)
        return self.read(window)[within]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.read() if dtype is None else self.read().astype(dtype, copy=False)

    def astype(self, dtype: Any) -> ArrayLeaf:
        """A lazy cast."""
        element = element_type(dtype)
        return self if element == self.element else cast(self, element)

    def __repr__(self) -> str:
        return f"<lazy {self.signature}>"


class ElementwiseArray(ArrayLeaf):
    """A formula of its inputs, which broadcast, rounded once to `element`. The shape, role and
    facts are those of `like`. `label` names it in messages. It is in this file because any
    leaf's `astype` makes one."""

    def __init__(
        self,
        formula: Formula,
        inputs: Sequence[ArrayLeaf],
        like: ArrayLeaf,
        element: ElementType,
        label: str | None = None,
    ) -> None:
        super().__init__(element, like.shape)
        self.formula, self.inputs, self._fixed = formula, tuple(inputs), like.fixed
        kept: list[Kept] = ["shape", "values"] if isinstance(formula, Identity) else ["shape"]
        self.facts = like.facts.after(kept, None)
        self._tile, self._label = like.tile, label or like.signature

    def fingerprint(self) -> object:
        return repr(self.formula)

    @property
    def tile(self) -> Shape:
        return self._tile

    def pins(self, window: Window, block: int) -> Iterable[Hashable]:
        return [pin for leaf in self.inputs for pin in leaf.pins(self._needed(window, leaf), block)]

    @property
    def operand_size(self) -> int | None:
        if isinstance(self.formula, Identity):
            return super().operand_size
        is_single = getattr(self.formula, "dtype", None) == "float32"
        return 4 if is_single and self._is_fused else None

    def operand(self, window: Window, scratch: Scratch) -> Array:
        if isinstance(self.formula, Identity):  # That rounding was asked for.
            return self.block(window, scratch)
        if not self.operand_size:
            return self._exact(window, self._operands(window, scratch), scratch)
        self.fill(window, out := np.empty(windows.extents(window), np.float32), scratch)
        return out

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        # A formula may hold a block of each input.
        limit = small = slab_limit(scratch.block * 8 // max(len(self.inputs), 8))
        if self._is_fused:
            limit = fused_limit(scratch.kernel_block, self._operand_sizes)
        for slab in windows.slabs(window, limit):
            part = out if slab is window else out[windows.selector(slab, window)]
            if not self._is_fused:
                self._round(slab, self._operands(slab, scratch), part, scratch)
                continue
            blocks = [*self._operands(slab, scratch)]
            into = part if part.flags.c_contiguous else np.empty(part.shape, part.dtype)
            if (flushed := self.formula.fused(blocks, slab, into)) is not None:  # type: ignore[attr-defined]
                self._note(False, flushed, scratch)
                if into is not part:
                    part[...] = into
                continue
            for piece in windows.slabs(slab, small):
                at = windows.selector(piece, slab)
                cut = ((x[at] if x.ndim == self.ndim else x).copy() for x in blocks)
                self._round(piece, cut, part[at], scratch)

    def block_bytes(self, scratch: Scratch) -> int:
        return scratch.kernel_block if self._is_fused else scratch.block

    @functools.cached_property
    def _operand_sizes(self) -> list[int]:
        """Empty if no kernel takes them. Factors, which have an axis of their own, do not count."""
        arrays = [leaf for leaf in self.inputs if leaf.ndim <= self.ndim]
        fits = hasattr(self.formula, "fused") and all(x.shape == self.shape for x in arrays)
        return operand_sizes(arrays) if fits and self.element.tag in _KERNEL_TYPES else []

    @property
    def _is_fused(self) -> bool:
        return kernels.in_use != "numpy" and bool(self._operand_sizes)

    def _needed(self, window: Window, leaf: ArrayLeaf) -> Window:
        return window if leaf.shape == self.shape else windows.broadcast(window, leaf.shape)

    def _operands(self, slab: Window, scratch: Scratch) -> Iterator[Array]:
        return (leaf.operand(self._needed(slab, leaf), scratch) for leaf in self.inputs)

    def _exact(self, slab: Window, blocks: Iterator[Array], scratch: Scratch) -> Array:
        overflows = []
        with np.errstate(all="ignore", over="call", call=lambda *_: overflows.append(True)):
            exact = np.asarray(self.formula(blocks, slab))
        if overflows:
            self._note(True, exact.size - int(np.count_nonzero(np.isfinite(exact))), scratch)
        return exact

    def _round(self, slab: Window, blocks: Iterator[Array], out: Array, scratch: Scratch) -> None:
        exact = self._exact(slab, blocks, scratch)
        overflowed = cast_into(exact, out)
        self._note(True, overflowed, scratch)
        if isinstance(self.formula, Identity) and not overflowed:
            self._note(False, count_lost(exact, out), scratch)

    def _note(self, overflowed: bool, count: int, scratch: Scratch) -> None:
        # bfloat16 has the range of float32. It flushes only denormals, at which the moments of a
        # dead unit get stuck.
        if count and (overflowed or (self.inputs[0].element.tag, self.element.tag) != _SAME_RANGE):
            scratch.losses[Loss(overflowed, self.element.name, self._label, self.size)] += count


def operand_sizes(inputs: Sequence[ArrayLeaf]) -> list[int]:
    sizes = [leaf.operand_size or 0 for leaf in inputs]
    return sizes if all(sizes) else []


Named = Mapping[str, ArrayLeaf]


def cast(leaf: ArrayLeaf, element: ElementType, label: str | None = None) -> ArrayLeaf:
    check_cast(leaf.element, element)
    return ElementwiseArray(Identity(), [leaf], leaf, element, label)


def uncast(leaf: ArrayLeaf) -> ArrayLeaf:
    """What `leaf` was before any casts."""
    while isinstance(leaf, ElementwiseArray) and isinstance(leaf.formula, Identity):
        leaf = leaf.inputs[0]
    return leaf


def arrays_of(
    tree: Any, where: Callable[[ArrayLeaf], object] | None = None
) -> list[tuple[Path, ArrayLeaf]]:
    if where is None:
        return [each for each in leaves(tree) if isinstance(each[1], ArrayLeaf)]
    return leaves(tree, lambda leaf: isinstance(leaf, ArrayLeaf) and where(leaf))


def by_name(tree: Any) -> dict[str, ArrayLeaf]:
    return {str(path): leaf for path, leaf in arrays_of(tree)}
