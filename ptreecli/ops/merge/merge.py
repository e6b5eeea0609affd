"""Opens checkpoints, combines them by one of the methods, and writes the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ptreecli.editing.arithmetic.methods import Combined, Input, Method, combine
from ptreecli.editing.contents import joined
from ptreecli.errors import UsageError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.contents import Contents
from ptreecli.formats.detect.table import WRITABLE
from ptreecli.formats.folder.config import CONFIGS, MODULES
from ptreecli.models.alike import OF_THE_DEPTH, check_alike, without_repeats
from ptreecli.models.joined_adapters import is_lora, join_adapters
from ptreecli.models.labels import check_overwritten
from ptreecli.models.tuned import Folded
from ptreecli.ops.convert.convert import Conversion, Converted, edit_and_write
from ptreecli.ops.convert.editing import prepared
from ptreecli.ops.merge.adapters import check_unmixed, fold_adapters, open_with_adapters
from ptreecli.ops.merge.matching import for_arithmetic, for_overwriting, with_a_config
from ptreecli.ops.merge.union import Union, union
from ptreecli.ops.open import Selection, Where
from ptreecli.ops.runs.metrics import METRICS
from ptreecli.ops.runs.steps import last_steps
from ptreecli.ops.unread import unread_objects
from ptreecli.ops.write.write import output_format
from ptreecli.storage.locate import locate

if TYPE_CHECKING:
    from ptreecli.ops.merge.mergekit.run import Layered


class Merging(NamedTuple):
    """How the inputs are combined. Adapters are folded into the result."""

    overwrite: bool = False
    average: bool = False
    method: str | None = None
    base: Where | None = None
    weights: str | None = None
    density: str | None = None
    seed: int | None = None
    lora: Sequence[str] = ()  # Each is `ADAPTER` or `ADAPTER=SCALE`.
    last: int | None = None  # The inputs are so many steps from the end of a run.
    mergekit: str | None = None  # A file that names the inputs, the method and its values.


class Merged(NamedTuple):
    combined: Union | Combined | Layered
    folded: Folded | None
    converted: Converted

    def to_json(self) -> dict[str, Any]:
        report = self.converted.to_json() | self.combined.to_json()
        return report | (self.folded.to_json() if self.folded else {})


def merge(
    sources: Sequence[Where], target: Where | None, how: Merging, request: Conversion
) -> Merged:
    """The output is by default `merged`, in the format of the base or else of the first input."""
    if how.mergekit is not None:
        return _by_recipe(how.mergekit, sources, target, how, request)
    if how.last is not None:
        if len(sources) != 1 or request.selection.step is not None:
            raise UsageError("`last` takes one run, and no `step`")
        if not how.average:
            raise UsageError("`last` needs `average`")
        sources = [str(step) for step in last_steps(locate(sources[0]), how.last)]
    count, method = len(sources), _method(how, len(sources))
    sources = [*([] if how.base is None else [how.base]), *sources]
    if len(sources) + len(how.lora) < 2:
        raise UsageError("merge needs at least two checkpoints", hint="For one, use convert.")
    inputs, adapters = open_with_adapters(sources, how.lora, request.selection)
    for checkpoint in inputs:
        unread_objects(checkpoint.contents, checkpoint.location)
    given = prepared(inputs, request.edits)
    combined: Union | Combined
    adapter = folded = None
    if method and all(map(is_lora, given[-count:])):
        adapter = join_adapters([each for each in inputs if is_lora(each.contents)], method)
    else:
        check_unmixed(inputs)
    if method and adapter:
        combined = Combined(adapter.tree, method, [path for path, _ in adapter.arrays], [])
    elif method:
        method.check_base(how.base is not None)
        if request.output.config_from is None:
            check_alike(given, request.output.config)
            given = with_a_config(given)
        given = for_arithmetic(given, method, request.output.config_from)
        trees = [each.tree for each in given]
        names = [str(each.location) for each in inputs]
        combined = combine([*map(Input, names, trees)], method)
    else:
        if how.overwrite and request.output.config_from is None:
            check_alike(given, [*request.output.config, *OF_THE_DEPTH])
            check_overwritten(given, request.output.config)
        given = with_a_config(given) if request.output.config_from is None else given
        given = for_overwriting(given) if how.overwrite else given
        combined = union(given, overwrite=how.overwrite)
    contents = adapter or joined(combined.tree, without_repeats(given) if method else given)
    if method or how.lora:
        contents = _without_metrics(contents)
    if how.lora:
        folded = fold_adapters(contents, adapters)
        contents, inputs = folded.contents, [*inputs, *[each for each, _ in adapters]]
    format = inputs[count - 1 if adapter else 0].format
    return Merged(combined, folded, _written(contents, inputs, target, request, format))


def _by_recipe(
    file: str, sources: Sequence[Where], target: Where | None, how: Merging, request: Conversion
) -> Merged:
    from ptreecli.ops.merge.mergekit.run import run_recipe  # Only this needs a YAML parser.

    if sources or how._replace(mergekit=None, seed=None, lora=()) != Merging():
        raise UsageError("`mergekit` takes the inputs, the method and its values from the file")
    contents, inputs, layered = run_recipe(file, how.seed or 0, request)
    contents, folded = _without_metrics(contents), None
    if how.lora:
        folded = fold_adapters(contents, open_with_adapters([], how.lora, Selection())[1])
        contents = folded.contents
    return Merged(layered, folded, _written(contents, inputs, target, request, "safetensors"))


def _written(
    contents: Contents,
    inputs: Sequence[Checkpoint],
    target: Where | None,
    request: Conversion,
    default: str,
) -> Converted:
    # Its loader reads a model folder only as a folder, and only in its own format.
    is_model = not contents.files.keys().isdisjoint([*CONFIGS, MODULES])
    if default not in WRITABLE or (default == "torch" and not is_model):
        default = "safetensors" if is_model else "zarr"
    if request.output.quantizes and default != "gguf":
        default = "safetensors"
    name = "" if target is None else locate(target).name
    format = output_format(name, request.output.like(inputs[0].format, target).format, default)
    if target is None:
        is_folder = is_model and format in ("safetensors", "torch")
        target = "merged" + ("" if is_folder else WRITABLE[format].suffix)
    request = request._replace(output=request.output._replace(format=format))
    return edit_and_write(contents, inputs, target, request)


def _without_metrics(contents: Contents) -> Contents:
    """Nothing has been measured of new weights."""
    if METRICS not in {*contents.metadata, *contents.attachments}:
        return contents
    return contents.replace(
        metadata={name: x for name, x in contents.metadata.items() if name != METRICS},
        attachments={name: x for name, x in contents.attachments.items() if name != METRICS},
        left_out=[each for each in contents.left_out if not each.name.endswith(f"/{METRICS}")],
    ).leaving_out([METRICS], "they were not measured on the merged weights")


def _method(how: Merging, count: int) -> Method | None:
    """None for the plain merge."""
    chosen = [f"`{name}`" for name in ("average", "method", "overwrite") if getattr(how, name)]
    if len(chosen) > 1:
        raise UsageError(f"{' and '.join(chosen)} cannot be used together")
    name = "average" if how.average else how.method
    if name is None:
        for option in ("weights", "base", "density", "seed"):
            if getattr(how, option) is not None:
                needed = "`average` or `method`" if option == "weights" else "`method`"
                raise UsageError(f"`{option}` needs {needed}")
        return None
    weights, density = _numbers("weights", how.weights), _numbers("density", how.density)
    return Method.checked(name, count, how.base is not None, weights, density, how.seed)


def _numbers(option: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [*map(float, text.split(","))]
    except ValueError:
        hint = f"Give one number for each input, as in `{option}` 0.7,0.3."
        raise UsageError(f"`{option}` {text!r} is not a list of numbers", hint=hint) from None
