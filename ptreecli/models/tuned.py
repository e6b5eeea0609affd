"""Makes of a base and its adapters the model that was trained: its class, weights and files."""

from __future__ import annotations

import functools
import itertools
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.errors import UsageError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.contents import Contents, passed_over
from ptreecli.formats.folder.config import CONFIG, Config, read_config, with_config
from ptreecli.formats.folder.layout import models_in
from ptreecli.models import diffusion
from ptreecli.models.adapter import Adapter, config_of, read_adapter
from ptreecli.models.architectures import Architecture
from ptreecli.models.lora import Folding
from ptreecli.models.parameters import Parameters
from ptreecli.models.tokenizer import GENERATION_CONFIG, Tokenizer, with_tokenizer_of
from ptreecli.refusals import refuse
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path

_TASKS = {
    "CAUSAL_LM": "causal_lm",
    "SEQ_2_SEQ_LM": "seq_to_seq_causal_lm",
    "SEQ_CLS": "sequence_classification",
    "TOKEN_CLS": "token_classification",
    "QUESTION_ANS": "question_answering",
}
_LABELS = ("id2label", "label2id", "problem_type")
_CLASSIFIER = re.compile(r"(.*\.)?(classifier(\.[0-9])?|score|out_proj|logits_proj)\.weight")


class Folded(NamedTuple):
    contents: Contents
    folded: Sequence[Path]  # A low-rank change was added to these.
    replaced: Sequence[Path]  # An adapter holds these, or some of their rows.

    def to_json(self) -> dict[str, Any]:
        folded, replaced = ([[*path] for path in paths] for paths in (self.folded, self.replaced))
        return {"folded": folded, "from_adapters": replaced}


def fold(contents: Contents, given: Sequence[tuple[Checkpoint, float]]) -> Folded:
    """`given` has each adapter with its scale."""
    models = {each.folder: Parameters(contents, each.folder) for each in models_in(contents)}
    adapters: dict[str, list[Adapter]] = {}
    for checkpoint, scale in given:
        for folder, adapter in _shared_out(checkpoint, scale, models, contents):
            if folder in models:
                adapters.setdefault(folder, []).append(adapter)
            else:
                name = f"the {folder} of {adapter.file}"
                contents = contents.leaving_out([name], "the base is another component")
    folded, replaced, theirs = list[Path](), list[Path](), [each.contents for each, _ in given]
    for folder, own in adapters.items():
        model = models[folder] if len(adapters) == 1 else Parameters(contents, folder)
        if contents.named.keys() < contents.unedited.named.keys():
            whole = Parameters(contents.unedited, folder)
            own = [_without_dropped(each, model, whole) for each in own]
        if new := _trained_class(model, own, theirs):
            contents = _as_class(contents, model, new)
            model = Parameters(contents, folder)
        done = Folding(model, own, 0 if folder else _tokens_needed(contents, theirs))
        contents = _with_labels(contents.with_tree(model.tree()), model, own, theirs, bool(new))
        folded += map(model.path, dict.fromkeys(done.folded))
        replaced += map(model.path, dict.fromkeys(done.replaced))
    return Folded(_with_files(contents, theirs) if "" in models else contents, folded, replaced)


def fold_tree(
    tree: Any, adapter: Checkpoint, scale: float, config: Mapping[str, Any] | None
) -> Any:
    contents = with_config(Contents(tree), dict(config)) if config else Contents(tree)
    return fold(contents, [(adapter, scale)]).contents.tree


def _shared_out(
    checkpoint: Checkpoint, scale: float, models: dict[str, Parameters], base: Contents
) -> Iterator[tuple[str, Adapter]]:
    """The parts of an adapter, each with the folder of its model and in that model's names."""

    def count(model: Parameters, adapter: Adapter) -> int:
        return sum(bool(model.tensors(name)) for name in adapter.names)

    if config_of(checkpoint) is not None or not diffusion.is_diffusion_lora(checkpoint):
        read = {x: _adopted(m, read_adapter(checkpoint, scale, m.shape)) for x, m in models.items()}
        counts = {folder: count(models[folder], adapter) for folder, adapter in read.items()}
        best = [folder for folder in counts if counts[folder] == max(counts.values())]
        if best[1:] and counts[best[0]]:
            hint = "Name the folder of one as the base."
            raise UsageError(
                f"fits both {best[0]} and {best[1]}", file=checkpoint.location, hint=hint
            )
        yield best[0], read[best[0]]
        return
    parts = diffusion.read_components(checkpoint, scale)
    if "" not in models:
        denoiser = next((each for each in diffusion.DENOISERS if each in models), "unet")
        for component, adapter in parts.items():
            if (folder := component or denoiser) not in models:
                raise UsageError(f"changes a {folder}, which the base lacks", file=adapter.file)
            yield folder, diffusion.with_names_of(models[folder], adapter)
        return
    # The base is one component. Its kind says which, and else the name of its folder.
    is_text = "model_type" in models[""].config
    named = {x: diffusion.with_names_of(models[""], adapter) for x, adapter in parts.items()}
    fitting = [
        x for x in named if count(models[""], named[x]) and (x.startswith("text") or not is_text)
    ]
    own = base.sources[0].name if base.sources else ""
    if re.fullmatch(r"(text_encoder|transformer)(_[0-9])?", own):
        fitting = [x for x in fitting if x in (own, "")]
    if len(fitting) != 1:
        message = f"has {'several parts' if fitting else 'no part'} for this model"
        hint = "Give the whole pipeline as the base."
        raise UsageError(message, file=checkpoint.location, hint=hint)
    for component, adapter in named.items():
        yield "" if component in fitting else component or "denoiser", adapter


def _adopted(model: Parameters, adapter: Adapter) -> Adapter:
    """A model with a head has its body below a name such as `model`, and a bare one has not. One
    that also sees pictures has it further down."""
    wanted = [name for name in adapter.low_rank if not name.startswith("lm_head.")]
    if all(map(model.tensors, wanted)):
        return adapter
    tops = {"", "model.language_model.", *[f"{x.partition('.')[0]}." for x in model.loaded]}
    ways = {
        model.tensors(new + wanted[0].removeprefix(old))[0].stored: (old, new)
        for old, new in itertools.product(("", f"{wanted[0].partition('.')[0]}."), sorted(tops))
        if all(model.tensors(new + name.removeprefix(old)) for name in wanted)
    }
    old, new = ways.popitem()[1] if len(ways) == 1 else ("", "")
    moved = {name: new + name.removeprefix(old) for name in adapter.names}
    return adapter.renamed(lambda name: moved[name] if model.tensors(moved[name]) else name)


def _without_dropped(adapter: Adapter, model: Parameters, whole: Parameters) -> Adapter:
    """What the user has left out of the base is left out of the adapter too."""
    gone = {name for name in adapter.names if whole.tensors(name) and not model.tensors(name)}
    return adapter._replace(
        low_rank={name: x for name, x in adapter.low_rank.items() if name not in gone},
        whole={name: x for name, x in adapter.whole.items() if name not in gone or x.is_copy},
    )


def _tokens_needed(contents: Contents, theirs: Sequence[Contents]) -> int:
    """The rows that the tokens need which were added for the adapters."""
    old = Tokenizer(contents)
    others = [each for each in map(Tokenizer, theirs) if each and not each.is_same(old)]
    added = [each.ids[text] for each in others for text in each.added if text not in old.added]
    return max(added, default=-1) + 1


def _trained_class(
    model: Parameters, adapters: Sequence[Adapter], theirs: Sequence[Contents]
) -> Architecture | None:
    """If it is not the base's. Users state tasks loosely, so the tensors must bear it out."""
    if not (old := model.architecture):
        return None
    names = [name for adapter in adapters for name in adapter.names]
    unknown = [name for name in names if not (old.read(name) or model.tensors(name))]
    copies = [name for each in adapters for name, whole in each.whole.items() if whole.is_copy]
    heads = [x for x in copies if not x.startswith(old.prefix) and model.vocabulary_axis(x) is None]
    if not (unknown or heads):
        return None
    stated = [(read_config(each) or {}).get("architectures") for each in theirs]
    stated = [each[0] for each in stated if each and isinstance(each, list)]
    for config in (each.config for each in adapters):
        if isinstance(mapping := config.get("auto_mapping"), dict):
            stated.append(mapping.get("base_model_class"))
        stated.append(old.tasks.get(_TASKS.get(str(config.get("task_type")), "")))

    def able(classes: Sequence[object]) -> list[Architecture]:
        known = filter(None, map(old.as_class, dict.fromkeys(map(str, classes))))
        return [each for each in known if all(map(each.read, unknown + heads))]

    found = able(stated)[:1] or (able([*old.tasks.values()]) if unknown else [])
    return found[0] if len(found) == 1 and found[0] is not old else None


def _as_class(contents: Contents, model: Parameters, new: Architecture) -> Contents:
    """Without the old head, and with the body where the new class keeps it."""
    start, old = f"{new.prefix}.", model.architecture or new
    is_bare = not any(name.startswith(start) for name in model.stored)
    spare, moves = [], []
    for name in model.stored:
        tensor, is_body = new.tensor(name), is_bare or name.startswith(start)
        if not tensor and (old.read(name) or not is_body):
            spare.append(name)
        elif is_bare and (not tensor or tensor.loaded.startswith(start)):
            moves.append((name, start + name))
    tree = surgery.remove(contents.tree, map(model.path, [*spare, *dict(moves)]))
    tree = surgery.graft_all(tree, [(model.path(to), model.stored[x][1]) for x, to in moves])
    key = posixpath.join(model.folder, CONFIG)
    contents = with_config(
        contents.with_tree(tree), model.config | {"architectures": [new.name]}, key
    )
    writes_text = any(each.role == "head" for each in new.tensors())
    return contents if writes_text else contents.with_files({}, [GENERATION_CONFIG])


def _with_labels(
    contents: Contents,
    model: Parameters,
    adapters: Sequence[Adapter],
    theirs: Sequence[Contents],
    is_new: bool,
) -> Contents:
    """PEFT does not save their names, unless the user has put a config beside the adapter."""
    known = model.architecture
    if not known or not re.search("Classification|Segmentation", known.name):
        return contents
    trained = {name: whole.leaf for each in adapters for name, whole in each.whole.items()}
    heads = [
        x
        for x in sorted(trained)
        if _CLASSIFIER.fullmatch(x) and not x.startswith(f"{known.prefix}.")
    ]
    if not heads:
        return contents
    count, config = trained[heads[-1]].shape[0], dict(model.config)
    own = [read_config(each) or {} for each in theirs]
    names = {str(n): f"LABEL_{n}" for n in range(count)}
    labels: Config = {"id2label": names, "label2id": {name: int(n) for n, name in names.items()}}
    for each in [*([] if is_new else [config]), *own]:
        if isinstance(each.get("id2label"), dict) and len(each["id2label"]) == count:
            labels = {key: each[key] for key in _LABELS if key in each}
    config = {k: v for k, v in config.items() if k not in (*_LABELS, "num_labels", "_num_labels")}
    # A decoder finds the last token of a padded text by this id.
    tokenizer = next(filter(None, map(Tokenizer, [*theirs, contents])), None)
    if config.get("pad_token_id") is None and tokenizer and (pad := tokenizer.special("pad")):
        config["pad_token_id"] = tokenizer.ids.get(pad)
    return with_config(contents, config | labels, posixpath.join(model.folder, CONFIG))


def _with_files(contents: Contents, theirs: Sequence[Contents]) -> Contents:
    """Of several tokenizers, the last one that has the tokens of all."""
    known = [*filter(None, map(Tokenizer, theirs))]
    able = [each for each in known if all(map(each.extends, known))]
    if known and not able:
        message = f"its tokenizer numbers the tokens otherwise than that of {known[0]}"
        hint = "Fold each into a model of its own, and merge those with `average` or `method`."
        refuse("adapters-overlap", message, file=known[-1], hint=hint)
    chosen = max((able or known)[::-1], key=lambda each: bool(each.template), default=None)
    for each in known:
        if chosen and each.template not in (None, chosen.template):
            lost = passed_over(each.contents, ["chat_template"], f"the output has that of {chosen}")
            contents = contents.replace(left_out=[*contents.left_out, *lost])
    return functools.reduce(with_tokenizer_of, [chosen.contents] if chosen else theirs, contents)
