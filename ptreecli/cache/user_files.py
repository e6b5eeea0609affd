"""Reads the text that users hand in: JSON documents and lists of numbers."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ptreecli.cache.location import FilePath, open_unseen
from ptreecli.errors import FormatError, NotFoundError, UsageError, os_failure
from ptreecli.units import MiB, format_size, plural

LARGEST_TEXT = 512 * MiB
Parsed = TypeVar("Parsed")


def read_bytes(path: FilePath) -> bytes:
    """The content of a file or a pipe, up to the limit on text."""
    try:
        with open(path, "rb", opener=open_unseen) as file:
            size, content = os.fstat(file.fileno()).st_size, bytearray()
            while max(size, len(content)) <= LARGEST_TEXT:
                if not (block := file.read(MiB)):
                    return bytes(content)
                content += block
    except FileNotFoundError:
        raise NotFoundError("no such file", file=path) from None
    except OSError as error:
        raise os_failure(error, "read", path) from error
    raise FormatError(f"larger than the limit of {format_size(LARGEST_TEXT)} for text", file=path)


def decode(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FormatError(f"byte {error.start:,} is not UTF-8", hint="Save it as UTF-8.") from None


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise FormatError(f"not valid JSON at {where}: {error.msg.lower()}") from None
    except (RecursionError, ValueError):
        raise FormatError("the JSON is nested too deeply, or has too long a number") from None


def parse_numbers(text: str) -> list[float]:
    """Numbers between commas or blanks, in brackets or not; so also a flat JSON list."""
    text = text.strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1].strip()
    numbers = []
    for word in re.split(r"\s*,\s*|\s+", text) if text else ():
        try:
            numbers.append(float(word))
        except ValueError:
            raise UsageError(
                f"item {len(numbers) + 1:,}, {word[:40]!r}, is not a number",
                hint="Write numbers like 1,0.5,2e-3 or [1, 0.5].",
            ) from None
    return numbers


def read_numbers(list_or_file: str) -> list[float]:
    """The numbers in the text itself, or else in the file that it names."""
    return _read(list_or_file, parse_numbers)


def read_thetas(list_or_file: str, length: int) -> list[list[float]]:
    """Like `read_numbers`, for lists of `length` parameters: one, or one on each line."""
    return _read(list_or_file, lambda text: parse_thetas(text, length))


def parse_thetas(text: str, length: int) -> list[list[float]]:
    if re.match(r"\s*\[\s*\[", text):  # a JSON list of lists
        rows, unit = parse_json(text), "row"
        lines = [json.dumps(row) for row in rows]
    else:
        # A comment needs its blank, or a spreadsheet's #N/A would hide a line.
        lines, unit = re.sub(r"(?m)#([ \t].*|\r?)$", "", text).splitlines(), "line"
        with suppress(UsageError):
            numbers = parse_numbers("\n".join(lines))
            # A single list may run over many lines. If it is on one, binding checks its length.
            if len(numbers) == length or len(lines) == 1:
                return [numbers]
    thetas = []
    for number, line in enumerate(lines, 1):
        if cells := line.replace('"', "").rstrip(", \t"):
            try:
                thetas.append(parse_numbers(cells))
                if len(thetas[-1]) != length:
                    given = plural(len(thetas[-1]), "number")
                    raise UsageError(f"{given}, but the graph has {plural(length, 'parameter')}")
            except UsageError as error:
                error.message = f"{unit} {number:,}: " * (len(lines) > 1) + error.message
                raise
    if not thetas:
        raise UsageError("holds no parameters")
    return thetas


def _read(list_or_file: str, parse: Callable[[str], Parsed]) -> Parsed:
    try:
        return parse(list_or_file)
    except (FormatError, UsageError):
        if "," in list_or_file and not os.path.exists(list_or_file):
            raise
    try:
        return parse(decode(read_bytes(list_or_file)))
    except (FormatError, UsageError) as error:
        error.file = list_or_file
        raise
