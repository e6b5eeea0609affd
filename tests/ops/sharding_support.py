"""What the tests of sharded loads, saves and `ptree place` share."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from ptreecli.arrays.windows import selector
from ptreecli.lazy import codecs, scratch
from ptreecli.storage.local import store as local


@contextmanager
def watching():
    """Counts the bytes read from files, the times that each chunk is decoded, and the spills."""
    seen = SimpleNamespace(reads=[], chunks=[], spills=[])

    def spy(owner, name, log, measure):
        real = getattr(owner, name)

        def method(self, *arguments):
            log.append(measure(*arguments))
            return real(self, *arguments)

        return mock.patch.object(owner, name, method)

    with (
        spy(local._LocalReader, "scatter", seen.reads, lambda _, buffers: sum(map(len, buffers))),
        spy(codecs.Decoder, "__init__", seen.chunks, lambda chunk, reader: chunk.span),
        spy(scratch.Team, "spill", seen.spills, id),
    ):
        yield seen
    seen.bytes, seen.decodes = sum(seen.reads), Counter(seen.chunks)


def assert_shards(value, whole, devices=None):
    placement = value.placement
    windows = dict(zip(placement.devices, placement.windows(whole.shape), strict=True))
    wanted = [device for device in placement.devices if devices is None or device in devices]
    assert [shard.device for shard in value.shards()] == wanted
    for device, array in value.shards():
        part = np.asarray(whole[selector(windows[device])])
        assert (array.dtype, array.shape) == (part.dtype, part.shape)
        assert array.tobytes() == part.tobytes()
