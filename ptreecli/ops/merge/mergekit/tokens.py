"""The vocabulary and the chat template that a recipe asks for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ptreecli.arrays.deferred import np
from ptreecli.editing.resizing import Pad
from ptreecli.errors import UsageError
from ptreecli.formats.companions import Companion
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import HOME, read_config, with_config
from ptreecli.lazy.gathered import GatheredArray
from ptreecli.lazy.leaf import ArrayLeaf, cast
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.views import JoinedArray
from ptreecli.models.parameters import vocabulary_axes
from ptreecli.models.tokenizer import Tokenizer
from ptreecli.models.vocabulary import by_token
from ptreecli.ops.merge.mergekit.document import Value
from ptreecli.ops.merge.mergekit.recipe import ModelName, Token, Tokens
from ptreecli.tree.stored import from_names

_TURNS = "%s{%% for m in messages %%}{{ %s }}{%% endfor %%}{{ '%s' if add_generation_prompt }}"
# What starts a chat, what a message becomes, and what asks for an answer. Each gives the same text
# as mergekit's template of that name, down to the white space.
_TEMPLATES = {
    "chatml": (
        "",
        r"'<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n'",
        r"<|im_start|>assistant\n",
    ),
    "llama3": (
        "{{ bos_token }}",
        r"'<|start_header_id|>' ~ m.role ~ '<|end_header_id|>\n\n' ~ m.content|trim"
        r" ~ '<|eot_id|>\n'",
        r"<|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    "alpaca": (
        "",
        r"{'user': '\n\n### Instruction:\n', 'assistant': '\n\n### Response:\n'}.get(m.role, '')"
        r" ~ m.content|trim",
        r"### Response:\n",
    ),
    "mistral": (
        "{{ bos_token }}",
        r"' ' ~ m.content ~ eos_token if m.role == 'assistant' else"
        r" (' [INST] ' if loop.first or loop.previtem.role != 'system')"
        r" ~ m.content ~ ('\n\n' if m.role == 'system' else ' [/INST]')",
        "",
    ),
    "exaone": (
        r"{{ '        [|system|][|endofturn|]\n\n' if messages[0].role != 'system' }}",
        r"'    [|' ~ m.role ~ '|]' ~ m.content ~ '\n        '"
        r" ~ ('[|endofturn|]' if m.role != 'user') ~ '\n\n'",
        r"    [|assistant|]\n",
    ),
}


def with_one_vocabulary(
    tokens: Tokens,
    merged: Sequence[ModelName],
    opened: Mapping[ModelName, Contents],
    *,
    has_base: bool,
) -> list[Contents]:
    """The `merged` models. The first gives the tokenizer, unless the recipe names another."""
    inputs = [opened[model] for model in merged]
    own, extra = [*map(Tokenizer, inputs)], [*tokens.chosen]
    source: Contents | None = inputs[0]
    if isinstance(tokens.source, ModelName):
        source = opened[tokens.source]
    elif tokens.source == "union" and not all(map(own[0].is_same, own)):
        if own[0].pieces and all(map(own[0].has_pieces_of, filter(None, own))):
            extra[:0] = [token for each in own for token in each.added if token not in own[0].ids]
        else:
            source = None
    if source and not Tokenizer(source) and (extra or isinstance(tokens.source, ModelName)):
        raise UsageError("has no tokenizer", file=source.sources[0])
    results = by_token(inputs, has_base=has_base, source=source, extra=[*dict.fromkeys(extra)])
    chosen = {text: each for text, each in tokens.chosen.items() if each}
    ids = Tokenizer(results[0]).ids if chosen else {}
    donors = {model: Tokenizer(each) for model, each in opened.items()}
    for n, result in enumerate(results if chosen else ()):
        wanted = {ids[t]: each for t, each in chosen.items() if each.force or t not in own[n].ids}
        arrays = dict(result.named)
        for name, axis in vocabulary_axes(result).items():
            leaf, picks = arrays[name], np.arange(arrays[name].shape[axis])
            rows = [_row(each, donors, name, leaf, axis) for each in wanted.values()]
            picks[[*wanted]] = len(picks) + np.arange(len(rows))
            arrays[name] = GatheredArray(JoinedArray([leaf, *rows], axis), picks, axis)
        results[n] = result.with_tree(from_names(arrays))
    return results


def _row(
    token: Token, donors: Mapping[ModelName, Tokenizer], name: str, like: ArrayLeaf, axis: int
) -> ArrayLeaf:
    if token.model is None:
        return as_leaf(np.zeros((*like.shape[:axis], 1, *like.shape[axis + 1 :]), like.dtype))
    donor = donors[token.model]
    id = token.token if isinstance(token.token, int) else donor.ids.get(token.token)
    table = donor.contents.named.get(name)
    if id is None or table is None or id >= table.shape[axis]:
        raise UsageError(f"{name} of {token.model} has no {token.token!r}", file=token.where)
    row = GatheredArray(table, np.array([id]), axis)
    if row.size * like.shape[axis] != like.size:
        raise UsageError(f"{name} of {token.model} has another width", file=token.where)
    return cast(row, like.element)


def padded(contents: Contents, multiple: int) -> Contents:
    arrays = dict(contents.named)
    for name, axis in vocabulary_axes(contents).items():
        shape = [*[None] * axis, -(-arrays[name].shape[axis] // multiple) * multiple]
        arrays[name] = Pad([], shape, "mean").padded(arrays[name])
    return contents.with_tree(from_names(arrays))


def with_template(contents: Contents, named: Value, inputs: Sequence[Contents]) -> Contents:
    text: str | None = named.text()
    if text in _TEMPLATES:
        text = _TURNS % _TEMPLATES[text]
    elif text == "auto":
        found = [*filter(None, [Tokenizer(each).template for each in inputs])]
        text = max(found, key=found.count, default=None)
    elif "{" not in str(text):
        raise named.error(f"{text!r} is no Jinja, and none of auto, {', '.join(_TEMPLATES)}")
    if text is None or text == Tokenizer(contents).template:
        return contents
    files = {"chat_template.jinja": Companion.of_bytes(text.encode(errors="replace"), HOME)}
    contents = contents.with_files(files, [key for key in contents.files if "chat_template" in key])
    # Older loaders look only here.
    settings = read_config(contents, name := "tokenizer_config.json")
    return with_config(contents, settings | {"chat_template": text}, name) if settings else contents
