"""Opens a model folder: its weights by their format's reader, or its components as one tree."""

from __future__ import annotations

from ptreecli.errors import FormatError, damaged
from ptreecli.findings import Finding
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.detect.table import shard_reader
from ptreecli.formats.folder import beside
from ptreecli.formats.folder.choice import choose, listed_components
from ptreecli.formats.folder.config import CONFIG, MODULES, PIPELINE_INDEXES
from ptreecli.formats.folder.layout import recorded_names, with_names
from ptreecli.formats.folder.names import MODEL, Weights, suffix_of_index
from ptreecli.lazy.ties import update_ties
from ptreecli.storage.parallel import ask_each
from ptreecli.storage.store import Location
from ptreecli.tree.nodes import Names
from ptreecli.tree.paths import Path


def read(probe: Probe) -> Checkpoint:
    checkpoint = _read_components(probe) if probe.holds(*PIPELINE_INDEXES) else None
    if checkpoint is None:
        root = _read_model(probe)
        has_modules = root and probe.holds(MODULES) and isinstance(root.tree, dict)
        checkpoint = (_read_components(probe, root) if has_modules or not root else None) or root
    if checkpoint is None:
        hint = "If it was downloaded without them, download them. Else name one of its folders."
        raise FormatError("has no weights where loaders look", file=probe.location, hint=hint)
    return checkpoint


def read_index(probe: Probe) -> Checkpoint:
    return shard_reader(suffix_of_index(probe.location.name) or "")(probe)


def read_weights(folder: Location, weights: Weights) -> Checkpoint:
    """These files alone, and nothing else of their folder."""
    probe = Probe(folder, files=frozenset(beside.files_to_read(weights)))
    return shard_reader(weights.suffix)(probe)


def _read_model(probe: Probe) -> Checkpoint | None:
    weights = choose(probe)
    if weights is None:
        return None
    checkpoint = read_weights(probe.location, weights)
    checkpoint.findings += list(beside.check_leftovers(checkpoint, probe, weights))
    name = weights.name.rpartition("/")[2]
    if name != MODEL or probe.holds(MODULES, *PIPELINE_INDEXES):
        checkpoint.contents = with_names(checkpoint.contents, {"": name})
    checkpoint.details += [f"variant {weights.variant[1:]}"] if weights.variant else []
    beside.describe(checkpoint, probe)
    return checkpoint


def _read_components(probe: Probe, root: Checkpoint | None = None) -> Checkpoint | None:
    """Each lies under its folder's name, beside the arrays of the model at the `root`."""
    folder, listed = probe.location, listed_components(probe)

    def read_component(name: str) -> tuple[Probe | None, Checkpoint | None]:
        inner = Probe.of(folder / name) if name in probe.folders else None
        return inner, inner and _read_model(inner)

    found = dict(zip(listed, ask_each(folder, read_component, listed), strict=True))
    parts = {name: part for name, (_, part) in found.items() if part}
    if not parts:
        return None
    checkpoint = _joined(folder, {"": root} | parts if root else parts)
    for name, (inner, part) in found.items():
        # Of a pipeline's components, only the models have this config.
        if probe.holds(*PIPELINE_INDEXES) and not part and (not inner or inner.holds(CONFIG)):
            lack = "weights are" if inner else "folder is"
            message = f"the pipeline lists this component, whose {lack} missing"
            fault = damaged("missing-file", message, f"{folder}/{name}")
            checkpoint.findings.append(Finding.of(fault, "warning"))
    beside.describe(checkpoint, probe)
    outer = checkpoint.home_of

    def home_of(key: str) -> str | None:
        name, _, below = key.partition("/")
        return parts[name].home_of(below) if name in parts and below else outer(key)

    checkpoint.home_of = home_of
    return checkpoint


def _joined(folder: Location, parts: dict[str, Checkpoint]) -> Checkpoint:
    checkpoint = Checkpoint(next(iter(parts.values())).format, folder)
    checkpoint.tree, checkpoint.stored_bytes = Names(), 0
    checkpoint.details.append(f"{len(parts)} components")
    metadata, names = dict[str, object](), {}
    for name, part in parts.items():
        checkpoint.tree |= update_ties(part.tree, Names({name: part.tree})) if name else part.tree
        checkpoint.stored_bytes += part.stored_bytes or 0
        metadata |= part.metadata
        names[name] = recorded_names(part.contents).get("", MODEL)
        checkpoint.faults += part.faults
        checkpoint.add_audit(part.audit)
        if not name:  # Its folder is described anew, with the other parts.
            checkpoint.findings += [each for each in part.findings if each.code != "missing-file"]
            continue
        for fault in part.faults:
            fault.path = fault.path and Path(name, *fault.path.keys)
        checkpoint.findings += [
            each._replace(path=each.path and Path(name, *each.path.keys)) for each in part.findings
        ]
        checkpoint.leave_out(*[x._replace(name=f"{name}/{x.name}") for x in part.contents.left_out])
        checkpoint.other_items += [f"{name}/{item}" for item in part.other_items]
    checkpoint.contents = with_names(checkpoint.contents.replace(metadata=metadata), names)

    def owns(key: str) -> bool:
        name, _, below = key.partition("/")
        return parts[name].owns(below) if name in parts else "" in parts and parts[""].owns(key)

    checkpoint.owns = owns
    return checkpoint
