"""What every scheme is: a way to turn whole rows of a weight into stored parts, and back."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

from ptreecli.arrays import windows
from ptreecli.arrays.casting import cast_into
from ptreecli.arrays.deferred import Array, np
from ptreecli.arrays.dtypes import ElementType
from ptreecli.arrays.windows import Shape, Window
from ptreecli.quantization import grid

Parts = Mapping[str, Array]
Layout = dict[str, tuple[ElementType, Shape]]


class Scheme(ABC):
    """A frozen dataclass, so that its `repr` tells it from any other. It works on one *band* at a
    time: a window of the weight that holds whole rows, and starts at a multiple of `rows`."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def rows(self) -> int:
        """How many rows are coded together."""
        return 1

    def layout(self, shape: Shape) -> Layout:
        """The parts that `encode` makes of a weight of this shape, the codes first."""
        raise NotImplementedError(f"{self.name} is only read")

    def overall(self, largest: Array) -> Parts:
        """The parts that follow from the largest magnitude in the whole weight."""
        return {}

    def encode(self, values: Array, given: Parts) -> Parts:
        """The parts of a band of finite float32 values, which must stay as they are. `given` has
        the parts that were worked out beforehand, such as a scale for the whole weight."""
        raise NotImplementedError(f"{self.name} is only read")

    def encode_measured(self, block: Array, given: Parts) -> tuple[Parts, float, float]:
        """`encode` for a band as it is stored, with the sums of its squared errors and squared
        values. If the last is not finite, the others do not count."""
        values = np.empty(block.shape, np.float32)
        cast_into(block, values)
        if not math.isfinite(norm := grid.squares(values)):
            return {}, norm, norm
        parts = self.encode(values, given)
        decoded = self.decode({**parts, **given}, windows.whole(block.shape))
        return parts, grid.squares(decoded, values), norm

    @abstractmethod
    def decode(self, parts: Parts, band: Window) -> Array:
        """The values in `band` as a new float32 array, from what `cover` names of each part."""

    def cover(self, part: Shape, shape: Shape, band: Window) -> Window:
        """The window that `band` of a weight needs of a part. As a rule, a part has a row for each
        row of the weight or some for each `rows` of them; any other is a table, read whole."""
        if len(part) != len(shape) or not part:
            return windows.whole(part)
        spans = [
            span if own == full else (0, 1) if own == 1 else self._share(span, own, full)
            for span, own, full in zip(band[:-1], part, shape, strict=False)
        ]
        return (*spans, (0, part[-1]))

    def _share(self, span: tuple[int, int], own: int, full: int) -> tuple[int, int]:
        each = max(own // -(-full // self.rows), 1)
        return span[0] // self.rows * each, -(-span[1] // self.rows) * each
