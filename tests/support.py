"""Fixtures on disk, sample arrays, and comparisons that several test modules share."""

import json
import shutil
from pathlib import Path

import numpy as np

import ptreecli as pt
from ptreecli.arrays.dtypes import element_type

FIXTURES = Path(__file__).parent / "fixtures"
ORBAX = FIXTURES / "orbax"


def copy_fixture(name, folder):
    """A copy of an Orbax fixture that may be damaged."""
    return Path(shutil.copytree(ORBAX / name, folder / name))


def expected(name):
    return json.loads((ORBAX / f"{name}.expected.json").read_text())


def random_array(shape, dtype="float32", seed=0):
    """Random bit patterns, so that NaN payloads and subnormals are in it."""
    element = element_type(dtype)
    high = 2 if element.kind == "bool" else min(256, 2**element.bits)
    raw = np.random.default_rng(seed).integers(0, high, (*shape, element.size), np.uint8)
    return raw.view(element.numpy).reshape(shape)


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_same(actual, wanted):
    """The same containers, and the same arrays bit for bit."""
    if isinstance(wanted, dict):
        assert isinstance(actual, dict) and actual.keys() == wanted.keys()
        for key in wanted:
            assert_same(actual[key], wanted[key])
    elif isinstance(wanted, list | tuple):
        assert type(actual) is type(wanted) and len(actual) == len(wanted)
        for pair in zip(actual, wanted, strict=True):
            assert_same(*pair)
    elif hasattr(wanted, "shape"):
        actual, wanted = np.asarray(actual), np.asarray(wanted)
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        assert actual.tobytes() == wanted.tobytes()
    else:
        assert (type(actual), repr(actual)) == (type(wanted), repr(wanted))


def saved(path, tree, **options):
    pt.save(path, tree, **options)
    return path


def snapshot(path):
    """Every file at or below `path`, with its content."""
    files = [path] if path.is_file() else [p for p in sorted(path.rglob("*")) if p.is_file()]
    return {str(file.relative_to(path)): file.read_bytes() for file in files}


def flip_bit(file, offset, bit=0):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1 << bit
    file.write_bytes(data)
