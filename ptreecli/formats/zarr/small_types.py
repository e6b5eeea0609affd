"""bfloat16 and the other ml_dtypes types for zarr-python, which has none of them built in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from zarr.core.dtype.common import HasItemSize
from zarr.dtype import ZDType, data_type_registry

from ptreecli.arrays.dtypes import ELEMENT_TYPES, ElementType
from ptreecli.arrays.literals import fill_bytes

try:
    from zarr.errors import DataTypeValidationError  # type: ignore[attr-defined, unused-ignore]
except ImportError:  # zarr 3.1 has it here, where newer releases deprecate it.
    from zarr.dtype import DataTypeValidationError


@dataclass(frozen=True, kw_only=True)
class _SmallType(ZDType[Any, Any], HasItemSize):
    element: ClassVar[ElementType]

    @classmethod
    def from_native_dtype(cls, dtype: Any) -> Self:
        return cls._if(dtype == cls.element.numpy, dtype)

    def to_native_dtype(self) -> Any:
        return self.element.numpy

    @classmethod
    def _from_json_v2(cls, data: Any) -> Self:
        return cls._if(isinstance(data, dict) and data.get("name") == cls.element.name, data)

    @classmethod
    def _from_json_v3(cls, data: Any) -> Self:
        return cls._if(data == cls.element.name, data)

    @classmethod
    def _if(cls, matches: bool, given: object) -> Self:
        if not matches:
            raise DataTypeValidationError(f"{given!r} is not {cls.element.name}")
        return cls()

    def to_json(self, zarr_format: int) -> Any:
        name = self.element.name
        return name if zarr_format == 3 else {"name": name, "object_codec_id": None}

    @property
    def item_size(self) -> int:
        return self.element.size

    def _check_scalar(self, data: object) -> bool:
        return isinstance(data, int | float | np.generic)

    def cast_scalar(self, data: object) -> Any:
        return self.element.numpy.type(data)

    def default_scalar(self) -> Any:
        return self.from_json_scalar(None, zarr_format=3)

    def from_json_scalar(self, data: Any, *, zarr_format: int) -> Any:
        return np.frombuffer(fill_bytes(self.element, data), self.element.numpy)[0]

    def to_json_scalar(self, data: object, *, zarr_format: int) -> Any:
        value = self.cast_scalar(data).item()
        return {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}.get(str(value), value)


def _type_for(element: ElementType) -> type[_SmallType]:
    fields = {"element": element, "_zarr_v3_name": element.name, "dtype_cls": type(element.numpy)}
    return type(element.name, (_SmallType,), fields | {"__module__": __name__})


_TYPES = {element.name: _type_for(element) for element in ELEMENT_TYPES if not element.in_numpy}

# Under their own names, for the `zarr.data_type` entry points and for pickle.
globals().update(_TYPES)


def register_zarr_dtypes() -> None:
    """Let zarr-python read and write bfloat16, float8, float6, float4, int4 and int2 arrays."""
    for name, small_type in _TYPES.items():
        if name not in data_type_registry.contents:
            data_type_registry.register(name, small_type)
