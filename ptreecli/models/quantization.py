"""What a model's files declare about its quantisation, and how that follows its weights."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ptreecli.arrays.dtypes import BY_NAME, ElementType
from ptreecli.editing import quantized
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import (
    CONFIG,
    DTYPE_KEYS,
    QUANTIZATION_KEY,
    Config,
    read_config,
    sections,
    with_config,
)
from ptreecli.lazy.leaf import by_name
from ptreecli.models.architectures import architecture, is_in_layer
from ptreecli.models.refit import without_broken_state
from ptreecli.quantization.layers import Layer, may_be_quantized
from ptreecli.quantization.settings import Settings
from ptreecli.refusals import refuse

KEYS = (QUANTIZATION_KEY, "quantization", "compression_config")
SIDE_FILES = re.compile(r"(.*/)?(hf_quant|quant|quantize|quantization)_config\.json")
_CONFIGS = (CONFIG, "params.json")
_RECORDS = re.compile(r"(.*/)?(recipe\.yaml|quant_log\.csv|quantization_map\.json)")
_METADATA = re.compile(r"quanti[sz]|gptq|^general\.file_type$")
_SKIPPED = ("ignore", "ignored_layers", "modules_to_not_convert", "llm_int8_skip_modules")
_NAMES_A_LAYER = re.compile(r"[a-z]\\*\.[(\[]?[0-9]+[.\\|*$\"-]")


def settings_of(contents: Contents) -> Settings:
    """Those of its configs, of side files, and of a file that ComfyUI reads."""
    found = [part[key] for _, part, key in _declarations(_configs(contents))]
    for name in filter(SIDE_FILES.fullmatch, contents.files):
        side = read_config(contents, name) or {}
        method = {"quantize_config.json": "gptq", "quant_config.json": "awq"}.get(name)
        side = side.get("quantization", side)
        found.append(side if found or not method else {"quant_method": method} | side)
    with parsing(CONFIG, QUANTIZATION_KEY):
        comfy = json.loads(contents.metadata.get("_quantization_metadata", "{}"))
        found += [
            {"format": x} if isinstance(x, str) else x for x in comfy.get("layers", {}).values()
        ]
        return Settings(found)


def layers_in(contents: Contents) -> list[Layer]:
    is_plain = not any(may_be_quantized(leaf) for _, leaf in contents.arrays)
    return [] if is_plain else quantized.layers_of(contents.arrays, settings_of(contents))


def with_scales(contents: Contents) -> Contents:
    """After a selection."""
    if not contents.original:
        return contents
    tree = quantized.together(contents.original.arrays, contents.tree, is_part=contents.is_part)
    return contents.with_tree(tree)


def dequantized(contents: Contents, wanted: ElementType | None = None) -> Contents:
    """To the dtype that is `wanted`, else to that of the config. Plain contents stay the same."""
    settings, layers = settings_of(contents), layers_in(contents)
    quantized.check_understood(contents.arrays, layers, settings)
    if not (layers or settings.sections):
        return contents
    parts = [part for config in _configs(contents).values() for part in sections(config)]
    stated = [BY_NAME.get(str(part.get(key))) for part in parts for key in DTYPE_KEYS]
    element = next((e for e in [wanted, *stated] if e and e.is_weight), BY_NAME["float32"])

    def plain(each: Contents, layers: Sequence[Layer]) -> Contents:
        return each.with_tree(quantized.dequantize(each.tree, layers, settings, element))

    result = _undeclared(without_broken_state(plain(contents, layers)))
    # Later edits are held against the plain model, and so is what was dropped on the way here.
    whole = contents.original and plain(contents.original, layers_in(contents.original))
    return result.replace(original=whole and _undeclared(whole).replace(original=None))


def refit_quantization(contents: Contents) -> Contents:
    """Makes what the files declare true of weights that were edited, or came from elsewhere."""
    if not (before := contents.original) or contents.is_part:
        return contents
    old, layers = layers_in(before), layers_in(contents)
    is_plain = all(x.element.is_weight or not quantized.is_matrix(x) for _, x in contents.arrays)
    if not layers and (old or (is_plain and not before.arrays)):
        plain = dequantized(before.replace(original=None))
        return _undeclared(without_broken_state(contents)).replace(original=plain)
    if not layers or not (config := read_config(contents)) or "model_type" not in config:
        return contents
    kinds = {each.weight.scheme.name for each in old if each.weight}
    is_declared = bool(settings_of(contents).sections) and not before.arrays
    for layer in () if any(each.fault for each in old) else layers:
        if layer.fault or (layer.weight and not (is_declared or layer.weight.scheme.name in kinds)):
            what = layer.fault or f"{layer.encoding}, which {CONFIG} does not declare"
            message = f"a loader could not read {layer.codes}: {what}"
            refuse("quantized", message, hint=quantized.DEQUANTIZE)
    had, has = _modules(before, old), _modules(contents, layers)
    if not has.items() <= had.items():
        for _, part, key in _declarations({CONFIG: config}):
            _renumber(part[key], skipped(config, [name for name, kind in has.items() if not kind]))
    return with_config(contents, config)


def check_joined(inputs: Sequence[Contents], tree: Any) -> None:
    """In a plain merge each quantised weight must come whole from one input, and that must be
    quantised as the first is, whose config is written."""
    found = [(given, layer) for given in inputs for layer in layers_in(given)]
    now = by_name(tree) if found else {}
    for given in dict(found):
        is_alike = not given.files or settings_of(given).sections == settings_of(inputs[0]).sections
        for layer in [layer for each, layer in found if each is given]:
            kept = {now.get(name) is given.named[name] for name in layer.stored}
            kept |= {False} if layer.name != layer.codes and layer.name in now else set()
            if True in kept and (False in kept or not is_alike):
                message = f"{layer.codes} is quantised, and does not fit the other inputs' weights"
                refuse("quantized", message, hint=quantized.DEQUANTIZE, file=given.sources[0])


def skipped(config: Config, weights: Sequence[str]) -> list[str]:
    """The modules of these weights, by the names that loaders may give them."""
    model = architecture(config)
    loaded = [each.loaded for name in weights for each in model.read(name)] if model else []
    return [*dict.fromkeys(name.rpartition(".")[0] for name in [*weights, *loaded])]


def _modules(contents: Contents, layers: Sequence[Layer]) -> dict[str, str]:
    """How each weight in a numbered layer is stored: in which scheme, or plainly."""
    found = {str(path): "" for path, leaf in contents.arrays if leaf.ndim == 2}
    found |= {x.name: repr(x.weight and x.weight.scheme) for x in layers}
    return {n: kind for n, kind in found.items() if n.endswith(".weight") and is_in_layer(n)}


def _renumber(settings: Config, plain: Sequence[str]) -> None:
    for key, value in settings.items():
        if key in _SKIPPED and _NAMES_A_LAYER.search(json.dumps(value)):
            settings[key] = [*[x for x in value if not _NAMES_A_LAYER.search(f"{x}.")], *plain]
        elif _NAMES_A_LAYER.search(json.dumps([key, value])):
            message = f"the layers have changed, and the quantisation's {key} names some by number"
            refuse("quantized", message, hint=quantized.DEQUANTIZE, file=CONFIG)


def _configs(contents: Contents) -> dict[str, Config]:
    names = [name for name in contents.files if posixpath.basename(name) in _CONFIGS]
    return {name: read_config(contents, name) or {} for name in sorted(names, key=len)}


def _declarations(configs: dict[str, Config]) -> Iterator[tuple[str, Config, str]]:
    for name, config in configs.items():
        for part in sections(config):
            yield from ((name, part, key) for key in KEYS if isinstance(part.get(key), dict))


def _undeclared(contents: Contents) -> Contents:
    configs = _configs(contents)
    for name, part, key in _declarations(configs):
        del part[key]
        part.pop("quantize_activations", None)  # MLX's.
        contents = with_config(contents, configs[name], name)
    stale = [
        name for name in contents.files if SIDE_FILES.fullmatch(name) or _RECORDS.fullmatch(name)
    ]
    metadata = {key: value for key, value in contents.metadata.items() if not _METADATA.search(key)}
    return contents.replace(metadata=metadata).without_files(
        stale, "the weights are no longer quantised"
    )
