"""The one way out: fits contents to their format, checks them, and writes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ptreecli.arrays.windows import Shape
from ptreecli.engine.executor import Executor
from ptreecli.engine.plan import Estimate
from ptreecli.errors import UsageError
from ptreecli.findings import LeftOut
from ptreecli.formats.contents import Contents
from ptreecli.formats.detect.table import UNWRITABLE_SUFFIXES, WRITABLE, Format
from ptreecli.formats.folder.config import CONFIG
from ptreecli.formats.folder.layout import naming_its_weights
from ptreecli.formats.orbax import run_metadata
from ptreecli.formats.writer import WriteOptions
from ptreecli.models.labels import keeping_labels
from ptreecli.models.quantization import refit_quantization
from ptreecli.models.refit import refit, without_broken_state
from ptreecli.ops.open import Where
from ptreecli.ops.place.rules import parse_mesh, resharded
from ptreecli.ops.resources import Resources
from ptreecli.ops.write.check import check
from ptreecli.ops.write.job import Job, run_job
from ptreecli.ops.write.losses import (
    check_encodings,
    lost_shardings,
    without_unfetched,
    without_unread,
)
from ptreecli.ops.write.model_folder import (
    in_place_of,
    model_at,
    replaced_in,
    with_files_from,
    without_kept,
)
from ptreecli.ops.write.quantizing import quantized_folder
from ptreecli.quantization.cost import Cost
from ptreecli.storage.locate import locate
from ptreecli.storage.store import Location
from ptreecli.tree.paths import Path
from ptreecli.units import parse_size

COMPRESSIONS = ("none", "zstd", "blosc")
_FORMAT_OPTIONS = ("compress", "chunk_size", "mesh", "max_shard_size", "link", "keep_sharding")


class Output(NamedTuple):
    """How to write. `format` is by default the one that the target's suffix names, else zarr."""

    format: str | None = None
    force: bool = False
    dry_run: bool = False
    resume: bool = False
    link: bool = False
    compress: str | None = None
    chunk_size: int | None = None
    max_shard_size: int | None = None
    mesh: str | None = None  # With `shard`: the chunks are cut to fit these placements.
    shard: Sequence[str] = ()
    keep_sharding: bool = False
    in_place: bool = False  # The target is the checkpoint that the tree is read from.
    config: Sequence[str] = ()  # Edits of the model's config, as KEY=VALUE.
    config_from: Where | None = None
    resources: Resources = Resources()
    quantize: str | None = None  # The name of a scheme.
    quantize_like: Where | None = None

    @property
    def quantizes(self) -> bool:
        return self.quantize is not None or self.quantize_like is not None

    def format_for(self, name: str) -> str:
        return output_format(name, self.format, "safetensors" if self.quantizes else "zarr")

    def like(self, format: str, target: Where | None) -> Output:
        """Many programs name their files `.ckpt`. One that is made from PyTorch's is PyTorch's."""
        is_same = format == "torch" and not self.format and str(target).endswith(".ckpt")
        return self._replace(format=format) if is_same else self

    def sized(self, chunk_size: int | str | None, max_shard_size: int | str | None) -> Output:
        """With these sizes, which may be typed as in `512MiB`."""
        chunk, shard = (None if n is None else parse_size(n) for n in (chunk_size, max_shard_size))
        return self._replace(chunk_size=chunk, max_shard_size=shard)


class Written(NamedTuple):
    """What was written or, in a dry run, would be."""

    output: str
    format: str
    arrays: int
    bytes: int
    estimate: Estimate
    dry_run: bool
    left_out: Sequence[LeftOut]
    remarks: Sequence[str]
    cost: Cost | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "output": self.output,
            "format": self.format,
            "dry_run": self.dry_run,
            "arrays": self.arrays,
            "bytes": self.bytes,
            "plan": self.estimate._asdict(),
            "left_out": [each._asdict() for each in self.left_out],
        } | ({"quantization": self.cost.to_json()} if self.cost else {})


def output_format(name: str, asked: str | None, default: str = "zarr") -> str:
    """The format that was asked for, else the one that the suffix names, else `default`."""
    known = ", ".join(WRITABLE)
    if asked is not None and asked not in WRITABLE:
        raise UsageError(f"ptree does not write {asked!r}", hint=f"It writes {known}.")
    named = next((each for each, format in WRITABLE.items() if format.is_named_by(name)), None)
    chosen = asked or named or default
    is_foreign = name.lower().endswith(UNWRITABLE_SUFFIXES) and chosen != named
    if is_foreign and not (asked and name.endswith(".ckpt")):
        files = f".{name.rpartition('.')[2]} files"
        message = f"ptree does not write {f'{chosen} as {files}' if named else files}"
        hint = "For a PyTorch file, add `format` torch." if name.endswith(".ckpt") else ""
        raise UsageError(message, file=name, hint=f"It writes {known}. {hint}".strip())
    return chosen


def write(contents: Contents, path: Where, output: Output) -> Written:
    job = checked_job(contents, path, output)
    done, arrays = run_job(job), job.contents.arrays
    format = output.format_for(job.target.name)
    if format == "orbax" and not output.dry_run:
        run_metadata.publish(job.contents, job.target)
    keeping = output.keep_sharding
    remarks = lost_shardings(job.contents, keeping=keeping) if format == "orbax" else []
    if output.link and not done.estimate.linked:
        remarks.append(
            "`link` had no effect: it reuses only ptree's chunk files, on one disk or server"
        )
    amounts = len(arrays), sum([leaf.nbytes for _, leaf in arrays])
    cost, dry_run = done.cost() if output.quantizes else None, output.dry_run
    return Written(
        str(job.target), format, *amounts, done.estimate, dry_run, done.left_out, remarks, cost
    )


def checked_job(contents: Contents, path: Where, output: Output) -> Job:
    """All of `write` that comes before the work is shared out."""
    target, tiles = locate(path), dict[Path, Shape]()
    if (output.mesh is None) != (not output.shard):
        raise UsageError("`mesh` and `shard` need each other")
    contents = without_broken_state(contents) if contents.files else contents
    if output.mesh is not None:
        rules = [*map(contents.within, output.shard)]
        tree, tiles = resharded(contents.tree, parse_mesh(output.mesh), rules)
        contents = contents.with_tree(tree)
    executor = output.resources.executor([target, *contents.sources], contents.arrays)
    format = WRITABLE[output.format_for(target.name)]
    contents = without_unread(contents)
    options = WriteOptions(
        executor.budget,
        target.name,
        output.compress,
        output.chunk_size,
        tiles,
        output.max_shard_size,
        output.link,
        output.keep_sharding,
    )
    _check_options(format, output, executor, target)
    writer = format.load_writer()
    suffix = writer.weights_suffix if writer.writes_folder(contents, options) else None
    old = model_at(target) if suffix and output.force else None
    given, has_config = contents, bool(suffix or writer.holds_everything)
    if format.name == "gguf":
        contents = _for_gguf(contents, output)
    elif has_config:
        if output.config_from is not None:
            contents = with_files_from(contents, output.config_from)
        contents = without_unfetched(contents)
        contents = without_kept(in_place_of(contents, old), old) if old else contents
        if "general.architecture" in contents.metadata and CONFIG in contents.files:
            from ptreecli.models.gguf.back import from_gguf

            contents = from_gguf(contents, output.config)
        if "gguf" in contents.layout:
            from ptreecli.models.gguf.keys import remembering_edits

            contents = remembering_edits(contents)
        contents = refit(refit_quantization(contents), output.config, is_folder=bool(suffix))
    elif output.config or output.config_from:
        hint = "Write a model folder, with `format` and a name that has no suffix."
        raise UsageError("this output has no room for a config", file=target, hint=hint)
    if not writer.holds_everything and format.name != "gguf":
        check_encodings(contents)
    check(contents, writer, has_config=has_config)
    if writer.holds_metadata and format.name != "gguf":
        contents = keeping_labels(contents, given, has_config=has_config)
    if output.quantizes and format.name != "gguf":
        contents = quantized_folder(contents, suffix, output.quantize, output.quantize_like)
    if suffix:
        contents = naming_its_weights(contents, suffix, output.max_shard_size)
    contents = run_metadata.placed(contents, target) if format.name == "orbax" else contents
    replaces = replaced_in(old, contents) if old else {}
    modes = output.force, output.dry_run, output.resume, output.in_place
    return Job(contents, target, writer, options, executor, *modes, replaces)


def _for_gguf(contents: Contents, output: Output) -> Contents:
    from ptreecli.models.gguf.export import as_gguf

    if output.quantize_like is not None:
        raise UsageError("`quantize_like` cannot be used for GGUF output", hint="Use `quantize`.")
    if output.config_from is not None:
        if "gguf" in contents.layout:
            hint = "Set its keys with `config`, or go by way of a model folder."
            raise UsageError("a GGUF file has its own config", hint=hint)
        contents = refit_quantization(with_files_from(contents, output.config_from))
    return as_gguf(contents, output.config, output.quantize)


def _check_options(format: Format, output: Output, executor: Executor, target: Location) -> None:
    if not (executor.is_local or format.on_clusters):
        others = ", ".join(name for name, each in WRITABLE.items() if each.on_clusters)
        hint = f"It writes {others}. For {format.name}, leave out `client`."
        raise UsageError(f"a cluster cannot write {format.name}", file=target, hint=hint)
    if output.compress not in (None, *COMPRESSIONS):
        hint = f"Use one of {', '.join(COMPRESSIONS)}."
        raise UsageError(f"ptree does not compress with {output.compress!r}", hint=hint)
    for option in _FORMAT_OPTIONS:
        if getattr(output, option) not in (None, False, "none") and option not in format.options:
            raise UsageError(f"`{option}` cannot be used for {format.name} output")
