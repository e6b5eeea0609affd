"""The bytes and the numpy arrays that lie within a pickle."""

from __future__ import annotations

import math
from typing import Any

from ptreecli.arrays.dtypes import BY_TYPE_CODE
from ptreecli.arrays.windows import c_strides
from ptreecli.formats.pickles.objects import Call, Name
from ptreecli.formats.torch.tensors import integers
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.strided import fortran_strides, strided_array
from ptreecli.limits import checked_shape
from ptreecli.storage.store import InMemory, Location


class InlineData:
    """Decodes each text once, so that data which the pickle shares is shared in memory too."""

    def __init__(self, file: Location) -> None:
        self._file = file
        self._encodings: dict[tuple[str, str], bytes] = {}

    def bytes_of(self, value: Any) -> bytes | None:
        """Before protocol 3, bytes are pickled as text to be encoded."""
        match value:
            case bytes():
                return value
            case Call("builtins.bytes", ()):
                return b""
            case Call("_codecs.encode", (str(text), "latin1")):
                return self._encoded(text, "latin-1")
        return None

    def array(self, call: Call) -> ArrayLeaf | str | None:
        """None if it is no numpy array, and a description if it is one that ptree cannot read."""
        match call:  # dill wraps what numpy's own pickle would do.
            case Call("dill._dill._create_array", (Name(name), tuple(arguments), state, _)):
                call = Call(name, arguments)
                call.state = state
        match call.name.startswith("numpy.") and call.name.rpartition(".")[2], call:
            case "_reconstruct", Call(
                _, (Name("numpy.ndarray"), *_), state=(_, shape, dtype, fortran, data)
            ):
                pass
            case "_frombuffer", Call(_, (data, dtype, shape, "C" | "F" as order)):
                fortran = order == "F"
            case "scalar", Call(_, (dtype, data)):
                shape, fortran = (), False
            case _:
                return None
        match dtype:
            case Call("numpy.dtype", (str(code), *_), state=(_, str(byte_order), *_)) if (
                code in BY_TYPE_CODE
            ):
                element, shape = BY_TYPE_CODE[code], checked_shape(integers(shape), self._file)
            case _:
                return "a numpy array of an unsupported dtype"
        # Python 2 pickled bytes as strings.
        data = self._encoded(data, "utf-8") if isinstance(data, str) else self.bytes_of(data)
        if data is None or len(data) != math.prod(shape) * element.size:
            raise ValueError("a numpy array's bytes do not fit its shape and dtype")
        span = InMemory(data, self._file).span()
        strides = fortran_strides(shape) if fortran else c_strides(shape)
        leaf = strided_array(
            self._file, span, element, shape, strides, big_endian=byte_order == ">"
        )
        # As in a save: a numpy scalar is a setting or a score, and no weight.
        return leaf.annotated(fixed=True) if call.name.endswith(".scalar") else leaf

    def _encoded(self, text: str, encoding: str) -> bytes:
        if (text, encoding) not in self._encodings:
            self._encodings[text, encoding] = text.encode(encoding, "surrogateescape")
        return self._encodings[text, encoding]
