"""A config as llama.cpp sees it: the tensors that it calls for, and its keys."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ptreecli.arrays.windows import Shape
from ptreecli.errors import UsageError
from ptreecli.formats.folder.config import CONFIG, Config
from ptreecli.formats.gguf.scheme import gguf_package
from ptreecli.limits import MAX_LEAVES, check_limit
from ptreecli.models.gguf.architectures import ARCHITECTURES, HEAD
from ptreecli.refusals import refuse

_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


def differs(message: str, hint: str | None = None, **where: Any) -> None:
    """llama.cpp would run the file without complaint, and give other results."""
    refuse("gguf-differs", message, hint=hint or "Write safetensors for this model.", **where)


class Counterpart(NamedTuple):
    name: str  # In GGUF.
    names: list[str]  # In transformers: one, or one for each expert.
    shape: Shape  # Of each of those.
    is_stacked: bool
    is_optional: bool


class GgufModel:
    """Use it inside `documents.parsing`, for a config may lack anything."""

    def __init__(self, whole: Config) -> None:
        self.is_multimodal = whole.get("model_type") == "gemma3"
        given = whole["text_config"] if self.is_multimodal else whole
        kind = "gemma3_text" if self.is_multimodal else whole.get("model_type")
        if kind not in ARCHITECTURES:
            hint = f"It knows {', '.join(ARCHITECTURES)}. For others, use llama.cpp's converter."
            message = f"ptree does not know how llama.cpp runs the model_type {kind!r}"
            raise UsageError(message, file=CONFIG, hint=hint)
        self.family = ARCHITECTURES[kind]
        self.config = config = {**self.family.defaults, **given}
        heads = config["num_attention_heads"]
        config["num_key_value_heads"] = config.get("num_key_value_heads") or heads
        config["head_dim"] = config.get("head_dim") or config["hidden_size"] // heads
        config.setdefault("num_local_experts", config.get("num_experts"))
        self.depth: int = config["num_hidden_layers"]
        count = self.depth * (config["num_local_experts"] or 1)
        check_limit("the number of layers and experts", count, MAX_LEAVES, CONFIG)

    def tensors(self) -> Iterator[Counterpart]:
        config, gguf = self.config, gguf_package()
        head, experts = config["head_dim"], config["num_local_experts"]
        q, k = head * config["num_attention_heads"], head * config["num_key_value_heads"]
        ffn = config.get("moe_intermediate_size") or config["intermediate_size"]
        sizes = {"vocab": config["vocab_size"], "width": config["hidden_size"], "head": head}
        sizes |= {"q": q, "k": k, "v": k, "qkv": q + 2 * k}
        sizes |= {"ffn": ffn, "gate_up": 2 * ffn, "experts": experts}
        numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        known = gguf.get_tensor_name_map(numbers[self.family.name], 1)
        for pattern, axes in self.family.tensors.items():
            if pattern == HEAD and self.family.always_tied:
                continue
            ours, shape = pattern.removesuffix("?"), tuple([sizes[axis] for axis in axes])
            # The package knows Mixtral's experts by the names of Mistral's own files.
            asked = ours.replace("model.layers.{n}.block_sparse_moe.e", "layers.0.feed_forward.e")
            asked = asked.replace("{n}", "0").replace("{e}.", "")
            theirs = known.get_name(asked, try_suffixes=(".weight", ".bias"))
            for n in range(self.depth if "{n}" in ours else 1):
                names = [ours.format(n=n, e=e) for e in range(experts if "{e}" in ours else 1)]
                name = theirs.replace(".0.", f".{n}.")
                yield Counterpart(name, names, shape, "{e}" in ours, ours != pattern)

    def keys(self) -> dict[str, Any]:
        """Without the architecture's name in front."""
        keys = {}
        for key, setting in (_KEYS | dict(self.family.keys)).items():
            if (value := self.config[setting]) is not None:
                keys[key] = float(value) if key.endswith(("epsilon", "capping")) else int(value)
            elif self.family.defaults.get(setting, True) is not None:
                differs(f"llama.cpp cannot do without {setting}, which is null", file=CONFIG)
        return keys

    def check(self) -> None:
        """Refuse the settings that no key can state."""
        config, (name, _, defaults, fixed, *_) = self.config, self.family
        fixed, period = dict(fixed), self.family.period
        kinds = config.get("layer_types") or self._layer_types(config.get("sliding_window_pattern"))
        if self.family.heads_fill_width:
            fixed["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
        if period:
            is_wide = self.depth == self.family.wide_at
            scalar = config["hidden_size"] // config["num_attention_heads"]
            fixed["query_pre_attn_scalar"] = scalar if is_wide else config["head_dim"]
            if kinds != self._layer_types(period):
                message = f"llama.cpp gives every {period}th layer of {name} full attention"
                differs(f"{message}, and layer_types says otherwise", file=CONFIG)
        elif "sliding_window" in defaults and config.get("use_sliding_window", True):
            window, longest = config["sliding_window"], config["max_position_embeddings"]
            if window and window < longest and "sliding_attention" in kinds:
                message = f"llama.cpp has no sliding_window for {name}, so it would compute "
                message += f"otherwise beyond {window} tokens"
                hint = f"End the context there, with `config` max_position_embeddings={window}."
                differs(message, hint, file=CONFIG)
        for setting, value in fixed.items():
            if config.get(setting) not in (None, value):
                message = f"llama.cpp would take {setting} to be {value!r}, not {config[setting]!r}"
                differs(message, file=CONFIG)

    def _layer_types(self, period: int | None) -> list[str]:
        period = period or self.family.period
        first = self.config.get("max_window_layers", 0)
        slides = [(n + 1) % period if period else n >= first for n in range(self.depth)]
        return ["sliding_attention" if each else "full_attention" for each in slides]

    def rope(self) -> tuple[dict[str, Any], dict[str, list[float]]]:
        """Its keys, and its tensors of factors. transformers 4 and 5 each state it their way."""
        config, name = self.config, self.family.name
        stated, keys = config.get("rope_parameters") or {}, {}
        if "rope_local_base_freq" in self.family.defaults:
            local = stated.get("sliding_attention") or {}
            keys["freq_base_swa"] = float(local.get("rope_theta", config["rope_local_base_freq"]))
            if local.get("rope_type", "default") != "default":
                differs("llama.cpp does not scale the rope of sliding layers", file=CONFIG)
            rope = {**(stated.get("full_attention") or {}), **(config.get("rope_scaling") or {})}
        else:
            rope = config.get("rope_scaling") or stated
        theta = float(rope.get("rope_theta", config["rope_theta"]))
        turned = config["head_dim"]
        if "partial_rotary_factor" in self.family.defaults:
            turned *= rope.get("partial_rotary_factor", config["partial_rotary_factor"])
        keys |= {"freq_base": theta, "dimension_count": int(turned)}
        kind = rope.get("rope_type", rope.get("type", "default"))
        kind = "longrope" if name == "phi3" and kind in ("su", "yarn") else kind
        if kind not in self.family.ropes:
            differs(f"llama.cpp has no {kind!r} rope for {name}", file=CONFIG)
            kind = "default"
        longest, setting = config["max_position_embeddings"], "original_max_position_embeddings"
        trained = config.get(setting) or rope.get(setting) or longest
        factor, factors = float(rope.get("factor") or longest / trained), {}
        if kind in ("linear", "yarn"):
            keys |= {"scaling.type": kind, "scaling.factor": factor}
        if kind in ("yarn", "longrope") or name == "phi3":
            keys["scaling.original_context_length"] = int(trained)
        if kind == "yarn":
            usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale_all_dim": 0}
            for each in [each for each in usual if rope.get(each) not in (None, usual[each])]:
                differs(f"llama.cpp's YaRN would take {each} to be {usual[each]}", file=CONFIG)
            if scale := rope.get("attention_factor"):  # llama.cpp multiplies it by the usual one.
                keys["scaling.attn_factor"] = scale / (1 + 0.1 * math.log(factor))
        elif kind == "longrope":
            scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
            keys["scaling.attn_factor"] = float(rope.get("attention_factor") or scale)
            factors = {f"rope_factors_{x}.weight": rope[f"{x}_factor"] for x in ("long", "short")}
        elif kind == "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            turns = [trained / math.tau / theta ** (n / turned) for n in range(0, turned, 2)]
            kept = [min(max((each - low) / (high - low), 0), 1) for each in turns]
            factors = {"rope_freqs.weight": [1 / ((1 - each) / factor + each) for each in kept]}
        return {f"rope.{key}": value for key, value in keys.items()}, factors
