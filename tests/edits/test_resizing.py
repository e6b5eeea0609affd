import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, strategies as st

import ptreecli as pt
from tests.arithmetic.models import SIZES, TOKENS, llama, loaded
from tests.support import assert_same, normal, saved


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=3))
def test_padding_is_numpys_and_slicing_undoes_it(axes):
    array = normal(tuple(extent for extent, _ in axes))
    shape, widths = (
        [n + more if more else None for n, more in axes],
        [(0, more) for _, more in axes],
    )
    assert_same(pt.edits.pad({"w": array}, "w", shape), {"w": np.pad(array, widths)})
    padded = pt.edits.pad({"w": array}, "w", shape, "mean")
    np.testing.assert_allclose(padded["w"], np.pad(array, widths, "mean"), atol=1e-6)
    assert_same(pt.edits.slice(padded, "w", ",".join(f":{n}" for n, _ in axes)), {"w": array})


@pytest.mark.parametrize("tied", [False, True])
def test_a_grown_vocabulary_loads_and_shrinks_back(ptree, tmp_path, tied):
    model = llama(tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "in")
    tables = ["**.embed_tokens", *["lm_head"] * (not tied)]
    pads = [word for table in tables for word in ("--pad", f"{table}=48,-:mean")]
    ptree("convert", tmp_path / "in", tmp_path / "grown", "--to", "safetensors", *pads)
    logits, before = loaded(type(model), tmp_path / "grown")(TOKENS).logits, model(TOKENS).logits
    torch.testing.assert_close(logits, torch.cat([before, *[before.mean(-1, True)] * 8], -1))
    cuts = [word for table in tables for word in ("--slice", f"{table}=:40")]
    ptree("convert", tmp_path / "grown", tmp_path / "back", "--to", "safetensors", *cuts)
    ptree("diff", tmp_path / "in", tmp_path / "back")
    assert loaded(type(model), tmp_path / "back").config.vocab_size == 40


@pytest.mark.parametrize(
    ("how", "numbers"),
    [("[0, 2]", [0, 2]), ('"0..2, 1..3"', [0, 1, 2, 1, 2, 3]), (None, [0, 1])],
)
def test_a_model_with_other_layers_loads(ptree, tmp_path, how, numbers):
    model = llama(num_hidden_layers=4)
    model.save_pretrained(tmp_path / "in")
    (tmp_path / "r.toml").write_text(f'[[step]]\nlayers = "model.layers.{{i}}"\nto = {how}')
    edit = ("--recipe", tmp_path / "r.toml") if how else ("--drop", "model.layers.{2..3}")
    ptree("convert", tmp_path / "in", tmp_path / "out", "--to", "safetensors", *edit)
    layers = loaded(type(model), tmp_path / "out").model.layers
    for ours, number in zip(layers, numbers, strict=True):
        torch.testing.assert_close(ours.state_dict(), model.model.layers[number].state_dict())


def test_a_list_of_layers_stays_a_list():
    a, b, c = (normal((2,), seed) for seed in range(3))
    tree = {"encoder": [a, b, c], "decoder": [c, b, a]}
    assert_same(pt.edits.pick_layers(tree, "*.{i}", [2, 2]), {"encoder": [c, c], "decoder": [a, a]})


def test_slices_and_pads_as_recipe_steps(tmp_path):
    steps = '[[step]]\nslice = "w"\nto = "::2,1"\n[[step]]\npad = ["w"]\nto = "4:mean"'
    (tmp_path / "r.toml").write_text(steps)
    found = pt.edits.apply_recipe({"w": np.arange(8.0).reshape(4, 2)}, tmp_path / "r.toml")
    assert_same(found, {"w": np.array([1.0, 5, 3, 3])})


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("--pad w=2", "w: axis 0 of f32[4, 2] is longer than 2 already"),
        ("--pad w=5,5,5", "w: the shape has more axes"),
        ("--pad w=5x2", "is not a shape"),
        ("--pad w=5:ones", "cannot pad with 'ones'"),
        ("--pad ids=5:mean", "ids: i64[2] has no mean"),
        ("--slice w=9:", "w: the slice '9:' leaves nothing"),
        ("--slice w=:,:,:", "has more axes"),
        ("--slice w", "Write PATTERN=SLICES"),
    ],
)
def test_bad_sizes_are_refused(ptree, tmp_path, option, reason):
    source = saved(tmp_path / "in", {"w": normal((4, 2)), "ids": np.arange(2)})
    assert reason in ptree("convert", source, tmp_path / "out", *option.split(), status=2).err


def test_the_types_of_layers_follow_their_layers(ptree, tmp_path):
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    config = transformers.Gemma2Config(**SIZES, head_dim=8, num_hidden_layers=3, layer_types=kinds)
    transformers.Gemma2ForCausalLM(config).save_pretrained(tmp_path / "in")
    (tmp_path / "r.toml").write_text('[[step]]\nlayers = "model.layers.{i}"\nto = [1, 2]')
    options = ("--to", "safetensors", "--recipe", tmp_path / "r.toml", "--cast", "bf16")
    assert not ptree("convert", tmp_path / "in", tmp_path / "out", *options).err
    assert loaded(transformers.Gemma2ForCausalLM, tmp_path / "out").config.layer_types == kinds[1:]
