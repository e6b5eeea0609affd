"""Writes a stored tree where and how the user asked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ptreecli.arrays.windows import Shape
from ptreecli.engine.executor import Executor
from ptreecli.engine.plan import Estimate
from ptreecli.errors import UsageError, warn
from ptreecli.findings import LeftOut
from ptreecli.formats.checkpoint import Checkpoint, Extras
from ptreecli.formats.detect.table import UNWRITABLE_SUFFIXES, WRITABLE, Format
from ptreecli.formats.models.refit import Refit
from ptreecli.formats.writer import WriteOptions
from ptreecli.lazy.leaf import arrays_of
from ptreecli.ops.open import Where
from ptreecli.ops.place.rules import parse_mesh, resharded
from ptreecli.ops.resources import Resources
from ptreecli.ops.write.job import Job, PlannedJob, run_job
from ptreecli.ops.write.losses import lost_shardings, warn_of_encodings, without_unread
from ptreecli.ops.write.model_folder import Fitted, fit_companions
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

    def to_json(self) -> dict[str, Any]:
        return {
            "output": self.output,
            "format": self.format,
            "dry_run": self.dry_run,
            "arrays": self.arrays,
            "bytes": self.bytes,
            "plan": self.estimate._asdict(),
            "left_out": [each._asdict() for each in self.left_out],
        }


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


def write(
    tree: Any,
    extras: Extras,
    path: Where,
    output: Output,
    resources: Resources,
    inputs: Sequence[Checkpoint] = (),
    left_out: Sequence[LeftOut] = (),
    was_cast: bool = False,
    run: Callable[[Job, Executor], PlannedJob] = run_job,
) -> Written:
    target, tiles = locate(path), dict[Path, Shape]()
    if (output.mesh is None) != (not output.shard):
        raise UsageError("`mesh` and `shard` need each other")
    if output.mesh is not None:
        tree, tiles = resharded(
            tree, parse_mesh(output.mesh), [extras.within(tree, rule) for rule in output.shard]
        )
    arrays = arrays_of(tree)
    executor = resources.executor([target, *[each.location for each in inputs]], arrays)
    format = output_format(target.name, output.format)
    tree, unread = without_unread(tree)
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
    _check_options(WRITABLE[format], output, executor, target)
    writer = WRITABLE[format].load_writer()
    fitted = Fitted(extras)
    suffix = writer.weights_suffix if writer.writes_folder(tree, options) else None
    if suffix or writer.holds_everything:
        request = Refit(output.config, was_cast, suffix, output.max_shard_size)
        replaced = target if suffix and output.force else None
        source = next(iter(inputs), None)
        fitted = fit_companions(tree, extras, source, request, output.config_from, replaced)
    elif output.config or output.config_from:
        hint = "Write a model folder, with `format` and a name that has no suffix."
        raise UsageError("this output has no room for a config", file=target, hint=hint)
    locations = [checkpoint.opened_as for checkpoint in (*inputs, *fitted.inputs)]
    left_out = [*left_out, *unread, *fitted.left_out]
    job = Job(
        tree,
        fitted.extras,
        target,
        writer,
        options,
        inputs=locations,
        left_out=left_out,
        force=output.force,
        dry_run=output.dry_run,
        resume=output.resume,
        in_place=output.in_place,
        replaces=fitted.replaces,
    )
    remarks = lost_shardings(tree, keeping=output.keep_sharding) if format == "orbax" else []
    if not writer.holds_everything:
        warn_of_encodings(tree)
    done = run(job, executor)
    if output.link and not done.estimate.linked:
        message = "`link` had no effect: only local chunk files that ptree wrote can be reused"
        warn(message)
    amounts = len(arrays), sum([leaf.nbytes for _, leaf in arrays])
    return Written(
        str(target), format, *amounts, done.estimate, output.dry_run, done.left_out, remarks
    )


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
