"""Opens the models of a recipe, and makes the contents of their merge."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.editing.contents import edited, joined
from ptreecli.editing.resizing import PickLayers
from ptreecli.errors import UsageError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import CONFIG, read_config
from ptreecli.lazy.leaf import cast
from ptreecli.models.alike import OF_THE_DEPTH, check_alike, without_repeats
from ptreecli.models.architectures import architecture
from ptreecli.models.consistency import HEAD
from ptreecli.models.labels import by_label
from ptreecli.models.refit import refit
from ptreecli.models.spelling import is_ignored, spelled_alike
from ptreecli.models.tied import with_heads
from ptreecli.ops.convert.convert import Conversion
from ptreecli.ops.convert.editing import Edits, apply_edits, prepared
from ptreecli.ops.merge.adapters import fold_adapters
from ptreecli.ops.merge.matching import check_unmerged
from ptreecli.ops.merge.mergekit import tokens
from ptreecli.ops.merge.mergekit.layers import MergedLayer, layer_stacks, merged_layers
from ptreecli.ops.merge.mergekit.recipe import ModelName, Recipe, read_recipe
from ptreecli.ops.open import open_all
from ptreecli.ops.unread import unread_objects
from ptreecli.tree.patterns import Pattern
from ptreecli.tree.stored import from_names


class Layered(NamedTuple):
    method: str
    parts: Sequence[MergedLayer]

    def to_json(self) -> dict[str, Any]:
        return {"method": self.method, "layers": [part.to_json() for part in self.parts]}


def run_recipe(
    file: str, seed: int, request: Conversion
) -> tuple[Contents, list[Checkpoint], Layered]:
    """The config is that of the base, or else of the first model."""
    recipe = read_recipe(file)
    listed = [source.model for each in recipe.slices for source in each.sources]
    merged = [*dict.fromkeys(filter(None, [recipe.base, *listed]))]
    named = [recipe.tokens.source, *[each.model for each in recipe.tokens.chosen.values() if each]]
    models = [*dict.fromkeys([*merged, *[each for each in named if isinstance(each, ModelName)]])]
    places = [*dict.fromkeys(place for model in models for place in model if place)]
    inputs = dict(
        zip(places, open_all(places, request.selection, with_companions=True), strict=True)
    )
    plain = dict(zip(places, prepared([*inputs.values()], request.edits), strict=True))
    given = []
    for model in models:
        unread_objects(contents := plain[model.place], model.place)
        if CONFIG not in contents.files:
            hint = "Name the folder of a model. An adapter is written as MODEL+ADAPTER."
            raise UsageError(f"has no {CONFIG}", file=model.place, hint=hint)
        if model.adapter:
            contents = fold_adapters(contents, [(inputs[model.adapter], 1.0)]).contents
        given.append(_cast(_flat(contents), recipe.dtype))
    opened = dict(zip(models, with_heads(by_label(spelled_alike(given))), strict=True))
    given = tokens.with_one_vocabulary(recipe.tokens, merged, opened, has_base=bool(recipe.base))
    check_unmerged(given)
    settings = request.output.config
    kinds = {str((read_config(each) or {}).get("model_type")) for each in given}
    if request.output.config_from is None and (not recipe.base or len(kinds) > 1):
        check_alike(given, [*settings, *OF_THE_DEPTH])
    ready = dict(zip(merged, given, strict=True))
    arrays, parts = merged_layers(recipe, {model: ready[model] for model in listed}, seed)
    if recipe.dtype not in (None, "float32") and recipe.out_dtype not in (None, recipe.dtype):
        arrays = {name: cast(x, x.element) for name, x in arrays.items()}  # It is rounded to both.
    contents = joined(given[0].tree, without_repeats(given))
    contents = _with_depth(contents, recipe, settings).with_tree(from_names(arrays))
    if recipe.tokens.multiple > 1:
        contents = tokens.padded(contents, recipe.tokens.multiple)
    if recipe.template:
        contents = tokens.with_template(contents, recipe.template, [opened[x] for x in merged])
    return _cast(contents, recipe.out_dtype), [*inputs.values()], Layered(recipe.method, parts)


def _flat(contents: Contents) -> Contents:
    """As transformers saves it today: without a tied head, or the buffers that it makes anew."""
    known, arrays = architecture(read_config(contents)), contents.named
    spare = {name for name in arrays if known and is_ignored(known, name)}
    kept = {
        name: leaf.annotated(tie=None) if leaf.facts.tie else leaf
        for name, leaf in arrays.items()
        if name not in spare and not (name == HEAD and leaf.facts.tie)
    }
    return refit(edited(contents, from_names(kept))[0], ()).replace(original=None)


def _cast(contents: Contents, dtype: str | None) -> Contents:
    return apply_edits(contents, Edits(cast=[dtype])).contents if dtype else contents


def _with_depth(contents: Contents, recipe: Recipe, settings: Sequence[str]) -> Contents:
    """With its own layers at the slices' numbers, so that its config follows as for any edit."""
    spans = [each.sources[0].layers for each in recipe.slices]
    for name, stack in layer_stacks(contents).items() if spans != [None] else ():
        numbers = [number % len(stack) for span in spans for number in span or ()]
        tree = PickLayers(Pattern.parse(f"{name}.{{i}}"), numbers).apply(contents.tree)
        contents = refit(
            contents.with_tree(tree), [x for x in settings if not x.endswith("=")]
        ).replace(original=None)
    return contents
