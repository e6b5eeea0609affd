"""Shrinks a default config by the names of its keys, and builds and runs the model."""

import contextlib
import copy
import gc
import importlib
import inspect
import logging
import re
import resource
import signal
import warnings
from typing import NamedTuple

import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.models.auto import configuration_auto, modeling_auto

warnings.simplefilter("ignore")
logging.disable(logging.CRITICAL)
transformers.utils.logging.disable_progress_bar()
transformers.PreTrainedConfig.__repr__ = object.__repr__  # Each is spelled out for a log.

TASKS = {
    re.sub("^MODEL_(FOR_)?|_?(MAPPING_)?NAMES$", "", name).lower() or "base": mapping
    for name, mapping in vars(modeling_auto).items()
    if re.fullmatch("MODEL_.*NAMES", name)
}
MAIN_TASKS = (
    "image_text_to_text", "seq_to_seq_causal_lm", "speech_seq_2_seq", "masked_lm", "causal_lm",
    "image_classification", "multimodal_lm",
)  # fmt: skip
DEPTH = re.compile(
    r"(n|num)_(hidden_|encoder_|decoder_|transformer_)?(layers?|blocks)|depth"
    r"|(.*_)?(en|de)coder_(num_hidden_)?layers|num_layers_per_stack|num_self_attends_per_block"
)


class Sizes(NamedTuple):
    """Each is unlike the others, so that a shape tells which key it comes from."""

    head: int = 16
    heads: int = 4
    inner: int = 80
    vocabulary: int = 211
    experts: int = 7
    depth: int = 8


class TooSlow(BaseException):
    pass


@contextlib.contextmanager
def bounded(seconds):
    """A size that the rules miss may ask for any amount of memory and time."""

    def stop(*_):
        raise TooSlow

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, limits[1]))
    signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    gc.collect()
    gc.freeze()  # Else most of the time goes into looking through transformers' own objects.
    gc.disable()
    try:
        yield
    except TooSlow:
        raise TimeoutError(f"more than {seconds} s") from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        gc.enable()
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def config_class(model_type):
    return configuration_auto.CONFIG_MAPPING[model_type]


def classes_by_task(model_type):
    named = {task: mapping[model_type] for task, mapping in TASKS.items() if model_type in mapping}
    return {task: name if isinstance(name, str) else name[0] for task, name in named.items()}


def classes(model_type):
    """All model classes for this type's config. The first is the one most people use."""
    by_task, config = classes_by_task(model_type), config_class(model_type)
    names = [by_task[task] for task in (*MAIN_TASKS, "base") if task in by_task]
    package = importlib.import_module(config.__module__.rpartition(".")[0])
    others = [name for name in dir(package) if name[0].isupper() and "PreTrained" not in name]
    found = {}
    for name in [*names, *by_task.values(), *others]:
        if re.search("Processor|Tokenizer(Fast)?$|Extractor|Config$", name):
            continue
        try:
            each = getattr(transformers, name)
            is_model = isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)
        except (ImportError, AttributeError):
            continue
        if is_model and (each.config_class is config or name in by_task.values()):
            found[name] = each
    return sorted(found.values(), key=lambda each: each.config_class is not config)


def _size_rules(sizes):
    width = sizes.head * sizes.heads
    return {
        r"((en|de)coder_|src_|tgt_|text_)?vocab_size(_per_layer_input)?": sizes.vocabulary,
        r"(?!type_).*_vocab_size": sizes.vocabulary + 12,  # Of other things than text.
        r"(n|num)_(local_|routed_)?experts|moe_num_experts": sizes.experts,
        r"num_experts_per_tok(en)?|(moe_)?top_?k(_experts)?|moe_k|num_selected_experts": 2,
        r"n_group|topk_group|(mamba_)?n_?groups|num_expert_group": 1,
        r"(.*_)?(n|num)_(global_)?(key_value|kv)_heads|kv_n_heads": sizes.heads // 2,
        r"(.*_)?(n|num|attention)_(.*_)?heads?": sizes.heads,
        r"(qk_(no|ro)pe_head|rotary)_dim": sizes.head // 2,
        r"(.*_)?(head_(dim|size)|d_head|dim_head)|d_kv|kv_channels": sizes.head,
        r".*_lora_rank|(.*_)?(d_state|state_size)|hidden_size_per_layer_input": 24,
        r"moe_intermediate_size|(shared_)?expert_.*(size|dim)": sizes.inner // 2,
        r".*(intermediate|ffn|mlp|ff|inner|feed_?forward)(_hidden)?_(size|dim)(_.*)?": sizes.inner,
        r"d_ff|dff|[nd]_inner|dim_feedforward|dim_ff|feed_forward_size": sizes.inner,
        r".*(hidden|embed|embedding|emb|projection|output|model|proj)_(size|dim)": width,
        r"d_model|n_embd|dim|d_embed|lru_width|width|cross_attention_dim|d_latents": width,
        r"sliding_window(_size)?|attention_(chunk|window)_size|local_attention": 4,
        r"(mamba_)?chunk_size|num_latents": 8,
        r"base_channels|latent_channels": 32,
        r"num_embeddings|codebook_size|.*hash_byte_group_vocab": 100,
    }


def _filled(sizes):
    """For keys whose default of None some models cannot be built with."""
    return {
        "n_routed_experts": sizes.experts,
        "num_experts": sizes.experts,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "top_k_experts": 2,
        "moe_intermediate_size": sizes.inner // 2,
        "head_dim": sizes.head,
        "num_key_value_heads": sizes.heads // 2,
        "vocab_size": sizes.vocabulary,
        "pad_token_id": 1,
        "vocabulary_map": {"<image>": 150, "<|extra_200|>": 151},
        "prediction_length": 4,
    }


def is_section(key, value):
    return isinstance(value, dict) and (
        "model_type" in value or key in ("attn_config", "ffn_config")
    )


def sections(config, above=""):
    """Each with the beginning of its keys' paths."""
    yield above, config
    for key, value in config.items():
        if is_section(key, value):
            yield from sections(value, f"{above}{key}.")


def changed(config, values):
    """A copy with these values, by dotted paths. `...` removes a key."""
    config = copy.deepcopy(config)
    for path, value in values.items():
        *parents, key = (int(each) if each.isdigit() else each for each in path.split("."))
        section = config
        for parent in parents:
            section = section[parent]
        if value is ...:
            section.pop(key, None)
        else:
            section[key] = value
    return config


def _shrunk(config, sizes, narrow, fill):
    rules, small = _size_rules(sizes) if narrow else {"vocab_size": sizes.vocabulary}, {}
    depths = {v for k, v in config.items() if DEPTH.fullmatch(k) and type(v) is int}
    is_staged = isinstance(config.get("depths"), list)
    for key, value in config.items():
        if is_section(key, value):
            inner = sizes._replace(vocabulary=sizes.vocabulary + 12 * ("vision" in key))
            value = _shrunk(value, inner, narrow, fill)
        elif re.search("token_(id|index)|^pad_index", key) and type(value) is int:
            value = value if value < 90 else 90 + value % 61
        elif key.endswith("token_id") and isinstance(value, list):
            value = [90 + each % 61 for each in value]
        elif type(value) is int and DEPTH.fullmatch(key):
            value = value if is_staged else sizes.depth
        elif key in ("depths", "depth", "block_sizes") and isinstance(value, list):
            value = [2 + sizes.depth % 2] * len(value)
        elif key in ("hidden_sizes", "embed_dims") and narrow and isinstance(value, list):
            value = [each if each % 64 or each == 320 else 128 for each in value]
        elif value is None and fill:
            value = _filled(sizes).get(key)
        elif key == "embed_dim" and isinstance(config.get("num_heads"), list):
            value = 8 * config["num_heads"][0]
        elif (
            key == "image_size" and narrow and type(config.get("patch_size")) is type(value) is int
        ):
            value = value if is_staged else 4 * config["patch_size"]
        elif type(value) is int and value > 0:
            fitting = (new for rule, new in rules.items() if re.fullmatch(rule, key))
            value = value if value == 1 else next(fitting, value)
        elif key == "attention_types":
            value = [[_sampled(value[0][0], sizes.depth), 1]]
        elif isinstance(value, list) and len(value) in depths and not is_staged:
            is_numbers = value == [*range(len(value))]
            value = [*range(sizes.depth)] if is_numbers else _sampled(value, sizes.depth)
            value = [sizes.inner] * sizes.depth if key == "intermediate_size" else value
        elif re.search("layer|block|attn_ind|visual_ind", key) and isinstance(value, list):
            is_numbers = all(type(each) is int for each in value) and value == sorted({*value})
            value = [*range(1, sizes.depth, 2)][: len(value)] if is_numbers else value
        elif key in ("out_features", "out_indices", "stage_names", "per_layer_config"):
            continue
        small[key] = value
    return _consistent(small, sizes) if narrow else small


def _sampled(kinds, count):
    """A short list of layers that still has each kind, if there is room."""
    distinct = [kind for n, kind in enumerate(kinds) if kind not in kinds[:n]]
    return (distinct * count)[:count]


def _consistent(config, sizes):
    """Mends the keys that must agree with others."""
    if config.get("qk_rope_head_dim") and "kv_lora_rank" in config:
        config |= {"num_key_value_heads": sizes.heads, "head_dim": config["qk_rope_head_dim"]}
    for key in ("mamba_n_heads", "n_mamba_heads", "num_heads"):
        if key in config and (expand := config.get("mamba_expand") or config.get("expand")):
            config[key] = sizes.heads * int(expand)
    if config.get("model_type") == "dbrx":
        config["attn_config"] |= {"rope_theta": 1e4, "clip_qkv": 8.0}
    if config.get("model_type") in ("lfm2_moe", "granitemoehybrid"):
        other = "conv" if "lfm2" in config["model_type"] else "linear_attention"
        config["layer_types"] = _sampled([other, "full_attention"], sizes.depth)
    if config.get("model_type") == "deepseek_ocr2_text":
        config["mlp_layer_types"] = _sampled(["dense", "sparse"], sizes.depth)
    if config.get("model_type") == "mistral4":
        config["head_dim"] = sizes.head
    if config.get("mamba_d_ssm"):
        config["mamba_d_ssm"] = sizes.head * config["mamba_n_heads"]
    if config.get("num_kv_shared_layers"):
        config["num_kv_shared_layers"] = 0
    for key in ("first_k_dense_replace", "max_window_layers"):
        if config.get(key):
            config[key] = min(config[key], 2)
    if "moe_layer_end_index" in config and type(config["moe_layer_end_index"]) is int:
        config["moe_layer_end_index"] = sizes.depth - 1
    if isinstance(config.get("rope_parameters"), dict) and config.get("model_type"):
        config["rope_parameters"] = _rope(config, sizes)
    return config | dict.fromkeys(config.keys() & {"initializer_range", "init_std"}, 0.15)


def _rope(config, sizes):
    """Models of images and text give each of three axes a share of the frequencies."""
    rope = dict(config["rope_parameters"])
    if (
        re.search("vl|glm4v|glm_(ocr|image)|omni|qwen3_5|ocr", config["model_type"])
        and "rope_type" in rope
    ):
        count = int(sizes.head * rope.get("partial_rotary_factor", 1)) // 2
        third = (count + 1) // 3
        rope["mrope_section"] = [third, third, count - 2 * third]
    return rope


def default_config(model_type):
    return config_class(model_type)().to_dict()


def candidates(model_type, sizes):
    """Configs to try, as dicts, from the smallest to the default."""
    default = default_config(model_type)
    if (backbone := default.get("backbone_config") or {}).get("model_type") == "timm_backbone":
        own = transformers.ResNetConfig(out_indices=backbone["out_indices"])  # It needs no timm.
        default["backbone_config"] = own.to_dict()
    for narrow, fill in ((True, False), (True, True), (False, False)):
        small = _shrunk(default, sizes, narrow, fill)
        yield small
        if narrow:
            same = {
                f"{at}{k}": sizes.heads
                for at, s in sections(small)
                for k in s
                if "value_heads" in k
            }
            yield changed(small, same)
    yield default


def derived(config):
    """The paths of the lists that the config class makes up if they are not given."""
    return [
        at + key
        for at, section in sections(config)
        if section.get("model_type") in configuration_auto.CONFIG_MAPPING
        for key, value in section.items()
        if isinstance(value, list) and re.search("layer|types|limit|pattern", key)
        if getattr(config_class(section["model_type"]), key, 0) is None
    ]


def configured(cls, config):
    """The config object that this class takes."""
    made = config_class(config["model_type"]).from_dict(copy.deepcopy(config))
    inner = [getattr(made, key, None) for key in made.sub_configs]
    return next((each for each in [made, *inner] if type(each) is cls.config_class), made)


def skeleton(cls, config, dtype=torch.float32):
    """The model without values."""
    with torch.device("meta"), no_init_weights():
        return cls._from_config(configured(cls, config), dtype=dtype)


def built(cls, config, seed=0):
    """With noise on every parameter, since a norm of ones or a gate of zeros hides mistakes."""
    torch.manual_seed(seed)
    model = cls._from_config(configured(cls, config), dtype=torch.float32).eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.ndim < 2 or not tensor.any()):
            tensor += 0.1 * (torch.rand_like if "var" in name else torch.randn_like)(tensor)
    if hasattr(model, "set_default_language"):
        model.set_default_language(model.config.languages[0])
    return model


def inputs(model):
    """Text if the model takes it, else an image or a sound."""
    takes, config = inspect.signature(model.forward).parameters, model.config
    generator, given = torch.Generator().manual_seed(0), {}
    tokens = torch.randint(4, 80, (1, 12), generator=generator)
    is_required = "pixel_values" in takes and takes["pixel_values"].default is not None
    if "input_ids" in takes and model.main_input_name != "input_features" and not is_required:
        given["input_ids"] = tokens
    elif "pixel_values" in takes:
        given = {name: tokens for name in ("input_ids", "qformer_input_ids") if name in takes}
        size = getattr(getattr(config, "vision_config", config), "image_size", None) or 64
        size = [size] * 2 if isinstance(size, int) else size
        given["pixel_values"] = torch.randn(
            1, getattr(config, "num_channels", 3), *size, generator=generator
        )
    elif "input_features" in takes:
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        given["input_features"] = torch.randn(shape, generator=generator)
    else:
        given[model.main_input_name] = tokens
    if "decoder_input_ids" in takes and not is_required:
        given["decoder_input_ids"] = tokens[:, :9]
    return given | ({"use_cache": False} if "use_cache" in takes else {})


def logits(model, given):
    torch.manual_seed(0)
    with torch.no_grad():
        output = model(**given)
    return output["logits"] if "logits" in output else output[0]


def are_close(a, b):
    return a.shape == b.shape and bool((a - b).abs().max() <= 2e-4 * b.abs().max())


def runnable(cls, configs, most=16e6):
    """The first of these configs whose model is small and runs, with that model."""
    errors = []
    for config in configs:
        try:
            if (count := skeleton(cls, config).num_parameters()) > most:
                raise MemoryError(f"{count:,} parameters")
            model = built(cls, config)
            if not logits(model, inputs(model)).isfinite().all():
                raise FloatingPointError("the logits are not finite")
            return config, model
        except Exception as error:
            errors.append(error.with_traceback(None))
    raise errors[min(2, len(errors) - 1)]


def first_built(cls, configs):
    for config in configs:
        with contextlib.suppress(Exception):
            skeleton(cls, config)
            return config
    return skeleton(cls, config) and config


@contextlib.contextmanager
def bypassing(layers):
    """Inside, each of these layers passes on the hidden states that it gets. Yields a list that
    has an item for each call."""
    calls = []

    def hook(_, arguments, keywords, output):
        calls.append(None)
        given = [x for x in (*arguments, *keywords.values()) if isinstance(x, torch.Tensor)]
        state = keywords.get("hidden_states", given[0])
        return state if isinstance(output, torch.Tensor) else (state, *output[1:])

    handles = [layer.register_forward_hook(hook, with_kwargs=True) for layer in layers]
    try:
        yield calls
    finally:
        for handle in handles:
            handle.remove()
