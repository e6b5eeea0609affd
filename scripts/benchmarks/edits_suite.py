"""Renames and recipes, against `cp` and against the script that a recipe replaces."""

from pathlib import Path

from benchmarks import inputs
from benchmarks.checkpoints_suite import python
from benchmarks.harness import PTREE, MiB, remove, run_once

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = Path(__file__).parents[2] / "docs" / "llama.toml"

IN_NUMPY = """
import os, re, sys
import ml_dtypes, numpy as np, orbax.checkpoint as ocp
from safetensors.numpy import load_file

weights = load_file(os.path.join(sys.argv[1], "model.safetensors"))
params = {
    "embed_tokens": {"embedding": weights.pop("model.embed_tokens.weight")},
    "norm": {"scale": weights.pop("model.norm.weight")},
}
names = [re.fullmatch(r"model\\.layers\\.\\d+\\.(.*)\\.weight", name)[1] for name in weights]
for name in set(names):
    layers = [weights.pop(f"model.layers.{n}.{name}.weight").T for n in range(names.count(name))]
    node = params.setdefault("layers", {})
    for key in name.split("."):
        node = node.setdefault(key, {})
    node["kernel" if name.endswith("_proj") else "scale"] = np.stack(layers)
"""
SCRIPT = f"""{IN_NUMPY}
with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(sys.argv[2], {{"params": params}})
os.sync()
"""
CHECK = f"""{IN_NUMPY}
import jax
restored = ocp.StandardCheckpointer().restore(sys.argv[2])
same = lambda a, b: (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
assert jax.tree.all(jax.tree.map(same, restored, {{"params": params}}))
"""


def hub_model(bench):
    files = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
    code = (
        "from huggingface_hub import hf_hub_download\n"
        f"for name in {files}: hf_hub_download({MODEL!r}, name, local_dir=path + '.part')\n"
        "import os; os.rename(path + '.part', path)"
    )
    return inputs.made(bench.folder / "smollm2", code)


def run(bench):
    renaming(bench)
    llama(bench)
    transposing(bench)


def renaming(bench):
    source, out = inputs.native(bench), bench.folder / "out.zarr"
    commands = {
        "cp": f"cp -r {source} {out} && sync",
        "ours": [PTREE, "convert", source, out, "--rename", "layers.{i}=blocks.{i}", "--link"],
    }
    costs, job = bench.race(commands, outputs=[out]), "rename 1 GiB of zarr with `--link`"
    bench.at_most(job, costs["ours"], costs["cp"], "`cp -r` + `sync`", 0.25)


def llama(bench):
    source, out, back = hub_model(bench), bench.folder / "out", bench.folder / "back"
    convert = [PTREE, "convert", source, out, "--to", "orbax", "--recipe", RECIPE]
    commands = {"ours": convert, "peer": python(SCRIPT, source, out)}
    costs, job = bench.race(commands, outputs=[out]), "SmolLM2-135M to scanned Orbax, by recipe"
    bench.faster(job, costs["ours"], costs["peer"], "numpy + Orbax", 1)
    bench.within(job, costs["ours"], costs["peer"].peak)
    reverse = [PTREE, "convert", out, back, "--to", "safetensors", "--recipe", RECIPE, "--reverse"]
    try:  # A fast wrong answer is no result: each of these must exit with 0.
        for command in convert, python(CHECK, source, out), reverse, [PTREE, "diff", source, back]:
            run_once(command)
    finally:
        remove(out)
        remove(back)


def transposing(bench):
    code = (
        "import numpy as np; from safetensors.numpy import save_file\n"
        "save_file({'w': np.random.default_rng(0).random((1 << 14, 1 << 14), np.float32)}, path)"
    )
    source = inputs.made(bench.folder / "one-matrix.safetensors", code)
    recipe, out = bench.folder / "transpose.toml", bench.folder / "out.safetensors"
    recipe.write_text('[[step]]\ntranspose = "w"\n')
    command = [PTREE, "convert", source, out, "--recipe", recipe, "--max-memory", "128MiB"]
    cost = bench.race({"ours": command}, outputs=[out], runs=1)["ours"]
    bench.within(
        f"transpose one 1 GiB matrix ({cost.seconds:.1f} s), budget 128 MiB", cost, 200 * MiB
    )
