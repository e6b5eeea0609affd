"""A GGUF file's own keys, which are its config: setting them, and keeping them true."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ptreecli.arrays.windows import Shape
from ptreecli.errors import UsageError
from ptreecli.formats.contents import Contents
from ptreecli.formats.gguf.blocks import block_type
from ptreecli.models.gguf.architectures import FAMILIES
from ptreecli.refusals import refuse

_IN_LAYER = re.compile(r"blk\.([0-9]{1,9})\.(.*)")
_AXES = {  # The keys that state the length of one tensor's axis.
    "vocab_size": ("token_embd.weight", 0),
    "embedding_length": ("token_embd.weight", -1),
    "feed_forward_length": ("blk.0.ffn_down.weight", -1),
    "expert_count": ("blk.0.ffn_gate_inp.weight", 0),
}
_BY_FOLDER = "Edit the model's folder instead, and write that as GGUF."


def is_key(setting: str) -> bool:
    """Whether it is meant for the GGUF file, and not for the config that it is made from."""
    return setting.partition(".")[0] in ("general", "tokenizer", *FAMILIES)


def parsed(settings: Sequence[str], present: Mapping[str, Any]) -> dict[str, Any]:
    """None stands for a key that is to go."""
    chosen = {}
    for key, equals, text in (each.partition("=") for each in settings):
        if not equals or "." not in key:
            raise UsageError(f"`config` {key} is not a GGUF key and its value, as general.name=x")
        is_text = isinstance(present.get(key), str) or key.endswith(("name", "version", "template"))
        chosen[key] = None if not text else text if is_text else _literal(text)
    return chosen


def _literal(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def with_settings(contents: Contents, settings: Sequence[str]) -> Contents:
    """Also refuses if the keys no longer describe the tensors."""
    present, chosen = contents.metadata, parsed(settings, contents.metadata)
    if stale := contents.layout["gguf"].get("stale"):
        hint = "Make all edits in one job, from the GGUF file itself."
        refuse("stale-config", f"since an earlier job, {stale}", hint=hint)
    start = _start(contents)
    own = [key.removeprefix(start) for key in present if key.startswith(start)]
    for key, value in chosen.items():
        if isinstance(present.get(key), bool) and not isinstance(value, bool | None):
            raise UsageError(f"`config`: {key} takes true or false, not {value!r}")
        near = difflib.get_close_matches(key.partition(".")[2], own, 1, 0.9)
        if near and key not in present and not key.startswith(f"{start}{near[0]}_"):
            message = f"the file has no {key}, and llama.cpp would pass that over"
            refuse("stale-config", message, hint=f"Did you mean {start}{near[0]}?")
    metadata = {key: value for key, value in {**present, **chosen}.items() if value is not None}
    result = contents.replace(metadata=metadata)
    for message, hint in _contradictions(contents.unedited, result):
        refuse("stale-config", message, hint=hint)
    return result


def is_retyped(contents: Contents) -> bool:
    """Whether a tensor may have another type than in its GGUF file, which llama.cpp could run."""
    old = {name: leaf.element for name, leaf in contents.unedited.named.items()}
    has_changed = any(old.get(name) != leaf.element for name, leaf in contents.named.items())
    return has_changed or "retyped" in contents.layout["gguf"]


def remembering_edits(contents: Contents) -> Contents:
    """For a stop on the way, such as zarr: the next job cannot tell what this one has done."""
    stale, _ = next(_contradictions(contents.unedited, contents), (None, None))
    marks = {"stale": stale, "retyped": is_retyped(contents)}
    layout = {key: mark for key, mark in marks.items() if mark} | contents.layout["gguf"]
    return contents.with_layout("gguf", layout)


def _start(contents: Contents) -> str:
    return f"{contents.metadata.get('general.architecture')}."


def _contradictions(before: Contents, after: Contents) -> Iterator[tuple[str, str]]:
    """Each with its remedy. Of all edits of names and shapes, only picking layers is understood."""
    old, new, start = _shapes(before), _shapes(after), _start(before)
    layers, origins = _layers(old), _origins(before, after)
    wanted = {name: shape for name, shape in old.items() if not _IN_LAYER.fullmatch(name)}
    family = FAMILIES.get(start[:-1])
    if family and not family.always_tied and "output.weight" in new:  # Then it is no longer tied.
        wanted.setdefault("output.weight", new.get("token_embd.weight", ()))
    for n in range(len(origins)):
        like = layers.get(n) or layers.get(len(layers) - 1, {})
        wanted |= {f"blk.{n}.{rest}": shape for rest, shape in like.items()}
    if new != old and (odd := wanted.items() ^ new.items()):
        name = min(odd)[0]
        what = "gone" if name not in new else "of another shape" if name in wanted else "new"
        has_gap = _layers(new).keys() != {*range(len(origins))}
        hint = "Number the layers from 0 on, with `rename`." if has_gap else _BY_FOLDER
        yield f"{name} is {what}, which the file's keys do not describe", hint

    had, has = _sizes(old), _sizes(new)
    for key, size in has.items():
        was, now = (each.metadata.get(start + key) for each in (before, after))
        if now != size and (size != had.get(key) or was == size):
            message = f"{start}{key} is {now}, but the tensors have {size}"
            yield message, f"Set it to that, with `config` {start}{key}={size}."

    if origins == [*range(len(layers))]:
        return
    for key, value in before.metadata.items():
        is_by_layer = (
            key.startswith(start) and isinstance(value, list) and len(value) == len(layers)
        )
        if is_by_layer and after.metadata.get(key) != (picked := [value[n] for n in origins]):
            hint = f"Set it, with `config` '{key}={json.dumps(picked)}'."
            yield f"{key} has a value for each of the old layers", hint
    period = (family.period or 1) if family else len(layers) + len(origins)
    is_rescaled = family and family.wide_at in ({len(layers)} ^ {len(origins)}) - {0}
    if is_rescaled or any((n - origin) % period for n, origin in enumerate(origins)):
        yield f"what a layer of {start[:-1]} computes may depend on its place", _BY_FOLDER


def _shapes(contents: Contents) -> dict[str, Shape]:
    kinds = [(name, leaf.shape, block_type(leaf)) for name, leaf in contents.named.items()]
    return {name: kind.logical_shape(shape) if kind else shape for name, shape, kind in kinds}


def _layers(by_name: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    found: dict[int, dict[str, Any]] = {}
    for match in filter(None, map(_IN_LAYER.fullmatch, by_name)):
        found.setdefault(int(match[1]), {})[match[2]] = by_name[match.string]
    return dict(sorted(found.items()))


def _origins(before: Contents, after: Contents) -> list[int]:
    """The place that each layer had. One from another file is taken to be where it belongs."""
    old, new = ([*_layers(each.named).values()] for each in (before, after))
    places = {
        x: n for n, layer in enumerate(old) for leaf in layer.values() for x in leaf.sources()
    }
    sources = [
        [x for leaf in layer.values() for x in leaf.sources() if x in places] for layer in new
    ]
    return [places[each[0]] if each else n % max(len(old), 1) for n, each in enumerate(sources)]


def _sizes(shapes: Mapping[str, Shape]) -> dict[str, int]:
    sizes = {key: shapes[name][axis] for key, (name, axis) in _AXES.items() if shapes.get(name)}
    return sizes | {"block_count": len(_layers(shapes))}
