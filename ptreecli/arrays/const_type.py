"""The dtypes of constants: a scalar kind and a number of lanes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from ptreecli.arrays.dtypes import BY_TAG, ElementType, element_type
from ptreecli.errors import UsageError

# In sorting order. A `weakint` is an integer that has not been given a width yet.
CONST_TAGS = (
    *("bool", "weakint", "i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64"),
    *("fp8e4m3", "fp8e4m3fnuz", "fp8e5m2", "fp8e5m2fnuz", "f16", "bf16", "f32", "f64"),
)


@functools.total_ordering
@dataclass(frozen=True)
class ConstType:
    """Prints as `f32`, or with lanes as `f32×4`. Sorts by kind, then by lanes."""

    tag: str
    lanes: int = 1

    def __post_init__(self) -> None:
        if self.tag not in CONST_TAGS:
            raise UsageError(
                f"there are no constants of dtype {self.tag!r}",
                hint=f"Known: {', '.join(CONST_TAGS)}.",
            )
        if self.lanes < 0:
            raise UsageError(f"a dtype cannot have {self.lanes} lanes")

    @staticmethod
    def of(dtype: Any) -> ConstType:
        """From a printed form, an element type, or anything that numpy takes as a dtype."""
        if isinstance(dtype, ConstType):
            return dtype
        lanes = 1
        if isinstance(dtype, str):
            scalar, _, count = dtype.partition("×")
            if count.isdecimal():
                dtype, lanes = scalar, int(count)
            if dtype == "weakint":
                return ConstType(dtype, lanes)
        return ConstType(element_type(dtype).tag, lanes)

    @property
    def element(self) -> ElementType:
        """The type of one lane. A `weakint` has the range of `i64`."""
        return BY_TAG["i64" if self.tag == "weakint" else self.tag]

    def __lt__(self, other: ConstType) -> bool:
        return (CONST_TAGS.index(self.tag), self.lanes) < (CONST_TAGS.index(other.tag), other.lanes)

    def __str__(self) -> str:
        return self.tag if self.lanes == 1 else f"{self.tag}×{self.lanes}"
