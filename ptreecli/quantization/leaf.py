"""The quantised leaf, and the leaves that make its parts from plain weights."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from ptreecli.arrays import windows
from ptreecli.arrays.casting import cast_into
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import BY_TAG, ElementType, element_type
from ptreecli.arrays.windows import Shape, Window
from ptreecli.errors import UsageError
from ptreecli.lazy.elementwise import Loss, slab_limit
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.scratch import Scratch
from ptreecli.quantization import grid
from ptreecli.quantization.scheme import Parts, Scheme

_BYTES_PER_VALUE = 16  # A band is held in a few forms at once.


class Quantized(ArrayLeaf):
    """A weight that is stored as `parts`, the codes first. It has the weight's own shape, and reads
    as its values, rounded once to `element`. `label` names it in messages."""

    def __init__(
        self,
        scheme: Scheme,
        parts: Mapping[str, ArrayLeaf],
        shape: Shape,
        element: ElementType = BY_TAG["f32"],
        label: str = "",
    ) -> None:
        super().__init__(element, shape)
        self.scheme, self.parts, self.label = scheme, dict(parts), label
        self.inputs = tuple(parts.values())

    @property
    def overhead(self) -> int:
        return super().overhead + _band_bytes(self.scheme, self.shape)

    def pins(self, window: Window, block: int) -> Iterable[Hashable]:
        rows = (*window[:-1], (0, self.shape[-1]))
        covers = [(part, self.scheme.cover(part.shape, self.shape, rows)) for part in self.inputs]
        return [pin for part, cover in covers for pin in part.pins(cover, block)]

    def fingerprint(self) -> object:
        return repr(self.scheme), list(self.parts)

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        for band in _bands(self.scheme, self.shape, window, scratch):
            last, values = scratch.kept.pop(self, (None, None))
            if last != band:
                parts = {
                    name: part.block(self.scheme.cover(part.shape, self.shape, band), scratch)
                    for name, part in self.parts.items()
                }
                with np.errstate(all="ignore"):
                    values = self.scheme.decode(parts, band)
            shared = windows.intersect(band, window) or band
            if not _ends(shared, band):
                scratch.kept[self] = band, values
            into = out[windows.selector(shared, window)]
            if lost := cast_into(values[windows.selector(shared, band)], into):
                scratch.losses[Loss(True, self.element.name, self.label)] += lost


def quantize(
    weight: ArrayLeaf, scheme: Scheme, label: str, given: Mapping[str, ArrayLeaf] = {}
) -> Quantized:
    """`weight` with lazy parts, which a writer stores. `given` are small parts that depend on more
    than one band. Writing the codes measures the rounding error, under `label`."""
    encoder = _Encoder(weight, scheme, label, given)
    parts = {name: Encoded(encoder, name) for name in encoder.layout}
    return Quantized(scheme, {**parts, **given}, weight.shape, weight.element, label)


class _Encoder:
    """Reads each band once. The scales are a by-product of the codes, and wait in the scratch."""

    def __init__(
        self, weight: ArrayLeaf, scheme: Scheme, label: str, given: Mapping[str, ArrayLeaf]
    ) -> None:
        self.weight, self.scheme, self.label, self.given = weight, scheme, label, given
        self.layout = scheme.layout(weight.shape)
        self.codes = next(iter(self.layout))

    def take(self, name: str, band: Window, scratch: Scratch, *, for_good: bool) -> Array:
        waiting = scratch.kept.setdefault((self, band), {})  # None stands for one that is written.
        part: Array | None = waiting.get(name)
        if part is None:
            made = self._encoded(band, scratch, measure=name == self.codes)
            part = made[name]
            for other in made.keys() - waiting.keys() - {self.codes}:
                waiting[other] = made[other]
        waiting[name] = None if for_good else part
        if len(waiting) == len(self.layout) and all(each is None for each in waiting.values()):
            del scratch.kept[self, band]
        return part

    def _encoded(self, band: Window, scratch: Scratch, *, measure: bool) -> Parts:
        given = {n: x.block(windows.whole(x.shape), scratch) for n, x in self.given.items()}
        block = self.weight.block(band, scratch)
        with np.errstate(all="ignore"):
            parts, error, norm = self.scheme.encode_measured(block, given)
        if not math.isfinite(norm):
            hint = "`ptree validate --finite` lists such arrays."
            raise UsageError(f"cannot quantise {self.label}: it has NaNs or infinities", hint=hint)
        if measure:
            before = scratch.errors.get(self.label, (0.0, 0.0))
            scratch.errors[self.label] = before[0] + error, before[1] + norm
        return parts


class Encoded(ArrayLeaf):
    """One stored part of a weight that is being quantised."""

    def __init__(self, encoder: _Encoder, name: str) -> None:
        super().__init__(*encoder.layout[name])
        self.encoder, self._name, self._fixed = encoder, name, True
        self.inputs = (encoder.weight, *encoder.given.values())
        self.is_byproduct = name != encoder.codes

    @property
    def overhead(self) -> int:
        _, *others = self.encoder.layout.values()
        waiting = sum(element.size * math.prod(shape) for element, shape in others)
        return super().overhead + waiting + _band_bytes(self.encoder.scheme, self.inputs[0].shape)

    def pins(self, window: Window, block: int) -> Iterable[Hashable]:
        if len(self.encoder.layout) > 1:
            return [self.encoder, *super().pins(window, block)]
        return self.inputs[0].pins(self._rows(window), block)

    def fingerprint(self) -> object:
        return repr(self.encoder.scheme), self._name

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        scheme, shape = self.encoder.scheme, self.inputs[0].shape
        for band in _bands(scheme, shape, self._rows(window), scratch):
            cover = scheme.cover(self.shape, shape, band)
            if shared := windows.intersect(cover, window):
                part = self.encoder.take(self._name, band, scratch, for_good=_ends(shared, cover))
                out[windows.selector(shared, window)] = part[windows.selector(shared, cover)]

    def _rows(self, window: Window) -> Window:
        """The rows of the weight that a window of this part comes from."""
        shape, step = self.inputs[0].shape, self.encoder.scheme.rows
        spans = [
            (a, b) if own == full else (a * step, min(b * step, full))
            for (a, b), own, full in zip(window[:-1], self.shape, shape, strict=False)
        ]
        return (*spans, (0, shape[-1]))


def _bands(scheme: Scheme, shape: Shape, window: Window, scratch: Scratch) -> Iterator[Window]:
    """Those that `window` touches. They lie on a fixed grid, so that each is worked out once."""
    cell = list(windows.slab_shape(shape, slab_limit(scratch.kernel_block)))
    cell[-1] = shape[-1]
    if len(shape) > 1 and cell[-2] < shape[-2]:
        cell[-2] = max(cell[-2] // scheme.rows, 1) * scheme.rows
    for index in windows.cells(window, tuple(cell)):
        yield windows.cell_window(index, tuple(cell), shape)


def _band_bytes(scheme: Scheme, shape: Shape) -> int:
    return _BYTES_PER_VALUE * min(scheme.rows * shape[-1], math.prod(shape))


def _ends(part: Window, whole: Window) -> bool:
    return all(a[1] == b[1] for a, b in zip(part, whole, strict=True))


class Overall(ArrayLeaf):
    """A part that follows from the largest magnitude in `weights`, which takes a pass over them."""

    is_byproduct = True

    def __init__(self, scheme: Scheme, name: str, weights: Sequence[ArrayLeaf]) -> None:
        super().__init__(element_type(scheme.overall(np.ones(1, np.float32))[name].dtype), (1,))
        self._scheme, self._name, self.inputs, self._fixed = scheme, name, tuple(weights), True

    def pins(self, window: Window, block: int) -> Iterable[Hashable]:
        return [self]

    def fingerprint(self) -> object:
        return repr(self._scheme), self._name

    def fill(self, window: Window, out: Array, scratch: Scratch) -> None:
        if self not in scratch.kept:
            most = np.zeros(1, np.float32)
            for weight in self.inputs:
                for _, block in weight.blocks(windows.whole(weight.shape), scratch):
                    cast_into(block.reshape(-1), values := np.empty(block.size, np.float32))
                    most = np.fmax(most, grid.largest(values, block.size))
            scratch.kept[self] = self._scheme.overall(most)[self._name]
        out[...] = scratch.kept[self]
