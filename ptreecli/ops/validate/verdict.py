"""All the checks of one checkpoint, going on past each fault."""

from __future__ import annotations

import cmath
from collections.abc import Collection, Container, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ptreecli.engine.executor import Executor
from ptreecli.engine.sources import Arrays, find_faults
from ptreecli.engine.zeros import find_zeros
from ptreecli.errors import DamageError, FormatError, UsageError
from ptreecli.findings import Finding, LeftOut, Verdict
from ptreecli.formats.checkpoint import DAMAGED, Checkpoint
from ptreecli.lazy.leaf import ArrayLeaf, arrays_of
from ptreecli.lazy.raw import RawArray
from ptreecli.models import check
from ptreecli.ops.open import Selection, Where
from ptreecli.ops.validate.contents import Verified, non_finite, verify
from ptreecli.ops.validate.folder import Beside
from ptreecli.ops.validate.published import check_published
from ptreecli.storage.store import Location
from ptreecli.tree.nodes import Opaque
from ptreecli.tree.paths import Path, listing
from ptreecli.units import format_size, plural, some

if TYPE_CHECKING:
    from ptreecli.ops.validate.against import Reference

# One such fault of a file is met again at every leaf that lies in it.
_FILE_FAULTS = ("missing-file", "truncated", "bad-metadata", "lfs-pointer")


class Checks(NamedTuple):
    quick: bool = False
    finite: bool = False
    against: Where | None = None
    selection: Selection = Selection()
    model: bool = True  # Also whether the weights fit their config.


class Validator(NamedTuple):
    checks: Checks
    reference: Reference | None
    executor: Executor

    def verdict(self, checkpoint: Checkpoint, subject: Location, *, is_locked: bool) -> Verdict:
        """The reference's digests count only for the checkpoint that `is_locked`."""
        checks, reference = self.checks, self.reference
        findings, beside = _known(checkpoint), Beside(checkpoint)
        wanted = reference and reference.as_checkpoint()
        if any(checks.selection[1:]):
            from ptreecli.ops.diff.changes import narrow_together

            try:
                narrow_together([checkpoint, *filter(None, [wanted])], checks.selection)
            except UsageError:
                if not checkpoint.faults:  # Damage may have taken what the patterns name.
                    raise
                return Verdict(str(subject), _each_once(findings))
        leaves = checkpoint.leaves()
        arrays = [(path, leaf) for path, leaf in leaves if isinstance(leaf, ArrayLeaf)]
        checked = arrays + beside.stored()
        findings += _faults(checked, will_be_read=not checks.quick)
        damaged = {each.path for each in findings if each.severity == "error"} - {None}
        match, with_content = None, False
        if reference and wanted:
            from ptreecli.ops.validate.against import Matching

            match = Matching(checkpoint, wanted.tree, reference, damaged)
            with_content = reference.lock.has_content and is_locked and not checks.quick
        digested = match.digested if match and with_content else set()
        digests: dict[Path, str] = {}
        is_whole = not (checks.selection.subtree or checks.selection.select)
        files, vouched = beside.files() if is_whole else [], set[Location]()
        if is_whole and not checks.quick:
            origins = {leaf.origin for _, leaf in arrays if isinstance(leaf, RawArray)}
            altered, vouched = check_published({*filter(None, origins), *files}, self.executor)
            findings += altered
        if not checks.quick:
            read, digests = self._read(checked, vouched, digested)
            findings += read
        if checks.model and not (checkpoint.faults or any(checks.selection[1:])):
            found = check.findings(
                checkpoint.contents, checkpoint.format in ("safetensors", "torch")
            )
            findings += [x._replace(file=f"{checkpoint.location}/{x.file}") for x in found]
        if is_whole:
            findings += beside.check(lambda part: self._of_part(part, vouched), vouched)
        file = str(checkpoint.location)
        for path, leaf in leaves:
            if checks.finite and isinstance(leaf, float | complex) and cmath.isnan(leaf):
                findings.append(non_finite(f"is {leaf}", file, path))
        unread = [(p, x) for p, x in leaves if isinstance(x, Opaque) and x is not DAMAGED]
        findings += _unchecked([(p, leaf) for p, leaf in unread if leaf.holds_arrays], file)
        if match:
            findings += match.findings(digests if with_content else None)
        notes = list(self._notes(checkpoint, arrays, digested, vouched, with_content))
        left_out = beside.unchecked()
        left_out += [LeftOut(path.quoted(), f"it is {leaf.description}") for path, leaf in unread]
        notes += [f"also checked: {some(sorted(beside.checked))}"] if beside.checked else []
        notes += [f"not checked: {some(each.name for each in left_out)}"] if left_out else []
        return Verdict(str(subject), _each_once(findings), notes, left_out)

    def _read(
        self, arrays: Arrays, vouched: Container[Location], digested: Collection[Path] = ()
    ) -> Verified:
        """A file that has the Hub's SHA-256 has been read whole, and has nothing more to show."""
        unvouched = [(path, leaf) for path, leaf in arrays if leaf.origin not in vouched]
        arrays = arrays if self.checks.finite or digested else unvouched
        found = verify(arrays, self.executor, finite=self.checks.finite, digested=digested)
        return found._replace(findings=[*found.findings, *find_zeros(unvouched)])

    def _of_part(self, part: Checkpoint, vouched: Container[Location]) -> list[Finding]:
        """A checkpoint beside the tree. Objects in it, such as a trainer's settings, are normal."""
        arrays = arrays_of(part.tree)
        findings = _known(part) + _faults(arrays, will_be_read=not self.checks.quick)
        return findings if self.checks.quick else findings + self._read(arrays, vouched).findings

    def _notes(
        self,
        checkpoint: Checkpoint,
        arrays: Arrays,
        digested: set[Path],
        vouched: Collection[Location],
        with_content: bool,
    ) -> Iterator[str]:
        size = format_size(sum(leaf.nbytes for _, leaf in arrays))
        summary = f"{checkpoint.format}, {plural(len(arrays), 'array')}, {size}"
        bare = sum(
            not leaf.has_checksums and leaf.size > 0 and path not in digested
            for path, leaf in arrays
            if leaf.origin not in vouched
        )
        if self.checks.quick:
            yield f"{summary}: quick check, so no values were read"
        elif not arrays:
            yield f"{checkpoint.format}, no arrays"
        elif bare:
            which = (
                "it has"
                if bare == sum(leaf.size > 0 for _, leaf in arrays)
                else f"{bare:,} of them {'has' if bare == 1 else 'have'}"
            )
            yield (
                f"{summary}: read in full, but {which} no checksums, so altered values show only "
                "`against` a lock file"
            )
        else:
            proof = "its digests" if digested else "its checksums"
            proof = "the Hub's SHA-256" if arrays[0][1].origin in vouched else proof
            yield f"{summary}: read in full, and held against {proof}"
        if self.reference:
            what = "structure and content" if with_content else "structure (not content)"
            has_files = with_content and self.reference.lock.files
            is_spare = checkpoint.contents.files and not has_files
            rest = "; the files beside the tree are not" if is_spare else ""
            yield f"{what} compared with {self.reference.location}{rest}"


def _faults(arrays: Arrays, *, will_be_read: bool) -> list[Finding]:
    later = {path for path, leaf in arrays if will_be_read and leaf.is_checked_by_reading}
    return [
        *find_faults([array for array in arrays if array[0] not in later], thorough=True),
        *find_faults([array for array in arrays if array[0] in later], thorough=False),
    ]


def _known(checkpoint: Checkpoint) -> list[Finding]:
    """What its reader found, or can find in the metadata."""
    findings = [*map(Finding.of, checkpoint.faults), *checkpoint.findings]
    try:
        for finding in checkpoint.audit():
            findings.append(finding)
    except (DamageError, FormatError) as error:
        findings.append(Finding.of(error))
    return findings


def _unchecked(leaves: Iterable[tuple[Path, Opaque]], file: str) -> Iterator[Finding]:
    by_reason: dict[str, list[Path]] = {}
    for path, leaf in leaves:
        by_reason.setdefault(leaf.description, []).append(path)
    for reason, (path, *others) in by_reason.items():
        message = f"is {reason}, which ptree cannot read or check"
        message += f" (and so are {listing(others, 3)})" if others else ""
        hint = "Check it with the tool that wrote it, or leave it out with `drop`."
        yield Finding("warning", "unchecked", message, file, path, hint=hint)


def _each_once(findings: Iterable[Finding]) -> list[Finding]:
    """Later checks meet again what earlier ones found, and many leaves may share one bad file."""
    groups: dict[Hashable, list[Finding]] = {}
    for finding in findings:
        key: Hashable = finding
        if finding.chunk is not None:
            key = (finding.path, finding.file, finding.chunk)
        elif finding.code in _FILE_FAULTS:
            reason = finding.message if finding.code == "bad-metadata" else None
            key = (finding.code, finding.file, reason)
        groups.setdefault(key, []).append(finding)
    merged = []
    for first, *repeats in groups.values():
        paths = list(dict.fromkeys(f.path for f in (first, *repeats) if f.path is not None))
        others = f"; this also affects {listing(paths[1:], 3)}" if paths[1:] else ""
        merged.append(first._replace(path=next(iter(paths), None), message=first.message + others))
    return merged
