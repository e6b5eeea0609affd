"""Quantises a model's linear layers, and declares that in its config."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ptreecli.arrays.deferred import np
from ptreecli.arrays.dtypes import BY_TAG
from ptreecli.editing.quantized import DEQUANTIZE, check_understood
from ptreecli.errors import UsageError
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
from ptreecli.lazy.leaf import ArrayLeaf, Named
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.transposed import TransposedArray
from ptreecli.models.architectures import NUMBER, Architecture, architecture, is_in_layer
from ptreecli.models.quantization import KEYS, SIDE_FILES, layers_in, settings_of, skipped
from ptreecli.quantization.layers import is_of_activations, reshaped
from ptreecli.quantization.leaf import Overall, quantize
from ptreecli.quantization.scaled import F32, FP8, I8, U8, Mxfp4, Nvfp4, Packed, Scaled
from ptreecli.refusals import refuse
from ptreecli.tree.stored import from_names


class Preset(NamedTuple):
    """A scheme, and compressed-tensors' words for it."""

    scheme: Scaled  # A scale of float32 stands for one of the weight's own dtype.
    format: str
    weights: Mapping[str, Any]
    activations: Mapping[str, Any] | None = None  # Loaders quantise them as they run.


_CHANNEL, _TOKEN = {"strategy": "channel"}, {"strategy": "token"}
_GROUP = {"strategy": "group", "group_size": 128}
PRESETS = {
    "fp8": Preset(Scaled(FP8, F32), "float-quantized", _CHANNEL, _TOKEN),
    "fp8-block": Preset(
        Scaled(FP8, F32, (128, 128)),
        "float-quantized",
        {"strategy": "block", "block_structure": [128, 128]},
        _GROUP,
    ),
    "int8": Preset(Scaled(I8, F32), "int-quantized", _CHANNEL, _TOKEN),
    "int4": Preset(Packed(BY_TAG["u4"], F32, (1, 128)), "pack-quantized", _GROUP),
    "mxfp4": Preset(
        Mxfp4(), "mxfp4-pack-quantized", _GROUP | {"group_size": 32, "scale_dtype": "torch.uint8"}
    ),
    "nvfp4": Preset(
        Nvfp4(),
        "nvfp4-pack-quantized",
        {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    ),
}
_FOR_EXPERTS = {  # transformers joins experts on load, and can do so only in these layouts.
    "int8": Preset(Packed(U8, F32), "pack-quantized", _CHANNEL),
    "fp8-block": Preset(Scaled(FP8, F32, (128, 128)), "fp8", {}),
}
_SUFFIXES = {"scale": "_scale", "overall": "_global_scale"}
_FUSED = re.compile(  # Servers load each of these sets, within one module, as one matrix.
    r"\.(?:([qkv]_proj|w[qkv]|query|key|value)|(gate_proj|up_proj|w1|w3)"
    r"|(w?q_a(?:_proj)?|w?kv_a(?:_proj)?_with_mqa))\.weight$"
)
_ROUTER_OR_HEAD = re.compile(r"(\.|expert_)(gate|router)\.weight$|^(classifier|bbox_|class_embed)")
# transformers splits some `.weight` of these as it loads, and fails at that in a quantised folder.
_SPLIT = re.compile(
    r"dinov2|ernie4_5_vl|hrm_text|molmo[23]|(qianfan|unlimited)_ocr|sapiens2|tipsv2|nemo_speech"
)
_CALIBRATED = (
    "It needs calibration data, which ptree does not use. Choose a scheme with `quantize`."
)


def quantized(contents: Contents, name: str) -> Contents:
    if name not in PRESETS:
        what = (
            "needs calibration data"
            if name in ("gptq", "awq")
            else "is no scheme for a model folder"
        )
        raise UsageError(f"`quantize` {name} {what}", hint=f"Use one of {', '.join(PRESETS)}.")
    (config, arrays), preset = _plain_model(contents), PRESETS[name]
    if not (model := architecture(config)):
        keys = "model_type", "architecture", "_class_name"  # Of transformers, timm and diffusers.
        kind = next(filter(None, map(config.get, keys)), None)
        message = f"cannot tell the linear layers of the model type {kind!r}"
        raise UsageError(message, hint="Name a quantised release of it with `quantize_like`.")
    if not (chosen := _linear(model, arrays, preset.scheme)):
        message = f"the model has no linear layer that {name} can hold"
        raise UsageError(message, hint="Its blocks must divide a layer. GPT-2's Conv1D is none.")
    # For compressed-tensors it also expects Llama 4's experts one by one.
    if _SPLIT.match(model.model_type) or (model.model_type[:6] == "llama4" and name != "fp8-block"):
        message = f"transformers cannot load a quantised {model.model_type}"
        refuse("unloadable", message, hint="Make it smaller with `cast` bf16 instead.", file=CONFIG)
    if any(each.expert is not None for weight in chosen for each in model.read(weight)):
        preset = _FOR_EXPERTS.get(name, preset)
        if name == "nvfp4":
            message = (
                "transformers ignores the second scale of nvfp4 experts, and computes nonsense"
            )
            refuse("unloadable", message, hint="Use `quantize` mxfp4 or int4.", file=CONFIG)
    scheme, suffixes = preset.scheme, _SUFFIXES | {"codes": "_packed" * ("pack" in preset.format)}
    schemes = dict.fromkeys(chosen, scheme)
    if preset.format == "fp8":
        suffixes["scale"] = "_scale_inv"
    elif scheme.scale == F32:
        schemes = {weight: replace(scheme, scale=arrays[weight].element) for weight in chosen}
    stored = {n: leaf for n, leaf in arrays.items() if n not in schemes}
    ignored = skipped(config, [n for n in stored if stored[n].ndim == 2 and n.endswith(".weight")])
    for weight, parts in _encoded(arrays, schemes).items():
        stored |= {weight + suffixes[role]: part for role, part in parts.items()}
        if isinstance(scheme, Packed):
            stored[f"{weight}_shape"] = as_leaf(np.array(arrays[weight].shape, np.int64))
    config[QUANTIZATION_KEY] = _declaration(
        preset, [*dict.fromkeys(ignored + _unstored(model, arrays))]
    )
    return _model_of(contents, config, stored, schemes)


def quantized_like(contents: Contents, release: Contents) -> Contents:
    """With the same scheme, names, shapes and dtypes in each layer that `release` quantises."""
    (config, arrays), file = _plain_model(contents), release.sources[0]
    theirs, settings, layers = release.named, settings_of(release), layers_in(release)
    check_understood(release.arrays, layers, settings)
    if not (layers and settings.sections):
        raise UsageError("`quantize_like` needs a quantised model's folder", file=file)
    for name in [
        *filter(is_of_activations, theirs),
        *[x.parts["order"] for x in layers if "order" in x.parts],
    ]:
        raise UsageError(f"cannot make {name}", file=file, hint=_CALIBRATED)
    shapes = {name: leaf.shape for name, leaf in theirs.items()} | {x.name: x.shape for x in layers}
    for name, leaf in arrays.items():
        if leaf.ndim > 1 and is_in_layer(name) and shapes.get(name) != leaf.shape:
            hint = "`quantize_like` is for a model with the same layers. Else use `quantize`."
            raise UsageError(f"has no {name} of the shape {list(leaf.shape)}", file=file, hint=hint)
    layers, schemes = [layer for layer in layers if layer.name in arrays], dict[str, Scaled]()
    for layer in layers:
        scheme = layer.weight and layer.weight.scheme
        if not (
            isinstance(scheme, Scaled)
            and scheme.is_written
            and arrays[layer.name].shape == layer.shape
        ):
            message = f"ptree cannot write {layer.codes}, which is {layer.encoding}"
            raise UsageError(message, file=file, hint="Choose a scheme with `quantize`.")
        schemes[layer.name] = scheme
    arrays |= {x.name: TransposedArray(arrays[x.name], (0, 2, 1)) for x in layers if x.is_turned}
    stored, made = {n: x for n, x in arrays.items() if n not in schemes}, _encoded(arrays, schemes)
    for layer in layers:
        stored |= {name: theirs[name] for name in layer.others}
        for role, name in layer.parts.items():
            part, like = made[layer.name].get(role), theirs[name]
            if part is None or (part.element, part.size) != (like.element, like.size):
                message = f"ptree cannot write {name} as {like.signature}"
                raise UsageError(message, file=file, hint="Choose a scheme with `quantize`.")
            stored[name] = reshaped(part, like.shape)
    given = read_config(release) or {}
    config |= {
        key: each[key]
        for each in (given.get("text_config") or {}, given)
        for key in KEYS
        if key in each
    }
    files = {name: file for name, file in release.files.items() if SIDE_FILES.fullmatch(name)}
    return _model_of(contents.with_files(files), config, stored, schemes)


def _model_of(
    contents: Contents, config: Config, stored: Named, schemes: Mapping[str, Scaled]
) -> Contents:
    # Loaders unpack FP4 to bfloat16, and fail in a forward pass if the rest has another dtype.
    if any((each.code.kind, each.code.bits) == ("float", 4) for each in schemes.values()):
        for section in sections(config):
            stated = [key for key in DTYPE_KEYS if key in section]
            section |= dict.fromkeys(stated or DTYPE_KEYS[:1] * (section is config), "bfloat16")
    return with_config(contents, config).replace(tree=from_names(stored), original=None)


def _plain_model(contents: Contents) -> tuple[Config, dict[str, ArrayLeaf]]:
    for layer in layers_in(contents):
        raise UsageError(f"{layer.codes} is already quantised", hint=DEQUANTIZE)
    if settings_of(contents).sections:
        raise UsageError("its config says that the model is already quantised", hint=DEQUANTIZE)
    if (config := read_config(contents)) is None:
        hint = "Give it one with `config_from`, or take one model of a pipeline with `subtree`."
        raise UsageError(f"only a whole model with its {CONFIG} can be quantised", hint=hint)
    return config, dict(contents.named)


def _linear(model: Architecture, arrays: Named, scheme: Scaled) -> list[str]:
    """The weights to quantise. What is loaded as one matrix is quantised whole or not at all."""
    tied = {name for x in model.tensors() if x.tied_to for name in (x.tied_to, x.loaded)}
    sets: dict[object, dict[str, bool]] = defaultdict(dict)
    for name, leaf in arrays.items():
        tensor, more = model.tensor(name), model.read(name)[1:]
        if (
            not tensor
            or leaf.ndim != 2
            or not (tensor.kind == "linear" or tensor.expert is not None)
        ):
            continue
        is_expert = tensor.expert is not None
        is_special = tensor.role or tensor.stays_float32[1:] or _ROUTER_OR_HEAD.search(name)
        is_rearranged = more or tensor.holds or tensor.transposed or tensor.is_opaque
        sets[tensor.loaded.rpartition(".")[0] if is_expert else _fused(name)][name] = (
            not (is_special or is_rearranged or (tensor.part and not is_expert))
            and is_in_layer(name)
            and name.endswith(".weight")
            and not name.endswith("weight.weight")  # The loader would misplace its scale.
            and NUMBER.sub("#", tensor.loaded) not in tied
            and leaf.element.tag in ("bf16", "f16", "f32")
            and all(
                n and not n % (step or 1) for n, step in zip(leaf.shape, scheme.cell, strict=True)
            )
        )
    return [name for each in sets.values() if all(each.values()) for name in each]


def _unstored(model: Architecture, arrays: Named) -> list[str]:
    """Patterns for the modules that stay plain, but have no matrix in the file under their name."""
    names = [x.loaded for x in model.tensors() if x.tied_to and x.kind == "linear"]
    modules = [name.rpartition(".")[0] for name in names]
    stacked = [x for n, leaf in arrays.items() if leaf.ndim == 3 for x in model.read(n)]
    modules += [
        NUMBER.sub("#", x.loaded).rpartition(".")[0] for x in stacked if x.kind == "experts"
    ]
    return [
        "re:" + re.escape(each).replace(r"\#", r"\d+") if "#" in each else each for each in modules
    ]


def _fused(name: str) -> object:
    return (name[: found.start()], found.lastindex) if (found := _FUSED.search(name)) else name


def _encoded(arrays: Named, schemes: Mapping[str, Scaled]) -> dict[str, Named]:
    """The parts of each weight. Those that are fused share what is taken from all their values."""
    sets, made = defaultdict(list), dict[str, Named]()
    for name, scheme in schemes.items():
        sets[_fused(name), scheme].append(name)
    for (_, scheme), names in sets.items():
        weights = [arrays[name] for name in names]
        given = {role: Overall(scheme, role, weights) for role in scheme.overall(np.ones(1, "f4"))}
        made |= {name: quantize(arrays[name], scheme, name, given).parts for name in names}
    return made


def _declaration(preset: Preset, ignored: Sequence[str]) -> Config:
    if preset.format == "fp8":  # transformers' own method. vLLM has another key for the list.
        plain = [name.removeprefix("re:") for name in ignored]
        method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        lists = {"modules_to_not_convert": plain, "ignored_layers": plain}
        return {**method, "weight_block_size": list(preset.scheme.cell), **lists}
    code = preset.scheme.code
    kind = {
        "num_bits": code.bits,
        "type": "float" if code.kind == "float" else "int",
        "symmetric": True,
    }
    group = {
        "targets": ["Linear"],
        "format": preset.format,
        "weights": {**kind, "dynamic": False, **preset.weights},
        "input_activations": preset.activations and {**kind, "dynamic": True, **preset.activations},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": preset.format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }
