"""A file that ptree did not write, with the logits that transformers gets from it."""

import shutil

import pytest
import safetensors.torch
import torch

from tests.models.gguf.samples import edit_json, load
from tests.support import FIXTURES

CASE = FIXTURES / "gguf/llama_rows"
MODEL, NAMES = CASE / "model.gguf", ["--recipe", CASE / "names.toml"]
TO_FOLDER = ["--to", "safetensors", "--config-from", CASE / "config"]
REORDER = "".join(
    f'[[step]]\nreshape = "{name}"\nto = [-1, 4, 2, 32]\n'
    f'[[step]]\ntranspose = "{name}"\naxes = [0, 2, 1, 3]\n'
    f'[[step]]\nreshape = "{name}"\nto = [-1, 32]\n'
    for name in ("**.q_proj.weight", "**.k_proj.weight")
)


def assert_right(folder):
    wanted = safetensors.torch.load_file(CASE / "expected.safetensors")
    found = load(folder)(wanted["input_ids"]).logits
    torch.testing.assert_close(found, wanted["logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("recipes", [0, 1, 2], ids=["as it is", "renamed", "renamed and reordered"])
def test_rows_get_the_order_of_transformers_once(recipes, ptree, tmp_path):
    (tmp_path / "rows.toml").write_text(REORDER)
    edits = [*NAMES, "--recipe", tmp_path / "rows.toml"][: 2 * recipes]
    ptree("convert", MODEL, tmp_path / "out", "--dequantize", *TO_FOLDER, *edits)
    assert_right(tmp_path / "out")


@pytest.mark.parametrize("stop", ["m.safetensors", "m.zarr"])
def test_a_stop_on_the_way(stop, ptree, refused, tmp_path):
    stop, out = tmp_path / stop, tmp_path / "out"
    ptree("convert", MODEL, stop, "--dequantize", *NAMES)
    assert "in one step" in refused("gguf-differs", out, "convert", stop, out, *TO_FOLDER)
    ptree("convert", MODEL, stop, "--dequantize", "--force")
    ptree("convert", stop, out, *TO_FOLDER)
    assert_right(out)


@pytest.mark.parametrize(
    ("code", "changed", "named"),
    [
        ("gguf-differs", {"model_type": "qwen2"}, "'llama' to 'qwen2'"),
        (
            "stale-config",
            {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
            "head_count",
        ),
    ],
)
def test_the_config_of_another_model_is_refused(code, changed, named, refused, tmp_path):
    other, out = tmp_path / "other", tmp_path / "out"
    edit_json(shutil.copytree(CASE / "config", other) / "config.json", **changed)
    assert named in refused(
        code, out, "convert", MODEL, out, "--dequantize", *TO_FOLDER[:-1], other
    )
