"""Shrinks a default config by the names of its keys, and builds and runs the model."""

import contextlib
import copy
import importlib
import logging
import re
import resource
import signal
import warnings
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

warnings.simplefilter("ignore")
logging.disable(logging.CRITICAL)
transformers.utils.logging.disable_progress_bar()

TASKS = {
    re.sub("^MODEL_(FOR_)?|_?(MAPPING_)?NAMES$", "", name).lower() or "base": mapping
    for name, mapping in vars(modeling_auto).items()
    if re.fullmatch("MODEL_.*NAMES", name)
}
MAIN_TASKS = (
    "image_text_to_text", "seq_to_seq_causal_lm", "masked_lm", "causal_lm", "image_classification",
    "speech_seq_2_seq", "multimodal_lm",
)  # fmt: skip
DEPTH = re.compile(
    r"(n|num)_(hidden_|encoder_|decoder_|transformer_)?(layers?|blocks)|(en|de)coder_layers|depth"
)


class Sizes(NamedTuple):
    """Each is unlike the others, so that a shape tells which key it comes from."""

    head: int = 16
    heads: int = 4
    inner: int = 80
    vocabulary: int = 211
    experts: int = 7
    depth: int | None = None  # None keeps the default.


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
    try:
        yield
    except TooSlow:
        raise TimeoutError(f"more than {seconds} s") from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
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
        r"(.*_)?vocab_size(_per_layer_input)?": sizes.vocabulary,
        r"(n|num)_(local_|routed_)?experts|moe_num_experts": sizes.experts,
        r"num_experts_per_tok(en)?|(moe_)?top_?k(_experts)?|moe_k|num_selected_experts": 2,
        r"n_group|topk_group|mamba_n_groups|n_groups": 1,
        r"num_(global_)?(key_value|kv)_heads|(kv_)?n_(kv_)?heads_kv|n_kv_heads": sizes.heads // 2,
        r"(.*_)?(n|num|attention)_(.*_)?heads?": sizes.heads,
        r"(qk_(no|ro)pe_head|rotary)_dim": sizes.head // 2,
        r"(.*_)?(head_(dim|size)|d_head|dim_head)|d_kv|kv_channels": sizes.head,
        r".*_lora_rank|(.*_)?(d_state|state_size)|hidden_size_per_layer_input": 24,
        r"moe_intermediate_size|(shared_)?expert_.*(size|dim)": sizes.inner // 2,
        r".*(intermediate|ffn|mlp|ff|inner|feed_?forward)(_hidden)?_(size|dim)(_mlp)?": sizes.inner,
        r"d_ff|dff|[nd]_inner|dim_feedforward|dim_ff": sizes.inner,
        r".*(hidden|embed|embedding|emb|projection|output|model|proj)_(size|dim)": width,
        r"d_model|n_embd|dim|d_embed|lru_width|width|cross_attention_dim": width,
        r"sliding_window(_size)?|attention_chunk_size|local_attention|window_size_tokens": 4,
        r"(mamba_)?chunk_size": 8,
    }


def _filled(sizes):
    """For keys whose default of None some models cannot be built with."""
    return {
        "n_routed_experts": sizes.experts,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "head_dim": sizes.head,
        "num_key_value_heads": sizes.heads // 2,
        "vocab_size": sizes.vocabulary,
        "vocabulary_map": {"<image>": 150, "<|extra_200|>": 151},
        "prediction_length": 4,
    }


def _shrunk(config, sizes):
    """Of a config as a dict."""
    rules, small = _size_rules(sizes), {}
    depths = {v for k, v in config.items() if DEPTH.fullmatch(k) and type(v) is int}
    for key, value in config.items():
        if isinstance(value, dict) and (key.endswith("config") or "model_type" in value):
            value = _shrunk(value, sizes)
        elif re.search("token_(id|index)|^pad_index", key) and type(value) is int:
            value = value if value < 100 else 100 + value % 97
        elif key.endswith("token_id") and isinstance(value, list):
            value = [100 + each % 97 for each in value]
        elif type(value) is int and DEPTH.fullmatch(key):
            value = sizes.depth or value
        elif value is None and key in _filled(sizes):
            value = _filled(sizes)[key]
        elif type(value) is int and value > 0:
            value = next((new for rule, new in rules.items() if re.fullmatch(rule, key)), value)
        elif isinstance(value, list) and sizes.depth and len(value) in depths and len(value) > 4:
            value = _sampled(value, sizes.depth)
        small[key] = value
    return small


def _sampled(kinds, count):
    """A short list of layers that still has each kind, if there is room."""
    distinct = [kind for n, kind in enumerate(kinds) if kind not in kinds[:n]]
    return (distinct * count)[:count]


def default_config(model_type):
    return config_class(model_type)().to_dict()


def candidates(model_type, sizes):
    """Configs to try, as dicts, from the smallest to the default."""
    default = default_config(model_type)
    yield _shrunk(default, sizes)
    yield _shrunk(default, sizes._replace(depth=None))
    yield _shrunk(default, sizes) | {key: None for key in default if default[key] is None}
    yield default


def configured(cls, config):
    """The config object that this class takes."""
    made = config_class(config["model_type"]).from_dict(copy.deepcopy(config))
    inner = [getattr(made, key, None) for key in made.sub_configs]
    return next((each for each in [made, *inner] if type(each) is cls.config_class), made)


def skeleton(cls, config, dtype=torch.float32):
    """The model without values."""
    with torch.device("meta"), transformers.initialization.no_init_weights():
        return cls._from_config(configured(cls, config), dtype=dtype)
