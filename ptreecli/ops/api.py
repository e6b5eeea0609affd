"""`ptreecli.convert`, `ptreecli.diff` and `ptreecli.validate`: the commands, as functions.

Their parameters are the commands' options. One that can be repeated takes a string or a list.
"""

from __future__ import annotations

import json
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

from ptreecli.arrays.const import Const
from ptreecli.arrays.dtypes import element_type
from ptreecli.engine.executor import DEFAULT_BUDGET
from ptreecli.errors import UsageError
from ptreecli.findings import verdicts_to_json
from ptreecli.ops.convert import convert as converting
from ptreecli.ops.convert.editing import Edits
from ptreecli.ops.diff import diff as diffing
from ptreecli.ops.diff.report import to_json
from ptreecli.ops.open import Selection, Where
from ptreecli.ops.resources import Resources
from ptreecli.ops.validate import validate as validating
from ptreecli.ops.write.write import Output
from ptreecli.refusals import allowing
from ptreecli.units import parse_size

Texts = str | Sequence[str]
Rules = Texts | Mapping[str, Any]
"""`"a=b"`, a list of such, or `{"a": "b"}`."""


class Result(SimpleNamespace):
    """The fields of the command's JSON, as attributes. `vars(report)` is that JSON."""

    def __bool__(self) -> NoReturn:
        # Or `assert validate(path)` would pass on a damaged checkpoint.
        raise UsageError("a report is neither true nor false", hint="Ask for its .ok or .equal.")


def convert(
    source: Where,
    output: Where,
    *,
    format: str | None = None,
    force: bool = False,
    dry_run: bool = False,
    step: int | str | None = None,
    subtree: str | None = None,
    select: Texts = (),
    drop: Texts = (),
    recipe: Where | Sequence[Where] = (),
    reverse: bool = False,
    rename: Rules = (),
    cast: Any = (),
    slice: Rules = (),
    pad: Rules = (),
    dequantize: bool = False,
    set: Rules = (),
    like: Where | None = None,
    quantize: str | None = None,
    quantize_like: Where | None = None,
    link: bool = False,
    compress: str | None = None,
    chunk_size: int | str | None = None,
    max_shard_size: int | str | None = None,
    mesh: str | None = None,
    shard: Rules = (),
    keep_sharding: bool = False,
    config: Rules = (),
    config_from: Where | None = None,
    carry: Texts = (),
    max_memory: int | str = DEFAULT_BUDGET,
    jobs: int | None = None,
    resume: bool = False,
    client: Any = None,
    allow: Texts = (),
) -> Result:
    """Write a checkpoint in another format, with any edits, in bounded memory.

    The format is `format`, else the one that the suffix of `output` names, else zarr. `cast` is a
    dtype for the weights, or rules such as `{"**.norm": "f32"}`. `config` edits a model's config,
    as in `{"num_hidden_layers": 2}`.
    """
    casts = _rules(cast, _dtype) if isinstance(cast, str | Sequence | Mapping) else [_dtype(cast)]
    edits = Edits(
        dequantize=dequantize,
        recipe=_paths(recipe),
        reverse=reverse,
        rename=_rules(rename),
        cast=casts,
        slice=_rules(slice),
        pad=_rules(pad),
        set=_rules(set, _literal),
        like=like,
    )
    how = Output(
        format=format,
        force=force,
        dry_run=dry_run,
        resume=resume,
        link=link,
        compress=compress,
        mesh=mesh,
        shard=_rules(shard),
        keep_sharding=keep_sharding,
        config=_rules(config, json.dumps),
        config_from=config_from,
        quantize=quantize,
        quantize_like=quantize_like,
        resources=Resources(parse_size(max_memory), jobs, client),
    )
    request = converting.Conversion(
        Selection(step, subtree, _texts(select), _texts(drop), _texts(carry)),
        edits,
        how.sized(chunk_size, max_shard_size),
    )
    with allowing(allow):
        return Result(**converting.convert(source, output, request).to_json())


def diff(
    first: Where,
    second: Where,
    *,
    structure: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
    dequantize: bool = False,
    step: int | str | None = None,
    subtree: Texts | None = None,
    select: Texts = (),
    drop: Texts = (),
    max_memory: int | str = DEFAULT_BUDGET,
    jobs: int | None = None,
    client: Any = None,
) -> Result:
    """How two checkpoints differ, whatever their formats: see the report's `equal` and `changes`.

    Without a tolerance, values must agree bit for bit. Two `subtree`s are one for each side.
    """
    sources = [first, second]
    checks = diffing.Comparing(structure, atol, rtol, _texts(subtree or ()), dequantize)
    selection = Selection(step, None, _texts(select), _texts(drop))
    executor = Resources(parse_size(max_memory), jobs, client).executor(sources)
    return Result(**to_json(diffing.diff(sources, checks, selection, executor)))


def validate(
    path: Where | Sequence[Where],
    *,
    quick: bool = False,
    finite: bool = False,
    against: Where | None = None,
    strict: bool = False,
    step: int | str | None = None,
    subtree: str | None = None,
    select: Texts = (),
    drop: Texts = (),
    max_memory: int | str = DEFAULT_BUDGET,
    jobs: int | None = None,
    client: Any = None,
) -> Result:
    """Find damage in checkpoints, or in every step of a run: see the report's `ok` and `findings`.

    Damage is reported, not raised. With `strict`, warnings count against `ok` too.
    """
    if not (sources := _paths(path)):  # Or a glob that matches nothing would pass for sound.
        raise UsageError("validate: `path` names no checkpoint")
    selection = Selection(step, subtree, _texts(select), _texts(drop))
    checks = validating.Checks(quick, finite, against, selection)
    executor = Resources(parse_size(max_memory), jobs, client).executor(sources)
    return Result(**verdicts_to_json(validating.validate(sources, checks, executor), strict=strict))


def _paths(given: Where | Sequence[Where]) -> tuple[Where, ...]:
    return (given,) if isinstance(given, str | os.PathLike) else tuple(given)


def _texts(given: Texts) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _rules(given: Rules, spell: Callable[[Any], str] = str) -> tuple[str, ...]:
    if isinstance(given, Mapping):
        return tuple([f"{left}={spell(right)}" for left, right in given.items()])
    return _texts(given)


def _dtype(dtype: Any) -> str:
    return element_type(dtype).name


def _literal(value: Any) -> str:
    """As `set` reads it. The text of anything else would pass for a string."""
    value = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(value, str | numbers.Number | Const):
        raise UsageError(f"`set` takes numbers and strings, not {value!r:.40}")
    return json.dumps(value) if isinstance(value, str) else str(value)
