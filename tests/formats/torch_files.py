"""Writes PyTorch's zip layout without PyTorch, for files that are large, odd or hostile."""

import io
import pickle
import zipfile
from dataclasses import dataclass

from tests.support import FIXTURES

TORCH = FIXTURES / "torch"


@dataclass
class Tensor:
    """A float32 view of storage 0."""

    storage_length: int
    offset: int
    shape: tuple
    strides: tuple

    @classmethod
    def viewing(cls, view, base):
        offset = (view.ctypes.data - base.ctypes.data) // 4
        return cls(base.size, offset, view.shape, tuple(step // 4 for step in view.strides))


class _Pickler(pickle._Pickler):
    def save(self, value, save_persistent_id=True):
        if not isinstance(value, Tensor):
            super().save(value, save_persistent_id)
            return
        self.write(b"ctorch._utils\n_rebuild_tensor_v2\n((Vstorage\nctorch\nFloatStorage\n")
        self.write(b"V0\nVcpu\nI%d\ntQ" % value.storage_length)
        for argument in (value.offset, value.shape, value.strides, False, {}):
            self.save(argument)
        self.write(b"tR")


def pickled(value, protocol=2):
    stream = io.BytesIO()
    _Pickler(stream, protocol).dump(value)
    return stream.getvalue()


def torch_zip(file, value, storages=(), *, compressed=False):
    """`value` may be the bytes of a pickle."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED * compressed, compresslevel=1) as archive:
        archive.writestr("x/data.pkl", value if isinstance(value, bytes) else pickled(value))
        for key, storage in enumerate(storages):
            archive.writestr(f"x/data/{key}", storage.tobytes())
        archive.writestr("x/version", "3\n")
    return file


def data_offset(file, name):
    """Where a member's stored bytes start."""
    with zipfile.ZipFile(file) as archive:
        start = archive.getinfo(name).header_offset
    header = file.read_bytes()[start : start + 30]
    return start + 30 + sum(int.from_bytes(header[at : at + 2], "little") for at in (26, 28))
