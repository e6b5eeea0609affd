"""Lines up the inputs of a merge, so that what is combined means the same in each."""

from __future__ import annotations

import itertools
import posixpath
from collections.abc import Sequence

from ptreecli.editing.arithmetic.methods import Method
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import (
    CONFIG,
    CONFIGS,
    FOLD_OR_DROP,
    MODULES,
    adapter_beside,
    config_if_sound,
    model_files,
)
from ptreecli.formats.folder.names import weights_among
from ptreecli.models.consistency import is_foreign
from ptreecli.models.labels import by_label
from ptreecli.models.parameters import vocabulary_axes
from ptreecli.models.spelling import spelled_alike
from ptreecli.models.tied import with_heads, with_winning_heads
from ptreecli.models.tokenizer import Tokenizer, with_tokenizer
from ptreecli.models.vocabulary import by_token, differ
from ptreecli.ops.merge.new_head import with_tuned_head
from ptreecli.ops.open import Where
from ptreecli.ops.write.model_folder import open_supplier, with_files_of
from ptreecli.refusals import refuse
from ptreecli.storage.locate import locate

_GGUF_TOKENS = "tokenizer.ggml.tokens"
_GGUF_TEMPLATE = "tokenizer.chat_template"
_GGUF_BY_TOKEN = {"token_embd.weight", "output.weight"}


def with_a_config(inputs: Sequence[Contents]) -> list[Contents]:
    """Weights without one, in the first place, get the files of the first model among the others.
    They keep their own tokenizer."""
    first, *others = inputs
    models = [each for each in inputs if each.files.keys() & {*CONFIGS, MODULES}]
    if first not in models and (model := next((x for x in models if not x.is_part), None)):
        first = with_files_of(first, with_tokenizer(model, Tokenizer(first)))
        first = first.replace(original=model.unedited)
    return [first, *others]


def for_arithmetic(
    inputs: Sequence[Contents], method: Method, config_from: Where | None
) -> list[Contents]:
    check_unmerged(inputs)
    _check_gguf_tokens(inputs)
    tuned = [each.metadata.get(_GGUF_TEMPLATE) for each in inputs[method.has_base :]]

    def votes(each: Contents) -> tuple[bool, int]:
        return _GGUF_TEMPLATE in each.metadata, tuned.count(each.metadata.get(_GGUF_TEMPLATE))

    inputs = _with_gguf_tokenizer(inputs, sorted(inputs, key=votes))
    source = None if config_from is None else open_supplier(locate(config_from)).contents
    inputs = spelled_alike(inputs)
    if method.has_base:
        inputs = with_tuned_head(inputs[0], by_label(inputs[1:], source), method.weights)
    inputs = with_heads(by_label(inputs, source))
    source = source if source and differ(inputs) and Tokenizer(source) else None
    return by_token(inputs, has_base=method.has_base, weights=method.weights, source=source)


def _check_gguf_tokens(inputs: Sequence[Contents]) -> None:
    """Rows are matched by token only in model folders."""
    for first, other in itertools.pairwise(x for x in inputs if _GGUF_TOKENS in x.metadata):
        if first.metadata[_GGUF_TOKENS] != other.metadata[_GGUF_TOKENS]:
            message = f"has other tokens than {first.sources[0]}"
            hint = "Merge the model folders that they were made from, and write that as GGUF."
            refuse("other-tokenizer", message, file=other.sources[0], hint=hint)


def _with_gguf_tokenizer(inputs: Sequence[Contents], ranked: Sequence[Contents]) -> list[Contents]:
    """Only the last of `ranked` keeps its own: one's chat template needs that one's end token."""
    losers = [each for each in ranked if _GGUF_TOKENS in each.metadata][:-1]
    return [
        x.replace(metadata={k: v for k, v in x.metadata.items() if not k.startswith("tokenizer.")})
        if x in losers
        else x
        for x in inputs
    ]


def check_unmerged(inputs: Sequence[Contents]) -> None:
    adapted = [*filter(adapter_beside, inputs)]
    if 0 < len(adapted) < len(inputs):
        message = "holds an adapter, which loaders apply to this input alone"
        refuse("adapter-beside", message, file=adapted[0].sources[0], hint=FOLD_OR_DROP)
    for key, file in model_files(inputs[0]).items():
        is_model = any(each.is_standard for each in weights_among([posixpath.basename(key)]))
        if is_model and not all(file.is_same(each.files.get(key, file)) for each in inputs):
            message = "holds weights that differ between the inputs, and that would not be merged"
            hint = "Leave it out with `drop`, and merge those files by themselves."
            refuse("unmerged", message, file=f"{inputs[0].sources[0]}/{key}", hint=hint)


def for_overwriting(inputs: Sequence[Contents]) -> list[Contents]:
    """The input whose embedding wins brings its tokenizer."""
    inputs = with_winning_heads([inputs[0], *spelled_alike(inputs)[1:]])
    config = config_if_sound(inputs[0], CONFIG) or {}
    for each in inputs[1:]:
        if is_foreign(config, each.named) and each.named.keys().isdisjoint(inputs[0].named):
            message = f"would overwrite nothing: the model has no such names as {min(each.named)}"
            hint = "Give them its names first, with `convert` and `rename` or `subtree`."
            refuse("stale-config", message, file=each.sources[0], hint=hint)
    winners = {name: each for each in inputs for name in _GGUF_BY_TOKEN & each.named.keys()}
    _check_gguf_tokens([*winners.values()])
    inputs = _with_gguf_tokenizer(inputs, sorted(inputs, key=[*winners.values()].__contains__))
    having = (
        [each for each in inputs if Tokenizer(each) and vocabulary_axes(each)]
        if differ(inputs)
        else []
    )
    return by_token(inputs, source=having[-1]) if having else list(inputs)
