import gguf
import numpy as np
import pytest
from hypothesis import given, strategies as st

from ptreecli.formats.gguf import header
from ptreecli.storage.locate import locate
from tests.formats.gguf.files import sample_tensors, write_gguf

Type = gguf.GGUFValueType


def write_typed(file, **options):
    """A key of each type, and an array of each."""
    writer = gguf.GGUFWriter(file, "other", **options)
    for kind in [kind for kind in Type if kind != Type.ARRAY]:
        value = {"S": "é", "B": True, "F": 0.1}.get(kind.name[0], 7)
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 2, Type.ARRAY, kind)
    writer.add_array("nested", [[1, 2], ["a"], [[0.5]]])
    writer.add_custom_alignment(128)
    for name, tensor in sorted(sample_tensors().items()):
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@pytest.mark.parametrize("stops", [[], ["m.zarr"]])
def test_a_copy_has_the_same_bytes(stops, ptree, tmp_path):
    at = source = write_typed(tmp_path / "in.gguf")
    for name in [*stops, "out.gguf"]:
        assert "warning" not in ptree("convert", at, at := tmp_path / name).err
    assert at.read_bytes() == source.read_bytes()


def test_a_split_model_becomes_one_file(ptree, tmp_path):
    write_gguf(tmp_path / "m.gguf", split_max_tensors=3)
    ptree("convert", tmp_path / "m-00001-of-00002.gguf", tmp_path / "one.gguf")
    ptree("convert", write_gguf(tmp_path / "whole.gguf"), tmp_path / "copy.gguf")
    assert (tmp_path / "one.gguf").read_bytes() == (tmp_path / "copy.gguf").read_bytes()


def test_keys_are_set_and_removed_in_their_own_types(ptree, tmp_path):
    command = "convert", write_typed(tmp_path / "in.gguf"), (out := tmp_path / "out.gguf")
    for bad, cause in ("one.UINT8=300", "cannot hold 300"), ("one.BOOL=no", "true or false"):
        assert cause in ptree(*command, "--config", bad, status=2).err
    settings = "one.STRING=12", "one.FLOAT32=3", "one.INT8=", "new.count=5"
    ptree(*command, *[f"--config={each}" for each in settings])
    fields = gguf.GGUFReader(out).fields
    found = [
        (fields[k].types, fields[k].contents()) for k in ("one.STRING", "one.FLOAT32", "new.count")
    ]
    assert found == [([Type.STRING], "12"), ([Type.FLOAT32], 3), ([Type.UINT32], 5)]
    assert "one.INT8" not in fields


def test_edits_that_the_keys_cannot_follow_are_refused(ptree, refused, tmp_path):
    command = "convert", write_typed(tmp_path / "in.gguf"), (out := tmp_path / "out.gguf")
    assert "float32" in refused("gguf-differs", out, *command, "--cast", "f16")
    assert "--config" in refused("stale-config", out, *command, "--drop", "blk.0")
    refused("stale-config", out, *command, "--drop", "blk.0", "--config", "general.name=cut")
    ptree(*command, "--drop", "blk.0", "--config", "other.block_count=0")
    written = {each.name: each.data for each in gguf.GGUFReader(out).tensors}
    assert written.keys() == {"output.weight", "token_embd.weight"}
    np.testing.assert_array_equal(written["output.weight"], sample_tensors()["output.weight"])


def test_files_that_compute_or_tokenise_differently_are_not_averaged(ptree, refused, tmp_path):
    def model(name, value, tokens, base):
        keys = {"tokenizer.ggml.tokens": list(tokens), "llama.rope.freq_base": base}
        return write_gguf(
            tmp_path / name, {"token_embd.weight": np.full((2, 8), value, "f4")}, keys
        )

    out = tmp_path / "out.gguf"
    command = "merge", "--average", "-o", out, model("a.gguf", 1, "ab", 1e4)
    refused("other-tokenizer", out, *command, model("b.gguf", 3, "ba", 1e4))
    longer = model("c.gguf", 3, "ab", 1e6)
    assert "llama.rope.freq_base" in refused("stale-config", out, *command, longer)
    ptree(*command, longer, "--config", "llama.rope.freq_base=10000")
    written = gguf.GGUFReader(out)
    assert written.fields["llama.rope.freq_base"].contents() == 1e4
    assert (written.tensors[0].data == 2).all()


VALUES = [st.text(), st.booleans(), st.integers(0, 2**31 - 1), st.floats(width=32, allow_nan=False)]


@given(metadata=st.dictionaries(st.text(), st.one_of(*VALUES, *map(st.lists, VALUES))))
def test_any_metadata_is_read_back(metadata, tmp_path):
    (file := tmp_path / "m.gguf").write_bytes(header.encode(metadata, {}, {}))
    assert repr(header.read(locate(file)).metadata) == repr(metadata)
