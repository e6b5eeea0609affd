"""Opens a tape file of any revision, and checks all that can be checked without its graph."""

from __future__ import annotations

import mmap
import os
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from ptreecli.cache.errors import TapeError
from ptreecli.cache.jit import Array
from ptreecli.cache.location import FilePath, open_unseen, tape_name
from ptreecli.cache.tapes import checks
from ptreecli.cache.tapes.header import LONGEST_HEADER, Header, key_prefix, parse_header
from ptreecli.cache.tapes.program import (
    COMMAND,
    EDGE,
    EXTERNAL,
    INPUT,
    INPUT_RECORD,
    PORTABLE_COMMAND,
    Program,
    in_blocks,
    new_inputs,
    number_by_first_use,
)
from ptreecli.errors import FormatError, StorageError, naming, os_failure
from ptreecli.units import MiB

MOST_COMMANDS = 2**31
_LARGEST_IN_MEMORY = 32 * MiB
_EXTERNAL_POSITION = 2**32 - 1

_Content = mmap.mmap | bytes


class TapeFile(NamedTuple):
    """`records` are the commands as the file has them."""

    path: str
    header: Header
    program: Program
    records: Array
    release: Callable[[], None] | None

    @property
    def key_prefix(self) -> int:
        """The start of its graph's key, from the header or the name; zero if neither has it."""
        name = tape_name(self.path)
        return self.header.key_prefix or key_prefix(name.key if name else None)


def read_tape(path: FilePath, *, frugal: bool = False) -> TapeFile:
    """Map and check a tape. With `frugal`, its pages leave the memory as soon as they are read.

    The access time stays as it is. Raises `TapeError`, or `StorageError` if reading fails.
    """
    path = os.fspath(path)
    try:
        with (
            naming(path),
            open(path, "rb", buffering=0, opener=_open_without_waiting) as file,
        ):
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise StorageError("not a regular file")
            header = parse_header(file.read(LONGEST_HEADER), status.st_size)
            if header.commands > MOST_COMMANDS:
                raise FormatError(f"more commands than the limit of {MOST_COMMANDS:,}")
            content = _map(file)
            header = parse_header(content[:LONGEST_HEADER], len(content))
            return _parse(path, header, content, frugal)
    except FileNotFoundError:
        raise TapeError("no such file", reason="absent", code="absent", file=path) from None
    except OSError as error:
        raise os_failure(error, "read", path) from error


def _open_without_waiting(path: str, flags: int) -> int:
    return open_unseen(path, flags | os.O_NONBLOCK)


def _map(file: BinaryIO) -> _Content:
    try:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # some file systems cannot map
        file.seek(0)
        return file.read()


def _releaser(content: _Content, wanted: bool) -> Callable[[], None] | None:
    if wanted and isinstance(content, mmap.mmap) and len(content) > _LARGEST_IN_MEMORY:
        return lambda: content.madvise(mmap.MADV_DONTNEED)
    return None


def _parse(path: str, header: Header, content: _Content, frugal: bool) -> TapeFile:
    is_mapped = header.revision == 3
    record = COMMAND if is_mapped else PORTABLE_COMMAND
    records = np.frombuffer(content, record, header.commands, header.size)
    slots = np.frombuffer(content, "<f8", header.slots, header.size + records.nbytes)
    tail = memoryview(content)[header.size + records.nbytes + slots.nbytes :]
    release = _releaser(content, frugal or not is_mapped)

    name = tape_name(path)
    if name and header.key_prefix not in (0, key_prefix(name.key)):
        stored = f"{header.key_prefix:016x}"
        raise TapeError(f"it holds the key {stored}..., which is not its name", code="key")
    for start, block in in_blocks(records, release):
        checks.check_commands(start, block, header)
    if is_mapped:
        inputs = np.frombuffer(tail, INPUT_RECORD)
        checks.check_inputs(inputs)
        program = Program(records, slots, inputs, release)
    else:
        checks.check_rates(np.frombuffer(tail, "<i8"), header.slots)
        program = _from_portable(records, slots.copy(), release, frugal)
    checks.check_program(program, header)
    return TapeFile(path, header, program, records, release)


def _from_portable(
    records: Array, slots: Array, release: Callable[[], None] | None, frugal: bool
) -> Program:
    """The program of a revision 1 or 2 file, with its edges gathered into a table of inputs."""
    references = [_references(block["operands"]) for _, block in in_blocks(records, release)]
    distinct, numbers = number_by_first_use(np.concatenate(references))
    positions = distinct.astype(np.uint32)
    is_external = positions == _EXTERNAL_POSITION
    kinds = np.where(is_external, EXTERNAL, EDGE)
    inputs = new_inputs(distinct >> 32, positions * ~is_external, kinds)

    def translate() -> Iterator[Array]:
        parts = np.split(numbers, np.cumsum([len(part) for part in references]))
        for (_, block), part in zip(in_blocks(records, release), parts, strict=False):
            commands = np.zeros(len(block), COMMAND)
            for field in ("opcode", "row", "col", "k"):
                commands[field] = block[field]
            operands, kinds = commands["operands"], block["operands"]["kind"]
            operands["kind"], operands["slot"] = np.minimum(kinds, INPUT), block["operands"]["slot"]
            operands["input"][kinds >= EDGE] = part
            yield commands

    content = _gather(translate(), len(records) * COMMAND.itemsize)
    return Program(np.frombuffer(content, COMMAND), slots, inputs, _releaser(content, frugal))


def _references(operands: Array) -> Array:
    """One number for each operand that is an edge or external, equal where they are the same."""
    chosen = operands[operands["kind"] >= EDGE]
    positions = np.where(chosen["kind"] == EDGE, chosen["position"], _EXTERNAL_POSITION)
    return np.asarray(chosen["vertex"].astype(np.uint64) << 32 | positions)


def _gather(blocks: Iterable[Array], size: int) -> _Content:
    """The bytes of all blocks; in an unnamed file if they are many."""
    if size <= _LARGEST_IN_MEMORY:
        return b"".join(block.data for block in blocks)
    with tempfile.TemporaryFile() as spill:
        spill.writelines(block.data for block in blocks)
        spill.flush()
        return _map(spill)
