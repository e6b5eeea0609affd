"""Dequantises a model, and tells its configs."""

from __future__ import annotations

import posixpath

from ptreecli.arrays.dtypes import BY_NAME, ElementType
from ptreecli.editing.arithmetic.dequantize import dequantize
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import (
    CONFIG,
    DTYPE_KEYS,
    QUANTIZATION_KEY,
    read_config,
    sections,
    with_config,
)

_SETTINGS_FILE = "hf_quant_config.json"  # vLLM goes by this one, if it is there.


def dequantized(contents: Contents, wanted: ElementType | None) -> Contents:
    """To the dtype that is `wanted`, else to that of the config."""
    names = [name for name in contents.files if posixpath.basename(name) == CONFIG]
    configs = {name: read_config(contents, name) or {} for name in sorted(names, key=len)}
    parts = [section for config in configs.values() for section in sections(config)]
    stated = [BY_NAME.get(str(part.get(key))) for part in parts for key in DTYPE_KEYS]
    element = next((e for e in [wanted, *stated] if e and e.is_weight), BY_NAME["float32"])
    settings = [*filter(None, [part.pop(QUANTIZATION_KEY, None) for part in parts])]
    contents = contents.replace(tree=dequantize(contents.tree, element, settings))
    for name, config in configs.items():
        contents = with_config(contents, config, name)
    stale = contents.files.keys() & {_SETTINGS_FILE}
    return contents.without_files(stale, "the weights are no longer quantised")
