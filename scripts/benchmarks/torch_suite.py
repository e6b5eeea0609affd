"""PyTorch and npz files, against `cp`.

PyTorch is no dependency, so the .pt file is written here in its layout. To have PyTorch write it,
and to race against it, set PTREE_TORCH_PYTHON to a Python that has torch and safetensors.
"""

import os
import pickle
import subprocess
import zipfile

from benchmarks import inputs
from benchmarks.harness import PTREE, MiB

TORCH_PYTHON = os.environ.get("PTREE_TORCH_PYTHON")
TORCH = "import os, sys, torch, safetensors.torch as st\n"
TORCH_SAVE = f"{TORCH}torch.save(st.load(open(sys.argv[1], 'rb').read()), sys.argv[2])"
TORCH_EXPORT = f"{TORCH}st.save_file(torch.load(sys.argv[1], mmap=True), sys.argv[2]); os.sync()"


def save_as_torch(path, arrays):
    """A state dict of float32 arrays in C order."""

    def plain(value):
        return pickle.dumps(value, 0).removesuffix(b".")

    program = b"}"
    for key, (name, array) in enumerate(arrays.items()):
        storage = b"(Vstorage\nctorch\nFloatStorage\nV%d\nVcpu\nI%d\ntQ" % (key, array.size)
        view = (0, array.shape, tuple(step // 4 for step in array.strides), False, {})
        tensor = b"ctorch._utils\n_rebuild_tensor_v2\n(%b%btR" % (
            storage,
            b"".join(map(plain, view)),
        )
        program += plain(name) + tensor + b"s"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", program + b".")
        for key, array in enumerate(arrays.values()):
            archive.writestr(f"model/data/{key}", array.tobytes())
        archive.writestr("model/version", "3\n")


def torch_file(bench):
    if not TORCH_PYTHON:
        code = "from benchmarks.torch_suite import *; save_as_torch(path, flattened(transformer()))"
        return inputs.made(bench.folder / "model-1.pt", code)
    path = bench.folder / "model-1-by-torch.pt"
    if not path.exists():
        subprocess.run(
            [TORCH_PYTHON, "-c", TORCH_SAVE, inputs.safetensors(bench), path], check=True
        )
    return path


def run(bench):
    source, weights = torch_file(bench), inputs.safetensors(bench)
    savez = "import numpy as np; np.savez(path, **flattened(transformer()))"
    npz = inputs.made(bench.folder / "model-1.npz", savez)
    outputs = [bench.folder / "out.safetensors", bench.folder / "out.npz"]
    jobs = {
        "1 GiB .pt to safetensors": [PTREE, "convert", source, outputs[0]],
        "1 GiB npz to safetensors": [PTREE, "convert", npz, outputs[0]],
        "1 GiB safetensors to npz": [PTREE, "convert", weights, outputs[1]],
    }
    peers = {"cp": f"cp {source} {outputs[0]} && sync"}
    if TORCH_PYTHON:
        peers["torch"] = [TORCH_PYTHON, "-c", TORCH_EXPORT, source, outputs[0]]
    costs = bench.race(peers | jobs, outputs=outputs)
    for job in jobs:
        bench.at_most(job, costs[job], costs["cp"], "`cp` + `sync`", 1.3)
        bench.within(job, costs[job], 200 * MiB)
    if TORCH_PYTHON:
        job = next(iter(jobs))
        bench.faster(job, costs[job], costs["torch"], "PyTorch + safetensors", 1)
