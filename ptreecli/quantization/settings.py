"""What a model's configs say about its quantisation."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_METHODS = (
    "awq bitsandbytes compressed-tensors fbgemm_fp8 fp8 gptq mlx modelopt mxfp4 mxfp8".split()  # noqa: SIM905
)
_VALUES = {  # Of the keys that name a layout.
    "format": r"(float|int|naive|pack|(mx|nv)fp4-pack|mxfp8)-quantized|mixed-precision|dense"
    r"|gptq(_v2)?|gemm|float8_e4m3fn|float8_e5m2|int8_tensorwise",
    "checkpoint_format": r"gptq(_v2)?|gemm",
    "mode": r"affine|mxfp4|mxfp8|nvfp4",
    "pack_dtype": r"int32",
    "qformat_weight": r"fp8_e4m3",
    "quant_algo": r"(w\da\d+_)?(fp8|int8|nvfp4|mxfp[48])(_(fp8|wo|pb_wo|per_channel_per_token))?"
    r"|w8a16|mixed_precision",
}
# These choose layers, describe activations, tell how the codes were found, or are read in `layers`.
_UNDERSTOOD = re.compile(
    r"_.*|quant_method|method|version|meta|producer|provider|backend|dequantize|run_compressed"
    r"|.*modules?(_.*)?|.*block_names?.*|ignore(d_layers)?|quantized_layers|lm_head|dynamic"
    r"|.*activation.*|act_.*|qscheme_act|.*kv_cache.*|bits|w_bit|(q_)?group_size|sym|zero_point"
    r"|fmt|scale_fmt|weight_block_size|weight_per_tensor|.*_dtype|config_groups|sparsity_config"
    r"|quantization_status|global_compression_ratio|(use|enable|load_in|bnb_4bit|llm_int8)_.*"
    r"|desc_act|static_groups|true_sequential|damp_.*|dataset|tokenizer|batch_size|pad_token_id"
    r"|model_.*|cache_block_outputs|max_input_length|exllama_config|do_fuse|fuse_max_seq_len"
    r"|autoround_version|amp|iters|.*lr|nsamples|seqlen|data_type|gradient_accumulate_steps"
    r"|low_gpu_mem_usage|has_zero_point|full_precision_matrix_mult"
)


class Settings:
    """`sections` are all that a checkpoint has, such as each `quantization_config`."""

    def __init__(self, sections: Sequence[Mapping[str, Any]] = ()) -> None:
        self.sections = sections
        self.methods = {*filter(None, map(_method, sections))}
        self.groups = [
            group for each in sections for group in (each.get("config_groups") or {}).values()
        ]
        self.weights = [group["weights"] for group in self.groups if group.get("weights")]
        """As compressed-tensors describes each kind of quantised weight."""
        stated = [each.get("weight_block_size") for each in sections]
        stated += [each.get("block_structure") for each in self.weights]
        stated += [(1, each["group_size"]) for each in self.weights if each.get("group_size")]
        self.cells = [(int(a), int(b)) for a, b in filter(None, stated) if min(a, b) > 0]
        """The rows and columns that are said to share a scale."""

    def get(self, *keys: str) -> Any:
        return next((each[key] for key in keys for each in self.sections if each.get(key)), None)

    def unknown(self) -> Iterator[str]:
        """Whatever might change what the codes stand for."""
        yield from (f"the quant_method {name!r}" for name in sorted(self.methods - {*_METHODS}))
        for section in self.sections:
            yield from unknown_in(section)
        for group in self.groups:
            yield from unknown_in({"format": group.get("format")})
        if (
            "awq" in self.methods
            and str(version := self.get("version") or "gemm").lower() != "gemm"
        ):
            yield f"AWQ's version {version!r}"


def unknown_in(section: Mapping[str, Any]) -> Iterator[str]:
    for key, value in section.items():
        if key in _VALUES and value and not re.fullmatch(_VALUES[key], str(value).lower()):
            yield f"the {key} {value!r:.40}"
        elif value and key not in _VALUES and not _UNDERSTOOD.fullmatch(key):
            is_layer = value is True and "." in key  # MLX has settings under the names of layers.
            if not (is_layer or (isinstance(value, dict) and "bits" in value)):
                yield f"the setting {key}"


def _method(section: Mapping[str, Any]) -> str | None:
    return str(name).lower() if (name := section.get("quant_method")) else None
