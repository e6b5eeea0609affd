"""A GGUF file's keys stay true of its tensors, and llama.cpp reads those that were set."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.models.gguf import llamacpp
from tests.models.gguf.samples import PROMPT, distance, save_model
from tests.models.gguf.test_tokenizers import keys_of

WITHOUT_FIRST = "--drop=blk.0", "--rename=blk.1=blk.0"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def file(folder, ptree, tmp_path_factory):
    ptree("convert", folder, file := tmp_path_factory.mktemp("gguf") / "m.gguf")
    return file


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--drop=blk.1", "--config=llama.context_length=128"], "llama.block_count=1"),
        (["--drop=blk.0", "--config=llama.block_count=1"], "Number the layers"),
        (["--drop=output", "--config=llama.context_length=128"], "output.weight is gone"),
        (["--slice=**.ffn_up.weight=:32", "--config=llama.feed_forward_length=32"], "shape"),
        (["--config=llama.block_count=1"], "the tensors have 2"),
        (["--config=llama.embedding_length=32"], "the tensors have 64"),
        (["--config=llama.rope.freq_bas=5"], "Did you mean llama.rope.freq_base?"),
        (["--config=qwen2.context_length=9"], "Did you mean llama.context_length?"),
    ],
)
def test_keys_that_would_not_describe_the_tensors_are_refused(
    options, cause, file, refused, tmp_path
):
    out = tmp_path / "out.gguf"
    assert cause in refused("stale-config", out, "convert", file, out, *options)


def test_picked_layers_compute_as_in_the_folder(folder, file, ptree, tmp_path):
    out, short = tmp_path / "out.gguf", tmp_path / "short"
    ptree("convert", file, out, *WITHOUT_FIRST, "--config=llama.block_count=1")
    edits = [each.replace("blk", "model.layers") for each in WITHOUT_FIRST]
    ptree("convert", folder, short, "--to=safetensors", *edits)
    assert distance(short, *llamacpp.logits(out, PROMPT)) < 1e-3


def test_a_layer_stays_where_its_place_decides_its_window(ptree, refused, tmp_path):
    folder = save_model(tmp_path / "in", "gemma2", query_pre_attn_scalar=32, num_hidden_layers=3)
    ptree("convert", folder, file := tmp_path / "m.gguf")
    command = "convert", file, (out := tmp_path / "out.gguf"), "--config=gemma2.block_count=2"
    moved = "--drop=blk.0", "--rename=blk.{1..2}=blk.{0..1}"
    assert "its place" in refused("stale-config", out, *command, *moved)
    ptree(*command, "--drop=blk.2")
    assert np.isfinite(llamacpp.logits(out, PROMPT)[1]).all()


def test_a_list_with_a_value_for_each_layer_must_follow(file, ptree, refused, tmp_path):
    key = "llama.attention.head_count_kv"
    ptree("convert", file, bare := tmp_path / "bare.gguf", f"--config={key}=")
    ptree("convert", bare, listed := tmp_path / "listed.gguf", f"--config={key}=[2, 2]")
    command = "convert", listed, (out := tmp_path / "out.gguf"), "--drop=blk.1"
    command += ("--config=llama.block_count=1",)
    assert f"{key}=[2]" in refused("stale-config", out, *command)
    ptree(*command, f"--config={key}=[2]")
    assert np.isfinite(llamacpp.logits(out, PROMPT)[1]).all()


def test_any_key_is_set_on_the_way_from_a_folder(folder, ptree, refused, tmp_path):
    command = "convert", folder, (out := tmp_path / "out.gguf")
    refused("stale-config", out, *command, "--config=llama.block_count=1")
    ptree(*command, "--config=llama.context_length=128")
    assert keys_of(out)["llama.context_length"] == 128


def test_files_differ_if_their_keys_do_but_for_their_names(folder, file, ptree, tmp_path):
    (lock := tmp_path / "lock.json").write_text(ptree("inspect", file, "--json", "--digest").out)
    ptree("convert", file, named := tmp_path / "named.gguf", "--config=general.name=other")
    ptree("diff", file, named)
    ptree("validate", named, "--against", lock)
    ptree("convert", file, other := tmp_path / "other.gguf", "--config=llama.rope.freq_base=5")
    (change,) = ptree("diff", file, other, "--json", status=1).json["files"]
    assert (change["name"], change["second"]) == ("llama.rope.freq_base", "5.0")
    assert "wrong-file" in ptree("validate", other, "--against", lock, status=1).out
    assert ptree("diff", file, folder, "--json", status=1).json["files"] == []


@pytest.mark.parametrize("edit", ["--drop=blk.1", "--drop=output", "--slice=**.ffn_up.weight=:32"])
def test_edits_at_a_stop_on_the_way_are_remembered(edit, file, ptree, refused, tmp_path):
    ptree("convert", file, first := tmp_path / "first.zarr", edit)
    ptree("convert", first, second := tmp_path / "second.ocdbt")
    out = tmp_path / "out.gguf"
    for stop in first, second:
        assert "an earlier job" in refused("stale-config", out, "convert", stop, out)


def test_a_cast_at_a_stop_on_the_way_leaves_norms_in_float32(folder, file, ptree, tmp_path):
    ptree("convert", file, stop := tmp_path / "stop.zarr", "--cast=f16")
    ptree("convert", stop, out := tmp_path / "out.gguf")
    assert distance(folder, *llamacpp.logits(out, PROMPT)) < 1e-2


def test_a_norm_that_is_overwritten_stays_in_float32(file, ptree, tmp_path):
    save_file({"output_norm.weight": np.zeros(64, np.float16)}, norm := tmp_path / "n.safetensors")
    ptree("merge", file, norm, "--overwrite", "-o", out := tmp_path / "out.gguf")
    assert not llamacpp.logits(out, PROMPT)[1].any()
