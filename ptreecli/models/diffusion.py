"""Reads the LoRA files of image models: diffusers' own, and those of kohya's sd-scripts."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ptreecli.arrays.deferred import np
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import parse_json, parsing
from ptreecli.lazy.gathered import GatheredArray
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.models.adapter import Adapter, LowRank, Parts, check_kind, low_rank, unknown_part
from ptreecli.models.parameters import Parameters

DENOISERS = ("unet", "transformer")
_METADATA = "lora_adapter_metadata"
_COMPONENT = re.compile(
    r"(?:(?P<named>(?:unet|transformer|text_encoder)(?:_[0-9])?)\."
    r"|lora_te(?P<encoder>[0-9]?)_|lora_(?:unet|transformer)_|diffusion_model\.)"
)
_PART = re.compile(
    r"(?P<module>.+?)(?:[._]lora(?:_linear_layer)?[._](?P<part>A|B|down|up)\.weight"
    r"|\.(?P<other>alpha|dora_scale|lora_B\.bias|lora_magnitude_vector)(?:\.weight)?)"
)
_PARTS = {"down": "A", "up": "B", "lora_B.bias": "bias"}
_PARTS |= dict.fromkeys(("dora_scale", "lora_magnitude_vector"), "magnitude_vector")

# kohya names a module as the model's first code did, with `_` for each dot. Here are diffusers'
# names for those, spelt likewise. Where there are several, they share the rows of B in turn.
_DOUBLE, _SINGLE = r"double_blocks_(\d+)_", r"single_blocks_(\d+)_"
_RENAMES = {
    r"(.*)_processor_to_out": r"\1_to_out_0",
    r"(.*)_processor_(.*)": r"\1_\2",
    r"(.*self_attn)_to_(q|k|v|out)": r"\1_\2_proj",
    "input_blocks_0_0": "conv_in",
    "out_2": "conv_out",
    "time_embed_0": "time_embedding_linear_1",
    "time_embed_2": "time_embedding_linear_2",
    "label_emb_0_0": "add_embedding_linear_1",
    "label_emb_0_2": "add_embedding_linear_2",
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer_linear": "proj_out",
    "final_layer_adaLN_modulation_1": "norm_out_linear",
    **{
        f"{old}_in_{side}_layer": f"time_text_embed_{new}_embedder_linear_{number}"
        for old, new in {"time": "timestep", "vector": "text", "guidance": "guidance"}.items()
        for number, side in enumerate(("in", "out"), 1)
    },
    **{
        old: " ".join(rf"{stack}transformer_blocks_\1_{each}" for each in new.split())
        for old, stack, new in [
            (f"{_DOUBLE}img_attn_qkv", "", "attn_to_q attn_to_k attn_to_v"),
            (f"{_DOUBLE}txt_attn_qkv", "", "attn_add_q_proj attn_add_k_proj attn_add_v_proj"),
            (f"{_DOUBLE}img_attn_proj", "", "attn_to_out_0"),
            (f"{_DOUBLE}txt_attn_proj", "", "attn_to_add_out"),
            (f"{_DOUBLE}img_mlp_0", "", "ff_net_0_proj"),
            (f"{_DOUBLE}txt_mlp_0", "", "ff_context_net_0_proj"),
            (f"{_DOUBLE}img_mlp_2", "", "ff_net_2"),
            (f"{_DOUBLE}txt_mlp_2", "", "ff_context_net_2"),
            (f"{_DOUBLE}img_mod_lin", "", "norm1_linear"),
            (f"{_DOUBLE}txt_mod_lin", "", "norm1_context_linear"),
            (f"{_SINGLE}linear1", "single_", "attn_to_q attn_to_k attn_to_v proj_mlp"),
            (f"{_SINGLE}linear2", "single_", "proj_out"),
            (f"{_SINGLE}modulation_lin", "single_", "norm_linear"),
        ]
    },
}
_UNET_BLOCK = re.compile(r"(input_blocks|output_blocks|middle_block)_(?:(\d{1,4})_)?(\d)_(.*)")
_OF_RESNETS = {
    "in_layers_2": "conv1",
    "out_layers_3": "conv2",
    "emb_layers_1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}


def is_diffusion_lora(checkpoint: Checkpoint) -> bool:
    names = checkpoint.contents.named
    is_named = any(_COMPONENT.match(name) or ".processor.to_" in name for name in names)
    return is_named or _METADATA in checkpoint.metadata


def read_components(checkpoint: Checkpoint, scale: float) -> dict[str, Adapter]:
    """An adapter for each component. That of the UNet or transformer may go by an empty name."""
    file, parts = str(checkpoint.location), dict[tuple[str, str], Parts]()
    for path, leaf in checkpoint.leaves():
        start = _COMPONENT.match(name := str(path))
        found = _PART.fullmatch(name[start.end() if start else 0 :])
        if not found or not isinstance(leaf, ArrayLeaf):
            raise unknown_part(file, path)
        component = (start and start["named"]) or ""
        if start and start["encoder"] is not None:
            component = f"text_encoder_{start['encoder'] or 1}".removesuffix("_1")
        part = found["part"] or found["other"]
        if part == "dora_scale" and leaf.shape[:1] != (leaf.size,):
            raise unknown_part(file, path)  # LyCORIS can also give each input its length.
        parts.setdefault((component, found["module"]), {})[_PARTS.get(part, part)] = leaf
    changes: dict[str, dict[str, LowRank]] = {component: {} for component, _ in parts}
    with parsing(file, _METADATA):
        stated = parse_json(checkpoint.metadata.get(_METADATA, "{}"), file)
        configs = {each: _settings(stated, each, file) for each in changes}
        for (component, module), each in parts.items():
            rank, alpha = each["A"].shape[0] if "A" in each else 0, each.pop("alpha", None)
            config = configs[component] or {
                "r": rank,
                "lora_alpha": float(alpha.read().item()) if alpha else rank,
                "use_dora": "magnitude_vector" in each,
            }
            changes[component][f"{module}.weight"] = low_rank(module, each, config, scale, file)
    return {each: Adapter(file, configs[each], changes[each]) for each in changes}


def _settings(stated: Mapping[str, Any], component: str, file: str) -> dict[str, Any]:
    start = f"{component}." if component else ""
    config = {key.removeprefix(start): x for key, x in stated.items() if key.startswith(start)}
    if config:
        check_kind({"peft_type": "LORA"} | config, file)
    return config


def with_names_of(model: Parameters, adapter: Adapter) -> Adapter:
    """A name that nothing in `model` answers to stays as it is."""
    known = {
        _flat(name.removeprefix("model.diffusion_model.")): name
        for name in [*model.loaded, *model.stored]
        if name.endswith(".weight")
    }
    changes = {}
    for name, change in adapter.low_rank.items():
        found = ([known.get(each, "") for each in x] for x in _spellings(_flat(name), model.config))
        targets = next(filter(all, found), [name])
        if targets == ["norm_out.linear.weight"] and "adaLN" in name:  # Scale and shift swap.
            half, count = change.b.shape[0] // 2, change.b.shape[0]
            change = _of_rows(change, [*range(half, count), *range(half)])
        edges = [0, *itertools.accumulate((model.shape(each) or (0,))[0] for each in targets)]
        if edges[-1] != change.b.shape[0]:
            targets = targets[:1]  # The fold says how it does not fit.
        for target, span in zip(targets, itertools.pairwise(edges), strict=False):
            if target in changes:
                raise unknown_part(adapter.file, model.path(name))
            changes[target] = _of_rows(change, range(*span)) if targets[1:] else change
    return adapter._replace(low_rank=changes)


def _of_rows(change: LowRank, rows: Sequence[int]) -> LowRank:
    parts = change.b, change.magnitude, change.bias
    b, magnitude, bias = (each and GatheredArray(each, np.array(rows)) for each in parts)
    return change._replace(b=b or change.b, magnitude=magnitude, bias=bias)


def _flat(name: str) -> str:
    return name.removesuffix(".weight").replace(".", "_").removeprefix("text_model_")


def _spellings(name: str, config: Mapping[str, Any]) -> Iterator[list[str]]:
    yield [name]
    for pattern, new in _RENAMES.items():
        if found := re.fullmatch(pattern, name):
            yield found.expand(new).split()
    if (found := _UNET_BLOCK.fullmatch(name)) and type(
        depth := config.get("layers_per_block")
    ) is int:
        side, number, place, rest = found[1], int(found[2] or 0), int(found[3]), found[4]
        block, layer = divmod(number - (side == "input_blocks"), abs(depth) + 1)
        start = f"{'down' if side == 'input_blocks' else 'up'}_blocks_{block}"
        if side == "middle_block":
            start, layer = "mid_block", place // 2
        if rest in ("op", "conv"):
            yield [f"{start}_{'down' if rest == 'op' else 'up'}samplers_0_conv"]
        kind = "resnets" if rest in _OF_RESNETS else "attentions"
        yield [f"{start}_{kind}_{layer}_{_OF_RESNETS.get(rest, rest)}"]
