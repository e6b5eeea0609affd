"""PyTorch, npz and GGUF files, against `cp` and against their own libraries."""

import copy
import pickle
import sys
import zipfile
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import PTREE, MiB

TORCH_EXPORT = (
    "import os, sys, torch, safetensors.torch as st\n"
    "st.save_file(torch.load(sys.argv[1], mmap=True), sys.argv[2]); os.sync()"
)
READ_METADATA = (
    "import sys, torch.distributed.checkpoint as dcp\n"
    "dcp.FileSystemReader(sys.argv[1]).read_metadata()"
)


def save_as_torch(path, arrays):
    import torch

    torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, path)


def save_distributed(folder, ranks=512, tensors=1500):
    """The metadata as PyTorch gathers it from the ranks. Their files are only holes."""
    import torch
    from torch.distributed.checkpoint import filesystem, metadata

    folder.mkdir()
    shapes = {
        f"model.layers.{n // 12}.attn.proj_{n % 12}.weight": (
            4096 * (1 + n % 3),
            1024 << n % 4,
        )
        for n in range(tensors)
    }
    properties, stored = metadata.TensorProperties(torch.bfloat16), {}
    entries = {
        name: metadata.TensorStorageMetadata(copy.copy(properties), torch.Size(shape), [])
        for name, shape in shapes.items()
    }
    for rank in range(ranks):
        file, end = f"__{rank}_0.distcp", 0
        # Each rank sends its own copy of every name.
        for name, (rows, columns) in pickle.loads(pickle.dumps(shapes)).items():
            corner, sizes = (rank * rows // ranks, 0), (rows // ranks, columns)
            chunk = metadata.ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes))
            entries[name].chunks.append(chunk)
            length = 2 * sizes[0] * sizes[1] + 1577
            index = metadata.MetadataIndex(name, corner, rank)
            stored[index] = filesystem._StorageInfo(file, end, length)
            end += length
        with (folder / file).open("wb") as holes:
            holes.truncate(end)
    paths = {name: tuple(name.split(".", 1)) for name in shapes}
    (folder / ".metadata").write_bytes(pickle.dumps(metadata.Metadata(entries, paths, stored)))


def save_empty_lists(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x/data.pkl", b"\x80\2](" + b"]" * 200 * MiB + b"e.")


def save_gguf(path, words=150_000):
    """The header of a model such as Qwen, with tiny tensors."""
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"Ġword{n}" for n in range(words)])
    writer.add_token_types([1] * words)
    writer.add_token_merges([f"Ġwo rd{n}" for n in range(words)])
    for n in range(32 * 9):
        blocks, kind = np.ones((8, 144), "u1"), gguf.GGMLQuantizationType.Q4_K
        writer.add_tensor(f"blk.{n // 9}.part_{n % 9}.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def made(bench, name, call):
    return inputs.made(bench.folder / name, f"from benchmarks.torch_suite import *; {call}")


def conversions(bench):
    source = made(bench, "model-1.pt", "save_as_torch(path, flattened(transformer()))")
    npz = made(bench, "model-1.npz", "import numpy; numpy.savez(path, **flattened(transformer()))")
    weights = inputs.safetensors(bench)
    outputs = [bench.folder / f"out.{suffix}" for suffix in ("safetensors", "npz", "pt")]
    jobs = {
        "1 GiB .pt to safetensors": [PTREE, "convert", source, outputs[0]],
        "1 GiB npz to safetensors": [PTREE, "convert", npz, outputs[0]],
        "1 GiB safetensors to npz": [PTREE, "convert", weights, outputs[1]],
        "1 GiB safetensors to .pt": [PTREE, "convert", weights, outputs[2]],
    }
    peers = {
        "cp": f"cp {source} {outputs[0]} && sync",
        "torch": [sys.executable, "-c", TORCH_EXPORT, source, outputs[0]],
    }
    costs = bench.race(peers | jobs, outputs=outputs)
    for job in jobs:
        bench.at_most(job, costs[job], costs["cp"], "`cp` + `sync`", 1.3)
        bench.within(job, costs[job], 200 * MiB)
    job = next(iter(jobs))
    bench.faster(job, costs[job], costs["torch"], "PyTorch + safetensors", 1)


def many_ranks(bench):
    folder = made(bench, "dcp-512", "save_distributed(Path(path))")
    job = "open a DCP of 512 × 1,500"
    peer = [sys.executable, "-c", READ_METADATA, folder]
    costs = bench.race({"ours": [PTREE, "inspect", folder], "peer": peer}, runs=min(bench.runs, 3))
    bench.at_most(job, costs["ours"], costs["peer"], "`read_metadata`", 1.5)
    bench.within(job, costs["ours"], costs["peer"].peak)


def hostile_pickle(bench):
    file, job = made(bench, "lists.pt", "save_empty_lists(path)"), "refuse 200 MiB of empty lists"
    cost = bench.race({"ours": [PTREE, "inspect", file]}, runs=min(bench.runs, 3), status=2)["ours"]
    bench.row(job, f"{cost.seconds:.1f} s", "≤ 10 s", cost.seconds <= 10)
    bench.within(job, cost, 500 * MiB)


def vocabulary(bench):
    file, dump = made(bench, "words.gguf", "save_gguf(path)"), Path(PTREE).with_name("gguf-dump")
    costs = bench.race({"ours": [PTREE, "inspect", file], "peer": [dump, file]})
    bench.faster("inspect a GGUF of 150,000 tokens", costs["ours"], costs["peer"], "gguf-dump", 5)


def run(bench):
    for part in (conversions, many_ranks, hostile_pickle, vocabulary):
        part(bench)
