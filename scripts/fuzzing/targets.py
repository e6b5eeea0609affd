"""What is fuzzed: one file of a real checkpoint, with the rest left whole.

Each target goes through all that a user's commands would: opening, validating, listing, and reading
every array of a modest size.
"""

import io
import json
import random
import shutil
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ptreecli as pt
from ptreecli.engine.executor import Executor
from ptreecli.errors import PtreeError
from ptreecli.formats.zarr.native import nodes
from ptreecli.lazy.leaf import arrays_of
from ptreecli.lazy.scratch import Scratch
from ptreecli.ops.convert.convert import Conversion
from ptreecli.ops.inspect.digest import digests
from ptreecli.ops.inspect.listing import listing
from ptreecli.ops.merge.merge import Merging, merge
from ptreecli.ops.open import open_checkpoint
from ptreecli.ops.validate.validate import Checks, validate
from ptreecli.ops.write.write import Output
from tests.formats import damage
from tests.support import ORBAX

_MOST_BYTES = 1 << 16
_ODD_VALUES = [None, True, -1, 0, 1, 3, 1 << 31, 1 << 70, 0.5, "", "0", "..", "\ud800", [], {}]


class InThisThread(Executor):
    """Coverage is gathered, and a hang is interrupted, only in the main thread."""

    def run(self, tasks, *_):
        results = []
        for task in tasks:
            with Scratch(self.allowance) as scratch:
                results.append(task.run(scratch, lambda count: None))
        return results


def resealed(data):
    """A native root with its checksum made right again, so that the parser sees the rest."""
    try:
        document = json.loads(data)
        manifest = document["attributes"]["ptree"]
        manifest["checksum"] = nodes.checksum(manifest)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return data
    return json.dumps(document).encode()


class Target(NamedTuple):
    """`sample` is one of the damage tests', a fixture, or a function that makes a checkpoint."""

    sample: str | Path | Callable
    pattern: str = ""  # Of the file within it; the largest match is taken.
    prepare: Callable[[bytes], bytes] = bytes
    is_lock_file: bool = False
    job: Callable | None = None  # Is given the checkpoint, to use what only a writer looks at.


def zarr_array(version, **options):
    def make(path):
        import zarr

        data = damage.arrays()["a"]
        zarr.create_array(path, data=data, chunks=(3, 4), zarr_format=version, **options)

    return make


def filtered_zarr(path):
    import numcodecs

    filters = [numcodecs.Delta("<f4"), numcodecs.Shuffle(4)]
    zarr_array(2, filters=filters, compressors=numcodecs.Blosc(), order="F")(path)


def unchecked_shards(path):
    from zarr import codecs

    sharding = codecs.ShardingCodec(chunk_shape=(3, 2), index_codecs=[codecs.BytesCodec()])
    zarr_array(3, serializer=sharding, compressors=None)(path)


def nested_shards(path):
    from zarr import codecs

    inner = codecs.ShardingCodec(chunk_shape=(3, 2), index_codecs=[codecs.BytesCodec()])
    zarr_array(3, shards=(6, 4), serializer=inner, compressors=None)(path)


def unzipped(fixture):
    """No checksum guards its pickle, so that damage reaches the parser."""

    def make(path):
        with zipfile.ZipFile(damage.FIELD / fixture) as archive:
            archive.extractall(path.parent)
            (path.parent / archive.namelist()[0].partition("/")[0]).rename(path)

    return make


def rezipped(data):
    """An archive with its checksums made right again."""
    new = io.BytesIO()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(new, "w") as out:
            for entry in old.infolist():
                del entry.CRC  # zipfile then checks none.
                out.writestr(entry.filename, old.read(entry))
    except Exception:  # It is no archive any more, whatever zipfile makes of that.
        return data
    return new.getvalue()


def consolidated(version):
    def make(path):
        import zarr

        damage.foreign_zarr(path, version)
        zarr.consolidate_metadata(path)

    return make


def planning(format, **options):
    return lambda path: pt.convert(
        path, path.with_name("out"), format=format, dry_run=True, **options
    )


def native_copy(source):
    return lambda path: pt.convert(source, path, format="zarr")


def labelled(path):
    import xarray

    data = xarray.Dataset({"t": (("x", "y"), damage.arrays()["a"], {"units": "K"})})
    data.to_zarr(path, zarr_format=2, consolidated=False)


def adapted(path):
    """A model of one matrix, with an adapter for it in `lora`."""
    matrix, names = damage.arrays()["a"], "base_model.model.a.lora_{}.weight"
    pt.save(path, {"a": {"weight": matrix}}, format="safetensors")
    parts = {names.format("A"): matrix[:2], names.format("B"): matrix[:, :2]}
    pt.save(path / "lora/adapter_model.safetensors", parts)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "use_rslora": False, "use_dora": False}
    config |= {"rank_pattern": {"a": 2}, "alpha_pattern": {"a": 8}, "modules_to_save": None}
    (path / "lora/adapter_config.json").write_text(json.dumps(config))


def folding(path):
    request = Conversion(output=Output(dry_run=True))
    merge([path], path.with_name("out"), Merging(lora=[str(path / "lora")]), request)


MODEL = damage.FIELD / "cast_config_dtype/model"
TO_FOLDER = planning("safetensors", cast="bf16", drop="**.layers.0", allow="stale-config")
TO_ORBAX = planning("orbax", keep_sharding=True)

TARGETS = {
    "native-companions": Target(native_copy(MODEL), "zarr.json", resealed, job=TO_FOLDER),
    "native-shardings": Target(
        native_copy(ORBAX / "sharded_8dev"), "zarr.json", resealed, job=TO_ORBAX
    ),
    "zarr2-attributes": Target(labelled, "t/.zattrs", job=planning("zarr")),
    "model-config": Target(MODEL, "config.json", job=TO_FOLDER),
    "adapter-config": Target(adapted, "lora/adapter_config.json", job=folding),
    "native": Target("ptree's zarr", "zarr.json", resealed),
    "ocdbt": Target("ptree's ocdbt", "d/*"),
    "safetensors": Target("safetensors"),
    "safetensors-walk": Target(damage.ours("safetensors"), "*.safetensors"),
    "safetensors-index": Target("safetensors, sharded", "*.index.json"),
    "msgpack": Target(ORBAX / "flax_types.msgpack"),
    "msgpack-chunked": Target(ORBAX / "flax_chunked.msgpack"),
    "orbax-tree": Target("Orbax, written by ptree", "_METADATA"),
    "orbax-step": Target(ORBAX / "composite", "_CHECKPOINT_METADATA"),
    "orbax-strings": Target("Orbax, written by ptree", "_strings.json"),
    "orbax-sharding": Target(ORBAX / "sharded_8dev", "_sharding"),
    "orbax-keys": Target(ORBAX / "prng_keys", "array_metadatas/*"),
    "orbax-msgpack": Target(ORBAX / "legacy_0_2_3", "checkpoint"),
    "orbax-array": Target(ORBAX / "pytree_plain_zarr3", "step/zarr.json"),
    "zarr2": Target(filtered_zarr, ".zarray"),
    "zarr3": Target(zarr_array(3, shards=(6, 4)), "zarr.json"),
    "zarr2-consolidated": Target(consolidated(2), ".zmetadata"),
    "zarr3-consolidated": Target(consolidated(3), "zarr.json"),
    "shard-index": Target(unchecked_shards, "c/0/0"),
    "zstd": Target(zarr_array(3), "c/0/0"),
    "blosc": Target(filtered_zarr, "0.0"),
    "torch": Target(damage.TORCH / "training.pt"),
    "torch-legacy": Target(damage.TORCH / "views-legacy.pth"),
    "torch-dcp": Target("PyTorch DCP", ".metadata"),
    "torch-module": Target(unzipped("whole_module_pair/pair/a.pt"), "data.pkl"),
    "torch-quantised": Target(unzipped("quantized_dynamic/int8.pt"), "data.pkl"),
    "torch-subclass": Target(unzipped("torchao_subclass/int8.pt"), "data.pkl"),
    "torch-ranks": Target("PyTorch, a file for each rank", "*_1.pt", rezipped),
    "dcp-export": Target("DCP's safetensors export", "shard-00002-*"),
    "gguf": Target("GGUF"),
    "gguf-split": Target("GGUF, split", "*00002-of-*"),
    "t5x": Target(damage.FIELD / "t5x_folder/checkpoint_1000", "checkpoint"),
    "equinox": Target("Equinox"),
    "zarr3-nested": Target(nested_shards, "zarr.json"),
    "nested-shard": Target(nested_shards, "c/0/0"),
    "npz": Target(damage.ours("npz")),
    "npy": Target("npy"),
    "lock-file": Target("ptree's zarr", is_lock_file=True),
}


class Trial:
    """Call it with bytes. It raises whatever ptree raised, unless that is one of its own errors."""

    def __init__(self, name, folder):
        self._target = target = TARGETS[name]
        if isinstance(target.sample, str):
            self._path = damage.make(target.sample, folder)
        elif isinstance(target.sample, Path):
            copy = shutil.copytree if target.sample.is_dir() else shutil.copy
            self._path = Path(copy(target.sample, folder / target.sample.name))
        else:
            self._path = folder / "ckpt"
            with warnings.catch_warnings(action="ignore"):
                target.sample(self._path)
        files = self._path.glob(target.pattern) if target.pattern else [self._path]
        self._file = max(files, key=lambda file: file.stat().st_size)
        if target.is_lock_file:
            self._file = folder / "lock.json"
            checkpoint = open_checkpoint(self._path)
            hashes = digests(checkpoint.tree, InThisThread()).items()
            document = listing(checkpoint, {path: {"sha256": each} for path, each in hashes})
            self._file.write_text(json.dumps(document))
        self.seed = self._file.read_bytes()

    def __call__(self, data):
        """Whether the checkpoint passed."""
        self._file.write_bytes(self._target.prepare(data))
        against = self._file if self._target.is_lock_file else None
        passed = False
        with warnings.catch_warnings(action="ignore"):
            try:
                verdicts = validate([self._path], Checks(False, True, against), InThisThread())
                passed = not any(f.code != "non-finite" for v in verdicts for f in v.failures())
                json.dumps([[f.summary, f.to_json()] for v in verdicts for f in v.findings])
                checkpoint = open_checkpoint(self._path)
                json.dumps(listing(checkpoint, {}))
                for _, leaf in arrays_of(checkpoint.tree):
                    if leaf.nbytes <= _MOST_BYTES:
                        leaf.read()
            except PtreeError as error:
                assert not passed, f"validation passed, and reading failed: {error}"
            try:
                if self._target.job:
                    self._target.job(self._path)
            except PtreeError:
                return False
        return passed


def mutated(data, chance: random.Random):
    """`data` with a few bytes changed or, if it holds JSON, with one value changed."""
    start = 8 if data[4:9] == b"\0\0\0\0{" else 0  # The length of a safetensors header.
    end = 8 + int.from_bytes(data[:8], "little") if start else len(data)
    if chance.random() < 0.7:
        try:
            text = json.dumps(_with_odd_value(json.loads(data[start:end]), chance)).encode()
            return len(text).to_bytes(8, "little")[:start] + text + data[end:]
        except (ValueError, RecursionError):
            pass
    changed = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at, length = chance.randrange(len(changed) + 1), chance.choice([1, 1, 1, 2, 8])
        fresh = chance.choice([chance.randbytes(length), b"\xff" * length, bytes(length)])
        changed[at : at + length] = fresh if chance.random() < 0.8 else fresh * chance.randrange(3)
    return bytes(changed)


def _with_odd_value(document, chance):
    holder, slots = [document], []
    pending = [holder]
    for node in pending:
        keys = list(node) if isinstance(node, dict) else range(len(node))
        slots += [(node, key) for key in keys]
        pending += [node[key] for key in keys if isinstance(node[key], dict | list)]
    (node, key), (other, other_key) = chance.choice(slots), chance.choice(slots)
    if isinstance(node[key], str) and node[key].startswith("{"):  # JSON within JSON.
        node[key] = json.dumps(_with_odd_value(json.loads(node[key]), chance))
    elif node is not holder and chance.random() < 0.15:
        del node[key]
    else:
        odd = chance.choice([*_ODD_VALUES, *[other[other_key]] * 5, [node[key]]])
        node[key] = json.loads(json.dumps(odd))
    return holder[0]
