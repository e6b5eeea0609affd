"""Builds the kernels. `python setup.py -q build_ext --inplace` does so in a checkout.

Without a compiler the install goes on, and ptree computes with numpy. With PTREE_BUILD=strict
a failure ends the build, and so does a warning.
"""

import os
import zlib
from pathlib import Path

from setuptools import Extension, setup

files = sorted(Path("ptreecli/kernels").glob("*.[ch]"))
checksum = zlib.crc32(b"".join(file.read_bytes() for file in files))
strict = os.environ.get("PTREE_BUILD") == "strict"
# A fused multiply-add would round otherwise than numpy does.
flags = [
    "-std=gnu11",
    "-O3",
    "-g0",
    "-funroll-loops",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
]
flags += ["-fopenmp-simd", "-fvisibility=hidden", "-Wall", "-Wextra", *["-Werror"] * strict]

kernels = Extension(
    "ptreecli.kernels._compiled",
    sources=[str(file) for file in files if file.suffix == ".c"],
    depends=[str(file) for file in files if file.suffix == ".h"],
    define_macros=[("SOURCES", str(checksum))],
    extra_compile_args=flags,
    libraries=["m"],
    py_limited_api=True,
    optional=not strict,
)
setup(
    ext_modules=[kernels],
    options={"bdist_wheel": {"py_limited_api": "cp311"}, "build_ext": {"force": True}},
)
