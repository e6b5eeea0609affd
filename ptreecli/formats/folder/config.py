"""The configs among a checkpoint's companions: reading them, and putting edited ones back."""

from __future__ import annotations

import json
from typing import Any

from ptreecli.errors import DamageError, FormatError
from ptreecli.formats.common.documents import malformed, parse_json
from ptreecli.formats.companions import Companion
from ptreecli.formats.contents import Contents
from ptreecli.limits import MAX_HEADER_BYTES, check_limit

HOME = "model"
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
PIPELINE_INDEXES = ("model_index.json", "modular_model_index.json")
CONFIGS = (CONFIG, ADAPTER_CONFIG, *PIPELINE_INDEXES, "scheduler_config.json")
MODULES = "modules.json"  # Of sentence-transformers.
DTYPE_KEYS = ("dtype", "torch_dtype")  # Versions of transformers differ in which they read.
QUANTIZATION_KEY = "quantization_config"
WEIGHTS_KEY = "transformers_weights"  # In a config: the file to load instead of the usual one.
UNFIT = "unfit"  # In a layout: the configs that an earlier job left out, each with the reason.
FOLD_OR_DROP = "Fold it in first with `lora`, or leave it out with `drop` 'adapter_*'."

Config = dict[str, Any]


def model_files(contents: Contents) -> dict[str, Companion]:
    return {key: file for key, file in contents.files.items() if file.home == HOME}


def adapter_beside(contents: Contents) -> dict[str, Companion]:
    """The files of an adapter that lies beside a model. transformers applies it as it loads."""
    has_both = contents.files.keys() >= {CONFIG, ADAPTER_CONFIG}
    return {key: x for key, x in contents.files.items() if has_both and key.startswith("adapter_")}


def read_config(contents: Contents, name: str = CONFIG) -> Config | None:
    """A fresh copy of the JSON object in this companion. None if there is no such file."""
    companion = contents.files.get(name)
    if companion is None:
        return None
    file = companion.data.origin or name
    check_limit("the size of the config", companion.data.size, MAX_HEADER_BYTES, file)
    config = parse_json(companion.read(), file)
    if not isinstance(config, dict):
        raise malformed(file, "the config is not a JSON object")
    return config


def config_if_sound(contents: Contents, name: str = CONFIG) -> Config | None:
    """One that does not parse says nothing. It is copied as it is, and `validate` reports it."""
    try:
        return read_config(contents, name)
    except (DamageError, FormatError):
        return {}


def with_config(contents: Contents, config: Config, name: str = CONFIG) -> Contents:
    """A config that says the same as before keeps its bytes."""
    text = json.dumps(config, indent=2)
    if text == json.dumps(read_config(contents, name), indent=2):
        return contents
    companion = Companion.of_bytes(f"{text}\n".encode(), HOME)
    return contents.with_files({name: companion})


def sections(config: Config) -> list[Config]:
    """A config and those of its sub-models, such as `text_config`."""
    inner = [
        value
        for key, value in config.items()
        if isinstance(value, dict) and ("model_type" in value or key.endswith("_config"))
        if "quant" not in key
    ]
    return [config, *[section for each in inner for section in sections(each)]]
